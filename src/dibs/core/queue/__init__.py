"""The order of queued tasks: priorities, fair share and quotas."""

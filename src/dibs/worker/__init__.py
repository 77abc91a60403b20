"""The worker, which runs tasks on one machine, and the keeper processes that own its running attempts."""

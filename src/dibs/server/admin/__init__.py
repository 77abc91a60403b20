"""The routes for the site as a whole: status, quotas, usage and tokens."""

"""`dibs doctor` and its checks."""

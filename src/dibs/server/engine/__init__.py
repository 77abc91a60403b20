"""The commit loop, and its sessions with workers."""

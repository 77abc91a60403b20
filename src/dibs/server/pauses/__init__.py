"""What the API says of paused tasks. The scheduler decides on pauses, and keepers carry them out."""

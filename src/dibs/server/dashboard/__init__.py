"""The routes behind the timeline, `dibs top` and `dibs queue`."""

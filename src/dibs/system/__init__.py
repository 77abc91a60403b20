"""What every process of dibs needs from the operating system: its home, clocks, daemons and files."""

"""The commands for leases and bookings."""

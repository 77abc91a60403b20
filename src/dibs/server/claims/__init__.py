"""The routes for leases and bookings."""

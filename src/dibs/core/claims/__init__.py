"""Leases, bookings and downtime, which hold capacity on a worker for a period."""

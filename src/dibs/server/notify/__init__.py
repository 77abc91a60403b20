"""`dibs notify`: reports to users, by mail or webhook, what has happened to their jobs and bookings."""

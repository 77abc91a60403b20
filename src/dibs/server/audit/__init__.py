"""The audit log, which `dibs events` shows: its routes, and how long its entries are kept."""

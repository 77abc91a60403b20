"""The scheduler, which takes events and returns effects. It has no I/O, clock, threads or randomness.

`scheduler.py` applies events, and `view.py` is the interface for reading. A scheduling rule belongs in:

- `jobs/` if it refuses a job, or decides when a task waits, retries or ends;
- `queue/` if it decides whose turn it is, or how much a user may hold;
- `placement/` if it chooses a worker, or concerns earmarks, backfill or preemption;
- `workers/` if it decides whether a task fits a worker, or what follows when a worker comes or goes;
- `claims/` if it concerns leases, bookings or downtime;
- `autoscale/` if it decides when to borrow workers from a provider.

A rule that can hold a task back also needs a reason in `explain/`, for `dibs why`.
"""

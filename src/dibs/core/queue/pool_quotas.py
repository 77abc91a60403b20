"""Limits how far preemptible work lets a user keep others from more of a pool than the user's quota.

A quota lets a job or a booking ignore its owner's preemptible attempts, since those are beyond the quota once
it starts. Until then, the attempts and what is promised would together keep others from more than the quota.
"""

from dibs.core.queue.fair_share import Share, least_left
from dibs.core.queue.shares import Shares
from dibs.core.workers.active_attempt import ActiveAttempt
from dibs.core.workers.site_pools import Excess, SitePools
from dibs.model.records import SchedulingSpec


def excess_of(shares: Shares, spec: SchedulingSpec, name: str, needed: int, attainable: int) -> Excess:
    """Returns what a task's part of one pool exceeds a quota by, if the task must wait for that work anyway.

    A task that could start beside its quota's preemptible attempts keeps its whole part, since other users'
    short tasks could otherwise overtake it for ever.
    """
    for share in () if spec.preemptible else reversed(shares.limiting(spec.user, spec.group)):
        preemptible = share.held.get(name, 0) - share.charged.get(name, 0)
        unused = max(0, share.quota_unused().get(name, needed))
        if needed > max(unused, attainable - preemptible):
            group = shares.group_of(spec.user, spec.group)
            return Excess(
                needed - unused, shares.groups[group].members if group and share.is_group else (spec.user,)
            )
    return Excess()


def pushed_beyond(shares: Shares, pools: SitePools) -> dict[ActiveAttempt, int]:
    """Maps preemptible attempts to the start of the booking that will put them beyond a pool's quota."""
    holders: dict[Share, list[ActiveAttempt]] = {}
    for run in pools.runs.values() if pools.calendar else ():
        spec = run.task_range.spec
        for share in shares.limiting(spec.user, spec.group) if spec.preemptible else ():
            if share.bookings and not pools.names.isdisjoint(share.most):
                holders.setdefault(share, []).append(run)
    times: dict[ActiveAttempt, int] = {}
    for share, runs in holders.items():
        for start in (booking.start for booking in pools.calendar if booking.id in share.bookings):
            runs = [run for run in runs if start < times.get(run, run.own_end(run.task_range.spec))]
            if not runs:
                break
            kept = _kept_at(share, pools, runs, start)
            times.update((run, start) for run in runs if run not in kept)
    return times


def _kept_at(share: Share, pools: SitePools, runs: list[ActiveAttempt], moment: int) -> set[ActiveAttempt]:
    booked = [one for one in pools.calendar.during(moment, moment) if one.id in share.bookings]
    left = least_left(share.most, share.periods(moment, moment + 1, bookings=booked))
    # `fitting` subtracts what is charged now, but `left` has allowed for what will be charged then.
    caps = {name: amount + share.charged.get(name, 0) for name, amount in left.items() if name in pools.names}
    return share.fitting(caps, runs)

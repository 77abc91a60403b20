"""Explains why a queued task cannot have the site resources that it needs."""

from dibs.core.claims.timeline import needed_of_pools
from dibs.core.explain.answer import Why, job_ids
from dibs.core.explain.blockers import shorter_limit
from dibs.core.queue.queue import Lane
from dibs.core.scheduler import Scheduler
from dibs.model.resources import describe
from dibs.model.text.units import format_amount, format_duration


def short_of_pools(why: Why, core: Scheduler, lane: Lane, job: int, now: int) -> bool:
    """Adds a reason for each pool that holds the lane back, and returns whether any does."""
    pools, spec, named = core.fleet.pools, lane.spec, core.claims.named
    place, over = pools.open.get(spec.claim or 0, pools), core.quotas.exceeded_by(lane)
    short = [(name, needed) for name, needed in pools.needed_by(spec) if name in over]
    for name, needed in short:
        free, holder = max(0, place.free.get(name, 0)), f"booking {spec.claim}" if spec.claim else "the site"
        reason = f"It needs {describe(name, needed)}, and {holder} has {format_amount(name, free)} free"
        first, _, second, _ = pools.divisions[name]
        if free < needed:
            ids = job_ids([run for run in place.runs.values() if name in dict(run.attempt.grant)])
            own = [one for one in ids if one in pools.open and core.claims.live[one].user == spec.user]
            hint = f"It can use your booking after: dibs update {job} --booking {own[0]}" if own else None
            why.add(f"needs {name}", f"{reason}; the rest is held by {named(ids)}.", ids, hint)
        elif spec.claim:
            continue
        elif (until := pools.timeline(now).holds_until(((name, needed),), now)) < now + needed_of_pools(spec):
            ids = [one.id for one in pools.calendar.during(until, until) if name in dict(one.grant)]
            why.add(
                f"kept out by {named(ids[:1])}",
                f"{reason}, but {named(ids)} needs that in {format_duration(until - now)}, "
                "and it could not end by then.",
                ids,
                shorter_limit(job, spec, until - now),
            )
        elif first and first is not lane:
            ids = [one.head.job for one in (first, lane.beyond_quota and second) if one and one.heap]
            why.add(f"needs {name}", f"{reason}, which is kept for {named(ids)}.", ids)
    return bool(short)

"""Takes back the site resources that preemptible attempts hold beyond a quota, once others wait for them.

No other attempt is preempted to free a pool. The first two lanes of a pool have their parts reserved against
work beyond a quota, so the victims cannot take those parts again.
"""

from collections.abc import Collection

from dibs.core.claims.timeline import free_throughout, needed_of_pools
from dibs.core.jobs.attempts import Attempts
from dibs.core.queue.queue import Lane
from dibs.core.workers.active_attempt import ActiveAttempt
from dibs.core.workers.site_pools import SitePools
from dibs.model.states import Reason
from dibs.model.text.timestamps import NEVER


def reclaim_pools(pools: SitePools, runs: Attempts, now: int) -> bool:
    """Frees enough for both lanes, or else for one. Returns whether `reclaimed_for` has changed.

    A first lane that cannot be helped shields nobody, although what is freed for the second is kept for it.
    """
    before, pools.reclaimed_for = pools.reclaimed_for, set()
    for name, (first, _, second, _) in pools.divisions.items():
        lanes = [lane for lane in (first, second) if lane and lane.heap and not lane.beyond_quota]
        choices = [lanes, lanes[:1], lanes[1:]] if len(lanes) > 1 else [lanes] * len(lanes)
        for chosen in choices:
            if victims := _victims(pools, name, chosen, now):
                for run in victims:
                    runs.stop(run, Reason.PREEMPTED, run.notice_ms())
                pools.reclaimed_for.update(chosen if first in chosen else ())
                break
    return pools.reclaimed_for != before


def freed_at(pools: SitePools, now: int) -> int:
    """Returns when the attempts that have been preempted will have given their parts of the pools back."""
    return max([now, *(run.ends_at for run in pools.runs.values() if run.attempt.stop is Reason.PREEMPTED)])


def _victims(pools: SitePools, name: str, lanes: list[Lane], now: int) -> list[ActiveAttempt]:
    """Chooses the youngest attempts that would free enough of one pool, or none if that cannot be done.

    Enough must stay free for as long as the lanes' first tasks need, whatever bookings open meanwhile.
    """
    if not (beyond := pools.reclaimable(name, lanes[-1])):
        return []
    ends = {run: pools.held_until(run, now) for run in pools.runs.values()}
    length_ms = max(needed_of_pools(lane.spec) for lane in lanes)
    until = min(NEVER, now + max(run.notice_ms() for run in beyond) + length_ms)
    needed = sum(dict(pools.needed_by(lane.spec))[name] for lane in lanes)

    def enough_without(gone: Collection[ActiveAttempt]) -> bool:
        free = free_throughout(pools, ends | dict.fromkeys(gone, 0), (), now, until)
        return free[name] >= needed

    if enough_without(()) or not enough_without(beyond):
        return []
    # An attempt that was to stop for a booking would run on in a victim's place.
    ends |= {run: max(now + 1, run.own_end(run.task_range.spec)) for run in beyond}
    beyond.sort(key=lambda run: (bool(run.attempt.stop), run.attempt.started_at, run.key))
    victims: list[ActiveAttempt] = []
    while not enough_without(victims):
        victims.append(beyond.pop())
    return victims

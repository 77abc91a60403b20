"""Takes back the site resources that preemptible attempts hold beyond a quota, once others wait for them.

No other attempt is preempted to free a pool. The first lane of a pool has its part reserved, so the victims
cannot take that part again.
"""

from collections.abc import Collection

from dibs.core.claims.timeline import free_throughout, needed_of_pools
from dibs.core.jobs.attempts import Attempts
from dibs.core.queue.queue import Lane
from dibs.core.workers.site_pools import SitePools
from dibs.core.workers.worker import ActiveAttempt
from dibs.model.states import Reason
from dibs.model.text.timestamps import NEVER


def reclaim_pools(pools: SitePools, runs: Attempts, now: int) -> None:
    for name, (first, _) in pools.divisions.items():
        if first and first.heap and not first.beyond_quota:
            for run in _victims(pools, name, first, now):
                runs.stop(run, Reason.PREEMPTED, run.notice_ms())


def _victims(pools: SitePools, name: str, lane: Lane, now: int) -> list[ActiveAttempt]:
    """Chooses the youngest attempts that would free enough of one pool, or none if that cannot be done.

    Enough must stay free for as long as the lane's first task needs, whatever bookings open meanwhile.
    """
    beyond = [run for run in pools.runs.values() if run.beyond_quota and run.yields_to(lane)]
    if not (beyond := [run for run in beyond if name in dict(run.grant)]):
        return []
    ends = {run: max(now + 1, run.ends_at) for run in pools.runs.values()}
    until = min(NEVER, now + max(run.notice_ms() for run in beyond) + needed_of_pools(lane.spec))

    def enough_without(gone: Collection[ActiveAttempt]) -> bool:
        free = free_throughout(pools, ends | dict.fromkeys(gone, 0), (), now, until)
        return free[name] >= dict(pools.needed_by(lane.spec))[name]

    if enough_without(()) or not enough_without(beyond):
        return []
    # An attempt that was to stop for a booking would run on in a victim's place.
    ends |= {run: max(now + 1, run.own_end(run.task_range.spec)) for run in beyond}
    beyond.sort(key=lambda run: (bool(run.attempt.stop), run.attempt.started_at, run.attempt.key))
    victims: list[ActiveAttempt] = []
    while not enough_without(victims):
        victims.append(beyond.pop())
    return victims

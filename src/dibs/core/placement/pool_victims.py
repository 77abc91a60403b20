"""Takes back the site resources that preemptible attempts hold beyond a quota, once others wait for them.

No other attempt is preempted to free a pool. The first lane of a pool has its part reserved, so the victims
cannot take that part again.
"""

from dibs.core.jobs.attempts import Attempts
from dibs.core.queue.queue import Lane
from dibs.core.queue.shares import Shares
from dibs.core.workers.site_pools import SitePools
from dibs.core.workers.worker import ActiveAttempt
from dibs.model.states import Reason


def reclaim_pools(pools: SitePools, shares: Shares, runs: Attempts) -> None:
    for name, (first, _, _) in pools.divisions.items():
        if first and first.heap and not first.beyond_quota:
            for run in _victims(pools, shares, name, first):
                runs.stop(run, Reason.PREEMPTED, run.notice_ms())


def _victims(pools: SitePools, shares: Shares, name: str, lane: Lane) -> list[ActiveAttempt]:
    """Chooses the youngest attempts that would free enough of one pool, or none if that cannot be done."""
    if (missing := dict(pools.needed_by(lane.spec))[name] - pools.free[name]) <= 0:
        return []
    held = {run: amount for run in pools.runs.values() if (amount := dict(run.grant).get(name))}
    beyond = [run for run in held if run.beyond_quota and run.yields_to(lane) and _over(shares, run, name)]
    beyond.sort(key=lambda run: (bool(run.attempt.stop), run.attempt.started_at, run.attempt.key))
    victims: list[ActiveAttempt] = []
    while beyond and missing > 0:
        victims.append(beyond.pop())
        missing -= held[victims[-1]]
    return victims if missing <= 0 else []


def _over(shares: Shares, run: ActiveAttempt, name: str) -> bool:
    spec = run.task_range.spec
    return any(share.quota_unused().get(name, 0) < 0 for share in shares.limiting(spec.user, spec.group))

"""Chooses the idle holders of GPUs whose end would let a waiting task or lease start.

Each choice is tried on a copy of the worker from which the victims have gone. The lanes that are ahead in the
queue take what they can of that copy first, so the waiting task must really be the one that would start.
Quotas, guarantees, bookings and earmarks apply as in `Placement`, and where there is doubt, nobody is chosen.
"""

from collections.abc import Collection, Iterable
from copy import copy
from itertools import islice

from dibs.core.claims.lifecycle import Claims
from dibs.core.claims.timeline import beside_paused, needed_ms, unbooked
from dibs.core.events import EventContext
from dibs.core.jobs.tasks import Tasks
from dibs.core.placement.earmarks import Earmark, Earmarks, plan, usable_capacity
from dibs.core.placement.selector_scores import Selection
from dibs.core.queue.guarantees import Guarantees
from dibs.core.queue.queue import Lane
from dibs.core.queue.quotas import Quotas
from dibs.core.queue.ranking import Ranking
from dibs.core.queue.shares import SHORT_GRACE_MS
from dibs.core.workers.active_attempt import ActiveAttempt
from dibs.core.workers.capacity import take, with_freed, within
from dibs.core.workers.fleet import Fleet
from dibs.core.workers.worker import WorkerState
from dibs.model.policy import Policy
from dibs.model.resources import DEVICE, GPU, Amounts
from dibs.model.states import LIVE_CLAIM, Reason

_MOST_LANES = 1000
_MOST_AHEAD, _MOST_TASKS = 32, 256
"""This many lanes ahead take their turn on a worker's copy, each with up to this many tasks."""
_MOST_TRIALS = 200
"""One choice tries at most this many pairs of a lane and a worker."""

Victim = list[ActiveAttempt]
"""The attempts that end together, such as the ranks of one job."""


class IdleVictims:
    """Finds the first lane that waits for idle GPUs, and the fewest holders that are in its way."""

    def __init__(
        self,
        context: EventContext,
        policy: Policy,
        tasks: Tasks,
        fleet: Fleet,
        ranking: Ranking,
        quotas: Quotas,
        guarantees: Guarantees,
        claims: Claims,
        selection: Selection,
        earmarks: Earmarks,
    ) -> None:
        self._context = context
        self._policy = policy
        self._tasks = tasks
        self._fleet = fleet
        self._ranking = ranking
        self._quotas = quotas
        self._guarantees = guarantees
        self._claims = claims
        self._selection = selection
        self._earmarks = earmarks
        self._ahead: list[Lane] = []
        self._trials_left = 0

    def choose(self, candidates: list[Victim]) -> tuple[int, list[Victim]] | None:
        """Returns a waiting job or lease, and the candidates to end for it. The first candidates go first."""
        if self._tasks.has_overdue_timers:
            return None
        self._ahead, self._trials_left = [], _MOST_TRIALS
        for lane in islice(self._ranking.heads(), _MOST_LANES):
            if self._is_held_back(lane):
                continue
            # An array's tasks are not ended for each other, since the next would be as idle.
            others = [victim for victim in candidates if victim[0].task_range.job != lane.head.job]
            if lane.spec.shape.needs_gpu and (victims := self._for(lane, others)):
                return lane.head.job, victims
            if not self._policy.backfill or self._trials_left <= 0:
                break
            if len(self._ahead) < _MOST_AHEAD:
                self._ahead.append(lane)
        return None

    def _is_held_back(self, lane: Lane) -> bool:
        """Whether the lane's first task would wait even on an empty site."""
        return bool(
            not self._fleet.least_grant(lane.spec.shape)
            or (lane.spec.max_running and self._tasks.capped(lane.head))
            or self._quotas.exceeded_by(lane)
            or self._guarantees.hold_back(lane)
        )

    def _for(self, lane: Lane, candidates: list[Victim]) -> list[Victim]:
        by_worker: dict[WorkerState, list[Victim]] = {}
        for victim in candidates:
            for run in victim:
                by_worker.setdefault(run.worker, []).append(victim)
        found: dict[WorkerState, list[Victim]] = {}
        for worker, here in by_worker.items():
            if len(found) < lane.spec.nodes and (victims := self._fewest(lane, worker, here)):
                found[worker] = victims
        if not found:
            return []
        # The workers on which the task can start anyway, once what is already stopping has gone.
        workers = (one for one in self._fleet.eligible_workers(lane.spec.shape) if one not in found)
        ready = islice((one for one in workers if self._starts(lane, one, [])), lane.spec.nodes)
        needed = lane.spec.nodes - len(list(ready))
        if needed > len(found):
            return []
        return [victim for victims in islice(found.values(), needed) for victim in victims]

    def _fewest(self, lane: Lane, worker: WorkerState, candidates: list[Victim]) -> list[Victim]:
        """Returns the victims that the lane needs on one worker. There are none if no victims would help."""
        if self._trials_left <= 0 or not self._without(worker, _runs(candidates), lane):
            return []
        self._trials_left -= 1
        if not self._starts(lane, worker, candidates):
            return []
        chosen = list(candidates)
        for victim in reversed(candidates):
            if self._starts(lane, worker, rest := [other for other in chosen if other is not victim]):
                chosen = rest
        # A task that lacks only the victims' CPUs or memory is not waiting for their GPUs.
        return [] if self._starts(lane, worker, chosen, keep_gpus=True) else chosen

    def _starts(
        self, lane: Lane, worker: WorkerState, victims: list[Victim], keep_gpus: bool = False
    ) -> bool:
        """Whether the lane's first task would start on the worker once the victims have gone."""
        if not (trial := self._without(worker, _runs(victims), lane)):
            return False
        for run in _runs(victims) if keep_gpus else ():
            if run.worker is worker:
                take(
                    trial.free,
                    tuple(pair for pair in run.grant if pair[0] == GPU or pair[0].startswith(DEVICE)),
                )
        earmarked, held = [one.lane for one in self._earmarks.get(worker, ())], list[Earmark]()
        for other in self._ahead:
            left = min(other.tasks, _MOST_TASKS)
            while left and other.spec.nodes == 1 and (grant := self._fit(other, worker, trial, held)):
                take(trial.free, grant)
                left -= 1
            if left and other in earmarked and (earmark := plan(other, trial, self._context.now)):
                held.append(earmark)
        return self._fit(lane, worker, trial, held) is not None

    def _without(
        self, worker: WorkerState, victims: Collection[ActiveAttempt], lane: Lane
    ) -> WorkerState | None:
        """Copies a worker without the victims and what is stopping, if the lane's task would then fit."""
        gone = {run for run in worker.runs.values() if run in victims or self._is_leaving(run)}
        free = with_freed(worker.free, (run.grant for run in gone))
        if not (worker.usable and worker.fit(lane.spec.shape, free, stretch=False)):
            return None
        trial = copy(worker)
        trial.free, trial.runs = free, {key: run for key, run in worker.runs.items() if run not in gone}
        return trial

    def _is_leaving(self, run: ActiveAttempt) -> bool:
        """Whether a holder is stopping, and either will soon have gone or was itself ended for being idle."""
        if run.is_claim:
            return self._claims.live[run.task_range.job].state not in LIVE_CLAIM
        stop = run.attempt.stop
        return stop is Reason.IDLE or (stop is not None and run.ends_at <= self._context.now + SHORT_GRACE_MS)

    def _fit(
        self, lane: Lane, worker: WorkerState, trial: WorkerState, held: list[Earmark]
    ) -> Amounts | None:
        spec, now = lane.spec, self._context.now
        if self._selection.score(spec, worker) is None:
            return None
        caps = {name: most // spec.nodes for name, most in (self._quotas.caps(lane) or {}).items()}
        free = beside_paused(trial, within(unbooked(trial, needed_ms(spec), now), caps), spec.claim_ms, now)
        if self._guarantees.enabled:
            free = within(free, self._guarantees.caps(lane, worker))
        return trial.fit(spec.shape, usable_capacity(free, held, spec, now))


def _runs(victims: Iterable[Victim]) -> list[ActiveAttempt]:
    return [run for victim in victims for run in victim]

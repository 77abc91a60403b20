"""Reserves each paused attempt's way back to its CPUs and GPUs, and resumes the attempt when they are free.

The way back works like an earmark. It has the time by which the capacity is certain to be free, and a task
may start only if it ends by then or leaves enough, unless the paused attempt would yield to it anyway.
Attempts resume at the end of a decision, so that work which would pause them again gets its turn first.

An attempt that a user has paused has no way back until it is released. It then has to fit its quota and the
guarantees again, and lets a job go first that has been waiting since before the attempt started.

Ways back are worked out from the stored attempts, and are not stored themselves.
"""

from collections.abc import Iterable, Iterator

from dibs.core.claims.timeline import Timeline
from dibs.core.events import EventContext
from dibs.core.jobs.attempts import Attempts
from dibs.core.placement.earmarks import Earmarks, drain
from dibs.core.queue.guarantees import Guarantees
from dibs.core.queue.shares import Shares
from dibs.core.workers.active_attempt import ActiveAttempt, shortest_gap_ms
from dibs.core.workers.capacity import Capacity, exceeded, lacking, take, with_freed
from dibs.core.workers.fleet import Fleet
from dibs.core.workers.gpu_access import Consider
from dibs.core.workers.worker import WorkerState
from dibs.model.jobs.pauses import PauseCause, is_given_back
from dibs.model.resources import Shape, device_ids
from dibs.model.states import Reason
from dibs.model.text.timestamps import NEVER


class WaysBack:
    """Sets `resumes_by` and `spare` on the paused attempts, which `timeline.beside_paused` enforces."""

    def __init__(
        self,
        context: EventContext,
        fleet: Fleet,
        runs: Attempts,
        shares: Shares,
        guarantees: Guarantees,
        earmarks: Earmarks,
    ) -> None:
        self._context = context
        self._fleet = fleet
        self._runs = runs
        self._pauses = runs.pauses
        self._shares = shares
        self._guarantees = guarantees
        self._earmarks = earmarks
        self._valid: dict[WorkerState, tuple[int, int]] = {}
        """The version of each worker that its plan is for, and the first time in the plan."""

    def review(self) -> None:
        """Plans again on each worker where something has changed. Call this after every start."""
        valid, self._valid = self._valid, {}
        for worker in list(self._pauses.workers):
            version, until = valid.get(worker, (-1, 0))
            if version != worker.version or until < self._context.now:
                until = self._plan(worker)
            self._valid[worker] = worker.version, until

    def resume(self, pausable_too: bool) -> None:
        """Resumes the attempts whose turn has come. Only pausable ones need to wait for a decision's end."""
        self.review()
        for worker in [worker for worker, (_, until) in self._valid.items() if until <= self._context.now]:
            before = len(worker.paused)
            for run in _in_order(worker, self._context.now):
                if (pausable_too or not run.task_range.spec.pausable) and self._is_ready(run):
                    self._pauses.resume(run)
            if len(worker.paused) < before:
                self._plan(worker)
                self._ends_moved(worker)

    def put_off(self, lenders: list[ActiveAttempt], length_ms: int) -> None:
        """Notes that a short task takes the place of these attempts, which must then wait their turn."""
        for run in lenders:
            run.resumes_by = self._context.now + length_ms

    def obstacle(self, run: ActiveAttempt) -> str | None:
        """Says what keeps a paused attempt from having a way back, other than a user's pause."""
        worker, spec, now = run.worker, run.task_range.spec, self._context.now
        for gpu in worker.gpus.denied(device_ids(run.lent), spec.user, Consider.OPEN):
            return f"GPU {gpu} of {worker.name} {worker.gpus.state_of(gpu)}"
        if worker.parent_claim or not _is_readmitted(run):
            return None
        for share in () if spec.preemptible else self._shares.limiting(spec.user, spec.group):
            waiting = {other for other in share.runs if other.is_paused and other.counted != other.grant} | {
                run
            }
            if exceeded(self._shares.left_for(share, now, run.remaining_ms(now), waiting), run.whole):
                return f"it would exceed {share.name}'s quota"
        self._guarantees.refresh()
        if exceeded(self._guarantees.caps_now(spec, worker, now), run.lent):
            return f"what is free is guaranteed to {self._guarantees.for_spec(spec, now).owed_to}"
        for earmark in self._earmarks.get(worker, ()):
            # A job that needs what this attempt keeps cannot go first.
            if run in earmark.waits_for or not exceeded(earmark.spare, run.lent):
                continue
            if run.remaining_ms(now) <= earmark.gap_ms(now) and not lacking(worker.free, run.lent):
                continue
            if earmark.lane.heap and not spec.preemptible and run.stays_paused_for(earmark.lane):
                return f"{earmark.lane.noun} {earmark.job} is within its group's guarantee, and goes first"
            if run.resumes_by is None and earmark.predates(run):
                return f"{earmark.lane.noun} {earmark.job} has waited since before it started, and goes first"
        return None

    def _plan(self, worker: WorkerState) -> int:
        """Gives the paused attempts on a worker their ways back. Returns when the plan must be made again."""
        now, until = self._context.now, NEVER
        starts: dict[ActiveAttempt, int | None] = dict.fromkeys(worker.paused)
        spares: dict[ActiveAttempt, Capacity] = {}
        timeline, booked, free = None, None, dict(worker.free)
        holders = {run: run.grant for run in worker.runs.values() if not run.never_ends}
        for run in _in_order(worker, now):
            assert run.pause
            if lacking(worker.total, run.lent):  # The worker has shrunk.
                self._runs.stop(run, Reason.PREEMPTED)
            if run.attempt.stop or run.pause.held_by:
                continue
            if _is_readmitted(run):
                until = 0  # Quotas and earmarks change while the worker's version stays.
                run.own_guarantee_applies = self._is_guaranteed(run)
            if self.obstacle(run):
                continue
            timeline = timeline or Timeline(worker, self._end_of, set(worker.calendar))
            booked = booked or (Timeline(worker, self._end_of) if worker.calendar else None)
            if (start := self._earliest(run, timeline, booked)) < NEVER:
                for one in filter(None, (timeline, booked)):
                    one.reserve(run.lent, start, min(NEVER, start + run.remaining_ms(now)))
            elif lacking(with_freed(free, holders.values()), run.lent):
                continue  # A service is in the way, so nothing is gained by keeping capacity idle.
            else:
                spares[run], _, _ = drain(run.lent, free, holders)
            starts[run], until = start, min(until, start)
            take(free, run.lent)
            holders[run] = run.lent
        changed = False
        for run, moment in starts.items():
            spare = spares.get(run, {})
            if timeline and moment is not None and moment < NEVER:
                spare = timeline.capacity(moment, moment + 1)
            spare = {name: max(0, amount) for name, amount in spare.items() if is_given_back(name)}
            changed |= (moment, spare) != (run.resumes_by, run.spare)
            run.resumes_by, run.spare = moment, spare
            run.ends_at = run.end_under(run.task_range.spec)
        if changed:
            self._ends_moved(worker)
        return until

    def _is_guaranteed(self, run: ActiveAttempt) -> bool:
        share = self._shares.group_shares.get(run.attempt.group or "")
        if not share or share.guarantee.keys().isdisjoint(dict(run.lent)):
            return False
        return not exceeded(share.guarantee, tuple(share.charged.items()))

    def _ends_moved(self, worker: WorkerState) -> None:
        for place in (worker, self._fleet.pools):
            self._fleet.touch(place)
            self._runs.deadlines.review(place)

    def _end_of(self, run: ActiveAttempt) -> int:
        return max(self._context.now + 1, run.ends_at)

    def _earliest(self, run: ActiveAttempt, unbooked: Timeline, booked: Timeline | None) -> int:
        """Returns when an attempt can resume. A booking pauses it again, so a gap between two is enough."""
        shape, now = Shape(run.lent), self._context.now
        found = unbooked.earliest(shape, min(run.remaining_ms(now), NEVER // 2), now)
        if found and booked:
            gap_ms = min(run.remaining_ms(now), shortest_gap_ms(run.pause_ms))
            found = booked.earliest(shape, gap_ms, found[0])
        return found[0] if found else NEVER

    def _is_ready(self, run: ActiveAttempt) -> bool:
        worker, host, pause = run.worker, run.worker.host, run.pause
        if not pause or run.resumes_by is None or run.resumes_by > self._context.now:
            return False
        if not host.online or host.unknown_attempts or lacking(worker.free, run.lent) or self.obstacle(run):
            return False
        # The work that it was paused for may still be waiting for others to go.
        if pause.for_id and any(
            one.pause and one.pause.for_id == pause.for_id for one in self._pauses.pausing
        ):
            return False
        preempting = (earmark for earmark in self._earmarks.get(worker, ()) if earmark.preempting)
        return not any(exceeded(earmark.spare, run.lent) for earmark in preempting)


def ways_back_last(workers: Iterable[WorkerState]) -> Iterator[WorkerState]:
    """Keeps the order of the workers, but puts off those on which a paused attempt waits to resume."""
    later = []
    for worker in workers:
        if any(run.resumes_by is not None and not run.task_range.spec.preemptible for run in worker.paused):
            later.append(worker)
        else:
            yield worker
    yield from later


def _is_readmitted(run: ActiveAttempt) -> bool:
    """Whether an attempt must fit the quotas again, since a user's pause is the cause of its delay."""
    return not run.task_range.spec.pausable or bool(run.pause and run.pause.cause is PauseCause.REQUEST)


def _in_order(worker: WorkerState, now: int) -> list[ActiveAttempt]:
    """Orders the paused attempts. Those paused for short jobs go first, by when their allowance ends.

    One that has only just paused is ahead of them all, or another would resume in the short job's place.
    """

    def rank(run: ActiveAttempt) -> tuple[object, ...]:
        assert run.pause
        began = run.pause.freed_at or 0
        due = began + run.allowance_ms(began) if run.pause.cause is PauseCause.SHORT_JOB else NEVER
        waits = due == NEVER or (run.resumes_by or 0) > now
        return waits, due, run.beyond_quota, -run.task_range.spec.priority, began, run.key

    return sorted(worker.paused, key=rank)

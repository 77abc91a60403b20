"""Pauses and resumes attempts, and keeps capacity, shares and charges in step with them.

An attempt holds its whole grant until its worker reports it paused, and again from the order to resume. From
the order to pause until it runs again, it also holds RAM for the memory of its GPUs. Orders are numbered and
safe to repeat, and only the answer to the last one counts, so a crash at any step loses nothing.

This module decides nothing but how an attempt makes way for a booking. `preemption.py` and `short_jobs.py`
choose whom to pause, and `way_back.py` chooses when each resumes.
"""

from collections.abc import Callable
from typing import TypeVar

from dibs.core.claims.deadlines import Deadlines
from dibs.core.claims.timeline import Timeline
from dibs.core.events import EventContext
from dibs.core.queue.shares import Shares
from dibs.core.workers.active_attempt import ActiveAttempt
from dibs.core.workers.capacity import give, take
from dibs.core.workers.fleet import Fleet
from dibs.core.workers.worker import WorkerState
from dibs.model.jobs.pauses import REMEMBERED_PAUSES, Pause, PauseCause, PauseHistory, PausePhase
from dibs.model.protocol.worker_messages import PauseState, SetPaused
from dibs.model.states import Kind
from dibs.model.text.timestamps import NEVER

K = TypeVar("K")

_FOR = {
    PauseCause.PRIORITY: "for {}, which has a higher priority",
    PauseCause.QUOTA: "for {}, since it was beyond a quota",
    PauseCause.GUARANTEE: "for {}, which is within its group's guarantee",
    PauseCause.BOOKING: "for {}",
    PauseCause.SHORT_JOB: "for {}, which is short",
}


def purpose(pause: Pause, other: str) -> str:
    """Says why the scheduler paused an attempt, in words that follow "paused". `other` names `for_id`."""
    return _FOR[pause.cause].format(other)


class Pauses:
    """Holds the attempts that are pausing, paused or resuming, and moves each from one phase to the next."""

    def __init__(
        self,
        context: EventContext,
        fleet: Fleet,
        shares: Shares,
        deadlines: Deadlines,
        charge: Callable[[ActiveAttempt, int, int], None],
    ) -> None:
        self._context = context
        self._fleet = fleet
        self._shares = shares
        self._deadlines = deadlines
        self._charge = charge
        self.pausing: dict[ActiveAttempt, int] = {}
        """The attempts whose workers have yet to report them paused, each with when it was last asked."""
        self.workers: dict[WorkerState, None] = {}
        """The workers and open claims on which an attempt is paused."""
        self.held: dict[ActiveAttempt, None] = {}
        """The attempts that their owners keep paused."""

    def track(self, run: ActiveAttempt) -> None:
        """Enters an attempt in the tables that suit its phase, and removes it from the others."""
        pause, worker = run.pause, run.worker
        if run.is_pausing:
            self.pausing.setdefault(run, self._context.now)
        else:
            self.pausing.pop(run, None)
        _mark(worker.paused, run, run.is_paused)
        _mark(self.workers, worker, bool(worker.paused))
        _mark(self.held, run, bool(pause and pause.held_by and not pause.binding))

    def make_way(self, run: ActiveAttempt, cause: PauseCause, for_id: int, kind: str) -> None:
        """Pauses an attempt that is running or resuming, for a job, lease or booking."""
        pause = Pause(cause, self._context.now, for_id, gpu_bytes=run.gpu_bytes)
        self.begin(run, pause)
        self._audit(run, "job.pause", purpose(pause, f"{kind} {for_id}"))

    def begin(self, run: ActiveAttempt, pause: Pause) -> None:
        """Orders the pause of an attempt that is running or resuming."""
        history = run.attempt.pauses = run.attempt.pauses or PauseHistory()
        self._file_current(history)
        # The attempt now ends later than the bookings on its worker have allowed for.
        history.current, run.attempt.yields = pause, True
        self._order(run)

    def resume(self, run: ActiveAttempt) -> None:
        """Orders a paused attempt to resume. Its CPUs and GPUs must be free."""
        history, pause = run.attempt.pauses, run.pause
        assert history and pause
        self._retake(history, pause, self._context.now)
        self._order(run)
        if pause.cause is not PauseCause.REQUEST:
            self._audit(run, "job.resume", None)

    def _order(self, run: ActiveAttempt) -> None:
        assert run.attempt.pauses
        run.attempt.pauses.orders += 1
        self.apply(run)
        self.repeat_order(run)

    def repeat_order(self, run: ActiveAttempt) -> None:
        """Sends the last order, as is needed again whenever the attempt's worker opens a session."""
        history, pause = run.attempt.pauses, run.pause
        if history and pause and not run.attempt.stop:
            paused = pause.phase is not PausePhase.RESUMING
            order = SetPaused(run.key, history.orders, paused, pause.gpu_bytes)
            self._context.order(run.worker.name, order)
            if run in self.pausing:
                self.pausing[run] = self._context.now
            self._deadlines.set(run, run.worker_deadline)

    def answered(self, run: ActiveAttempt, state: PauseState) -> None:
        """Applies a worker's answer to an order."""
        history, pause, now = run.attempt.pauses or PauseHistory(), run.pause, self._context.now
        if state.number > history.orders:
            self._catch_up(run, state)
        if not pause or state.number != history.orders or run.is_paused or run.attempt.stop:
            return
        if not state.paused:
            self._file_current(history)
            history.stopped_ms, history.failure = state.paused_ms, state.failure
            if state.failure:
                self._audit(run, "job.resume", f"it could not be paused: {state.failure}")
        elif pause.phase is PausePhase.PAUSING:
            if not run.worker.parent_claim:
                self._charge(run, run.attempt.charged_until(now), now)
                run.worker_deadline = NEVER
            pause.freed_at, pause.gpu_bytes = now, min(pause.gpu_bytes, state.gpu_bytes)
        self.apply(run)

    def _catch_up(self, run: ActiveAttempt, state: PauseState) -> None:
        """Follows a worker that has had orders which the database lacks, as after a backup was restored."""
        history = run.attempt.pauses = run.attempt.pauses or PauseHistory()
        history.orders = state.number
        if state.paused and not run.pause:
            now = self._context.now
            history.current = Pause(PauseCause.REQUEST, now, freed_at=now, retaken_at=now)
            self._charge(run, run.attempt.charged_until(now), now)
        self._order(run)

    def apply(self, run: ActiveAttempt) -> None:
        """Brings all that follows from an attempt's pause up to date, after a change to that pause."""
        give(run.worker.free, run.grant)
        run.follow_pause()
        take(run.worker.free, run.grant)
        for place in self._fleet.places(run.worker, run.grant):
            self._fleet.touch(place)
        if not run.worker.parent_claim:
            self._shares.recount(run)
        self.track(run)
        self._deadlines.set(run, run.worker_deadline)
        self._context.changes.attempts[run.key] = run.attempt

    def close(self, run: ActiveAttempt, ended_at: int) -> None:
        """Ends the pause of an attempt that has ended, and that holds nothing any more."""
        history, pause = run.attempt.pauses, run.pause
        assert history and pause
        if run.is_paused:
            self._retake(history, pause, max(ended_at, pause.freed_at or 0))
        self._file_current(history)
        run.follow_pause()
        self.track(run)

    def _retake(self, history: PauseHistory, pause: Pause, now: int) -> None:
        freed_ms = now - (pause.freed_at or now)
        pause.retaken_at = now
        history.freed_ms += freed_ms
        history.lent_ms += freed_ms * (pause.cause is PauseCause.SHORT_JOB)

    def _file_current(self, history: PauseHistory) -> None:
        if pause := history.current:
            history.current = None
            history.stopped_ms += self._context.now - pause.asked_at
            if pause.freed_at is not None:
                history.past = [*history.past, pause][-REMEMBERED_PAUSES:]

    def spare_for_booking(self, run: ActiveAttempt) -> bool:
        """Pauses an attempt whose deadline is near. Returns False if the attempt must be stopped instead.

        That is so for downtime, if the booking needs what a paused attempt keeps, and if the pause fails or
        has not finished when the booking is to open.
        """
        worker, now = run.worker, self._context.now
        if worker.parent_claim or run.attempt.stop or not run.pauses_for_bookings:
            return False
        if run.pool_deadline <= run.worker_deadline:
            return False
        if run in self.pausing:
            self._deadlines.postpone(run, give_up_at := self._give_up_at(run))
            return now < give_up_at
        booked = worker.calendar.during(run.deadline, run.deadline)
        if (
            run.is_paused
            or not (booked and run.can_pause)
            or any(one.kind is Kind.DOWNTIME for one in booked)
        ):
            return False
        others = Timeline(worker, lambda other: 0 if other is run else other.ends_at)
        if others.holds_until(run.kept, now) <= max(now, run.deadline):
            return False
        self.make_way(run, PauseCause.BOOKING, booked[-1].id, booked[-1].kind)
        return True

    def _give_up_at(self, run: ActiveAttempt) -> int:
        """Returns until when a booking waits for an attempt that is being paused."""
        pause, ordered_at = run.pause, self.pausing[run]
        if not run.worker.online:  # The worker gets its order, and its time, when it is back.
            return NEVER
        if pause and pause.held_by and pause.asked_at == ordered_at:  # A user cannot delay the booking.
            return run.deadline
        return max(run.deadline, ordered_at + run.pause_ms)

    def _audit(self, run: ActiveAttempt, action: str, detail: str | None) -> None:
        self._context.audit(action, run.task_range.job, run.task_range.spec.user, detail)


def _mark(table: dict[K, None], key: K, present: bool) -> None:
    if present:
        table[key] = None
    else:
        table.pop(key, None)

"""Works out when each attempt must be gone because a booking needs its capacity.

Deadlines follow from the stored attempts and bookings, so they are not stored themselves, and cancelling a
booking lifts the deadlines that it caused.
"""

from operator import attrgetter

from dibs.core.claims.timeline import Timeline
from dibs.core.due_times import DueTimes
from dibs.core.events import EventContext
from dibs.core.workers.active_attempt import ActiveAttempt
from dibs.core.workers.fleet import Fleet
from dibs.core.workers.worker import WorkerState
from dibs.model.states import Kind
from dibs.model.text.timestamps import NEVER

_calendar = attrgetter("calendar")


class Deadlines:
    """Holds the times at which attempts must be stopped for bookings."""

    def __init__(self, context: EventContext, fleet: Fleet) -> None:
        self._context = context
        self._fleet = fleet
        self._stops = DueTimes[ActiveAttempt]()
        """When to stop each attempt, so that its grace period ends by its deadline."""
        self._booked: set[WorkerState] = set()
        """The workers that had bookings when last reviewed, and so may have deadlines to lift."""
        self.moved_claims: dict[int, None] = {}
        """The open claims whose deadlines have changed. `Claims` reads and clears this."""

    def review(self, worker: WorkerState) -> None:
        """Sets the deadlines on one worker, or those for the site's pools.

        The oldest flexible attempts stay longest, and preemptible ones outside a guarantee least. But an
        attempt that could no longer be paused in time does not get a deadline in another's place.
        """
        if not (worker.calendar or worker in self._booked):
            return
        (self._booked.add if worker.calendar else self._booked.discard)(worker)
        if not (flexible := [run for run in worker.runs.values() if run.flexible]):
            return
        timeline = Timeline(worker, lambda run: 0 if run.flexible else run.ends_at)
        pooled = worker is (pools := self._fleet.pools)
        opens = worker.calendar[0].start if worker.calendar and not pooled else NEVER

        def rank(run: ActiveAttempt) -> tuple[object, ...]:
            too_late = run.pauses_for_bookings and opens < min(run.deadline, self._context.now + run.pause_ms)
            preemptible = run.task_range.spec.preemptible + (pooled and run in pools.beyond_quota_at)
            return not too_late, preemptible, not run.guaranteed, run.attempt.started_at

        for run in sorted(flexible, key=rank):
            own_end, deadline = (
                run.own_end(run.task_range.spec),
                timeline.holds_until(run.grant, self._context.now),
            )
            if run.pause:  # A paused attempt may hold nothing that downtime takes, and must go all the same.
                downtime = (one.start for one in worker.calendar if one.kind is Kind.DOWNTIME)
                deadline = min(deadline, next(downtime, NEVER))
            # An attempt that should be gone by now must not push out those that started beside the booking.
            if (until := min(own_end, deadline)) > self._context.now:
                timeline.take(run.grant, until)
            if deadline >= own_end:
                deadline = NEVER
            # An attempt that is already due keeps its deadline, which would otherwise move along with the
            # clock.
            before = run.pool_deadline if pooled else run.worker_deadline
            if deadline != before and not before <= deadline <= self._context.now:
                self.set(run, deadline, pooled)
                self._fleet.touch(run.worker)

    def review_changed(self) -> None:
        """Sets the deadlines on the workers that have changed since the last decision."""
        changed = self._fleet.placement_dirty
        if any(map(_calendar, changed)) or self._booked:
            for worker in list(changed):
                self.review(worker)

    def review_for(self, run: ActiveAttempt) -> None:
        """Sets the deadlines beside a new attempt that is flexible, or that counts on such a one's end."""
        for place in self._fleet.places(run.worker, run.grant):
            self.review(place)

    def follow_claim(self, run: ActiveAttempt, end: int) -> None:
        """Gives an attempt the end of the claim that it runs in or draws from."""
        if end == (run.pool_deadline if run.drawn_from else run.worker_deadline):
            return
        self.set(run, end, pooled=bool(run.drawn_from))
        if run.drawn_from:
            self._fleet.touch(run.worker)
            # A booking of its worker may now count on this end, even if the pool booking is extended.
            if end < run.own_end(run.task_range.spec) and not run.attempt.yields:
                run.attempt.yields, self._context.changes.attempts[run.key] = True, run.attempt

    def set(self, run: ActiveAttempt, deadline: int, pooled: bool = False) -> None:
        if pooled:
            run.pool_deadline = deadline
        else:
            run.worker_deadline = deadline
        run.deadline = deadline = min(run.worker_deadline, run.pool_deadline)
        run.ends_at = run.end_under(run.task_range.spec)
        if run.is_claim:
            self.moved_claims[run.task_range.job] = None
        elif deadline < run.own_end(run.task_range.spec):
            # The grace period is cut to half of a short stay, or the attempt would be stopped as soon as it
            # started.
            stay_ms = deadline - (run.attempt.started_at or 0)
            pausing = run.pauses_for_bookings and run.supports_pause and not run.worker.parent_claim
            pausing = pausing and run.worker_deadline < run.pool_deadline  # A pause frees no pool.
            notice_ms = run.pause_ms if pausing else run.task_range.spec.grace_ms
            self._stops.set(run, deadline - min(notice_ms, stay_ms // 2))
        else:
            self.forget(run)

    def postpone(self, run: ActiveAttempt, until: int) -> None:
        """Makes an attempt that has been due, and is being paused, due again at that time."""
        self._stops.set(run, until)

    def forget(self, run: ActiveAttempt) -> None:
        self._stops.set(run, NEVER)

    @property
    def next_due(self) -> int:
        return self._stops.earliest

    def take_due(self) -> list[ActiveAttempt]:
        return self._stops.take_due(self._context.now)

"""Starts tasks inside open leases and bookings.

The tasks that were submitted to a claim go first. While none of those waits, a booking also takes its owner's
other queued tasks, so that booked capacity does not stand idle. A pool booking has no worker on which to
start anything, so `Placement` starts its tasks.
"""

from collections.abc import Iterable

from dibs.core.claims.lifecycle import Claims
from dibs.core.claims.timeline import needed_ms
from dibs.core.events import EventContext
from dibs.core.jobs.attempts import Attempts
from dibs.core.jobs.tasks import Tasks
from dibs.core.queue.queue import Lane, Queue
from dibs.core.queue.ranking import Ranking
from dibs.core.workers.worker import WorkerState
from dibs.model.records import Claim
from dibs.model.resources import CPU
from dibs.model.states import ClaimState, Kind


class ClaimTasks:
    """Fills the open claims with tasks."""

    def __init__(
        self,
        context: EventContext,
        queue: Queue,
        tasks: Tasks,
        runs: Attempts,
        ranking: Ranking,
        claims: Claims,
    ) -> None:
        self._context = context
        self._queue = queue
        self._tasks = tasks
        self._runs = runs
        self._ranking = ranking
        self._claims = claims

    def serve(self) -> None:
        """Starts the tasks that were submitted to each claim: strictly by priority, then in submit order."""
        queues = self._tasks.claim_queues
        for claim_id in [claim_id for claim_id, queue in queues.items() if not queue.lanes]:
            del queues[claim_id]
        for claim, inner in self._usable(queues):
            queue = queues[claim.id]
            while queue.lanes:
                lanes = (lane for lane in queue.lanes.values() if inner.fit(lane.spec.shape, inner.total))
                lane = min(lanes, key=lambda lane: (-lane.spec.priority, lane.age), default=None)
                if lane is None or not self._start(lane, claim, inner):
                    break

    def fill(self, may_yield: bool) -> None:
        """Starts the owner's other tasks in each booking, unless tasks submitted to the booking are waiting.

        With `may_yield`, that includes tasks that might have to be stopped when the booking ends.
        """
        for claim, inner in self._usable(self._claims.open_bookings):
            if (
                claim.kind is not Kind.BOOKING
                or claim.site
                or not self._queue.lanes
                or CPU not in inner.total
            ):
                continue
            if not self._claims.awaited(claim.id):
                while self._fill_one(claim, inner, may_yield):
                    pass

    def _fill_one(self, claim: Claim, inner: WorkerState, may_yield: bool) -> bool:
        if not (fitting := self._queue.shapes.fitting(inner.free)):
            return False
        left_ms = claim.end - self._context.now
        for lane in self._ranking.heads(
            lambda group: fitting, claim.user, lambda table: table.may_fit(inner.free)
        ):
            length_ms = needed_ms(lane.spec) if may_yield and not lane.spec.pausable else lane.spec.claim_ms
            if (
                not (lane.spec.lease or lane.spec.claim)
                and lane.spec.nodes == 1
                and lane.user_group == claim.group
                and length_ms <= left_ms
                and self._start(lane, claim, inner)
            ):
                self._ranking.starting(lane)
                return True
        return False

    def _usable(self, among: Iterable[int]) -> list[tuple[Claim, WorkerState]]:
        claims = self._claims
        both = ((claims.live[claim], claims.open[claim]) for claim in among if claim in claims.open)
        return [
            (c, inner)
            for c, inner in both
            if c.state is ClaimState.ACTIVE and inner.parent_claim and not inner.parent_claim.worker.fault
        ]

    def _start(self, lane: Lane, claim: Claim, inner: WorkerState) -> bool:
        """Tries to start the lane's first task in a claim. Returns whether the queue changed."""
        if inner.paused and any(run.resumes_by is not None for run in inner.paused):
            return False  # An attempt that waits to resume goes first.
        if self._tasks.capped(lane.head):
            self._tasks.park(lane)
        elif grant := inner.fit(lane.spec.shape, inner.free):
            self._runs.dispatch(lane, inner, grant)
            self._claims.in_use(claim.id)
        else:
            return False
        return True

"""The life of tasks outside a worker: waiting, being queued, and ending.

Every change of a span's state passes through here, which keeps the queue, the counts and the timers true.
"""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterator
from copy import copy
from heapq import heapify, heappop, heappush
from operator import attrgetter

from msgspec.structs import replace

from dibs.core.events import EventContext, Target
from dibs.core.queue.queue import Lane, Queue
from dibs.core.workers.capacity import Capacity
from dibs.model.records import JobRecord, Outcome, SchedulingSpec, TaskRange
from dibs.model.states import ENDED, Reason, State
from dibs.model.text.timestamps import NEVER, next_firing
from dibs.model.text.units import MINUTE, format_duration

_end = attrgetter("end")
_BACKLOG = (State.WAITING, State.QUEUED)
LONGEST_BACK_OFF_MS = MINUTE


class Tasks:
    def __init__(self, turn: EventContext, queue: Queue) -> None:
        self._turn = turn
        self._queue = queue
        self.jobs: dict[int, JobRecord] = {}
        self.backlog = 0
        self.backlog_amounts: Capacity = {}
        self.ended: deque[tuple[JobRecord, TaskRange, bool]] = deque()
        """Spans whose dependents are yet to be told, and whether each was its job's last."""
        self.unprepared = Queue(turn)
        self.unidentified: dict[TaskRange, None] = {}
        """Tasks that wait only to learn whether an identical one has run. Some may have ended."""
        self.claim_queues: dict[int, Queue] = {}
        self.members: dict[int, dict[int, None]] = {}
        """For each claim, the jobs that have had tasks meant for it."""
        self.cancel_causes: dict[TaskRange, str] = {}
        """For tasks that are being cancelled. A cause is stored only once its task has ended."""
        self._timers: list[tuple[int, TaskRange]] = []
        self._parked: dict[int, list[TaskRange]] = {}
        """Queued spans kept out of their lanes because their job is at its `max_running`."""

    def queue_of(self, terms: SchedulingSpec) -> Queue:
        """Tasks meant for a lease or booking compete only with each other."""
        if terms.prepares and not terms.shape.staged_on:
            return self.unprepared
        if terms.claim is None:
            return self._queue
        return self.claim_queues.get(terms.claim) or self.claim_queues.setdefault(
            terms.claim, Queue(self._turn)
        )

    def _enrol(self, span: TaskRange) -> None:
        if span.terms.claim is not None:
            self.members.setdefault(span.terms.claim, {})[span.job] = None

    def meant_for(self, claim: int) -> Iterator[TaskRange]:
        members = self.members.get(claim, {})
        for job in list(members):
            if job in self.jobs:
                yield from [span for span in self.jobs[job].spans if span.terms.claim == claim]
            else:
                del members[job]

    def load(self, job: JobRecord) -> None:
        self.jobs[job.id] = job
        for span in job.spans:
            if span.terms.claim is not None:
                self._enrol(span)
            if span.state in _BACKLOG:
                self._weigh(span, 1)
                if span.wake_at is not None:
                    span.wake_at = min(span.wake_at, self._turn.now + _longest_wait_ms(span))
                    self._arm(span)
            if span.terms.cache and span.identity is None:
                self.unidentified[span] = None

    def revive(self, job: JobRecord, span: TaskRange) -> None:
        """Takes an ended span back in as waiting. Call `settle` once its dependencies are worked out."""
        self.jobs[job.id] = job
        job.ended_at = span.outcome = span.wake_at = None
        span.failures = span.losses = 0
        span.identity = span.source = None
        span.held = False
        self._enrol(span)
        job.insert(bisect_left(job.spans, span.end, key=_end), span)
        self.move(span, State.WAITING)

    def extend(self, job: JobRecord, like: TaskRange, terms: SchedulingSpec) -> TaskRange:
        """Gives a live job one more task, which waits for what another does. Call `settle` on it."""
        span = TaskRange(job.id, job.size, job.size + 1, terms, held=like.held, unmet=like.unmet)
        job.insert(len(job.spans), span)
        job.waiting += 1
        self._weigh(span, 1)
        return span

    def find(self, target: Target) -> list[TaskRange]:
        """The live spans that a target touches, as they are."""
        job = self.jobs.get(target.job)
        if job is None or target.position is None:
            return list(job.spans) if job else []
        index = bisect_right(job.spans, target.position, key=_end)
        return [span for span in job.spans[index : index + 1] if span.first <= target.position]

    def select(self, target: Target) -> list[TaskRange]:
        """The live spans that hold exactly the target's tasks."""
        if target.position is None or target.job not in self.jobs:
            return self.find(target)
        if self.jobs[target.job].spans[0].terms.nodes > 1:
            return self.find(Target(target.job))  # What is done to one rank is done to all.
        return self.between(self.jobs[target.job], target.position, target.position + 1)

    def between(self, job: JobRecord, first: int, end: int) -> list[TaskRange]:
        for border in (first, end):
            for span in self.find(Target(job.id, border)):
                if span.first < border:
                    front = self._split(span, border)
                    self._arm(front)
                    if span in self.unidentified:
                        self.unidentified[front] = None
                    if front.state is State.QUEUED:
                        self.queue_of(front.terms).add(front)
        spans = job.spans
        return list(spans[bisect_right(spans, first, key=_end) : bisect_right(spans, end, key=_end)])

    def take(self, lane: Lane) -> TaskRange:
        """Takes the first task out of a lane. It stays queued until it is moved."""
        self.queue_of(lane.terms).moved(lane)
        head = lane.head
        if head.size == 1:
            self.queue_of(head.terms).remove(head)
            return head
        return self._split(head, head.first + 1)

    def _split(self, span: TaskRange, position: int) -> TaskRange:
        front = copy(span)
        front.end = span.first = position
        front.in_lane = False
        if span.in_lane:
            self.queue_of(span.terms).shrank(span, front.size)
        job = self.jobs[span.job]
        job.insert(bisect_left(job.spans, position, key=_end), front)
        self.touch(span)
        self.touch(front)
        return front

    def settle(self, span: TaskRange, since: int | None = None) -> None:
        """Queues a span that is not on a worker, unless it has something to wait for.

        `since` is for one that has in effect been queued for some time.
        """
        now = self._turn.now
        was_waiting = span.state is State.WAITING
        reusing = span.terms.cache and (span.identity is None or span.source is not None)
        if reusing and span.identity is None and not (span.held or span.unmet):
            self.unidentified[span] = None
        if (
            span.held
            or span.unmet
            or span.verdict
            or reusing
            or (was_waiting and span.wake_at is not None and span.wake_at > now)
        ):
            if not was_waiting:
                span.wake_at = None
            self.move(span, State.WAITING)
        elif not span.in_lane:
            if was_waiting:
                timeout_ms = span.terms.queue_timeout_ms
                span.queued_at = now if since is None else since
                span.wake_at = None if timeout_ms is None else span.queued_at + timeout_ms
            self.move(span, State.QUEUED)
            self.queue_of(span.terms).add(span)
        self._arm(span)

    def postpone(self, span: TaskRange, until: int) -> None:
        self.move(span, State.WAITING)
        span.wake_at = until
        self.settle(span)

    def amend(self, span: TaskRange, terms: SchedulingSpec) -> None:
        """Gives new terms to a span."""
        in_lane = span.in_lane
        if in_lane:
            self.queue_of(span.terms).remove(span)
        if span.state in _BACKLOG:
            self._weigh(span, -1)
        span.terms = terms
        self._enrol(span)
        if span.state in _BACKLOG:
            self._weigh(span, 1)
        if in_lane:
            self.queue_of(span.terms).add(span)
        self.touch(span)

    def finish(self, span: TaskRange, state: State, outcome: Outcome) -> None:
        self.move(span, state)
        if (cause := self.cancel_causes.pop(span, None)) and state is State.CANCELLED:
            outcome = replace(outcome, detail="; ".join(filter(None, (cause, outcome.detail))))
        span.outcome, span.wake_at = outcome, None
        job = self.jobs[span.job]
        job.remove(bisect_left(job.spans, span.end, key=_end))
        if not job.spans:
            job.ended_at = outcome.ended_at
            del self.jobs[job.id]
            self._parked.pop(job.id, None)
        self.ended.append((job, span, not job.spans))

    def move(self, span: TaskRange, state: State) -> None:
        old, job = span.state, self.jobs[span.job]
        self._turn.changes.jobs[job.id] = job
        self._turn.changes.spans[span.job, span.end] = span
        if old is state:
            return
        if span.in_lane:
            self.queue_of(span.terms).remove(span)
        size = span.end - span.first
        setattr(job, old, getattr(job, old) - size)
        setattr(job, state, getattr(job, state) + size)
        span.state = state
        if step := (state in _BACKLOG) - (old in _BACKLOG):
            self._weigh(span, step)
        if job.id in self._parked and old not in ENDED:
            self._unpark(self._parked[job.id])

    def touch(self, span: TaskRange) -> None:
        self._turn.changes.jobs[span.job] = self.jobs[span.job]
        self._turn.changes.spans[span.job, span.end] = span

    def _weigh(self, span: TaskRange, step: int) -> None:
        tasks, amounts = step * (span.end - span.first), self.backlog_amounts
        self.backlog += tasks
        for name, amount in span.terms.shape.least:
            amounts[name] = amounts.get(name, 0) + amount * tasks

    def capped(self, span: TaskRange) -> bool:
        most = span.terms.max_running
        return most is not None and self.jobs[span.job].running >= most

    def park(self, lane: Lane) -> None:
        """Takes out of the lane each head whose job runs as many tasks as it may."""
        while lane.heap and self.capped(head := lane.head):
            self.queue_of(head.terms).remove(head)
            heappush(self._parked.setdefault(head.job, []), head)

    def parked(self) -> set[TaskRange]:
        spans = (span for heap in self._parked.values() for span in heap)
        return {span for span in spans if span.state is State.QUEUED and not span.in_lane}

    def _unpark(self, parked: list[TaskRange]) -> None:
        while parked:
            span = heappop(parked)
            if span.state is State.QUEUED and not span.in_lane:
                self.queue_of(span.terms).add(span)
                return

    def _arm(self, span: TaskRange) -> None:
        if span.wake_at is not None:
            heappush(self._timers, (span.wake_at, span))

    @property
    def next_timer(self) -> int | None:
        return self._timers[0][0] if self._timers else None

    def prolong_timeouts(self, extra_ms: int) -> None:
        queued = {
            span: due for due, span in self._timers if span.wake_at == due and span.state is State.QUEUED
        }
        for span, due in queued.items():
            span.wake_at = due + extra_ms
            self._timers.append((span.wake_at, span))
            self.touch(span)
        heapify(self._timers)

    def run_timers(self) -> None:
        while self._timers and self._timers[0][0] <= self._turn.now:
            due, span = heappop(self._timers)
            if span.wake_at != due or span.state is State.PREPARING:
                continue
            if span.state is State.WAITING:
                span.wake_at = None
                self.settle(span)
            elif span.terms.cron:
                self.postpone(span, next_firing(span.terms.cron, span.terms.timezone, self._turn.now))
            elif span.terms.service and has_run(span):
                span.wake_at = None
                self.touch(span)
            else:
                self.time_out(span)

    def time_out(self, span: TaskRange) -> None:
        detail = f"it did not start within {format_duration(span.terms.queue_timeout_ms or 0)}"
        self.finish(span, State.FAILED, Outcome(self._turn.now, Reason.QUEUE_TIMEOUT, detail=detail))


def _longest_wait_ms(span: TaskRange) -> int:
    """A stored timer that lies further ahead was set before the clock went back, while no server ran."""
    if span.state is State.QUEUED:
        return span.terms.queue_timeout_ms or NEVER
    return NEVER if span.terms.cron else LONGEST_BACK_OFF_MS


def has_run(span: TaskRange) -> bool:
    """For a task that is not running. An attempt that has only prepared does not count."""
    return span.attempts > bool(span.terms.shape.staged_on)

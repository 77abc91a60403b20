"""Moves tasks between the states waiting, queued and ended: their life outside a worker.

Tasks are kept in task ranges, which are neighbouring tasks of a job that are alike in every way. An array of
1,000 tasks begins as one range, and is split as its tasks start or are changed. Every change of a range's
state passes through here, which keeps the queue, the counts and the timers correct.

Any number of timers can run out at one moment, so an event handles a limited number, and each `Tick` goes on
from there. The scheduler starts nothing until it has caught up.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from heapq import heapify, heappop, heappush
from operator import attrgetter

from msgspec.structs import replace

from dibs.core.claims.job_index import JobsByClaim
from dibs.core.due_times import DueTimes
from dibs.core.events import EventContext, Target
from dibs.core.queue.queue import Lane, Queue
from dibs.core.workers.capacity import Capacity
from dibs.model.records import Claim, JobRecord, Outcome, SchedulingSpec, TaskRange
from dibs.model.states import ENDED, Reason, State
from dibs.model.text.timestamps import NEVER, next_firing
from dibs.model.text.units import MINUTE, format_duration

_end = attrgetter("end")
_BACKLOG = (State.WAITING, State.QUEUED)
_COUNTS = {state: (state.value, int(state in _BACKLOG)) for state in State}
"""For each state, the field of `JobRecord` that counts it, and whether the state is part of the backlog."""
LONGEST_BACK_OFF_MS = MINUTE
MOST_TIMERS_AT_ONCE = 1000


class Tasks:
    """Holds the live jobs with their task ranges, and the timers of those ranges."""

    def __init__(self, context: EventContext, queue: Queue) -> None:
        self._context = context
        self._pool_bookings = set[int]()
        """The active pool bookings, whose tasks are in the ordinary queue."""
        self._queue = queue
        self.jobs: dict[int, JobRecord] = {}
        self.backlog = 0
        self.backlog_amounts: Capacity = {}
        self.ended: deque[tuple[JobRecord, TaskRange, bool]] = deque()
        """The ended ranges that `Dependencies` has yet to see, and whether each was its job's last."""
        self.unprepared = Queue(context)
        self.unidentified: dict[TaskRange, None] = {}
        """The tasks that wait only to learn whether an identical task has run."""
        self.claim_queues: dict[int, Queue] = {}
        self.by_claim = JobsByClaim()
        self.cancel_causes: dict[TaskRange, str] = {}
        """Why each task is being cancelled. A cause is stored only once its task has ended."""
        self._timers: list[tuple[int, TaskRange]] = []
        self._too_late = DueTimes[TaskRange]()
        """When each task range that has a `--deadline` can no longer start."""
        self.has_overdue_timers = False
        """Whether more timers have run out than one event could handle, and so a `Tick` is due."""
        self._running_calls = Counter[str]()
        """The number of running tasks of each executor that has `max_workers`."""
        self._parked: dict[int | str, list[TaskRange]] = {}
        """The queued ranges that are kept out of their lanes because their job is at its `max_running`."""

    def queue_of(self, spec: SchedulingSpec) -> Queue:
        """Returns the queue for a spec. Tasks in a lease or booking compete only with each other."""
        if spec.prepares and not spec.shape.staged_on:
            return self.unprepared
        if spec.claim is None or spec.claim in self._pool_bookings:
            return self._queue
        return self.claim_queues.get(spec.claim) or self.claim_queues.setdefault(
            spec.claim, Queue(self._context)
        )

    def join_ordinary_queue(self, booking: Claim) -> None:
        """Moves the tasks of an open pool booking, whose wait for a worker counts from the booking's start.

        That time is not stored with each task, because a new scheduler sets it again in the same way.
        """
        self._pool_bookings.add(booking.id)
        if queue := self.claim_queues.pop(booking.id, None):
            start = booking.start
            for lane in list(queue.lanes.values()):
                for task_range in lane.heap:  # A call of `Lane.holds` for each would take most of the time.
                    if task_range.queued_at < start and task_range.in_lane and task_range.spec is lane.spec:
                        task_range.queued_at = start
                queue.transfer(lane, self._queue)

    def leave_ordinary_queue(self, booking: int) -> None:
        """Takes back the tasks of a pool booking that has ended, so that none of them can start."""
        self._pool_bookings.discard(booking)
        for lane in list(self._queue.by_claim.get(booking, ())):
            self._queue.transfer(lane, self.queue_of(lane.spec))

    def change_queue(self, queue: Queue) -> None:
        """Moves the queued tasks to the queue of a new scheduler, which queues the waiting leases itself."""
        unprepared = Queue(self._context)
        for old, new in ((self._queue, queue), (self.unprepared, unprepared)):
            for lane in [lane for lane in old.lanes.values() if not lane.spec.lease]:
                old.transfer(lane, new)
        self._queue, self.unprepared = queue, unprepared

    def in_claim(self, claim: int) -> Iterator[TaskRange]:
        """Yields the live task ranges that were submitted to a claim. No task may change meanwhile."""
        seen = set[int]()
        for job in self.by_claim.jobs(claim):
            if job not in seen:
                seen.add(job)
                yield from (one for one in self.jobs[job].task_ranges if one.spec.claim == claim)

    def load(self, job: JobRecord) -> None:
        self.jobs[job.id] = job
        for task_range in job.task_ranges:
            if task_range.spec.claim is not None:
                self.by_claim.count(job.id, task_range.spec, task_range.size)
            if task_range.spec.executor and task_range.state is State.RUNNING:
                self._running_calls[task_range.spec.executor] += 1
            if task_range.state in _BACKLOG:
                self._count_backlog(task_range.spec, task_range.end - task_range.first)
                if task_range.wake_at is not None:
                    task_range.wake_at = min(
                        task_range.wake_at, self._context.now + _longest_wait_ms(task_range)
                    )
                    self._set_timer(task_range)
                elif task_range.spec.end_by:
                    self._set_timer(task_range)
            if task_range.spec.cache and needs_cache_key(task_range):
                self.unidentified[task_range] = None

    def revive(self, job: JobRecord, task_range: TaskRange) -> None:
        """Makes an ended task range wait again. Call `settle` once its dependencies are worked out."""
        self.jobs[job.id] = job
        job.ended_at = task_range.outcome = task_range.wake_at = None
        task_range.failures = task_range.losses = 0
        task_range.identity = task_range.source = None
        task_range.held = False
        self.by_claim.count(job.id, task_range.spec, task_range.size)
        job.insert(bisect_left(job.task_ranges, task_range.end, key=_end), task_range)
        self.move(task_range, State.WAITING)

    def extend(self, job: JobRecord, like: TaskRange, spec: SchedulingSpec) -> TaskRange:
        """Adds one task to a live job, with the hold and dependencies of `like`. Call `settle` on it."""
        task_range = TaskRange(job.id, job.size, job.size + 1, spec, held=like.held, unmet=like.unmet)
        job.insert(len(job.task_ranges), task_range)
        job.waiting += 1
        self._count_backlog(spec, 1)
        self.by_claim.count(job.id, spec, 1)
        return task_range

    def find(self, target: Target) -> list[TaskRange]:
        """Returns the live task ranges that a target touches, without splitting any."""
        job = self.jobs.get(target.job)
        if job is None or target.position is None:
            return list(job.task_ranges) if job else []
        task_ranges, end = job.task_ranges, target.end or target.position + 1
        index = bisect_right(task_ranges, target.position, key=_end)
        last = bisect_left(task_ranges, end, key=_end) if target.end else index
        return [task_range for task_range in task_ranges[index : last + 1] if task_range.first < end]

    def select(self, target: Target) -> list[TaskRange]:
        """Returns live task ranges that hold exactly the target's tasks, splitting ranges if needed."""
        if target.position is None or target.job not in self.jobs:
            return self.find(target)
        if self.jobs[target.job].task_ranges[0].spec.nodes > 1:
            return self.find(Target(target.job))  # A command for one rank applies to all ranks.
        return self.between(self.jobs[target.job], *target.window)

    def between(self, job: JobRecord, first: int, end: int, most: int = NEVER) -> list[TaskRange]:
        """Splits ranges as needed, and returns up to `most` of those that hold the tasks [first, end)."""
        for border in (first, end):
            for task_range in self.find(Target(job.id, border)):
                if task_range.first < border:
                    front = self._split(task_range, border)
                    self._set_timer(front)
                    if task_range in self.unidentified:
                        self.unidentified[front] = None
                    if front.state is State.QUEUED:
                        self.queue_of(front.spec).add(front)
        start, stop = (bisect_right(job.task_ranges, border, key=_end) for border in (first, end))
        return list(job.task_ranges[start : min(stop, start + most)])

    def take(self, lane: Lane) -> TaskRange:
        """Takes the first task out of a lane. The task's state stays queued until `move` changes it."""
        queue, head = self.queue_of(lane.spec), lane.heap[0]
        queue.moved(lane)
        if head.end - head.first == 1:
            queue.remove(head)
            return head
        return self._split(head, head.first + 1)

    def _split(self, task_range: TaskRange, position: int) -> TaskRange:
        front = replace(task_range, end=position, in_lane=False)
        task_range.first = position
        if task_range.in_lane:
            self.queue_of(task_range.spec).shrank(task_range, position - front.first)
        job, changes = self.jobs[task_range.job], self._context.changes
        job.insert(bisect_left(job.task_ranges, position, key=_end), front)
        changes.jobs[job.id] = job
        changes.task_ranges[job.id, task_range.end], changes.task_ranges[job.id, position] = task_range, front
        return front

    def settle(self, task_range: TaskRange, since: int | None = None) -> None:
        """Queues a task range that is not on a worker, or makes it wait if it has something to wait for.

        `since` backdates the time of queueing, for a range that has in effect been queued for some time.
        """
        now = self._context.now
        if delayed := (task_range.spec.start_at or 0) > now:
            self.move(task_range, State.WAITING)
            task_range.wake_at = task_range.spec.start_at
        was_waiting = task_range.state is State.WAITING
        reusing = task_range.spec.cache and (task_range.identity is None or task_range.source is not None)
        if reusing and task_range.identity is None and not (task_range.held or task_range.unmet or delayed):
            self.unidentified[task_range] = None
        if (
            task_range.held
            or task_range.unmet
            or task_range.verdict
            or reusing
            or (was_waiting and task_range.wake_at is not None and task_range.wake_at > now)
        ):
            if not was_waiting:
                task_range.wake_at = None
            self.move(task_range, State.WAITING)
        elif not task_range.in_lane:
            if was_waiting:
                timeout_ms = task_range.spec.queue_timeout_ms
                task_range.queued_at = now if since is None else since
                task_range.wake_at = None if timeout_ms is None else task_range.queued_at + timeout_ms
            self.move(task_range, State.QUEUED)
            self.queue_of(task_range.spec).add(task_range)
        self._set_timer(task_range)

    def postpone(self, task_range: TaskRange, until: int) -> None:
        self.move(task_range, State.WAITING)
        task_range.wake_at = until
        self.settle(task_range)

    def amend(self, task_range: TaskRange, spec: SchedulingSpec) -> None:
        """Gives a task range a new scheduling spec, and moves the range to that spec's lane."""
        self.amend_all([task_range], spec)

    def amend_all(self, task_ranges: Sequence[TaskRange], spec: SchedulingSpec) -> None:
        """Does what `amend` does, for task ranges of one job whose specs are equal.

        The caller must `touch` a range of which it changes anything else but `queued_at`.
        """
        first, changes = task_ranges[0], self._context.changes
        if in_lane := [one for one in task_ranges if one.in_lane]:
            self.queue_of(first.spec).remove_all(in_lane)
        if backlog := sum(one.end - one.first for one in task_ranges if one.state in _BACKLOG):
            self._count_backlog(first.spec, -backlog)
            self._count_backlog(spec, backlog)
        if first.spec.claim is not None or spec.claim is not None:
            tasks = sum(one.end - one.first for one in task_ranges)
            self.by_claim.count(first.job, spec, tasks)
            self.by_claim.count(first.job, first.spec, -tasks)
        changes.jobs[first.job] = self.jobs[first.job]
        for task_range in task_ranges:
            task_range.spec = spec
            if spec.end_by:
                self._watch_deadline(task_range)
        # Preparations and shared runs are reviewed for each range that is in `changes.task_ranges`.
        if len(task_ranges) == 1 or spec.prepares or spec.cache:
            changes.task_ranges.update(((one.job, one.end), one) for one in task_ranges)
        else:
            changes.amended += task_ranges
        if in_lane:
            queue = self.queue_of(spec)
            for task_range in in_lane:
                queue.add(task_range)

    def leave_lanes(self, task_ranges: Iterable[TaskRange]) -> None:
        """Takes task ranges that are about to end out of their lanes, which is quicker than one by one."""
        by_spec: dict[SchedulingSpec, list[TaskRange]] = defaultdict(list)
        for task_range in task_ranges:
            if task_range.in_lane:
                by_spec[task_range.spec].append(task_range)
        for spec, in_lane in by_spec.items():
            self.queue_of(spec).remove_all(in_lane)

    def finish(self, task_range: TaskRange, state: State, outcome: Outcome) -> None:
        self.move(task_range, state)
        if (cause := self.cancel_causes.pop(task_range, None)) and state is State.CANCELLED:
            outcome = replace(outcome, detail="; ".join(filter(None, (cause, outcome.detail))))
        task_range.outcome, task_range.wake_at = outcome, None
        if task_range.spec.end_by:
            self._too_late.set(task_range, NEVER)
        if task_range.spec.claim is not None:
            self.by_claim.count(task_range.job, task_range.spec, -task_range.size)
        job = self.jobs[task_range.job]
        live = job.task_ranges
        last = len(live) == 1
        job.remove(0 if last else bisect_left(live, task_range.end, key=_end))
        if last:
            job.ended_at = outcome.ended_at
            del self.jobs[job.id]
            self._parked.pop(job.id, None)
        self.ended.append((job, task_range, last))

    def move(self, task_range: TaskRange, state: State) -> None:
        old, job, changes = task_range.state, self.jobs[task_range.job], self._context.changes
        changes.jobs[job.id] = job
        changes.task_ranges[job.id, task_range.end] = task_range
        if old is state:
            return
        if task_range.in_lane:
            self.queue_of(task_range.spec).remove(task_range)
        size = task_range.end - task_range.first
        (left, was_backlog), (entered, is_backlog) = _COUNTS[old], _COUNTS[state]
        setattr(job, left, getattr(job, left) - size)
        setattr(job, entered, getattr(job, entered) + size)
        task_range.state = state
        if step := is_backlog - was_backlog:
            self._count_backlog(task_range.spec, step * size)
        if executor := task_range.spec.executor:
            self._running_calls[executor] += (state is State.RUNNING) - (old is State.RUNNING)
            if not self._running_calls[executor]:
                del self._running_calls[executor]
        if (capped := executor or job.id) in self._parked and old not in ENDED:
            self._unpark(self._parked[capped])
            if not self._parked[capped]:
                del self._parked[capped]

    def touch(self, task_range: TaskRange) -> None:
        """Marks a task range and its job as changed, so that both are stored."""
        self._context.changes.jobs[task_range.job] = self.jobs[task_range.job]
        self._context.changes.task_ranges[task_range.job, task_range.end] = task_range

    def _count_backlog(self, spec: SchedulingSpec, tasks: int) -> None:
        amounts = self.backlog_amounts
        self.backlog += tasks
        for name, amount in spec.shape.least:
            amounts[name] = amounts.get(name, 0) + amount * tasks

    def prune_unidentified(self) -> None:
        """Drops from `unidentified` the tasks that this event has ended, held or given a dependency."""
        for task_range in self._context.changes.task_ranges.values():
            if task_range in self.unidentified and not needs_cache_key(task_range):
                del self.unidentified[task_range]

    def capped(self, task_range: TaskRange) -> bool:
        most = task_range.spec.max_running
        return most is not None and self.running_beside(task_range) >= most

    def running_beside(self, task_range: TaskRange) -> int:
        """Counts the running tasks that a range's `max_running` limits."""
        executor = task_range.spec.executor
        return self._running_calls[executor] if executor else self.jobs[task_range.job].running

    def park(self, lane: Lane) -> None:
        """Takes the first task ranges out of a lane for as long as their jobs are at `max_running`."""
        while lane.heap and self.capped(head := lane.head):
            self.queue_of(head.spec).remove(head)
            heappush(self._parked.setdefault(head.spec.executor or head.job, []), head)

    def parked(self) -> set[TaskRange]:
        task_ranges = (task_range for heap in self._parked.values() for task_range in heap)
        return {
            task_range
            for task_range in task_ranges
            if task_range.state is State.QUEUED and not task_range.in_lane
        }

    def _unpark(self, parked: list[TaskRange]) -> None:
        while parked:
            task_range = heappop(parked)
            if task_range.state is State.QUEUED and not task_range.in_lane:
                self.queue_of(task_range.spec).add(task_range)
                return

    def _set_timer(self, task_range: TaskRange) -> None:
        if task_range.wake_at is not None:
            heappush(self._timers, (task_range.wake_at, task_range))
        if task_range.spec.end_by:
            self._watch_deadline(task_range)

    def _watch_deadline(self, task_range: TaskRange) -> None:
        self._too_late.set(task_range, task_range.spec.last_start + 1)

    @property
    def next_timer(self) -> int:
        return min(self._timers[0][0] if self._timers else NEVER, self._too_late.earliest)

    def fail_late_tasks(self) -> None:
        """Fails the tasks that could no longer end by their `--deadline`.

        A task that has a run, even a shared one, is left alone. `settle` watches it again if it comes back.
        """
        if self.has_overdue_timers:
            return
        now = self._context.now
        for task_range in self._too_late.take_due(now, MOST_TIMERS_AT_ONCE):
            if task_range.state in _BACKLOG and not (task_range.verdict or task_range.source):
                detail = "it did not start in time to end by its --deadline"
                for one in self.find(Target(task_range.job)) if task_range.spec.nodes > 1 else [task_range]:
                    self.finish(one, State.FAILED, Outcome(now, Reason.DEADLINE, detail=detail))
        self.has_overdue_timers = self._too_late.earliest <= now

    def extend_timeouts(self, extra_ms: int) -> None:
        queued = {
            task_range: due
            for due, task_range in self._timers
            if task_range.wake_at == due and task_range.state is State.QUEUED
        }
        for task_range, due in queued.items():
            task_range.wake_at = due + extra_ms
            self._timers.append((task_range.wake_at, task_range))
            self.touch(task_range)
        heapify(self._timers)

    def run_timers(self) -> None:
        if self.has_overdue_timers:
            return
        timers, left = self._timers, MOST_TIMERS_AT_ONCE
        while timers and timers[0][0] <= self._context.now:
            due, task_range = heappop(timers)
            if task_range.wake_at == due and task_range.state is not State.PREPARING:
                self._wake(task_range)
            # The ranks of a job must join or leave the queue together.
            if (left := left - 1) <= 0 and timers and not _are_ranks(task_range, timers[0][1]):
                self.has_overdue_timers = timers[0][0] <= self._context.now
                return

    def continue_timers(self) -> None:
        """Lets `run_timers` and `fail_late_tasks` go on in this event with what they have left."""
        self.has_overdue_timers = False

    def _wake(self, task_range: TaskRange) -> None:
        spec = task_range.spec
        if task_range.state is State.WAITING:
            task_range.wake_at = None
            self.settle(task_range)
        elif spec.cron:
            self.postpone(task_range, next_firing(spec.cron, spec.timezone, self._context.now))
        elif (spec.service or spec.requeues) and has_run(task_range):
            task_range.wake_at = None
            self.touch(task_range)
        else:
            self.time_out(task_range)

    def time_out(self, task_range: TaskRange) -> None:
        detail = f"it did not start within {format_duration(task_range.spec.queue_timeout_ms or 0)}"
        self.finish(task_range, State.FAILED, Outcome(self._context.now, Reason.QUEUE_TIMEOUT, detail=detail))


def _are_ranks(one: TaskRange, other: TaskRange) -> bool:
    return one.job == other.job and one.spec.nodes > 1


def _longest_wait_ms(task_range: TaskRange) -> int:
    """Returns how far ahead the range's timer can rightly be.

    A stored timer that lies further ahead was set before the clock went back, while no server ran.
    """
    if task_range.state is State.QUEUED:
        return task_range.spec.queue_timeout_ms or NEVER
    return NEVER if task_range.spec.cron or task_range.delayed else LONGEST_BACK_OFF_MS


def needs_cache_key(task_range: TaskRange) -> bool:
    """Whether tasks with `--cache` wait for nothing but the server to work out their cache keys."""
    blocked = task_range.held or task_range.unmet or task_range.delayed
    return task_range.state is State.WAITING and task_range.identity is None and not blocked


def has_run(task_range: TaskRange) -> bool:
    """Whether a task that is not running has run before. An attempt that only prepared does not count."""
    return task_range.attempts > bool(task_range.spec.shape.staged_on)

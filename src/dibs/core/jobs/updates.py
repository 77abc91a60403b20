"""Carries out `dibs update`: changes the scheduling spec of a job's live tasks.

A priority or a time limit can change at any time. Needs and a start time change only for the tasks that are
not running, and such a task then starts over as a new one would: it is admitted, prepared and given a cache
key again. It keeps its place in the queue only if it asks for no more than before.
"""

from collections import defaultdict
from itertools import filterfalse
from typing import NamedTuple

from msgspec.structs import replace

from dibs.core import events
from dibs.core.events import EventContext
from dibs.core.jobs.admission import Admission
from dibs.core.jobs.attempts import Attempts
from dibs.core.jobs.dedup import Deduplication
from dibs.core.jobs.tasks import Tasks
from dibs.core.placement.prefetch import Prefetch
from dibs.core.placement.prepare import PreparePlacement
from dibs.model import limits
from dibs.model.errors import InvalidError, NotAllowedError
from dibs.model.records import SchedulingSpec, TaskRange
from dibs.model.resources import Shape, parse_shape
from dibs.model.states import State
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import format_duration


class _RangeBatch(NamedTuple):
    """The task ranges of one job that an update treats alike, so that most of its work is done once."""

    spec: SchedulingSpec
    started: bool
    task_ranges: list[TaskRange]

    @property
    def tasks(self) -> int:
        return sum(one.end - one.first for one in self.task_ranges)


class JobUpdates:
    """Applies an update. All checks come first, so a refusal changes nothing."""

    def __init__(
        self,
        context: EventContext,
        admission: Admission,
        tasks: Tasks,
        runs: Attempts,
        deduplication: Deduplication,
        prefetch: Prefetch,
        prepare_placement: PreparePlacement,
    ) -> None:
        self._context = context
        self._admission = admission
        self._tasks = tasks
        self._runs = runs
        self._deduplication = deduplication
        self._prefetch = prefetch
        self._prepare_placement = prepare_placement

    def update(self, event: events.UpdateJob) -> None:
        task_ranges = self._tasks.find(event.target)
        if task_ranges and task_ranges[0].spec.nodes > 1:
            task_ranges = self._tasks.select(event.target)
        if not task_ranges:
            raise InvalidError(
                f"job {event.target.job} has ended",
                "dibs retry runs its failed tasks again, and dibs rerun submits a copy",
            )
        batches = _batches(task_ranges)
        amended = {batch.spec: _amended(batch.spec, event) for batch in batches}
        self._check(event, task_ranges, amended)
        renewed = self._renewed(event, batches, amended)
        runs = self._runs.by_range

        def starts_over(batch: _RangeBatch) -> bool:
            return batch.spec in renewed and not batch.started

        own: dict[TaskRange, SchedulingSpec] = {}
        for batch in filterfalse(starts_over, batches):
            own |= dict.fromkeys(batch.task_ranges, amended[batch.spec])
        leaders = self._deduplication.leaders_to_extend(own.items())
        self._admission.check_more_time((runs[s], spec) for s, spec in (leaders | own).items() if s in runs)
        for task_range, spec in leaders.items():
            if task_range not in own:
                self._amend([task_range], spec)
        if event.target.position is not None:
            batches = _batches(self._tasks.select(event.target))
        for batch in batches:
            if starts_over(batch):
                self._start_over(batch, renewed[batch.spec])
            else:
                self._amend(batch.task_ranges, amended[batch.spec])

    def _amend(self, task_ranges: list[TaskRange], spec: SchedulingSpec) -> None:
        by_range = self._runs.by_range
        if runs := [by_range[one] for one in task_ranges if one in by_range]:
            for worker in dict.fromkeys(run.worker for run in runs):
                self._prefetch.recall(worker)
            self._runs.amend_all(runs, spec)
        if rest := [one for one in task_ranges if one not in by_range]:
            self._tasks.amend_all(rest, spec)

    def _start_over(self, batch: _RangeBatch, spec: SchedulingSpec) -> None:
        runs = self._runs.by_range
        loses_place = _asks_for_more(spec.shape, batch.spec.command_shape)
        for task_range in batch.task_ranges:
            # A prepare step that holds its needs has had its turn, and must not get another at once.
            if loses_place or (spec.prepare_shape and (run := runs.get(task_range)) and run.runs_step):
                task_range.queued_at = self._context.now
            if task_range.wake_at is not None and task_range.delayed:
                task_range.wake_at = None
        self._amend(batch.task_ranges, spec)
        # A task that is in a lane can stay there, unless it has a preparation, a cache key or a start time.
        may_stay = not (spec.prepares or spec.cache or spec.start_at)
        for task_range in [one for one in batch.task_ranges if not (may_stay and one.in_lane)]:
            self._prepare_placement.discard(task_range)
            self._deduplication.forget_identity(task_range)
            if task_range not in runs:
                self._tasks.settle(task_range)

    def _check(
        self,
        event: events.UpdateJob,
        task_ranges: list[TaskRange],
        amended: dict[SchedulingSpec, SchedulingSpec],
    ) -> None:
        for spec in () if event.admin else amended.values():
            self._check_admin_limits(spec, event)
        if event.priority is not None:
            first = task_ranges[0].spec
            self._admission.check_priority(first.user, first.group, event.priority, event.admin)
        for before, spec in () if event.admin else amended.items():
            if (spec.limit_ms or NEVER) > (before.limit_ms or NEVER):
                self._admission.check_time_limit(spec)
        if event.claim is not None:
            if any(task_range in self._runs.by_range for task_range in task_ranges):
                raise InvalidError(f"job {event.target.job} has started", "hold and requeue it first")
            for spec in () if event.needs or event.start_at else amended.values():
                self._admission.check_needs(spec)

    def _renewed(
        self,
        event: events.UpdateJob,
        batches: list[_RangeBatch],
        amended: dict[SchedulingSpec, SchedulingSpec],
    ) -> dict[SchedulingSpec, SchedulingSpec]:
        """Returns the checked specs, with any new needs and start time, of the tasks not running."""
        if event.needs is None and event.start_at is None:
            return {}
        job, first = event.target.job, batches[0].spec
        unstarted = [batch for batch in batches if not batch.started]
        if not unstarted or (first.nodes > 1 and len(unstarted) < len(batches)):
            raise InvalidError(
                f"job {job} has started, so its needs and its start time cannot change",
                f"dibs rerun {job} submits a copy with changes",
            )
        if event.start_at is not None and first.cron:
            raise InvalidError("--at and --cron cannot be used together")
        if event.needs and event.needs.require and first.each_worker:
            raise InvalidError(f"job {job} has a task for each of its workers, so --require cannot change")
        renewed = {}
        for before in (batch.spec for batch in unstarted):
            shape = parse_shape(event.needs, before.command_shape) if event.needs else before.command_shape
            spec = replace(
                amended[before],
                shape=replace(shape, staged_on=None),
                deferred=None,
                start_at=event.start_at or before.start_at,
            )
            renewed[before] = spec = self._admission.with_memory(spec)
            if event.needs or spec.claim:
                self._admission.check_new_needs(spec, event.wait_for_worker)
        single = event.target.position is not None and first.nodes == 1
        self._admission.check_growth(
            (one.spec, renewed[one.spec], 1 if single else one.tasks) for one in unstarted
        )
        return renewed

    def _check_admin_limits(self, spec: SchedulingSpec, event: events.UpdateJob) -> None:
        """Refuses an owner's update that would undo the time limit or the priority that an admin set."""
        job, hint = event.target.job, f"dibs show {event.target.job} says who set it"
        if spec.admin_limit_ms is not None and (spec.limit_ms or 0) > spec.admin_limit_ms:
            most = format_duration(spec.admin_limit_ms)
            raise NotAllowedError(
                f"an admin set job {job}'s time limit to {most}, so only an admin can raise it", hint
            )
        if (priority := spec.admin_priority) is None:
            return
        cause = f"an admin set job {job}'s priority to {priority}, so only an admin can"
        if spec.priority > priority:
            raise NotAllowedError(f"{cause} raise it", hint)
        if event.claim is not None:
            try:
                self._admission.check_priority(spec.user, spec.group, priority + 1, False)
            except NotAllowedError:
                return  # The admin did not put the job below the priority that its owner may choose.
            raise NotAllowedError(f"{cause} move it into a booking, where it would skip the queue", hint)


def _batches(task_ranges: list[TaskRange]) -> list[_RangeBatch]:
    alike: dict[tuple[SchedulingSpec, bool], list[TaskRange]] = defaultdict(list)
    running = State.RUNNING
    for one in task_ranges:
        alike[one.spec, one.state is running or one.verdict is not None].append(one)
    return [_RangeBatch(*key, members) for key, members in alike.items()]


def _asks_for_more(new: Shape, old: Shape) -> bool:
    """Whether the new shape has more of any resource, or other conditions, than the old."""
    had = dict(old.least)
    return (
        any(amount > had.get(name, 0) for name, amount in new.least)
        or new.gpu_mem_bytes > old.gpu_mem_bytes
        or (new.all_cpu, new.conditions, new.device) != (old.all_cpu, old.conditions, old.device)
    )


def _amended(spec: SchedulingSpec, update: events.UpdateJob) -> SchedulingSpec:
    limit_ms = update.limit_ms or spec.limit_ms
    if update.extra_ms is not None:
        if limit_ms is None:
            raise InvalidError(f"job {update.target.job} has no time limit to add to", "leave out the +")
        limit_ms = min(limit_ms + update.extra_ms, limits.DURATION_MS)
    priority = spec.priority if update.priority is None else update.priority
    if update.admin and (update.limit_ms or update.extra_ms):
        shorter, same = (limit_ms or NEVER) < (spec.limit_ms or NEVER), limit_ms == spec.limit_ms
        cut_short = update.binding and (shorter or (same and spec.cut_short))
        spec = replace(spec, admin_limit_ms=limit_ms if update.binding else None, cut_short=cut_short)
    if update.admin and update.priority is not None:
        spec = replace(spec, admin_priority=priority if update.binding else None)
    return replace(spec, priority=priority, limit_ms=limit_ms, claim=update.claim or spec.claim)

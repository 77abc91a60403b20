"""Carries out what users ask for their jobs: submit, retry, cancel, hold, requeue and update."""

from collections.abc import Collection

from msgspec.structs import replace

from dibs.core import events
from dibs.core.events import EventContext, Target
from dibs.core.jobs.admission import Admission
from dibs.core.jobs.attempts import Attempts
from dibs.core.jobs.dedup import Deduplication
from dibs.core.jobs.dependencies import Dependencies
from dibs.core.jobs.keepalives import Keepalives
from dibs.core.jobs.tasks import Tasks
from dibs.core.placement.prefetch import Prefetch
from dibs.core.workers.membership import Membership
from dibs.model import limits
from dibs.model.errors import InvalidError, NotAllowedError
from dibs.model.records import JobRecord, Outcome, SchedulingSpec, TaskRange
from dibs.model.states import Reason, State
from dibs.model.text.timestamps import NEVER, next_firing
from dibs.model.text.units import format_duration


class JobCommands:
    """Applies users' commands. Each makes all its checks first, so a refusal changes nothing."""

    def __init__(
        self,
        context: EventContext,
        admission: Admission,
        tasks: Tasks,
        runs: Attempts,
        dependencies: Dependencies,
        deduplication: Deduplication,
        keepalives: Keepalives,
        membership: Membership,
        prefetch: Prefetch,
    ) -> None:
        self._context = context
        self._admission = admission
        self._tasks = tasks
        self._runs = runs
        self._dependencies = dependencies
        self._deduplication = deduplication
        self._keepalives = keepalives
        self._membership = membership
        self._prefetch = prefetch

    def submit(self, event: events.Submit) -> None:
        self._admission.check_submit(event)
        for job in event.jobs:
            self._tasks.load(job)
            if job.task_ranges[0].spec.each_worker:
                self._membership.spread(job)
            self._enter(job, list(job.task_ranges), event)

    def revive(self, event: events.Revive) -> None:
        job = self._tasks.jobs.get(event.job.id, event.job)
        for task_range in event.task_ranges:
            self._tasks.revive(job, task_range)
            task_range.held = task_range in event.held
        self._enter(job, event.task_ranges, event)

    def _enter(
        self, job: JobRecord, task_ranges: list[TaskRange], event: events.Submit | events.Revive
    ) -> None:
        self._membership.watch(job)
        self._keepalives.watch(job)
        for task_range in task_ranges:
            if task_range.spec.cron:
                task_range.wake_at = next_firing(
                    task_range.spec.cron, task_range.spec.timezone, self._context.now
                )
            self._tasks.settle(task_range)
        if job.after:
            self._dependencies.catch_up(job, event.endings)

    def cancel_unasked(self, target: Target, action: str, cause: str) -> None:
        """Cancels tasks that no user asked the server to cancel, and notes that in the audit log."""
        if task_ranges := self._tasks.find(target):
            self._context.audit(action, target.job, task_ranges[0].spec.user, cause)
            self.cancel(target, cause)

    def cancel(self, target: Target, cause: str | None, force: bool = False) -> None:
        for task_range in reversed(self._tasks.select(target)):
            if cause:
                self._tasks.cancel_causes.setdefault(task_range, cause)
            if run := self._runs.by_range.get(task_range):
                if not self._deduplication.transfer_to_duplicate(task_range):
                    self._runs.stop(run, Reason.CANCELLED, grace_ms=0 if force else None)
            elif task_range.verdict:
                task_range.verdict = Outcome(self._context.now, Reason.CANCELLED)
                self._tasks.touch(task_range)
            else:
                self._tasks.finish(task_range, State.CANCELLED, Outcome(self._context.now))

    def hold(self, target: Target, held: bool, unchanged: Collection[TaskRange] = ()) -> None:
        for task_range in self._tasks.select(target):
            if task_range.held == held or task_range in unchanged:
                continue
            task_range.held = held
            if run := self._runs.by_range.get(task_range):
                self._tasks.touch(task_range)
                self._prefetch.recall(run.worker)
            else:
                self._tasks.settle(task_range)

    def requeue(self, event: events.Requeue) -> None:
        runs = []
        for target in event.targets:
            task_ranges = [
                task_range for task_range in self._tasks.find(target) if task_range.state is State.RUNNING
            ]
            if not task_ranges:
                raise InvalidError(
                    f"job {target.job} is not running", "use dibs retry for a job that has ended"
                )
            runs += [self._runs.by_range[task_range] for task_range in task_ranges]
        for run in runs:
            self._runs.stop(run, Reason.PREEMPTED)

    def update(self, event: events.UpdateJob) -> None:
        task_ranges = self._tasks.find(event.target)
        if task_ranges and task_ranges[0].spec.nodes > 1:
            task_ranges = self._tasks.select(event.target)
        if not task_ranges:
            raise InvalidError(f"job {event.target.job} has ended", "use dibs retry to run it again")
        amended = {
            spec: _amended(spec, event)
            for spec in dict.fromkeys(task_range.spec for task_range in task_ranges)
        }
        for spec in () if event.admin else amended.values():
            self._check_admin_limits(spec, event)
        if event.priority is not None:
            first = task_ranges[0].spec
            self._admission.check_priority(first.user, first.group, event.priority, event.admin)
        for before, spec in () if event.admin else amended.items():
            if (spec.limit_ms or NEVER) > (before.limit_ms or NEVER):
                self._admission.check_time_limit(spec)
        runs = self._runs.by_range
        if event.claim is not None:
            if any(task_range in runs for task_range in task_ranges):
                raise InvalidError(f"job {event.target.job} has started", "hold and requeue it first")
            for spec in amended.values():
                self._admission.check_needs(spec)
        own = {task_range: amended[task_range.spec] for task_range in task_ranges}
        leaders = self._deduplication.leaders_to_extend(own.items())
        self._admission.check_more_time((runs[s], spec) for s, spec in (leaders | own).items() if s in runs)
        own = {task_range: amended[task_range.spec] for task_range in self._tasks.select(event.target)}
        for task_range, spec in (leaders | own).items():
            if run := runs.get(task_range):
                self._prefetch.recall(run.worker)
                self._runs.amend(run, spec)
            else:
                self._tasks.amend(task_range, spec)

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


def _amended(spec: SchedulingSpec, update: events.UpdateJob) -> SchedulingSpec:
    limit_ms = update.limit_ms or spec.limit_ms
    if update.extra_ms is not None:
        if limit_ms is None:
            raise InvalidError(f"job {update.target.job} has no time limit to add to", "leave out the +")
        limit_ms = min(limit_ms + update.extra_ms, limits.DURATION_MS)
    priority = spec.priority if update.priority is None else update.priority
    if update.admin and (update.limit_ms or update.extra_ms):
        spec = replace(spec, admin_limit_ms=limit_ms if update.binding else None)
    if update.admin and update.priority is not None:
        spec = replace(spec, admin_priority=priority if update.binding else None)
    return replace(spec, priority=priority, limit_ms=limit_ms, claim=update.claim or spec.claim)

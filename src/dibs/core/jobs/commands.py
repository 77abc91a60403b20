"""Carries out what users ask for their jobs: submit, retry, cancel, hold and requeue."""

from collections.abc import Collection

from msgspec.structs import replace

from dibs.core import events
from dibs.core.claims.lifecycle import Claims
from dibs.core.events import EventContext, Target
from dibs.core.jobs.admission import Admission
from dibs.core.jobs.attempts import Attempts
from dibs.core.jobs.dedup import Deduplication
from dibs.core.jobs.dependencies import Dependencies
from dibs.core.jobs.keepalives import Keepalives
from dibs.core.jobs.retry_policy import expiry
from dibs.core.jobs.tasks import Tasks
from dibs.core.placement.prefetch import Prefetch
from dibs.core.workers.active_attempt import ActiveAttempt
from dibs.core.workers.membership import Membership
from dibs.model.errors import InvalidError, NotAllowedError
from dibs.model.records import JobRecord, Outcome, TaskRange, UpstreamOutcome
from dibs.model.states import Reason, State
from dibs.model.text.timestamps import next_firing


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
        claims: Claims,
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
        self._claims = claims

    def submit(self, event: events.Submit) -> None:
        if not event.accepted:
            self._admission.check_submit(event)
        event = replace(event, endings=(endings := dict(event.endings)))
        for job in event.jobs:
            self._tasks.load(job)
            spec = job.task_ranges[0].spec
            if spec.each_worker:
                self._membership.spread(job)
            if event.accepted and spec.claim and self._claims.expired_tasks.has_ended(spec.claim):
                # The claim ended after the submission was accepted, and has failed the earlier pieces' jobs.
                outcome = Outcome(self._context.now, Reason.EXPIRED, detail=expiry(spec.claim))
                self._tasks.finish(job.task_ranges[0], State.FAILED, outcome)
                self._claims.expired_tasks.forget(spec.claim)
            else:
                self._enter(job, list(job.task_ranges), event)
            if job.id not in self._tasks.jobs:  # It has ended already, and later jobs may depend on it.
                endings[job.id] = UpstreamOutcome(job.succeeded == job.size)

    def revive(self, event: events.Revive) -> None:
        if event.job.id not in self._tasks.jobs:  # Its old outcome must not be passed on once it is live.
            self._dependencies.continue_passing_on(to_the_end=True)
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
            self._dependencies.catch_up(job, event.endings, task_ranges[0].first, task_ranges[-1].end)

    def detach(self, job: int) -> None:
        for task_range in self._tasks.select(Target(job)):
            spec = replace(task_range.spec, keepalive_ms=None)
            if run := self._runs.by_range.get(task_range):
                self._runs.amend(run, spec)
            else:
                self._tasks.amend(task_range, spec)
        if record := self._tasks.jobs.get(job):
            self._keepalives.watch(record)

    def cancel_unasked(self, target: Target, action: str, cause: str) -> None:
        """Cancels tasks that no user asked the server to cancel, and notes that in the audit log."""
        if task_ranges := self._tasks.find(target):
            if not task_ranges[0].spec.action:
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
        for run in self.check_requeue(event):
            if not event.continues:
                self._runs.stop(run, Reason.PREEMPTED)
            elif run.attempt.stop is None:  # A task that is being preempted keeps its place.
                self._runs.stop(run, Reason.REQUEUED)

    def check_requeue(self, event: events.Requeue) -> list[ActiveAttempt]:
        """Returns the attempts that a requeue would stop, or refuses it."""
        runs: list[ActiveAttempt] = []
        for target in event.targets:
            task_ranges = [
                task_range for task_range in self._tasks.find(target) if task_range.state is State.RUNNING
            ]
            if not (task_ranges or event.accepted):
                raise InvalidError(
                    f"job {target.job} is not running", "use dibs retry for a job that has ended"
                )
            if event.continues and task_ranges and task_ranges[0].spec.nodes > 1:
                task_ranges = self._tasks.find(Target(target.job))
            runs += filter(None, map(self._runs.by_range.get, task_ranges))
        if event.accepted:
            return [run for run in runs if not (event.continues and run.task_range.spec.cut_short)]
        for run in runs if event.continues else ():
            if run.attempt.stop is Reason.CANCELLED:
                raise InvalidError(f"job {run.task_range.job} is being cancelled, so it cannot be requeued")
            if run.task_range.spec.cut_short and not run.attempt.stop:
                raise NotAllowedError(
                    f"an admin has shortened job {run.task_range.job}'s time limit, "
                    "so only an admin can requeue it"
                )
        return runs

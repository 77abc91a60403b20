"""Applies `idle_gpu_after`: warns the jobs and leases whose GPUs are idle, and ends them for waiting work.

The server reports every few seconds which GPUs are known to be idle at that moment, and nothing is ended
except in answer to such a report. A worker that is silent therefore ends nothing. Warnings are not stored, so
after a restart each holder is warned again, and gets its full notice again.

A job with several ranks is judged as a whole, and so is a lease with the jobs inside it. A booking was
promised to its owner, so neither a booking nor a job inside one is warned or ended.
"""

from collections.abc import Iterator

from msgspec import Struct

from dibs.core.claims.lifecycle import Claims
from dibs.core.events import EventContext, GpusIdle
from dibs.core.jobs.attempts import Attempts
from dibs.core.jobs.tasks import Tasks
from dibs.core.placement.idle_victims import IdleVictims
from dibs.core.workers.active_attempt import ActiveAttempt
from dibs.core.workers.fleet import Fleet
from dibs.model.policy import Policy
from dibs.model.protocol.worker_messages import Notice
from dibs.model.records import AttemptKey, Claim
from dibs.model.resources import GPU
from dibs.model.states import ClaimState, Kind, Reason
from dibs.model.text.units import MINUTE, SECOND, format_duration

_LONGEST_NOTICE_MS = 5 * MINUTE
"""The time from a warning until the earliest end is `idle_gpu_after` again, but no more than this."""


class IdleHolder(Struct):
    """A task, a job with several ranks, or a lease, whose GPUs have been idle for `idle_gpu_after`."""

    runs: list[ActiveAttempt]
    idle_ms: int
    lease: Claim | None = None
    may_end_at: int = 0

    @property
    def job(self) -> int:
        return self.runs[0].task_range.job

    @property
    def kind(self) -> str:
        return "lease" if self.lease else "job"

    @property
    def idle_for(self) -> str:
        return format_duration(self.idle_ms - self.idle_ms % SECOND)

    def outlook(self, now: int) -> str:
        """Says when the holder is ended, in words that follow "it"."""
        left_ms = self.may_end_at - now
        return "will be ended if other work waits for them" + (
            f", in {format_duration(left_ms + -left_ms % SECOND)} at the earliest" if left_ms > 0 else ""
        )

    def explained(self, now: int) -> str:
        name = f"{self.kind} {self.job}"
        return f"The GPUs of {name} have been idle for {self.idle_for}, so it {self.outlook(now)}."


class IdleGpus:
    """Handles the `GpusIdle` event."""

    def __init__(
        self,
        context: EventContext,
        policy: Policy,
        tasks: Tasks,
        fleet: Fleet,
        runs: Attempts,
        claims: Claims,
        victims: IdleVictims,
    ) -> None:
        self._context = context
        self._after_ms = policy.idle_gpu_ms
        self._tasks = tasks
        self._fleet = fleet
        self._runs = runs
        self._claims = claims
        self._victims = victims
        self._warned: dict[AttemptKey, IdleHolder] = {}
        """The holders of the last report, by the key of their first attempt. Each has been warned."""

    @property
    def warned(self) -> list[IdleHolder]:
        return [one for one in self._warned.values() if self._is_running(one)]

    def review(self, event: GpusIdle) -> None:
        if not self._after_ms:
            return
        now, before = self._context.now, self._warned
        self._warned = {
            holder.runs[0].attempt.key: holder
            for holder in self._holders(event)
            if holder.idle_ms >= self._after_ms and self._is_running(holder)
        }
        same = {
            key for key, one in self._warned.items() if key in before and before[key].idle_ms <= one.idle_ms
        }
        told = {before[key].job for key in same}
        for key, holder in self._warned.items():
            holder.may_end_at = (
                before[key].may_end_at if key in same else now + min(self._after_ms, _LONGEST_NOTICE_MS)
            )
            if key not in same:
                self._warn(holder, tell_owner=holder.job not in told)
                told.add(holder.job)
        due = sorted(
            (one for one in self._warned.values() if one.may_end_at <= now), key=lambda one: -one.idle_ms
        )
        if due and (chosen := self._victims.choose([one.runs for one in due])):
            waiting, victims = chosen
            for holder in [one for one in due if one.runs in victims]:
                self._end(holder, self._claims.named([waiting]))

    def _holders(self, event: GpusIdle) -> Iterator[IdleHolder]:
        workers, now = self._fleet.workers, self._context.now
        # The attempts inside a lease or booking are not among a worker's `runs`.
        idle = {
            run: min(idle_ms, now - run.attempt.charged_until(now)) if run.attempt.pauses else idle_ms
            for name, key, idle_ms in event.holders
            if name in workers and (run := workers[name].runs.get(key)) and not run.pause
        }
        ranked: set[int] = set()
        for run, idle_ms in idle.items():
            job = run.task_range.job
            if run.is_claim:
                if (claim := self._claims.live[job]).kind is Kind.LEASE:
                    # A job that has just started in the lease has had no time to reach its GPUs.
                    inside = (one.attempt for one in self._claims.open[job].runs.values())
                    ages = (now - (one.started_at or now) for one in inside if GPU in dict(one.grant))
                    yield IdleHolder([run], min([idle_ms, *ages]), claim)
            elif run.task_range.spec.nodes == 1:
                yield IdleHolder([run], idle_ms)
            elif job not in ranked:
                ranked.add(job)
                ranks = list(filter(None, map(self._runs.by_range.get, self._tasks.jobs[job].task_ranges)))
                yield IdleHolder(ranks, min(idle.get(rank, 0) for rank in ranks))

    def _is_running(self, holder: IdleHolder) -> bool:
        if holder.lease and holder.lease.state is not ClaimState.ACTIVE:
            return False
        return all(
            run.worker.online and not (run.attempt.stop or run.pause) and run.worker.runs.get(run.key) is run
            for run in holder.runs
        )

    def _attempts(self, holder: IdleHolder) -> list[ActiveAttempt]:
        return list(self._claims.open[holder.job].runs.values()) if holder.lease else holder.runs

    def _warn(self, holder: IdleHolder, tell_owner: bool) -> None:
        """Warns on each attempt's terminal. The owner is told only once for the idle tasks of an array."""
        context, user = self._context, holder.runs[0].task_range.spec.user
        whose = (
            "a task's" if not holder.lease and self._tasks.jobs[holder.job].size > len(holder.runs) else "its"
        )
        cause = f"{whose} GPUs have been idle for {holder.idle_for}, so it {holder.outlook(context.now)}"
        text = f"{holder.kind} {holder.job}: {cause}"
        for run in self._attempts(holder):
            context.order(run.worker.name, Notice(run.key, text))
        if tell_owner:
            context.audit(f"{holder.kind}.idle", holder.job, user, cause)
            self._leave_notice(holder, text)

    def _leave_notice(self, holder: IdleHolder, text: str) -> None:
        """Has the owner's next command print a text, unless a client such as `dibs shell` shows it."""
        if not any(run.task_range.spec.keepalive_ms for run in self._attempts(holder)):
            self._context.changes.notices.append((holder.runs[0].task_range.spec.user, text))

    def _end(self, holder: IdleHolder, waiting: str) -> None:
        cause = f"its GPUs were idle for {holder.idle_for}, and {waiting} waited for them"
        for run in self._attempts(holder):
            if not run.attempt.stop:
                self._runs.stop(run, Reason.IDLE)
        if lease := holder.lease:
            lease.reason, lease.note = Reason.IDLE, f"it was ended, because {cause}"
            self._leave_notice(holder, f"lease {lease.id}: {lease.note}")
            self._claims.end(lease, ClaimState.EXPIRED)
        else:
            self._context.audit("job.stop", holder.job, holder.runs[0].task_range.spec.user, cause)

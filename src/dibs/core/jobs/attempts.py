"""Starts, stops and ends attempts: the part of a task's life that is spent on a worker.

An attempt takes its grant when it begins, and keeps it until the worker reports that its processes have gone.
Stopping an attempt therefore frees nothing at once. An attempt that never started is withdrawn: it is
deleted, and costs its task nothing. `retry_policy.py` decides what follows an attempt that has ended.
"""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from dibs.core.claims.deadlines import Deadlines
from dibs.core.events import Dispatch, EventContext
from dibs.core.jobs.more_memory import MoreMemory
from dibs.core.jobs.pauses import Pauses
from dibs.core.jobs.retry_policy import apply_retry_policy, wants_another_attempt
from dibs.core.jobs.tasks import Tasks
from dibs.core.queue.queue import Lane
from dibs.core.queue.shares import Shares
from dibs.core.workers.active_attempt import ActiveAttempt
from dibs.core.workers.fleet import Fleet
from dibs.core.workers.worker import WorkerState
from dibs.model.jobs import prepare_needs
from dibs.model.jobs.pauses import PAUSED_GRACE_MS
from dibs.model.protocol.worker_messages import Limit, StopAttempt
from dibs.model.records import Attempt, Outcome, SchedulingSpec, TaskRange, WorkerInfo
from dibs.model.resources import Amounts
from dibs.model.states import ENDED, Reason, State
from dibs.model.text.timestamps import NEVER

_CAUSE_ORDER = {Reason.CANCELLED: -1, Reason.PREEMPTED: 0, Reason.LOST: 0, Reason.SIBLING: 3, None: 4}
"""Chooses the rank whose outcome a multi-node job takes. The smallest goes first.

An end after which the job wants another attempt is 1, and other failures are 2. Those come late, since a rank
that loses a peer often fails before the peer's end is known.
"""
_CUT_SHORT = (Reason.PREEMPTED, Reason.LOST)


class Attempts:
    """Holds the attempts that have not ended, and keeps capacity and fair share in step with them."""

    def __init__(
        self, context: EventContext, tasks: Tasks, fleet: Fleet, shares: Shares, more_memory: MoreMemory
    ) -> None:
        self._more_memory = more_memory
        self._context = context
        self._tasks = tasks
        self._fleet = fleet
        self._shares = shares
        self.by_range: dict[TaskRange, ActiveAttempt] = {}
        self.ready: dict[TaskRange, ActiveAttempt] = {}
        """The attempts that have prepared. Their tasks are queued again, for that worker alone."""
        self.stopped_preparing: dict[TaskRange, int] = {}
        """The tasks with a queue timeout that have just stopped preparing, each with when it began.

        `Deduplication` reads and clears this after each event.
        """
        self.deadlines = Deadlines(context, fleet)
        self.pauses = Pauses(context, fleet, shares, self.deadlines, self.charge)

    def load(self, attempt: Attempt, task_range: TaskRange, inside: WorkerState | None) -> None:
        run = self.by_range[task_range] = ActiveAttempt(
            attempt, task_range, inside or self._fleet.workers[attempt.worker]
        )
        if task_range.spec.claim is not None:
            self._fleet.pools.draw(run)
        if attempt.started_at is None and attempt.staged_at is not None:
            run.worker.staged[attempt.key] = run
            if task_range.state is not State.PREPARING:
                self.ready[task_range] = self.by_range.pop(task_range)
        elif attempt.started_at is None:
            run.worker.window[attempt.key] = run
        else:
            self._fleet.claim(run)
            if task_range.state is State.PREPARING:
                run.worker.host.staged[attempt.key] = run
            if not inside:
                self._shares.hold(run, loading=True)
            if run.pause:
                self.pauses.track(run)

    def dispatch(
        self,
        lane: Lane,
        worker: WorkerState,
        grant: Amounts,
        lender: int | None = None,
        window_ms: int | None = None,
        yields: bool = False,
        ranks: Sequence[WorkerInfo] = (),
    ) -> None:
        """Sends the lane's first task to a worker, to start at once or to wait in its prefetch window.

        If the task was queued for its prepare step, only that step starts, and the task stays staged.
        """
        task_range = self._tasks.take(lane)
        staged_at, parent_claim, step = None, worker.parent_claim, lane.spec.deferred is not None
        if ready := self.ready.pop(task_range, None):
            del ready.worker.staged[ready.attempt.key]
            staged_at = ready.attempt.staged_at
        else:
            task_range.attempts += 1
        if step:
            self._unstage(task_range)
        else:
            task_range.wake_at = None
        attempt = Attempt(
            task_range.job,
            task_range.first,
            task_range.attempts,
            worker.name,
            grant,
            lender=lender,
            yields=yields,
        )
        attempt.claim, attempt.staged_at = parent_claim.attempt.job if parent_claim else None, staged_at
        run = self.by_range[task_range] = ActiveAttempt(attempt, task_range, worker)
        if task_range.spec.claim is not None:
            self._fleet.pools.draw(run)
        order = Dispatch(
            attempt,
            task_range.spec,
            window_ms,
            in_lease=bool(parent_claim and parent_claim.task_range.spec.lease),
            ranks=ranks,
        )
        if step:
            worker.host.staged[attempt.key], order.prepare_only, order.runs_step = run, True, True
        self._context.order(worker.name, order)
        if window_ms is None:
            self.begin(run, self._context.now, State.PREPARING if step else State.RUNNING)
            order.yield_at = None if run.deadline == NEVER else run.deadline
        else:
            worker.window[run.key] = run
            self._context.changes.attempts[run.key] = attempt
            self._tasks.touch(task_range)

    def stage(self, lane: Lane, worker: WorkerState) -> None:
        """Sends the lane's first task to a worker to prepare, which takes none of its capacity."""
        task_range = self._tasks.take(lane)
        task_range.attempts += 1
        attempt = Attempt(
            task_range.job, task_range.first, task_range.attempts, worker.name, task_range.spec.shape.amounts
        )
        attempt.staged_at, self._context.changes.attempts[attempt.key] = self._context.now, attempt
        worker.staged[attempt.key] = self.by_range[task_range] = ActiveAttempt(attempt, task_range, worker)
        self._tasks.move(task_range, State.PREPARING)
        self._context.order(worker.name, Dispatch(attempt, task_range.spec, prepare_only=True))

    def prepared(self, run: ActiveAttempt) -> None:
        """Queues a task that has finished preparing, tied to the worker on which it prepared.

        If its prepare step has needs of its own and has yet to run, the task is queued for those.
        """
        if run.task_range not in self.ready and run.attempt.stop is None:
            spec, step_began = run.task_range.spec, self._free_step(run)
            self.ready[run.task_range] = self.by_range.pop(run.task_range)
            for_step = spec.prepare_shape is not None and step_began is None
            self._tasks.amend(run.task_range, prepare_needs.staged(spec, run.worker.name, for_step))
            self._resume_timeout(run, step_began)
            self._tasks.settle(run.task_range)
            self._fleet.prepare_dirty[run.worker] = None

    def _free_step(self, run: ActiveAttempt) -> int | None:
        """Gives back and charges for what a prepare step holds. Returns when the step began, if it did."""
        if run.task_range.state is not State.PREPARING or (began := run.attempt.started_at) is None:
            return None
        self._give_back(run)
        if not run.worker.parent_claim:
            self.charge(run, began, self._context.now)
        attempt, run.worker = run.attempt, run.worker.host
        attempt.started_at, attempt.claim, attempt.lender, attempt.yields = None, None, None, False
        self._context.changes.attempts[attempt.key] = attempt
        return began

    def _resume_timeout(self, run: ActiveAttempt, step_began: int | None) -> None:
        """Extends a task's queue timeout by the time spent preparing, which does not count as waiting."""
        if run.task_range.state is State.PREPARING and run.task_range.wake_at is not None:
            since = self.stopped_preparing[run.task_range] = step_began or run.attempt.staged_at or 0
            run.task_range.wake_at += self._context.now - since

    def _unstage(self, task_range: TaskRange) -> None:
        if task_range.spec.shape.staged_on:
            spec = prepare_needs.unstaged(task_range.spec)
            if task_range.state in ENDED:
                task_range.spec = spec
            else:
                self._tasks.amend(task_range, spec)

    def transfer_attempt(self, run: ActiveAttempt, heir: TaskRange) -> None:
        """Gives a running attempt to an identical task, and cancels the task that had the attempt."""
        task_range, counted = run.task_range, not run.worker.parent_claim
        self._fleet.release(run)
        if counted:
            self._shares.release(run)
        run.task_range, run.attempt.heir = heir, (heir.job, heir.first)
        self.by_range[heir] = self.by_range.pop(task_range)
        if heir.spec.limit_ms != task_range.spec.limit_ms:
            self._context.order(run.worker.name, Limit(run.key, heir.spec.limit_ms))
        run.ends_at = run.end_under(heir.spec)
        self._context.changes.attempts[run.key] = run.attempt
        self._unstage(task_range)
        self._tasks.finish(task_range, State.CANCELLED, Outcome(self._context.now))
        self._tasks.move(heir, State.RUNNING)
        self._tasks.jobs[heir.job].started_at = self._tasks.jobs[heir.job].started_at or self._context.now
        self._fleet.claim(run)
        if counted:
            self._shares.hold(run)

    def begin(self, run: ActiveAttempt, started_at: int, state: State = State.RUNNING) -> None:
        """Marks an attempt as running, and takes its grant from the worker's free capacity."""
        attempt, job = run.attempt, self._tasks.jobs[run.task_range.job]
        booked = run.worker.calendar or self._fleet.pools.calendar
        if run.worker.window.pop(run.key, None) and booked:
            attempt.yields = True  # A booking was made while the task was in the prefetch window.
        attempt.started_at = started_at
        if job.started_at is None and state is State.RUNNING:
            job.started_at = started_at
        run.ends_at = run.end_under(run.task_range.spec)
        self._tasks.move(run.task_range, state)
        self._fleet.claim(run)
        if parent_claim := run.worker.parent_claim:
            self.deadlines.set(run, parent_claim.ends_at)
        else:
            self._shares.hold(run)
            if run.drawn_from and run.drawn_from.parent_claim:
                self.deadlines.follow_claim(run, run.drawn_from.parent_claim.ends_at)
            if booked and (run.flexible or self._fleet.pools.beyond_quota_at):
                self.deadlines.review_for(run)
        self._context.changes.attempts[run.key] = attempt

    def stop(self, run: ActiveAttempt, reason: Reason, grace_ms: int | None = None) -> None:
        """Asks the worker to end an attempt. The grant stays taken until the worker reports the end."""
        attempt, now = run.attempt, self._context.now
        if attempt.stop is None:
            attempt.stop_at = now
            if run.pause and run.pause.retaken_at is None:
                grace_ms = min(PAUSED_GRACE_MS, NEVER if grace_ms is None else grace_ms)
        # `grace_ms` counts from now, and can only bring the kill forward.
        total_ms = NEVER if grace_ms is None else now - (attempt.stop_at or now) + grace_ms
        if shortened := total_ms < run.grace_ms:
            attempt.grace_ms = total_ms
        if attempt.stop is None or shortened or run.deadline < run.own_end(run.task_range.spec):
            self._context.order(attempt.worker, self.stop_order(run))
        if attempt.stop is not Reason.CANCELLED and not (
            attempt.stop is Reason.REQUEUED and reason in (Reason.PREEMPTED, Reason.SIBLING)
        ):
            attempt.stop = reason
        if run.pause:
            self.pauses.track(run)
        run.ends_at = run.end_under(run.task_range.spec)
        if not run.worker.parent_claim:
            self._fleet.touch(run.worker)
        self._context.changes.attempts[attempt.key] = attempt

    def stop_order(self, run: ActiveAttempt) -> StopAttempt:
        attempt, kill_at = run.attempt, run.deadline
        if attempt.stop_at is not None and attempt.grace_ms is not None:
            kill_at = min(kill_at, attempt.stop_at + attempt.grace_ms)
        left_ms = max(0, kill_at - self._context.now)
        return StopAttempt(run.key, left_ms if left_ms < run.task_range.spec.grace_ms else None)

    def amend(self, run: ActiveAttempt, spec: SchedulingSpec) -> None:
        """Gives a new scheduling spec to a task that has an attempt, and sends any new time limit."""
        self.amend_all([run], spec)

    def amend_all(self, runs: Sequence[ActiveAttempt], spec: SchedulingSpec) -> None:
        """Does what `amend` does, for tasks of one job whose specs are equal."""
        old = runs[0].task_range.spec
        self._tasks.amend_all([run.task_range for run in runs], spec)
        for run in runs:
            if spec.limit_ms != old.limit_ms:
                self._context.order(run.worker.name, Limit(run.key, spec.limit_ms))
            if run.attempt.started_at is None:
                run.ends_at = run.end_under(spec)
            else:
                self._fleet.recount(run, old)
                self.deadlines.set(run, run.worker_deadline)

    def move_out_of_claim(self, run: ActiveAttempt, worker: WorkerState) -> None:
        """Moves an attempt out of a claim that has ended, onto the worker itself."""
        self._fleet.release(run)
        run.worker, run.attempt.claim, run.attempt.yields = worker, None, True
        self.deadlines.set(run, NEVER)
        self._fleet.claim(run)
        self._shares.hold(run)
        # The attempt will be charged from its start, but the claim has paid for the time until now.
        self.charge(run, self._context.now, run.attempt.charged_until(self._context.now))
        self.deadlines.review_for(run)
        self._context.changes.attempts[run.key] = run.attempt

    def charge(self, run: ActiveAttempt, start: int, end: int, whole: bool = False) -> None:
        """Adds the time for which an attempt or a claim held its grant to the hours of `dibs usage`."""
        self._shares.record_run(run, end - start, whole)
        charge = (run.task_range.spec.user, run.attempt.group, run.attempt.grant, start, end)
        self._context.changes.charges.append(charge)

    def withdraw(self, run: ActiveAttempt) -> None:
        """Deletes an attempt that never started, and gives its task its place in the queue back."""
        task_range, job = run.task_range, self._tasks.jobs.get(run.task_range.job)
        if task_range.spec.nodes > 1:
            # The other ranks may have started, and all ranks must have the same count of attempts.
            self.end(run, Outcome(self._context.now, Reason.PREEMPTED, detail="it did not reach its worker"))
            return
        step_began = self._free_step(run)
        self._release(run)
        self._resume_timeout(run, step_began)
        task_range.attempts -= run.attempt.heir is None
        if job and job.size == 1 and not task_range.attempts:
            job.started_at = None
        self._context.changes.attempts[run.key] = None
        if task_range.state in ENDED:
            self._context.changes.task_ranges[task_range.job, task_range.end] = task_range
        elif run.attempt.stop is Reason.EXPIRED:
            self._follow_up(task_range, Outcome(self._context.now, Reason.EXPIRED), 0, run.worker)
        elif run.attempt.stop is Reason.CANCELLED:
            self._tasks.finish(task_range, State.CANCELLED, Outcome(self._context.now))
        else:
            self._tasks.settle(task_range)

    def end(
        self, run: ActiveAttempt, outcome: Outcome, charged: bool = True, true_start: int | None = None
    ) -> None:
        """Records an attempt's outcome. A loss that is not `charged` uses none of the task's `lost_retries`.

        `true_start` corrects the stored start time, when a report was late or a clock was set during the
        attempt.
        """
        if run.task_range.state is State.PREPARING:
            self._free_step(run)
        attempt, ran = run.attempt, run.attempt.started_at is not None
        overcounted_ms = 0
        if true_start and attempt.started_at:
            overcounted_ms = self._context.now - attempt.started_at - (outcome.ended_at - true_start)
        self._release(run, overcounted_ms, outcome.ended_at)
        if true_start and attempt.started_at:
            job = self._tasks.jobs[run.task_range.job]
            job.started_at = true_start if job.started_at == attempt.started_at else job.started_at
            attempt.started_at = true_start
        run.task_range.wake_at = None
        if attempt.started_at is None:  # The task failed while preparing.
            attempt.started_at, job = (
                attempt.staged_at or self._context.now,
                self._tasks.jobs[run.task_range.job],
            )
            job.started_at = job.started_at or attempt.started_at
        if outcome.reason or attempt.stop:
            outcome = _with_true_cause(outcome, attempt.stop)
        attempt.outcome = outcome
        self._context.changes.attempts[run.key] = attempt
        ran_ms = outcome.ended_at - attempt.started_at
        if ran and not run.worker.parent_claim:
            whole = outcome.reason not in _CUT_SHORT
            since = attempt.charged_until(outcome.ended_at) if attempt.pauses else attempt.started_at
            self.charge(run, since, outcome.ended_at, whole)
        if attempt.stop is Reason.CANCELLED and (outcome.reason or run.task_range.spec.recurs):
            detail = outcome.detail if outcome.reason is Reason.CANCELLED else None
            outcome = replace(outcome, reason=Reason.CANCELLED, detail=detail)
        elif not charged:
            outcome = Outcome(outcome.ended_at, Reason.PREEMPTED)
        if run.task_range.spec.nodes > 1:
            self._rank_ended(run.task_range, outcome, ran_ms, run.worker)
        else:
            self._follow_up(run.task_range, outcome, ran_ms, run.worker)

    def _follow_up(self, task_range: TaskRange, outcome: Outcome, ran_ms: int, worker: WorkerState) -> None:
        grow = partial(self._more_memory.grow, ran_on=worker)
        apply_retry_policy(self._tasks, task_range, outcome, ran_ms, self._context.now, grow)

    def _rank_ended(self, task_range: TaskRange, outcome: Outcome, ran_ms: int, worker: WorkerState) -> None:
        """Handles the end of one rank of a multi-node job.

        A rank that fails stops the others. Once the last has ended, all ranks take the outcome of the one
        that caused the end.
        """
        task_range.verdict = outcome
        self._tasks.move(task_range, State.WAITING)
        ranks = list(self._tasks.jobs[task_range.job].task_ranges)
        if running := [self.by_range[rank] for rank in ranks if rank in self.by_range]:
            for run in running if outcome.reason else ():
                if run.attempt.stop is None:
                    self.stop(run, Reason.SIBLING)
            return
        verdicts = [(rank.verdict, rank.first) for rank in ranks if rank.verdict]
        verdict, first = min(verdicts, key=lambda pair: _cause_order(task_range.spec, pair[0]))
        failed = verdict.reason not in (None, Reason.CANCELLED)
        detail = ": ".join(filter(None, (f"rank {first}", verdict.detail))) if failed else None
        # A rank that was stopped for a booking waits for a longer gap. All ranks must stay in one lane, so
        # all take that rank's spec.
        spec = max((rank.spec for rank in ranks), key=lambda spec: spec.least_gap_ms)
        for rank in ranks:
            outputs, rank.verdict = rank.verdict.outputs if rank.verdict else None, None
            self._tasks.amend(rank, spec)
            self._tasks.move(rank, State.RUNNING)  # A task that was running keeps its place in the queue.
            shared = replace(verdict, ended_at=outcome.ended_at, detail=detail, outputs=outputs)
            self._follow_up(rank, shared, ran_ms, worker)

    def _release(self, run: ActiveAttempt, overcounted_ms: int = 0, ended_at: int = 0) -> None:
        del (self.ready if run.task_range in self.ready else self.by_range)[run.task_range]
        if run.worker.staged.pop(run.key, None):
            self._fleet.prepare_dirty[run.worker] = None
        elif run.attempt.started_at is None:
            del run.worker.window[run.key]
        else:
            self._give_back(run, overcounted_ms)
            if run.pause:
                self.pauses.close(run, ended_at)
        self._unstage(run.task_range)

    def _give_back(self, run: ActiveAttempt, overcounted_ms: int = 0) -> None:
        self._fleet.release(run)
        self.deadlines.forget(run)
        if not run.worker.parent_claim:
            self._shares.release(run, overcounted_ms)


def _with_true_cause(outcome: Outcome, stop: Reason | None) -> Outcome:
    """Replaces the reason that a worker gave, since only the scheduler knows why it stopped an attempt."""
    if outcome.reason is Reason.CANCELLED and stop is not Reason.CANCELLED:
        outcome = replace(outcome, reason=stop or Reason.LOST)
    elif stop is Reason.REQUEUED and outcome.reason is not Reason.LOST:
        # A job that has asked to be requeued may exit before its TERM. A lost one may still be running.
        outcome = replace(outcome, reason=Reason.REQUEUED)
    if outcome.reason is Reason.IDLE:
        outcome = replace(outcome, detail="its GPUs were idle, and other work waited for them")
    return outcome


def _cause_order(spec: SchedulingSpec, outcome: Outcome) -> tuple[int, int]:
    return _CAUSE_ORDER.get(
        outcome.reason, 1 if wants_another_attempt(spec, outcome) else 2
    ), outcome.ended_at

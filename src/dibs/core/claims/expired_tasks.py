"""Fails the tasks that had yet to start when their lease or booking ended.

A claim can have any number of such tasks, so one event fails a limited number, and each `Tick` goes on from
there. The rest cannot start meanwhile, because tasks start only in a claim that is active. Nothing of that is
stored: a new scheduler finds the rest as the live tasks whose claim has ended.
"""

from collections.abc import Mapping

from dibs.core.events import EventContext
from dibs.core.jobs.attempts import Attempts
from dibs.core.jobs.retry_policy import expiry
from dibs.core.jobs.tasks import Tasks
from dibs.model.records import Claim, Outcome, TaskRange
from dibs.model.states import LIVE_CLAIM, Reason, State

MOST_AT_ONCE = 1000


class ExpiredTasks:
    """Tracks the ended claims that still have tasks to fail."""

    def __init__(
        self, context: EventContext, tasks: Tasks, runs: Attempts, live: Mapping[int, Claim]
    ) -> None:
        self._context = context
        self._tasks = tasks
        self._runs = runs
        self._live = live
        self.unfinished: dict[int, None] = {}

    def load(self) -> None:
        self.unfinished = {claim: None for claim in self._tasks.by_claim if self.has_ended(claim)}

    def has_ended(self, claim: int) -> bool:
        return claim not in self._live or self._live[claim].state not in LIVE_CLAIM

    def fail(self, claim: int) -> None:
        """Fails the tasks of a claim that has ended, or as many of them as one event may change."""
        if claim not in self.unfinished and claim in self._tasks.by_claim and not self._fail_some(claim):
            self.unfinished[claim] = None

    def continue_failing(self) -> None:
        """Takes up the work that `fail` has left."""
        while self.unfinished and self._fail_some(claim := next(iter(self.unfinished))):
            del self.unfinished[claim]
            self.forget(claim)

    def forget(self, claim: int) -> None:
        """Drops the queue of a claim, if the claim has gone and all its tasks have failed."""
        if claim not in self._live and claim not in self.unfinished:
            self._tasks.claim_queues.pop(claim, None)

    def _fail_some(self, claim: int) -> bool:
        """Returns whether that was all of them."""
        allowed = MOST_AT_ONCE - len(self._context.changes.task_ranges)
        waiting, preparing = list[TaskRange](), list[TaskRange]()
        for task_range in self._tasks.in_claim(claim):
            if len(waiting) >= allowed:
                break
            if task_range.state is not State.RUNNING:
                (preparing if task_range.state is State.PREPARING else waiting).append(task_range)
        for task_range in preparing:
            self._runs.stop(self._runs.by_range[task_range], Reason.EXPIRED)
        self._tasks.leave_lanes(waiting)
        outcome = Outcome(self._context.now, Reason.EXPIRED, detail=expiry(claim))
        for task_range in waiting:
            self._tasks.finish(task_range, State.FAILED, outcome)
        return len(waiting) < allowed

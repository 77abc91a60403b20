"""Sets aside a worker on which different users' jobs keep failing to start, until it is tried again.

A failed start is usually the job's own fault, as with a mistyped command. It counts against the worker only
once it is *proven*: the worker has blamed its machine, or the same task has then started on another worker.
Any task that does start on the worker clears the worker's record.
"""

from msgspec import Struct

from dibs.core.events import EventContext
from dibs.core.jobs.attempts import Attempts
from dibs.core.workers.active_attempt import ActiveAttempt
from dibs.core.workers.fleet import Fleet
from dibs.core.workers.worker import WorkerState
from dibs.model.records import TaskRange
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import MINUTE, SECOND

_FAILURES, _USERS = 3, 2
"""A worker is set aside after this many proven failures in a row, of at least this many users' jobs."""
_FIRST_PAUSE_MS, _LONGEST_PAUSE_MS = MINUTE, 8 * MINUTE
_REMEMBERED_MS = 30 * MINUTE
_STARTED_MS = 10 * SECOND
"""Workers report only the starts that fail, so an attempt that has run for this long counts as started."""
_MOST_USERS = 32


class _Failure(Struct):
    at: int
    task_range: TaskRange
    detail: str
    machine_fault: bool
    proven: bool


class _Streak:
    """The failed starts on one worker since a task last started there."""

    def __init__(self) -> None:
        self.by_user: dict[str, list[_Failure]] = {}
        self.pause_ms = 0
        self.paused_until = NEVER
        self.judged = True
        """False if a failure has been proven since the worker was last set aside."""

    @property
    def failures(self) -> list[_Failure]:
        return [failure for its in self.by_user.values() for failure in its]


class StartFailures:
    """Keeps the streak of each worker whose last start failed, and sets `WorkerState.set_aside`."""

    def __init__(self, context: EventContext, fleet: Fleet, runs: Attempts) -> None:
        self._context = context
        self._fleet = fleet
        self._runs = runs
        self.streaks: dict[WorkerState, _Streak] = {}
        self.next_due = NEVER

    def failed(
        self, worker: WorkerState, run: ActiveAttempt, detail: str | None, machine_fault: bool
    ) -> None:
        if not worker.in_fleet:
            return
        streak, user = self.streaks.setdefault(worker, _Streak()), run.task_range.spec.user
        its = [
            *streak.by_user.pop(user, ()),
            _Failure(self._context.now, run.task_range, detail or "", machine_fault, proven=machine_fault),
        ]
        proven, unproven = ([one for one in its if one.proven is kind] for kind in (True, False))
        streak.by_user[user] = proven[-_FAILURES:] + unproven[-_FAILURES:]
        if len(streak.by_user) > _MOST_USERS:
            del streak.by_user[next(iter(streak.by_user))]
        streak.judged &= not machine_fault
        self._review(worker, streak)
        self.next_due = min(self.next_due, self._due(streak))

    def started(self, worker: WorkerState, run: ActiveAttempt) -> None:
        """Takes note of an attempt that has ended, and that had started properly."""
        for other, streak in list(self.streaks.items()):
            if other is not worker:
                for failure in streak.failures:
                    if failure.task_range is run.task_range and not failure.proven:
                        failure.proven, streak.judged, self.next_due = True, False, self._context.now
            elif _began_after(run, streak):
                self.clear(worker)

    def is_suspect(self, worker: WorkerState) -> bool:
        """Whether several users' jobs have just failed to start there, though the cause may be their own."""
        return worker in self.streaks and len(self.streaks[worker].by_user) >= _USERS

    def clear(self, worker: WorkerState) -> None:
        if self.streaks.pop(worker, None):
            self._resume(worker)

    def review(self) -> None:
        if self.next_due <= self._context.now:
            for worker, streak in list(self.streaks.items()):
                self._review(worker, streak)
            self.next_due = min(map(self._due, self.streaks.values()), default=NEVER)

    def _due(self, streak: _Streak) -> int:
        watching = len(streak.by_user) >= _USERS
        return min(streak.paused_until, self._context.now + _STARTED_MS if watching else NEVER)

    def _review(self, worker: WorkerState, streak: _Streak) -> None:
        now = self._context.now
        recent = {
            user: [f for f in its if now - f.at < _REMEMBERED_MS] for user, its in streak.by_user.items()
        }
        streak.by_user = {user: its for user, its in recent.items() if its}
        if not streak.by_user or any(
            self._lasted(run) and _began_after(run, streak) for run in worker.attempts()
        ):
            self.clear(worker)
            return
        for failure in streak.failures:
            run = self._runs.by_range.get(failure.task_range)
            if not failure.proven and run and run.attempt.worker != worker.name and self._lasted(run):
                failure.proven, streak.judged = True, False
        proven = [failure for failure in streak.failures if failure.proven]
        users = len({failure.task_range.spec.user for failure in proven})
        if streak.paused_until <= now:
            streak.paused_until, streak.judged = NEVER, True
            self._resume(worker)
        elif not (streak.judged or worker.set_aside) and len(proven) >= _FAILURES and users >= _USERS:
            last = max(proven, key=lambda failure: failure.at)
            # A missing mount looks the same as users' folders that were never there, so it gets the shortest.
            doubled_ms = min(2 * streak.pause_ms, _LONGEST_PAUSE_MS) if last.machine_fault else 0
            streak.pause_ms = max(doubled_ms, _FIRST_PAUSE_MS)
            streak.paused_until = now + streak.pause_ms
            worker.set_aside = f"the jobs of {users} users keep failing to start there"
            # The cause may name a user's files, so only the audit log has it, where only admins see it.
            self._context.audit("worker.suspend", worker.name, None, f"{worker.set_aside}: {last.detail}")
            self._fleet.review(worker)

    def _lasted(self, run: ActiveAttempt) -> bool:
        return self._context.now - (run.attempt.started_at or NEVER) >= _STARTED_MS

    def _resume(self, worker: WorkerState) -> None:
        if worker.set_aside:
            worker.set_aside = None
            self._context.audit("worker.resume", worker.name, None, None)
            self._fleet.review(worker)


def _began_after(run: ActiveAttempt, streak: _Streak) -> bool:
    """Whether an attempt shows that the worker can start tasks. One from before the failures does not."""
    return (run.attempt.started_at or 0) >= max(failure.at for failure in streak.failures)

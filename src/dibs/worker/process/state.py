"""The worker's state machine: which attempts it holds, and what it has yet to report to the server.

This module does no I/O. A method that needs something done returns orders for the keepers.

The *prefetch window* holds tasks that the server has sent ahead of time. Each may start only in place of a
finished attempt with an equal grant, and only until its deadline. Very short tasks are passed on from the
window to a keeper's *prefetch queue*, which `dibs.worker.keeper.prefetch` describes.
"""

from collections.abc import Iterable
from itertools import islice, takewhile

from msgspec.structs import replace

from dibs.model.protocol.worker_messages import (
    Ack,
    CannotRunHere,
    Discard,
    GpuStatus,
    Keys,
    Limit,
    Notice,
    Recall,
    Report,
    Result,
    SendSignal,
    Start,
    Status,
    StopAttempt,
)
from dibs.model.records import AttemptKey
from dibs.model.resources import Amounts

KeeperOrder = Start | StopAttempt | Limit | Keys | Notice | SendSignal | Discard | Recall

_LOW_WINDOW = 8
"""A report may be delayed, to batch it with later ones, while the window holds more tasks than this."""
_PREFETCH_WAIT_MS = 100
"""The longest that a task waits in a prefetch queue. It then returns to the window, for any keeper."""


class WorkerStateMachine:
    """Tracks a worker's attempts from the server's `Start` until the server's `Ack` of their results."""

    def __init__(self, total: Amounts = ()) -> None:
        self._total = dict(total)
        self.running: dict[AttemptKey, tuple[int, Amounts]] = {}
        """The start time and the grant of each running attempt."""
        self.results: dict[AttemptKey, Result] = {}
        """The results that the server has not yet acknowledged."""
        self.preparing: dict[AttemptKey, bool] = {}
        """The attempts that were sent only to prepare, each with whether it is ready."""
        self._window: dict[AttemptKey, tuple[int, Start]] = {}
        """The prefetch window: each task's `Start`, with the latest time at which it may start."""
        self._prefetched: dict[AttemptKey, tuple[int, Start]] = {}
        """The tasks that have moved from the window to a keeper's prefetch queue.

        A task that must go back to the server has the deadline 0, so it is returned when its keeper drops it.
        """
        self._status = Status()
        self._cancelling = False
        self._next_report: Report | None = None

    def resize(self, total: Amounts) -> None:
        self._total = dict(total)

    def adopt(self, key: AttemptKey, started_at: int, grant: Amounts) -> None:
        self.running[key] = (started_at, grant)

    def full_report(self, now: int) -> Report:
        """Returns the report that opens a session, which lists everything that the worker holds."""
        self._next_report = None
        started = [(key, started_at) for key, (started_at, _) in self.running.items()]
        cancelled = [*self.running, *self.results] if self._cancelling else []
        report = Report(now, started, list(self.results.values()), status=self._status, cancelled=cancelled)
        report.lined_up = list(self._prefetched)
        for key, ready in self.preparing.items():
            (report.prepared if ready else report.preparing).append(key)
        return report

    def disconnected(self) -> None:
        """Empties the prefetch window when a session ends, because the server cannot recall its tasks."""
        self._window.clear()
        self._give_all_back()

    def apply(self, order: KeeperOrder | Ack, now: int) -> list[KeeperOrder]:
        """Applies an order from the server, and returns the orders that follow from it for the keepers."""
        if isinstance(order, Start):
            return self._start(order, now)
        if isinstance(order, Ack):
            for key in order.keys:
                self.results.pop(key, None)
        elif isinstance(order, Recall):
            self._give_all_back()
            return [order] if self._prefetched else []
        elif isinstance(order, Discard):
            return [order] if self.preparing.pop(order.key, None) is not None else []
        elif order.key in self.preparing:
            return [order] if isinstance(order, StopAttempt | Limit) else []
        elif order.key in self._window:
            self._give_back([order.key])
        elif order.key in self._prefetched:
            self._prefetched[order.key] = (0, self._prefetched[order.key][1])
            return [order]
        elif order.key in self.running:
            return [order]
        return []

    def _start(self, start: Start, now: int) -> list[KeeperOrder]:
        if start.key in self.running or start.key in self.results or start.key in self._prefetched:
            return []
        if start.prepare_only and not self._status.paused:
            known = start.key in self.preparing
            self.preparing.setdefault(start.key, False)
            return [] if known else [start]
        # If the attempt does not start, the files that were prepared for it must be removed.
        unused: list[KeeperOrder] = (
            [Discard(start.key)] if self.preparing.pop(start.key, None) is not None else []
        )
        replaceable = start.window_ms is None or any(start.grant == held[1] for held in self.running.values())
        if self._status.paused or not replaceable:
            self._report().returned.append(start.key)
            return unused
        if start.window_ms is not None:
            self._window[start.key] = (now + start.window_ms, start)
            return []
        if not self._has_capacity(start.grant):
            self._report().refused.append(start.key)
            return unused
        self.running[start.key] = (now, start.grant)
        return [start]

    def _has_capacity(self, grant: Amounts) -> bool:
        """Whether a grant fits. The server counts too, but a mistake there must not overfill the machine."""
        free = self.free()
        return all(amount <= free.get(name, amount) for name, amount in grant)

    def free(self) -> dict[str, int]:
        """Returns the capacity that no running attempt holds."""
        left = self._total.copy()
        for _, held in self.running.values():
            for name, amount in held:
                if name in left:
                    left[name] -= amount
        return left

    def prepared(self, key: AttemptKey) -> None:
        if key in self.preparing:
            self.preparing[key] = True
            self._report().prepared.append(key)

    def gave_up(self, key: AttemptKey) -> None:
        """Gives the server back an attempt that was stopped before it began, and has left no files."""
        if self._drop(key):
            self._report().returned.append(key)

    def _drop(self, key: AttemptKey) -> bool:
        return self.running.pop(key, None) is not None or self.preparing.pop(key, None) is not None

    def ended(self, result: Result, now: int, successor: AttemptKey | None = None) -> list[KeeperOrder]:
        """Records a result, and starts a task from the prefetch window in its place if one fits.

        `successor` was next in the keeper's prefetch queue, and so has begun already.
        """
        self.preparing.pop(result.key, None)
        _, grant = self.running.pop(result.key, (0, ()))
        self.results[result.key] = result = result.encoded()
        self._report().results.append(result)
        if successor:
            del self._prefetched[successor]
            self._record_replacement(successor, result.outcome.ended_at, grant)
            return []
        key = next((key for key, (_, start) in self._window.items() if start.grant == grant), None)
        if key is None:
            return []
        if self._window[key][0] < now:
            self._give_all_back()
            return []
        _, start = self._window.pop(key)
        self._record_replacement(key, now, grant)
        return [start]

    def _record_replacement(self, key: AttemptKey, started_at: int, grant: Amounts) -> None:
        self.running[key] = (started_at, grant)
        self._report().started.append((key, started_at))
        if self._cancelling:
            self._report().cancelled.append(key)

    def take_for_prefetch(self, like: Start, most: int, now: int) -> tuple[int, list[Start]]:
        """Takes tasks from the window for a prefetch queue, and returns them with their common deadline.

        At most `most` tasks are taken, and only those that are launched in the same way as `like`.
        """
        signature = _launch_signature(like)
        share = islice(
            self._window.items(), min(most, len(self._window) // len(self.running)) if signature else 0
        )
        taken = dict(
            takewhile(lambda item: _launch_signature(item[1][1]) == signature and now <= item[1][0], share)
        )
        for key in taken:
            self._prefetched[key] = self._window.pop(key)
        latest = min([now + _PREFETCH_WAIT_MS, *(latest for latest, _ in taken.values())])
        return latest, [start for _, start in taken.values()]

    def dropped(self, keys: Iterable[AttemptKey], now: int) -> None:
        """Puts tasks that a keeper has dropped from its prefetch queue back at the front of the window."""
        self._window = {key: self._prefetched.pop(key) for key in keys} | self._window
        self.tick(now)

    def declined(self, key: AttemptKey, reason: str) -> None:
        """Gives back an attempt that a keeper could not begin through no fault of the job, and pauses."""
        self.gave_up(key)
        self.set_status(replace(self._status, paused=reason))

    def cannot_run_here(self, refusal: CannotRunHere) -> None:
        if self._drop(refusal.key):
            self._report().unfit.append(refusal)
        self._give_all_back()

    def cancel_everything(self) -> list[KeeperOrder]:
        self._cancelling = True
        self._report().cancelled += self.running
        return [StopAttempt(key) for key in (*self.running, *self._prefetched, *self.preparing)]

    def set_status(self, status: Status) -> None:
        if status != self._status:
            self._status = self._report().status = status
        if status.paused:
            self._give_all_back()

    def set_conditions(self, paused: str | None, stalled: tuple[tuple[AttemptKey, str], ...]) -> None:
        self.set_status(replace(self._status, paused=paused, stalled=stalled))

    def set_gpu_status(self, foreign: tuple[str, ...], gpus: tuple[GpuStatus, ...]) -> None:
        self.set_status(replace(self._status, foreign_devices=foreign, gpus=gpus))

    def tick(self, now: int) -> None:
        """Gives the server back the tasks in the prefetch window that are past their deadlines."""
        self._give_back([key for key, (latest, _) in self._window.items() if latest < now])

    @property
    def has_report(self) -> bool:
        return self._next_report is not None

    @property
    def report_can_wait(self) -> bool:
        report = self._next_report
        return (
            report is not None and len(self._window) > _LOW_WINDOW and not (report.returned or report.status)
        )

    def take_report(self, now: int) -> Report | None:
        report, self._next_report = self._next_report, None
        if report:
            report.sent_at = now
        return report

    def _give_all_back(self) -> None:
        """Gives the whole window back. Tasks in a prefetch queue follow once they are dropped."""
        self._give_back(list(self._window))
        self._prefetched = {key: (0, start) for key, (_, start) in self._prefetched.items()}

    def _give_back(self, keys: list[AttemptKey]) -> None:
        for key in keys:
            del self._window[key]
            self._report().returned.append(key)

    def _report(self) -> Report:
        if self._next_report is None:
            self._next_report = Report(0)
        return self._next_report


def _launch_signature(start: Start) -> tuple[object, ...] | None:
    """Returns a value that is equal for attempts that are launched in the same way.

    The value is None for an attempt that needs the worker's own attention, and so cannot be in a prefetch
    queue.
    """
    if start.files or start.call or start.terminal or start.workspace is not None:
        return None
    return start.user, start.admin, start.grant

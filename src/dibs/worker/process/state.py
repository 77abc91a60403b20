"""The worker's state machine: which attempts it holds, and what it has yet to report to the server.

This module does no I/O. A method that needs something done returns orders for the keepers.

The *prefetch window* holds tasks that the server has sent ahead of time. Each may start only in place of a
finished attempt with an equal grant, and only until its deadline. Very short tasks are passed on from the
window to a keeper's *prefetch queue*, which `dibs.worker.keeper.prefetch` describes.

A paused attempt is among the running ones, with only that part of its grant which it keeps.
"""

from collections.abc import Iterable
from itertools import islice, takewhile

from msgspec import Struct
from msgspec.structs import replace

from dibs.model.jobs.pauses import given_back, while_paused
from dibs.model.protocol.worker_messages import (
    Ack,
    CannotRunHere,
    Discard,
    GpuStatus,
    Keys,
    Limit,
    Notice,
    PauseState,
    Recall,
    Report,
    Result,
    SendSignal,
    SetPaused,
    Start,
    Status,
    StopAttempt,
)
from dibs.model.records import AttemptKey
from dibs.model.resources import Amounts, device_ids
from dibs.worker.keeper.calls.interpreter_reuse import call_signature

KeeperOrder = Start | StopAttempt | Limit | Keys | Notice | SendSignal | SetPaused | Discard | Recall

_LOW_WINDOW = 8
"""A report may be delayed, to batch it with later ones, while the window holds more tasks than this."""
_PREFETCH_WAIT_MS = 100
"""The longest that a task waits in a prefetch queue. It then returns to the window, for any keeper."""


class _PauseOrder(Struct):
    """What the worker knows of an attempt that has been told to pause at least once."""

    grant: Amounts
    """The attempt's whole grant."""
    order: SetPaused
    """The latest order."""
    answer: PauseState | None = None
    """The answer to that order, once it has been carried out."""
    held_back: bool = False
    """Whether the order is to resume, and waits for capacity."""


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
        self._step_grants: dict[AttemptKey, Amounts] = {}
        """What each prepare step that has needs of its own holds, until its processes have gone."""
        self._steps_done: set[AttemptKey] = set()
        self._window: dict[AttemptKey, tuple[int, Start]] = {}
        """The prefetch window: each task's `Start`, with the latest time at which it may start."""
        self._prefetched: dict[AttemptKey, tuple[int, Start]] = {}
        """The tasks that have moved from the window to a keeper's prefetch queue.

        A task that must go back to the server has the deadline 0, so it is returned when its keeper drops it.
        """
        self._pauses: dict[AttemptKey, _PauseOrder] = {}
        self._status = Status()
        self._cancelling = False
        self._next_report: Report | None = None

    def resize(self, total: Amounts) -> None:
        self._total = dict(total)

    def adopt(self, key: AttemptKey, started_at: int, grant: Amounts) -> None:
        self.running[key] = (started_at, grant)

    def adopt_pause(self, order: SetPaused) -> None:
        """Notes the last order that an adopted attempt's keeper got. `pause_settled` takes its answer."""
        if order.key in self.running:
            self._pauses[order.key] = _PauseOrder(self.running[order.key][1], order)

    def full_report(self, now: int) -> Report:
        """Returns the report that opens a session, which lists everything that the worker holds."""
        self._next_report = None
        started = [(key, started_at) for key, (started_at, _) in self.running.items()]
        cancelled = [*self.running, *self.results] if self._cancelling else []
        report = Report(now, started, list(self.results.values()), status=self._status, cancelled=cancelled)
        report.lined_up = list(self._prefetched)
        report.pauses = [pause.answer for pause in self._pauses.values() if pause.answer]
        for key, ready in self.preparing.items():
            (report.prepared if ready else report.preparing).append(key)
        report.steps_done = [key for key in report.prepared if key in self._steps_done]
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
        elif isinstance(order, SetPaused):
            return self._set_paused(order) if order.key in self.running else []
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
        if start.runs_step:
            if self.preparing.get(start.key) and not self._status.paused and self._has_capacity(start.grant):
                self.preparing[start.key], self._step_grants[start.key] = False, start.grant
                return [start]
            report = self._report()
            (report.returned if self._has_capacity(start.grant) else report.refused).append(start.key)
            return self.apply(Discard(start.key), now)
        if start.prepare_only and not self._status.paused:
            known = start.key in self.preparing
            self.preparing.setdefault(start.key, False)
            return [] if known else [start]
        # If the attempt does not start, the files that were prepared for it must be removed.
        unused: list[KeeperOrder] = (
            [Discard(start.key)] if self.preparing.pop(start.key, None) is not None else []
        )
        if self._status.paused:
            self._report().returned.append(start.key)
            return unused
        if start.window_ms is not None:
            # If nothing runs, the server will either start a task that this one can follow, or recall it.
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

    def _set_paused(self, order: SetPaused) -> list[KeeperOrder]:
        pause = self._pauses.get(order.key)
        if pause and order.number <= pause.order.number:
            if pause.answer:
                self._report().pauses.append(pause.answer)
            return []
        grant = pause.grant if pause else self.running[order.key][1]
        self._pauses[order.key] = _PauseOrder(grant, order, held_back=not order.paused)
        return [order] if order.paused else self.due_resumes()

    def is_paused(self, key: AttemptKey) -> bool:
        """Whether an attempt has given back its CPUs and GPUs."""
        return key in self._pauses and not given_back(self.running[key][1])

    def is_interrupted(self, key: AttemptKey) -> bool:
        """Whether an attempt is paused, or is on its way there or back."""
        pause = self._pauses.get(key)
        return pause is not None and (pause.answer is None or pause.answer.paused)

    def awaits(self, order: SetPaused) -> bool:
        """Whether an order is still the latest for its attempt, and has no answer."""
        pause = self._pauses.get(order.key)
        return pause is not None and pause.order == order and pause.answer is None

    def granted_devices(self, key: AttemptKey) -> list[str]:
        """Lists the GPUs of an attempt that has been told to pause, even if it has given them back."""
        return device_ids(self._pauses[key].grant) if key in self._pauses else []

    def due_resumes(self) -> list[KeeperOrder]:
        """Returns the orders to resume that now fit, and gives their attempts their whole grants."""
        orders: list[KeeperOrder] = []
        for key, pause in self._pauses.items():
            if not pause.held_back:
                continue
            started_at, held = self.running[key]
            lacking = tuple(pair for pair in given_back(pause.grant) if pair not in held)
            if self._has_capacity(lacking):
                self.running[key], pause.held_back = (started_at, (*held, *lacking)), False
                orders.append(pause.order)
        return orders

    def pause_settled(self, answer: PauseState) -> list[KeeperOrder]:
        """Records a keeper's answer to `SetPaused`, unless a later order is on its way."""
        pause = self._pauses.get(answer.key)
        if pause is None or answer.number != pause.order.number:
            return []
        # An attached user's keeper could claim anything.
        answer.paused &= pause.order.paused
        answer.gpu_bytes = min(answer.gpu_bytes, pause.order.spare_bytes) if answer.paused else 0
        held = while_paused(pause.grant, answer.gpu_bytes) if answer.paused else pause.grant
        self.running[answer.key], pause.answer = (self.running[answer.key][0], held), answer
        self._report().pauses.append(answer)
        return self.due_resumes()

    def free(self) -> dict[str, int]:
        """Returns the capacity that no running attempt holds."""
        left = self._total.copy()
        for held in (*(grant for _, grant in self.running.values()), *self._step_grants.values()):
            for name, amount in held:
                if name in left:
                    left[name] -= amount
        return left

    def prepared(self, key: AttemptKey) -> None:
        if key in self.preparing:
            self.preparing[key] = True
            self._report().prepared.append(key)
            if self._step_grants.pop(key, None):
                self._steps_done.add(key)
                self._report().steps_done.append(key)

    def left_preparer(self, key: AttemptKey) -> None:
        """Notes that nothing more is being done to prepare an attempt, and that no step of it is alive."""
        self._step_grants.pop(key, None)
        self._steps_done.discard(key)

    def gave_up(self, key: AttemptKey) -> None:
        """Gives the server back an attempt that was stopped before it began, and has left no files."""
        if self._drop(key):
            self._report().returned.append(key)

    def _drop(self, key: AttemptKey) -> bool:
        self._pauses.pop(key, None)
        return self.running.pop(key, None) is not None or self.preparing.pop(key, None) is not None

    def ended(self, result: Result, now: int, successor: AttemptKey | None = None) -> list[KeeperOrder]:
        """Records a result, and starts a task from the prefetch window in its place if one fits.

        `successor` was next in the keeper's prefetch queue, and so has begun already.
        """
        self.preparing.pop(result.key, None)
        self._pauses.pop(result.key, None)
        _, grant = self.running.pop(result.key, (0, ()))
        self.results[result.key] = result = result.encoded()
        self._report().results.append(result)
        if successor:
            del self._prefetched[successor]
            self._record_replacement(successor, result.outcome.ended_at, grant)
            return []
        key = next((key for key, (_, start) in self._window.items() if start.grant == grant), None)
        if key is None:
            return self.due_resumes()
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
    if start.files or start.terminal or start.workspace is not None:
        return None
    return call_signature(start) if start.call else (start.user, start.admin, start.grant)

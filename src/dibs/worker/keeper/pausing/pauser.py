"""Carries out a worker's orders to pause and resume an attempt.

A keeper takes every step by itself, and tells each new worker how far it has got. The worker or the server
may therefore die at any step. If the keeper dies, the attempt is lost, and the worker kills its processes.

To pause, the keeper stops every process. It then continues those that are on a GPU, has the driver move their
memory to RAM, and stops them again. To resume, or to undo a pause that fails, it goes the same way back.
"""

import sys
from collections.abc import Callable
from contextlib import suppress

from dibs.model.errors import unexpected
from dibs.model.jobs.pauses import PAUSED_GRACE_MS
from dibs.model.protocol.worker_messages import PauseState
from dibs.model.resources import MEM
from dibs.model.states import Reason
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import format_size
from dibs.system import clock
from dibs.worker.containers import engines
from dibs.worker.keeper.job_process import confiner
from dibs.worker.keeper.meter import Meter
from dibs.worker.keeper.pausing.driver_process import DriverProcess
from dibs.worker.keeper.pausing.freezer import Freezer
from dibs.worker.keeper.pausing.gpu_checkpoint import GpuCheckpoint
from dibs.worker.keeper.pausing.steps import PauseError, Steps
from dibs.worker.keeper.process_tree import ProcessTree
from dibs.worker.keeper.protocol import ChangePause, Launch
from dibs.worker.machine import linux

_WATCH_MS = 2000
"""How often a paused attempt is searched for processes that somebody has continued."""
_MOST_CONTINUED_MS = 10_000
"""An attempt is killed once it has run for this long during its pauses, uncharged and on others' CPUs."""
_ASK_AGAIN_MS = 500


class Pauser:
    """Brings one attempt into the state that its latest order asks for, and then answers that order."""

    def __init__(
        self,
        launch: Launch,
        tree: ProcessTree,
        meter: Meter,
        change: ChangePause,
        send: Callable[[PauseState], None],
    ) -> None:
        self._launch, self._tree, self._meter, self._send = launch, tree, meter, send
        self.change = change
        self.answer: PauseState | None = None
        """The answer to `change`, once that has been carried out."""
        self.holds = False
        """Whether the attempt is paused, or is on its way there or back."""
        self.due_at = self._continued_ms = 0
        self._freezer = Freezer(self._pids)
        self._driver = DriverProcess(lambda pid: self._tree.helpers.add(pid))
        self._gpus = GpuCheckpoint(self._driver, ())
        self._steps, self._closed = self._run(), False

    @property
    def paused_ms(self) -> int:
        return self._tree.paused_ms

    def take(self, change: ChangePause) -> None:
        if change.order.number > self.change.order.number and not self._closed:
            self.change, self.answer, self.due_at = change, None, 0

    def advance(self, tree: ProcessTree) -> None:
        """Takes the next step if it is due. A function call that starts again has a new tree."""
        self._tree = tree
        if tree.ending:
            if self.holds and self.change.order.paused:
                tree.shorten_grace(PAUSED_GRACE_MS)
            self.close()
        elif clock.steady() >= self.due_at:
            try:
                self.due_at = min(NEVER, clock.steady() + next(self._steps))
            except Exception as error:
                if not isinstance(error, PauseError):
                    sys.excepthook(type(error), error, error.__traceback__)
                cause = error if isinstance(error, PauseError) else unexpected(error)
                tree.stop(Reason.LOST, f"it could not go on after a pause: {cause}", grace_ms=0)
                self.close()

    def close(self) -> None:
        """Lets the processes run, so that they can end. Their GPU memory stays where it is."""
        self._steps.close()
        self._let_run()
        self.due_at, self._closed = NEVER, True

    def _run(self) -> Steps[None]:
        while True:
            change = self.change
            if self.answer and self.holds:
                yield from self._watch(_WATCH_MS)
            elif self.answer:
                yield NEVER
            elif change.order.paused and not (self.holds or self._has_started()):
                yield _ASK_AGAIN_MS
            elif change.order.paused:
                self._settle(change, None if self.holds else (yield from self._pause(change)))
            elif not self.holds or (yield from self._gpus.has_room()):
                yield from self._resume(change.cpus)
                self._settle(change, None)
            else:
                yield from self._watch(_ASK_AGAIN_MS)

    def _watch(self, wait_ms: int) -> Steps[None]:
        """Waits, and then stops the processes that somebody has continued, and counts how long they ran."""
        began, cpu_ms = clock.steady(), self._cpu_ms()
        yield wait_ms
        if running := self._freezer.finds_running():
            with suppress(PauseError):
                yield from self._freezer.freeze()
        passed_ms = clock.steady() - began
        self._continued_ms += passed_ms if running else min(passed_ms, max(0, self._cpu_ms() - cpu_ms))
        if self._continued_ms > _MOST_CONTINUED_MS:
            detail = "it was killed, since SIGCONT kept its processes running while it was paused"
            self._tree.stop(Reason.SIGNAL, detail, grace_ms=0)
            yield 0

    def _cpu_ms(self) -> int:
        return sum(map(linux.cpu_ms, self._pids()))

    def _settle(self, change: ChangePause, failure: str | None) -> None:
        self._driver.close()
        if change is self.change:
            number, size_bytes = change.order.number, self._gpus.size_bytes
            self.answer = PauseState(change.key, number, self.holds, size_bytes, self.paused_ms, failure)
            self._send(self.answer)

    def _pause(self, change: ChangePause) -> Steps[str | None]:
        """Pauses the attempt, or else lets it run on and returns why."""
        if change.refusal:
            return change.refusal
        self.holds, self._gpus = True, GpuCheckpoint(self._driver, change.gpu_uuids)
        self._tree.stop_clock()
        try:
            if self._meter.is_docker and any(map(linux.descendants, self._tree.guests)):
                raise PauseError("a command that has entered its Docker container cannot be stopped")
            yield from self._freezer.freeze()
            yield from self._gpus.measure(set(self._pids()))
            if self._gpus.pids:
                self._check_gpu_processes(change.order.spare_bytes)
                self._allow_memory(self._gpus.size_bytes)
                self._freezer.thaw(self._gpus.pids)
                yield from self._gpus.save()
                yield from self._freezer.freeze()
        except PauseError as error:
            try:
                yield from self._resume(())
            except PauseError as worse:
                raise PauseError(f"{error}, and then {worse}") from None
            return str(error)
        return None

    def _resume(self, cpus: tuple[int, ...]) -> Steps[None]:
        if cpus and self._launch.confinement:
            confiner().move(cpus)
        self._freezer.thaw(self._gpus.pids)
        yield from self._gpus.restore()
        self._gpus = GpuCheckpoint(self._driver, ())
        with suppress(PauseError):  # The keeper still enforces the attempt's own limit.
            self._allow_memory(0)
        self._let_run()
        self.holds = False

    def _let_run(self) -> None:
        self._driver.close()
        self._freezer.thaw()
        self._tree.start_clock()

    def _pids(self) -> list[int]:
        return self._meter.container_pids() if self._meter.is_docker else self._tree.job_pids()

    def _has_started(self) -> bool:
        """False while an engine starts the container, as it then holds locks that other jobs need."""
        return not self._launch.engine or bool(engines.commands_among(self._pids()))

    def _check_gpu_processes(self, spare_bytes: int) -> None:
        if by_itself := set(self._gpus.pids) - self._freezer.stopped:
            raise PauseError(f"its process {linux.described(min(by_itself))} is stopped while on a GPU")
        where, room_bytes = "its worker", min(spare_bytes, linux.available_bytes())
        engine, limit_bytes = self._launch.engine, dict(self._launch.start.grant).get(MEM)
        if engine and limit_bytes and not engines.is_apptainer(engine):
            left_bytes = max(0, limit_bytes - sum(map(linux.proportional_bytes, self._pids())))
            if left_bytes < room_bytes:
                where, room_bytes = "its container", left_bytes
        if self._gpus.size_bytes > room_bytes:
            needed, room = format_size(self._gpus.size_bytes), format_size(room_bytes)
            raise PauseError(f"it has {needed} of GPU memory, and {where} has only {room} of RAM to spare")

    def _allow_memory(self, extra_bytes: int) -> None:
        self._tree.allow_memory(extra_bytes)
        if self._launch.confinement:
            try:
                confiner().allow_memory(extra_bytes)
            except OSError as error:
                raise PauseError(f"the limit of its cgroup cannot be changed: {error.strerror}") from None

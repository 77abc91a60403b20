"""Stops all the processes of an attempt with SIGSTOP, and continues them.

A parent is stopped before its children and continued after them. A shell, or `sudo`, therefore never sees its
child stop, and so does not put the child in the background or stop itself in turn.
"""

import os
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress

from dibs.system import clock
from dibs.worker.keeper.pausing.steps import PauseError, Steps
from dibs.worker.keeper.process_tree import signal_all
from dibs.worker.machine import linux

_HALTED = frozenset("TtZX")
"""The states of a thread that is stopped, is held by a debugger, or has ended."""
_IN_KERNEL = "D"
_IN_KERNEL_AFTER_MS = 1000
"""After this long, a thread that waits for a disk counts as halted. It will stop once the wait is over."""
_PATIENCE_MS = 10_000


class Freezer:
    """Remembers which processes it has stopped, so that those which the job itself stopped stay so."""

    def __init__(self, list_pids: Callable[[], list[int]]) -> None:
        """`list_pids` lists the processes, with parents before their children."""
        self._list_pids = list_pids
        self.stopped: set[int] = set()

    def freeze(self) -> Steps[None]:
        """Stops every process, and any that starts meanwhile. After a PauseError, call `thaw`."""
        began = clock.steady()
        while True:
            waited_ms = clock.steady() - began
            pids = self._list_pids()
            moving = self._stop(pids, _HALTED | {_IN_KERNEL} if waited_ms > _IN_KERNEL_AFTER_MS else _HALTED)
            # A process may have forked between the listing and its stop.
            if not moving and self._list_pids() == pids:
                return
            if waited_ms > _PATIENCE_MS:
                raise PauseError(f"its processes did not all stop within {_PATIENCE_MS // 1000} s")
            yield min(1 + waited_ms // 10, 50)

    def finds_running(self) -> bool:
        """Whether a process has neither stopped, nor is only kept from stopping by a wait in the kernel."""
        return any(
            not (linux.is_pending(pid, signal.SIGSTOP) or linux.thread_states(pid) <= _HALTED)
            for pid in self._list_pids()
        )

    def _stop(self, pids: list[int], halted: frozenset[str]) -> set[int]:
        """Signals the topmost processes that still run, and returns all that do."""
        moving: set[int] = set()
        for pid in pids:
            if (states := linux.thread_states(pid)) <= _HALTED:
                continue
            if linux.parent(pid) not in moving and not linux.is_pending(pid, signal.SIGSTOP):
                try:
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGSTOP)
                except PermissionError:
                    raise PauseError(f"its process {linux.described(pid)} is another account's") from None
                self.stopped.add(pid)
            if not states <= halted:
                moving.add(pid)
        return moving

    def thaw(self, only: Iterable[int] | None = None) -> None:
        """Continues the processes that `freeze` stopped, or only some of them."""
        chosen = self.stopped.intersection(self.stopped if only is None else only)
        self.stopped -= chosen
        if chosen:
            signal_all((pid for pid in reversed(self._list_pids()) if pid in chosen), signal.SIGCONT)

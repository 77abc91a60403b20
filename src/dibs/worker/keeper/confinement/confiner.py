"""Starts a job's processes on its CPUs, behind its fence and in its cgroup.

A thread's CPUs and its Landlock rules pass to the processes that it starts, and those rules can never be
lifted. A keeper is reused, so it starts processes from a second thread, and replaces that thread for a job
with another fence. All the processes of an attempt come from the same thread, which lets one debug another.
"""

import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from dibs.model.records import Outcome
from dibs.model.states import Reason
from dibs.model.text.units import format_size
from dibs.system import clock
from dibs.worker.containers import engines
from dibs.worker.keeper.confinement import cgroup, landlock
from dibs.worker.keeper.process_tree import mem_limit_bytes
from dibs.worker.keeper.protocol import Launch
from dibs.worker.machine import linux

_FENCE_REUSE_MS = 2000
"""How long a fence serves for further attempts. A fence shuts out any device or mount that is newer."""


class Confiner:
    """The confinement of the keeper's current attempt."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._hidden: tuple[str, ...] = ()
        self._fenced_at = 0
        self._cpus: set[int] = set()
        self._mem_limit_bytes: int | None = None
        self._guests_killed = 0
        self.cgroup: Path | None = None
        """The cgroup that each new process must `join` before it runs its program."""

    def prepare(self, launch: Launch) -> None:
        """Sets up for a new attempt, once the last one's processes have gone. Raises OSError."""
        assert launch.confinement
        usable = os.sched_getaffinity(0)
        self._cpus = usable.intersection(launch.cpus) or usable
        # Landlock forbids the mounts that a sandbox or a container needs. They hide the files themselves.
        self._fence(() if launch.sandbox or launch.engine else launch.confinement.hidden_files)
        self.cgroup, self._guests_killed = None, 0
        engine_limits = launch.engine and not engines.is_apptainer(launch.engine)
        if launch.confinement.cgroup and not engine_limits and self._scope:
            self._mem_limit_bytes = mem_limit_bytes(launch.start)
            self.cgroup = self._scope.new_cgroup(launch.start.grant, self._mem_limit_bytes)

    def _fence(self, hidden: tuple[str, ...]) -> None:
        if hidden == self._hidden and not (hidden and clock.steady() - self._fenced_at > _FENCE_REUSE_MS):
            return
        self._thread.shutdown()
        self._thread, self._hidden = ThreadPoolExecutor(1), ()
        if hidden:
            self._thread.submit(landlock.hide, hidden).result()
            self._hidden, self._fenced_at = hidden, clock.steady()

    @cached_property
    def _scope(self) -> cgroup.Scope | None:
        """None if systemd refuses, as it may for an attached user. The keeper still measures memory."""
        try:
            return cgroup.Scope()
        except (cgroup.NotDelegatedError, OSError) as error:
            print(f"a keeper runs its jobs without a cgroup: {error}", file=sys.stderr, flush=True)
            return None

    def spawn(self, start_process: Callable[[], int]) -> int:
        """Calls `start_process` in the confined thread, and returns its process id."""

        def pinned() -> int:
            os.sched_setaffinity(0, self._cpus)
            return start_process()

        return self._thread.submit(pinned).result()

    def move(self, cpus: Sequence[int]) -> None:
        """Pins the attempt to other CPUs. A thread that chose some of the old CPUs gets as many new ones."""
        if not (new := os.sched_getaffinity(0).intersection(cpus)) or new == self._cpus:
            return
        moves = dict(zip(sorted(self._cpus - new), sorted(new - self._cpus), strict=False))
        self._cpus = new
        for thread in (one for pid in linux.descendants(os.getpid()) for one in linux.threads(pid)):
            with suppress(OSError):  # The thread has ended, or its container is bound to the old CPUs.
                moved = {moves.get(cpu, cpu) for cpu in os.sched_getaffinity(thread)}
                os.sched_setaffinity(thread, moved & new or new)

    def allow_memory(self, extra_bytes: int) -> None:
        """Sets the cgroup's memory limit this far above the attempt's own. Raises OSError."""
        if self.cgroup and self._mem_limit_bytes:
            cgroup.set_memory_limit(self.cgroup, self._mem_limit_bytes + extra_bytes)

    def spawn_guest(self, fork: Callable[[], int]) -> int:
        """Forks a tunnel process. If memory runs out now, the kernel kills a guest and not the whole job."""
        if self.cgroup:
            cgroup.kill_together(self.cgroup, False)
        return self.spawn(fork)

    def guests_left(self) -> None:
        """Forgets what the kernel has killed so far, since the job has outlived it."""
        if self.cgroup:
            cgroup.kill_together(self.cgroup, True)
            self._guests_killed = cgroup.memory_kills(self.cgroup)

    def join(self) -> None:
        """Moves the child of a fork into the cgroup."""
        if self.cgroup:
            cgroup.join(self.cgroup)

    def explain(self, outcome: Outcome) -> Outcome:
        """Gives the reason `memory` to an attempt that the kernel has killed for it."""
        failed, limit = outcome.reason in (Reason.EXIT, Reason.SIGNAL), self._mem_limit_bytes
        if not (failed and limit and self.cgroup and cgroup.memory_kills(self.cgroup) > self._guests_killed):
            return outcome
        detail = f"the kernel killed it for lack of memory; its limit was {format_size(limit)}"
        peak_bytes = max(outcome.peak_mem_bytes or 0, limit)
        return replace(outcome, reason=Reason.MEMORY, detail=detail, peak_mem_bytes=peak_bytes)

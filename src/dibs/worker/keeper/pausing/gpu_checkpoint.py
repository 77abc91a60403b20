"""Moves the GPU memory of an attempt's processes to RAM and back, with the CUDA driver's checkpoints.

    running -lock-> locked -checkpoint-> checkpointed -restore-> locked -unlock-> running

A thread of the process itself does the work, so the process must not be stopped during any of these calls.
Processes may wait for each other on the GPU, so each call is made for all of them before the next is.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress

from dibs.system import clock
from dibs.worker.keeper.pausing.driver_process import DriverProcess
from dibs.worker.keeper.pausing.steps import PauseError, Steps
from dibs.worker.machine import linux

_RUNNING, _LOCKED, _CHECKPOINTED = range(3)
"""The values of CUprocessState. Any other means that the process cannot use CUDA again."""
_LEAVING_MS = 5000
"""How long NVML may go on listing a process that has been checkpointed."""
_ASK_AGAIN_MS = 250


class GpuCheckpoint:
    """The GPU memory of one pause. Every step but `has_room` may raise PauseError."""

    def __init__(self, driver: DriverProcess, uuids: Sequence[str]) -> None:
        self._driver = driver
        self._sizes: dict[str, dict[int, int]] = {uuid: {} for uuid in uuids}
        """The memory of each process, by GPU."""
        self._states: dict[int, int] = {}

    @property
    def pids(self) -> list[int]:
        return sorted({pid for sizes in self._sizes.values() for pid in sizes})

    @property
    def size_bytes(self) -> int:
        return sum(sum(sizes.values()) for sizes in self._sizes.values())

    def measure(self, pids: Collection[int]) -> Steps[None]:
        """Finds out which of these processes are on the GPUs, and with how much memory."""
        for uuid in self._sizes:
            _, listed = yield from self._driver.call("usage", uuid)
            self._sizes[uuid] = {pid: size for pid, size in listed if pid in pids}
            if None in self._sizes[uuid].values():
                raise PauseError("NVML does not say how much GPU memory it uses")

    def save(self) -> Steps[None]:
        """Takes the processes off the GPUs. After a failure, `restore` undoes what was done."""
        self._states = dict.fromkeys(self.pids, _RUNNING)
        yield from self._change(_RUNNING, "lock", _LOCKED)
        yield from self._change(_LOCKED, "checkpoint", _CHECKPOINTED)
        deadline = clock.steady() + _LEAVING_MS
        for uuid in self._sizes:
            while staying := self._states.keys() & dict((yield from self._driver.call("usage", uuid))[1]):
                if clock.steady() > deadline:
                    raise PauseError(f"its process {linux.described(min(staying))} did not leave the GPU")
                yield _ASK_AGAIN_MS

    def has_room(self) -> Steps[bool]:
        """Whether NVML shows enough free memory. A restore that lacks it can never be tried again."""
        with suppress(PauseError):
            for uuid, sizes in self._sizes.items():
                if sizes and (yield from self._driver.call("usage", uuid))[0] < sum(sizes.values()):
                    return False
            return True
        return False

    def restore(self) -> Steps[None]:
        """Puts the processes back on the GPUs. After a failure, they cannot go on."""
        yield from self._change(_CHECKPOINTED, "restore", _LOCKED)
        yield from self._change(_LOCKED, "unlock", _RUNNING)
        if broken := [pid for pid, state in self._states.items() if state != _RUNNING]:
            raise PauseError(f"the driver has given up on its process {linux.described(broken[0])}")

    def _change(self, before: int, method: str, after: int) -> Steps[None]:
        """Makes a call for each process that is in the state `before`. One that has ended is forgotten."""
        for pid in [pid for pid, state in self._states.items() if state == before]:
            copies = _CHECKPOINTED in (before, after)
            try:
                yield from self._driver.call(method, pid, self.size_bytes if copies else 0)
                self._states[pid] = after
            except PauseError:
                if linux.thread_states(pid) <= {"Z", "X"}:
                    del self._states[pid]
                    continue
                with suppress(PauseError):
                    self._states[pid] = yield from self._driver.call("state", pid)
                raise

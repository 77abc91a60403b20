"""Works out from the readings of a GPU how much of it each attempt uses, and for how long each has been idle.

Idleness can end a job, so every doubt counts as work. An attempt that has a whole GPU is idle while nobody
works on that GPU. An attempt that shares a GPU is also idle while the driver names the processes that worked,
and each of them is another attempt's. A change in the memory that is in use counts as work, since loading a
model hardly shows in the utilisation.
"""

from collections.abc import Collection, Mapping

from dibs.model.protocol.samples import CardSample, GpuSample
from dibs.model.records import AttemptKey
from dibs.worker.machine import linux
from dibs.worker.machine.gpus.driver import MPS_SERVER, GpuReading
from dibs.worker.pool.attempt_pids import Roots, attempts_of

_LONGEST_GAP_MS = 10_000
"""After a longer gap between two readings, the driver may have forgotten work that was done in the gap."""
_EMPTY_CARD_BYTES = 512 * 2**20
"""A GPU that lists no process and has more memory in use than this has processes that are hidden."""

_Owner = AttemptKey | None
"""An attempt, or None for a process that is not known to be an attempt's."""


class GpuActivity:
    """Follows one GPU from reading to reading. Times are on the monotonic clock."""

    def __init__(self, device_id: str) -> None:
        self._id = device_id
        self._reading = GpuReading()
        self._owners: Mapping[int, _Owner] = {}
        self._read_at = self._worked_at = 0
        self._owner_worked_at: dict[_Owner, int] = {}
        self._known = False

    def update(self, reading: GpuReading, holders: Collection[AttemptKey], roots: Roots, now: int) -> None:
        """Takes in a new reading. `holders` are the attempts that have been granted some of the GPU."""
        pids = {*(process.pid for process in reading.processes or ()), *(reading.worked_pids or ())}
        self._owners = attempts_of((pid for pid in pids if linux.command_name(pid) != MPS_SERVER), roots)
        self._known = reading.worked is not None and reading.utilisation is not None
        worked = (
            self._who_worked(reading) if self._known and now - self._read_at <= _LONGEST_GAP_MS else {None}
        )
        self._reading, self._read_at = reading, now
        if worked:
            self._worked_at = now
        self._owner_worked_at = {
            owner: now if None in worked or owner in worked else self._owner_worked_at.get(owner, now)
            for owner in (None, *holders)
        }

    def _who_worked(self, reading: GpuReading) -> set[_Owner]:
        before = {(process.pid, process.mem_bytes) for process in self._reading.processes or ()}
        resized = {one.pid for one in reading.processes or () if (one.pid, one.mem_bytes) not in before}
        worked = {self._owners.get(pid) for pid in resized | (reading.worked_pids or set())}
        computed = reading.worked or reading.utilisation
        if (computed and not reading.worked_pids) or (
            reading.mem_used_bytes != self._reading.mem_used_bytes and not resized
        ):
            worked.add(None)
        return worked

    def _idle_ms(self, worked_at: int) -> int | None:
        return self._read_at - worked_at if self._known else None

    def of_card(self) -> CardSample:
        reading = self._reading
        total = GpuSample(
            self._id, reading.utilisation, reading.mem_used_bytes, self._idle_ms(self._worked_at)
        )
        return CardSample(total, self._idle_ms(self._owner_worked_at.get(None, self._read_at)))

    def of_sharer(self, key: AttemptKey) -> GpuSample:
        """Returns the use by an attempt that has a share of the GPU."""
        reading, listed = self._reading, self._reading.processes or ()
        idle_ms = self._idle_ms(self._owner_worked_at.get(key, self._read_at))
        own = [process for process in listed if self._owners.get(process.pid) == key]
        utilisation = mem_bytes = None
        if own or not self._has_hidden_processes():
            if all(process.utilisation is not None for process in own) and reading.utilisation is not None:
                utilisation = min(1.0, sum(process.utilisation or 0 for process in own))
            if all(process.mem_bytes is not None for process in own):
                mem_bytes = sum(process.mem_bytes or 0 for process in own)
        return GpuSample(self._id, 0.0 if reading.utilisation == 0 else utilisation, mem_bytes, idle_ms)

    def _has_hidden_processes(self) -> bool:
        """Whether the GPU may have a process that is an attempt's, and yet cannot be told to be."""
        reading = self._reading
        if reading.processes:
            return any(not (one.graphics_only or one.pid in self._owners) for one in reading.processes)
        in_use = reading.utilisation or (reading.mem_used_bytes or 0) > _EMPTY_CARD_BYTES
        return reading.processes is None or bool(in_use)

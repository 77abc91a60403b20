"""Finds the attempts that have taken more than their share of a GPU's memory."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from dibs.model.records import AttemptKey
from dibs.model.resources import Amounts, Device
from dibs.model.text.units import format_size
from dibs.worker.keeper.protocol import OverGpuMemory
from dibs.worker.machine import linux
from dibs.worker.machine.gpus.driver import MPS_SERVER, GpuReading
from dibs.worker.pool.attempt_pids import Roots, attempts_of


def over_their_share(
    devices: Iterable[Device],
    readings: Mapping[str, GpuReading],
    grants: Mapping[AttemptKey, Amounts],
    roots: Roots,
) -> Iterator[OverGpuMemory]:
    """Yields an order to stop each. Memory that is unknown, or is of no known attempt, counts for nobody."""
    for device in devices:
        shares = {key: dict(grant).get(device.resource, 0) for key, grant in grants.items()}
        shares = {key: share for key, share in shares.items() if 0 < share < (device.mem_bytes or 0)}
        if not (shares and device.id in readings):
            continue
        by_pid = {one.pid: one.mem_bytes or 0 for one in readings[device.id].processes or ()}
        used = Counter[AttemptKey | None]()
        for pid, owner in attempts_of(by_pid, roots).items():
            if linux.command_name(pid) != MPS_SERVER:
                used[owner] += by_pid[pid]
        for key, share in shares.items():
            if used[key] > share:
                amounts = (
                    f"{format_size(used[key])} of GPU {device.id}, over its share of {format_size(share)}"
                )
                yield OverGpuMemory(key, f"it used {amounts}")

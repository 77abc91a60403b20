"""Finds the processes that use a GPU which dibs has not granted to them."""

from collections.abc import Iterator, Mapping
from functools import lru_cache

from dibs.model.protocol.worker_messages import GpuStatus, Outsider
from dibs.model.records import AttemptKey
from dibs.model.text.escaping import printable
from dibs.system.home import account_name
from dibs.worker.machine import linux
from dibs.worker.machine.gpus.driver import MPS_SERVER, GpuProcess, GpuReading

_SERVERS = {
    *("X", "Xorg", "Xwayland", "gnome-shell", "gnome-remote-de", "kwin_wayland", "kwin_x11", "cosmic-comp"),
    MPS_SERVER,
}
"""Programs that keep a GPU open for others: displays and MPS. The kernel cuts each name to 15 letters."""
_MUCH_GRAPHICS = 0.5
"""A process that only draws counts if it has this share of the memory, as a renderer may."""
_MUCH_UNLISTED = 0.1
"""A GPU counts as in use if this share of its memory belongs to no process that the driver lists."""
_MOST_NAMED = 16
_account_name = lru_cache(account_name)
"""Cached, since a directory service may be slow."""


class Outsiders:
    """Turns each reading of one GPU into the status that the server is told."""

    def __init__(self, owner: str) -> None:
        """`owner` is the site's name for the user whose account the worker has."""
        self._users = {account_name(): owner} if owner else {}
        self._unidentified: dict[str, set[int]] = {}
        """By device, the pids that were not found at the last reading. Unlisted memory has the pid 0."""

    def status(
        self,
        device: str,
        reading: GpuReading,
        mem_bytes: int | None,
        own: Mapping[int, AttemptKey | None],
        granted: bool,
    ) -> GpuStatus:
        """`own` has dibs's processes: None for one that may use the GPU, and otherwise its attempt.

        While dibs has `granted` the GPU, whatever cannot be identified is taken to be that attempt's.
        """
        found, unidentified = dict[tuple[object, ...], Outsider](), set[int]()
        for outsider in self._outsiders(reading.processes or (), mem_bytes, own):
            if outsider.account:
                found.setdefault((outsider.account, outsider.attempt, outsider.program), outsider)
            elif not granted:
                unidentified.add(outsider.pid)
        if not granted and mem_bytes and _unlisted_bytes(reading) > _MUCH_UNLISTED * mem_bytes:
            unidentified.add(0)
        # A process that has just ended cannot be identified either, so only the second sighting counts.
        lasting = unidentified & self._unidentified.get(device, unidentified)
        self._unidentified[device] = unidentified
        # The first process of each user goes first, so that the limit hides nobody.
        firsts = {(one.user, one.attempt): one for one in reversed(found.values())}
        named = [*map(Outsider, sorted(lasting - {0})[:1]), *reversed(firsts.values()), *found.values()]
        outsiders = tuple(dict.fromkeys(named))[:_MOST_NAMED]
        return GpuStatus(device, reading.fault, reading.ends_work, outsiders, 0 in lasting)

    def _outsiders(
        self, processes: tuple[GpuProcess, ...], mem_bytes: int | None, own: Mapping[int, AttemptKey | None]
    ) -> Iterator[Outsider]:
        for process in processes:
            pid, large = process.pid, mem_bytes and (process.mem_bytes or 0) > _MUCH_GRAPHICS * mem_bytes
            if (pid in own and own[pid] is None) or (process.graphics_only and not large):
                continue
            program, uid = linux.command_name(pid), linux.real_uid(pid)
            if uid is None:
                yield Outsider(pid)
            elif program not in _SERVERS:
                account = _account_name(uid)
                user = None if pid in own else self._users.get(account, account)
                yield Outsider(pid, printable(program), account, user, own.get(pid))


def _unlisted_bytes(reading: GpuReading) -> int:
    sizes = [process.mem_bytes for process in reading.processes or ()]
    return 0 if None in sizes else (reading.mem_used_bytes or 0) - sum(filter(None, sizes))

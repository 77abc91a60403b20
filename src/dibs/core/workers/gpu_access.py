"""Decides which of a worker's GPUs may be handed out, and to whom.

A GPU with a fault is *set aside*, and nobody gets it. A GPU that a process uses outside dibs goes only to the
user who runs that process, and only if no other GPU is free. Neither changes the worker's capacity: the GPU
is merely skipped when a shape is fitted.
"""

from collections.abc import Iterable
from enum import Enum

from dibs.model.protocol.worker_messages import GpuStatus, Outsider

_MOST_DESCRIBED = 3


class Consider(Enum):
    """The GPUs that count when a shape is fitted to a worker."""

    OPEN = "those that the shape's user may be given now"
    HEALTHY = "also those in use outside dibs, which may be free by a later time"
    ALL = "also those that are set aside, to tell whether the shape could ever fit"


class GpuAccess:
    """What a worker last said of its GPUs. The inside of a claim shares the object of its worker."""

    def __init__(self) -> None:
        self.statuses: dict[str, GpuStatus] = {}
        """By id, the GPUs that have a fault or are used outside dibs."""
        self.foreign: frozenset[str] = frozenset()
        """The GPUs that are in use outside dibs. They are handed out after all others."""
        self.closed: dict[str, str | None] = {}
        """The GPUs that not everyone may have, each with the one user who may, if there is one."""

    def update(self, statuses: Iterable[GpuStatus], foreign: Iterable[str], use_busy: bool) -> None:
        self.statuses, self.foreign = {status.id: status for status in statuses}, frozenset(foreign)
        self.closed = {}
        for status in self.statuses.values():
            users = {outsider.user for outsider in status.outsiders}
            if status.fault or (users and not use_busy):
                self.closed[status.id] = None if status.fault or len(users) > 1 else users.pop()

    @property
    def faults(self) -> dict[str, str]:
        return {one: status.fault for one, status in self.statuses.items() if status.fault}

    def allows(self, one: str, user: str | None, consider: Consider = Consider.OPEN) -> bool:
        if one not in self.closed or consider is Consider.ALL:
            return True
        if consider is Consider.HEALTHY:
            return not self.statuses[one].fault
        return user is not None and self.closed[one] == user

    def denied(self, ids: Iterable[str], user: str | None, consider: Consider = Consider.OPEN) -> list[str]:
        return [one for one in ids if not self.allows(one, user, consider)]

    def state_of(self, one: str) -> str:
        """Returns the words that follow `GPU 0`, as in `is in use outside dibs by ada (python, pid 7)`."""
        status = self.statuses.get(one) or GpuStatus(one)
        if status.fault:
            return f"{status.fault}, and is set aside"
        named = [_described(outsider) for outsider in status.outsiders[:_MOST_DESCRIBED]]
        named += ["others"] * (len(status.outsiders) > _MOST_DESCRIBED)
        return "is in use outside dibs" + f" by {' and '.join(named)}" * bool(named)


def _described(outsider: Outsider) -> str:
    if outsider.account is None:
        return f"an unknown account (pid {outsider.pid})"
    process = f"{outsider.program}, pid {outsider.pid}"
    if outsider.attempt:
        return f"job {outsider.attempt[0]}, which was not granted it ({process})"
    return f"{outsider.account} ({process})"

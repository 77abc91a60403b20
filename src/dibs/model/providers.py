"""Providers, such as a Slurm cluster, from which a site borrows machines, and the allocations that it
holds.
"""

from msgspec import Struct

from dibs.model.resources import Amounts, Device
from dibs.model.text.units import MINUTE, SECOND

PROVIDER = "provider"
"""The label that names a borrowed worker's provider."""
OWN_MEM_BYTES = 256 * 2**20
"""The part of an allocation that is left for its worker and keepers."""
START_MS, END_MS = MINUTE, 30 * SECOND
"""The time that an allocation sets aside for its worker to join, and to deliver results and output."""
POLL_MS = 30 * SECOND


class Provider(Struct, frozen=True):
    """What the scheduler knows about a provider."""

    name: str
    type: str
    most: Amounts
    """The resources, besides GPUs, that the worker of the largest possible allocation would offer."""
    time_ms: int
    max_allocations: int
    devices: tuple[Device, ...] = ()
    labels: tuple[tuple[str, str], ...] = ()
    users: tuple[str, ...] | None = None
    kinds: tuple[str, ...] | None = None
    borrow_after_ms: int = 10 * SECOND
    give_back_after_ms: int = 5 * MINUTE
    poll_ms: int = POLL_MS

    @property
    def usable_ms(self) -> int:
        return self.time_ms - START_MS - END_MS


class Portion(Struct, frozen=True):
    """The size of an allocation: how much of a machine it asks for."""

    cpus: int
    mem_bytes: int
    """The memory for jobs, without the worker's own."""
    gpus: int = 0


class Allocation(Struct, frozen=True, omit_defaults=True):
    """One borrowed machine. It is in the database from before it is requested until its provider drops it."""

    name: str
    """The name of the allocation's worker."""
    provider: str
    type: str
    """The provider's type, so that the allocation can be returned even if its provider leaves the
    settings.
    """
    portion: Portion
    asked_at: int
    id: str | None = None
    """The provider's id for the allocation, such as a Slurm job id."""
    waits_for: str | None = None
    started_at: int | None = None
    ends_at: int | None = None
    """The time by which every process in the allocation must have ended."""
    used: bool = False
    returning: bool = False


class Listed(Struct, frozen=True):
    """A provider's report on an allocation that has not ended."""

    id: str
    name: str
    left_ms: int | None = None
    """The time that is left, which is known only while the allocation runs."""
    waits_for: str | None = None

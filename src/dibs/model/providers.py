"""Providers, which lend a site machines, and the allocations that it has of them."""

from msgspec import Struct

from dibs.model.resources import Amounts, Device
from dibs.model.text.units import MINUTE, SECOND

PROVIDER = "provider"
"""The label that names a borrowed worker's provider."""
OWN_MEM_BYTES = 256 * 2**20
"""The part of an allocation that is left for its worker and keepers."""
START_MS, END_MS = MINUTE, 30 * SECOND
"""The parts of its time that are left for its worker to join, and to hand in results and output."""
POLL_MS = 30 * SECOND


class Provider(Struct, frozen=True):
    """All that scheduling may know of one."""

    name: str
    type: str
    most: Amounts
    """What the worker of its largest allocation would offer, besides GPUs."""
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
    """How much of a machine an allocation is for."""

    cpus: int
    mem_bytes: int
    """For jobs."""
    gpus: int = 0


class Allocation(Struct, frozen=True, omit_defaults=True):
    """In the record from before it is asked for until its provider lists it no more."""

    name: str
    """That of its worker."""
    provider: str
    type: str
    """Its provider's, so that it can be given back when that has left the settings."""
    portion: Portion
    asked_at: int
    id: str | None = None
    """What its provider calls it."""
    waits_for: str | None = None
    started_at: int | None = None
    ends_at: int | None = None
    """When all that runs there must have gone."""
    used: bool = False
    returning: bool = False


class Listed(Struct, frozen=True):
    """What a provider says of an allocation that has not ended."""

    id: str
    name: str
    left_ms: int | None = None
    """Known while it runs."""
    waits_for: str | None = None

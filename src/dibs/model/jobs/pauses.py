"""What is stored of an attempt's pauses, and what a paused attempt holds.

    running -> pausing -> paused -> resuming -> running
                  '-----------------------------^  if the pause fails

A paused task still has the state `running`, since clients of version 0.1.0 can decode no other.
"""

from enum import StrEnum
from functools import lru_cache

from msgspec import Struct, field

from dibs.model.resources import CPU, DEVICE, GPU, MEM, PEAK, Amounts
from dibs.model.text.units import SECOND

REMEMBERED_PAUSES = 100
PAUSED_GRACE_MS = 10 * SECOND
"""The longest grace period of an attempt that ends while paused, since it runs on others' CPUs."""


class PausePhase(StrEnum):
    """How far a pause has got. Only in `paused` may others use the attempt's CPUs and GPUs."""

    PAUSING = "pausing"
    PAUSED = "paused"
    RESUMING = "resuming"


class PauseCause(StrEnum):
    """Why an attempt was paused."""

    REQUEST = "request"
    PRIORITY = "priority"
    QUOTA = "quota"
    GUARANTEE = "guarantee"
    BOOKING = "booking"
    SHORT_JOB = "short-job"


class Pause(Struct, omit_defaults=True):
    """One pause. The attempt's CPUs and GPUs are free, and it is not charged, over [freed_at, retaken_at)."""

    cause: PauseCause
    asked_at: int
    for_id: int | None = None
    """The job, lease or booking that the attempt made way for."""
    freed_at: int | None = None
    retaken_at: int | None = None
    gpu_bytes: int = 0
    """The RAM that is set aside for the GPUs' memory."""
    held_by: str | None = None
    """The user whose `dibs pause` keeps the attempt from resuming, until `dibs resume`."""
    binding: bool = False
    """Whether that user is an admin and not the owner. Only an admin can then resume the attempt."""

    @property
    def phase(self) -> PausePhase:
        if self.freed_at is None:
            return PausePhase.PAUSING
        return PausePhase.PAUSED if self.retaken_at is None else PausePhase.RESUMING


class PauseHistory(Struct, omit_defaults=True):
    """The pauses of one attempt."""

    current: Pause | None = None
    past: list[Pause] = field(default_factory=list)
    """The last `REMEMBERED_PAUSES` that are over, oldest first. Each has all its times."""
    orders: int = 0
    """The number of the last order to pause or resume."""
    stopped_ms: int = 0
    """For how long the time limit stood still during all past pauses."""
    freed_ms: int = 0
    """For how long the attempt has been without its CPUs, up to when it last took them again."""
    lent_ms: int = 0
    """The part of `freed_ms` that was for short jobs."""
    failure: str | None = None
    """Why a pause failed. The attempt is then never asked again."""

    def uncharged_ms(self, now: int) -> int:
        """Returns for how long in all the attempt has been without its CPUs and GPUs."""
        pause = self.current
        if pause and pause.freed_at is not None and pause.retaken_at is None:
            return self.freed_ms + max(0, now - pause.freed_at)
        return self.freed_ms


@lru_cache(4096)
def given_back(grant: Amounts) -> Amounts:
    """Returns the part of a grant that a pause frees: the CPUs and GPUs."""
    return tuple(pair for pair in grant if is_given_back(pair[0]))


def is_given_back(resource: str) -> bool:
    return resource in (CPU, GPU) or resource.startswith(DEVICE)


def while_paused(grant: Amounts, gpu_bytes: int = 0) -> Amounts:
    """Returns what an attempt holds while it is paused, with the RAM for its GPUs' memory."""
    kept = {name: amount for name, amount in grant if not is_given_back(name)}
    for name in (MEM, PEAK) if gpu_bytes else ():
        kept[name] = kept.get(name, 0) + gpu_bytes
    return tuple(kept.items())

"""The scheduler's settings. Every policy is a choice of settings for the same algorithm."""

from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from dibs.model.errors import InvalidError
from dibs.model.providers import Provider
from dibs.model.resources import Amounts, Shape
from dibs.model.text.escaping import quote_short
from dibs.model.text.units import HOUR


class Strategy(StrEnum):
    """How to choose among the workers that have free capacity for a task."""

    AUTO = "auto"
    """Strand the least GPU capacity, and otherwise spread."""
    SPREAD = "spread"
    PACK = "pack"
    LEAST_RECENT = "least-recent"
    MOST_RECENT = "most-recent"


MAX_TIME, MAX_GRACE = "max_time", "max_grace"
MAX_BOOKING_LENGTH, MAX_BOOKING_AHEAD = "max_booking_length", "max_booking_ahead"
TIME_LIMITS = (MAX_TIME, MAX_GRACE, MAX_BOOKING_LENGTH, MAX_BOOKING_AHEAD)
"""The settings that limit a length of time. A quota can override each."""


class Policy(Struct, frozen=True):
    """The settings that decide the order of the queue, backfill and placement."""

    fair: bool = True
    """Rank by fair share and predicted run time, and backfill shortest first. Otherwise oldest first."""
    backfill: bool = True
    earmarks: int = 8
    lease_age_ms: int = 12 * HOUR
    unused_booking_ms: int | None = None
    """An open booking in which nothing has run for this long is released."""
    idle_gpu_ms: int | None = None
    """A job or lease whose GPUs have all been idle for this long is warned, and ended for waiting work."""
    strategy: Strategy = Strategy.AUTO
    pools: Amounts = ()
    """Resources that belong to the site as a whole, such as licences."""
    kind_caps: Amounts = ()
    selector: str | None = None
    """The selector for every job whose kind has none."""
    kind_selectors: tuple[tuple[str, str], ...] = ()
    """Pairs of a kind and its selector."""
    providers: tuple[Provider, ...] = ()
    time_limits: tuple[tuple[str, int], ...] = ()
    """Milliseconds, for each of `TIME_LIMITS` that is set."""
    reclaim_within_ms: int = HOUR
    """Work that ends within this time may use capacity that is guaranteed to another group."""
    pause_for_ms: int = HOUR
    """Pausable attempts yield to a task whose time limit is within this. 0 turns that off."""
    pausable_charge: float = 0.5
    """The fraction of what a pausable attempt holds that counts as usage in fair share."""
    use_busy_gpus: bool = False
    """Whether a GPU that someone uses outside dibs may be given to other users, after all other GPUs."""

    @property
    def selectors(self) -> list[str]:
        """The names of all the selectors that are in use."""
        return sorted(filter(None, {self.selector, *dict(self.kind_selectors).values()}))


class SelectorQuestion(NamedTuple):
    """All that a selector is told of a task. Tasks with equal questions share its answers."""

    shape: Shape
    inputs: tuple[tuple[int, int], ...]
    """The task's `SchedulingSpec.inputs`, if the selector takes a worker's state."""


POLICIES = {
    "default": Policy(),
    "easy": Policy(fair=False, earmarks=1, pause_for_ms=0),
    "fifo": Policy(fair=False, backfill=False, earmarks=1, pause_for_ms=0),
}


def policy_named(name: str) -> Policy:
    if name not in POLICIES:
        raise InvalidError(f"unknown policy {quote_short(name)}", f"the policies are {', '.join(POLICIES)}")
    return POLICIES[name]


class QueueLimits(Struct, frozen=True):
    """The limits on the queue: the number of tasks that may wait, and the sum of their needs."""

    tasks: int = 10_000_000
    amounts: Amounts = ()

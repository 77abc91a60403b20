"""Describes what a vendor's driver tells about a GPU. In every field, None means unknown."""

from dataclasses import dataclass
from typing import Protocol

from dibs.model.resources import AMD

MPS_SERVER = "nvidia-cuda-mps"
"""The process that does the work of all its clients, whichever attempt has started it."""
_INTEGRATED_BYTES = 2 * 2**30


@dataclass(frozen=True)
class Card:
    """A GPU or a MIG slice, with the facts about it that do not change while it is in use."""

    vendor: str
    index: int
    """The number by which the vendor's runtime knows the GPU. A MIG slice has the number of its GPU."""
    uuid: str | None = None
    model: str | None = None
    mem_bytes: int | None = None
    device_files: tuple[str, ...] | None = None
    """The files through which a process uses this card. The slices of one GPU share the first file."""
    near_cpus: frozenset[int] | None = None
    slice_of: str | None = None
    """For a MIG slice, the UUID of its GPU."""
    mig_mode: bool = False
    """True for a MIG slice, and for a GPU that is to be split but has no slices."""
    distances: tuple[tuple[str, int], ...] = ()
    """How far each other GPU is, by its UUID. A faster link has a smaller number."""

    @property
    def gpu(self) -> str | None:
        """What tells the card's GPU from the others, however the driver numbers them."""
        return self.slice_of or self.uuid or (self.device_files[0] if self.device_files else None)

    @property
    def integrated(self) -> bool:
        """Whether this looks like the graphics inside a processor, which has little memory of its own."""
        return self.vendor == AMD and (self.mem_bytes or 0) <= _INTEGRATED_BYTES


@dataclass(frozen=True)
class GpuProcess:
    """A process that has a GPU open."""

    pid: int
    """The id that the driver gives. If the worker is in a container, this may be an id of the host's."""
    mem_bytes: int | None = None
    utilisation: float | None = None
    graphics_only: bool = False
    """Whether the process does no more than draw, as a display server or a browser does."""


@dataclass(frozen=True)
class GpuReading:
    """The state of one card at one moment."""

    utilisation: float | None = None
    """The share of the last moment, from 0 to 1, in which the card was computing."""
    mem_used_bytes: int | None = None
    processes: tuple[GpuProcess, ...] | None = None
    fault: str | None = None
    """Why the card cannot be used, as words that follow its name, such as "is lost"."""
    ends_work: bool = False
    """Whether the fault also ruins the work that is on the card. A driver that merely hangs does not."""
    worked: bool | None = None
    """Whether the card has done any work, however briefly, since the previous reading."""
    worked_pids: frozenset[int] | None = None
    """The processes that did that work. Some may have gone since."""


LOST = GpuReading(fault="is lost", ends_work=True)


class DriverError(Exception):
    """A vendor's driver is installed but does not work."""

    def __init__(self, message: str, remedy: str, not_loaded: bool = False) -> None:
        super().__init__(message)
        self.remedy = remedy
        self.not_loaded = not_loaded


class GpuDriver(Protocol):
    """The interface to one vendor's driver. Its methods block, and a broken driver may never return."""

    def detect(self) -> list[Card]:
        """Lists the cards, or none if the driver is not installed. Raises DriverError."""

    def read(self, card: Card) -> GpuReading:
        """Measures a card that `detect` last returned."""

    def utilisation(self, card: Card) -> float | None:
        """Measures only a card's utilisation, cheaply enough to be asked ten times a second."""

    def close(self) -> None:
        """Lets go of the cards until the next `detect`, so that an admin can reset them."""

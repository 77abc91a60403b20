"""The interface that the driver of each type of provider implements."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from dibs.config.settings import ProviderSettings
from dibs.model.providers import Listed


class AllocationRequest(Struct, frozen=True):
    """The size and time limit of an allocation to ask for, and how to start its worker."""

    name: str
    cpus: int
    mem_bytes: int
    gpus: int
    time_ms: int
    recipe: ProviderSettings
    secrets: dict[str, str]
    """Environment variables for the worker. The driver must keep them hidden from other users."""


class Driver(Protocol):
    """Requests, lists and returns the allocations of one site.

    No method may block the event loop or wait for ever, and one that fails raises a DibsError. Only `ask`
    is given any settings, since an allocation may still exist after its provider has left the settings.
    """

    async def ask(self, request: AllocationRequest) -> str:
        """Requests a machine that runs `dibs.worker.borrowed` once and ends with it. Returns its id."""

    async def mine(self) -> list[Listed]:
        """Lists the allocations that any of the site's servers has requested and that have not ended."""

    async def give_back(self, ids: Sequence[str]) -> None:
        """Cancels these allocations. The call is safe to repeat."""

    async def clean_up(self, name: str, failed: bool) -> str | None:
        """Cleans up after an allocation that has ended. If it failed, returns what is known of the cause."""

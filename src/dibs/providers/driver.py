"""What a type of provider must be able to do."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from dibs.config.settings import ProviderSettings
from dibs.model.providers import Listed


class AllocationRequest(Struct, frozen=True):
    name: str
    cpus: int
    mem_bytes: int
    gpus: int
    time_ms: int
    recipe: ProviderSettings
    secrets: dict[str, str]
    """Variables for the worker, which nobody else may be able to see."""


class Driver(Protocol):
    """For one site. No call may block or take for ever, and one that fails raises a DibsError.

    Only `ask` is given any settings, since an allocation may outlast its provider's.
    """

    async def ask(self, request: AllocationRequest) -> str:
        """For a machine that runs `dibs.worker.borrowed` once, and ends with it. Gives its id."""

    async def mine(self) -> list[Listed]:
        """All that any of the site's servers has asked for, and that has not ended."""

    async def give_back(self, ids: Sequence[str]) -> None:
        """Safe to repeat."""

    async def epitaph(self, name: str, failed: bool) -> str | None:
        """Clears up after one that has ended. If it failed, gives what is known of why."""

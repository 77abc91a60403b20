"""The interface through which the pool tells the rest of the worker what becomes of attempts."""

from collections.abc import Iterable
from typing import Protocol

from dibs.model.protocol.worker_messages import CannotRunHere, InputTaken, PauseState, Result, SetPaused
from dibs.model.records import AttemptKey
from dibs.model.resources import Amounts
from dibs.worker.keeper.protocol import Declined, Measured, NeedPickle


class AttemptListener(Protocol):
    """Receives what becomes of the pool's attempts. `user` is set if an attached user's keeper ran one."""

    def on_adopted(self, key: AttemptKey, started_at: int, grant: Amounts) -> None:
        """A keeper of an earlier worker is still running an attempt."""

    def on_pause_adopted(self, order: SetPaused, answer: PauseState | None) -> None:
        """An adopted attempt has had an order to pause or resume, and has perhaps carried it out."""

    def on_pause_state(self, answer: PauseState) -> None:
        """A keeper has answered `Pool.change_pause`."""

    def on_result(self, result: Result, user: str | None, successor: AttemptKey | None) -> None:
        """An attempt has ended. `successor` was next in its keeper's prefetch queue, and has begun."""

    def on_not_started(self, refusal: Declined | CannotRunHere) -> None:
        """An attempt could not begin, and goes back to the server."""

    def on_input_taken(self, taken: InputTaken) -> None:
        """A keeper has answered a block of its attempt's standard input."""

    def on_prefetch_dropped(self, keys: Iterable[AttemptKey]) -> None:
        """These attempts were in a keeper's prefetch queue, and will not begin there."""

    def on_pickle_needed(self, request: NeedPickle, user: str | None) -> None:
        """A function call waits for a pickle from the file store. The answer is a `Fetched`."""

    def on_measured(self, answer: Measured) -> None:
        """A keeper has answered `Pool.ask_to_measure`."""

    def is_pending(self, key: AttemptKey) -> bool:
        """Whether the server has yet to acknowledge the attempt's result."""

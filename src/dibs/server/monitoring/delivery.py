"""Delivers the entries of the outbox at least once each: jobs' webhooks, and users' notifications."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar

from dibs.model.errors import DibsError
from dibs.model.monitoring.notifications import Delivery, DeliveryState
from dibs.model.text.units import SECOND
from dibs.server.engine.commit_loop import CommitLoop
from dibs.system import background, clock

K = TypeVar("K")
TryResult = tuple[DeliveryState, str]
"""The state after one try, and a detail for the user. PENDING means that it is worth trying again."""

_PAUSES_S = (1, 4, 15, 60, 300, 900, 3600, 3600, 3600)
_AFTER_FAILURE_S = 5


def after_try(result: TryResult, tries: int) -> Delivery:
    """Returns a delivery's progress after a try. The pauses between tries grow, and then it is given up."""
    state, detail = result
    if state is not DeliveryState.PENDING:
        return Delivery(state, tries, detail)
    if tries > len(_PAUSES_S):
        return Delivery(DeliveryState.FAILED, tries, detail)
    return Delivery(state, tries, detail, clock.now() + _PAUSES_S[tries - 1] * SECOND)


def metric_label(delivery: Delivery) -> str:
    return "retried" if delivery.state is DeliveryState.PENDING else delivery.state


class DeliveryTasks(Generic[K]):
    """Runs a task for each key that has something to send, so that a slow receiver holds up no other."""

    def __init__(
        self,
        commit_loop: CommitLoop,
        what: str,
        due_at: Callable[[K], int | None],
        attempt: Callable[[K], Awaitable[Callable[[], None]]],
    ) -> None:
        """`due_at` reads from the database when a key's next try is due, or None if there is none.

        `attempt` makes that try, and returns the step that stores its outcome.
        """
        self._commit_loop = commit_loop
        self._what = what
        self._due_at = due_at
        self._attempt = attempt
        self._tasks: dict[K, tuple[asyncio.Task[None], asyncio.Event]] = {}
        self._closed = False

    def close(self) -> None:
        self._closed = True
        for task, _ in self._tasks.values():
            task.cancel()

    def wake(self, key: K) -> None:
        """Has a key's entry read again. Inside a transaction, that happens only once it has ended."""
        if key in self._tasks:
            self._tasks[key][1].set()
        elif not self._closed:
            woken = asyncio.Event()
            self._tasks[key] = background.keep_running(self._what, partial(self._run, key, woken)), woken

    async def _run(self, key: K, woken: asyncio.Event) -> None:
        store_outcome = None
        while not self._commit_loop.closed:
            try:
                # If the outcome cannot be written to the database, retry only the write, not the call.
                if store_outcome is None:
                    woken.clear()
                    if (due_at := self._due_at(key)) is None:
                        break
                    # Cap the pause, in case the clock was set back.
                    if await is_set_within(woken, min((due_at - clock.now()) / SECOND, _PAUSES_S[-1])):
                        continue
                    store_outcome = await self._attempt(key)
                await self._commit_loop.transact(store_outcome)
                store_outcome = None
            except DibsError:
                await asyncio.sleep(_AFTER_FAILURE_S)
        del self._tasks[key]


async def is_set_within(event: asyncio.Event, timeout_s: float) -> bool:
    if timeout_s > 0:
        with suppress(TimeoutError):
            await asyncio.wait_for(event.wait(), timeout_s)
    return event.is_set()

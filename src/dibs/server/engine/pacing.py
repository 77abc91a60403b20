"""Lets other requests have their turn during a long loop on the event loop."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator
from time import perf_counter
from typing import TypeVar

T = TypeVar("T")

_TURN_S = 0.005
"""A request needs several turns of the event loop, and may wait this long for each."""
PLANNING_TURN_S = 0.025
"""The turn of a search for bookings, which must take its draft off the calendars for each pause."""


def split(items: list[T], size: int) -> Iterator[list[T]]:
    return (items[first : first + size] for first in range(0, len(items), size))


class Pacer:
    """Paces a loop that `paced` cannot wrap, such as one over an asynchronous source that seldom waits."""

    def __init__(self) -> None:
        self._pause_at = perf_counter() + _TURN_S

    async def pause_if_due(self) -> None:
        if perf_counter() > self._pause_at:
            await asyncio.sleep(0)
            self._pause_at = perf_counter() + _TURN_S


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """Yields the items, and pauses every few milliseconds. The site may change during a pause."""
    pause_at = perf_counter() + _TURN_S
    for item in items:
        if perf_counter() > pause_at:
            await asyncio.sleep(0)
            pause_at = perf_counter() + _TURN_S
        yield item

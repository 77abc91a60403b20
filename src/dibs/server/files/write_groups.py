"""Joins the small files that arrive at about the same time, so that they share their syncs and one commit."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

_GROUP_FILES, _GROUP_BYTES = 100, 4 * 2**20


class GroupWriter:
    """Stores one group of files at a time. The files that arrive meanwhile form the next groups."""

    def __init__(self, store: Callable[[Mapping[str, bytes]], Awaitable[None]]) -> None:
        self._store = store
        self._turn = asyncio.Lock()
        self._open: tuple[dict[str, bytes], asyncio.Task[None]] | None = None
        """The group that further files may join, and the task that will store it."""
        self._open_bytes = 0

    async def write(self, contents: Mapping[str, bytes]) -> None:
        """Returns once the files are stored. A group that has begun is stored even if its callers go."""
        task = None
        for digest, content in contents.items():
            if self._open is None:
                group: dict[str, bytes] = {}
                self._open, self._open_bytes = (group, asyncio.create_task(self._store_in_turn(group))), 0
            group, task = self._open
            group[digest] = content
            self._open_bytes += len(content)
            if len(group) >= _GROUP_FILES or self._open_bytes >= _GROUP_BYTES:
                self._open = None
                await asyncio.shield(task)
        if task:
            await asyncio.shield(task)

    async def _store_in_turn(self, group: dict[str, bytes]) -> None:
        async with self._turn:
            if self._open and self._open[0] is group:
                self._open = None
            await self._store(group)

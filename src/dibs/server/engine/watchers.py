"""Wakes the requests that wait for jobs to change."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

TIMELINE = 0
"""A pseudo job id. Its watchers are woken whenever capacity is taken or released."""
AUDIT_LOG = -1
"""A pseudo job id. Its watchers are woken whenever the audit log gains an entry."""


class Watch:
    """One request's subscription, which collects the ids of the jobs that have changed."""

    def __init__(self) -> None:
        self._changed: set[int] = set()
        self._event = asyncio.Event()

    def wake(self, jobs: Iterable[int]) -> None:
        self._changed.update(jobs)
        self._event.set()

    async def changes(self, timeout_s: float | None = None) -> set[int]:
        """Waits for jobs to change, and returns the ids of those that changed since the last call.

        The set is empty after the timeout, or if the server stops.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._event.wait()
        self._event.clear()
        changed, self._changed = self._changed, set()
        return changed


class Watchers:
    """All the open watches, indexed by job or claim id."""

    def __init__(self) -> None:
        self._by_job: dict[int, set[Watch]] = {}
        self.closing = False

    @contextmanager
    def watch(self, jobs: Iterable[int], watch: Watch | None = None) -> Iterator[Watch]:
        watch, jobs = watch or Watch(), set(jobs)
        for job in jobs:
            self._by_job.setdefault(job, set()).add(watch)
        try:
            yield watch
        finally:
            for job in jobs:
                self._by_job[job].remove(watch)
                if not self._by_job[job]:
                    del self._by_job[job]

    def notify(self, jobs: Iterable[int]) -> None:
        for job in jobs:
            for watch in self._by_job.get(job, ()):
                watch.wake((job,))

    def close(self) -> None:
        self.closing = True
        for watches in self._by_job.values():
            for watch in watches:
                watch.wake(())

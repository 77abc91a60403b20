"""Keeps one due time for each of many things, and finds those that are due without visiting the rest."""

from heapq import heapify, heappop, heappush
from itertools import count
from typing import Generic, TypeVar

from dibs.model.text.timestamps import NEVER

K = TypeVar("K")


class DueTimes(Generic[K]):
    """Things that are due at the same time come in the order in which their times were set."""

    def __init__(self) -> None:
        self._entries: dict[K, tuple[int, int, K]] = {}
        self._heap: list[tuple[int, int, K]] = []
        """A replaced entry stays here until it reaches the top."""
        self._serials = count()

    def __len__(self) -> int:
        return len(self._entries)

    def set(self, key: K, due: int) -> None:
        """Replaces the key's time. NEVER removes the key."""
        if due >= NEVER:
            if self._entries.pop(key, None) is None:
                return
        elif key not in self._entries or self._entries[key][0] != due:
            entry = self._entries[key] = due, next(self._serials), key
            heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._entries) + 32:
            self._heap = list(self._entries.values())
            heapify(self._heap)

    @property
    def earliest(self) -> int:
        heap = self._heap
        while heap and self._entries.get(heap[0][2]) is not heap[0]:
            heappop(heap)
        return heap[0][0] if heap else NEVER

    def take_due(self, now: int, most: int = NEVER) -> list[K]:
        due = list[K]()
        while self._entries and self.earliest <= now and len(due) < most:
            due.append(key := heappop(self._heap)[2])
            del self._entries[key]
        return due

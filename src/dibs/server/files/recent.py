"""A copy in memory of the small files that builds have just uploaded, most of which are read at once."""

from collections import OrderedDict

_FILE_BYTES, _TOTAL_BYTES = 64 * 2**10, 32 * 2**20
_ENTRY_BYTES = 256
"""About how much memory an entry takes beside its content."""


class RecentFiles:
    """Holds files by digest, and drops the oldest first."""

    def __init__(self) -> None:
        self._contents: OrderedDict[str, bytes] = OrderedDict()
        self._used_bytes = 0

    def get(self, digest: str) -> bytes | None:
        return self._contents.get(digest)

    def add(self, digest: str, content: bytes) -> None:
        if len(content) <= _FILE_BYTES and digest not in self._contents:
            self._contents[digest] = content
            self._used_bytes += len(content) + _ENTRY_BYTES
        while self._used_bytes > _TOTAL_BYTES:
            self.drop(next(iter(self._contents)))

    def drop(self, digest: str) -> None:
        if (content := self._contents.pop(digest, None)) is not None:
            self._used_bytes -= len(content) + _ENTRY_BYTES

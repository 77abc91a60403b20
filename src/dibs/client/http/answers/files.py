"""The types of the answers about files."""

from typing import NotRequired, TypedDict


class FileEntryJson(TypedDict):
    path: str
    mode: int
    digest: NotRequired[str | None]
    size: NotRequired[int]
    target: NotRequired[str | None]


class OutputsJson(TypedDict):
    task: str
    entries: list[FileEntryJson]

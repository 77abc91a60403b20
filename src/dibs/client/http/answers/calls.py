"""The types of the answers about function calls."""

from typing import NotRequired, TypedDict


class AcceptedBatchJson(TypedDict):
    id: str
    keepalive_s: float | None


class PickledJson(TypedDict):
    data: NotRequired[str]
    digest: NotRequired[str]


class CallEndingJson(TypedDict):
    position: int
    state: str
    reason: NotRequired[str | None]
    detail: NotRequired[str | None]
    reply: NotRequired[PickledJson | None]


class BatchUpdateJson(TypedDict):
    batch: int
    id: str
    running: list[int]
    ended: list[CallEndingJson]

"""The types of the answers about the queue, the overview and the timeline."""

from typing import TypedDict

from dibs.client.http.answers.jobs import StatsJson
from dibs.client.http.answers.pages import PageJson
from dibs.client.http.answers.workers import DeviceJson


class LaneJson(TypedDict):
    head: str
    phase: str
    tasks: int
    user: str
    priority: int
    kind: str | None
    needs: dict[str, float]
    why: str


class WindowJson(TypedDict):
    worker: str
    running: int
    prepare_slots: int
    prepare_slots_used: int
    preparing: list[str]
    ready: list[str]
    earmarked_for: list[str]


class KindSelectorJson(TypedDict):
    kind: str
    selector: str
    trouble: str | None


class QueueJson(TypedDict):
    lanes: list[LaneJson]
    windows: list[WindowJson]
    file_store_used: int
    file_store_size: int
    selector: str | None
    selector_trouble: str | None
    kind_selectors: list[KindSelectorJson]


class QueueHeadJson(TypedDict):
    id: str
    kind: str
    name: str | None
    user: str
    tasks: int
    needs: dict[str, float]
    why: str
    estimated_start: str | None


class OverviewJson(TypedDict):
    site: str
    now: str
    workers: dict[str, int]
    total: dict[str, float]
    free: dict[str, float]
    running: int
    queued: int
    heads: list[QueueHeadJson]


class BarJson(TypedDict):
    kind: str
    id: str | None
    name: str | None
    user: str | None
    state: str | None
    start: str | None
    end: str | None
    granted: dict[str, float]
    devices: list[str]
    count: int | None
    inside: str | None
    may_outlast: bool
    own_end: str | None
    recurs: bool


class TrackJson(TypedDict):
    name: str
    state: str
    total: dict[str, float]
    free: dict[str, float]
    devices: list[DeviceJson]
    bars: list[BarJson]
    partial: bool
    stats: list[StatsJson]


class TimelinePageJson(PageJson):
    now: str
    start: str
    end: str
    workers: list[TrackJson]
    matching: int


class TopJson(OverviewJson):
    """The two answers that `dibs top` draws, joined as `dibs top --json` prints them."""

    timeline: TimelinePageJson

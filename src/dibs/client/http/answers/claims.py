"""The types of the answers about leases and bookings."""

from typing import TypedDict

from dibs.client.http.answers.jobs import StatsJson


class OfferJson(TypedDict):
    id: str
    worker: str
    free: dict[str, float]
    granted: dict[str, float]
    until: str
    site: str


class ClaimJson(TypedDict):
    id: str
    name: str | None
    user: str | None
    site: str
    state: str
    priority: int
    granted: dict[str, float]
    devices: list[str]
    jobs: list[str]
    note: str | None


class LeaseJson(ClaimJson):
    worker: str | None
    labels: dict[str, str]
    ttl_s: float
    started_at: str | None
    expires_at: str
    must_end_at: str | None
    ended_at: str | None
    workspace: str | None
    reason: str | None
    stats: StatsJson | None
    warnings: list[str]


class SiteBookingJson(TypedDict):
    id: str
    site: str
    worker: str


class BookingJson(ClaimJson):
    kind: str
    start: str
    end: str
    workers: list[str]
    series: str | None
    recurs: bool
    parts: list[SiteBookingJson]


class SlotJson(TypedDict):
    name: str | None
    start: str
    end: str
    worker: str
    site: str
    devices: list[str]
    granted: dict[str, float]


class HolderJson(TypedDict):
    id: str
    kind: str
    name: str | None
    user: str
    start: str | None
    end: str | None


class AvailabilityJson(TypedDict):
    available: bool | None
    start: str | None
    end: str | None
    workers: list[str]
    displaces: list[str]
    blocked_by: list[str]
    warnings: list[str]
    slots: list[SlotJson]
    hint: str | None
    holders: list[HolderJson]


class BookedJson(TypedDict):
    bookings: list[BookingJson]
    displaces: list[str]
    warnings: list[str]
    jobs: dict[str, str]
    confirmed: bool

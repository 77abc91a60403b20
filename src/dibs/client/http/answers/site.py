"""The types of the answers about the site as a whole."""

from typing import Any, NotRequired, TypedDict

from dibs.client.http.answers.pages import PageJson

_Quantity = str | int | float


class ServerJson(TypedDict):
    pid: int
    url: str
    role: str
    nats: str | None
    store: str
    servers: list[str]
    name: str
    version: str
    home: str
    policy: str
    started_at: str
    workers: int | None
    running: int | None
    queued: int | None
    site_resources: dict[str, float]
    site_resources_free: dict[str, float]


class SettingJson(TypedDict):
    key: str
    value: Any
    source: str
    needs_restart: bool
    file_value: Any
    pending: bool


class ConfigJson(TypedDict):
    path: str
    running: bool
    settings: list[SettingJson]
    error: dict[str, str] | None
    applied: list[str]
    other_servers: list[str]


class ServerAddressesJson(TypedDict):
    id: str
    api: str
    nats: NotRequired[str | None]
    route: NotRequired[str | None]


class EventJson(TypedDict):
    cursor: str
    at: str
    by: str | None
    action: str
    subject: str
    owner: str | None
    detail: str
    reason: str | None


class EventPageJson(PageJson):
    events: list[EventJson]
    latest: str
    expired: bool


class QuotaChangeJson(TypedDict, total=False):
    cpu: _Quantity | None
    mem: _Quantity | None
    mem_peak: _Quantity | None
    disk: _Quantity | None
    gpu: _Quantity | None
    gpu_mem: _Quantity | None
    resource: dict[str, _Quantity]
    require: list[str]
    prefer: list[str]
    device: str | int | None
    weight: _Quantity | None
    max_priority: _Quantity | None
    max_time: _Quantity | None
    max_grace: _Quantity | None
    max_booking_length: _Quantity | None
    max_booking_ahead: _Quantity | None
    if_version: str | None


class GroupChangeJson(QuotaChangeJson, total=False):
    members: list[str] | None
    guarantee: dict[str, _Quantity]


class QuotaJson(TypedDict):
    user: str
    limits: dict[str, float]
    used: dict[str, float]
    weight: float
    max_priority: int
    beyond: dict[str, float]
    time_limits_s: dict[str, float]
    own: QuotaChangeJson
    version: str
    notes: list[str]


class GroupJson(TypedDict):
    name: str
    members: list[str]
    weight: float
    limits: dict[str, float]
    guarantee: dict[str, float]
    used: dict[str, float]
    beyond: dict[str, float]
    max_priority: int | None
    time_limits_s: dict[str, float | None]
    own: GroupChangeJson
    version: str
    notes: list[str]


class UsageRowJson(TypedDict):
    name: str | None
    cpu_hours: float
    gpu_hours: float
    idle_gpu_hours: float


class UsageReportJson(TypedDict):
    by: str
    since: str | None
    until: str
    rows: list[UsageRowJson]
    csv: NotRequired[str]


class PruneJson(TypedDict):
    count: int
    ids: NotRequired[list[str]]
    users: NotRequired[dict[str, int]]
    kept: NotRequired[dict[str, str]]
    ended_by: NotRequired[str]


class UsageJson(TypedDict):
    user: str
    weight: float
    fair_share: float
    usage: float
    holding: dict[str, float]
    running: int
    queued: int
    cpu_hours: float
    gpu_hours: float
    idle_gpu_hours: float


class WorkerVitalsJson(TypedDict):
    name: str
    version: str | None
    clock_offset_s: float | None


class VitalsJson(TypedDict):
    version: str
    protocol: int
    now: str
    disk_free: int
    nats_up: bool | None
    tracing_trouble: str | None
    workers: list[WorkerVitalsJson]

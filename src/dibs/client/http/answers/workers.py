"""The types of the answers about workers."""

from typing import NotRequired, TypedDict


class AttachSocketJson(TypedDict):
    socket: str
    uid: int


class OutsiderJson(TypedDict):
    pid: int
    program: str | None
    account: str | None
    job: int | None


class GpuHolderJson(TypedDict):
    kind: str
    id: str
    user: str
    idle_s: float | None


class DeviceJson(TypedDict):
    id: str
    model: str | None
    mem: int | None
    free: float
    foreign: bool
    fault: str | None
    outsiders: list[OutsiderJson]
    status: str | None
    holders: NotRequired[list[GpuHolderJson]]


class AllocationJson(TypedDict):
    provider: str
    id: str | None
    ends_at: str | None


class WorkerJson(TypedDict):
    name: str
    pid: int | None
    version: str | None
    state: str
    online: bool
    drained_by: str | None
    drain_reason: str | None
    status: str | None
    total: dict[str, float]
    free: dict[str, float]
    labels: dict[str, str]
    devices: list[DeviceJson]
    running: int
    address: str
    users: list[str] | None
    attached: list[str]
    door: AttachSocketJson | None
    allocation: AllocationJson | None
    enforces: list[str]
    not_enforced: dict[str, str]
    pauses_gpus: bool
    gpu_pause_trouble: str | None


class ProviderJson(TypedDict):
    name: str
    total: dict[str, float]
    labels: dict[str, str]
    max_allocations: int


class PartitionsJson(TypedDict):
    partitions: dict[str, list[str]]
    default: str | None
    gpu_types: dict[str, list[str]]
    max_time_s: float | None


class CredentialJson(TypedDict):
    name: str
    token: str
    owner: str | None

"""The types of the API's answers, as the client reads them from JSON.

Import this module only under `TYPE_CHECKING`, so that commands do not build these classes when they start.
Each class repeats one of the server's schemas, where the fields are described, and a test compares the two.
Times are RFC 3339 strings, and bytes are base64.
"""

from typing import Any, Generic, NotRequired, TypedDict, TypeVar

T = TypeVar("T")
_Quantity = str | int | float


class PageJson(TypedDict):
    """One page of a long list. `next` is the cursor of the next page, or None on the last page."""

    next: str | None


# Jobs


class CountJson(TypedDict):
    count: int


class TunnelTicketJson(TypedDict):
    task: str | None
    ticket: str | None


class ChangedJson(CountJson):
    notes: NotRequired[list[str]]


class SelectedJson(TypedDict):
    ids: list[str]
    jobs: int
    tasks: int
    running: int
    users: list[str]
    notes: list[str]


class OriginalJson(TypedDict):
    spec: dict[str, Any]
    notes: list[str]


class MarkJson(TypedDict):
    kind: str
    by: str
    at: str
    reason: str | None
    binding: bool
    tasks: int
    text: str


class PauseJson(TypedDict):
    phase: str
    cause: str
    by: str | None
    made_way_for: str | None
    since: str
    resumes_by: str | None
    gpu_mem: int


class AttemptJson(TypedDict):
    task: str
    number: int
    worker: str
    started_at: str | None
    ended_at: str | None
    reason: str | None
    exit_code: int | None
    detail: str | None
    granted: dict[str, float]
    devices: list[str]
    peak_mem: int | None
    cpu_time_s: float | None
    folder: str | None
    paused_s: float
    pause_failure: str | None


class FailureGroupJson(TypedDict):
    reason: str
    exit_code: int | None
    count: int
    indices: list[int]
    detail: str | None


class DestinationJson(TypedDict):
    address: str
    unsent: int
    state: str | None
    tries: int
    detail: str | None
    next_try_at: str | None


class NotifyJson(TypedDict):
    user: str
    email: DestinationJson | None
    webhook: DestinationJson | None
    on: list[str]
    before_s: float
    timezone: str


class NotifyTestJson(TypedDict):
    channel: str
    address: str
    delivered: bool
    detail: str


class WebhookJson(TypedDict):
    host: str
    state: str
    tries: int
    detail: str | None
    next_try_at: str | None


class GpuUseJson(TypedDict):
    id: str
    utilisation: float | None
    mem: int | None


class StatsJson(TypedDict):
    job: str
    kind: str
    name: str | None
    user: str
    worker: str
    attempt: int | None
    inside: str | None
    granted: dict[str, float]
    cpu: float | None
    mem: int | None
    gpus: list[GpuUseJson]
    idle_s: float | None
    sampled_at: str | None


class HistoryPointJson(TypedDict):
    at: str
    cpu: float | None
    mem: int | None
    gpus: list[GpuUseJson]


class StatsHistoryJson(TypedDict):
    job: str
    attempt: int | None
    granted: dict[str, float]
    points: list[HistoryPointJson]


class UsedJson(TypedDict):
    attempts: int
    cpu: float | None
    peak_cpu: float | None
    peak_mem: int | None
    longest_s: float
    gpus_used: int | None
    gpu_utilisation: float | None
    peak_gpu_mem: int | None
    suggested: list[str]


class JobJson(TypedDict):
    id: str
    name: str
    user: str
    state: str
    reason: str | None
    detail: str | None
    exit_code: int | None
    why: str | None
    worker: str | None
    cached: bool
    same_as: str | None
    kind: str | None
    prepare: str | None
    prepare_needs: dict[str, float]
    image: str | None
    inputs: list[str]
    outputs: list[str]
    private_folder: bool
    submitted_at: str
    started_at: str | None
    ended_at: str | None
    tasks: dict[str, int]
    array: bool
    index: int | None
    serial: int | None
    item: str | None
    values: dict[str, str]
    grid: dict[str, list[str]]
    command: list[str]
    cwd: str
    needs: dict[str, float]
    needs_up_to: dict[str, float]
    require: list[str]
    prefer: list[str]
    nodes: int
    each_worker: bool
    keepalive_s: float | None
    tty: bool
    log_file: str | None
    device: str | None
    priority: int
    group: str | None
    time_s: float | None
    preemptible: bool
    requeue_on: list[str]
    requeues: int
    mem_up_to: int | None
    service: bool
    lease: str | None
    booking: str | None
    yield_at: str | None
    at: str | None
    cron: str | None
    timezone: str | None
    after: list[str]
    after_any: list[str]
    after_each: list[str]
    after_failure: list[str]
    deadline: str | None
    notify: list[str]
    attempts: list[AttemptJson]
    failures: list[FailureGroupJson]
    webhook: WebhookJson | None
    trace_id: str | None
    build: str | None
    marks: list[MarkJson]
    pausable: bool
    charge: float | None
    paused: int
    pause: PauseJson | None
    notes: list[str]
    stats: list[StatsJson]
    used: UsedJson | None


class BuildJson(TypedDict):
    id: str
    user: str
    actions: int
    running: int


class JobPageJson(PageJson):
    jobs: list[JobJson]
    builds: list[BuildJson]


class TaskRowJson(TypedDict):
    job: int
    indices: list[list[int]] | None
    serials: list[int]
    name: str
    user: str
    group: str | None
    state: str
    reason: str | None
    exit_code: int | None
    why: str | None
    paused: bool
    paused_s: float
    workers: list[str]
    submitted_at: str | None
    at: str | None
    started_at: str | None
    ended_at: str | None
    needs: dict[str, float]
    nodes: int
    time_s: float | None
    priority: int
    max_running: int | None
    booking: str | None
    after: list[list[str]]
    attempts: int
    peak_mem: int | None
    cpu_time_s: float | None
    script: dict[str, str] | None
    command: list[str]
    folder: str
    cwd: str
    cancelled_by: str | None


class TaskRowPageJson(PageJson):
    rows: list[TaskRowJson]


class SimilarJobJson(TypedDict):
    like: str
    id: str
    name: str
    command: list[str]


class SubmittedJson(TypedDict):
    jobs: dict[str, JobJson]
    notes: list[str]
    similar: NotRequired[dict[str, SimilarJobJson]]
    """The request moves these into `jobs` before its caller sees the answer."""


class PreviewJson(TypedDict):
    name: str
    tasks: int
    commands: list[list[str]]
    notes: list[str]
    needs: dict[str, float]
    needs_up_to: dict[str, float]
    time_s: float | None
    group: str | None
    at: str | None
    deadline: str | None


class ProgressJson(TypedDict):
    id: str
    name: str
    state: str
    tasks: dict[str, int]
    why: str | None


class InputReceiptJson(TypedDict):
    taken: int | None
    crc32: int
    closed: bool


class LogChunkJson(TypedDict):
    task: str
    attempt: int
    stream: str
    data: str
    cursor: str
    note: str | None
    hint: str | None
    time: str | None
    last: bool


class WhyJson(TypedDict):
    id: str
    state: str
    paused: bool
    reasons: list[str]
    blocked_by: list[str]
    estimated_start: str | None
    hints: list[str]


class PastTaskJson(TypedDict):
    id: str
    user: str
    queued_at: str
    run_s: float
    needs: dict[str, float]
    needs_up_to: dict[str, float]
    priority: int
    time_s: float | None
    grace_s: float
    preemptible: bool
    pausable: bool


class HistoryPageJson(PageJson):
    tasks: list[PastTaskJson]


# Function calls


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


# Files


class FileEntryJson(TypedDict):
    path: str
    mode: int
    digest: NotRequired[str | None]
    size: NotRequired[int]
    target: NotRequired[str | None]


class OutputsJson(TypedDict):
    task: str
    entries: list[FileEntryJson]


# Leases and bookings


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


# Workers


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


# Tokens and peers


class TokenJson(TypedDict):
    id: str
    role: str
    user: str | None
    worker: str | None
    joined_with: str | None
    created_at: str
    expires_at: str | None
    require: list[str]
    priority: int
    invited: str | None
    resource: dict[str, int]


class NewTokenJson(TokenJson):
    token: str
    notes: list[str]


class IdentityJson(TypedDict):
    site: str
    role: str
    user: str | None


class BuildAccessJson(TypedDict):
    address: str
    certificate: str
    token: str | None
    cpus: int


class UserJson(TypedDict):
    user: str
    role: str
    access: list[str]
    tokens: list[str]
    revoked_at: str | None
    revoked_by: str | None
    running: int
    queued: int
    claims: int
    groups: list[str]


class UserRevocationJson(TypedDict):
    user: UserJson
    revoked_tokens: list[str]
    kept_tokens: list[str]


class PeerJson(TypedDict):
    name: str
    address: str
    state: str
    reachable: bool
    status: str | None
    last_heard_at: str | None
    clock_offset_s: float
    version: str | None
    age_s: float | None
    workers: int | None
    watchers: int
    borrows_as: str | None
    introduced: bool | None
    notes: list[str]


class RemovedPeerJson(CountJson):
    notes: list[str]


class IntroducedSiteJson(TypedDict):
    name: str
    contact: str
    fingerprint: str
    introduced_by: list[str]
    peer: str | None


class GatheredJson(TypedDict, Generic[T]):
    items: list[T]
    partial: bool
    failed: dict[str, str]


# The site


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


# The queue, the overview and the timeline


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

"""The types of the answers about jobs and their tasks."""

from typing import Any, NotRequired, TypedDict

from dibs.client.http.answers.pages import PageJson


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
    """`SubmittedJobs` fills these in."""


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

"""The API's descriptions of what work uses. CPU is in cores, sizes are in bytes, and null means unknown."""

from typing import Literal

from msgspec import Struct


class GpuUse(Struct):
    id: str
    utilisation: float | None
    """The share of the time, from 0 to 1, in which the GPU was computing."""
    mem: int | None


class StatsView(Struct, kw_only=True):
    """What a running attempt, a lease or a booking is using, as measured within the last 5 seconds."""

    job: str
    """The id of the job or task, or of the lease or booking."""
    kind: Literal["job", "lease", "booking"]
    name: str | None
    user: str
    worker: str
    attempt: int | None
    inside: str | None
    """The lease or booking that the attempt runs in, whose own figures include the attempt's."""
    granted: dict[str, float]
    cpu: float | None
    mem: int | None
    gpus: list[GpuUse]
    idle_s: float | None
    """For how long all the GPUs have been idle. It is 0 while one of them works."""
    sampled_at: str | None


class HistoryPoint(Struct):
    """The mean CPU and GPU use and the peak memory, from `at` until the next point."""

    at: str
    cpu: float | None
    mem: int | None
    gpus: list[GpuUse]


class StatsHistory(Struct):
    """What one attempt, lease or booking has used over time. Points get longer as it goes on."""

    job: str
    attempt: int | None
    granted: dict[str, float]
    points: list[HistoryPoint]


class UsedView(Struct, kw_only=True):
    """What a job's ended attempts used. Every peak is that of the attempt in which it was highest."""

    attempts: int
    cpu: float | None
    """The mean number of CPUs in use."""
    peak_cpu: float | None
    peak_mem: int | None
    longest_s: float
    gpus_used: int | None
    """The most GPUs on which one attempt did any work."""
    gpu_utilisation: float | None
    peak_gpu_mem: int | None
    """The most memory in use on one GPU."""
    suggested: list[str]
    """The flags that would fit the job better, as words of a command line."""

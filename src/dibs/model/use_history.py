"""The history of what one attempt has used, whose size is bounded however long the attempt runs.

The history is a list of points, each of which covers a period. When the list is full, neighbouring points are
merged in pairs, and later points are made twice as long. Means stay exact, and so do the peaks of memory.
"""

from typing import TypeVar

from msgspec import Struct, field

from dibs.model import limits
from dibs.model.protocol.samples import AttemptSample

N = TypeVar("N", int, float)

_FIRST_STEP_MS = 1500
"""The first points are a little shorter than the time between samples, so that each has one sample."""
_STRAY_SAMPLES = 2


class Mean(Struct, array_like=True, gc=False):
    """The mean of the values that were known."""

    total: float = 0.0
    count: int = 0

    @classmethod
    def of(cls, value: float | None) -> "Mean":
        return cls() if value is None else cls(float(value), 1)

    def __add__(self, other: "Mean") -> "Mean":
        return Mean(self.total + other.total, self.count + other.count)

    @property
    def value(self) -> float | None:
        return round(self.total / self.count, 3) if self.count else None


def largest(*values: N | None) -> N | None:
    return max((value for value in values if value is not None), default=None)


class GpuPoint(Struct, array_like=True, gc=False):
    utilisation: Mean = field(default_factory=Mean)
    mem_bytes: int | None = None
    idle: Mean = field(default_factory=Mean)
    """The share of the samples in which the GPU had no work."""

    @property
    def was_used(self) -> bool:
        """Whether the GPU computed. A few samples with other work may be due to a program's start."""
        return self.utilisation.total > 0 or self.idle.count - self.idle.total > _STRAY_SAMPLES

    def __add__(self, other: "GpuPoint") -> "GpuPoint":
        mem_bytes = largest(self.mem_bytes, other.mem_bytes)
        return GpuPoint(self.utilisation + other.utilisation, mem_bytes, self.idle + other.idle)


class Point(Struct, array_like=True):
    """The mean CPU and GPU use and the peak memory of the samples from `at` until the next point."""

    at: int
    cpu: Mean
    mem_bytes: int | None
    gpus: list[GpuPoint]

    def __add__(self, later: "Point") -> "Point":
        gpus = [first + second for first, second in zip(self.gpus, later.gpus, strict=True)]
        return Point(self.at, self.cpu + later.cpu, largest(self.mem_bytes, later.mem_bytes), gpus)


class UseHistory(Struct):
    """What an attempt, a lease or a booking has used. Each point has an entry for each of `gpu_ids`."""

    gpu_ids: list[str]
    step_ms: int = _FIRST_STEP_MS
    points: list[Point] = field(default_factory=list)
    peak_cpu: float | None = None
    """The most CPUs in use in one sample, which the means of merged points would hide."""

    def add(self, sample: AttemptSample, now: int) -> bool:
        """Adds a sample, and returns whether it began a new point."""
        gpus = {
            one.id: GpuPoint(
                Mean.of(one.utilisation),
                one.mem_bytes,
                Mean.of(None if one.idle_ms is None else one.idle_ms > 0),
            )
            for one in sample.gpus
        }
        point = Point(
            now, Mean.of(sample.cpu), sample.mem_bytes, [gpus.get(one) or GpuPoint() for one in self.gpu_ids]
        )
        if sample.cpu is not None:
            self.peak_cpu = max(self.peak_cpu or 0.0, sample.cpu)
        points = self.points
        if points and now - points[-1].at < self.step_ms:
            points[-1] += point
            return False
        if len(points) >= limits.HISTORY_POINTS:
            points[:] = map(Point.__add__, points[::2], points[1::2])
            self.step_ms *= 2
        points.append(point)
        return True

    def gpu_totals(self) -> list[GpuPoint]:
        """Returns each GPU's use over the whole history."""
        return [sum(its, GpuPoint()) for its in zip(*(point.gpus for point in self.points), strict=True)]

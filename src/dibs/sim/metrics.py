"""The figures by which schedules are compared."""

from statistics import fmean

from dibs.model.resources import CPU
from dibs.model.text.units import SECOND, WHOLE
from dibs.sim.replay import Placed
from dibs.sim.workload import Workload

_SHORTEST_RUN_MS = 10 * SECOND
"""Bounded slowdown counts shorter runs as this long, since they would otherwise dominate the mean."""


def total_cpu(workload: Workload) -> int:
    return sum(dict(machine.total)[CPU] for machine in workload.machines)


def measure(workload: Workload, schedule: list[Placed]) -> dict[str, float]:
    length_ms = max(placed.end for placed in schedule) - schedule[0].arrival.submitted_at
    used = sum(placed.cpu * placed.arrival.run_ms for placed in schedule)
    figures = {
        "jobs": len(schedule),
        "skipped": workload.skipped + len(workload.arrivals) - len(schedule),
        "mean_wait_s": fmean(placed.wait_ms for placed in schedule) / SECOND,
        "max_wait_s": max(placed.wait_ms for placed in schedule) / SECOND,
        "mean_bounded_slowdown": fmean(map(_bounded_slowdown, schedule)),
        "utilisation": used / (total_cpu(workload) * length_ms),
    }
    if any(arrival.spec.pausable for arrival in workload.arrivals):
        figures["pauses"] = sum(len(placed.pauses) for placed in schedule)
    if gpus := sum(len(machine.devices) for machine in workload.machines):
        held = sum(placed.gpu * placed.arrival.run_ms for placed in schedule)
        figures["gpu_utilisation"] = held / (gpus * WHOLE * length_ms)
    return figures


def _bounded_slowdown(placed: Placed) -> float:
    run_ms = placed.arrival.run_ms
    return max(1.0, (placed.wait_ms + run_ms) / max(run_ms, _SHORTEST_RUN_MS))

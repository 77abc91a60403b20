"""Writes a replay's schedule and plots."""

import csv
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import product

import numpy as np

from dibs.model.errors import InvalidError
from dibs.model.resources import CPU, device_ids
from dibs.model.text.units import DAY, HOUR, MINUTE, SECOND, WHOLE
from dibs.sim.metrics import total_cpu
from dibs.sim.replay import Placed
from dibs.sim.workload import Workload

_BINS = 120
_PLOT_ENDINGS = (".png", ".svg", ".pdf")


def check_outputs(trace: str | None, machines: str | None, schedule: str | None, plot: str | None) -> None:
    """Checks the paths of the schedule and the plot, so that a mistake is found before a long replay."""
    for path in filter(None, (schedule, plot)):
        for name, given in (("the trace", trace), ("the list of machines", machines)):
            if given and os.path.realpath(path) == os.path.realpath(given):
                raise InvalidError(f"{path} is {name} itself, and would be overwritten")
        if not os.path.isdir(folder := os.path.dirname(path) or "."):
            raise InvalidError(f"cannot write {path}: there is no folder {folder}")
    if plot and not plot.lower().endswith(_PLOT_ENDINGS):
        raise InvalidError(f"the name of a plot must end in one of {', '.join(_PLOT_ENDINGS)}")
    if plot and not find_spec("matplotlib"):
        raise InvalidError(
            "plots need matplotlib", "install dibs with its plots extra: pip install '.[plots]'"
        )


@contextmanager
def _writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidError(f"cannot write {path}: {error.strerror}") from None


def write_schedule(path: str, schedule: list[Placed]) -> None:
    with _writing(path), open(path, "w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(("job", "submit", "start", "end", "cpus", "worker", "gpus"))
        for placed in schedule:
            for (start, end), attempt in product(placed.stretches, placed.attempts):
                times = (placed.arrival.submitted_at / SECOND, start / SECOND, end / SECOND)
                numbers = (f"{value:.15g}" for value in (*times, dict(attempt.grant)[CPU] / WHOLE))
                writer.writerow(
                    (placed.arrival.id, *numbers, attempt.worker, " ".join(device_ids(attempt.grant)))
                )


def plot(path: str, workload: Workload, schedules: Mapping[str, list[Placed]]) -> None:
    from matplotlib.figure import Figure

    everything = [placed for schedule in schedules.values() for placed in schedule]
    first = min(placed.arrival.submitted_at for placed in everything)
    length_ms = max(placed.end for placed in everything) - first
    units = (("days", DAY), ("hours", HOUR), ("minutes", MINUTE))
    unit, unit_ms = next((one for one in units if length_ms > 3 * one[1]), ("seconds", SECOND))
    edges = np.linspace(0, length_ms, _BINS + 1)
    figure = Figure(figsize=(10, 7), layout="constrained")
    use, waits = figure.subplots(2)
    for name, schedule in schedules.items():
        stretches = [(start - first, end - first, p.cpu) for p in schedule for start, end in p.stretches]
        start, end, cpu = np.array(stretches, float).T
        used_by = [np.dot(np.clip(edge, start, end) - start, cpu) for edge in edges]
        percent = 100 * np.diff(used_by) / np.diff(edges) / total_cpu(workload)
        use.stairs(percent, edges / unit_ms, label=name, baseline=None)
        waited_s = np.sort([placed.wait_ms / SECOND for placed in schedule])
        waits.step(waited_s, 100 * np.arange(1, len(waited_s) + 1) / len(waited_s), where="post", label=name)
    use.set(title="Use", xlabel=unit, ylabel="% of CPUs", ylim=(0, 102))
    waits.set_xscale("symlog", linthresh=1)
    waits.set(
        title="Waits", xlabel="seconds", ylabel="% of jobs started by then", xlim=(0, None), ylim=(0, 102)
    )
    for axes in (use, waits):
        axes.grid(alpha=0.3)
    waits.legend(title="policy", loc="upper left")
    with _writing(path):
        figure.savefig(path, dpi=120)

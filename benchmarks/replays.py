"""Compares the default policy with EASY backfill on the traces in the folder that DIBS_TRACES names.

A trace with time limits is replayed once more with every job pausable, and a minute added for each resume.
"""

import os
import time

from msgspec.structs import replace

from dibs.model.policy import POLICIES
from dibs.model.text.units import MINUTE
from dibs.sim import metrics, traces
from dibs.sim.replay import replay
from dibs.sim.workload import all_pausable

# A trace, and the factor on its arrival times: below 1 the load is heavier.
CASES = [("KTH-SP2-filtered", factor) for factor in (1, 1.2, 0.9, 0.8)] + [
    ("lublin_256", 1),
    ("lublin_256", 2),
]


def replays():
    if "DIBS_TRACES" not in os.environ:
        print("  skipped: DIBS_TRACES names no folder of traces")
        return
    for name, factor in CASES:
        workload = traces.read(os.path.join(os.environ["DIBS_TRACES"], f"{name}.swf"))
        workload.arrivals = [
            replace(one, submitted_at=round(one.submitted_at * factor)) for one in workload.arrivals
        ]
        easy, easy_s = _measure(workload, "easy")
        print(f"  {name}, arrivals x {factor}, {easy['utilisation']:.0%} used; EASY took {easy_s:.1f} s")
        _compare("default", *_measure(workload, "default"), easy)
        if any(one.spec.limit_ms for one in workload.arrivals):
            _compare("pausable", *_measure(all_pausable(workload), "default"), easy)


def _compare(name, figures, took_s, easy):
    slowdown, wait = (figures[figure] / easy[figure] for figure in ("mean_bounded_slowdown", "max_wait_s"))
    print(
        f"    {name}: slowdown {figures['mean_bounded_slowdown']:.2f} / {easy['mean_bounded_slowdown']:.2f} "
        f"= {slowdown:.2f}, longest wait {wait:.2f} x, {figures.get('pauses', 0)} pauses; {took_s:.1f} s"
    )


def _measure(workload, policy):
    began = time.perf_counter()
    return metrics.measure(workload, replay(workload, POLICIES[policy], MINUTE)), time.perf_counter() - began

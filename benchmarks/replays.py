"""Compares the default policy with EASY backfill on the traces in the folder that DIBS_TRACES names."""

import os
import time

from msgspec.structs import replace

from dibs.model.policy import POLICIES
from dibs.sim import metrics, traces
from dibs.sim.replay import replay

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
        (easy, easy_s), (default, default_s) = (_measure(workload, policy) for policy in ("easy", "default"))
        slowdown, wait = (
            default[figure] / easy[figure] for figure in ("mean_bounded_slowdown", "max_wait_s")
        )
        print(
            f"  {name}, arrivals x {factor}, {easy['utilisation']:.0%} used: slowdown "
            f"{default['mean_bounded_slowdown']:.2f} / {easy['mean_bounded_slowdown']:.2f} = {slowdown:.2f}, "
            f"longest wait {wait:.2f} x; {default_s:.1f} s and {easy_s:.1f} s"
        )


def _measure(workload, policy):
    began = time.perf_counter()
    return metrics.measure(workload, replay(workload, POLICIES[policy])), time.perf_counter() - began

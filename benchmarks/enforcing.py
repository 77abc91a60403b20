"""Measures a worker with `--enforce` beside one without, in alternate rounds.

The fence needs GPUs. As root, the workers get stand-ins for two, in a mount namespace.
"""

import os
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

from benchmarks.released import WORKLOADS, seconds
from tests.support import cuda
from tests.support.namespaces import Namespace
from tests.support.nvml import FakeNvml

ROUNDS = 5


def beside_counting():
    with ExitStack() as stack:
        machines = {"this machine": ({}, ())}
        if os.getuid() == 0:
            nvml = FakeNvml(Path(stack.enter_context(tempfile.TemporaryDirectory()), "nvml"))
            machine = stack.enter_context(closing(Namespace("--mount")))
            machines["stand-in GPUs"] = cuda.add_gpus(machine, nvml), machine.prefix
        for where, (variables, prefix) in machines.items():
            for name in ("5,000 x /bin/true", "10,000 calls"):
                rounds = [
                    [seconds(variables, WORKLOADS[name], prefix, flags) for flags in ((), ("--enforce",))]
                    for _ in range(ROUNDS)
                ]
                ratios = [counting / enforcing for counting, enforcing in rounds]
                print(
                    f"  {where}, {name}: {median(ratios):.2f} x the rate without --enforce "
                    f"({min(ratios):.2f} to {max(ratios):.2f})",
                    flush=True,
                )

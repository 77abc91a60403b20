"""Repeats the experiment of the FGD paper with `dibs simulate`, on the trace in DIBS_TRACES/openb.

The tasks are shuffled, and random ones are added until they ask for 130% of the GPUs. They are submitted one
by one, none ends, and each that does not fit at once is dropped.
"""

import csv
import os
import random
import subprocess
import sys
import tempfile
import time
from itertools import accumulate
from pathlib import Path
from statistics import fmean

from dibs.core.events import Joined, Reported, Submit
from dibs.core.scheduler import Scheduler
from dibs.model.policy import Policy, QueueLimits, Strategy
from dibs.model.protocol.worker_messages import Report, Result
from dibs.model.records import JobRecord, Outcome, SchedulingSpec, TaskRange, WorkerInfo
from dibs.model.resources import Device, Needs, parse_shape

PUBLISHED_FGD = {"default": 95.39, "cpu250": 93.41, "gpushare100": 86.90}
SEEDS = range(1, 6)
DEMAND = 1.3


def alibaba():
    if "DIBS_TRACES" not in os.environ:
        print("  skipped: DIBS_TRACES names no folder of traces")
        return
    for mix, published in PUBLISHED_FGD.items():
        allocated, first_failure = zip(*(experiment(mix, seed) for seed in SEEDS), strict=True)
        print(
            f"  {mix}: {fmean(allocated):.2f}% allocated ({min(allocated):.2f} to {max(allocated):.2f}; "
            f"FGD {published:.2f}), first failure at {min(first_failure):.1f} to {max(first_failure):.1f}%",
            flush=True,
        )


def experiment(mix, seed):
    """Returns the GPUs allocated at the end, and those asked for at the first failure, in % of capacity."""
    source = Path(os.environ["DIBS_TRACES"], "openb")
    machines = [
        (row["sn"], f"{row['cpu_milli']}m", f"{row['memory_mib']}MiB", int(row["gpu"]))
        for row in _read(source / "openb_node_list_gpu_node.csv")
    ]
    listed = [
        (
            f"{row['cpu_milli']}m",
            f"{row['memory_mib']}MiB",
            int(row["num_gpu"]) * int(row["gpu_milli"]) / 1000,
        )
        for row in _read(source / f"openb_pod_list_{mix}.csv")
    ]
    capacity, dice = sum(machine[-1] for machine in machines), random.Random(seed)
    tasks = dice.sample(listed, len(listed))
    asked = sum(task[-1] for task in tasks)
    while asked < DEMAND * capacity:
        tasks.append(dice.choice(listed))
        asked += tasks[-1][-1]
    with tempfile.TemporaryDirectory() as folder:
        jobs = [(job, job, "1y", *task, 0) for job, task in enumerate(tasks)]
        _write(Path(folder, "jobs.csv"), "job,submit,run,cpu,mem,gpu,queue_timeout", jobs)
        _write(Path(folder, "machines.csv"), "name,cpu,mem,gpus", machines)
        command = "simulate jobs.csv --machines machines.csv --schedule out.csv --json"
        subprocess.run(
            [sys.executable, "-m", "dibs", *command.split()],
            cwd=folder,
            check=True,
            stdout=subprocess.DEVNULL,
        )
        placed = {int(row["job"]) for row in _read(Path(folder, "out.csv"))}
    demand = list(accumulate(task[-1] for task in tasks))
    failed = min(set(range(len(tasks))) - placed)
    return 100 * sum(tasks[job][-1] for job in placed) / capacity, 100 * demand[failed] / capacity


def _read(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def _write(path, header, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([header.split(","), *rows])


def speed():
    spread_us, auto_us = (_start_us(strategy) for strategy in (Strategy.SPREAD, Strategy.AUTO))
    print(
        f"  10,000 workers with 8 GPUs, none queued: {auto_us:.0f} us of CPU for a start and an end, "
        f"{auto_us / spread_us:.1f} x spread"
    )


def _start_us(strategy, running=20_000, timed=3000):
    """Fills part of a fleet with tasks of 500 shapes, and then times the replacing of random ones."""
    core, dice, attempts = Scheduler(0, Policy(strategy=strategy), QueueLimits()), random.Random(1), []
    total, devices = (("cpu", 96_000), ("mem", 384 << 30)), tuple(Device(str(one)) for one in range(8))
    for number in range(10_000):
        core.apply(Joined(WorkerInfo(f"w{number}", total, devices), Report(0)), 0)
    gpus = (0, 0.25, 0.5, 0.8, 1, 1, 1, 2, 4, 8)
    needs = [Needs(cpu=dice.randint(1, 16), mem=f"{dice.randint(1, 64)}GiB", gpu=gpu) for gpu in gpus * 50]
    specs = [SchedulingSpec("ada", parse_shape(one), 0, 0) for one in needs]
    for job in range(running + timed):
        if job == running:
            began = time.process_time()
        if job >= running:
            attempt = attempts.pop(dice.randrange(len(attempts)))
            result = Result(attempt.key, attempt.started_at, Outcome(job))
            core.apply(Reported(attempt.worker, Report(job, results=[result])), job)
        submit = Submit([JobRecord(job, TaskRange(job, 0, 1, dice.choice(specs)), waiting=1)])
        attempts += (order.attempt for _, order in core.apply(submit, job).orders)
    return 1e6 * (time.process_time() - began) / timed

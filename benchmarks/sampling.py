"""Measures what the sampling of running tasks costs, and the summing up of a large array's use."""

import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil

from benchmarks.live import DIBS, run, site
from dibs.model.protocol.samples import AttemptSample, GpuSample
from dibs.model.records import Attempt, Changes, Outcome
from dibs.model.use_history import UseHistory
from dibs.store.db.connect import open_database
from dibs.store.store import Store
from dibs.store.tables.use_histories import UseTotals

TASKS, SETTLE_S, MEASURE_S = 100, 20, 30


def cpu_s(process):
    """The scheduler's own count is used, since ticks of 10 ms would miss a keeper's short turns."""
    threads = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def hundred_tasks(label, script, **needs):
    with site() as client:
        job = client.submit(script, shell=True, array=f"1-{TASKS}", cpu=0.01, **needs)
        while sum(one["mem"] is not None for one in job.stats()) < TASKS:
            time.sleep(1)
        time.sleep(SETTLE_S)  # A keeper looks at a new task's memory more often.
        worker = psutil.Process(client.workers()[0]["pid"])
        server = psutil.Process(int(run(DIBS, "server", "status").split()[1]))
        groups = {"keepers": worker.children(), "worker": [worker], "server": [server]}
        before = {name: sum(map(cpu_s, its)) for name, its in groups.items()}
        time.sleep(MEASURE_S)
        shares = {name: (sum(map(cpu_s, its)) - before[name]) / MEASURE_S for name, its in groups.items()}
        assert all(one["cpu"] is not None for one in job.stats())
    parts = ", ".join(f"{name} {share:.1%}" for name, share in shares.items())
    print(f"  {TASKS} tasks {label}: {sum(shares.values()):.1%} of a core ({parts})", flush=True)


def large_array(tasks=50_000):
    history = UseHistory(["0"])
    for second in range(0, 120, 2):
        history.add(AttemptSample((1, 0, 1), 1.0, 2**30, (GpuSample("0", 0.5, 2**30, 0),)), 1000 * second)
    outcome, grant = Outcome(120_000, None, 0, None, 2**30, 100_000), (("cpu", 1000),)
    attempts = {(1, n, 1): Attempt(1, n, 1, "w", grant, 1, outcome=outcome) for n in range(tasks)}
    with (
        tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as folder,
        closing(store := Store(open_database(f"{folder}/dibs.db"))),
    ):
        with store.transaction():
            store.write(Changes(attempts=attempts))
            store.histories.put((key, history) for key in attempts)
        began = time.process_time()
        store.histories.add_up(UseTotals(), 1, 0, tasks)
        seconds = time.process_time() - began
    print(f"  adding up the use by {tasks:,} tasks, each with a history: {1000 * seconds:.0f} ms of CPU time")


def sampling():
    hundred_tasks("that sleep", "sleep 600; true")
    hundred_tasks("that run between any two samples", "while sleep 1; do true; done")
    hundred_tasks("that sleep, with --mem", "sleep 600; true", mem="100MiB")
    large_array()

"""Runs /bin/true on two slots with dibs and with other queues, each between two runs of xargs.

A queue that is not installed is skipped; `benchmarks/install-rivals` installs them.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from importlib.util import find_spec
from statistics import median

from benchmarks.functions import dask
from benchmarks.live import DIBS, fsync_ms, run, site, timed

TASKS = 5000
RIVALS = os.path.abspath(".venv/rivals/bin")
_HYPERQUEUE = """
import os, sys, time
from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig
with LocalCluster(os.getcwd(), WorkerConfig(cores=2)) as cluster:
    client = cluster.client()
    for count in (2, int(sys.argv[1])):
        began, job = time.perf_counter(), Job()
        for _ in range(count):
            job.program(["/bin/true"], priority=1)
        job.program(["touch", f"end{count}"])  # Its own wait looks only once a second.
        client.submit(job)
        while not os.path.exists(f"end{count}"):
            time.sleep(0.002)
    print(time.perf_counter() - began)
"""


@contextmanager
def _folder():
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as folder:
        yield os.path.abspath(folder)


def _xargs(*command, count=TASKS, **options):
    return timed(lambda: run("xargs", *command, input="x\n" * count, **options))


def with_dibs(count):
    with site() as client:
        yield
        yield timed(lambda: client.submit(["/bin/true"], array=f"1-{count}").wait())


def with_dibs_commands(count):
    with site():
        yield
        yield timed(
            lambda: run(DIBS, "wait", run(DIBS, "submit", "--array", f"1-{count}", "/bin/true").strip())
        )


def with_task_spooler(count):
    with _folder() as folder:
        env = os.environ | {"TS_SOCKET": f"{folder}/s", "TMPDIR": folder, "TS_SLOTS": "2"}
        quiet = {"env": env, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "check": True}
        subprocess.run(["tsp"], **quiet)
        try:
            yield
            script = f"for n in $(seq {count}); do tsp /bin/true; done; tsp -w"
            yield timed(lambda: subprocess.run(["sh", "-c", script], **quiet))
        finally:
            subprocess.run(["tsp", "-K"], **quiet)


def with_dask(count):
    with dask() as (submit, gather):
        gather([submit(subprocess.call, ["/bin/true"]) for _ in range(4)])
        yield
        yield timed(lambda: gather([submit(subprocess.call, ["/bin/true"]) for _ in range(count)]))


def with_parallel(count):
    yield
    yield timed(lambda: run("parallel", "-j2", "-N0", "/bin/true", input="x\n" * count))


def with_pueue(count):
    with _folder() as folder:
        env = os.environ | dict.fromkeys(
            ("HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_RUNTIME_DIR"), folder
        )

        def pueue(*arguments):
            return subprocess.run([f"{RIVALS}/pueue", *arguments], env=env, capture_output=True).returncode

        quiet = subprocess.DEVNULL
        with subprocess.Popen([f"{RIVALS}/pueued"], env=env, stdout=quiet, stderr=quiet) as daemon:
            try:
                while pueue("parallel", "2") and daemon.poll() is None:
                    time.sleep(0.05)
                yield
                began = time.perf_counter()
                assert not any(pueue("add", "/bin/true") for _ in range(count)) and not pueue("wait")
                yield time.perf_counter() - began
            finally:
                daemon.terminate()


def with_hyperqueue(count):
    with _folder() as folder:
        yield
        # It listens on every address, so it gets a network that has only loopback.
        isolated = (
            "unshare",
            "-rn",
            "sh",
            "-c",
            'PATH="$PATH:/usr/sbin" ip link set lo up && exec "$@"',
            "sh",
        )
        yield float(run(*isolated, sys.executable, "-c", _HYPERQUEUE, str(count), cwd=folder).split()[-1])


def _round(queue, count):
    """Its tasks a second, and their ratio to xargs's. A queue yields once it is ready, and then its time."""
    steps = queue(count)
    try:
        next(steps)
        before, seconds, after = (
            _xargs("-P2", "-I{}", "/bin/true"),
            next(steps),
            _xargs("-P2", "-I{}", "/bin/true"),
        )
    finally:
        steps.close()
    return count / seconds * (before + after) / 2 / TASKS, count / seconds


def _report(name, queue, count, rounds):
    results = [_round(queue, count) for _ in range(rounds)]
    ratios, rates = zip(*results, strict=True)
    print(
        f"  {name}, {count:,} tasks: {median(rates):,.0f} a second, {median(ratios):.3f} x xargs -P2 "
        f"({min(ratios):.3f} to {max(ratios):.3f})",
        flush=True,
    )


def throughput():
    _report("dibs, from Python", with_dibs, TASKS, 5)
    _report("dibs submit and dibs wait", with_dibs_commands, TASKS, 5)
    print(f"  fsync takes {fsync_ms():.2f} ms")


def round_trip():
    """From submitting one command to an idle queue until its end is known."""

    def trip_ms(trip):
        return 1000 * median(time.sleep(0.02) or timed(trip) for _ in range(200))

    rounds = []
    for _ in range(3):
        with site() as client:
            ours = trip_ms(lambda: client.submit(["/bin/true"]).wait())
        with dask() as (submit, _):
            rounds.append((ours, trip_ms(lambda: submit(subprocess.call, ["/bin/true"]).result())))
    ours, theirs = map(median, zip(*rounds, strict=True))
    low, middle, high = sorted(one / other for one, other in rounds)
    print(f"  dibs {ours:.1f} ms, Dask {theirs:.1f} ms: {middle:.2f} x ({low:.2f} to {high:.2f})")


def rivals():
    for name, there, queue, count in (
        ("task-spooler", shutil.which("tsp"), with_task_spooler, TASKS),
        ("HyperQueue's wheel", find_spec("hyperqueue"), with_hyperqueue, TASKS),
        ("Dask distributed", find_spec("distributed"), with_dask, TASKS),
        ("GNU parallel", shutil.which("parallel"), with_parallel, TASKS),
        ("pueue", os.path.exists(f"{RIVALS}/pueue"), with_pueue, 100),
    ):
        if there:
            _report(name, queue, count, 3)
        else:
            print(f"  {name} is not installed")

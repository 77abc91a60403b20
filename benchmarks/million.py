"""Measures a real site that has a million separate jobs: first queued, and then as history."""

import os
import signal
import time
from statistics import median

import psutil

from benchmarks.live import DIBS, run, site, timed
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.system.home import Home

JOBS, AT_A_TIME = 1_000_000, 5000
ENVIRONMENT = {f"VARIABLE_{number}": "x" * 88 for number in range(40)}


def _server():
    return psutil.Process(int(run(DIBS, "server", "status").split()[1]))


def _latencies(client):
    """Of a submit, of listing, and from a submit until the job has ended, in milliseconds."""
    rounds = []
    for _ in range(200):
        began = time.perf_counter()
        job = client.submit(["true"])
        submitted = time.perf_counter() - began
        job.wait()
        rounds.append((submitted, time.perf_counter() - began, timed(client.jobs)))
        time.sleep(0.005)
    return [1000 * median(column) for column in zip(*rounds, strict=True)]


def million_jobs():
    with site() as client:
        empty, connection = _latencies(client), Connection(Home())
        blocker = client.submit(["sleep", "1d"], cpu=2)

        def fill():
            for first in range(0, JOBS, AT_A_TIME):
                steps = {
                    f"s{n}": {"command": ["echo", f"sample-{n}"]} for n in range(first, first + AT_A_TIME)
                }
                request = requests.submit_workflow({"steps": steps, "environment": ENVIRONMENT})
                assert len(set(connection.call(request)["jobs"].ids().values())) == AT_A_TIME

        def cpu_s():
            return sum(_server().cpu_times()[:2]), time.process_time()

        before, seconds, after = cpu_s(), timed(fill), cpu_s()
        print(
            f"  {JOBS:,} jobs submitted in {seconds:.0f} s, with {after[0] - before[0]:.0f} s of CPU time "
            f"in the server and {after[1] - before[1]:.0f} s in the client",
            flush=True,
        )
        print(f"  the server has {(server := _server()).memory_info().rss / 1e6:.0f} MB")
        os.kill(server.pid, signal.SIGKILL)
        seconds = timed(lambda: (run(DIBS, "server", "start", "--cpu", "2"), run(DIBS, "show", str(JOBS))))
        assert connection.call(requests.server_status())["queued"] == JOBS
        print(
            f"  serving again {seconds:.1f} s after kill -9, with {_server().memory_info().rss / 1e6:.0f} MB",
            flush=True,
        )

        ids = range(int(blocker.id) + 1, int(blocker.id) + 1 + JOBS)
        for first in range(0, JOBS, 50_000):
            connection.call(requests.act("cancel", map(str, ids[first : first + 50_000])))
        blocker.cancel().wait()
        names = ("a submit", "submit to finish", "ls")
        for name, before, after in zip(names, empty, _latencies(client), strict=True):
            print(f"  {name}: {before:.1f} ms when empty, {after:.1f} ms after, {after / before:.2f} x")


def idle():
    with site():
        time.sleep(2)
        home = os.environ["DIBS_HOME"]
        processes = [one for one in psutil.process_iter(["cmdline"]) if home in (one.info["cmdline"] or ())]

        def cpu_s():
            return sum(sum(one.cpu_times()[:2]) for one in processes)

        before = cpu_s()
        time.sleep(30)
        print(f"  server, worker and keepers use {100 * (cpu_s() - before) / 30:.2f}% of a core")

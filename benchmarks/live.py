"""Measures a real site. Its home is a temporary folder in the current one, so on a real disk."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import psutil

from dibs import Client

DIBS = str(Path(sys.executable).with_name("dibs"))


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def run(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


@contextmanager
def site():
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as home:
        os.environ["DIBS_HOME"] = os.path.abspath(home)
        run(DIBS, "server", "start", "--cpu", "2")
        try:
            with Client() as client:
                client.submit(["true"], array="1-2").wait()
                yield client
        finally:
            run(DIBS, "server", "stop", "--cancel-jobs")


def fsync_ms():
    with tempfile.TemporaryFile(dir=".", buffering=0) as file:
        return 1000 * median(timed(lambda: (file.write(b"x" * 4096), os.fsync(file))) for _ in range(200))


def million_task_array():
    with site() as client:
        server = psutil.Process(int(run(DIBS, "server", "status").split()[1]))
        before = server.memory_info().rss
        seconds = timed(lambda: run(DIBS, "submit", "--array", "1-1000000", "sleep", "60"))
        assert client.jobs()[0].info["tasks"]["queued"] == 999_998
        growth = (server.memory_info().rss - before) / 1e6
    print(
        f"  a million tasks accepted in {seconds:.2f} s, command included; the server grew by {growth:.1f} MB"
    )


def start_up():
    commands = {
        "python -c pass": (sys.executable, "-c", "pass"),
        "dibs submit": (DIBS, "submit", "--hold", "true"),
        "dibs show": (DIBS, "show", "1"),
    }
    with site():
        rounds = [
            [timed(lambda command=command: run(*command)) for command in commands.values()] for _ in range(40)
        ]
    medians = [median(column) for column in zip(*rounds, strict=True)]
    for name, seconds in zip(commands, medians, strict=True):
        print(f"  {name}: {1000 * seconds:.0f} ms, {seconds / medians[0]:.1f} x")

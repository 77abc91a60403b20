"""Measures this checkout beside the last release, in alternate rounds."""

import os
import sys
import tempfile
from statistics import median

from benchmarks.live import DIBS, run, timed
from tests.support import releases

ROUNDS = 9
CALLS = """
import dibs
with dibs.Client().executor() as pool:
    for future in [pool.submit(abs, number) for number in range(10_000)]:
        future.result()
"""


def _array(env, count, *command):
    run(DIBS, "wait", run(DIBS, "submit", "--array", f"1-{count}", *command, env=env).strip(), env=env)


WORKLOADS = {
    "5,000 x /bin/true": lambda env: _array(env, 5000, "/bin/true"),
    "5,000 x /bin/echo": lambda env: _array(env, 5000, "/bin/echo", "{}"),
    "10,000 calls": lambda env: run(sys.executable, "-c", CALLS, env=env),
    "one job that prints 500 MB": lambda env: _array(env, 1, "head", "-c", "500M", "/dev/zero"),
}


def seconds(variables, workload, prefix=(), flags=()):
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as home:
        env = os.environ | variables | {"DIBS_HOME": os.path.abspath(home)}
        run(*prefix, DIBS, "server", "start", "--cpu", "2", *flags, env=env)
        try:
            _array(env, 2, "true")
            os.sync()  # Or this round would pay for writing what the last one left.
            return timed(lambda: workload(env))
        finally:
            run(DIBS, "server", "stop", "--cancel-jobs", env=env)


def beside_the_release():
    version = list(releases.RELEASED)[-1]
    with tempfile.TemporaryDirectory() as folder:
        old = {"PYTHONPATH": str(releases.unpack(version, folder))}
        for name, workload in WORKLOADS.items():
            rounds = [(seconds(old, workload), seconds({}, workload)) for _ in range(ROUNDS)]
            ratios = [before / now for before, now in rounds]
            print(
                f"  {name}: {median(now for _, now in rounds):.2f} s, {median(ratios):.2f} x the rate of "
                f"{version} ({min(ratios):.2f} to {max(ratios):.2f})",
                flush=True,
            )

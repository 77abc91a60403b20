"""Real dask-jobqueue and Parsl start their workers on dibs, with no change but PATH."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.soak

DASK = """
import os, subprocess, time
from dask_jobqueue import SLURMCluster
from distributed import Client

def jobs():
    return subprocess.check_output(["squeue", "-ho", "%i"], text=True).split()

if __name__ == "__main__":
    cluster = SLURMCluster(
        cores=1, memory="1GB", walltime="00:10:00", queue="normal", account="lab", log_directory="logs",
        scheduler_options={"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"},
        worker_extra_args=["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
    )
    with cluster, Client(cluster) as client:
        cluster.scale(jobs=2)
        client.wait_for_workers(2, timeout=120)
        print(*sorted(client.run(lambda: os.environ["SLURM_JOB_ID"]).values()))
        print(sum(client.gather(client.map(lambda n: n * n, range(10)))))
        cluster.scale(jobs=1)
        while len(jobs()) > 1:
            time.sleep(0.2)
        print(len(client.nthreads()), client.submit(abs, -5).result())
"""

PARSL = """
import sys
import parsl
from parsl import launchers
from parsl.providers import SlurmProvider

@parsl.python_app
def square(n):
    import os
    return n * n, os.environ["SLURM_JOB_ID"]

if __name__ == "__main__":
    provider = SlurmProvider("debug", mem_per_node=1, launcher=getattr(launchers, sys.argv[1])())
    executor = parsl.HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=1, provider=provider)
    with parsl.load(parsl.Config(executors=[executor], usage_tracking=0)):
        results = [future.result() for future in [square(n) for n in range(10)]]
        print(sum(value for value, _ in results), *{job for _, job in results})
        print(*(status.state.name for status in provider.status(list(provider.resources))))
"""


def test_dask_jobqueue_scales_up_and_down(site, run_client):
    assert run_client(site, "dask_jobqueue", DASK) == ["1 2", "285", "1 5"]
    assert [job["name"] for job in site.json("ls", "--all")] == ["dask-worker"] * 2
    assert "Registered to" in Path("logs/dask-worker-1.err").read_text()


@pytest.mark.parametrize("launcher", ["SingleNodeLauncher", "SrunLauncher"])
def test_parsl_runs_its_apps_in_a_block_and_cancels_it(site, run_client, launcher):
    assert run_client(site, "parsl", PARSL, launcher) == ["285 1", "RUNNING"]
    assert site.client.job("1").state == "cancelled"

"""A container on a worker with `--enforce` is pinned, and is kept off other GPUs without Landlock."""

import os

import pytest

from tests.support import cuda
from tests.support.nvml import FakeNvml
from tests.worker.containers import test_container_accounts as containers
from tests.worker.containers.test_containers import IMAGE

pytestmark = pytest.mark.soak
accounts, rootless, apptainer = containers.accounts, containers.rootless, containers.apptainer
docker = containers.docker

SHOW = "busybox nproc; echo $OMP_NUM_THREADS; for n in 0 1; do busybox od -N1 -An /dev/nvidia$n; echo .; done"


@pytest.fixture(scope="module")
def gpus(accounts):
    """The variables for a worker. The accounts' /dev gets two GPUs."""
    return cuda.add_gpus(accounts.namespace, FakeNvml(accounts.folder / "enforce")) | {
        "CUDA_VISIBLE_DEVICES": "0,1"
    }


def enforcing(site, gpus):
    site.dibs("server", "stop")
    site.start("--enforce", "--cpu", "2", env=gpus)
    assert "gpu-access" in site.json("worker", "ls")[0]["enforces"]
    return site


def test_a_root_worker_has_docker_pin_a_container_and_fences_its_users_other_jobs(gpus, docker):
    docker.info["CPUSet"] = True
    docker.server.dibs("server", "restart", "--enforce")
    docker.ada.dibs("run", "--image", IMAGE, "true", status=3)
    assert int(docker.created[-1]["HostConfig"]["CpusetCpus"]) in os.sched_getaffinity(0)
    assert "OMP_NUM_THREADS=1" in docker.created[-1]["Env"]
    assert "denied" in docker.ada.dibs("run", "cat", "/dev/nvidia0", status=1).stderr


def test_rootless_podman_runs_in_a_keeper_that_has_just_run_a_fenced_job(rootless, gpus):
    assert "denied" in enforcing(rootless, gpus).dibs("run", "cat", "/dev/nvidia0", status=1).stderr
    assert rootless.dibs("run", "--image", IMAGE, "--shell", SHOW).stdout.split() == ["1", "1", ".", "."]


def test_apptainer_shows_a_job_only_its_own_gpu(apptainer, gpus):
    done = enforcing(apptainer, gpus).dibs("run", "--image", "my tools.sif", "--device", "1", "--shell", SHOW)
    assert done.stdout.split() == ["1", "1", ".", "000000", "."] and "denied" in done.stderr

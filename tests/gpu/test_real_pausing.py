"""Checks `--pause-gpus` against a real NVIDIA GPU, which nothing else may be using."""

from pathlib import Path

import pynvml
import pytest

from tests.support.cuda_checkpoint import counter
from tests.support.live_site import kill, pid_in, until
from tests.support.pauses import await_phase, is_stopped

MEBIBYTES = 1024


@pytest.fixture
def site(cold, monkeypatch):
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        pytest.skip(f"this machine has no NVIDIA GPU: {error}")
    if int(pynvml.nvmlSystemGetDriverVersion().partition(".")[0]) < 570:
        pytest.skip("checkpoints need NVIDIA's driver 570 or later")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    (worker,) = cold.start("--cpu", "4", "--pause-gpus").client.workers()
    assert worker["pauses_gpus"], worker["gpu_pause_trouble"]
    return cold


def on_the_gpu():
    return {
        one.pid for one in pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    }


def test_a_job_lends_its_gpu_to_a_short_one_and_finds_its_memory_as_it_left_it(site):
    job = site.client.submit(counter("long", MEBIBYTES), gpu=1, mem="768MiB", time="1d", pausable=True)
    pid = pid_in("long.pid")
    short = site.client.submit(counter("short", MEBIBYTES), gpu=1, time="10m")
    assert await_phase(job, "paused")["gpu_mem"] >= MEBIBYTES << 20
    assert {pid_in("short.pid")} == on_the_gpu() and is_stopped(pid)
    kill(site.worker_pid)
    short.cancel()
    await_phase(job, None)
    count = Path("long.count").stat().st_size
    until(lambda: Path("long.count").stat().st_size > count + 1)
    assert on_the_gpu() == {pid}
    Path("done").touch()
    assert (job.wait(60).state, len(job.info["attempts"])) == ("succeeded", 1)


def test_a_paused_job_can_be_cancelled(site):
    job = site.client.submit(counter("long", MEBIBYTES), gpu=1, grace="2s")
    pid_in("long.pid")
    await_phase(job.pause(), "paused")
    assert on_the_gpu() == set()
    assert job.cancel().wait(60).state == "cancelled"

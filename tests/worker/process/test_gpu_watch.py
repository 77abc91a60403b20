"""A site follows its GPUs as they fail, recover, and are used outside dibs."""

import os
import subprocess
from pathlib import Path

import pytest

from dibs.system.home import account_name
from tests.support.live_site import gate, pid_in, until
from tests.support.nvml import HANG, LOST, NOT_LOADED
from tests.support.requirements import root


def devices(site):
    return site.client.workers()[0]["devices"]


def test_a_job_that_dies_with_its_gpu_runs_again_on_another(nvml, cold):
    script = (
        f"echo $CUDA_VISIBLE_DEVICES; [ $DIBS_ATTEMPT = 2 ] || {{ echo $$ >pid; {gate('die')}; exit 1; }}"
    )
    job = cold.start("--cpu", "2").sh(script, gpu=1, lost_retries=0)
    nvml.cards[0].use(pid_in("pid")).set(error=LOST)
    Path("die").touch()
    assert (job.wait().state, job.logs()) == ("succeeded", "GPU-11111111\n")
    first = job.info["attempts"][0]
    assert first["reason"] == "lost" and first["detail"].endswith("is lost")

    (worker,) = cold.client.workers()
    assert (worker["status"], worker["free"]["gpu"]) == ("GPU 0 is lost, and is set aside", 1)
    assert 'dibs_gpus{state="unavailable"} 1.0' in cold.http().get("/metrics").text
    assert "1 of 2 GPUs free" in cold.dibs("top").stdout
    both = cold.sh("echo $CUDA_VISIBLE_DEVICES", gpu=2)
    assert f"GPU 0 of {worker['name']} is lost, and is set aside." in cold.dibs("why", both.id).stdout
    nvml.cards[0].set(error=0)
    assert both.wait().logs() == "0,1\n"
    actions = [event["action"] for event in cold.json("events", "--action", "gpu")]
    assert actions == ["gpu.suspend", "gpu.resume"]


def test_another_accounts_process_keeps_a_gpu_from_jobs_until_the_site_allows_it(nvml, cold):
    root("start a process under another account")
    with subprocess.Popen(["cat", "-", "secret"], stdin=subprocess.PIPE, user=61234, stderr=-3) as other:
        nvml.cards[0].use(other.pid)
        nvml.cards[1].use(os.getpid())
        cold.start("--cpu", "2")
        theirs, mine = devices(cold)
        assert theirs["outsiders"] == [{"pid": other.pid, "program": "cat", "account": "61234", "job": None}]
        assert mine["outsiders"][0]["account"] == account_name()
        assert cold.sh("echo $CUDA_VISIBLE_DEVICES", gpu=1).wait().logs() == "1\n"
        both = cold.sh("true", gpu=2)
        said = cold.dibs("why", both.id).stdout
        assert f"in use outside dibs by 61234 (cat, pid {other.pid})" in said and "secret" not in said
        cold.dibs("config", "set", "use_busy_gpus", "true")
        assert both.wait().state == "succeeded"


@pytest.mark.soak
def test_a_job_that_hangs_on_a_failed_gpu_is_moved_and_one_that_strays_is_named(nvml, cold):
    job = cold.start("--cpu", "2").sh("echo $$ >pid$DIBS_ATTEMPT; sleep 300", gpu=1)
    nvml.cards[0].set(uncorrected=1)
    nvml.cards[1].use(pid_in("pid2"))
    assert "GPU 0 of" in cold.dibs("doctor", status=1).stdout
    nvml.cards[0].set(uncorrected=0).use(pid_in("pid2"))
    (stray,) = until(lambda: devices(cold)[0]["outsiders"])
    assert (str(stray["job"]), devices(cold)[1]["outsiders"]) == (str(job.id), [])


@pytest.mark.soak
def test_a_driver_that_loads_late_brings_its_gpus_and_one_that_hangs_stops_nothing(nvml, cold):
    nvml.set(error=NOT_LOADED)
    job = cold.start("--cpu", "2").sh(gate("go"), gpu=1, wait_for_worker=True)
    nvml.set(error=0)
    until(lambda: job.refresh().state == "running", 90)
    nvml.cards[1].set(error=HANG)
    until(lambda: devices(cold)[1]["fault"] == "has a driver that does not answer", 90)
    Path("go").touch()
    assert len(job.wait().info["attempts"]) == 1 and job.state == "succeeded"
    cold.dibs("server", "stop")


@pytest.mark.soak
def test_an_idle_interpreter_is_no_outsider(nvml, cold):
    with cold.start("--cpu", "2").client.executor(gpu=1) as executor:
        nvml.cards[0].use(executor.submit(os.getpid).result())
        nvml.cards[1].use(os.getpid())
        until(lambda: devices(cold)[1]["foreign"])
        assert not devices(cold)[0]["foreign"]


@pytest.mark.soak
def test_gpus_that_come_late_are_enforced_too(nvml, cold):
    nvml.set(error=NOT_LOADED)
    assert "gpu-memory" not in cold.start("--enforce").client.workers()[0]["enforces"]
    nvml.set(error=0)
    until(lambda: devices(cold), 90)
    assert "gpu-memory" in cold.client.workers()[0]["enforces"]

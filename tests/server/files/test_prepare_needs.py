"""Prepare steps with needs of their own, on real workers."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.support import releases
from tests.support.fleet import worker_pid
from tests.support.live_site import alive, gate, kill, pid_in, until


def free(site):
    return site.client.workers()[0]["free"]


def test_a_step_holds_its_own_needs_and_then_the_command_holds_its(shared):
    before, show = free(shared), 'echo "$DIBS_CPU $DIBS_MEM [$CUDA_VISIBLE_DEVICES]"'
    job = shared.sh(show, gpu=1, prepare=f"{show}; {gate('go')}", prepare_cpu=2, prepare_mem="64MiB")
    assert until(job.logs) == f"2 {2**26} []\n" and job.refresh().state == "preparing"
    assert (free(shared)["cpu"], free(shared)["gpu"]) == (before["cpu"] - 2, before["gpu"])
    assert job.info["prepare_needs"] == {"cpu": 2, "mem": 2**26} and job.info["needs"] == {"cpu": 1, "gpu": 1}
    assert (job.info["attempts"], job.info["started_at"]) == ([], None)
    (window,) = shared.json("queue")["windows"]
    assert (window["preparing"], window["prepare_slots_used"]) == ([job.id], 0)
    Path("go").touch()
    assert job.wait(timeout=30).logs() == f"2 {2**26} []\n1 0 [0]\n" and free(shared) == before
    assert "prepare" not in shared.dibs("show", shared.sh("true").wait(timeout=30).id).stdout


@pytest.mark.soak
def test_a_step_is_held_to_its_own_memory_and_not_to_the_commands(shared):
    hog = f"{sys.executable} -c \"import time; held = b'x' * 150_000_000; time.sleep(1)\""
    jobs = [shared.sh("true", mem="60MiB", prepare=hog, prepare_mem=mem) for mem in ("300MiB", "100MiB")]
    assert [job.wait().reason for job in jobs] == [None, "prepare"] and "memory" in jobs[1].info["detail"]


@pytest.mark.soak
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--prepare-cpu 1", "go with --prepare"),
        ("--prepare true --prepare-cpu 0", "--prepare-cpu: must be more than 0"),
        ("--prepare true --prepare-cpu 999", "counting its prepare step: no worker can run this job"),
        ("--prepare true --prepare-resource gpu=1", "'gpu' is not a named resource"),
        ("--prepare true --prepare-mem 1GiB --nodes 2", "--nodes cannot have needs of its own"),
    ],
)
def test_needs_that_cannot_be_met_are_refused(shared, flags, message):
    assert message in shared.dibs("submit", *flags.split(), "true", status=2).stderr


@pytest.mark.soak
def test_a_job_file_lays_its_needs_over_those_of_the_kind_and_a_copy_keeps_them(cold):
    site = cold.start("--cpu", "4", "--site-resource", "net=2")
    site.dibs("config", "set", "kinds.fetch", "{prepare_cpu = 3, prepare_resource = {net = 2}}")
    step = 'prepare = "echo $DIBS_CPU $DIBS_RESOURCE_NET"\nprepare_cpu = 2'
    Path("job.toml").write_text(f'[steps.a]\ncommand = "true"\nkind = "fetch"\n{step}\n')
    job = site.submit("--file", "job.toml")
    for one in (job, site.dibs("rerun", job).stdout.strip()):
        assert site.client.job(one).wait(timeout=30).logs() == "2 2\n"
    assert re.search(r"prepare needs: .*2.*net", site.dibs("show", job).stdout)
    assert site.sh("true", kind="fetch").info["prepare_needs"] == {}


@pytest.mark.soak
def test_a_step_survives_its_server_and_starts_over_with_its_worker(fleet):
    server, worker = fleet.server(), fleet.worker("a", cpu=2)
    job = server.sh("true", prepare=f"echo $$ > pid; echo step >> steps; {gate('go')}", prepare_cpu=2)
    first, other = pid_in("pid"), server.sh("true")
    server.dibs("server", "restart")
    fleet.await_state("a", "ready")
    assert (job.refresh().state, other.refresh().state, alive(first)) == ("preparing", "queued", True)
    kill(pid := worker_pid(worker))
    until(lambda: not alive(pid))
    worker.dibs("worker", "start")
    until(lambda: not alive(first))
    Path("go").touch()
    assert [one.wait(timeout=30).state for one in (job, other)] == ["succeeded"] * 2
    assert Path("steps").read_text() == "step\nstep\n" and len(job.info["attempts"]) == 1


@pytest.mark.soak
def test_a_worker_of_the_last_release_is_passed_by(fleet, tmp_path):
    server = fleet.server()
    fleet.worker("old", PYTHONPATH=os.fspath(releases.unpack("0.1.0", tmp_path / "released")))
    job = server.sh("true", prepare="touch ran", prepare_cpu=1).wait(timeout=30)
    assert "does not know the needs of a prepare step" in job.info["detail"] and not Path("ran").exists()
    fleet.worker("new")
    job = server.sh("true", prepare="echo $DIBS_WORKER", prepare_cpu=1, prefer="name=old")
    assert job.wait(timeout=30).logs() == "new\n"

"""A site pauses jobs on GPUs, whichever of its processes dies meanwhile. The driver is a stand-in."""

import os
import re
import signal
from pathlib import Path

import pytest

from tests.support.cuda_checkpoint import HANG, FakeCuda, counter
from tests.support.live_site import kill, pid_in, until
from tests.support.pauses import await_phase, is_stopped

pytestmark = pytest.mark.soak
MIB = 2**20
FLAGS = ("--cpu", "2", "--mem", "6GiB", "--gpu-ids", "0", "--pause-gpus")


@pytest.fixture
def cuda(nvml):
    return FakeCuda(nvml)


@pytest.fixture
def site(cuda, cold):
    cuda.nvml.cards[0].set(total=4 << 30)
    return cold.start(*FLAGS)


def start(site, name="long", **options):
    return site.client.submit(counter(name, 32), gpu=1, **options), pid_in(f"{name}.pid")


def free(site):
    (worker,) = site.client.workers()
    return (
        worker["free"]["gpu"],
        worker["total"]["mem"] - worker["free"]["mem"],
        worker["devices"][0]["foreign"],
    )


def finish(*jobs):
    Path("done").touch()
    assert [(job.wait(60).state, len(job.info["attempts"])) for job in jobs] == [("succeeded", 1)] * len(jobs)


def test_a_short_job_borrows_the_gpu_of_a_pausable_one_whose_memory_is_counted_as_ram(site, cuda):
    assert "pauses GPU jobs" in site.dibs("worker", "ls").stdout
    assert "can pause jobs that have GPUs" in site.dibs("doctor", status=None).stdout
    job, pid = start(site, time="1d", pausable=True, mem="100MiB")
    short, _ = start(site, "short", time="10m")
    assert is_stopped(pid) and not cuda.is_on_gpu(pid)
    assert job.refresh().info["pause"]["gpu_mem"] == 32 * MIB and free(site) == (0, 132 * MIB, False)
    short.cancel()
    await_phase(job, None)
    assert cuda.is_on_gpu(pid) and free(site) == (0, 100 * MIB, False)
    finish(job)


def test_a_job_whose_pause_has_failed_runs_on_and_is_not_asked_again(site, cuda):
    job, pid = start(site, time="1d", pausable=True)
    cuda.fail("Checkpoint", pid=pid)
    said = site.dibs("pause", job.id, status=2).stderr
    assert "cannot be paused, and runs on: cuCheckpointProcessCheckpoint failed" in said
    assert re.search("cannot pause: +cuCheckpoint", site.dibs("show", job.id).stdout)
    assert free(site) == (0, 0, False)
    short = site.sh("true", gpu=1, time="1m")
    assert "an earlier pause failed" in site.dibs("pause", job.id, status=2).stderr
    assert short.refresh().state == "queued"
    finish(job, short)
    assert cuda.calls(pid) == ["Lock", "Checkpoint", "GetState", "Unlock"]


def test_a_job_that_cannot_be_restored_runs_again(site, cuda):
    job, pid = start(site)
    job.pause()
    cuda.fail("Restore", pid=pid)
    job.resume()
    Path("done").touch()
    assert job.wait(60).state == "succeeded"
    assert [attempt["reason"] for attempt in job.info["attempts"]] == ["lost", None]


def test_a_gpu_on_which_nvml_shows_a_process_of_the_paused_job_is_not_free(site, cuda):
    job, pid = start(site)
    job.pause()
    assert free(site) == (1, 32 * MIB, False)
    cuda.nvml.cards[0].use(pid)
    until(lambda: free(site)[2])
    assert (
        free(site)[0] == 0 and f"job {job.id}, which was not granted it" in site.dibs("worker", "ls").stdout
    )
    cuda.nvml.cards[0].leave(pid)
    until(lambda: free(site) == (1, 32 * MIB, False))


def test_a_worker_whose_trial_has_failed_says_why_and_pauses_only_jobs_without_gpus(cuda, fleet):
    cuda.fail("Restore")
    server = fleet.server()
    worker = fleet.worker("w", "--pause-gpus", cpu=2)
    for site, command in ((server, ["worker", "ls"]), (server, ["doctor"]), (worker, ["doctor"])):
        assert "cuCheckpointProcessRestore failed" in site.dibs(*command, status=None).stdout
    job, _ = start(server)
    assert "does not pause jobs that have GPUs" in server.dibs("pause", job.id, status=2).stderr
    plain = server.sh("echo $$ > plain.pid; sleep 300")
    pid = pid_in("plain.pid")
    plain.pause()
    assert is_stopped(pid)


@pytest.mark.parametrize("victim", ["server", "worker"])
def test_a_job_survives_a_kill_at_every_step_of_pausing_and_resuming(site, cuda, victim):
    def kill_and_restart():
        before = site.worker_pid
        kill(site.server_pid if victim == "server" else before)
        until(lambda: site.json("worker", "ls")[0]["pid"] not in (None, before), 60)

    job, pid = start(site)
    for verb, call, phase in (
        ("pause", "Lock", "paused"),
        ("resume", "Restore", None),
        ("pause", "Checkpoint", "paused"),
        ("resume", "Unlock", None),
    ):
        cuda.fail(call, HANG, pid)
        made = cuda.calls(pid).count(call)
        command = site.spawn(verb, job.id)
        until(lambda: cuda.calls(pid).count(call) > made)  # noqa: B023
        command.kill()
        kill_and_restart()
        assert free(site)[0] == 0
        cuda.mend()
        await_phase(job, phase)
        kill_and_restart()
        assert (is_stopped(pid), *free(site)) == (
            (True, 1, 32 * MIB, False) if phase else (False, 0, 0, False)
        )
    finish(job)
    assert cuda.calls(pid) == ["Lock", "Checkpoint", "Restore", "Unlock"] * 2


@pytest.mark.parametrize("paused", [False, True])
def test_an_order_that_is_lost_when_server_and_worker_both_die_is_carried_out_later(site, cuda, paused):
    job, pid = start(site)
    if paused:
        job.pause()
    os.kill(worker := site.worker_pid, signal.SIGSTOP)
    command = site.spawn("resume" if paused else "pause", job.id)
    await_phase(job, "resuming" if paused else "pausing")
    command.kill()
    kill(site.server_pid, worker)
    assert is_stopped(pid) == paused
    site.start(*FLAGS)
    await_phase(job, None if paused else "paused")
    assert is_stopped(pid) != paused == cuda.is_on_gpu(pid)
    if not paused:
        job.resume()
    finish(job)


def test_a_job_that_is_paused_stays_so_and_can_resume_if_its_worker_no_longer_pauses_on_gpus(site, cuda):
    job, pid = start(site)
    job.pause()
    os.kill(worker := site.worker_pid, signal.SIGSTOP)
    for verb, phase in (("resume", "resuming"), ("pause", "pausing")):
        command = site.spawn(verb, job.id)
        await_phase(job, phase)
        command.kill()
    kill(site.server_pid, worker)
    cuda.fail("Lock")
    site.start(*FLAGS)
    assert not site.client.workers()[0]["pauses_gpus"]
    await_phase(job, "paused")
    assert is_stopped(pid)
    job.resume()
    finish(job)

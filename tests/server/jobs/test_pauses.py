"""`dibs pause`, `dibs resume` and `--pausable`, on real processes."""

import asyncio
import os
import re
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

import dibs
from tests.support.functions import gated
from tests.support.live_site import alive, gate, kill, pid_in, until
from tests.support.pauses import await_phase, is_stopped, pause_and_resume
from tests.support.terminal import Terminal


def start(site, name="job", **options):
    job = site.sh(f"echo $$ > {name}.pid; {gate('done')}", name=name, **options)
    return job, pid_in(f"{name}.pid")


def finish(job):
    Path("done").touch()
    assert (job.wait(60).state, len(job.info["attempts"])) == ("succeeded", 1)


def bars(site, job):
    with site.http() as http:
        (track, *_) = http.get("/v1/timeline").json()["workers"]
    own = sorted((bar for bar in track["bars"] if bar["id"] == job.id), key=lambda bar: bar["start"])
    return [(bar["state"], "cpu" in bar["granted"], bar["end"] is not None) for bar in own]


def test_a_paused_job_lends_its_cpus_keeps_its_memory_and_resumes_once_they_are_free(shared):
    job, pid = start(shared, cpu=8, mem="1GiB")
    job.pause(reason="a demo")
    assert is_stopped(pid) and (job.state, job.info["pause"]["phase"]) == ("running", "paused")
    free = shared.client.workers()[0]["free"]
    assert (free["cpu"], free["mem"]) == (8, 15 << 30)
    assert re.search(rf"{job.id} +job +root +paused .* paused by root", shared.dibs("ls").stdout)
    assert job.why()["paused"] and f"dibs resume {job.id}" in job.why()["hints"][0]
    assert bars(shared, job) == [("ran", True, True), ("paused", False, False)]
    other = shared.sh(f"touch began; {gate('other')}")
    until(Path("began").exists)
    assert "cannot resume at once" in shared.dibs("resume", job.id).stderr and is_stopped(pid)
    Path("other").touch()
    other.wait()
    finish(job)
    assert job.info["attempts"][0]["paused_s"] > 0.1
    events = shared.json("events", "--action", "job.pause", "--action", "job.resume")
    assert [
        (one["action"], one["reason"]) for one in events if (one["subject"], one["by"]) == (job.id, "root")
    ] == [
        ("job.pause", "a demo"),
        ("job.resume", None),
    ]


def test_what_cannot_be_paused_or_resumed_is_refused_with_the_cause(shared):
    held, (on_gpu, _) = shared.sh("true", hold=True), start(shared, gpu=1)
    for change, words in (
        (held.pause, "not running"),
        (on_gpu.pause, "does not pause jobs that have GPUs"),
        (on_gpu.resume, "is not paused"),
    ):
        with pytest.raises(dibs.DibsError, match=words):
            change()


@pytest.mark.soak
def test_the_commands_show_a_pause_and_leave_it_out_of_the_run_time(shared):
    job, _ = start(shared, time="1h")
    shared.dibs("pause", job.id)
    time.sleep(3)
    shown = shared.dibs("show", job.id).stdout
    assert re.search(r"state: +paused\n", shown) and "paused at:" in shown and "using:" not in shown
    assert shared.dibs("why", job.id).stdout.startswith(f"Job {job.id}: paused\n  It is paused by root.")
    assert "‖" in shared.dibs("top", "--span", "1m").stdout
    assert "it is paused" in shared.dibs("exec", job.id, "true", status=None).stderr
    job.resume()
    finish(job)
    first = job.info["attempts"][0]
    took = datetime.fromisoformat(first["ended_at"]) - datetime.fromisoformat(first["started_at"])
    assert job.info["used"]["longest_s"] == pytest.approx(took.total_seconds() - first["paused_s"], abs=0.01)
    assert first["paused_s"] >= 3


@pytest.mark.soak
def test_a_selection_pauses_the_running_tasks_and_resumes_the_paused_ones(shared):
    job = shared.sh(f"echo $$ > {{}}.pid; {gate('done')}", name="sweep", array="0-3", max_running=3)
    pids = [pid_in(f"{index}.pid") for index in range(3)]
    assert shared.client.pause(f"{job.id}.1-1") == [f"{job.id}.1"]
    assert list(map(is_stopped, pids)) == [False, True, False]
    assert job.refresh().info["why"] == "1 task paused by root"
    said = shared.dibs("pause", "--name", "sweep").stderr
    assert "paused 2 tasks of 1 job" in said and f"dibs hold {job.id}" in said
    assert (
        all(map(is_stopped, pids)) and "has a task to pause" in shared.dibs("pause", "--name", "sweep").stderr
    )

    async def resume():
        async with dibs.AsyncClient(shared.home) as client:
            await (await client.job(f"{job.id}.0")).resume()
            return await client.resume(name="sweep")

    assert asyncio.run(resume()) == [job.id] and not any(map(is_stopped, pids))


@pytest.mark.soak
def test_a_function_call_and_a_guest_are_paused_too(shared):
    with shared.client.executor() as pool:
        interpreter = pool.submit(os.getpid).result()
        call = pool.submit(gated, "go")
        assert pid_in("go.pid") == interpreter
        (job,) = shared.client.jobs(state="running")
        guest = shared.spawn("exec", job.id, "sh", "-c", f"echo $$ > guest.pid; {gate('leave')}; echo left")
        pid = pid_in("guest.pid")
        job.pause()
        assert is_stopped(interpreter) and is_stopped(pid)
        job.resume()
        Path("leave").touch()
        assert guest.communicate()[0] == b"left\n"
        Path("go").touch()
        call.result()
        assert pool.submit(os.getpid).result() == interpreter


@pytest.mark.soak
def test_an_owner_cannot_undo_an_admins_pause_or_pause_the_job_of_another(fleet, open_folder):
    server = fleet.server("--cpu", "1", "--shared", "--no-isolation", worker=True)
    ada, bob = fleet.person("ada"), fleet.person("bob")
    job = ada.submit("--cwd", open_folder, "--shell", "echo $$ > pid; sleep 300")
    pause_and_resume(ada, job, pid := pid_in(open_folder / "pid"))
    assert "belongs to ada" in bob.dibs("pause", job, status=None).stderr and not is_stopped(pid)
    server.dibs("pause", job, "--reason", "too hot")
    assert "paused by root: too hot" in ada.dibs("ls").stderr
    assert "only an admin can resume it" in ada.dibs("resume", job, status=None).stderr and is_stopped(pid)
    server.dibs("resume", job)
    assert not is_stopped(pid)


@pytest.mark.soak
def test_a_paused_job_can_be_cancelled_and_leaves_no_stopped_process_if_its_keeper_dies(site):
    job = site.sh("trap 'sleep 0.2; echo saved; exit' TERM; touch up; sleep 300 & wait")
    until(Path("up").exists)
    assert (job.pause().cancel().wait().state, job.logs()) == ("cancelled", "saved\n")
    job = site.sh("setsid sh -c 'echo $$ > away.pid; sleep 300' & echo $$ > job.pid; wait", lost_retries=0)
    pids = pid_in("job.pid"), pid_in("away.pid")
    job.pause()
    kill(*site.processes("worker.keeper"))
    assert job.wait().reason == "lost" and not any(map(alive, pids))
    assert site.client.workers()[0]["free"]["cpu"] == 2


def test_a_pausable_job_yields_to_a_short_job_and_comes_back(shared):
    job, pid = start(shared, cpu=8, time="1d", pausable=True)
    short = shared.sh(f"touch began; {gate('short')}", time="10m")
    until(Path("began").exists)
    pause = job.refresh().info["pause"]
    assert is_stopped(pid) and (pause["cause"], pause["made_way_for"]) == ("short-job", short.id)
    assert datetime.fromisoformat(pause["resumes_by"]) < datetime.now(UTC) + timedelta(minutes=12)
    assert bars(shared, job) == [("ran", True, True), ("paused", False, True), ("resumes", True, True)]
    Path("short").touch()
    finish(job)


@pytest.mark.soak
def test_a_pausable_job_yields_to_a_shell_and_to_a_booking_and_comes_back(site):
    job, pid = start(site, cpu=2, pausable=True, time="1d", grace="1s")
    terminal = Terminal(site)
    try:
        terminal.type(f"dibs shell --cpu 1 --time 10m -- sh -c 'echo in$((1+1)); {gate('leave')}'")
        terminal.expect("in2")
        assert is_stopped(pid)
        Path("leave").touch()
        await_phase(job, None)
    finally:
        terminal.close()
    opens = datetime.now(UTC) + timedelta(seconds=8)
    site.dibs("book", "add", "--cpu", "2", "--at", opens.isoformat(), "--for", "1h")
    booking = site.client.bookings()[0]
    inside = site.sh(f"grep State /proc/{pid}/status", booking=booking.id, cpu=2).wait(60)
    assert "stopped" in inside.logs() and await_phase(job, "paused")["cause"] == "booking"
    assert datetime.fromisoformat(inside.info["started_at"]) < opens + timedelta(seconds=2)
    booking.cancel()
    finish(job)

import json
import os
from pathlib import Path

import pytest

from dibs import DibsError
from tests.support.live_site import kill, until

pytestmark = pytest.mark.skipif(
    os.getuid() != 0, reason="a peer's jobs run as nobody, which takes a root worker"
)


def test_a_job_runs_at_the_peer_with_its_files_and_logs_and_not_the_submitters_environment(sites):
    booking = sites.a.json("book", "add", "--site", "a", "--site", "c", "--for", "1h")["id"]
    for name in ("x", "y"):
        Path(name).write_text(f"{name}{name}\n")
    Path("list").write_text("x\ny\n")
    script = "echo $(id -un) $DIBS_ITEM $GIVEN $SECRET; echo oh >&2; tr a-z A-Z < {} > {}.out; [ {} = x ]"
    done = sites.a.dibs(
        *("run", "--booking", booking, "--site", "c", "--each-line", "list", "--env", "GIVEN=given-{}"),
        *("--input", "{}", "--output", "{}.out", "--shell", script),
        env={"SECRET": "sesame"},
        status=1,
    )
    assert done.stdout == "nobody x given-x\nnobody y given-y\n" and done.stderr.count("oh\n") == 2
    assert Path("x.out").read_text() + Path("y.out").read_text() == "XX\nYY\n"
    job = sites.a.client.jobs(all=True)[-1]
    assert (job.reason, job.exit_code) == ("exit", 1) and job.info["worker"].startswith("c/")
    assert [one.info["user"] for one in sites.c.client.jobs(all=True)[-2:]] == ["nobody"] * 2


def test_output_from_a_peer_has_its_order_and_times(sites):
    booking = sites.a.json("book", "add", "--site", "b", "--for", "1h")["id"]
    job = sites.a.sh("echo 1 >&2; sleep 0.02; echo 2; sleep 0.02; echo 3 >&2", booking=booking).wait(30)
    lines = [line.split() for line in job.logs(all=True, timestamps=True).splitlines()]
    assert [text for _, text in lines] == ["1", "2", "3"] and "-" < lines[0][0] < lines[2][0]


def test_a_job_outlives_a_crash_of_either_server_and_cancel_reaches_it(sites):
    booking = sites.a.json("book", "add", "--site", "b", "--for", "1h")["id"]
    before = len(sites.b.client.jobs(all=True))
    job = sites.a.sh("echo begun; sleep 100", booking=booking)
    until(job.logs)
    for site in (sites.a, sites.b):
        kill(site.server_pid)
        site.dibs("server", "start")
    assert job.refresh().state == "running"
    assert job.cancel().wait(30).state == "cancelled" and job.logs() == "begun\n"
    assert [one.state for one in sites.b.client.jobs(all=True)[before:]] == ["cancelled"]


def test_a_forced_cancel_skips_the_grace_at_the_peer_and_both_sites_record_the_booking(sites):
    a, b = sites.a, sites.b
    cursors = [site.json("events", "-n", 1)[0]["cursor"] for site in (a, b)]
    booking = a.json("book", "add", "--site", "b", "--for", "1h")["id"]
    job = a.sh("trap 'echo term' TERM; echo begun; while :; do sleep 0.1; done", booking=booking, grace="10m")
    until(job.logs)
    job.cancel()
    until(lambda: "term" in job.logs())
    assert job.cancel(force=True).wait(30).state == "cancelled"
    a.dibs("book", "extend", booking, "--by", "1h")
    a.dibs("book", "cancel", booking)
    here, there = (
        [(one["by"], one["action"]) for one in site.json("events", "--cursor", cursor)]
        for site, cursor in zip((a, b), cursors, strict=True)
    )
    actions = ["booking.add", "job.submit", "job.cancel", "job.cancel", "booking.extend", "booking.cancel"]
    assert here == [("root", action) for action in actions]
    assert there == [("nobody", action) for action in actions if action.startswith("booking")]


def test_limits_hold_at_the_peer_and_what_cannot_go_there_is_refused(sites):
    a = sites.a
    booking = a.json("book", "add", "--site", "c", "--gpu", "1", "--for", "1h")["id"]
    job = a.sh(
        "echo $CUDA_VISIBLE_DEVICES; sleep 100", booking=booking, gpu=1, time="1s", require="at=c"
    ).wait(30)
    assert (job.reason, job.logs()) == ("timeout", "0\n")
    for flags, said in (
        ("--cwd /", "private folder"),
        ("--cpu 2", "does not fit"),
        ("--site b", "no part at 'b'"),
    ):
        assert said in a.dibs("submit", "--booking", booking, *flags.split(), "true", status=2).stderr
    held = a.client.submit(["true"], hold=True)
    assert "is at c" in a.dibs("update", held.id, "--booking", booking, status=2).stderr
    assert held.unhold().wait(30).info["booking"] is None


@pytest.mark.soak
def test_a_workflow_goes_from_site_to_site_with_its_files(sites):
    Path("flow.toml").write_text("""
        defaults = { time = "3s", grace = "1s", shell = true }
        steps.make = { command = "echo made > one", output = "one", site = "b" }
        [steps.use]
        command = "cat one > two; echo $CUDA_VISIBLE_DEVICES >> two"
        gpu = 1
        output = "two"
        site = "any"
        after = "make"
    """)
    assert "needs a booking" in sites.a.dibs("submit", "--file", "flow.toml", status=2).stderr
    jobs = sites.a.dibs("book", "add", "--workflow", "flow.toml", "--asap").stdout.split()
    sites.a.dibs("wait", *jobs)
    sites.a.dibs("fetch", jobs[1])
    assert Path("two").read_text() == "made\n0\n"
    assert [sites.a.client.job(job).info["worker"][:2] for job in jobs] == ["b/", "c/"]
    until(lambda: not any(map(sites.bookings, "abc")))


def test_a_batch_script_is_given_its_private_folder_and_not_the_submitters(sites):
    booking = sites.a.json("book", "add", "--site", "b", "--for", "1h")["id"]
    Path("job.sh").write_text('#!/bin/bash\ncd "$SLURM_SUBMIT_DIR" && echo here\nenv\n')
    logs = sites.a.client.job(sites.a.submit("--booking", booking, "--sbatch", "job.sh")).wait(30).logs()
    assert logs.startswith("here\n") and os.getcwd() not in logs
    with sites.a.client.executor(booking=booking) as pool:
        assert "at another site" in str(pool.submit(print).exception())


def test_a_log_that_the_peer_has_cut_arrives_with_its_start_and_end(sites):
    booking = sites.a.json("book", "add", "--site", "b", "--for", "1h")["id"]
    sites.b.dibs("config", "set", "max_log_size", "1KiB")
    try:
        lines = sites.a.sh("seq 100000", booking=booking).wait(30).logs().splitlines()
    finally:
        sites.b.dibs("config", "set", "max_log_size", "none")
    assert (lines[0], lines[-1]) == ("1", "100000") and sum("output cut here" in line for line in lines) == 1


@pytest.mark.soak
def test_a_prepare_step_at_a_peer_has_no_needs_of_its_own(sites):
    booking = sites.a.client.book(site="b", length="1h")
    with pytest.raises(DibsError, match="--prepare-cpu cannot be used at another site"):
        sites.a.sh("true", booking=booking, prepare="true", prepare_cpu=1)
    sites.a.dibs("config", "set", "kinds.fetch.prepare_cpu", "999")
    try:
        job = sites.a.sh("cat made", booking=booking, kind="fetch", prepare="echo step > made").wait(30)
    finally:
        sites.a.dibs("config", "unset", "kinds.fetch")
    assert (job.logs(), job.info["prepare_needs"]) == ("step\n", {})


@pytest.mark.soak
def test_a_job_at_a_peer_cannot_be_entered(sites):
    booking = sites.a.json("book", "add", "--site", "b", "--for", "1h")["id"]
    job = sites.a.sh("echo begun; sleep 100", booking=booking)
    until(job.logs)
    assert "runs at a peer, on b/" in sites.a.dibs("exec", job.id, "true", status=125).stderr
    job.cancel().wait()


@pytest.mark.soak
def test_a_job_at_a_peer_continues_from_its_outputs_by_its_exit_status(sites):
    booking = sites.a.client.book(site="b", length="1h")
    script = "echo $DIBS_ATTEMPT$DIBS_JOB_TOKEN >> count; [ $DIBS_ATTEMPT = 2 ] || exit 75"
    job = sites.a.sh(script, booking=booking, output="count", requeue_on=75).wait(60)
    assert job.state == "succeeded" and Path(*job.fetch()).read_text() == "1\n2\n"
    stopped = sites.a.sh("sleep 100", booking=booking)
    until(lambda: stopped.refresh().state == "running")
    booking.resize(until="+3s")
    assert stopped.wait(60).reason == "expired"


def test_a_lease_at_a_peer_runs_jobs_that_share_its_workspace_and_is_released_there(sites):
    a = sites.a
    with a.client.lease(site=["a", "c"], gpu=1, name="sesame", label={"at": "mine"}) as lease:
        assert (lease.info["site"], lease.info["labels"]) == ("c", {"at": "mine"})
        (lent,) = sites.leases("c")
        assert (lent["user"], lent["name"], lease.info["worker"]) == ("nobody", None, f"c/{lent['worker']}")
        lease.submit('echo $CUDA_VISIBLE_DEVICES > "$DIBS_WORKSPACE/kept"', shell=True, gpu=1).wait(30)
        job = lease.submit('cat "$DIBS_WORKSPACE/kept"; sleep 100', shell=True, require="at=c")
        assert until(job.logs) == "0\n"
        assert [one["id"] for one in a.json("lease", "ls", "--site", "a", "--site", "c")] == [lease.id]
        for refused, said in (
            (lambda: lease.exec(["true"]), "is at a peer"),
            (lambda: lease.submit("true", tty=True), "cannot be used at another site"),
            (lambda: lease.executor().submit(int).result(), f"cannot run in lease {lease.id}"),
        ):
            with pytest.raises(DibsError, match=said):
                refused()
    assert not sites.leases("c") and job.wait(30).reason == "expired"


def test_a_workflow_with_more_steps_here_than_one_commit_holds_is_booked_whole(sites):
    steps = {f"s{n}": {"command": ["true"], "time": "1m", "after": [f"s{n - 1}"][:n]} for n in range(250)}
    steps["s0"]["site"] = "b"
    Path("flow.json").write_text(json.dumps({"steps": steps}))
    jobs = sites.a.dibs("book", "add", "--workflow", "flow.json", "--at", "+1d").stdout.split()
    assert len(jobs) == 250 and [one["state"] for one in sites.bookings("a")] == ["confirmed"] * 250

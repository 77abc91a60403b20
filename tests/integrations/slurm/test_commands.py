"""squeue, sacct, scancel, sinfo and scontrol on a real site."""

import io
import os
import subprocess
import sys
import time
from collections import defaultdict
from datetime import datetime
from pathlib import Path
from unittest.mock import patch

import pytest

import dibs
from dibs.client.http.connection import Connection
from dibs.integrations.sbatch import times
from dibs.integrations.slurm.listing import jobs, units
from dibs.integrations.slurm.listing.jobs import SlurmJob
from dibs.integrations.slurm.main import run
from dibs.model import limits
from tests.support.live_site import gate, until


def test_sacct_answers_submitit_and_parsl(shared, command):
    array = shared.sh("case {} in 1) exit 3;; 2) kill -9 $$;; esac", array="0-2", name="a-long-name").wait()
    late = shared.sh("sleep 60", time="300ms").wait()
    held = shared.sh("#" * 5000, array="1-9", hold=True, max_running=2)
    a, b, c, host = array.id, late.id, held.id, late.info["worker"]
    command(shared, f"scancel {c}_[4-5]")
    assert command(
        shared, f"sacct -o JobID,State,NodeList --parsable2 -j {c} -j {b} -j 99999"
    ).splitlines() == [
        "JobID|State|NodeList",
        f"{b}|TIMEOUT|{host}",
        f"{b}.0|CANCELLED|{host}",
        f"{c}_[1-3,6-9%2]|PENDING|None assigned",
        f"{c}_[4-5]|CANCELLED by {os.getuid()}|None assigned",
    ]
    assert command(shared, f"sacct -X --noheader --format=jobid,state%20 --job '{b}'") == (
        f"{b:<12} {'TIMEOUT':>20} \n"
    )
    assert command(shared, f"sacct -X -j {a} -o jobname,exitcode,State%-7").splitlines() == [
        "   JobName ExitCode State   ",
        "---------- -------- ------- ",
        "a-long-na+      0:0 COMPLE+ ",
        "a-long-na+      3:0 FAILED  ",
        "a-long-na+      0:9 FAILED  ",
    ]
    assert command(shared, f"sacct -nXp --delimiter=, -j {a}_1 -o JobID") == f"{a}_1,\n"
    assert command(shared, f"sacct -nP -j {b} -o MaxRSS --noconvert").endswith("K\n")
    assert command(shared, f"sacct -nPX -j {c} -o all --array").count("\n") == 9

    def listed(options):
        return set(command(shared, f"sacct -nPX -o JobID {options}").split())

    assert {f"{a}_0", b} <= listed("-S now-1hour") and b not in listed("-S now-1hour -E now-30minutes")
    assert listed("--clusters all --name a-long-name -s F -S now-1hour -E now") == {f"{a}_1", f"{a}_2"}
    assert listed("-s PD") == {f"{c}_[1-3,6-9%2]"} and not listed("-u nobody")
    assert command(shared, f"squeue -h -j {b}") == ""
    assert command(shared, f"squeue -h -j {c}_[2-5,77] -o %i") == f"{c}_[2-3%2]\n"
    assert 4000 < len(command(shared, f"squeue -h -j {c} -o %o")) < 4200
    assert command(shared, f"squeue -h -j {b} -t all -o '%t %R'") == "TO (TimeLimit)\n"


def test_a_thousand_jobs_are_one_request(shared, command, monkeypatch):
    steps = {f"s{n}": {"command": ["true"], "folder": "/", "hold": True} for n in range(1000)}
    jobs = [
        one["id"]
        for one in shared.http().post("/v1/workflows", json={"steps": steps}).json()["jobs"].values()
    ]
    calls, call = [], Connection.call
    monkeypatch.setattr(
        Connection, "call", lambda self, request: calls.append(request) or call(self, request)
    )
    for name in ("squeue -h -o %i", "sacct -nP -o JobID"):
        assert command(shared, f"{name} -j {','.join(jobs)}").split() == sorted(jobs, key=int)
    assert len(calls) == 2
    command(shared, "scancel --me --state=PENDING")
    assert command(shared, "squeue -h") == ""


@pytest.mark.soak
def test_an_array_of_many_rows_is_listed_whole(shared, command):
    size = limits.TASK_ROWS + 2000
    job = shared.sh("true", array=f"1-{size}", hold=True)
    command(shared, f"scancel {job.id}_[1-{size}:2]")
    assert command(shared, f"squeue -h -o %i -j {job.id}") == f"{job.id}_[2-{size}:2]\n"
    assert command(shared, f"sacct -nP --array -o JobID -j {job.id}").count("\n") == size


def test_scontrol_and_scancel_change_jobs(shared, command, monkeypatch):
    job = shared.sh(gate("go"), hold=True, time="10m")
    other = shared.sh("true", array="1-3", after=[job], name="other")

    def shown(letters, one=job):
        return command(shared, f"squeue -h -j {one.id} -o '{letters}'").strip()

    assert shown("%r\t%o").startswith("JobHeldUser\t/bin/sh -c")
    assert shown("%r %E", other) == f"Dependency afterok:{job.id}(unfulfilled)"
    command(shared, f"scontrol update JobId={job.id} TimeLimit+=5 MinCPUsNode=2 MinMemoryNode=1G Nice=3")
    command(shared, f"scontrol update job={job.id} timelimit=-1 StartTime=now+1hour")
    command(shared, f"scontrol release {job.id}")
    assert shown("%l %C %m %y %r") == "14:00 2 1G 3 BeginTime"
    assert "pending execution" in command(shared, f"scancel -s USR1 {job.id}", 1)
    command(shared, f"scontrol update JobId={job.id} StartTime=now")
    until(lambda: shown("%t") == "R")
    monkeypatch.setattr(sys, "stdin", io.StringIO("n\n"))
    assert f"job_id={job.id} " in command(shared, f"scancel -i {job.id}")
    command(shared, "scancel -t PD -n other --me")
    assert other.wait().state == "cancelled" and shown("%t") == "R"
    command(shared, f"scontrol requeuehold {job.id}")
    until(lambda: shown("%t %r") == "PD JobHeldUser")
    assert "Restarts=1" in command(shared, f"scontrol -o show job={job.id}")
    command(shared, f"scancel {job.id}")
    assert "Invalid job id" in command(shared, f"scancel -s USR1 {job.id}", 1)
    assert "already finished" in command(shared, f"scontrol hold {job.id}", 1)
    Path("go").touch()
    command(shared, f"scontrol requeue {job.id}")
    assert job.wait().state == "succeeded"
    assert "use dibs rerun" in command(shared, f"scontrol requeue {job.id}", 1)


def test_nodes_can_be_drained_and_shown(twins, command):
    assert command(twins, "sinfo").splitlines()[:2] == [
        "PARTITION AVAIL  TIMELIMIT  NODES  STATE NODELIST",
        "dibs*        up   infinite      2   idle node[1-2]",
    ]
    command(twins, "scontrol update NodeName=node2 State=DRAIN Reason='a new disk'")
    try:
        assert command(twins, "sinfo -hR -o '%N %t %E'") == "node2 drain a new disk\n"
        assert command(twins, "sinfo -h", SINFO_FORMAT="%C %G") == "0/4/4/8 gpu:2\n"
        assert "State=IDLE+DRAIN" in command(twins, "scontrol show node node2").split()
    finally:
        command(twins, "scontrol update NodeName=node2 State=RESUME")
    assert "Nodes=node[1-2]" in command(twins, "scontrol show partition dibs").split()
    assert "ClusterName             = dibs\n" in command(twins, "scontrol show config")
    assert command(twins, "scontrol ping").endswith(" is UP\n")


@pytest.mark.soak
def test_sinfo_shows_the_sites_partitions_and_time_limit(cold, command):
    cold.home.mkdir(0o700)
    (cold.home / "config.toml").write_text(
        'max_time = "2d"\ndefault_partition = "all"\n[partitions]\nall = []\ngpu = "gpu_model"\n'
    )
    assert command(cold, "sinfo -h -o '%P %l %D %t'").splitlines() == [
        "all* 2-00:00:00 1 idle",
        "gpu 2-00:00:00 0 n/a",
    ]
    job = command(cold, "sbatch --parsable --hold --wrap true").strip()
    assert [command(cold, f"squeue -h -p {name} -o %i").strip() for name in ("all", "gpu")] == [job, ""]


def test_a_job_is_found_by_the_name_that_it_was_given(shared, command):
    for name in ("two\nlines", "x" * 400):
        job = command(shared, f"sbatch --parsable --hold -J '{name}' --wrap true")
        assert command(shared, f"squeue -h -n '{name}' -o %i") == job


def test_a_hint_says_which_of_its_options_sbatch_lacks(shared, command):
    assert "(only dibs submit --sbatch takes --wait-for-worker)" in command(shared, "sbatch -c99 --wrap :", 1)
    assert "only dibs" not in command(shared, "sbatch -t9 --deadline=now+60 --wrap :", 1)


@pytest.mark.parametrize(("asked", "lead_s"), [(59, 59), (60, 30), (90, 30)])
def test_a_warning_is_never_due_as_the_job_starts(shared, command, asked, lead_s):
    job = command(shared, f"sbatch --parsable -H -t1 --signal=USR2@{asked} --wrap :").strip()
    assert shared.http().get(f"/v1/jobs/{job}/spec").json()["spec"]["signal"] == f"USR1@{lead_s}000ms"


def heard(name):
    return Path(name).read_text().split() if Path(name).exists() else []


LISTEN = 'for s in USR1 USR2 HUP; do trap "echo $s >> $0" $s; done; echo ready >> $0'
LISTEN += "; while :; do sleep 0.02; done"


def test_a_signal_reaches_the_steps_or_the_script_or_both(shared, command):
    listen_in_script = LISTEN.replace("$0", "script")
    Path("job.sh").write_text(f"#!/bin/bash\nsrun bash -c '{LISTEN}' step &\n{listen_in_script}\n")
    job = shared.client.job(command(shared, "sbatch --parsable job.sh").strip())
    until(lambda: heard("step") and heard("script"))
    command(shared, f"scancel {job.id} --signal SIGUSR1")
    until(lambda: "USR1" in heard("step"))
    command(shared, f"scancel --batch -s USR2 {job.id}")
    until(lambda: "USR2" in heard("script"))
    command(shared, f"scancel --full -s 1 {job.id}")
    until(lambda: "HUP" in heard("step") and "HUP" in heard("script"))
    assert heard("step")[:3] == ["ready", "USR1", "HUP"] and heard("script") == ["ready", "USR2", "HUP"]
    assert "job.signal" in shared.http().get("/v1/events?order=newest&limit=1").text
    command(shared, f"scancel -s KILL {job.id}")
    assert job.wait().state == "cancelled"


def test_a_signal_to_a_plain_job_passes_over_its_wrapper(shared, command):
    job = shared.sh(f"bash -c '{LISTEN}' inner; true")
    until(lambda: heard("inner"))
    command(shared, f"scancel -s USR1 {job.id}")
    until(lambda: "USR1" in heard("inner"))
    command(shared, f"scancel -b -s USR2 {job.id}")
    assert job.wait().info["exit_code"] == 140 and "USR2" not in heard("inner")


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("squeue -s", "does not support --steps"),
        ("squeue -o %k", "does not support the field '%k'"),
        ("squeue -O Stat", "did you mean 'state'"),
        ("squeue -o %99999i", "at most 10,000"),
        ("squeue -S ?", "the field '?'"),
        ("squeue 12", "name jobs with -j"),
        ("squeue -M other", "no cluster 'other'"),
        ("sacct -o JobID%x", "not the width"),
        ("sacct -S yesterdayy", "--starttime: 'yesterdayy' is not a time"),
        ("sacct -S now -E now-1hour", "is after end time"),
        ("sacct -D", "does not support --duplicates"),
        ("scancel", "No job identification"),
        ("scancel ''", "No job identification"),
        ("scancel --me ''", "No job identification"),
        ("scancel -u ''", "--user is empty"),
        ("scancel 3.0", "cannot signal one step"),
        ("scancel -s NOPE 3", "no signal 'NOPE'"),
        ("sinfo -t asleep", "node state 'asleep'"),
        ("scontrol top 3", "does not support 'scontrol top'"),
        ("scontrol update JobId=3 Comment=x", "cannot update a job's 'Comment'"),
        ("scontrol update JobId=3 TimeLimit=UNLIMITED", "cannot lift"),
    ],
)
def test_bad_input_is_refused_before_a_server_is_started(cold, command, line, error):
    assert error in command(cold, line, 1)
    assert not cold.home.exists()


def test_the_commands_import_nothing_slow():
    names = ", ".join(
        f"dibs.integrations.slurm.{one}"
        for one in ["main", "squeue", "sacct", "scancel", "sinfo", "scontrol"]
    )
    code = f"import sys, {names}, dibs.client.inside_job; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"click", "msgspec", "asyncio", "httpx", "rich", "dibs.client.http.answers"}


@pytest.mark.parametrize(
    ("text", "past", "meant"),
    [
        ("now-2hours", True, "2027-03-10 10:00"),
        ("now+90", False, "2027-03-10 12:01:30"),
        ("2027-03-01", True, "2027-03-01"),
        ("2027-03-01T09:30:05", True, "2027-03-01 09:30:05"),
        ("1201", True, "2026-12-01"),
        ("03/01/26-09:30", True, "2026-03-01 09:30"),
        ("4:00pm", True, "2027-03-10 16:00"),
        ("03/31", True, "2027-03-31"),
        ("2027-3-1 9:30", True, "2027-03-01 09:30"),
        ("09:00", False, "2027-03-11 09:00"),
        ("today", True, "2027-03-10"),
        ("midnight", True, "2027-03-10"),
        ("tomorrow", False, "2027-03-11"),
    ],
)
def test_times(text, past, meant):
    now = datetime(2027, 3, 10, 12).timestamp()
    assert times.in_seconds(text, now, past) == datetime.fromisoformat(meant).timestamp()


@pytest.mark.parametrize(
    "text", ["", "2027-13-01", "25:00", "13:00pm", "now+1fortnight", "now+999999999weeks"]
)
def test_a_wrong_time_is_refused(text):
    with pytest.raises(dibs.InvalidError, match="is not a time"):
        times.in_seconds(text, time.time(), True)


@pytest.mark.parametrize(
    ("state", "reason", "code", "written"),
    [("failed", "exit", 137, "137:0"), ("cancelled", None, 143, "0:15"), ("cancelled", None, 255, "255:0")],
)
def test_an_exit_code_names_a_signal_only_if_one_ended_the_job(state, reason, code, written):
    row = defaultdict(lambda: None, state=state, reason=reason, exit_code=code)
    assert SlurmJob(row, 0).exit_code == written


def test_units():
    assert [units.size(n << 20) for n in (0, 100, 1536, 2048, 4000)] == ["0", "100M", "1.50G", "2G", "4000M"]
    assert [units.short_duration(s) for s in (5, 3600, 90000)] == ["0:05", "1:00:00", "1-01:00:00"]
    assert [units.cpu_duration(s) for s in (0, 61.5)] == ["00:00:00", "01:01.500"]


def test_a_mistyped_user_is_named(shared, command, capsys, monkeypatch):
    owner = shared.sh("true").wait().info["user"]
    assert "Invalid user id: rot" in command(shared, "sacct -u rot", 1)
    assert "Invalid user name: rot" in command(shared, "scancel -u rot", 1)
    monkeypatch.setattr(jobs, "account_of", lambda name: None)  # A site's user needs no account here.
    with patch.dict(os.environ, shared.env):
        assert run("squeue", ["-h", "-u", f"rot,{owner}"]) == 0
    assert capsys.readouterr().err == "squeue: error: Invalid user: rot\n"


@pytest.mark.soak
def test_a_paused_task_is_suspended(site, command):
    job = site.sh("touch {}.up; sleep 300", array="0-1")
    until(lambda: Path("0.up").exists() and Path("1.up").exists())
    command(site, f"scontrol suspend {job.id}_0")
    assert sorted(command(site, "squeue -h -o %i:%t").split()) == [f"{job.id}_0:S", f"{job.id}_1:R"]
    assert command(site, "sacct -nXP -s S -o State") == "SUSPENDED\n"
    command(site, f"scancel -t RUNNING {job.id}")
    until(lambda: command(site, "squeue -h -o %T") == "SUSPENDED\n")
    command(site, f"scontrol resume {job.id}")
    assert command(site, "squeue -h -o %T") == "RUNNING\n"

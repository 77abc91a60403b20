"""A job requeues itself with its own token, on any worker and under any account."""

import sys
from pathlib import Path

import pytest

from dibs.client import inside_job
from tests.support.fleet import Fleet
from tests.support.live_site import DIBS, gate, until
from tests.support.namespaces import Accounts
from tests.support.requirements import program

TWICE = f'[ "$DIBS_ATTEMPT" = 2 ] || {{ {DIBS} requeue && sleep 600; }}'


def reasons(job):
    return [attempt["reason"] for attempt in job.wait(60).info["attempts"]]


def test_a_jobs_token_requeues_its_attempt_and_can_do_nothing_else(lab, tmp_path):
    script = f'echo "$DIBS_JOB_TOKEN" > token.$DIBS_ATTEMPT; [ $DIBS_ATTEMPT = 3 ] || {gate("never")}'
    job = lab.leader.sh(script, cwd=tmp_path, clean_env=True)

    def token(number):
        path = tmp_path / f"token.{number}"
        return lab.https(until(lambda: path.exists() and path.read_text().strip()))

    first = token(1)
    for method, path in (
        ("GET", "/jobs"),
        ("GET", "/whoami"),
        ("GET", "/files/x"),
        ("POST", "/jobs/requeue"),
        ("POST", "/jobs"),
    ):
        assert first.request(method, f"/v1{path}", json={"ids": [job.id]}).status_code == 403
    assert first.post("/v1/self/requeue").json() == {"count": 1}
    second = token(2)
    assert "attempt 1 of job" in first.post("/v1/self/requeue").text
    assert second.post("/v1/self/requeue").status_code == 200
    assert reasons(job) == ["requeued", "requeued", None]
    assert lab.leader.http().post("/v1/tokens", json={"role": "job"}).status_code == 400
    assert "not inside a job" in lab.leader.dibs("requeue", status=2).stderr


@pytest.mark.parametrize(("login", "is_own"), [("", True), ("dibs1_of_any_site", False)])
def test_a_job_that_names_a_token_does_not_take_an_id_for_its_own(monkeypatch, login, is_own):
    given = {"DIBS_JOB_ID": "7", "DIBS_ITEM": "", "DIBS_JOB_TOKEN": "dibs1_own", "DIBS_TOKEN": login}
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    assert inside_job.is_own_id("7") is is_own


def test_ranks_and_a_private_checkpoint_continue_on_fleet_workers(lab, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").write_text("")
    ask = f'{sys.executable} -c "import dibs; dibs.requeue()"'
    ranks = lab.leader.sh(
        f"[ $DIBS_ATTEMPT = 2 ] || {{ [ $RANK = 0 ] || {ask}; sleep 600; }}", nodes=2, clean_env=True
    )
    count = "echo $DIBS_ATTEMPT >> count; [ $DIBS_ATTEMPT = 3 ] || exit 75"
    kept = lab.leader.sh(count, input="data", output="count", requeue_on=[75, "3"])
    assert reasons(ranks) == ["requeued", None] * 2 and reasons(kept) == ["exit", "exit", None]
    assert Path(*kept.fetch()).read_text() == "1\n2\n3\n"
    said = lab.leader.dibs("submit", "--requeue-on", "75", "--input", "data", "true").stderr
    assert "a checkpoint in that folder is lost" in said


def test_a_batch_script_requeues_itself_with_scontrol(lab, tmp_path):
    script = tmp_path / "job.sh"
    script.write_text(
        f"#!/bin/bash\nPATH=$PATH:{Path(DIBS).parent}\n"
        '[[ $SLURM_RESTART_COUNT ]] || { scontrol requeue "$SLURM_JOB_ID" && sleep 600; }\n'
    )
    done = lab.leader.dibs("submit", "--sbatch", script, cwd=tmp_path)
    assert reasons(lab.leader.client.job(done.stdout.strip())) == ["requeued", None] and not done.stderr


@pytest.mark.soak
@pytest.mark.parametrize("flags", [("--local-users",), ("--listen", "127.0.0.1:0")])
def test_a_member_needs_no_login_inside_a_sandbox(flags):
    program("bwrap")
    accounts = Accounts()
    fleet = Fleet(accounts.folder)
    try:
        svc, ada = (fleet.home(f"{name}/state", accounts.prefix(name)) for name in ("svc", "ada"))
        fleet.leader = svc.start(*flags, "--shared", "--cpu", "2")
        if "--listen" in flags:
            ada.env["DIBS_TOKEN"] = fleet.token("user", "ada")
        job = ada.submit("--cwd", "/", "--clean-env", "--shell", TWICE)
        ada.dibs("wait", job)
        assert [one["reason"] for one in ada.json("show", job)["attempts"]] == ["requeued", None]
        other = ada.submit("--cwd", "/", "sleep", "600")
        until(lambda: ada.json("show", other)["state"] == "running")
        ada.dibs("requeue", other)
        until(lambda: ada.json("show", other)["requeues"] == 1)
        svc.dibs("server", "stop", "--cancel-jobs")
    finally:
        fleet.close()
        accounts.close()

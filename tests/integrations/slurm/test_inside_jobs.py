"""What a batch script may do with its own token."""

from pathlib import Path

import pytest

from dibs.client import options
from dibs.integrations.sbatch import directives, environment
from dibs.integrations.sbatch.request import BatchRequest
from tests.support.fleet import Fleet
from tests.support.live_site import gate, until
from tests.support.namespaces import Accounts

SPEC = {"command": ["true"], "folder": "/", "hold": True}


def test_a_script_acts_as_a_member_and_on_a_shared_account_only_on_its_own_job(fleet, command):
    site = fleet.leader = fleet.home("site").start("--listen", "127.0.0.1:0", "--shared", "--no-isolation")
    bobs = fleet.person("bob").client.submit(["echo", "sesame"], hold=True).id
    other = site.client.submit(["echo", "secret"], hold=True).id
    Path("job.sh").write_text(f'#!/bin/bash\necho "$DIBS_JOB_TOKEN" > token\n{gate("never")}\n')
    job = command(site, "sbatch --parsable job.sh").strip()
    token = until(lambda: Path("token").exists() and Path("token").read_text().strip())
    script, elsewhere = fleet.https(token), fleet.home("elsewhere")

    def inside(line, status=0):
        return command(elsewhere, line, status, DIBS_JOB_TOKEN=token, DIBS_JOB_ID=job, SLURM_JOB_ID=job)

    def allow(where):
        site.http().patch("/v1/config", json={"key": "submit_from_jobs", "value": where}).raise_for_status()

    def submitted():
        return script.post("/v1/jobs", json=SPEC).json()

    assert "submit_from_jobs" in submitted()["hint"]
    assert "same account" in inside(f"scontrol release {other}", 1)
    assert script.get(f"/v1/jobs/{other}").status_code == 403
    assert inside("squeue -h -S i -o %o").split() == ["(null)", "(null)", str(Path("job.sh").absolute())]
    inside(f"scontrol hold {job}")
    assert inside("sinfo -h -o %D") == "1\n"

    allow("always")
    assert submitted()["user"] == site.client.job(job).info["user"]
    assert inside("squeue -h -t PD -S i -o %o").splitlines() == ["(null)", "echo secret", "true"]
    inside(f"scontrol update JobId={other} TimeLimit=5")
    assert "belongs to bob" in inside(f"scontrol release {bobs}", 1)
    assert "belongs to bob" in script.post("/v1/jobs/signal", json={"ids": [bobs], "signal": "1"}).text
    for path in ("tokens", "config", f"jobs/{job}/logs", f"jobs/{job}/spec", "leases"):
        assert script.get(f"/v1/{path}").status_code == 403, path

    allow("never")
    assert "only on itself" in submitted()["message"]
    site.client.job(job).cancel().wait()
    assert "which has ended" in inside("squeue", 1)
    assert not elsewhere.home.exists()


def test_a_script_finds_the_commands_and_submits_its_successor(shared, command):
    Path("job.sh").write_text(
        """#!/bin/bash
#SBATCH --array=4,7 --time=5 -o out.%a
unset DIBS_HOME
[[ $SLURM_ARRAY_TASK_ID == 7 ]] || exit 0
if [[ ! $SLURM_RESTART_COUNT ]]; then
    trap '' TERM
    scontrol requeue $SLURM_JOB_ID
    echo $? >requeued
    exit
fi
squeue -h -j $SLURM_JOB_ID -o '%i %A %T %l' | sed "s/$SLURM_JOB_ID/OWN/"
sbatch --parsable --dependency=afterok:$SLURM_JOB_ID -o next \\
    --wrap 'sacct -nPX -j $SLURM_JOB_ID -o State; echo $PATH | grep -o dibs-sbatch'
"""
    )
    job = command(shared, "sbatch --parsable job.sh").strip()
    shared.client.job(job).wait()
    listed, successor = Path("out.7").read_text().splitlines()
    assert (listed, Path("requeued").read_text()) == (f"{job}_7 OWN RUNNING 5:00", "0\n")
    assert shared.client.job(successor).wait().state == "succeeded"
    assert Path("next").read_text() == "RUNNING\ndibs-sbatch\n"
    own = command(shared, f"sacct -nPX -j {job}_7 -o JobIDRaw").strip()
    assert command(shared, f"sacct -nP -j {own} -o JobID,Restarts") == f"{job}_7|1\n{job}_7.batch|\n"


def test_a_job_does_not_inherit_the_temporary_commands_of_the_script_that_submits_it(monkeypatch):
    monkeypatch.setenv("DIBS_JOB_ID", "7")
    monkeypatch.setenv("PATH", "/tmp/dibs-sbatch.a1B2c3/bin:/opt/bin::/bin")
    assert options.environment()["PATH"] == "/opt/bin::/bin"
    request = BatchRequest("job.sh", directives.parse("", {}, [("export", "PATH")]), {})
    assert environment.exports(request).variables["PATH"] == "/opt/bin::/bin"


def test_a_script_that_cannot_reach_python_keeps_some_of_scontrol(shared, command):
    line = "export DIBS_PYTHON=; squeue; scontrol show job $SLURM_JOB_ID"
    command(shared, f"sbatch --wait -o out --wrap '{line}'")
    assert "squeue: error: this job cannot reach" in (out := Path("out").read_text())
    assert "JobState=RUNNING" in out


@pytest.mark.soak
def test_a_members_script_needs_no_login_until_the_member_is_revoked():
    accounts = Accounts()
    fleet = Fleet(accounts.folder)
    try:
        svc, ada = (fleet.home(f"{name}/state", accounts.prefix(name)) for name in ("root", "ada"))
        svc.start("--local-users", "--cpu", "2")
        folder = accounts.folder / "ada"
        submit = "sbatch --parsable -o next --wrap 'id -un'"
        (folder / "job.sh").write_text(f"#!/bin/bash\n{submit}\n{gate('go')}\n{submit}\n")
        job = ada.submit("--sbatch", folder / "job.sh", "--cwd", folder)
        until(lambda: (folder / "next").exists() and (folder / "next").read_text() == "ada\n")
        svc.dibs("user", "revoke", "ada")
        (folder / "go").touch()
        svc.dibs("wait", job, status=1)
        assert "an admin has revoked ada's access" in svc.dibs("logs", job).stdout
        svc.dibs("server", "stop", "--cancel-jobs")
    finally:
        fleet.close()
        accounts.close()

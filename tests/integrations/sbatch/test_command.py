"""The `sbatch` command. Most tests run it in their own process, which is far quicker."""

import os
import re
import shlex
import subprocess
import sys
from datetime import datetime
from pathlib import Path
from unittest.mock import patch

import pytest

from dibs.integrations.slurm.install import install
from dibs.integrations.slurm.main import run


@pytest.fixture
def sbatch(twins, capsys):
    def run_line(line, status=0, **env):
        with patch.dict(os.environ, twins.env | env):
            ended = run("sbatch", shlex.split(line))
        printed = capsys.readouterr()
        assert status in (None, ended), printed
        return subprocess.CompletedProcess(line, ended, *printed)

    Path("job.sh").write_text('#!/bin/sh\n#SBATCH -J script -t 5 -c 2 -o out\nprintf "<%s>" "$@"\n')
    return run_line


def queued(twins, done):
    return twins.client.job(re.fullmatch(r"(?:Submitted batch job )?(\d+)\n", done.stdout)[1])


def test_the_command_line_wins_and_what_follows_the_script_is_its_own(twins, sbatch):
    done = sbatch("-Wt 7 job.sh -J 'a b' --", SBATCH_TIMELIMIT="6", SBATCH_JOB_NAME="variable")
    assert done.stdout.startswith("Submitted batch job ") and not done.stderr
    job = twins.json("show", queued(twins, done).id)
    assert (job["name"], job["time_s"], job["needs"]) == ("variable", 420, {"cpu": 2})
    assert Path("out").read_text() == "<-J><a b><-->"


def test_an_installed_sbatch_reads_standard_input_and_loads_no_slow_library(twins):
    install("bin")
    done = subprocess.run(
        ["bin/sbatch", "--parsable", "--wait"],
        input="#!/bin/sh\necho $SLURM_JOB_NAME\nexit 3\n",
        env=os.environ | twins.env,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (3, "")
    assert Path(f"slurm-{done.stdout.strip()}.out").read_text() == "sbatch\n"
    slow = "{'msgspec', 'click', 'charset_normalizer'}"
    code = f"import sys, dibs.integrations.slurm.sbatch; sys.exit(sorted({slow} & set(sys.modules)) or None)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_wait_gives_the_highest_exit_code_or_1_for_a_job_that_never_ran(twins, sbatch):
    failed = queued(twins, sbatch("-W -a 0,7,2 --wrap 'exit $SLURM_ARRAY_TASK_ID'", status=7))
    sbatch(f"-W -d afterok:{failed.id}_7 job.sh", status=1)
    assert not sbatch(f"-WQ --qos=long -d afterok:{failed.id}_0,afternotok:{failed.id} job.sh").stdout


def test_begin_and_deadline_become_the_jobs_times(twins, sbatch):
    later = queued(twins, sbatch("--begin=2099-01-20T12:34 --deadline=01/21/99 job.sh"))
    job = twins.json("show", later.id)
    times = [datetime.fromisoformat(job[name]).timestamp() for name in ("at", "deadline")]
    assert times == [datetime(2099, 1, 20, 12, 34).timestamp(), datetime(2099, 1, 21).timestamp()]
    sbatch("-W --begin=2001-01-01 job.sh")


def test_test_only_reports_and_queues_nothing(twins, sbatch):
    done = sbatch("--test-only -N2 job.sh")
    assert not done.stdout and re.search(r"(?m)^sbatch: needs: +cpu=2 on each node$", done.stderr)
    assert "64 CPUs" in sbatch("--test-only -c64 job.sh", status=1).stderr
    steps = (
        "srun -n $N -l a --b\nsrun --$X a\nsrun -n2 \\\n  --multi-prog a # b\ntrue && srun --mpi=pmix_v4 a"
    )
    warnings = re.findall("warning: (.*)", sbatch(f"--test-only --wrap '{steps}'").stderr)
    assert warnings == [
        "line 4: srun: dibs does not support --multi-prog",
        "line 6: srun: dibs does not support --mpi=pmix_v4 for several tasks; use mpirun",
    ]
    assert not list(twins.client.jobs())


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--wrap true job.sh", "--wrap cannot go with a script"),
        ("-n1 : -n2 job.sh", "heterogeneous jobs"),
        ("-t soon job.sh", "error: --time: 'soon' is not a time"),
        ("--uid=0 job.sh", "dibs does not support --uid"),
        ("--deadline=2001-01-01 job.sh", "is in the past"),
        ("missing.sh", "cannot read missing.sh"),
        ("/dev/null", "the script is empty"),
    ],
)
def test_a_refusal_names_its_cause(sbatch, line, words):
    assert words in sbatch(line, status=1).stderr


def test_partitions_follow_a_reload_and_an_account_is_a_group(twins, sbatch):
    with twins.http() as http:
        config = twins.home / "config.toml"
        config.write_text('default_partition = "one"\npartitions = { one = "rack1", two = ["rack2"] }\n')
        try:
            twins.dibs("server", "reload")
            http.patch("/v1/groups/lab", json={"members": [http.get("/v1/whoami").json()["user"]]})
            done = sbatch("-W -p two -A Lab --wrap 'echo $SLURM_JOB_PARTITION $DIBS_WORKER'")
            assert (job := queued(twins, done)).logs() == "two node2\n" and not done.stderr
            assert http.get(f"/v1/jobs/{job.id}").json()["group"] == "lab"
            said = sbatch("--test-only -A other job.sh").stderr
            assert re.search(r"require: +rack1", said) and "the site has no group 'other'" in said
            assert "no partition 'gpu'" in sbatch("-p gpu job.sh", status=1).stderr
        finally:
            config.unlink()
            http.delete("/v1/groups/lab")
            twins.dibs("server", "reload")


@pytest.mark.soak
def test_it_prints_and_exits_as_slurms_own_does(slurm, sbatch):
    lines = [
        *("job.sh", "--parsable job.sh a", "-Q job.sh", "--test-only job.sh", "--wrap true job.sh"),
        *("-W --wrap 'exit 3'", "-W -a 1-3 --wrap 'exit $SLURM_ARRAY_TASK_ID'", "missing.sh", "/dev/null"),
        *("-H -b now+1hour job.sh", "-H -b teatime job.sh", "-b soon job.sh", "-H -b 12/31 job.sh"),
        *("-H --deadline=now+1day job.sh", "--deadline=2001-01-01 job.sh"),
        *("-H --exclusive=user job.sh", "--exclusive=some job.sh"),
    ]

    def outcome(done):
        # For some bad values Slurm exits with 255, and dibs always with 1.
        return 1 if done.returncode == 255 else done.returncode, re.sub(r"\d+", "N", done.stdout)

    theirs = {line: outcome(slurm.run("sbatch", *shlex.split(line), status=None)) for line in lines}
    slurm.cancel_all()
    assert {line: outcome(sbatch(line, status=None)) for line in lines} == theirs

"""`dibs rerun`, and what a copy keeps of its original."""

import asyncio
import os
import subprocess
from pathlib import Path

import pytest

from dibs import AsyncClient, InvalidError
from dibs.cli.commands.jobs.rerun import rerun
from dibs.model.jobs import options


def printed(job):
    assert job.wait().state == "succeeded", job.info
    return job.logs().split()


def test_rerun_takes_every_job_option():
    assert {one.name for one in rerun.params} >= {one.name for one in options.GIVEN_BY_USERS}


def test_a_copy_has_the_originals_environment_folder_and_present_needs(shared, monkeypatch, tmp_path):
    monkeypatch.setenv("INHERITED", "then")
    script = "echo ${INHERITED:-none} ${A:-none} $B $DIBS_CPU $PWD"
    job = shared.sh(script, env={"A": 1, "B": 2}, key="copied", hold=True, at="+1h", time="1h", retries=2)
    job.update(cpu=2, time="2h")
    monkeypatch.setenv("INHERITED", "now")
    (other := tmp_path / "other").mkdir()
    monkeypatch.chdir(other)
    done = shared.dibs("rerun", job.id, "--env", "B=3", "--name", "x", "--name", "second")
    assert f"the copy runs in {tmp_path}," in done.stderr and "--name is given 2 times" in done.stderr
    copy = shared.client.job(done.stdout.strip())
    assert printed(copy) == ["then", "1", "3", "2", str(tmp_path)]
    assert (copy.name, copy.info["time_s"], copy.info["at"]) == ("second", 7200, None)
    assert printed(copy.rerun(fresh_env=True, cwd=".", cpu=1)) == ["now", "1", "3", "1", str(other)]
    assert printed(copy.rerun(clean_env=True, without="env", env={"B": 4}))[:3] == ["none", "none", "4"]
    assert printed(copy.rerun("echo $A | cat")) == ["1"] and printed(
        copy.rerun(["echo", "$A"], shell=False)
    ) == ["$A"]
    with shared.http() as http:
        assert "then" not in http.get(f"/v1/jobs/{job.id}/spec").text
    assert "unexpected extra argument" in shared.dibs("rerun", job.id, copy.id, status=2).stderr


def test_a_copy_has_options_that_rerun_knows_nothing_about(shared):
    given = {"mem": "64MiB", "mem_up_to": "1GiB", "requeue_on": 3, "log_file": "{job}.txt", "tty": True}
    copy = shared.sh("[ -t 1 ] && echo terminal || echo pipe", hold=True, **given).rerun()
    assert printed(copy) == Path(f"{copy.id}.txt").read_text().split() == ["terminal"]
    assert (copy.info["mem_up_to"], len(copy.info["requeue_on"])) == (2**30, 1)
    assert printed(copy.rerun(without=["--tty", "log-file"])) == ["pipe"]


def test_a_copy_of_one_task_keeps_its_index_and_values(shared):
    Path("sheet.csv").write_text('a,b\n1,x\n2,"y,z"\n')
    for tasks, value, second in (
        ({"array": "1-4:1"}, "{}", "2"),
        ({"each_line": ["p", "q"]}, "{}", "q"),
        ({"each_row": "sheet.csv"}, "{b}", "y,z"),
        ({"grid": {"lr": "1e-3,1e-4", "bs": [32]}}, "{lr}/{bs}", "1e-4/32"),
    ):
        job = shared.sh("echo $DIBS_TASK_INDEX $V", env={"V": value}, **tasks)
        task = shared.client.job(f"{job.id}.2")
        assert printed(task.rerun().rerun()) == ["2", second] and printed(job.rerun()) == printed(job)
    assert printed(job.rerun(grid={"bs": [8]})) == ["1", "1e-3/8", "2", "1e-4/8"]
    assert printed(job.rerun(array="5", env={"V": "{}"})) == ["5", "5"]


def test_a_copy_has_the_originals_files_until_they_are_given_again(shared):
    subprocess.run(
        "git init -q . && echo old > code && echo old > data && echo data > .gitignore",
        shell=True,
        check=True,
    )
    job = shared.client.submit("cat code data", snapshot=True, input="data", cache=True).wait()
    for name in ("code", "data"):
        Path(name).write_text("new")
    done = shared.dibs("rerun", job.id)
    assert "did not run, since --cache" in done.stderr and "--snapshot takes a new one" in done.stderr
    again = job.rerun(cache=False)
    assert printed(again) == ["old", "old"] and not again.info["cached"]
    assert printed(job.rerun(input="data")) == ["old", "new"]
    assert printed(job.rerun(snapshot=True)) == ["newold"]


def test_an_ended_lease_or_a_failed_dependency_does_not_end_a_copy_in_silence(shared):
    client = shared.client
    with client.lease() as lease:
        inside = lease.submit("echo ran")
        assert inside.rerun().wait().info["lease"] == lease.id

    async def copied():
        async with AsyncClient(shared.home) as waiting:
            return (await (await waiting.job(inside.id)).rerun()).id

    assert printed(client.job(asyncio.run(copied()))) == ["ran"]
    failed = client.submit("false")
    later = client.submit("echo later", after=failed).wait()
    with pytest.raises(InvalidError, match=f"--after: job {failed.id} did not succeed"):
        later.rerun()
    assert (
        printed(later.rerun(after=failed.rerun("true"))) == printed(later.rerun(without="after")) == ["later"]
    )
    with pytest.raises(InvalidError, match="--after: the id is empty"):
        later.rerun(after="")
    with pytest.raises(InvalidError, match="--after: the id is empty"):
        client.submit("true", after="")
    first = client.submit("true", array="1-2")
    paired = client.submit("echo {}", array="1-2", after_each=first).wait()
    assert printed(paired.tasks()[1].rerun()) == ["2"]


def test_a_copy_of_a_batch_script_takes_arguments_and_other_indices(shared):
    Path("job.sh").write_text(
        "#!/bin/sh\n#SBATCH -a 1-2 -o out-%a\necho {} $SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT $@\n"
    )
    job = shared.client.job(shared.submit("--sbatch", "job.sh", "--", "first")).wait()
    os.remove("job.sh")
    job.tasks()[1].rerun(["{}"]).wait()
    job.rerun(array="7").wait()
    assert [Path(f"out-{n}").read_text() for n in (1, 2, 7)] == [
        "{} 1/2 first\n",
        "{} 2/2 {}\n",
        "{} 7/1 first\n",
    ]
    with pytest.raises(InvalidError, match="--nodes cannot be changed in a copy of a batch script"):
        job.rerun(nodes=2)


def test_a_new_require_keeps_the_conditions_of_the_image_and_the_kind(cold):
    cold.dibs("config", "set", "kinds.seal.require", '["rack=b"]')
    client = cold.start("--label", "rack=b", "--label", "os=new").client
    given = {"kind": "seal", "require": "os=old", "wait_for_worker": True, "at": "+1h"}
    job = client.submit("true", image="busybox", **given)
    kept = set(job.info["require"]) - {"os=old"}
    assert len(kept) == 2
    assert set(job.update(require="os=new", wait_for_worker=True).info["require"]) == kept | {"os=new"}
    assert set(job.rerun(require="os=copy", at="+1h").info["require"]) == kept | {"os=copy"}
    job = client.submit("true", **given).cancel()
    with pytest.raises(InvalidError, match="use dibs rerun with --wait-for-worker"):
        job.retry(require="os=other")
    assert set(job.retry(require="os=new").info["require"]) == {"rack=b", "os=new"}

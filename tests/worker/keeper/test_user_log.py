"""`--log-file` copies the output to the user's file, and only where the job itself could write."""

import os
from pathlib import Path

import pytest

from dibs import InvalidError
from dibs.model.protocol.worker_messages import Start
from dibs.worker.keeper.job_process import SpawnError
from dibs.worker.keeper.protocol import Launch, Sandbox
from dibs.worker.keeper.user_log import UserLog
from dibs.worker.users import accounts


def user_log(path, sandbox=None, account=None, cwd=None):
    start = Start((1, 0, 1), (), [], cwd or os.getcwd(), b"", {}, 0o027, 0, log_file=path)
    return UserLog(Launch(start, "", sandbox=sandbox), account)


def test_every_attempt_and_its_prepare_step_append_both_streams_to_a_file_named_by_placeholders(shared):
    Path("rows.csv").write_text("size\n10\n20\n")
    script = "echo out$DIBS_ATTEMPT; sleep 0.02; echo err >&2; [ {size}$DIBS_ATTEMPT != 101 ]"
    job = shared.sh(
        script,
        each_row="rows.csv",
        retries=1,
        name="a/b",
        prepare="echo ready",
        log_file="{job}/{name}-{task}-{size}",
    ).wait()
    assert {path.name: path.read_text() for path in Path(job.id).iterdir()} == {
        "a_b-1-10": "ready\nout1\nerr\nready\nout2\nerr\n",
        "a_b-2-20": "ready\nout1\nerr\n",
    }
    assert job.logs() == "ready\nout2\nready\nout1\n"
    shared.sh("echo private", input="rows.csv", log_file="{attempt}.log").wait()
    assert Path("1.log").read_text() == "private\n"


def test_a_file_that_cannot_be_opened_keeps_the_job_from_running(shared):
    job = shared.sh("touch ran", log_file=".").wait()
    assert "cannot write the log file" in job.info["detail"] and not Path("ran").exists()
    for options in ({"log_file": "logs/"}, {"log_file": "x" * 5000}, {"log_file": "x", "cache": True}):
        with pytest.raises(InvalidError, match="--log-file"):
            shared.sh("true", **options)


def test_habits_from_slurm_are_pointed_the_right_way(shared):
    done = shared.dibs("run", "--output", "train.log", "--log-file", "%j-{jbo}", "true", status=125)
    assert "use --log-file train.log" in done.stderr and "train.log; to save what a job prints" in done.stderr
    assert "write {job}" in done.stderr and "did you mean 'job'" in done.stderr


def test_the_file_is_never_where_the_sandbox_keeps_a_job_from_writing(tmp_path):
    for folder in ("hidden", "code"):
        Path(folder).mkdir()
    Path("link").symlink_to("hidden/token")
    Path("way").symlink_to("hidden")
    os.mkfifo("pipe")
    sandbox = Sandbox("bwrap", [f"{tmp_path}/hidden"], [f"{tmp_path}/code"])
    for path in (
        "hidden/x",
        "code/new/x.py",
        "link",
        "way/x",
        "other/../hidden/x",
        "pipe",
        "/dev/shm/dibs-test",
    ):
        with pytest.raises(SpawnError):
            user_log(path, sandbox)
    with pytest.raises(SpawnError):
        user_log("x", cwd=f"{tmp_path}/missing")
    assert [*Path("hidden").iterdir(), *Path("code").iterdir()] == [] and not Path("missing").exists()
    assert user_log("new/x", sandbox).close() is None and Path("new/x").stat().st_mode & 0o777 == 0o640


@pytest.mark.skipif(os.getuid() != 0, reason="it needs root")
def test_a_root_keeper_writes_as_the_jobs_account_and_a_full_disk_is_reported(open_folder, small_disk):
    nobody = accounts.named("nobody")
    (open_folder / "roots").write_text("kept")
    with pytest.raises(SpawnError, match="Permission denied"):
        user_log(f"{open_folder}/roots", account=nobody)
    assert user_log(f"{open_folder}/a/b", account=nobody).close() is None
    assert (open_folder / "a/b").owner() == (open_folder / "a").owner() == "nobody" and os.geteuid() == 0
    small_disk(Path("small").absolute(), "64k")
    log = user_log("small/log")
    log.write(bytes(2**17))
    assert log.close().endswith("small/log is incomplete: No space left on device")


@pytest.mark.soak
def test_a_job_goes_on_when_its_file_is_full_and_says_so(shared, small_disk):
    small_disk(Path("small").absolute(), "64k")
    done = shared.dibs("run", "--log-file", "small/log", "seq", 100_000)
    assert done.stdout.endswith("\n100000\n") and "small/log is incomplete" in done.stderr
    shown = shared.dibs("show", shared.client.jobs(all=True)[-1].id).stdout
    assert "is incomplete: No space" in shown and " small/log\n" in shown

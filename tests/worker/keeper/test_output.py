"""A job's output is neither lost nor garbled, whatever it or the disk does."""

import os
import signal
import subprocess
import sys
import time
from itertools import count
from pathlib import Path

import pytest

from dibs.model.protocol.worker_messages import Start
from dibs.model.records import Outcome
from dibs.model.states import Reason
from dibs.system import clock
from dibs.system.capped_logs import PIECE
from dibs.worker.keeper.log_files import LogFiles
from tests.support.live_site import gate, until


def in_order(folder, job):
    """The pieces of a job's output, each with its time and stream."""
    logs = [Path(folder, job.id, f"0.1.{name}").read_bytes() for name in ("stdout", "stderr", "times")]
    pieces, ends = [], [len(logs[0]), len(logs[1])]
    for at, place in reversed(list(PIECE.iter_unpack(logs[2]))):
        offset, stream = divmod(place, 2)
        pieces.insert(0, (at, stream, logs[stream][offset : ends[stream]].decode()))
        ends[stream] = offset
    return pieces


def test_writing_to_dev_stdout_or_stderr_erases_nothing(shared):
    job = shared.sh(
        "echo 1; echo 2 >&2; echo 3 > /dev/stdout; echo 4 > /dev/stderr; echo 5; echo 6 >&2"
    ).wait()
    assert (job.logs(), shared.dibs("logs", job.id, "--stderr").stdout) == ("1\n3\n5\n", "2\n4\n6\n")


def test_a_silent_job_has_no_files_and_an_empty_log(shared):
    job = shared.sh("true").wait()
    assert job.logs() == "" and not (shared.home / "logs" / job.id).exists()


def test_a_silent_job_does_not_show_what_a_job_of_its_id_left_before_a_restore(shared):
    job = shared.sh("true", hold=True)
    (shared.home / "logs" / job.id).mkdir()
    (shared.home / "logs" / job.id / "0.1.stdout").write_text("stale")
    assert job.unhold().wait().logs() == ""


def test_all_that_a_job_left_in_an_enlarged_pipe_is_stored(shared):
    code = (
        "import fcntl, os; fcntl.fcntl(1, fcntl.F_SETPIPE_SZ, 2**20); os.write(1, b'x' * 2**20); os._exit(0)"
    )
    assert len(shared.client.submit([sys.executable, "-c", code]).wait().logs()) == 2**20


def test_the_time_of_each_piece_is_kept_and_copied_to_the_server(fleet):
    server, _ = fleet.server(), fleet.worker("a")
    began = time.time() * 1000 - 1
    job = server.sh(
        f"echo one >&2; {gate('go')}; echo two; {gate('on')}; echo three >&2", prepare="echo ready"
    )
    until(lambda: server.dibs("logs", job.id, "--stderr").stdout)
    Path("go").touch()
    until(lambda: "two" in job.logs())
    Path("on").touch()
    job.wait()
    copies = server.home / "copies"
    until(lambda: (path := copies / job.id / "0.1.times").exists() and path.stat().st_size == 4 * PIECE.size)
    times, *rest = zip(*in_order(copies, job), strict=True)
    assert rest == [(0, 1, 0, 1), ("ready\n", "one\n", "two\n", "three\n")]
    assert [began, *times] == sorted([began, *times]) and times[-1] <= time.time() * 1000


def test_the_first_piece_is_noted_once_there_is_a_second(shared):
    job = shared.sh(f"echo one >&2; {gate('go')}; echo two")
    until(lambda: job.logs(stderr=True))
    Path("go").touch()
    assert [piece[1:] for piece in in_order(shared.home / "logs", job.wait())] == [(1, "one\n"), (0, "two\n")]


def test_run_shows_lines_as_python_prints_them(shared, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    running = shared.spawn("run", sys.executable, "-c", "import time; print('epoch 1'); time.sleep(300)")
    assert running.stdout.readline() == b"epoch 1\n"
    assert shared.dibs("run", "--env", "PYTHONUNBUFFERED=", "printenv", "PYTHONUNBUFFERED").stdout == "\n"
    assert shared.dibs("run", "--cache", "printenv", "PYTHONUNBUFFERED").stdout == "1\n"
    assert shared.sh("echo ${PYTHONUNBUFFERED-unset}").wait().logs() == "unset\n"


def interruptible(site, script):
    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    running = site.spawn("run", "--grace", "2m", "--shell", script, preexec_fn=as_in_a_terminal)
    assert running.stdout.readline() == b"begun\n"
    running.send_signal(signal.SIGINT)
    return running


def test_after_ctrl_c_run_shows_what_the_job_prints_while_it_stops(shared):
    running = interruptible(shared, "trap 'echo saved; exit 1' TERM; echo begun; sleep 300 & wait")
    assert running.communicate()[0] == b"saved\n" and running.returncode == 130


def test_a_second_ctrl_c_does_not_wait_for_the_job(shared):
    running = interruptible(shared, f"trap 'echo saving' TERM; echo begun; {gate('go')}")
    assert running.stdout.readline() == b"saving\n"
    running.send_signal(signal.SIGINT)
    assert running.wait() == 130
    Path("go").touch()


def test_term_ends_a_run_whose_output_nobody_reads(shared):
    running = shared.spawn("run", "--shell", "seq 200000; touch printed; sleep 300")
    until(Path("printed").exists)
    assert running.stdout.readline() == b"1\n"
    running.terminate()
    assert running.wait(30) == 143


@pytest.mark.soak
def test_a_suspended_run_is_told_why_its_job_was_cancelled(cold):
    running = cold.start("--client-timeout", "2s").spawn("run", "--shell", "echo begun; sleep 300")
    assert running.stdout.readline() == b"begun\n"
    running.send_signal(signal.SIGSTOP)
    cold.client.job("1").wait()
    running.send_signal(signal.SIGCONT)
    assert b"was cancelled: its client was silent for 2s" in running.communicate()[1]


def test_a_job_that_a_slow_disk_has_held_up_until_its_limit_is_told_so(monkeypatch):
    monkeypatch.setattr(clock, "steady", count(0, 90_000).__next__)
    logs = LogFiles(".", Start((1, 0, 1), (), [], "/", b"", {}, 0, 0), attached=False)
    logs.add(0, b"slowly")
    outcome = logs.close(Outcome(0, Reason.TIMEOUT, detail="too long"), stopped=False)
    assert outcome.detail == "too long; it spent 1m30s waiting for its output to be stored"
    assert Path("1/0.1.stdout").read_text() == "slowly"


def test_a_job_whose_log_can_grow_no_more_is_ended_and_told_why(cold):
    unprivileged = ("setpriv", "--bounding-set", "-sys_resource") * (os.geteuid() == 0)
    cold.prefix = ("prlimit", "--fsize=8000000", *unprivileged)
    job = cold.start().sh("exec yes").wait(timeout=30)
    assert job.reason == "output" and "largest size" in job.info["detail"]


def fill(folder):
    subprocess.run(["dd", "if=/dev/zero", f"of={folder}/ballast", "bs=64k"], capture_output=True, check=False)
    return Path(folder, "ballast")


@pytest.fixture
def small_logs(small_disk, cold):
    cold.home.mkdir()
    small_disk(cold.home / "logs", "32m")
    return cold.start("--cpu", "4")


def test_on_a_full_disk_jobs_wait_and_say_so_and_lose_nothing(small_logs):
    site, numbers = small_logs, "".join(f"{number}\n" for number in range(1, 100_001))
    running = site.spawn("run", "--shell", f"touch a; {gate('go')}; seq 100000")
    ended = site.sh(f"touch b; {gate('go')}; echo last words")
    with site.client.executor() as pool:
        script = f"touch c; {gate('go')}; seq 100000"
        call = pool.submit(subprocess.call, script, shell=True)
        until(lambda: all(Path(name).exists() for name in "abc"))
        ballast = fill(site.home / "logs")
        Path("go").touch()
        assert b"cannot store its output: No space left on device" in running.stderr.readline()
        until(lambda: "cannot store its output" in (ended.refresh().info["why"] or ""))
        assert ended.state == "running" and not call.done()
        ballast.unlink()
        assert running.communicate()[0].decode() == numbers and running.returncode == 0
        assert (ended.wait().state, ended.logs()) == ("succeeded", "last words\n")
        assert call.result() == 0 and site.client.job(call.id).logs() == numbers


def test_output_that_a_full_disk_never_takes_is_reported_lost(small_logs):
    cancelled, late = (small_logs.sh(f"touch {name}; {gate('go')}; echo lost", time="1h") for name in "ab")
    until(lambda: Path("a").exists() and Path("b").exists())
    fill(small_logs.home / "logs")
    Path("go").touch()
    until(lambda: cancelled.refresh().info["why"] and late.refresh().info["why"])
    assert (cancelled.cancel().wait().state, late.update(time="1ms").wait().reason) == ("cancelled", "output")
    for job in (cancelled, late):
        assert job.info["detail"] == "the last 5B of its output are lost: No space left on device"


@pytest.mark.soak
def test_cancel_and_prune_work_on_a_full_disk_even_if_the_server_has_to_start(small_disk, cold):
    small_disk(cold.home, "64m")
    cold.start("--cpu", "2").sh("head -c 20M /dev/zero").wait()
    hogs = [cold.sh("exec yes"), cold.sh("touch up; exec sleep 300")]
    until(lambda: hogs[0].refresh().info["why"] and Path("up").exists())
    fill(cold.home)
    assert "disk" in cold.dibs("submit", "--each-line", "-", "true", input="x\n" * 100_000, status=1).stderr
    cold.dibs("cancel", hogs[0].id)
    assert hogs[0].wait().state == "cancelled"
    cold.dibs("server", "stop")
    fill(cold.home)
    assert cold.json("prune") == {"count": 2}
    assert hogs[1].cancel().wait().state == "cancelled" and cold.dibs("run", "echo", "hi").stdout == "hi\n"

"""`dibs exec`, and `exec` in the Python clients."""

import asyncio
import copy
import os
import shlex
import signal
import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import psutil
import pytest

from dibs import AsyncClient, BusyError, DibsError, InvalidError, WaitTimeoutError
from tests.support.live_site import alive, gate, pid_in, until
from tests.support.terminal import Terminal
from tests.support.tunnels import running

STUBBORN = "trap '' TERM HUP; echo $$ > {}; while :; do sleep 0.05; done"


def test_a_command_has_the_jobs_folder_environment_gpus_and_limits_and_clean_streams(shared):
    Path("there").mkdir()
    options = ("--cwd", "there", "--env", "A=b", "--gpu", "1")
    limited = copy.copy(shared)
    limited.prefix = ("prlimit", "--nofile=300:", "nice", "-n", "3")
    job = running(shared.client.job(limited.submit(*options, "--shell", f"echo own; {gate('go')}")))
    script = "echo $PWD $A $DIBS_JOB_ID $CUDA_VISIBLE_DEVICES $(ulimit -n) $(nice) >&2; cat; exit 7"
    data = os.urandom(3 * 2**20)
    done = shared.dibs("exec", job.id, "--", "sh", "-c", script, input=data, text=False, status=7)
    assert done.stdout == data
    assert done.stderr.decode().split() == [
        f"{os.getcwd()}/there",
        "b",
        job.id,
        "0",
        "300",
        f"{os.nice(0) + 3}",
    ]
    assert job.exec([b"printf", b"\xff%s", "é"]).stdout == b"\xff" + "é".encode()
    assert job.exec("kill -9 $$", shell=True).returncode == 137
    missing = job.exec("no-such-command")
    assert (missing.returncode, missing.stderr) == (127, b"dibs: command not found: no-such-command\n")
    assert job.exec("head -c 1", input=bytes(8 * 2**20)).stdout == b"\0"
    with pytest.raises(InvalidError, match="larger than 128 KiB"):
        job.exec(["echo", "x" * 2**17])
    Path("there/go").touch()
    assert job.wait().state == "succeeded" and job.logs() == "own\n"
    assert "has ended: its state is succeeded" in shared.dibs("exec", job.id, "true", status=125).stderr


def test_guests_outlast_their_command_but_not_the_job_and_leave_its_result_alone(shared):
    job = running(shared.sh(gate("go"), grace="10m"))
    assert job.exec(["sh", "-c", 'sh -c "$0" &', STUBBORN.format("left")]).returncode == 0
    inside = shared.spawn("exec", job.id, "sh", "-c", STUBBORN.format("stays"), stdin=subprocess.DEVNULL)
    pids = [pid_in("left"), pid_in("stays")]
    assert all(map(alive, pids))
    Path("go").touch()
    assert job.wait(60).state == "succeeded" and not any(map(alive, pids))
    assert inside.wait() == 125 and f"job {job.id}: it has ended" in inside.stderr.read().decode()


def test_a_command_that_takes_the_job_over_its_memory_is_killed_in_its_place(shared):
    os.mkfifo("go")
    job = running(shared.client.submit("cat go", mem="50MiB"))  # Nothing of the job's own runs meanwhile.
    until(lambda: shared.json("stats", job.id)[0]["sampled_at"])
    with pytest.raises(DibsError, match="over its memory limit"):
        job.exec([sys.executable, "-c", "import time; kept = b'x' * 80_000_000; time.sleep(30)"])
    Path("go").write_text("")
    assert job.wait().state == "succeeded"


def test_output_for_a_closed_stream_is_not_sent_to_a_connection_that_takes_its_number(shared):
    job = running(shared.client.submit("sleep 100"))
    for fd, status in ((1, 125), (2, 0)):
        closed = {"preexec_fn": partial(os.close, fd), "input": "", "status": status}
        done = shared.dibs("exec", job.id, "sh", "-c", "echo out; echo err >&2", **closed)
        assert "Bad file descriptor" in done.stderr if fd == 1 else done.stdout == "out\n"
    job.cancel()


def test_tasks_are_named_by_index_and_only_running_ones_can_be_entered(shared):
    array = shared.client.submit("sleep 100", array="4-6", max_running=2)
    until(lambda: len(array.tasks(state="running")) == 2)
    with pytest.raises(InvalidError, match=f"2 running tasks.*{array.id}.4, {array.id}.5"):
        array.exec("true")
    with pytest.raises(BusyError, match="is not running"):
        shared.client.job(f"{array.id}.6").exec("true")

    async def from_asyncio():
        async with AsyncClient(shared.home) as client:
            task = await client.job(f"{array.id}.5")
            blocking = shared.client.job(f"{array.id}.4").exec("printenv DIBS_TASK_INDEX")
            return blocking.stdout, (
                await task.exec("echo $DIBS_TASK_INDEX; cat", shell=True, input="é")
            ).stdout

    assert asyncio.run(from_asyncio()) == (b"4\n", "5\né".encode())


def test_an_idle_lease_is_entered_whole_and_is_free_again_when_the_last_guest_has_gone(shared):
    with shared.client.lease(cpu=2, gpu=2) as lease:
        script = f"echo $PWD $DIBS_CPU $CUDA_VISIBLE_DEVICES; echo $DIBS_JOB_ID > id; ({gate('go')}) &"
        workspace = Path(lease.info["workspace"])
        assert lease.exec(script, shell=True).stdout.decode().split() == [str(workspace), "2", "0,1"]
        placeholder = (workspace / "id").read_text()
        assert placeholder.strip() != lease.id
        assert lease.exec("echo $DIBS_JOB_ID; touch go", shell=True).stdout.decode() == placeholder
        assert shared.client.job(placeholder).wait(60).state == "succeeded"
        job = running(lease.submit("sleep 100", gpu=1))
        assert lease.exec("printenv DIBS_JOB_ID").stdout.decode().strip() == job.id
        running(lease.submit("sleep 100"))
        with pytest.raises(InvalidError, match="2 running tasks"):
            lease.exec("true")
    with pytest.raises(InvalidError, match="is not active"):
        lease.exec("true")


@pytest.mark.soak
def test_a_job_that_is_only_waiting_for_its_stragglers_refuses_guests(shared):
    job = shared.sh(
        f"echo $$ > main; sh -c {shlex.quote(STUBBORN.format('left'))} & {gate('left')}", grace="40s"
    )
    until(lambda: not alive(pid_in("main")))
    with pytest.raises(BusyError, match="it has ended"):
        job.exec("true")
    job.cancel(force=True)


@pytest.mark.soak
def test_a_timeout_hangs_up_on_the_command(shared):
    job = running(shared.client.submit("sleep 100"))
    with pytest.raises(WaitTimeoutError):
        job.exec("echo $$ > pid; exec sleep 100", shell=True, timeout=3)
    until(lambda: not alive(pid_in("pid")))
    assert job.refresh().state == "running"


@pytest.mark.soak
def test_a_side_that_does_not_read_holds_the_other_back_and_a_client_that_dies_is_noticed(site):
    job = running(site.client.submit("sleep 100"))
    dibs = [psutil.Process(pid) for pid in (site.server_pid, site.worker_pid)]
    before = sum(one.memory_info().rss for one in dibs)
    with open("/dev/zero") as endless:
        client = site.spawn("exec", job.id, "sh", "-c", "echo $$ > pid; exec yes", stdin=endless)
    writer, written = psutil.Process(pid_in("pid")), [-1]

    def has_stopped_writing():
        written.append(writer.io_counters().write_chars)
        return len(written) > 20 and written[-1] == written[-15] > 2**16

    until(has_stopped_writing)
    assert written[-1] < 20e6 and psutil.Process(client.pid).io_counters().read_chars < 40e6
    assert sum(one.memory_info().rss for one in dibs) - before < 30e6
    client.send_signal(signal.SIGINT)
    assert client.wait(30) == 130
    until(lambda: not alive(writer.pid))
    with open("/dev/zero") as endless:
        client = site.spawn("exec", job.id, "sh", "-c", "echo $$ > quiet; exec sleep 100", stdin=endless)
    quiet = pid_in("quiet")
    until(lambda: psutil.Process(quiet).parent().io_counters().write_chars > 2**16)
    client.kill()
    until(lambda: not alive(quiet))


@pytest.mark.soak
def test_a_function_call_can_be_entered_and_its_guests_end_with_it(site):
    with site.client.executor() as executor:
        future = executor.submit(os.system, gate("go"))
        (job,) = until(lambda: site.client.jobs(state="running"))
        job.exec(["sh", "-c", 'sh -c "$0" &', STUBBORN.format("left")])
        left = pid_in("left")
        Path("go").touch()
        assert future.result(60) == 0 and not alive(left)
        assert executor.submit(abs, -1).result(60) == 1


def test_at_a_terminal_the_shell_gets_keys_sizes_and_ctrl_c(shared):
    job = running(shared.client.submit("sleep 100", env={"SHELL": "/bin/sh", "PS1": "inside> "}))
    with closing(Terminal(shared)) as terminal:
        terminal.type(f"dibs exec {job.id}; echo status $?")
        terminal.expect("inside>")
        terminal.type("stty size")
        terminal.expect("40 120")
        terminal.tmux("resize-window", "-x", "90", "-y", "30")
        terminal.type("until [ \"$(stty size)\" = '30 90' ]; do sleep 0.02; done; echo re''sized; sleep 100")
        terminal.expect("resized")
        terminal.type("", "C-c")
        terminal.type("exit 5")
        terminal.expect("status 5")
    assert job.refresh().state == "running"

"""An unexpected error is logged, and ends its attempt with a cause."""

import os
import signal
import socket
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from dibs.system import daemon
from tests.support.live_site import alive, until

SABOTAGE = """
import sys
if {process!r} in sys.orig_argv:
    import {module} as module
    sound = module.{name}
    def broken(*arguments, **options):
        if __import__("os").path.exists({switch!r}):
            raise ZeroDivisionError("surprise")
        return sound(*arguments, **options)
    module.{name} = broken
"""
SLOW_START = """
import os, sys, time
if "dibs.server" in sys.orig_argv:
    import uvloop
    run = uvloop.run
    def late(main):
        while not os.path.exists({gate!r}):
            time.sleep(0.02)
        run(main)
    uvloop.run = late
"""


@pytest.fixture
def sabotaged(cold):
    """Starts a site in which a function raises for as long as the file `broken` exists."""

    def start(process, module, name):
        Path("patch").mkdir()
        code = SABOTAGE.format(
            process=f"dibs.{process}", module=module, name=name, switch=os.path.abspath("broken")
        )
        Path("patch/sitecustomize.py").write_text(code)
        cold.start(env={"PYTHONPATH": os.path.abspath("patch")})
        Path("in").touch()
        Path("broken").touch()
        return cold

    yield start
    log = (cold.home / "server.log").read_text()
    assert "ZeroDivisionError: surprise" in log
    cold.dibs("server", "stop", "--cancel-jobs")
    (cold.home / "server.log").unlink()


@pytest.mark.parametrize(
    ("process", "module", "name", "options"),
    [
        ("server", "dibs.model.jobs.program", "Program.task_stdin", {}),
        ("server", "dibs.model.file_trees", "compose", {"cache": True}),
        ("worker", "os", "posix_spawn", {}),
        ("worker", "dibs.worker.files.transfer", "FileTransfer.lay_out", {"input": "in"}),
        ("worker", "dibs.worker.files.transfer", "FileTransfer.collect", {"output": "in"}),
        ("worker.keeper", "dibs.worker.keeper.job_process", "JobProcess.make_workspace", {}),
        ("worker.keeper", "os", "posix_spawn", {}),
    ],
)
def test_the_job_fails_with_the_cause_and_the_next_one_runs(sabotaged, process, module, name, options):
    site = sabotaged(process, module, name)
    job = site.sh("true", **options).wait(timeout=30)
    assert job.state == "failed" and "ZeroDivisionError('surprise')" in job.info["detail"]
    Path("broken").unlink()
    assert site.sh("true", **options).wait(timeout=30).state == "succeeded"


@pytest.mark.soak
def test_a_job_fails_where_no_keeper_can_start_and_doctor_says_so(sabotaged):
    site = sabotaged("worker.keeper", "dibs.worker.machine.linux", "become_subreaper")
    doctor = site.spawn("doctor")
    assert "a keeper died before it could begin" in site.dibs("run", "true", status=125).stderr
    assert b"problem  jobs" in doctor.communicate()[0] and doctor.returncode == 1


@pytest.mark.soak
def test_doctor_runs_a_job_even_where_no_server_is_running(sabotaged):
    site = sabotaged("worker", "os", "posix_spawn")
    site.dibs("run", "true", status=125)
    site.dibs("server", "stop")
    done = site.dibs("doctor", env={"PYTHONPATH": os.path.abspath("patch")}, status=1)
    assert "on a temporary server" in done.stdout and "surprise" in done.stdout


def test_a_listener_that_fails_neither_fails_a_committed_request_nor_holds_it_up(sabotaged):
    site = sabotaged("server", "dibs.server.engine.watchers", "Watchers.notify")
    job = site.sh("echo ran >> ledger")
    until(lambda: job.refresh().state == "succeeded")
    Path("broken").unlink()
    assert Path("ledger").read_text() == "ran\n"


def test_waiting_clients_cannot_lock_others_out(cold):
    cold.prefix = ("prlimit", "--nofile=64:128")
    job = cold.start().sh("true", hold=True)
    body = b'{"ids":["%s"]}' % job.id.encode()
    request = b"POST /v1/jobs/watch HTTP/1.1\r\nhost: dibs\r\ncontent-length: %d\r\n\r\n%s" % (
        len(body),
        body,
    )
    with ExitStack() as stack:
        waiting = 0
        while True:
            client = stack.enter_context(socket.socket(socket.AF_UNIX))
            client.connect("home/api.sock")
            client.sendall(request)
            if not client.recv(4096).startswith(b"HTTP/1.1 200"):
                break
            waiting += 1
        assert 64 < waiting < 128 and "128 open files" in cold.dibs("wait", job.id, status=1).stderr
        cold.dibs("cancel", job.id)
    assert "128 open files" in (cold.home / "server.log").read_text()


@pytest.mark.soak
def test_a_frozen_server_can_be_stopped(site):
    os.kill(pid := site.server_pid, signal.SIGSTOP)
    assert "does not answer" in site.dibs("server", "stop").stderr
    until(lambda: not alive(pid))


def test_a_process_that_does_not_end_is_killed_and_not_waited_for_for_ever(monkeypatch):
    sent, seconds = [], iter(range(1000))
    monkeypatch.setattr(os, "kill", lambda pid, number: sent.append(number))
    monkeypatch.setattr(time, "monotonic", lambda: 5 * next(seconds))
    with pytest.raises(daemon.DibsError, match="does not end"):
        daemon.await_exit(1234, lambda: True)
    assert set(sent) == {signal.SIGKILL}


def test_a_command_waits_for_a_server_that_something_else_is_starting(cold):
    Path("patch").mkdir()
    Path("patch/sitecustomize.py").write_text(SLOW_START.format(gate=os.path.abspath("go")))
    cold.env["PYTHONPATH"] = os.path.abspath("patch")
    server = cold.spawn("server", "start", "--foreground", "--listen", "127.0.0.1:0")
    until(lambda: daemon.holder(str(cold.home / "server.lock")))
    running = cold.spawn("run", "echo", "served")
    until((cold.home / "start.lock").exists)
    Path("go").touch()
    assert running.communicate()[0] == b"served\n" and cold.server_pid == server.pid

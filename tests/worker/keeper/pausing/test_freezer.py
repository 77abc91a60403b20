"""A keeper stops and continues all of a job's processes, and the job cannot tell."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from dibs.model.protocol.worker_messages import Keys, SendSignal, StopAttempt
from dibs.worker.keeper.protocol import Confinement
from tests.support.live_site import gate, pid_in, until
from tests.support.requirements import lacking
from tests.support.tiers import by_tier

STOPPED = {psutil.STATUS_STOPPED}


def status(pid):
    return psutil.Process(pid).status()


def test_processes_that_fork_meanwhile_or_have_left_the_session_stop_and_those_stopped_before_stay_so(keeper):
    keeper.run(
        f"""
        sleep 300 & kill -STOP $!; echo $! > own
        setsid -f sh -c 'echo $$ > away; exec sleep 300'
        for n in 1 2; do while :; do (sleep 0.01 &) ; /bin/true; done & done
        {gate("done")}
        """
    )
    own, away = pid_in("own"), pid_in("away")
    for _ in range(by_tier(test=5, soak=100)):
        assert keeper.pause().paused
        assert keeper.states() == STOPPED
        assert not keeper.resume().paused
        assert [
            one.pid for one in keeper.processes() if one.pid in (own, away) and one.status() in STOPPED
        ] == [own]
    Path("done").touch()
    assert keeper.outcome().reason is None


def test_a_shell_on_a_terminal_keeps_its_command_in_the_foreground(keeper):
    keeper.run("exec bash --norc -i", terminal=(24, 80))
    keeper.send(Keys(keeper.key, b"sh -c 'echo $$ > pid; read word; exit $word'; exit $?\n"))
    pid = pid_in("pid")
    for _ in range(by_tier(test=5, soak=100)):
        assert keeper.pause().paused and status(pid) in STOPPED
        keeper.resume()
    keeper.send(Keys(keeper.key, b"7\n"))
    assert keeper.outcome().exit_code == 7


def test_the_time_limit_and_its_warning_wait_for_the_resume(keeper):
    keeper.run(
        "trap 'touch warned' USR1; echo $$ > pid; while :; do sleep 0.02; done",
        limit_ms=by_tier(test=1000, soak=3000),
        warning=("SIGUSR1", 300),
    )
    limit_s = by_tier(test=1, soak=3)
    keeper.pause()
    time.sleep(limit_s)
    resumed_at, answer = time.time(), keeper.resume()
    assert answer.paused_ms >= 1000 * limit_s
    outcome = keeper.outcome()
    assert (outcome.reason, outcome.detail) == ("timeout", f"it reached its time limit of {limit_s}s")
    assert Path("warned").stat().st_mtime > resumed_at + 0.3


def test_a_paused_job_is_cancelled_with_its_grace_period(keeper):
    keeper.run("trap 'sleep 0.1; touch saved; exit' TERM; echo $$ > pid; sleep 300 & wait")
    pid_in("pid")
    keeper.pause()
    keeper.send(StopAttempt(keeper.key))
    assert keeper.outcome().reason == "cancelled"
    assert Path("saved").exists()


@pytest.mark.soak
def test_a_paused_job_that_somebody_continues_is_stopped_again_and_a_signal_waits(keeper):
    keeper.run("trap 'exit 9' USR1; echo $$ > pid; while :; do sleep 0.02; done")
    pid = pid_in("pid")
    keeper.pause()
    os.kill(pid, signal.SIGCONT)
    until(lambda: keeper.states() == STOPPED)
    for name in ("SIGUSR1", "SIGCONT"):
        keeper.send(SendSignal(keeper.key, name, "first"))
    assert keeper.pause().paused
    assert not keeper.resume().paused
    assert keeper.outcome().exit_code == 9


@pytest.mark.soak
@pytest.mark.parametrize("hides", [False, True])
def test_a_paused_job_that_is_kept_running_is_killed(keeper, hides):
    keeper.run("echo $$ > pid; while :; do :; done")
    pid = pid_in("pid")
    assert keeper.pause().paused
    deadline = time.monotonic() + 30
    with suppress(ProcessLookupError):
        while time.monotonic() < deadline:
            os.kill(pid, signal.SIGCONT)
            time.sleep(0.01)
            if hides:
                os.kill(pid, signal.SIGSTOP)
                time.sleep(0.05)
        pytest.fail("the job still runs")
    outcome = keeper.outcome()
    assert outcome.reason == "signal" and "SIGCONT kept its processes running" in outcome.detail


@pytest.mark.soak
def test_a_paused_job_that_is_continued_keeps_to_its_memory(keeper):
    code = "import os, signal, time; signal.signal(10, lambda *_: [b'x' * 2**27, time.sleep(300)]);"
    code += "open('pid', 'w').write(str(os.getpid())); time.sleep(300)"
    keeper.run([sys.executable, "-c", code], mem=2**26, setup="pauser._WATCH_MS = 300_000")
    pid = pid_in("pid")
    keeper.pause()
    os.kill(pid, signal.SIGUSR1)
    os.kill(pid, signal.SIGCONT)
    assert keeper.outcome().reason == "memory"


@pytest.mark.soak
def test_what_outlives_the_command_of_a_paused_job_has_only_a_short_grace_period(keeper):
    keeper.run("(trap '' TERM; echo $$ > pid; sleep 300) & wait", grace_ms=300_000)
    pid = pid_in("pid")
    keeper.pause()
    os.kill(pid, signal.SIGKILL)
    assert keeper.outcome().reason == "signal"


@pytest.mark.soak
def test_a_worker_that_may_no_longer_pause_a_job_is_told_if_the_job_is_paused_already(keeper):
    keeper.run(gate("done"))
    keeper.pause()
    answer = keeper.pause(refusal="no")
    assert (answer.paused, answer.failure, keeper.states()) == (True, None, STOPPED)
    keeper.resume()
    answer = keeper.pause(refusal="no")
    assert (answer.paused, answer.failure) == (False, "no") and not keeper.states() & STOPPED


@pytest.mark.soak
@pytest.mark.parametrize("has_command", [False, True])
def test_a_docker_job_is_paused_only_while_no_guest_runs_a_command(keeper, has_command):
    setup = f"""
import types
def as_in_docker(launch, tree, meter, *rest):
    tree.guests.add(int(open("{Path.cwd()}/guest").read()))
    meter = types.SimpleNamespace(is_docker=True, container_pids=tree.job_pids)
    return pauser.Pauser(launch, tree, meter, *rest)
main.Pauser = as_in_docker
"""
    guest = "sleep 300 & echo $$ > guest; wait" if has_command else "echo $$ > guest; exec sleep 300"
    keeper.run(f"sh -c '{guest}' & echo $$ > pid; wait", setup=setup)
    pid, _ = pid_in("pid"), pid_in("guest")
    answer = keeper.pause()
    assert answer.paused == (status(pid) in STOPPED) == (not has_command)
    assert ("has entered its Docker container" in (answer.failure or "")) == has_command


@pytest.mark.soak
def test_a_paused_job_ends_if_its_command_is_killed(keeper):
    keeper.run("sleep 300 & echo $$ > pid; wait")
    pid = pid_in("pid")
    keeper.pause()
    os.kill(pid, signal.SIGKILL)
    assert keeper.outcome().reason == "signal"
    assert keeper.processes() == []


@pytest.mark.soak
def test_each_new_worker_is_told_the_last_order_and_its_answer(keeper):
    keeper.run(gate("done"))
    assert keeper.reconnect().last_change is None
    answer = keeper.pause()
    ready = keeper.reconnect()
    assert (ready.last_change.order.number, ready.pause_state) == (1, answer)
    for paused in (False, True, True, False):
        keeper.order(paused)
    ready = keeper.reconnect()
    assert not (ready.pause_state or keeper.answer()).paused
    assert psutil.STATUS_STOPPED not in keeper.states()


@pytest.mark.soak
def test_a_pinned_job_resumes_on_the_cpus_that_it_is_given(keeper):
    if len(cpus := sorted(os.sched_getaffinity(0))) < 2:
        lacking("two CPUs")
    keeper.run(
        "echo $$ > pid; sleep 300", launch={"confinement": Confinement((), {}, False), "cpus": cpus[:1]}
    )
    pid_in("pid")
    keeper.pause(cpus=cpus[:1])
    keeper.resume(cpus=cpus[1:2])
    assert {cpu for one in keeper.processes() for cpu in one.cpu_affinity()} == {cpus[1]}

"""Prefetch queues survive a fault in the middle of an array whose tasks are short enough to be queued."""

import os
import signal
from collections import Counter
from pathlib import Path

import pytest

from tests.support.live_site import alive, gate, kill, pid_in, until

TASKS, MIDDLE = 400, 200
EVERY_ONE_ONCE = Counter(range(1, TASKS + 1))


@pytest.fixture
def site(cold):
    return cold.start("--cpu", "1")


def array(site, in_the_middle, **options):
    script = f"echo {{}} >> ledger; echo {{}}; if [ {{}} = {MIDDLE} ]; then {in_the_middle}; fi"
    return site.sh(script, array=f"1-{TASKS}", **options)


def ledger():
    return Counter(map(int, Path("ledger").read_text().split()))


def test_a_long_task_holds_up_none_of_those_behind_it(cold):
    job = array(cold.start("--cpu", "2"), gate("go"))
    until(lambda: job.refresh().info["tasks"].get("succeeded") == TASKS - 1)
    Path("go").touch()
    assert job.wait().state == "succeeded" and ledger() == EVERY_ONE_ONCE
    assert job.logs().split() == [str(index) for index in range(1, TASKS + 1)]


def test_nothing_starts_after_a_cancel(site):
    job = array(site, f"echo $$ > middle; {gate('never')}")
    pid_in("middle")
    before = ledger()
    job.cancel()
    assert job.wait().state == "cancelled"
    assert site.sh("true").wait().state == "succeeded" and ledger() == before < EVERY_ONE_ONCE


def test_a_task_that_cannot_start_fails_alone(site):
    for index in EVERY_ONE_ONCE.keys() - {MIDDLE}:
        Path(str(index)).mkdir()
    job = site.sh("echo {} >> ../ledger", array=f"1-{TASKS}", cwd="{}").wait()
    assert job.info["tasks"]["failed"] == 1 and ledger() == EVERY_ONE_ONCE - Counter([MIDDLE])


def test_a_keeper_that_dies_loses_only_the_task_that_it_was_running(site):
    job = array(site, "[ $DIBS_ATTEMPT = 2 ] || kill -9 $PPID", lost_retries=1)
    assert job.wait().state == "succeeded" and ledger() == EVERY_ONE_ONCE + Counter([MIDDLE])


@pytest.mark.parametrize("victim", ["server", "worker"])
def test_results_that_a_keeper_has_saved_up_outlive_a_crash(site, victim):
    (pid,) = site.processes(victim)
    job = array(site, f"kill -9 {pid}", lost_retries=0)
    until(lambda: not alive(pid))
    site.dibs("ls")
    assert job.wait().state == "succeeded" and ledger() == EVERY_ONE_ONCE


@pytest.mark.soak
def test_a_frozen_keeper_does_not_keep_its_worker_from_joining_again(fleet):
    site, _ = fleet.server(), fleet.worker("joined")
    job = array(site, "kill -STOP $PPID; echo $PPID > keeper", lost_retries=0)
    keeper = pid_in("keeper")
    kill(site.server_pid)
    site.dibs("server", "start")
    fleet.await_state("joined", "ready")
    os.kill(keeper, signal.SIGCONT)
    assert job.wait().state == "succeeded" and ledger() == EVERY_ONE_ONCE


def test_queued_calls_run_once_each_past_large_pickles_and_the_death_of_an_interpreter_or_keeper(site):
    def call(index, padding):
        with open("ledger", "a") as file:
            print(index, file=file)
        if index == 250:
            os._exit(3)
        if index == 300 and os.environ["DIBS_ATTEMPT"] == "1":
            os.kill(os.getppid(), signal.SIGKILL)
            signal.pause()
        return bytes(2**20) if index == 150 else len(padding)

    with site.client.executor(cpu=1) as pool:
        futures = {
            index: pool.submit(call, index, bytes(2**20 if index == 200 else 1)) for index in EVERY_ONE_ONCE
        }
    assert "exited with status 3" in str(futures.pop(250).exception())
    expected = dict.fromkeys(futures, 1) | {150: bytes(2**20), 200: 2**20}
    assert {index: future.result() for index, future in futures.items()} == expected
    assert ledger() == EVERY_ONE_ONCE + Counter([300])

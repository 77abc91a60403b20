"""Promises 1 to 4, on real processes."""

import os
import random
import signal
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.live_site import alive, gate, kill, pid_in, until


def crash(site, *victims):
    kill(*(pid for victim in victims for pid in site.processes(victim)))


@pytest.mark.parametrize("victims", [["server"], ["worker"], ["server", "worker"]], ids="+".join)
def test_jobs_outlive_kill_9(site, victims):
    script = "echo $DIBS_JOB_ID >> ledger; echo before; echo $$ > {0}.pid; {1}; echo after; exit {2}"
    during = site.sh(script.format("during", gate("during"), 3))
    after = site.sh(script.format("after", gate("after"), 4))
    queued = site.sh("echo $DIBS_JOB_ID >> ledger", cpu=2)
    pid, _ = pid_in("during.pid"), pid_in("after.pid")
    crash(site, *victims)
    Path("during").touch()
    until(lambda: not alive(pid))
    site.dibs("wait", during.id, status=1)
    assert (after.refresh().state, queued.refresh().state) == ("running", "queued")
    Path("after").touch()
    site.client.wait([during, after, queued])
    assert [job.exit_code for job in (during, after, queued)] == [3, 4, 0]
    assert during.logs() == after.logs() == "before\nafter\n"
    assert sorted(Path("ledger").read_text().split()) == [during.id, after.id, queued.id]


def test_the_limit_is_kept_with_no_server_or_worker(site):
    job = site.sh("echo $$ > pid; exec sleep 300", time="2s")
    pid = pid_in("pid")
    crash(site, "server", "worker")
    until(lambda: not alive(pid))
    assert site.json("wait", job.id, status=1)["jobs"][0]["reason"] == "timeout"


def test_an_adopted_job_can_be_cancelled(site):
    job = site.sh("echo $$ > pid; exec sleep 300")
    pid = pid_in("pid")
    crash(site, "server", "worker")
    site.dibs("cancel", job.id)
    assert job.wait().state == "cancelled" and not alive(pid)


@pytest.mark.parametrize("also", [[], ["server", "worker"]], ids=["alone", "unwatched"])
def test_when_a_keeper_is_killed_its_processes_end_before_the_room_is_reused(site, also):
    escapes = "setsid sh -c 'echo $$ > a; exec sleep 300' & (env -i sh -c 'echo $$ > b; exec sleep 300' &)"
    job = site.sh(f"{escapes}; echo $$ > c; exec sleep 300", cpu=2, lost_retries=0)
    check = "for p in $(cat a b c); do grep -qs '^State:.[^Z]' /proc/$p/status && exit 1; done; exit 0"
    following = site.sh(check)
    pids = [pid_in(name) for name in "abc"]
    crash(site, *also, "worker.keeper")
    site.dibs("wait", following.id)
    assert job.refresh().reason == "lost" and not any(map(alive, pids))


def test_a_killed_keepers_most_furtive_child_is_found(site):
    job = site.sh("(setsid env -i sh -c 'echo $$ > a; exec sleep 300' &); sleep 300", lost_retries=0)
    pid = pid_in("a")
    crash(site, "worker.keeper")
    assert job.wait().reason == "lost" and not alive(pid)


def test_a_killed_idle_keeper_costs_the_next_job_nothing(site):
    site.sh("true").wait()
    crash(site, "worker.keeper")
    assert len(site.sh("true").wait().info["attempts"]) == 1


@pytest.mark.parametrize("journals_survive", [True, False])
def test_after_a_reboot_interrupted_attempts_are_lost(site, journals_survive):
    job = site.sh("[ $DIBS_ATTEMPT = 2 ] || { echo $$ > pid; exec sleep 300; }")
    pid = pid_in("pid")
    crash(site, "server", "worker", "worker.keeper")
    kill(pid)
    (site.home / "keepers" / "incarnation").write_text("the id of an earlier boot")
    for journal in [] if journals_survive else (site.home / "keepers").glob("*.journal"):
        journal.write_bytes(b"\0" * 100)
    site.dibs("wait", job.id)
    assert [attempt["reason"] for attempt in job.refresh().info["attempts"]] == ["lost", None]


@pytest.mark.soak
def test_attempts_are_counted_across_restarts_and_pruned_jobs_stay_gone(site):
    done = site.sh("echo done >> ledger").wait()
    job = site.sh(f"echo $DIBS_ATTEMPT >> ledger; {gate('go$DIBS_ATTEMPT')}; false", retries=2)
    site.dibs("prune")
    for attempt in "123":
        until(lambda attempt=attempt: attempt in Path("ledger").read_text())
        crash(site, "server", "worker")
        Path(f"go{attempt}").touch()
        site.dibs("ls")
    assert len(job.wait().info["attempts"]) == 3
    assert Path("ledger").read_text().split() == ["done", "1", "2", "3"]
    assert "pruned" in site.dibs("show", done.id, status=2).stderr


@pytest.mark.soak
def test_a_busy_array_under_repeated_kills_runs_each_task_exactly_once(site):
    rng, ledger = random.Random(1), Path("ledger")
    ledger.touch()
    job = site.sh("echo {} >> ledger", array="1-4000")
    for round in range(1, 9):
        until(lambda round=round: len(ledger.read_text().split()) > 400 * round)
        crash(site, *rng.choice([["server"], ["worker"], ["server", "worker"]]))
        site.dibs("ls")
    site.dibs("wait", job.id)
    assert sorted(map(int, ledger.read_text().split())) == list(range(1, 4001))


def test_run_and_wait_carry_on_across_a_restart(site):
    running = site.spawn("run", "--shell", f"echo one; {gate('go')}; echo two; exit 5")
    assert running.stdout.readline() == b"one\n"
    crash(site, "server")
    Path("go").touch()
    site.dibs("ls")
    assert running.communicate()[0] == b"two\n" and running.returncode == 5


def test_a_frozen_server_times_a_wait_out(site):
    job = site.sh("sleep 300")
    os.kill(site.server_pid, signal.SIGSTOP)
    site.dibs("wait", job.id, "--timeout", "200ms", status=124)


def test_a_server_that_has_been_superseded_commits_nothing(site):
    with closing(sqlite3.connect(site.home / "dibs.db")) as store, store:
        store.execute("UPDATE site SET epoch = epoch + 1")
    assert "another server" in site.dibs("submit", "true", status=3).stderr
    assert site.json("ls", "--all") == []


def fill(folder):
    subprocess.run(["dd", "if=/dev/zero", f"of={folder}/ballast", "bs=4k"], capture_output=True, check=False)
    return Path(folder, "ballast")


def test_when_the_workers_disk_fills_placement_pauses_and_then_resumes(small_disk, cold):
    cold.home.mkdir()
    small_disk(cold.home / "logs", "32m")
    cold.start()
    ballast = fill(cold.home / "logs")
    until(lambda: cold.client.workers()[0]["state"] == "paused")
    job = cold.sh("echo ran")
    assert "disk is full" in job.why()["reasons"][0]
    ballast.unlink()
    assert job.wait().logs() == "ran\n" and len(job.info["attempts"]) == 1


def test_when_the_servers_disk_fills_a_submit_fails_cleanly_and_nothing_is_lost(small_disk, cold):
    small_disk(cold.home, "64m")
    earlier = cold.sh("echo earlier", hold=True)
    running = cold.sh(f"echo $$ > pid; {gate('go')}; exit 9")
    pid = pid_in("pid")
    ballast = fill(cold.home)
    refused = cold.dibs("submit", "--each-line", "-", "true", input="line\n" * 100_000, status=1)
    assert refused.stdout == "" and "disk is full" in refused.stderr
    Path("go").touch()
    until(lambda: not alive(pid))
    ballast.unlink()
    assert running.wait().exit_code == 9 and earlier.unhold().wait().logs() == "earlier\n"
    assert len(cold.client.jobs(all=True)) == 2

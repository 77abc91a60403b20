import os
import signal
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from tests.support.fleet import nats_pid, worker_pid
from tests.support.live_site import alive, gate, kill, pid_in, until
from tests.support.namespaces import Network
from tests.support.requirements import program
from tests.support.tiers import soak_only

QUICK = ("--worker-timeout", "3s")


@pytest.fixture
def network():
    network = Network(3)
    yield network
    network.close()


def test_a_partitioned_worker_is_lost_and_fenced_when_it_returns(network, fleet):
    server = fleet.server(*QUICK, host=network.address(0), prefix=network.hosts[0].prefix)
    for number, name in ((1, "a"), (2, "b")):
        network.allow_only_outbound(number)
        fleet.worker(name, cpu=3, prefix=network.hosts[number].prefix)
    script = "echo on $DIBS_WORKER; echo $$ > $DIBS_JOB_ID.$DIBS_WORKER; "
    stale = server.sh(script + gate("end"), prefer="name=a")
    finishing = server.sh(script + gate("$DIBS_WORKER.go"), prefer="name=a")
    stale_pid, finishing_pid = pid_in(f"{stale.id}.a"), pid_in(f"{finishing.id}.a")
    until(lambda: (server.home / "copies" / stale.id).exists())
    network.cut_off(1)
    pid_in(f"{finishing.id}.b")
    assert alive(stale_pid) and stale.logs(attempt=1) == "on a\n"
    Path("a.go").touch()
    until(lambda: not alive(finishing_pid))
    network.heal(1)
    until(lambda: not alive(stale_pid))
    fleet.await_state("a", "ready")
    assert finishing.refresh().state == "running"
    assert [(one["worker"], one["reason"]) for one in finishing.info["attempts"]] == [
        ("a", "lost"),
        ("b", None),
    ]


@pytest.mark.soak
def test_a_booking_on_a_lost_worker_is_moved_and_its_owner_told_once(fleet):
    server, first = fleet.server(*QUICK), fleet.worker("a")
    booking = server.json("book", "add", "--at", "+1h", "--for", "1h")
    job = server.sh("echo kept", time="1m").wait()
    fleet.worker("b")
    until(lambda: (server.home / "copies" / job.id).exists())
    kill(worker_pid(first))
    fleet.await_state("a", "lost")
    assert f"notice: booking {booking['id']}: a is lost, so it was moved to b" in server.dibs("ls").stderr
    assert server.json("book", "show", booking["id"])["workers"] == ["b"] and not server.dibs("ls").stderr
    assert job.logs() == "kept\n"


@pytest.mark.parametrize(
    "outage", ["server killed", *soak_only("server frozen", "nats killed", "nats frozen")]
)
def test_an_outage_longer_than_every_timeout_costs_nothing(fleet, outage):
    server = fleet.server(*QUICK, "--client-timeout", "3s")
    fleet.worker("a", cpu=2)
    script = f"echo $$ >> pids; {gate('outage')}; sleep 5; touch over; {gate('go')}; echo done"
    run = server.spawn("run", "--lost-retries", "0", "--shell", script)
    pid_in("pids")
    broker = nats_pid(server)
    victim = server.server_pid if "server" in outage else broker
    os.kill(victim, signal.SIGKILL if "killed" in outage else signal.SIGSTOP)
    Path("outage").touch()
    until(Path("over").exists)
    if outage == "server killed":
        server.dibs("server", "start")
        assert nats_pid(server) == broker
    elif "frozen" in outage:
        os.kill(victim, signal.SIGCONT)
    assert server.sh("true").wait().state == "succeeded"
    Path("go").touch()
    assert (run.communicate()[0], run.returncode) == (b"done\n", 0)
    assert len(Path("pids").read_text().split()) == 1


@pytest.mark.soak
def test_a_run_whose_client_vanishes_is_cancelled_and_a_submitted_job_is_not(cold):
    site = cold.start("--cpu", "2", "--client-timeout", "2s")
    submitted = site.sh("sleep 300")
    run = site.spawn("run", "--shell", "sleep 3; echo $$ > pid; exec sleep 300")
    pid = pid_in("pid")
    run.kill()
    until(lambda: not alive(pid))
    until(lambda: [job.id for job in site.client.jobs()] == [submitted.id])


@pytest.mark.parametrize("skew", ["+400d", "-400d"])
@pytest.mark.soak
def test_a_workers_clock_may_be_far_out(fleet, skew):
    server = fleet.server(*QUICK)
    library = subprocess.check_output(
        [program("faketime"), "now", "printenv", "LD_PRELOAD"], text=True
    ).strip()
    fleet.worker("a", LD_PRELOAD=library, FAKETIME=skew, FAKETIME_DONT_FAKE_MONOTONIC="1")
    job = server.sh("sleep 300", time="1s").wait(timeout=60)
    submitted, started, ended = (
        datetime.fromisoformat(job.info[f"{at}_at"]) for at in ("submitted", "started", "ended")
    )
    assert job.reason == "timeout" and submitted <= started <= ended - timedelta(seconds=0.9)
    assert ended <= datetime.now(UTC)

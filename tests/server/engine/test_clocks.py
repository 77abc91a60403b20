"""A real server and worker whose clock is set, or that are frozen."""

import os
import signal
import subprocess
import time
from datetime import datetime
from pathlib import Path

import pytest

from tests.support.live_site import alive, gate, pid_in, until
from tests.support.requirements import program


def recorded_s(job):
    began, ended = (datetime.fromisoformat(job.info[name]) for name in ("started_at", "ended_at"))
    return (ended - began).total_seconds()


def charged_s(site):
    return 3600 * site.json("usage")["users"][0]["cpu_hours"]


@pytest.mark.parametrize("step", ["-3h", "+3h"])
def test_a_step_of_the_clock_changes_no_timeout_lease_run_time_or_charge(cold, step):
    library = subprocess.check_output([program("faketime"), "-m", "now", "printenv", "LD_PRELOAD"], text=True)
    (offset := Path("offset").absolute()).write_text("+0")
    faked = {"LD_PRELOAD": library.strip(), "FAKETIME_TIMESTAMP_FILE": str(offset), "FAKETIME_NO_CACHE": "1"}
    cold.start("--cpu", "3", env=faked | {"FAKETIME_DONT_FAKE_MONOTONIC": "1"})
    began, http = time.monotonic(), cold.http()
    running = cold.sh(f"echo $$ > pid; {gate('go')}", time="1h")
    patient = cold.sh("true", cpu=3, queue_timeout="1h", priority=-1)
    long = http.post("/v1/leases", json={"cpu": 1, "ttl": "1h"}).json()
    pid_in("pid")
    Path("new").write_text(step)
    Path("new").replace(offset)
    until(lambda: "the clock was set" in (cold.home / "server.log").read_text())
    until(lambda: cold.client.workers()[0]["state"] == "ready")

    short = http.post("/v1/leases", json={"cpu": 0.1, "ttl": "1s"}).json()
    assert cold.sh("true", cpu=3, queue_timeout="1s", priority=-1).wait(timeout=30).reason == "queue-timeout"
    until(lambda: http.get(f"/v1/leases/{short['id']}").json()["state"] == "expired")
    now = http.get(f"/v1/leases/{long['id']}").json()
    moved = datetime.fromisoformat(now["expires_at"]) - datetime.fromisoformat(long["expires_at"])
    assert now["state"] == "active" and moved.total_seconds() == pytest.approx(3600 * int(step[:-1]), abs=30)
    assert (running.refresh().state, patient.refresh().state) == ("running", "queued")
    Path("go").touch()
    assert 1 <= recorded_s(running.wait()) <= time.monotonic() - began + 1
    # The job and the lease that is still open hold a CPU each, and the short lease held a tenth.
    assert 2 <= charged_s(cold) <= 2.1 * (time.monotonic() - began) + 1


def test_a_job_that_ends_while_the_server_is_frozen_is_recorded_and_charged_as_it_ran(site):
    began = time.monotonic()
    job = site.sh(f"echo $$ > pid; {gate('go')}")
    pid = pid_in("pid")
    os.kill(server := site.server_pid, signal.SIGSTOP)
    Path("go").touch()
    until(
        lambda: not alive(pid) and any(b"Result" in one.read_bytes() for one in site.home.glob("*/*.journal"))
    )
    at_most_s = time.monotonic() - began
    time.sleep(3)  # This is the stall itself.
    os.kill(server, signal.SIGCONT)
    assert recorded_s(job.wait()) <= at_most_s + 1 and charged_s(site) <= at_most_s + 1

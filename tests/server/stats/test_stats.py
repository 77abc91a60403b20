"""`dibs stats`, histories, suggestions and `idle_gpu_after`, on real processes and the stand-in for NVML."""

import asyncio
import csv
import json
import os
import sys
import threading
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

from dibs import AsyncClient
from tests.support import releases
from tests.support.fleet import worker_pid
from tests.support.live_site import kill, pid_in, until
from tests.support.receivers import Receiver
from tests.support.terminal import Terminal

MIB, GIB = 2**20, 2**30
HOG = """
import os, time
block = b"x" * (100 << 20)
if not os.fork():  # The child shares the block, which must count once.
    time.sleep(600)
    os._exit(0)
open("hog.pid", "w").write(str(os.getpid()))
while not os.path.exists("done"):
    sum(range(50_000))
    time.sleep(0.02)
os._exit(0)
"""


def measured(handle):
    """The first entry of a job or lease, once its CPU and memory are known."""
    return until(
        lambda: next((one for one in handle.stats()[:1] if one["mem"] and one["cpu"] is not None), None)
    )


def test_what_a_job_uses_is_shown_everywhere_and_an_idle_one_makes_way(nvml, cold):
    site = cold.start("--cpu", "8", "--mem", "8GiB", "--idle-gpu-after", "1s")
    nvml.cards[0].set(utilisation=0.8, used=5 * GIB)
    hog = site.client.submit([sys.executable, "-c", HOG], gpu=1, cpu=4, mem="4GiB", time="2h", name="hog")
    idle = site.client.submit(["sleep", "600"], gpu=1, retries=2)
    pid_in("hog.pid")
    until(lambda: measured(hog)["mem"] > 100 * MIB)
    one, other = site.json("stats")
    assert (one["job"], one["user"], one["idle_s"], other["job"]) == (hog.id, hog.info["user"], 0, idle.id)
    assert one["gpus"] == [{"id": "0", "utilisation": 0.8, "mem": 5 * GIB}]
    assert 0 < one["cpu"] < 1.1 and 100 * MIB < one["mem"] < 150 * MIB
    assert (datetime.now(UTC) - datetime.fromisoformat(measured(hog)["sampled_at"])).total_seconds() < 6
    assert "80% busy, 5GiB memory" in site.dibs("show", hog.id).stdout
    assert "80% 5GiB" in site.dibs("top").stdout
    assert f'dibs_job_gpu_utilisation{{gpu="0",id="{hog.id}",' in site.http().get("/metrics").text

    until(lambda: "its GPUs have been idle" in idle.logs(stderr=True))
    assert idle.refresh().state == "running" and "have been idle" in " ".join(idle.why()["reasons"])
    assert site.client.submit(["true"], gpu=1).wait(60).state == "succeeded"
    assert (idle.wait().state, idle.reason, len(idle.info["attempts"])) == ("failed", "idle", 1)
    assert idle.info["used"]["suggested"] == ["--gpu", "0"] and not hog.logs(stderr=True)

    Path("done").touch()
    assert hog.wait().state == "succeeded" and site.client.stats() == []
    assert "\nSuggested: --cpu 1 --mem 192MiB --time 1m\n" in site.dibs("show", hog.id).stdout
    points = hog.stats_history()["points"]
    assert len(points) > 1 and points[-1]["gpus"] == one["gpus"] and points[-1]["mem"] > 100 * MIB
    (row,) = csv.DictReader(site.dibs("usage", "--csv").stdout.splitlines())
    assert 1 < 3600 * float(row["idle_gpu_hours"]) < 3600 * float(row["gpu_hours"]) / 2


def test_an_array_is_compared_over_all_its_tasks_and_unknown_is_null(shared):
    grow = "import sys, time; block = b'x' * (int(sys.argv[1]) << 20); time.sleep(0.3)"
    array = shared.client.submit([sys.executable, "-c", grow, "{}"], each_line=["1", "90", "1"], mem="2GiB")
    used = array.wait().info["used"]
    assert (used["attempts"], used["gpu_utilisation"]) == (3, None) and 90 * MIB < used[
        "peak_mem"
    ] < 120 * MIB
    assert used["suggested"][-2] == "--mem" and array.tasks()[0].refresh().info["used"]["peak_mem"] < 30 * MIB
    with shared.client.lease(gpu=1) as lease:
        (one,) = lease.stats()
        assert (one["job"], one["kind"], one["idle_s"]) == (lease.id, "lease", None)
        assert [(gpu["utilisation"], gpu["mem"]) for gpu in one["gpus"]] == [(None, None)]
    http = shared.http()
    for path, status, words in (
        (f"/stats/{array.id}/history", 400, "each has its own history"),
        (f"/stats/{array.tasks()[0].id}/history?attempt=2", 404, "no attempt 2"),
        (f"/stats/{lease.id}/history?attempt=1", 400, "has no attempts"),
        ("/stats/999999", 404, "no job 999999"),
        ("/stats?worker=nowhere", 404, "no worker"),
    ):
        answer = http.get(f"/v1{path}")
        assert (answer.status_code, words in answer.json()["message"]) == (status, True)


def test_the_peak_of_very_short_tasks_is_not_below_their_mean(shared):
    used = shared.sh("seq 200000 | sort > /dev/null", array="1-3").wait().info["used"]
    assert 0 < used["cpu"] <= used["peak_cpu"]


@pytest.mark.soak
def test_a_remote_job_is_measured_across_restarts_and_keeps_its_history(nvml, fleet):
    server, worker = fleet.server(), fleet.worker("far")
    bob = fleet.person("bob")
    job = server.client.submit([sys.executable, "-c", HOG], gpu=0.5)
    nvml.cards[0].set(utilisation=0.9).use(pid_in("hog.pid"), 2 * GIB, utilisation=0.4)
    share = [{"id": "0", "utilisation": 0.4, "mem": 2 * GIB}]
    until(lambda: measured(job)["gpus"] == share)
    assert bob.json("stats", "--worker", "far")[0]["gpus"] == share and not bob.json("stats", "--user", "bob")
    kill(worker_pid(worker))
    (silent,) = until(lambda: [one for one in job.stats() if one["mem"] is None])
    assert (silent["cpu"], silent["gpus"]) == (None, [{"id": "0", "utilisation": None, "mem": None}])
    worker.dibs("worker", "start")
    assert measured(job)["gpus"] == share and measured(job)["mem"] > 100 * MIB
    before = job.stats_history()["points"]
    server.dibs("server", "restart")
    until(lambda: len(server.json("stats", job.id, "--history")["points"]) > len(before))
    assert server.json("stats", job.id, "--history")["points"][0] == before[0]
    Path("done").touch()


@pytest.mark.soak
def test_a_function_call_is_measured_without_the_calls_before_it(shared):
    async def stats():
        async with AsyncClient(shared.home) as client:
            return await client.stats()

    with shared.client.executor() as executor:
        executor.submit(os.system, "timeout 1 sh -c 'while :; do :; done'").result()
        executor.submit(time.sleep, 6)
        one = until(lambda: next((one for one in asyncio.run(stats()) if one["cpu"] is not None), None))
    assert one["cpu"] < 0.05 and one["mem"] > MIB


@pytest.mark.soak
def test_a_shell_is_warned_on_its_terminal_and_by_notify_and_bursts_are_spared(nvml, cold, request):
    receiver, stop = Receiver(), threading.Event()
    request.addfinalizer(receiver.close)
    site = cold.start("--cpu", "4", "--webhook-hosts", receiver.host)
    site.dibs("notify", "set", "--webhook", receiver.url, "--on", "booking")
    bursts = site.client.submit(["sleep", "600"], gpu=1)

    def keep_bursting():
        while not stop.wait(3):
            nvml.cards[0].burst()

    threading.Thread(target=keep_bursting, daemon=True).start()
    request.addfinalizer(stop.set)
    terminal = Terminal(site)
    request.addfinalizer(terminal.close)
    terminal.type("dibs shell --gpu 1; echo status $?")
    terminal.expect("dibs: lease 2 has")
    site.dibs("config", "set", "idle_gpu_after", "6s")
    terminal.expect("dibs: lease 2: its GPUs have been idle")
    (sent,) = json.loads(until(lambda: receiver.requests)[0].body)["notifications"]
    assert (sent["event"], sent["lease"]) == ("gpu.idle", {"id": "2", "name": "shell"})
    first = site.client.submit(["sleep", "600"], gpu=1)
    terminal.expect("it was ended, because its GPUs were idle")
    assert site.json("lease", "show", "2")["reason"] == site.client.job("3").wait().reason == "idle"
    until(lambda: first.refresh().state == "running")
    assert bursts.refresh().state == "running" and not bursts.logs(stderr=True)


@pytest.mark.soak
def test_a_keeper_of_the_first_release_is_neither_asked_nor_warned(nvml, cold, tmp_path):
    installed = releases.Installation("installed", releases.unpack("0.1.0", tmp_path / "old"))
    cold.env |= installed.env
    job_id = cold.start("--cpu", "2").submit("--gpu", "1", "--shell", "echo $$ > pid; sleep 600")
    pid_in("pid")
    installed.upgrade()
    cold.dibs("ls")
    cold.dibs("config", "set", "idle_gpu_after", "1s")
    job = cold.client.job(job_id)
    until(lambda: "have been idle" in " ".join(job.why()["reasons"]))
    (one,) = until(lambda: [one for one in job.stats() if (one["idle_s"] or 0) > 5])
    assert (one["cpu"], one["attempt"], job.refresh().state) == (None, 1, "running")

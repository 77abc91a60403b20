import os
import sys
from pathlib import Path

import pytest

from tests.support.fleet import worker_pid
from tests.support.live_site import alive, gate, kill, pid_in, until


def test_the_next_task_prepares_while_one_runs(cold):
    site = cold.start("--cpu", "1")
    job = site.sh(
        f"touch running{{}}; {gate('go')}", prepare="echo preparing {}; touch prepared{}", array="1-2"
    )
    until(lambda: all(map(os.path.exists, ("prepared1", "prepared2"))) and list(Path().glob("running*")))
    (window,) = until(lambda: [one for one in site.json("queue")["windows"] if one["ready"]])
    assert (window["running"], len(list(Path().glob("running*")))) == (1, 1)
    assert (
        "has prepared on" in site.dibs("why", window["ready"][0]).stdout
        and "SLOTS" in site.dibs("queue").stdout
    )
    Path("go").touch()
    assert (job.wait().state, job.logs()) == ("succeeded", "preparing 1\npreparing 2\n")


def test_a_failed_prepare_step_is_the_reason_and_the_command_never_runs(shared):
    done = shared.dibs("run", "--prepare", "echo no luck >&2; exit 3", "touch", "ran", status=3)
    assert "no luck" in done.stderr and "prepare" in done.stderr and not Path("ran").exists()


def test_a_task_that_prepares_has_no_gpu_and_cancel_ends_it(shared):
    job = shared.sh("true", gpu=2, prepare='echo "[$CUDA_VISIBLE_DEVICES]"; echo $$ > pid; exec sleep 300')
    pid = pid_in("pid")
    assert (job.refresh().state, until(job.logs)) == ("preparing", "[]\n")
    assert shared.client.submit(["true"], gpu=2).wait().state == "succeeded"
    assert job.cancel().wait().state == "cancelled" and not alive(pid)


@pytest.mark.soak
def test_a_crash_costs_a_prepare_step_nothing_and_loses_no_outputs(site):
    Path("in").write_text("given")
    here = os.getcwd()
    running = site.sh(
        f"touch {here}/up; {gate(f'{here}/go')}; cp in out", input="in", output="out", lost_retries=0
    )
    preparing = site.sh("true", prepare=f"echo $$ >> pid; {gate('go')}", lost_retries=0)
    first = pid_in("pid")
    until(Path("up").exists)
    kill(site.server_pid, site.worker_pid)
    site.start("--cpu", "2")
    assert not alive(first)
    kill(site.server_pid, site.worker_pid)
    Path("go").touch()
    site.start("--cpu", "2")
    assert [job.wait().state for job in (running, preparing)] == ["succeeded"] * 2
    assert Path(running.fetch()[0]).read_text() == "given" and len(preparing.info["attempts"]) == 1


def test_a_kind_gives_needs_a_priority_and_a_cap(cold):
    cold.home.mkdir()
    (cold.home / "config.toml").write_text(
        '[kinds.seal]\ncpu = 0.5\nmem = "1GiB"\nmem-peak = "3GiB"\npriority = 2\nmax_per_worker = 2\n'
    )
    site = cold.start("--cpu", "8", "--mem", "4GiB", "--swap", "8GiB", "--accept", "seal")
    job = site.sh(f"echo $DIBS_MEM_PEAK; {gate('go')}", kind="seal", array="1-3", cpu=1)
    assert (job.info["tasks"]["running"], job.info["priority"]) == (2, 2)
    assert job.info["needs"] == {"cpu": 1, "mem": 2**30, "mem_peak": 3 * 2**30}
    assert "did you mean 'seal'" in site.dibs("submit", "--kind", "seel", "true", status=2).stderr
    assert "have no kind" in site.dibs("submit", "true", status=2).stderr
    Path("go").touch()
    assert job.wait().logs().split() == [str(3 * 2**30)] * 3


def test_a_job_may_swell_to_its_peak_and_no_further(shared):
    hog = [sys.executable, "-c", "import time; held = b'x' * 150_000_000; time.sleep(1)"]
    jobs = [shared.client.submit(hog, mem="50MiB", mem_peak=peak) for peak in ("300MiB", "100MiB")]
    assert [job.wait().reason for job in jobs] == [None, "memory"]
    assert "--mem" in shared.dibs("submit", "--mem-peak", "1GiB", "true", status=2).stderr


def test_a_new_time_limit_reaches_a_prepare_step(shared):
    job = shared.sh("true", prepare="touch up; sleep 300", time="1h")
    until(Path("up").exists)
    shared.dibs("update", job.id, "--time", "1s")
    assert job.wait(timeout=30).reason == "prepare" and "limit" in job.info["detail"]


@pytest.mark.soak
def test_a_worker_that_is_full_crashes_or_stops_leaves_nothing_stuck(fleet, small_disk):
    server, worker = fleet.server(), fleet.worker("a", "--label", "first=1")
    (cache := worker.home / "joined/cache").mkdir(exist_ok=True)
    small_disk(cache, "1m")
    Path("big").write_bytes(os.urandom(3_000_000))
    alone = server.sh("true", input="big").wait()
    assert alone.reason == "prepare" and "a has no space" in alone.info["detail"]
    fleet.worker("roomy")
    assert server.sh("echo $DIBS_WORKER", input="big", prefer="first").wait().logs() == "roomy\n"

    def prepared():
        job = server.sh("true", input="in", require="first")
        until(lambda: "has prepared" in server.dibs("why", job.id).stdout)
        return job

    Path("in").touch()
    server.sh("sleep 300", require="first")
    job = prepared()
    kill(worker_pid(worker))
    job.cancel()
    fleet.worker("a", "--label", "first=1", site=worker)
    assert not list(worker.home.glob("joined/work/*/*"))
    job = prepared()
    worker.dibs("worker", "stop")
    until(lambda: fleet.states()["a"] != "ready")
    assert job.refresh().state == "queued"

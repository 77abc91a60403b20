"""That the server really does what the core's tests show, through the commands that people use."""

import getpass
from datetime import datetime, timedelta
from pathlib import Path
from unittest.mock import ANY

import pytest

from dibs import DibsError
from tests.support.live_site import gate, pid_in, until


def test_a_wide_job_behind_an_endless_stream_starts_when_the_running_jobs_end(site):
    site.sh("echo first >> ledger; " + gate("go{}"), array="1-2")
    wide = site.sh("echo wide >> ledger", cpu=2)
    site.sh("echo stream >> ledger", array="1-1000000")
    Path("go1").touch()
    site.dibs("wait", "1.1")
    Path("go2").touch()
    wide.wait()
    assert Path("ledger").read_text().split()[:3] == ["first", "first", "wide"]


@pytest.mark.soak
def test_a_pausable_job_yields_to_a_short_job_and_to_a_short_shell(site):
    long = site.submit(
        "--pausable", "--cpu", "2", "--time", "1d", "--", "sh", "-c", "echo $$ > pid; " + gate("go")
    )
    state = f"cut -d ' ' -f 3 /proc/{pid_in('pid')}/stat"
    assert site.dibs("run", "--time", "1m", "--", "sh", "-c", state).stdout.strip() == "T"
    assert "T" in site.dibs("shell", "--time", "1m", "sh", "-c", state, input="").stdout
    Path("go").touch()
    site.dibs("wait", long)


@pytest.mark.parametrize(("policy", "order"), [("default", "sl"), ("easy", "ls"), ("fifo", "")])
def test_the_server_runs_each_policy(cold, policy, order):
    cold.start("--cpu", "2", "--policy", policy)
    cold.sh("sleep 300", time="1h")
    ending = cold.sh(gate("go"), time="1h")
    cold.sh("true", cpu=2, time="1m", priority=1)
    fillers = [cold.sh(f"printf {name} >> ledger", time=time) for name, time in (("l", "30m"), ("s", "1m"))]
    Path("go").touch()
    ending.wait()
    if order:
        cold.client.wait(fillers)
        assert Path("ledger").read_text() == order
    else:
        assert [job.refresh().state for job in fillers] == ["queued"] * 2


def test_why_and_ls_say_what_is_in_the_way_and_until_when(site):
    holder = site.sh("sleep 300", time="1h", grace="0s")
    wide = site.sh("true", cpu=2, time="1m")
    small = site.sh("true")
    why = site.json("why", wide.id)
    started = datetime.fromisoformat(holder.info["started_at"])
    assert why["blocked_by"] == [holder.id]
    assert datetime.fromisoformat(why["estimated_start"]) == started + timedelta(hours=1)
    assert [job["why"] for job in site.json("ls")] == [None, "needs CPU", f"behind job {wide.id}"]
    assert f"behind job {wide.id}" in site.dibs("ls").stdout
    advice = site.dibs("why", small.id).stdout.partition("would start now after: dibs ")[2].splitlines()[0]
    site.dibs(*advice.split())
    assert small.wait().state == "succeeded"


@pytest.mark.parametrize("by", ["urgent job", "admin"])
def test_a_preempted_job_gets_term_and_runs_again(site, by):
    script = "trap 'echo saved; exit 1' TERM; [ $DIBS_ATTEMPT = 2 ] || { echo $$ > pid; sleep 300 & wait; }"
    victim = site.sh(script, cpu=2, preemptible=by != "admin", lost_retries=0)
    pid_in("pid")
    site.dibs(*(("requeue", victim.id) if by == "admin" else ("run", "--priority", "1", "true")))
    assert [attempt["reason"] for attempt in victim.wait().info["attempts"]] == ["preempted", None]
    assert victim.logs(attempt=1) == "saved\n"


def test_quotas_and_usage_survive_a_restart(site):
    me = getpass.getuser()
    site.dibs("quota", "set", me, "--cpu", "1", "--gpu", "2", "--weight", "3")
    site.dibs("quota", "set", me, "--gpu", "none", "--max-priority", "5")
    site.sh("sleep 0.2").wait()
    site.sh("sleep 300")
    bounded = site.sh("true")
    site.dibs("server", "stop")
    expected = {"user": me, "limits": {"cpu": 1}, "used": {"cpu": 1}, "weight": 3, "max_priority": 5}
    own = {"cpu": "1", "weight": 3, "max_priority": 5}
    rest = {"beyond": {}, "time_limits_s": {}, "own": own, "version": ANY, "notes": []}
    assert site.json("quota", "ls") == [expected | rest]
    (usage,) = site.json("usage")["users"]
    assert (usage["running"], usage["queued"], usage["usage"]) == (1, 1, 1) and usage[
        "cpu_hours"
    ] >= 0.2 / 3600
    assert bounded.refresh().info["why"] == "quota"
    assert me in site.dibs("usage").stdout and "cpu=1" in site.dibs("quota", "ls").stdout
    site.dibs("quota", "set", me, "--cpu", "none")
    assert bounded.wait().state == "succeeded"


def test_a_cron_job_runs_again_and_again_in_the_submitters_zone(shared):
    arguments = ("submit", "--cron", "* * * * * *", "--shell", "echo $DIBS_ATTEMPT")
    job = shared.client.job(shared.dibs(*arguments, env={"TZ": "Asia/Tokyo"}).stdout.strip())
    until(lambda: job.logs() not in ("", "1\n"))
    assert job.info["timezone"] == "Asia/Tokyo"


def test_a_queue_timeout_fires_with_no_other_event(shared):
    shared.sh("sleep 300", resource={"licence": 1})
    assert shared.sh("true", resource={"licence": 1}, queue_timeout="200ms").wait().reason == "queue-timeout"


def test_a_cancelled_queued_job_never_runs(shared):
    holder = shared.sh("sleep 300", cpu="all")
    job = shared.sh("touch ran").cancel()
    holder.cancel().wait()
    shared.sh("true", cpu="all").wait()
    assert job.refresh().info["attempts"] == [] and not Path("ran").exists()


def test_usage_counts_the_tasks_that_max_running_keeps_back(shared):
    shared.sh("sleep 60", array="1-5", max_running=1)
    assert sum(user["queued"] for user in shared.json("usage")["users"]) == 4


def test_a_job_waits_for_one_task_or_for_a_failure(shared):
    up = shared.sh("exit {}", array="0,3,7", hold=True)
    good, rescue = shared.sh("true", after=f"{up.id}.0"), shared.sh("true", after_failure=f"{up.id}.3")
    needless, bad = shared.sh("true", after_failure=f"{up.id}.0"), shared.sh("true", after=f"{up.id}.3")
    assert shared.json("show", rescue.id)["after_failure"] == [f"{up.id}.3"]
    shared.dibs("unhold", f"{up.id}.0", f"{up.id}.3")
    late = shared.sh("true", after=f"{up.id}.0")
    assert [job.wait().reason for job in (good, rescue, late, needless, bad)] == [None] * 3 + [
        "dependency"
    ] * 2
    assert shared.json("show", rescue.rerun().wait().id)["after_failure"] == [f"{up.id}.3"]
    for refused, words in [
        (needless.retry, f"waits for job {up.id}.0 to fail"),
        (bad.retry, f"job {up.id}.3, which did not succeed"),
        (needless.rerun, "did not fail, so the copy could never start"),
        (lambda: shared.sh("true", after=f"{up.id}.1"), "has no task 1"),
        (lambda: shared.sh("true", after_each=f"{up.id}.3"), "only an array can be paired"),
    ]:
        with pytest.raises(DibsError, match=words):
            refused()
    up.cancel()


def test_a_missed_deadline_fails_the_job_and_a_retry_drops_it(shared):
    job = shared.sh("true", hold=True, time="1h", deadline="+1h500ms")
    assert job.wait().reason == "deadline" and job.retry().wait().state == "succeeded"
    for options, words in [
        ({"deadline": "2001-01-01"}, "in the past"),
        ({"service": True}, "cannot go with"),
    ]:
        with pytest.raises(DibsError, match=words):
            shared.sh("true", **{"deadline": "+1h"} | options)

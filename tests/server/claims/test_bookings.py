import json
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
import vobject

from tests.support.live_site import alive, gate, kill, pid_in, until

when = datetime.fromisoformat


def add(site, *arguments):
    return site.dibs("book", "add", *arguments).stdout.strip()


def test_check_add_move_extend_and_cancel(site):
    first = add(site, "--cpu", "2", "--at", "2099-03-01T09:00Z", "--for", "80m")
    ask = ("book", "check", "--at", "2099-03-01T10:00Z", "--for", "1h")
    clash = site.json(*ask, status=1)
    assert clash["available"] is False and f"booking {first}" in clash["warnings"][0]
    slot = site.json(*ask, "--asap")
    assert (slot["start"], slot["end"]) == ("2099-03-01T10:20:00.000Z", "2099-03-01T11:20:00.000Z")
    assert site.json(*ask, "--preempt")["displaces"] == [first]
    second = add(site, *ask[2:], "--asap")
    assert f"booking {second}" in site.dibs("book", "extend", first, "--by", "1m", status=1).stderr
    site.dibs("book", "move", second, "--at", "2099-03-01T09:30Z", status=1)
    site.dibs("book", "move", first, "--at", "2099-03-01T08:30Z")
    site.dibs("book", "extend", first, "--by", "30m")
    shown = site.json("book", "show", first)
    assert (shown["state"], shown["start"][11:16], shown["end"][11:16]) == ("confirmed", "08:30", "10:20")
    site.dibs("book", "cancel", first)
    assert [one["id"] for one in site.json("book", "ls")] == [second]
    assert (
        "cancelled" in site.dibs("book", "show", first).stdout
        and "available" in site.dibs(*ask[:2], "--for", "1h").stdout
    )


def test_of_two_callers_for_the_last_slot_exactly_one_wins(site):
    callers = [site.spawn("book", "add", "--cpu", "2", "--at", "+1h", "--for", "1h") for _ in range(2)]
    assert sorted(caller.wait() for caller in callers) == [0, 1]


def test_a_booking_opens_across_kill_9_and_ends_its_jobs(site):
    booking = site.json("book", "add", "--cpu", "2", "--at", "+6s", "--for", "3s")
    submitted = site.dibs(
        "submit", "--grace", "1s", "--shell", "echo $DIBS_YIELD_AT; echo $$ > pid; exec sleep 300"
    )
    assert "must yield" in submitted.stderr
    inside = site.sh("! kill -0 $(cat pid) && exec sleep 300", booking=booking["id"], cpu=2)
    pid = pid_in("pid")
    kill(site.server_pid, site.worker_pid)
    site.dibs("wait", inside.id, status=1)
    yielder = site.client.job(submitted.stdout.strip())
    assert inside.refresh().reason == "expired" and not alive(pid)
    assert booking["start"] <= inside.info["started_at"] and inside.info["ended_at"] <= booking["end"]
    assert yielder.logs(attempt=1).strip() == booking["start"]
    assert yielder.info["attempts"][0]["reason"] == "preempted"


def test_a_job_kept_out_is_told_at_submit_and_can_be_moved_into_the_booking(site):
    booking = add(site, "--cpu", "2", "--at", "+1h", "--for", "3h")
    done = site.dibs("submit", "--time", "2h", "true")
    assert f"booking {booking} needs that" in done.stderr and "--time 56m" in done.stderr
    site.dibs("update", done.stdout.strip(), "--booking", booking)
    site.dibs("book", "move", booking, "--asap")
    site.dibs("wait", done.stdout.strip())


def test_watch_gives_a_new_answer_when_the_calendar_changes(site):
    slot = ("--cpu", "2", "--at", "2099-01-01 10:00", "--for", "1h")
    watcher = site.spawn("book", "check", *slot, "--watch", "--json")
    assert json.loads(watcher.stdout.readline())["available"] is True
    booking = add(site, *slot)
    assert json.loads(watcher.stdout.readline())["available"] is False
    site.dibs("book", "cancel", booking)
    assert json.loads(watcher.stdout.readline())["available"] is True


def test_a_daily_booking_comes_once_a_day_across_a_change_of_clocks_and_exports(site):
    name = "a, b; c \\ " + "é" * 80
    span = ("--at", "2099-03-28", "--repeat-until", "2099-03-31", "--timezone", "Europe/Berlin")
    series = add(site, "--cron", "30 2 * * *", "--for", "1h", "--name", name, *span)
    events = vobject.readOne(site.dibs("book", "export", text=False).stdout.decode()).vevent_list
    starts = [f"{event.dtstart.value.astimezone(ZoneInfo('Europe/Berlin')):%d %H:%M}" for event in events]
    assert starts == ["28 02:30", "29 03:00", "30 02:30", "31 02:30"] and events[0].summary.value == name
    site.dibs("book", "cancel", series)
    assert site.json("book", "ls") == []


def test_downtime_keeps_jobs_off_a_worker(site):
    downtime = add(site, "--downtime", site.client.workers()[0]["name"], "--for", "1h")
    job = site.sh("true")
    assert job.why()["blocked_by"] == [downtime]
    site.dibs("book", "cancel", downtime)
    assert job.wait().state == "succeeded"


WORKFLOW = """
defaults: {time: 1s, grace: 1s, shell: true}
steps:
  map: {command: 'echo {} >> ledger', array: 1-4}
  reduce: {command: 'wc -l < ledger', after: map, cpu: 2}
"""


def test_a_workflow_is_booked_whole_or_not_at_all_and_runs_in_its_slots(site):
    Path("jobs.yaml").write_text(WORKFLOW)
    blocker = add(site, "--at", "+1h", "--for", "1h")
    site.dibs("book", "add", "--workflow", "jobs.yaml", "--at", "+90m", status=1)
    assert len(site.json("book", "ls")) == 1 and site.json("ls") == []
    site.dibs("book", "cancel", blocker)
    mapping, reducing = add(site, "--workflow", "jobs.yaml", "--asap").split()
    site.dibs("wait", mapping, reducing)
    first, second = site.json("book", "ls", "--all")[:2]
    assert (
        when(first["end"]) - when(first["start"]) == timedelta(seconds=4) and first["end"] == second["start"]
    )
    job = site.client.job(reducing)
    assert (
        job.logs() == "4\n"
        and job.info["booking"] == second["id"]
        and job.info["started_at"] >= second["start"]
    )
    Path("jobs.yaml").write_text(WORKFLOW.replace("time: 1s, ", ""))
    assert "needs a time limit" in site.dibs("book", "check", "--workflow", "jobs.yaml", status=2).stderr


def test_jobs_retried_after_their_booking_is_over_run_in_the_queue(site):
    booking = add(site, "--for", "1h")
    first = site.sh("[ -e fixed ]", booking=booking)
    second = site.sh("true", booking=booking, after=first).wait()
    site.dibs("book", "cancel", booking)
    Path("fixed").touch()
    first.retry()
    assert second.wait().state == "succeeded"


def test_a_bare_until_is_on_the_day_of_the_start(site):
    answer = site.json("book", "check", "--at", "2099-01-05 9:00", "--until", "17:00", "--timezone", "UTC")
    assert answer["end"] == "2099-01-05T17:00:00.000Z"


def test_a_workflow_that_fails_gives_its_slots_back_and_its_steps_cannot_be_reordered(site):
    Path("jobs.yaml").write_text(
        WORKFLOW.replace("1s", "1h").replace("echo {} >> ledger", gate("go") + "; false")
    )
    jobs = add(site, "--workflow", "jobs.yaml").split()
    assert "other steps" in site.dibs("book", "move", "2", "--asap", status=2).stderr
    Path("go").touch()
    site.dibs("wait", *jobs, status=1)
    assert site.json("book", "ls") == []


@pytest.mark.soak
def test_a_booking_that_came_due_while_the_server_was_down_opens_when_it_returns(cold):
    cold.start("--cpu", "1", "--disk", "2GB")
    booking = cold.json("book", "add", "--at", "+6s", "--for", "1h")
    lease = cold.json("lease", "take", "--ttl", "3s")
    job = cold.sh("true", booking=booking["id"])
    cold.dibs("server", "stop")
    until(lambda: datetime.now(UTC) > when(booking["start"]))
    cold.start("--cpu", "1", "--disk", "1GB")
    assert job.wait().state == "succeeded" and cold.json("lease", "show", lease["id"])["state"] == "expired"

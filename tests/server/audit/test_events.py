import json
import re

import pytest

from dibs import NotAllowedError
from tests.support.live_site import kill, until

pytestmark = pytest.mark.xdist_group("audit")
NOWHERE = {"require": "planet=mars", "wait_for_worker": True}
STUBBORN = "trap 'echo term' TERM; echo begun; while :; do sleep 0.1; done"


@pytest.fixture
def news(lab):
    """Lists the events since the test began."""
    with lab.http() as http:
        cursor = http.get("/v1/events").json()["latest"]

    def news(**filters):
        with lab.http() as http:
            return http.get("/v1/events", params={"cursor": cursor, **filters}).json()["events"]

    return news


def brief(events):
    return [(one["by"], one["action"], one["subject"]) for one in events]


def test_every_change_is_listed_once_with_no_secret_and_outlasts_a_prune(lab, news):
    worker = lab.client.workers()[0]["name"]
    with lab.http() as http:

        def post(path, **body):
            answer = http.post(f"/v1/{path}", json=body)
            assert answer.is_success, answer.text
            return answer.json()

        job = post("jobs", command=["echo", "sesame"], name="sweep", array="1-5000", hold=True)["id"]
        post("jobs/cancel", ids=[f"{job}.{index}" for index in (1, 2, 3, 7)])
        post("jobs/retry", ids=[f"{job}.7"], time="1h")
        post("jobs/hold", ids=[job])
        http.patch(f"/v1/jobs/{job}", json={"priority": 3}).raise_for_status()
        post("jobs/unhold", ids=[f"{job}.9"])
        assert http.post("/v1/jobs/requeue", json={"ids": [f"{job}.100"]}).status_code == 400
        for _ in range(2):
            post("jobs/cancel", ids=[job])
        lab.client.job(job).wait(30)
        lease = post("leases")["id"]
        for verb in ("renew", "release", "release"):
            post(f"leases/{lease}/{verb}")
        booking = post("bookings", at="+1h", **{"for": "1h"})["bookings"][0]["id"]
        post(f"bookings/{booking}/move", at="+2h")
        post(f"bookings/{booking}/extend", by="1h")
        downtime = post("bookings", at="+1h", **{"for": "5h"}, downtime=worker, preempt=True)["bookings"][0][
            "id"
        ]
        post(f"bookings/{downtime}/cancel")
        for verb in ("drain", "undrain"):
            http.post(f"/v1/workers/{worker}/{verb}").raise_for_status()
        token = post("tokens", role="user", user="eve")
        post("tokens/revoke", ids=[token["id"]])
        post("prune")
        assert http.get(f"/v1/jobs/{job}").status_code == 404
    me, found = lab.client.job(lab.submit("true")).info["user"], news()
    assert [one for one in brief(found[:-1]) if one[1] != "site.prune"] == [
        *(
            (me, f"job.{verb}", job)
            for verb in ("submit", "cancel", "retry", "hold", "update", "unhold", "cancel")
        ),
        *((me, f"lease.{verb}", lease) for verb in ("take", "release")),
        *((me, f"booking.{verb}", booking) for verb in ("add", "move", "extend")),
        (None, "booking.displace", booking),
        *((me, f"downtime.{verb}", downtime) for verb in ("add", "cancel")),
        *((me, f"worker.{verb}", worker) for verb in ("drain", "undrain")),
        *((me, f"token.{verb}", token["id"]) for verb in ("create", "revoke")),
    ]
    assert [one["detail"] for one in found[:3]] == ["sweep, 5,000 tasks", "tasks 1-3,7", "task 7, time 1h"]
    assert found[12]["detail"] == f"downtime {downtime} took its capacity"
    assert "sesame" not in str(found) and token["token"] not in str(found)
    assert [one["action"] for one in news(action=["move", "lease"])] == [
        "lease.take",
        "lease.release",
        "booking.move",
    ]
    assert news(until="1h") == [] and news(since="1h") == found


def test_an_executors_batches_make_one_entry(lab, news):
    with lab.client.executor() as executor:
        assert [executor.submit(abs, -number).result(60) for number in range(3)] == [0, 1, 2]
    assert [one["action"] for one in news()] == ["job.submit"]


def test_members_see_what_they_did_and_what_was_done_to_them(lab):
    ada, bob = (one.client.submit(["true"], hold=True) for one in (lab.ada, lab.bob))
    lab.boss.client.job(ada).cancel(reason="<b>too big</b>")
    bob.cancel()
    seen = lab.ada.json("events")
    assert {one["owner"] for one in seen} == {"ada"} and seen[0]["action"] == "token.create"
    assert brief(seen[-2:]) == [("ada", "job.submit", ada.id), ("boss", "job.cancel", ada.id)]
    line = lab.ada.dibs("events", ada.id, "--by", "boss").stdout.splitlines()[1]
    assert re.search(rf" boss +job.cancel +{ada.id} +ada +reason: <b>too big</b>$", line)
    assert lab.ada.json("events", "--by", "bob") == []
    assert "only an admin may see bob's events" in lab.ada.dibs("events", "--user", "bob", status=3).stderr
    assert bob.refresh().info["marks"][0]["text"] == "cancelled by bob"
    assert lab.bob.client.job(ada).info["marks"] == []


def test_a_retry_counts_each_held_task_of_a_split_array_once(lab):
    first = lab.ada.client.submit(["true"], **NOWHERE)
    job = lab.ada.client.submit(["true"], array="1-600", after=[first], **NOWHERE)
    lab.boss.dibs("hold", *(f"{job.id}.{index}" for index in range(1, 600, 2)))
    assert first.cancel() and job.refresh().state == "failed"
    done = lab.ada.dibs("retry", first.id, *(f"{job.id}.{index}" for index in range(100, 500)))
    assert f"note: only an admin can release 300 tasks of job {job.id}" in done.stderr
    assert job.refresh().info["tasks"]["failed"] == 0
    assert job.cancel() and first.cancel()


def test_an_admins_hold_outlasts_all_that_the_owner_tries(lab):
    first = lab.ada.client.submit(["true"], **NOWHERE)
    job = lab.ada.client.submit(["true"], array="1-4", after=[first], **NOWHERE)
    lab.boss.dibs("hold", job.id, "--reason", "wrong data")
    done = lab.ada.dibs("why", job.id)
    assert f"notice: job {job.id}: held by boss: wrong data" in done.stderr
    assert "Held by boss: wrong data." in done.stdout and "Ask an admin to release it" in done.stdout
    job.hold(reason="mine")
    for one in (job, job.tasks()[1]):
        with pytest.raises(NotAllowedError, match=f"job {one.id} was held by boss: wrong data"):
            one.unhold()
    assert first.cancel() and job.refresh().state == "failed"
    assert (
        f"note: only an admin can release 4 tasks of job {job.id}" in lab.ada.dibs("retry", first.id).stderr
    )
    job.tasks()[0].cancel().retry()
    job.cancel().retry()
    assert [task.info["why"] for task in job.tasks()] == ["held by boss"] * 4
    lab.boss.client.job(f"{job.id}.2").unhold()
    job.hold().unhold()
    assert [task.info["why"] == "held by boss" for task in job.tasks()] == [True, False, True, True]
    assert [mark["text"] for mark in job.info["marks"]] == ["3 tasks held by boss: wrong data"]
    lab.boss.client.job(job).unhold()
    assert job.hold().unhold().info["marks"] == []


def test_an_admins_limits_also_bind_retries_and_tasks_that_had_ended(lab):
    job = lab.ada.client.submit(["true"], array="1-2", time="9h", **NOWHERE)
    ended = job.tasks()[0].cancel()
    lab.boss.client.job(job).update(time="1h", priority=-5)
    for change in ({"time": "+1s"}, {"priority": 0}):
        with pytest.raises(NotAllowedError, match="so only an admin can raise it"):
            job.tasks()[1].update(**change)
    with pytest.raises(NotAllowedError, match="was given the time limit 1h by boss"):
        ended.retry(time="2h")
    assert (ended.retry().info["time_s"], ended.info["priority"]) == (3600, -5)
    with pytest.raises(NotAllowedError):
        ended.update(time="2h")
    assert job.update(time="10m", priority=-9).update(time="1h").info["time_s"] == 3600
    lab.boss.client.job(job).cancel().retry(time="3h")
    assert job.update(time="2h").info["time_s"] == 7200


def test_force_hurries_a_job_in_its_grace_and_the_reason_and_the_cursor_survive_a_crash(lab, tmp_path):
    with lab.client.lease(ttl="10m") as lease:
        job = lease.submit(STUBBORN, shell=True, grace="10m", name="stubborn")
        until(job.logs)
        cursor = lab.json("events", "-n", 1)[0]["cursor"]
        follower = lab.spawn(
            "events", "-f", "--json", "--cursor", cursor, "--cursor-file", tmp_path / "cursor"
        )
        lab.boss.client.job(job).cancel(reason="it fills the disk")
        assert json.loads(follower.stdout.readline())["reason"] == "it fills the disk"
        until(lambda: "term" in job.logs())
        kill(lab.server_pid)
        lab.dibs("server", "start")
        lab.dibs("cancel", job.id, "--force")
        said = lab.dibs("wait", job.id, "--timeout", "60s", status=1).stderr
        assert f"job {job.id} (stubborn) was cancelled by boss: it fills the disk" in said
        event = json.loads(follower.stdout.readline())
        assert (event["detail"], int(event["cursor"])) == ("with --force", int(cursor) + 2)
        until(lambda: (tmp_path / "cursor").read_text() == event["cursor"] + "\n")
        kill(follower.pid)
    assert [one["action"] for one in lab.json("events", "--cursor-file", tmp_path / "cursor")] == [
        "lease.release"
    ]


def test_bad_input_is_refused_and_changes_nothing(lab, news):
    job = lab.client.submit(["true"], hold=True)
    with lab.http() as http:
        for reason in ("", "x" * 257, "a\x1b[2J", "a\0"):
            for path in ("jobs/cancel", "jobs/hold"):
                answer = http.post(f"/v1/{path}", json={"ids": [job.id], "reason": reason})
                assert answer.json()["message"].startswith("reason: ")
            assert http.post("/v1/workers/atlas/drain", json={"reason": reason}).status_code == 400
        for query, words in (
            ("cursor=99999", "is past the newest event"),
            ("action=%25", "is not an action"),
            ("since=soon", "since: "),
        ):
            assert words in http.get(f"/v1/events?{query}").json()["message"]
    assert [one["action"] for one in news()] == ["job.submit"]

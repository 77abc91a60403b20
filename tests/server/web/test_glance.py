"""The routes behind the timeline."""

import time

import pytest

from tests.support.live_site import until


@pytest.mark.parametrize(
    "query",
    [
        "start=soon",
        "start=%2B2h&end=%2B1h",
        "end=%2B400d",
        "limit=101",
        "steps=0",
        "start=9999-12-31T23:00:00Z",
    ],
)
def test_a_bad_question_is_refused(shared, query):
    with shared.http() as http:
        assert http.get(f"/v1/timeline?{query}").json()["code"] == "invalid"


def test_changes_are_told_at_most_once_a_second(shared):
    with shared.http() as http, http.stream("GET", "/v1/changes") as stream:
        began, lines = time.monotonic(), filter(None, stream.iter_lines())
        for _ in range(3):
            for _ in range(5):
                shared.sh("true", hold=True)
            assert '"now"' in next(lines)
        assert time.monotonic() - began > 1.9


def test_a_released_lease_stays_in_the_past_and_a_cancelled_booking_goes(cold):
    site = cold.start("--gpu-ids", "0")  # On a site where much has run, short runs are only sampled.
    with site.client.lease(gpu=1, name="was here") as lease:
        job = lease.submit(["true"]).wait()
    booking = site.json("book", "add", "--at", "+1h", "--for", "1h")["id"]
    site.dibs("book", "cancel", booking)
    with site.http() as http:
        (worker,) = http.get("/v1/timeline").json()["workers"]
        assert http.get("/v1/timeline?search=no-such").json()["matching"] == 0
    bars = {bar["id"]: bar for bar in worker["bars"]}
    assert (bars[lease.id]["state"], bars[job.id]["inside"]) == ("released", lease.id) and booking not in bars
    assert bars[lease.id]["end"] == site.json("lease", "show", lease.id)["ended_at"]


def test_the_overview_lists_each_queued_job_with_its_own_start(shared):
    first = shared.sh("sleep 60", cpu=8, time="1h")
    until(lambda: first.refresh().state == "running")
    jobs = [shared.sh("true", cpu=8, time="1h", name=f"same-{n}", array=f"1-{n + 1}") for n in range(7)]
    with shared.http() as http:
        usual, heads = (http.get(f"/v1/overview{query}").json()["heads"] for query in ("", "?heads=7"))
        assert http.get("/v1/overview?heads=51").status_code == 400
    assert [(one["id"], one["name"], one["tasks"]) for one in heads] == [
        (job.id, f"same-{n}", n + 1) for n, job in enumerate(jobs)
    ]
    starts = [one["estimated_start"] for one in heads]
    assert len(usual) == 6 and starts == sorted(set(starts))
    assert "and 7 more waiting" in shared.dibs("top", "--once").stdout


def test_only_a_job_that_was_not_submitted_to_its_booking_may_outlast_it(shared):
    booking = shared.client.book(gpu=2, cpu=2, length="1h")
    own = shared.sh("sleep 60", gpu=1, booking=booking)
    other = shared.sh("sleep 60", gpu=1)
    until(lambda: other.refresh().state == "running")
    with shared.http() as http:
        now, later = (
            http.get("/v1/timeline", params={"start": start}).json()["workers"][0]["bars"]
            for start in ("-1h", "+2h")
        )
        following = shared.client.book(gpu=2, at="+3h", length="1h")
        (bar,) = http.get("/v1/timeline?start=%2B2h&end=%2B150m").json()["workers"][0]["bars"]
    booking.cancel()
    following.cancel()
    assert bar["own_end"] == following.info["start"]
    assert {one["id"]: one["may_outlast"] for one in now if one["state"] == "running"} == {
        own.id: False,
        other.id: True,
    }
    assert [(one["id"], one["own_end"]) for one in later] == [(other.id, None)]


def test_the_last_page_of_tasks_has_no_next_even_if_it_is_full(shared):
    array = shared.sh("true", array="1-4", hold=True)
    with shared.http() as http:
        pages = [http.get(f"/v1/jobs/{array.id}/tasks?limit=2&cursor={at}").json() for at in (0, 2)]
    assert [(len(page["jobs"]), page["next"]) for page in pages] == [(2, "2"), (2, None)]

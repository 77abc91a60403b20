"""The routes behind the timeline."""

import time

import pytest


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


def test_a_released_lease_stays_in_the_past_and_a_cancelled_booking_goes(shared):
    with shared.client.lease(gpu=1, name="was here") as lease:
        job = lease.submit(["true"]).wait()
    booking = shared.json("book", "add", "--at", "+1h", "--for", "1h")["id"]
    shared.dibs("book", "cancel", booking)
    with shared.http() as http:
        (worker,) = http.get("/v1/timeline").json()["workers"]
        assert http.get("/v1/timeline?search=no-such").json()["matching"] == 0
    bars = {bar["id"]: bar for bar in worker["bars"]}
    assert (bars[lease.id]["state"], bars[job.id]["inside"]) == ("released", lease.id) and booking not in bars
    assert bars[lease.id]["end"] == shared.json("lease", "show", lease.id)["ended_at"]

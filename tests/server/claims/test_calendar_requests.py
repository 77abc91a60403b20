"""What a calendar asks of the booking routes: shares of a worker, who is in the way, names and series."""

import pytest

from tests.support.live_site import until

GIB = 2**30
SLOT = {"at": "2099-03-01T09:00Z", "for": "2h"}
SERIES = {"at": "2099-03-01", "for": "2h", "cron": "0 9 * * *", "repeat_until": "2099-03-04"}


@pytest.fixture
def http(shared):
    with shared.http() as http:
        yield http
        for booking in http.get("/v1/bookings").json():
            http.post(f"/v1/bookings/{booking['id']}/cancel", json={})


def book(http, when=SLOT, **spec):
    return http.post("/v1/bookings", json=when | spec).json()["bookings"]


def check(http, when=SLOT, **spec):
    return http.post("/v1/bookings/check", json=when | spec).json()


@pytest.mark.parametrize(
    ("needs", "granted"),
    [
        ({"gpu": 1}, {"cpu": 4, "mem": 8 * GIB, "gpu": 1}),
        ({"device": "0,1"}, {"cpu": 8, "mem": 16 * GIB, "gpu": 2}),
        ({"gpu": 0.1}, {"cpu": 1, "mem": 819 * 2**20, "gpu": 0.1}),
        ({"gpu": 1, "cpu": 2}, {"cpu": 2, "mem": 8 * GIB, "gpu": 1}),
        ({"gpu": 1, "cpu": 6, "mem": "1GiB"}, {"cpu": 6, "mem": GIB, "gpu": 1}),
        ({}, {"cpu": 1}),
    ],
)
def test_gpus_come_with_their_share_of_what_is_not_named(http, needs, granted):
    found = check(http, needs=needs, share=True)
    assert (found["slots"][0]["granted"], found["warnings"]) == (granted, [])


def test_a_share_is_given_only_if_asked_and_shrinks_to_what_is_free(http):
    assert check(http, needs={"gpu": 1})["slots"][0]["granted"] == {"cpu": 1, "gpu": 1}
    book(http, needs={"cpu": 6, "mem": "15GiB"})
    for asap in (False, True):
        found = check(http, needs={"gpu": 1}, share=True, asap=asap)
        assert found["start"].startswith("2099-03-01T09:00")
        assert found["slots"][0]["granted"] == {"cpu": 2, "mem": GIB, "gpu": 1}
        assert "4 CPUs and 8GiB of memory, but less is available" in found["warnings"][0]
    book(http, needs={"mem": "1GiB"})
    assert book(http, needs={"gpu": 1}, share=True)[0]["granted"] == {"cpu": 1, "mem": 0, "gpu": 1}


def test_a_refusal_says_who_has_the_capacity_and_until_when(shared, http):
    (booking,) = book(http, needs={"device": 0}, name="demo")
    job = shared.sh("sleep 60", device=1, name="train")
    until(lambda: job.refresh().state == "running")
    holders = check(http, needs={"gpu": 2}, share=True)["holders"]
    assert [(one["id"], one["kind"], one["name"], one["user"], one["end"]) for one in holders] == [
        (booking["id"], "booking", "demo", booking["user"], booking["end"]),
        (job.id, "job", "train", booking["user"], None),
    ]


def test_a_booking_is_renamed_even_while_it_is_open(http):
    for (booking,) in (book(http, name="old"), book(http, {"for": "1h"}, name="old")):
        route = f"/v1/bookings/{booking['id']}"
        assert http.post(f"{route}/check", json={"name": "only checked"}).json()["available"]
        assert http.patch(route, json={"name": "bad\x1b"}).status_code == 400
        assert http.get(route).json()["name"] == "old"
        for name in ("new", ""):
            http.patch(route, json={"name": name})
            assert http.get(route).json() == booking | {"name": name or None}


def test_a_series_is_listed_and_cancelled_from_any_booking_on(http):
    ids, (single,) = [one["id"] for one in book(http, SERIES)], book(http)

    def listed(**query):
        return {one["id"]: one["recurs"] for one in http.get("/v1/bookings", params=query).json()}

    assert listed(series=ids[0]) == dict.fromkeys(ids, True) and listed(user="nobody") == {}
    for booking, body in ((single["id"], {"series": True}), (ids[0], {"series": True, "only": True})):
        assert http.post(f"/v1/bookings/{booking}/cancel", json=body).status_code == 400
    http.post(f"/v1/bookings/{ids[2]}/cancel", json={"series": True})
    assert listed(user=single["user"]) == {ids[0]: True, ids[1]: True, single["id"]: False}

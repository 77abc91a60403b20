"""Resizing bookings through the command, the API and the Python clients."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from dibs import AsyncClient, BusyError, InvalidError
from tests.support.live_site import until


@pytest.fixture
def client(shared):
    yield shared.client
    for booking in shared.client.bookings():
        booking.cancel(only=True)


def hours(booking):
    return f"{booking.info['start'][11:16]}-{booking.info['end'][11:16]}"


def test_edges_are_dragged_and_the_gpus_stay(shared, client):
    day = "2099-03-01T"
    booking = client.book(device=[1], at=datetime(2099, 3, 1, 9, tzinfo=UTC), length=timedelta(hours=4))
    rival = client.book(device="0,1", at=f"{day}14:00Z", until=f"{day}15:00Z")
    assert hours(booking.shorten("1h")) == "09:00-12:00"
    assert hours(booking.resize(at=f"{day}10:00Z")) == "10:00-12:00"
    assert hours(booking.resize(at=f"{day}08:00Z", until="14:00", timezone="UTC")) == "08:00-14:00"
    assert booking.info["devices"] == ["1"]
    assert booking.check_resize(length="7h")["blocked_by"] == [rival.id]
    assert booking.check_resize(gpu=2)["slots"][0]["devices"] == ["0", "1"]
    said = shared.dibs("book", "resize", booking.id, "--for", "7h", status=1).stderr
    assert f"held by booking {rival.id}" in said and "--asap" not in said
    said = shared.dibs("book", "resize", booking.id, "--device", "0", "--device", "1", "--mem", "1GiB").stderr
    assert said.endswith(", GPUs 0,1\n") and booking.refresh().granted == {"cpu": 1, "mem": 2**30, "gpu": 2}
    for changes, message in (
        ({}, "nothing to change"),
        ({"at": f"{day}15:00Z"}, "would end before it starts"),
        ({"until": f"{day}15:00Z", "length": "1h"}, "only once"),
        ({"gpu": 3}, "no worker can hold this booking"),
        ({"cpu": 2, "series": True}, "not one of a recurring series"),
    ):
        with pytest.raises(InvalidError, match=message):
            booking.resize(**changes)
    assert hours(booking.refresh()) == "08:00-14:00"


def test_a_series_changes_from_one_booking_on_and_all_or_none(shared, client):
    client.book(
        cron="0 9 * * *", at="2099-03-01", repeat_until="2099-03-03 12:00", length="2h", timezone="UTC"
    )
    first, second, third = client.bookings()
    client.book(cpu=8, at="2099-03-03T12:00Z", length="1h")
    with pytest.raises(BusyError, match="2099-03-03"):
        first.extend("2h", series=True)
    second.resize(at="2099-03-02T08:00Z", cpu=2, series=True)
    shared.dibs("book", "shorten", first.id, "--by", "1h", "--series")
    third.resize(gpu=1)
    found = [(hours(one.refresh()), one.granted["cpu"], one.granted["gpu"]) for one in (first, second, third)]
    assert found == [("09:00-10:00", 1, 0), ("08:00-10:00", 2, 0), ("08:00-10:00", 2, 1)]
    assert {one.info["series"] for one in (first, second, third)} == {first.id}


def test_an_open_booking_is_resized_around_its_jobs(shared, client):
    booking = client.book(cpu=2, gpu=2, length="1h")
    job = client.submit(["sleep", "600"], booking=booking, device=1)
    until(lambda: job.refresh().state == "running")
    with pytest.raises(BusyError, match=f"too small for job {job.id}"):
        booking.resize(gpu=0)
    with pytest.raises(InvalidError, match="has opened"):
        booking.resize(at="+10m")
    with pytest.raises(InvalidError, match="would end before it starts"):
        booking.shorten("2h")

    async def shrink():
        async with AsyncClient(shared.home) as other:
            same = await other.booking(booking)
            return await same.resize(at=same.info["start"], until="+2s", gpu=1)

    assert asyncio.run(shrink()).info["devices"] == ["1"]
    assert job.wait(30).reason == "expired"


def test_a_job_that_is_delayed_past_the_new_end_is_named(shared, client):
    booking = client.book(at="2099-03-01T09:00Z", length="4h")
    job = client.submit("true", booking=booking, at="2099-03-01T11:00Z")
    assert booking.check_resize(length="3h")["warnings"] == []
    said = shared.dibs("book", "shorten", booking.id, "--by", "2h").stderr
    assert f"ends before the --at of job {job.id}" in said


def test_a_limit_is_not_answered_with_asap(shared, client):
    with shared.http() as http:
        user = http.get("/v1/whoami").json()["user"]
    shared.dibs("quota", "set", user, "--max-booking-ahead", "1d")
    try:
        with pytest.raises(BusyError, match="max_booking_ahead") as refusal:
            client.book(at="+2d", length="1h")
    finally:
        shared.dibs("quota", "rm", user)
    assert "dibs quota set" in refusal.value.hint and "--asap" not in refusal.value.hint

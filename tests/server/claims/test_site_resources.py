"""Bookings of a site's resources, from the command line."""

from pathlib import Path

import pytest

from tests.support.live_site import LiveSite

TIB = 2**40
WORKFLOW = """
defaults: {time: 10m, grace: 0s}
steps:
  plan: {command: 'true'}
  fetch: {command: 'true', after: plan, resource: {scratch: 8T}}
  solve: {command: 'true', after: fetch, resource: {licence: 1}}
  tidy: {command: 'true', after: solve, resource: {scratch: 1T}}
"""


@pytest.fixture(scope="module")
def pooled_site(tmp_path_factory):
    site = LiveSite(tmp_path_factory.mktemp("pooled") / "home")
    pools = ("--site-resource", "licence=2", "--site-resource", "scratch=10T")
    yield site.start("--cpu", "2", "--mem", "4GiB", "--default-mem", "1GiB", *pools)
    site.close()


@pytest.fixture
def site(pooled_site):
    yield pooled_site
    for booking in pooled_site.client.bookings():
        booking.cancel()


def test_storage_is_booked_alone_in_sizes_and_a_job_draws_from_it(site):
    booking = site.json("book", "add", "--resource", "scratch=2T", "--for", "1h")
    assert booking["workers"] == ["(site)"]
    assert {name: amount for name, amount in booking["granted"].items() if amount} == {"scratch": 2 * TIB}
    assert "scratch=2TiB" in site.dibs("book", "ls").stdout
    job = site.sh("true", booking=booking["id"], resource={"scratch": "1.5T"}).wait()
    assert job.state == "succeeded" and job.info["needs"]["mem"] == 2**30
    refusal = site.dibs("book", "add", "--resource", "scratch=2", "--for", "1h", status=2).stderr
    assert "the size 2 has no unit" in refusal
    assert "has no worker" in site.dibs("book", "resize", booking["id"], "--gpu", "1", status=2).stderr


def test_a_recurring_booking_is_resized_and_moved_within_the_pool(site):
    book = site.client.book
    first = book(
        resource={"licence": 1}, at="2099-01-01", cron="0 9 * * *", repeat_until="2099-01-03", length="1h"
    )
    other = book(resource={"licence": 1}, cpu=1, at="2099-01-02 9:30", length="1h")
    assert other.info["workers"] != ["(site)"]
    assert (
        f"held by booking {other.id}"
        in site.dibs("book", "resize", first.id, "--series", "--resource", "licence=2", status=1).stderr
    )
    other.move(at="2099-01-02 10:00")
    first.resize(resource={"licence": 2}, series=True)
    assert [one.info["granted"]["licence"] for one in site.client.bookings()] == [2, 2, 1, 2]


@pytest.mark.soak
def test_a_workflow_holds_storage_across_the_steps_that_name_it(site):
    Path("jobs.yaml").write_text(WORKFLOW)
    hold = ("--workflow", "jobs.yaml", "--resource", "scratch=8T")
    blocker = site.client.book(resource={"scratch": "3T"}, at="+35m", length="1h")
    slots = {slot["name"]: slot for slot in site.json("book", "check", *hold)["slots"]}
    assert slots["scratch"]["start"] == slots["fetch"]["start"] == blocker.info["end"] > slots["plan"]["end"]
    assert slots["scratch"]["end"] == slots["tidy"]["end"] and slots["solve"]["granted"]["licence"] == 1
    refusal = site.dibs("book", "check", *hold[:3], "scratch=4T", status=2).stderr
    assert "step 'fetch' needs 8TiB of scratch, and the workflow holds only 4TiB of scratch" in refusal

    blocker.cancel()
    Path("jobs.yaml").write_text(
        WORKFLOW.replace("10m", "300ms")
        .replace("  plan: {command: 'true'}\n", "")
        .replace("after: plan, ", "")
    )
    jobs = site.json("book", "add", *hold)["steps"]
    site.client.wait(list(jobs.values()))
    (held,) = [one for one in site.json("book", "ls", "--all") if one["name"] == "scratch"]
    assert (held["state"], held["note"]) == ("released", "its steps ended")

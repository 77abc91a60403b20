"""The site resources that one site lends to another."""

from pathlib import Path

import pytest

from tests.support import releases
from tests.support.fleet import Fleet
from tests.support.live_site import until

pytestmark = pytest.mark.soak

POOLS = ("--site-resource", "licence=3", "--site-resource", "scratch=10T", "--site-resource", "matlab=1")
LATER = ("--site", "south", "--at", "2040-01-01T12:00Z", "--for", "1h")
WORKFLOW = """
defaults: {time: 3s, grace: 0s}
steps:
  fetch: {command: 'true'}
  solve: {command: 'true', after: fetch, resource: {licence: 1}}
"""


@pytest.fixture(scope="module")
def standing_sites(tmp_path_factory):
    fleet = Fleet(tmp_path_factory.mktemp("sites"))
    try:
        north = fleet.server("--name", "north", name="north")
        south = fleet.server("--name", "south", "--cpu", "4", *POOLS, name="south", worker=True)
        terms = ("--resource", "licence=2", "--resource", "scratch=4T")
        north.dibs(
            "peer", "add", "south", "--join", south.dibs("peer", "invite", "north", *terms).stdout.strip()
        )
        yield fleet, north, south
    finally:
        fleet.close()


@pytest.fixture
def sites(standing_sites):
    yield standing_sites[1:]
    for site in standing_sites[1:]:
        for booking in site.client.bookings():
            booking.cancel()


def refusal(site, *flags, status=2):
    return site.dibs("book", "add", *flags, status=status).stderr


def test_a_peer_gets_only_what_the_terms_lend(sites):
    north, south = sites
    assert "lends this site no matlab" in refusal(north, *LATER, "--resource", "matlab=1")
    assert "lends this site only 4TiB of scratch" in refusal(north, *LATER, "--resource", "scratch=5T")
    first = north.json("book", "add", *LATER, "--resource", "scratch=3T")
    assert first["workers"] == ["south/(site)"] and south.json("book", "ls")[0]["workers"] == ["(site)"]
    told = north.dibs("book", "add", *LATER, "--resource", "licence=1").stderr
    assert "note: the booking has no worker at south, so it takes no jobs" in told
    assert "no jobs" not in north.dibs("book", "add", *LATER, "--resource", "licence=1", "--cpu", "1").stderr
    assert "4TiB of scratch" in refusal(north, *LATER, "--resource", "scratch=2T", status=1)
    assert north.json("book", "add", *LATER, "--resource", "scratch=1T..9T")["granted"]["scratch"] == 2**40
    assert "no worker there" in north.dibs("submit", "--booking", first["id"], "--", "true", status=2).stderr
    unknown = south.dibs("token", "create", "--role", "peer", "--resource", "licnce=1", status=2).stderr
    assert "no site_resource 'licnce'" in unknown


def test_the_owner_holds_leases_and_longer_bookings_to_the_terms(sites):
    north, _ = sites
    first = north.json("book", "add", *LATER, "--resource", "licence=2")
    north.dibs("book", "add", *LATER, "--at", "2040-01-01T14:00Z", "--resource", "licence=1")
    north.dibs("book", "extend", first["id"], "--by", "1h")
    assert (
        "2 licence that is lent" in north.dibs("book", "extend", first["id"], "--by", "1h", status=1).stderr
    )
    north.dibs("book", "move", first["id"], "--at", "2040-01-02T12:00Z")
    take = ("lease", "take", "--site", "south", "--resource")
    lease = north.json(*take, "licence=2")
    assert "2 licence that is lent" in north.dibs(*take, "licence=1", status=1).stderr
    assert "matlab is not lent" in north.dibs(*take, "matlab=1", status=1).stderr
    north.dibs("lease", "release", lease["id"])


def test_a_peer_plans_around_the_owners_own_bookings(sites):
    north, south = sites
    south.dibs("book", "add", *LATER, "--resource", "licence=2")
    south.dibs("book", "add", *LATER, "--resource", "licence=1", "--cpu", "1", "--for", "2h")
    for beside in ((), ("--cpu", "1")):
        found = north.json("book", "check", *LATER, "--asap", "--resource", "licence=2", *beside)
        assert found["start"] == "2040-01-01T13:00:00.000Z"


def test_a_workflow_at_a_peer_holds_its_storage_until_its_last_step_has_ended(sites):
    north, south = sites
    Path("jobs.yaml").write_text(WORKFLOW)
    hold = ("--site", "south", "--workflow", "jobs.yaml", "--resource", "scratch=4T", "--at", "+3s")
    jobs = north.json("book", "add", *hold)["steps"]
    assert sorted(one["granted"].get("scratch", 0) for one in south.json("book", "ls"))[-1] == 4 * 2**40
    north.dibs("wait", *jobs.values())
    (held,) = [one for one in north.json("book", "ls", "--all") if one["name"] == "scratch"]
    assert (held["state"], held["note"]) == ("released", "its steps ended")
    until(lambda: not south.client.bookings())


def test_a_site_of_the_first_release_is_told_that_it_can_neither_lend_nor_borrow_them(
    standing_sites, tmp_path
):
    fleet, north, south = standing_sites
    source = releases.unpack("0.1.0", tmp_path / "release")
    old = fleet.server("--name", "old", *POOLS[:2], name="old", worker=True, PYTHONPATH=str(source))
    north.dibs("peer", "add", "old", "--join", old.json("token", "create", "--role", "peer")["token"])
    message = refusal(north, "--site", "old", "--for", "1h", "--resource", "licence=1")
    assert "old runs a version of dibs that can lend only what a worker has" in message
    token = south.json("token", "create", "--role", "peer", "--resource", "licence=1")["token"]
    old.dibs("peer", "add", "south", "--join", token)
    south.dibs("book", "add", *LATER, "--resource", "licence=1")
    assert "1 licence, and no worker has any" in refusal(old, *LATER, "--resource", "licence=1")
    old.dibs("book", "add", *LATER)

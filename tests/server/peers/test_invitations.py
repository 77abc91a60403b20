import os
import signal
from contextlib import closing

import pytest

from tests.support import releases
from tests.support.fleet import Fleet, nats_pid
from tests.support.live_site import kill, until

pytestmark = pytest.mark.soak


@pytest.fixture
def fleet(tmp_path):
    with closing(Fleet(tmp_path)) as fleet:
        yield fleet


def start(fleet, name, **options):
    return fleet.server("--name", name, "--cpu", "2", name=name, worker=True, **options)


def invite(site, name, *terms):
    return site.dibs("peer", "invite", name, *terms).stdout.strip()


def peers(site):
    return [(one["name"], one["state"], one["borrows_as"]) for one in site.json("peer", "ls")]


def peer_tokens(site):
    return [one for one in site.json("token", "ls") if one["role"] == "peer"]


def test_nothing_is_lent_without_lend_and_the_terms_change_only_with_a_new_token(fleet):
    north, south = start(fleet, "north"), start(fleet, "south")
    add = ("peer", "add", "south", "--join", invite(south, "north"))
    assert "needs --lend" in north.dibs(*add, "--user", "daemon", status=2).stderr
    assert "priority" in north.dibs(*add, "--lend", "--priority", "high", status=2).stderr
    assert "repeat the command with --lend" in north.dibs(*add).stderr
    assert (peers(north), peers(south), peer_tokens(north)) == ([("south", "reachable", None)], [], [])
    north.dibs(*add, "--lend", "--ttl", "1h")
    lease = south.json("lease", "take", "--site", "north")
    (token,) = peer_tokens(north)
    assert lease["must_end_at"] <= token["expires_at"]
    assert "on other terms" in north.dibs(*add, "--lend", "--user", "daemon", status=2).stderr
    north.dibs("token", "revoke", token["id"])
    north.dibs(*add, "--lend", "--user", "daemon")
    assert south.json("lease", "show", lease["id"])["state"] == "expired"
    south.dibs("lease", "take", "--site", "north")
    assert [one["user"] for one in north.json("lease", "ls")] == ["daemon"]
    assert "already a peer" in south.dibs("peer", "invite", "north", status=2).stderr


def test_only_an_invitation_is_answered_and_only_by_one_site(fleet):
    south, north, west = (start(fleet, name) for name in ("south", "north", "west"))
    plain = fleet.token("peer")
    assert "not an invitation" in north.dibs("peer", "add", "s", "--join", plain, "--lend", status=2).stderr
    assert (peers(north), peer_tokens(north)) == ([], [])
    theirs = north.json("token", "create", "--role", "peer")["token"]
    assert fleet.https(plain).post("/v1/peers/answer", json={"token": theirs}).status_code == 403
    add = ("peer", "add", "south", "--join", token := invite(south, "north"), "--lend")
    for text in ("dibs1_x", "x" * 2000):
        assert fleet.https(token).post("/v1/peers/answer", json={"token": text}).status_code in (400, 422)
    north.dibs(*add)
    assert "already a peer north" in west.dibs(*add, status=1).stderr
    assert south.json("peer", "ls")[0]["address"] in north.json("server", "status")["url"]
    unused = invite(south, "east")
    south.dibs("peer", "remove", "east")
    assert fleet.https(unused).get("/v1/whoami").status_code == 401
    personal = fleet.home("personal").start("--no-worker")
    assert "cannot lend" in personal.dibs(*add, status=2).stderr and peers(personal) == []


@pytest.mark.parametrize("victim", ["north", "south"])
def test_the_same_command_finishes_after_a_crash_in_the_middle(fleet, victim):
    sites = {name: start(fleet, name) for name in ("north", "south")}
    north, south = sites.values()
    add = ("peer", "add", "south", "--join", invite(south, "north"), "--lend")
    # While north's NATS is frozen, south has the answer, and cannot finish connecting.
    os.kill(frozen := nats_pid(north), signal.SIGSTOP)
    try:
        command = north.spawn(*add)
        until(lambda: peer_tokens(north))
        kill(sites[victim].server_pid)
    finally:
        os.kill(frozen, signal.SIGCONT)
    assert command.wait(60) != 0
    sites[victim].dibs("server", "start")
    north.dibs(*add)
    assert until(lambda: peers(south) == [("north", "reachable", "nobody")])
    assert peers(north) == [("south", "reachable", "nobody")] and len(peer_tokens(north)) == 1


def test_a_peer_that_is_down_is_removed_with_a_note_and_can_borrow_no_more(fleet):
    north, south = start(fleet, "north"), start(fleet, "south")
    north.dibs("peer", "add", "south", "--join", invite(south, "north"), "--lend")
    north.dibs("server", "stop")
    assert "north could not be told" in south.dibs("peer", "remove", "north").stderr
    north.dibs("server", "start")
    until(lambda: peers(north)[0][1] == "refused")
    assert north.dibs("peer", "remove", "south").stderr == ""
    assert peer_tokens(north) == peer_tokens(south) == []


def test_a_site_of_the_first_release_keeps_working_and_is_named_where_it_cannot(fleet, tmp_path):
    source = releases.unpack("0.1.0", tmp_path / "release")
    new, old = start(fleet, "new"), start(fleet, "old", PYTHONPATH=str(source))
    old.dibs("peer", "add", "new", "--join", invite(new, "old"))
    assert old.json("book", "add", "--site", "new", "--for", "1h")["state"] in ("confirmed", "active")
    assert len(old.json("offers", "--site", "new")) == 1
    add = ("peer", "add", "old", "--join", old.json("token", "create", "--role", "peer")["token"])
    assert "not an invitation" in new.dibs(*add, "--lend", status=2).stderr
    new.dibs(*add)
    assert "old runs dibs 0.1.0" in new.dibs("lease", "take", "--site", "old", status=1).stderr
    assert "left out" in new.dibs("lease", "take", "--site", "old", "--site", "new").stderr
    assert len(new.json("offers", "--site", "old")) == 1 and old.json("lease", "ls") == []
    assert "introduces no sites" in new.dibs("peer", "discover", status=1).stderr
    new.dibs("config", "set", "introduce", "old")
    assert old.json("peer", "ls")[0]["state"] == "reachable"

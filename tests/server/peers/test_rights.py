import asyncio
import struct

import nats
import pytest
from msgspec import Raw, msgpack

from dibs.client.http.leader_discovery import Remote, trusting
from dibs.link.nats import PEER_DOWN, PEER_UP, _seed
from dibs.model.protocol import peer_messages
from dibs.model.protocol.peer_messages import (
    BookingRequest,
    PeerReply,
    PeerRequest,
    Refusal,
    Step,
    Steps,
    Verb,
)
from dibs.model.resources import ONE_CPU, Shape
from dibs.system.home import Home
from tests.support.live_site import until

HOUR = ("--for", "1h", "--at", "2040-01-01T12:00Z")


def speak(owner, made, *packets, subject=None):
    """Sends packets as a peer, and gives the bytes of the replies up to that to a ping."""
    remote, address = Remote(Home(), made["token"]), owner.json("server", "status")["nats"]

    async def talk():
        tls, seed = trusting(remote.certificate()), _seed(remote.ticket.secret).decode()

        async def ignore(error):
            pass

        client = await nats.connect(
            f"tls://{address.rpartition('/')[2]}", tls=tls, nkeys_seed_str=seed, error_cb=ignore
        )
        inbox, replies = await client.subscribe(PEER_DOWN + made["id"]), []
        for packet in packets:
            await client.publish(subject or PEER_UP + made["id"], packet)
        await client.publish(PEER_UP + made["id"], request(Steps([]), 999))
        while msgpack.decode(data := (await inbox.next_msg(10)).data[12:], type=PeerReply).id != 999:
            replies.append(data)
        await client.close()
        return replies

    return asyncio.run(talk())


def request(asked, number=7, protocol=peer_messages.PROTOCOL):
    return struct.pack("!QHH", 1, 0, 1) + msgpack.encode(
        PeerRequest(protocol, number, Raw(msgpack.encode(asked)))
    )


def test_the_owner_decides_which_workers_how_much_and_at_what_priority_and_can_revoke(sites):
    a, c = sites.a, sites.c
    assert "no worker" in a.json("token", "create", "--role", "peer", "--require", "at=z")["notes"][0]
    sites.fleet.worker("spare", "--label", "lent=yes", cpu=4)
    sites.join("c", "a", "--user", "daemon", "--require", "lent", "--priority", "-1", "--ttl", "9000d")
    a.dibs("quota", "set", "daemon", "--cpu", "3")
    booking = c.json("book", "add", "--site", "a", "--cpu", "2", *HOUR)
    assert booking["workers"] == ["a/spare"] and c.json("peer", "ls")[0]["workers"] == 1
    assert [(one["user"], one["priority"]) for one in sites.bookings("a")] == [("daemon", -1)]
    assert "quota of 3 CPUs" in c.dibs("book", "check", "--site", "a", "--cpu", "2", *HOUR, status=1).stdout
    assert "outlast" in c.dibs("book", "check", "--site", "a", "--for", "9001d", status=1).stdout
    greedy = Steps(
        [
            Step(
                "x",
                1,
                Verb.HOLD,
                BookingRequest(Shape((("cpu", 1000),), require=("at=a",)), 2 * 10**12, 3 * 10**12),
            )
        ]
    )
    (reply,) = speak(a, sites.tokens["ca"], request(greedy))
    assert msgpack.decode(reply, type=PeerReply).told.standings[0].held is None

    assert "has 1 booking at a" in c.dibs("peer", "remove", "a", status=1).stderr
    a.dibs("token", "revoke", sites.tokens["ca"]["id"])
    assert not sites.bookings("a")
    until(lambda: c.json("book", "show", booking["id"])["state"] == "displaced")
    c.dibs("peer", "remove", "a")
    assert c.json("peer", "ls") == []


def test_a_peer_sees_no_user_command_or_name(sites):
    c = sites.c
    job = c.client.submit(["sleep", "100.5"], name="sesame", kind="sesame", time="1h")
    c.dibs("book", "add", *HOUR, "--name", "sesame")
    lease = c.json("lease", "take", "--name", "sesame", "--label", "sesame=sesame")["id"]
    replies = speak(
        c, sites.tokens["bc"], request(peer_messages.WatchCalendar()), request(peer_messages.ListLeases())
    )
    calendar, leases = (msgpack.decode(reply, type=PeerReply).told for reply in replies)
    assert [len(page.busy) for page in calendar.pages.values()] == [3] and len(leases.leases) == 1
    assert not any(word in b"".join(replies) for word in (b"sesame", b"sleep", job.info["user"].encode()))
    peer = sites.fleet.https(sites.tokens["ba"]["token"])
    for query in ({}, {"job": sites.a.submit("true")}):
        refused = peer.post("/v1/files/missing", params=query, json={"sizes": {"0" * 64: 10**11}})
        assert refused.status_code == 403 and job.info["user"] not in refused.text
    c.dibs("lease", "release", lease)
    job.cancel().wait()


def test_bad_messages_are_refused_and_logged_and_change_nothing(sites):
    c, mine = sites.c, sites.tokens["bc"]
    sites.a.dibs("book", "add", "--site", "c", *HOUR)
    before, (page,) = sites.bookings("c"), calendar(c, sites.tokens["ac"]).pages.values()
    theirs = request(Steps([Step(page.busy[0].ref, 9, Verb.CANCEL)]))
    assert [busy.ref for page in calendar(c, mine).pages.values() for busy in page.busy] == [None]
    replies = speak(
        c,
        mine,
        *(b"", b"junk" * 9, struct.pack("!QHH", 1, 0, 60_000) + b"x"),
        request({"type": "Steps", "steps": [{"ref": "../\n", "change": -1, "verb": 1}]}),
        request(peer_messages.Ping(), protocol=99),
        request(
            Steps([Step("y", 1, Verb.HOLD, BookingRequest(Shape((("cpu", -5),)), 2 * 10**12, 3 * 10**12))])
        ),
        request(Steps([Step("z", 1, Verb.HOLD, BookingRequest(ONE_CPU, 9, 3)), Step("w", 1, Verb.CONFIRM)])),
        theirs,
    )
    assert [isinstance(msgpack.decode(one, type=PeerReply).told, Refusal) for one in replies] == [
        1,
        1,
        0,
        0,
        0,
    ]
    assert speak(c, mine, theirs, subject=PEER_UP + sites.tokens["ac"]["id"]) == []
    assert sites.bookings("c") == before
    log = (c.home / "server.log").read_text()
    for said in ("malformed packet", "more than 8 MiB", "it is malformed", "speaks protocol 99", "cpu: "):
        assert said in log
    assert "Publish Violation" in (c.home / "nats.log").read_text()


def calendar(owner, made):
    return msgpack.decode(speak(owner, made, request(peer_messages.WatchCalendar()))[0], type=PeerReply).told


@pytest.mark.parametrize(
    ("name", "maker", "role", "said"),
    [
        ("other", "b", "peer", "already the peer b"),
        ("other", "a", "peer", "this site's own"),
        ("other", "c", "admin", "not a peer"),
        ("any", "c", "peer", "already means"),
    ],
)
def test_a_peer_that_cannot_be_added_is_refused(sites, name, maker, role, said):
    token = getattr(sites, maker).json("token", "create", "--role", role)["token"]
    assert said in sites.a.dibs("peer", "add", name, "--join", token, status=2).stderr


def post(site, path, **body):
    with site.http() as http:
        return http.post(f"/v1{path}", json=body).json()


def test_one_invitation_lends_both_ways_on_each_admins_terms_and_one_removal_ends_both(sites):
    b, c = sites.b, sites.c
    post(b, "/peers/c/remove", force=True)
    made = post(c, "/peers/invite", name="bee", lend={"user": "daemon", "priority": -1})
    for _ in range(2):  # As after a lost answer.
        assert post(b, "/peers/add", name="c", token=made["token"], lend={"priority": -2})["reachable"]
    assert (sites.take("b", site=["c"])["site"], sites.take("c", site=["bee"])["site"]) == ("c", "bee")
    lent = {name: [one for one in sites.leases(name) if one["site"] == name] for name in "bc"}
    assert [(one["user"], one["priority"]) for one in lent["b"] + lent["c"]] == [
        ("nobody", -2),
        ("daemon", -1),
    ]
    assert "c has bookings or leases" in post(b, "/peers/c/remove", force=False)["message"]
    assert post(b, "/peers/c/remove", force=True) == {"count": 2, "notes": []}
    assert not sites.leases("b") and not sites.leases("c")
    with c.http() as http:
        assert http.get("/v1/peers").json() == []
        assert made["id"] not in [one["id"] for one in http.get("/v1/tokens").json()]
    sites.join("b", "c")


def test_a_site_is_introduced_only_while_both_it_and_the_introducer_are_willing(sites):
    def introduced():
        with sites.a.http() as http:
            found = http.get("/v1/peers/introduced").json()["items"]
        return [(one["name"], one["contact"], one["introduced_by"], one["peer"]) for one in found]

    sites.c.dibs("config", "set", "introduce_as", "<Cy> cy@example.org")
    assert introduced() == []
    sites.b.dibs("config", "set", "introduce", "a, c, nobody")
    assert introduced() == [("c", "<Cy> cy@example.org", ["b"], "c")]
    (to_a, to_c) = sites.b.dibs("peer", "ls").stdout.splitlines()[1:]
    assert "until its admin sets introduce_as" in to_a and "introduced to the sites" in to_c
    sites.c.dibs("config", "unset", "introduce_as")
    assert introduced() == []

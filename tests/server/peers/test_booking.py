import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import pytest

from tests.support.live_site import kill, until

NOON, ONE, TWO = (f"2040-01-01T{hour}:00:00.000Z" for hour in (12, 13, 14))
ALL = ("--site", "a", "--site", "b", "--site", "c")
HOUR = ("--cpu", "2", "--for", "1h", "--at", NOON)


@contextmanager
def frozen(site):
    os.kill(pid := site.server_pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def spans(sites):
    """What each site has on its own workers."""
    return {
        name: [(one["start"], one["end"]) for one in sites.bookings(name) if one["site"] == name]
        for name in "abc"
    }


def everywhere(*span):
    return dict.fromkeys("abc", [span] if span else [])


def test_a_booking_takes_the_earliest_slot_free_at_all_and_is_moved_extended_and_cancelled_whole(sites):
    a = sites.a
    rival = sites.b.json("book", "add", *HOUR, "--name", "sesame")["id"]
    refused = a.json("book", "check", *ALL, *HOUR, status=1)
    assert (refused["available"], refused["warnings"]) == (False, ["at b, the capacity is taken"])
    assert "at b" in a.dibs("book", "add", *ALL, *HOUR, status=1).stderr
    booking = a.json("book", "add", *ALL, *HOUR, "--asap")
    assert (booking["state"], booking["start"]) == ("confirmed", ONE)
    assert [part["site"] for part in booking["parts"]] == list("abc") and len(booking["workers"]) == 3

    a.dibs("book", "move", booking["id"], "--at", "2040-01-01T12:30Z", status=1)
    sites.b.dibs("book", "cancel", rival)
    assert spans(sites) == everywhere(ONE, TWO)
    a.dibs("book", "move", booking["id"], "--at", "2040-01-01T12:30Z")
    a.dibs("book", "move", booking["parts"][2]["id"], "--at", NOON)
    a.dibs("book", "extend", booking["id"], "--by", "1h")
    assert spans(sites) == everywhere(NOON, TWO)

    rival = sites.c.json("book", "add", "--for", "1h", "--at", TWO)["id"]
    assert (
        "at c, the capacity is taken"
        in a.dibs("book", "extend", booking["id"], "--by", "1h", status=1).stderr
    )
    sites.c.dibs("book", "cancel", rival)
    assert spans(sites) == everywhere(NOON, TWO)
    handle = a.client.booking(booking["id"]).shorten("1h")
    assert spans(sites) == everywhere(NOON, ONE)
    handle.resize(at=ONE, until=TWO)
    assert spans(sites) == everywhere(ONE, TWO)
    assert "only its times can change" in a.dibs("book", "resize", handle.id, "--cpu", "1", status=2).stderr
    a.dibs("book", "cancel", booking["id"])
    assert spans(sites) == everywhere() and a.json("book", "show", booking["id"])["state"] == "cancelled"


@pytest.mark.parametrize("wanted", [(["a", "c"], ["b", "c"]), (["a", "b"], ["b", "a"])])
def test_of_two_sites_that_race_for_the_last_slot_exactly_one_wins(sites, wanted):
    with sites.a.http() as a, sites.b.http() as b, ThreadPoolExecutor(2) as pool:
        for day in range(10, 20):
            body = {"needs": {"cpu": 2}, "for": "1h", "at": f"2040-02-{day}T12:00Z"}
            answers = pool.map(
                lambda http, at, body=body: http.post("/v1/bookings", json=body | {"site": at}),
                (a, b),
                wanted,
            )
            assert sorted(answer.status_code for answer in answers) == [201, 409]
    assert sum(map(len, spans(sites).values())) == 20


@pytest.mark.soak
def test_a_silent_peer_is_unknown_and_lists_without_it_are_partial(sites):
    a = sites.a
    booking = a.json("book", "add", *ALL, *HOUR)["id"]
    lease = sites.c.json("lease", "take", "--name", "sesame")["id"]
    with frozen(sites.b):
        commands = [
            ("book", "check", *ALL, "--for", "1h", "--asap"),
            ("book", "add", *ALL, "--for", "1h", "--asap"),
            *(("peer", "ls"), ("offers", *ALL), ("lease", "ls", *ALL)),
        ]
        with ThreadPoolExecutor(5) as pool:
            check, add, peers, offers, leases = pool.map(
                lambda one: a.dibs(*one, "--json", status=None), commands
            )
        answer = json.loads(check.stdout)
        assert answer["available"] is None and answer["warnings"][0].startswith("b does not answer")
        assert add.returncode == check.returncode == 1 and "unknown: b does not answer" in add.stderr
        assert [(one["name"], one["reachable"]) for one in json.loads(peers.stdout)] == [
            ("b", False),
            ("c", True),
        ]
        assert [(one["site"], one["partial"]) for one in json.loads(offers.stdout)] == [
            ("a", True),
            ("c", True),
        ]
        assert [(one["id"], one["user"]) for one in json.loads(leases.stdout)] == [(f"c/{lease}", None)]
        assert (
            "partial, and lacks b" in offers.stderr
            and leases.returncode == 1
            and "sesame" not in leases.stdout
        )
        assert "b has not been notified yet" in a.dibs("book", "cancel", booking, status=1).stderr
        assert a.json("book", "show", booking)["state"] == "cancelling"
    until(lambda: a.json("book", "show", booking)["state"] == "cancelled")
    assert spans(sites) == everywhere()
    sites.c.dibs("lease", "release", lease)


@pytest.mark.parametrize("victim", "ac")
def test_after_a_kill_in_the_middle_the_sites_converge_on_all_or_none(sites, victim):
    site, pid = getattr(sites, victim), getattr(sites, victim).server_pid

    def book():
        with sites.a.http() as http:
            for day in range(100, 400):
                body = {"for": "1h", "at": f"+{day}d", "site": list("abc")}
                if http.post("/v1/bookings", json=body).status_code != 201:
                    return

    with ThreadPoolExecutor(1) as pool:
        pool.submit(book)
        until(lambda: len(sites.bookings("b")) > 3)
        kill(pid)
    site.dibs("server", "start")

    def converged():
        found, states = spans(sites), {one["state"] for name in "abc" for one in sites.bookings(name)}
        return states == {"confirmed"} and found["a"] == found["b"] == found["c"] and len(found["a"]) >= 3

    until(converged, 60)


@pytest.mark.soak
def test_a_part_that_its_owner_withdraws_takes_the_others_with_it(sites):
    booking = sites.a.json("book", "add", *ALL, *HOUR)["id"]
    assert (
        "a peer's" in sites.c.dibs("book", "move", sites.bookings("c")[0]["id"], "--at", TWO, status=2).stderr
    )
    sites.c.dibs("book", "add", *HOUR, "--preempt")
    until(lambda: not sites.bookings("b"))
    shown = sites.a.dibs("book", "show", booking, "--json")
    assert json.loads(shown.stdout)["state"] == "displaced" and "at c, booking" in shown.stderr


@pytest.mark.soak
def test_a_watch_follows_peers_and_edits_and_its_stream_closes_when_it_leaves(sites):
    def plan(site):
        Path("plan.toml").write_text(
            f'[steps.one]\ncommand = "true"\ncpu = 2\ntime = "1h"\nsite = "{site}"\n'
        )

    def streams():
        log = (sites.b.home / "server.log").read_text()
        return log.count("is watching") - log.count("has stopped watching")

    plan("b")
    watch = sites.a.spawn("book", "check", "--workflow", "plan.toml", "--at", NOON, "--watch", "--json")
    answers = (json.loads(line) for line in watch.stdout)
    assert next(answers)["available"] is True
    until(streams)
    sites.b.dibs("book", "add", *HOUR)
    assert next(answers)["available"] is False
    with frozen(sites.b):
        assert next(answers)["available"] is None
    assert next(answers)["available"] is False
    plan("nowhere")
    assert b"no site 'nowhere'" in watch.stderr.readline()
    until(lambda: not streams())
    plan("c")
    assert next(answers)["slots"][0]["site"] == "c"
    watch.terminate()
    until(lambda: [one["watchers"] for one in sites.a.json("peer", "ls")] == [0, 0])


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (("--site", "bb"), "there is no site 'bb'"),
        (("--site", "b", "--cpu", "3"), "at b: no worker can"),
        (("--site", "b", "--preempt"), "--preempt cannot go with a peer"),
        (("--site", "b", "--cron", "@daily"), "neither --cron"),
    ],
)
def test_what_cannot_be_booked_at_a_peer_is_refused(sites, flags, said):
    assert said in sites.a.dibs("book", "add", "--for", "1h", *flags, status=2).stderr


@pytest.mark.parametrize("when", [(), ("--at", "+1m", "--asap")])
def test_every_site_waits_out_the_grace_of_what_has_to_make_way_at_one(sites, when):
    jobs = [
        site.client.submit(["sleep", "100"], cpu=2, preemptible=True, grace=grace)
        for site, grace in ((sites.a, "5m"), (sites.b, "10m"))
    ]
    until(lambda: all(job.refresh().state == "running" for job in jobs))
    booking = sites.a.json("book", "add", *ALL, "--for", "1h", *when)
    assert spans(sites) == everywhere(booking["start"], booking["end"])
    assert 600 < (datetime.fromisoformat(booking["start"]) - datetime.now(UTC)).total_seconds() + 30 < 640
    for job in jobs:
        job.cancel().wait()


def test_a_check_counts_what_others_hold_of_a_shared_quota(sites):
    sites.c.dibs("quota", "set", "nobody", "--cpu", "1")
    sites.b.dibs("book", "add", "--site", "c", "--for", "1h", "--at", NOON)
    booking = sites.a.json("book", "add", "--site", "c", "--for", "1h", "--at", NOON, "--asap")
    sites.c.dibs("quota", "set", "nobody", "--cpu", "none")
    assert booking["start"] == ONE


def test_the_best_offer_of_all_the_sites_is_leased_and_a_tie_goes_to_the_first_named(sites):
    a = sites.a
    assert sites.take("a", site=["b", "a"])["site"] == "b"
    # b now fits one CPU exactly, a covers two, and c would be left with an idle GPU.
    with a.http() as http:
        offers = http.post("/v1/sites/offers", params={"site": ["c", "a", "b"]}, json={}).json()["items"]
    assert [one["site"] for one in offers] == ["b", "a", "c"]
    assert sites.take("a", site=["b", "a"], cpu="1..2")["site"] == "a"
    assert sites.take("a", site=["b", "c"], prefer=["at=c"])["site"] == "c"
    assert sites.take("a", offer=offers[2]["id"])["worker"] == offers[2]["id"]
    refusal = sites.take("a", site=["a", "b", "c"], cpu=2)["message"]
    assert all(f"at {name}, nothing that large" in refusal for name in "abc")
    assert sites.take("a", site=["a", "c"], wait=True)["state"] == "waiting"

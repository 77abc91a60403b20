import asyncio
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import dibs
from tests.support.live_site import kill, until

pytestmark = pytest.mark.soak


def test_requests_that_race_for_one_offer_fall_to_the_others(sites):
    with ThreadPoolExecutor(4) as pool:
        taken = list(pool.map(lambda _: sites.take("a", site=["b", "c", "a"], cpu=2), range(4)))
    assert sorted(one.get("site", "none") for one in taken) == ["a", "b", "c", "none"]


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ({"site": ["a", "b"], "gpu": 1, "wait": True}, "at a, no worker could hold it; at b, no worker"),
        ({"site": ["c"], "gpu": 2, "wait": True, "group": "nil"}, "there is no group"),
        ({"site": ["d"]}, "there is no site"),
        ({"site": ["b"], "offer": "c/w"}, "which --site does not name"),
        ({"offer": "c/"}, "names no worker"),
        ({"site": ["b"], "cpu": 99}, "at b, no worker that is lent to this site could hold it"),
        ({"site": ["b"], "ttl": "0s"}, "at least 1s"),
    ],
)
def test_a_lease_that_cannot_be_had_is_refused_with_the_cause(sites, spec, said):
    assert said in sites.take("a", **spec)["message"]


def wait_for(site, *flags):
    command = site.spawn("lease", "take", "--wait", "--json", *flags, text=True)
    return command, command.stderr.readline()


def granted(command):
    return json.loads(command.communicate(timeout=30)[0])


@pytest.mark.parametrize("freed", ["a", "b"])
def test_a_waiting_lease_takes_whichever_site_is_free_first_and_only_that(sites, freed):
    a, held = sites.a, {name: sites.take(name, cpu=2)["id"] for name in "ab"}
    command, said = wait_for(a, "--site", "a", "--site", "b", "--cpu", "2")
    (queued,) = (one["id"] for one in sites.leases("a") if one["state"] == "waiting")
    assert f"as lease {queued} in this site's queue" in said
    getattr(sites, freed).dibs("lease", "release", held[freed])
    assert granted(command)["site"] == freed
    assert a.json("lease", "show", queued)["state"] == ("active" if freed == "a" else "released")
    assert len(sites.leases("b")) == 1


@pytest.mark.parametrize("named", [["--site", "c"], ["--site", "a", "--site", "b", "--site", "c"]])
def test_a_lease_waits_for_the_only_peer_that_could_hold_it_and_through_a_restart(sites, named):
    held = sites.take("c", gpu=1)["id"]
    command, said = wait_for(sites.a, *named, "--gpu", "1")
    assert said == "note: no site has an offer now; waiting for one\n"
    sites.a.dibs("server", "restart")
    sites.c.dibs("lease", "release", held)
    assert granted(command)["devices"] == ["0"] and len(sites.leases("a")) == 1


def test_a_wait_that_is_given_up_leases_nothing(sites):
    async def give_up():
        async with dibs.AsyncClient(home=sites.a.home) as client, asyncio.timeout(1):
            await client.lease(site=["a", "b"], cpu=2, ttl="1h", wait=True).__aenter__()

    held = [sites.take(name, cpu=2)["id"] for name in "ab"]
    with pytest.raises(TimeoutError):
        asyncio.run(give_up())
    assert [one["id"] for one in sites.leases("a")] == held[:1]
    sites.b.dibs("lease", "release", held[1])
    assert "on b/" in sites.a.dibs("lease", "take", "--site", "b", "--cpu", "2").stderr


def test_a_lease_does_not_wait_for_more_than_the_quota(sites):
    sites.b.dibs("quota", "set", "nobody", "--cpu", "1")
    try:
        said = sites.a.dibs("lease", "take", "--site", "b", "--cpu", "2", "--wait", status=2).stderr
        assert "quota of 1 CPU" in said and "waiting would not change that" in said
    finally:
        sites.b.dibs("quota", "set", "nobody", "--cpu", "none")


def test_the_owners_quota_binds_a_lease_and_its_renewals(sites):
    a, b = sites.a, sites.b
    lease = a.json("lease", "take", "--site", "b", "--cpu", "2")
    b.dibs("quota", "set", "nobody", "--cpu", "1")
    try:
        cut = a.json("lease", "renew", lease["id"], "--ttl", "5h")
        assert "quota is now 1 CPU" in cut["note"]
        assert cut["must_end_at"] == cut["expires_at"] < lease["must_end_at"]
        assert "when b takes it back" in a.dibs("lease", "renew", lease["id"], status=1).stderr
        assert "exceed this site's quota of 1 CPU" in sites.take("a", site=["b"])["message"]
    finally:
        b.dibs("quota", "set", "nobody", "--cpu", "none")


def test_a_lease_ends_at_the_peer_when_its_holder_is_silent_and_not_while_it_renews(sites):
    async def hold():
        async with dibs.AsyncClient(home=sites.a.home) as client, client.lease(site="b", ttl="3s") as lease:
            first = sites.leases("b")[0]["expires_at"]
            silent = sites.take("a", site=["c"], ttl="4s")
            await asyncio.to_thread(until, lambda: not sites.leases("c"))
            assert sites.leases("b")[0]["expires_at"] > first
            assert [one["id"] for one in sites.leases("a")] == [lease.id]
            assert sites.a.json("lease", "show", silent["id"])["state"] == "expired"

    asyncio.run(hold())


def test_a_frozen_peer_is_left_out_with_a_warning_and_hears_of_a_release_later(sites):
    a, b = sites.a, sites.b
    earlier, pid = sites.take("a", site=["b"])["id"], b.server_pid
    os.kill(pid, signal.SIGSTOP)
    try:
        said = a.dibs("lease", "take", "--site", "b", "--site", "c").stderr
        assert "b does not answer within 2 s, so it was left out" in said and "on c/" in said
        assert "b has not answered yet" in a.dibs("lease", "release", earlier).stderr
    finally:
        os.kill(pid, signal.SIGCONT)
    until(lambda: not sites.leases("b"))


@pytest.mark.skipif(os.getuid() != 0, reason="a peer's jobs run as nobody, which takes a root worker")
def test_a_lease_outlives_a_crash_of_either_server_but_not_the_death_of_its_site(sites):
    a, b = sites.a, sites.b
    with a.client.lease(site="b", ttl="20s") as lease:
        job = lease.submit("echo begun; sleep 1000", shell=True)
        until(job.logs)
        for site in (a, b):
            kill(site.server_pid)
            site.dibs("server", "start")
        until(lambda: not a.json("lease", "renew", lease.id)["warnings"])
        assert job.refresh().state == "running" and len(sites.leases("b")) == 1
    job.wait(30)
    job = a.sh("echo begun; sleep 1000", lease=(orphan := sites.take("a", site=["b"], ttl="1m")["id"]))
    until(job.logs)
    a.dibs("lease", "renew", orphan, "--ttl", "5s")
    kill(a.server_pid)
    until(lambda: not sites.leases("b") and not b.client.jobs(), 60)
    a.dibs("server", "start")
    assert job.wait(30).reason == "expired"
    until(lambda: a.json("lease", "show", orphan)["state"] == "expired")

import asyncio
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

import dibs
from tests.support.live_site import alive, kill, pid_in, until


def take(site, *arguments):
    return site.dibs("lease", "take", *arguments).stdout.strip()


def test_fifty_callers_race_for_ten_cpus(cold):
    cold.start("--cpu", "10")
    with cold.http() as http, ThreadPoolExecutor(50) as pool:
        statuses = list(pool.map(lambda _: http.post("/v1/leases", json={}).status_code, range(50)))
    assert sorted(statuses) == [201] * 10 + [409] * 40
    assert cold.json("offers", status=1) == []


def test_an_offer_is_taken_and_jobs_share_its_workspace(site):
    (offer,) = site.json("offers", "--cpu", "1..8")
    lease = take(site, "--offer", offer["id"], "--cpu", "1..8", "--label", "for=debugging")
    site.dibs("run", "--lease", lease, "--shell", "echo kept > $DIBS_WORKSPACE/file")
    assert site.dibs("run", "--lease", lease, "--shell", "cat $DIBS_WORKSPACE/file").stdout == "kept\n"
    (listed,) = site.json("lease", "ls")
    assert (listed["id"], listed["granted"]["cpu"], listed["labels"]) == (lease, 2, {"for": "debugging"})
    assert (
        "for=debugging" in site.dibs("lease", "show", lease).stdout
        and lease in site.dibs("lease", "ls").stdout
    )
    assert "busy" in site.dibs("lease", "take", status=1).stderr
    site.dibs("lease", "release", lease)
    assert site.json("lease", "show", lease)["state"] == "released" and "cpu=2" in site.dibs("offers").stdout


def test_a_lease_that_is_not_renewed_ends_its_jobs_and_can_be_inspected_for_a_day(site):
    lease = take(site)
    job = site.sh("touch $DIBS_WORKSPACE/file; echo $$ > pid; exec sleep 300", lease=lease)
    pid = pid_in("pid")
    site.dibs("lease", "renew", lease, "--ttl", "1s")
    assert job.wait().reason == "expired" and not alive(pid)
    site.dibs("prune")
    shown = site.json("lease", "show", lease)
    assert shown["state"] == "expired" and Path(shown["workspace"], "file").exists()
    with closing(sqlite3.connect(site.home / "dibs.db")) as store, store:
        store.execute("UPDATE claims SET closed_at = closed_at - 86400000")
    site.dibs("prune")
    assert site.json("lease", "ls", "--all") == [] and not Path(shown["workspace"]).exists()


@pytest.mark.soak
def test_after_an_outage_longer_than_the_ttl_the_holder_can_still_renew(site):
    lease = take(site, "--ttl", "3s")
    job = site.sh("sleep 3.5; echo $$ > pid; exec sleep 300", lease=lease)
    until(lambda: site.processes("worker.keeper"))
    kill(site.server_pid)
    pid = pid_in("pid")
    site.dibs("lease", "renew", lease, "--ttl", "1m")
    assert job.refresh().state == "running" and alive(pid)


@pytest.mark.soak
def test_wait_queues_for_longer_than_the_ttl(site):
    holder = site.sh("sleep 5", cpu=2)
    assert site.json("lease", "take", "--wait", "--ttl", "3s")["state"] == "active"
    assert holder.refresh().state == "succeeded"


def test_python_renews_in_the_background_and_releases(site):
    with site.client.lease(cpu=(1, 8), ttl="3s") as lease:
        assert lease.granted["cpu"] == 2
        assert lease.submit("sleep 4").wait().state == "succeeded"
        left = lease.submit("sleep 300")
    assert left.wait().reason == "expired" and lease.info["state"] == "released"


def test_python_raises_when_the_lease_is_lost(site):
    with pytest.raises(dibs.LeaseLostError), site.client.lease() as lease:
        site.dibs("lease", "release", lease.id)
        with pytest.raises(dibs.LeaseLostError):
            lease.submit("true")


@pytest.mark.soak
def test_the_async_client_leases_too(site):
    async def main():
        async with dibs.AsyncClient() as client:
            await client.submit("sleep 0.5", cpu=2)
            async with client.lease(ttl="3s", wait=True) as lease:
                assert (await (await lease.submit("sleep 4")).wait()).state == "succeeded"
            assert lease.info["state"] == "released"

    asyncio.run(main())

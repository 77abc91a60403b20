import asyncio
import os
import signal
from contextlib import closing
from pathlib import Path

import httpx
import psutil
import psycopg
import pytest

from dibs import AsyncClient
from dibs.model.errors import StoreAwayError
from dibs.store.db.connect import open_database
from tests.support.fleet import nats_pid
from tests.support.live_site import gate, kill, pid_in, until
from tests.support.tiers import by_tier


def role(server):
    return server.json("server", "status")["role"]


@pytest.mark.parametrize("fault", ["killed with its NATS", pytest.param("frozen", marks=pytest.mark.soak)])
def test_a_standby_takes_over_and_everyone_follows(fleet, postgres, fault):
    store = ("--store", postgres.new_database())
    first = fleet.server(*store, "--cpu", "1", "--label", "own=yes", worker=True)
    ada = fleet.home("laptop", DIBS_TOKEN=fleet.token("admin"))
    fleet.worker("a", cpu=2)
    second = fleet.server(*store, name="second")
    assert (role(first), role(second)) == ("leader", "standby")
    until(lambda: len(ada.json("server", "status")["servers"]) == 2)
    assert len(second.json("worker", "ls")) == 2

    old = ada.sh("echo early", require="name=a").wait()
    long = ada.sh(f"echo $$ >> long; {gate('go')}; echo done", require="own")
    array = ada.sh("echo {} >> ledger; sleep 0.05", array="1-100", lost_retries=0)
    following = ada.spawn("logs", "-f", long.id)
    pid_in("long")
    until(Path("ledger").exists)
    leader = first.server_pid
    if fault == "frozen":
        os.kill(leader, signal.SIGSTOP)
    else:
        kill(leader, nats_pid(first))
    during = ada.sh("echo during >> ledger")
    assert role(second) == "leader"

    async def look():
        async with AsyncClient(ada.home, token=ada.env["DIBS_TOKEN"]) as client:
            return (await (await client.job(during.id)).wait()).state

    assert asyncio.run(look()) == "succeeded"
    if fault == "frozen":
        os.kill(leader, signal.SIGCONT)
    else:
        first.dibs("server", "start")
    assert role(first) == "standby"
    Path("go").touch()
    assert [job.state for job in first.client.wait([long.id, array.id])] == ["succeeded"] * 2
    assert sorted(Path("ledger").read_text().split()) == sorted([*map(str, range(1, 101)), "during"])
    assert len(Path("long").read_text().split()) == 1 and len(ada.client.jobs(all=True)) == 4
    assert (following.communicate()[0], old.logs()) == (b"done\n", "early\n")
    second.dibs("server", "stop")
    assert ada.sh("true", require="name=a").wait().state == "succeeded" and role(first) == "leader"


@pytest.mark.soak
def test_an_outage_of_postgresql_costs_no_running_job(fleet, postgres):
    server = fleet.server("--store", postgres.new_database(), "--worker-timeout", "3s")
    fleet.worker("a")
    job = server.sh(f"echo $$ > pid; {gate('go')}; echo done", lost_retries=0)
    pid_in("pid")
    postgres.crash()
    try:
        Path("go").touch()
        until(lambda: role(server) == "standby")
    finally:
        postgres.start()
    assert job.wait().logs() == "done\n"


@pytest.mark.soak
def test_one_command_moves_a_running_site_to_postgresql(site, postgres, fleet):
    url = postgres.new_database()
    done = site.sh("echo {} $A", each_line=["x", "y"], env={"A": "b"}, key="k").wait()
    running = site.sh(f"echo $$ > pid; {gate('go')}")
    waiting = site.sh("true", after=running)
    booking = site.json("book", "add", "--at", "+1d", "--for", "1h")
    pid_in("pid")
    site.dibs("server", "move", url)
    assert site.json("server", "status")["store"] == "postgresql" and not (site.home / "dibs.db").exists()
    assert (
        "hunter2"
        not in str(psutil.Process(site.server_pid).cmdline()) + (site.home / "server.log").read_text()
    )
    assert (done.info, done.logs()) == (site.client.job(done).info, "x b\ny b\n")
    assert site.json("book", "show", booking["id"])["start"] == booking["start"]
    Path("go").touch()
    assert waiting.wait().state == "succeeded" and len(running.refresh().info["attempts"]) == 1
    assert int(site.submit("true")) > int(booking["id"])

    restored = fleet.home("restored")
    restored.home.mkdir()
    site.dibs("backup", restored.home / "dibs.db")
    assert restored.json("show", done.id)["state"] == "succeeded"
    assert "already holds a site" in restored.dibs("server", "move", url, status=2).stderr
    site.dibs("server", "stop")
    site.start("--cpu", "1").dibs("show", done.id)


def test_a_database_that_cannot_be_used_is_named_without_its_password(cold, postgres):
    done = cold.dibs("server", "start", "--store", postgres.url("missing"), status=3)
    assert "does not exist" in done.stderr and "hunter2" not in done.stderr
    with psycopg.connect(url := postgres.new_database()) as connection:
        connection.execute("CREATE SCHEMA dibs; CREATE TABLE dibs.theirs (a int)")
    assert "not a store of dibs" in cold.dibs("server", "start", "--store", url, status=3).stderr


@pytest.mark.soak
def test_every_worker_leaves_a_nats_server_that_has_gone(fleet, postgres):
    store = ("--store", postgres.new_database(), "--worker-timeout", "8s")
    first, second = fleet.server(*store), fleet.server(*store, name="second")
    for name in "abcd":
        fleet.worker(name)
    job = second.sh(gate("go"), each_worker=True, lost_retries=0)
    first.dibs("server", "stop")
    until(lambda: set(fleet.states(second).values()) == {"ready"})
    Path("go").touch()
    assert job.wait().state == "succeeded"


@pytest.mark.soak
def test_a_quick_restart_of_postgresql_is_noticed_and_a_run_outlasts_it(cold, postgres):
    site = cold.start("--store", postgres.new_database())
    run = site.spawn("run", "--shell", f"echo $$ > pid; {gate('go')}; echo done")
    pid_in("pid")
    postgres.crash()
    postgres.start()
    until(lambda: site.dibs("ls", status=None).returncode == 0)
    Path("go").touch()
    assert (run.communicate()[0], run.returncode) == (b"done\n", 0)


def test_a_frozen_postgresql_is_named_and_costs_nothing(cold, postgres):
    site = cold.start("--store", postgres.new_database())
    job = site.sh(f"echo $$ >> pid; {gate('go')}; echo done", lost_retries=0)
    after = site.sh("echo after", after=job)
    pid_in("pid")
    with postgres.frozen(), httpx.Client(transport=httpx.HTTPTransport(uds=f"{site.home}/api.sock")) as http:
        assert "PostgreSQL does not answer" in site.dibs("submit", "true", status=3).stderr
        Path("go").touch()
        for _ in range(2):  # As the leader, and then as a standby.
            assert http.get("http://dibs/healthz").json() == {"status": "ok"}
            assert "the store postgresql://" in site.dibs("ls", status=3).stderr
            until(lambda: role(site) == "standby")
    until(lambda: role(site) == "leader")
    assert (after.wait().logs(), job.logs()) == ("after\n", "done\n")
    assert len(Path("pid").read_text().split()) == 1 and len(site.client.jobs(all=True)) == 2


def test_a_long_query_is_not_taken_for_a_freeze_and_a_frozen_write_is(postgres):
    with closing(open_database(postgres.new_database())) as database:
        database.execute("SELECT pg_sleep(?)", (by_tier(check=0.7, test=0.7, soak=5),))
        database.begin()
        rows = [(number, "ada", "x" * 1000) for number in range(5000)]  # More than the socket takes.
        with (
            postgres.frozen(),
            pytest.raises(StoreAwayError, match="does not answer"),
            database.errors("write"),
        ):
            database.executemany("INSERT INTO notices VALUES (?, ?, ?)", rows)

"""A submission of very many jobs or items takes several commits, and is still all or nothing."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from dibs import InvalidError, UnreachableError
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.server.jobs.bulk.large_submissions import ITEMS_AT_A_TIME
from dibs.server.jobs.bulk.pieces import PIECE
from dibs.system.home import Home
from tests.server.jobs.bulk.test_large_changes import stored
from tests.support.live_site import kill, until

HELD = {"command": ["echo", "{}"], "hold": True, "wait_for_worker": True}


def send(site, steps):
    with closing(Connection(Home(str(site.home)))) as connection:
        jobs = connection.call(requests.submit_workflow({"steps": steps}))["jobs"]
    return {step: job["id"] for step, job in jobs.items()}


def test_a_large_job_file_is_checked_first_and_its_keys_and_dependencies_cross_pieces(shared):
    failed = shared.sh("false").wait()
    steps = {f"s{n}": HELD | {"key": f"large-{n}"} for n in range(PIECE + 1)}
    steps["lines"] = HELD | {"each_line": list(map(str, range(ITEMS_AT_A_TIME + 2)))}
    steps["last"] = {"command": ["true"], "after": ["s0"]}
    steps["doomed"] = {"command": ["true"], "after": [failed.id]}
    steps["behind"] = {"command": ["true"], "after": ["doomed"]}
    for wrong, cause in (({"cpu": 999}, "no worker can run"), ({"after": ["s-1"]}, "there is no step")):
        with pytest.raises(InvalidError, match=f"step 'wrong': .*{cause}"):
            send(shared, steps | {"wrong": {"command": ["true"]} | wrong})
    assert stored(shared, "SELECT last_id FROM site") == int(failed.id)

    with ThreadPoolExecutor() as pool:
        ids, again = sorted(pool.map(send, [shared] * 2, [steps] * 2), key=lambda ids: int(ids["last"]))
    assert [int(one) - int(failed.id) for one in ids.values()] == list(range(1, len(steps) + 1))
    assert [step for step in steps if ids[step] != again[step]] == ["lines", "last", "doomed", "behind"]
    assert int(again["lines"]) == int(ids["behind"]) + 1 and stored(
        shared, "SELECT last_id FROM site"
    ) == int(again["behind"])
    job = shared.client.job
    assert job(f"{ids['lines']}.{ITEMS_AT_A_TIME + 2}").info["command"] == ["echo", str(ITEMS_AT_A_TIME + 1)]
    assert (job(ids["behind"]).reason, job(ids["last"]).state) == ("dependency", "waiting")
    shared.dibs("unhold", ids["s0"])
    assert job(ids["last"]).wait().state == "succeeded"
    shared.client.wait([job(again["last"])])
    shared.client.cancel([*ids.values(), *again.values()])


def test_a_large_job_file_can_go_into_a_booking_and_fails_whole_when_that_ends(shared):
    call = shared.client._connection.call
    booking = call(requests.add_booking({"at": "+300d", "for": "1h"}))["bookings"][0]["id"]
    steps = {f"s{n}": {"command": ["echo", str(n)], "booking": booking} for n in range(PIECE + 2)}
    jobs = list(call(requests.submit_workflow({"steps": steps}))["jobs"].values())
    some = [job["id"] for job in jobs[-3:]]
    assert call(requests.describe(some)) == jobs[-3:]
    assert {job["why"] for job in jobs} == {f"until booking {booking}"}
    call(requests.cancel_booking(booking, only=True))
    assert {job["reason"] for job in call(requests.describe([jobs[0]["id"], *some]))} == {"expired"}


def cut_short(site, steps, query):
    """Kills the server once the query finds something, and starts it again. Returns what was then found."""
    server = site.server_pid
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(send, site, steps)
        until(lambda: stored(site, query))
        os.kill(server, signal.SIGKILL)
        kill(server)
        assert isinstance(answer.exception(), UnreachableError)
    found = stored(site, query)
    site.start("--no-worker")
    return found


@pytest.mark.soak
def test_kill_9_leaves_all_of_the_jobs_once_they_are_accepted(cold):
    site, count, query = cold.start("--no-worker"), 20 * PIECE, "SELECT count(*) FROM jobs"
    assert cut_short(site, {f"s{n}": HELD for n in range(count)}, query) < count
    assert site.json("server", "status")["queued"] == count == stored(site, query)


@pytest.mark.soak
def test_kill_9_leaves_nothing_while_items_are_written(cold):
    site, query = cold.start("--no-worker"), "SELECT count(*) FROM items"
    assert cut_short(site, {"lines": HELD | {"each_line": ["a line"] * 30 * ITEMS_AT_A_TIME}}, query)
    assert stored(site, query) == stored(site, "SELECT count(*) FROM jobs") == 0

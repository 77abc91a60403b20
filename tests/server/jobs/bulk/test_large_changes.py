"""A change to very many jobs or task ranges takes several commits, and is still all or nothing."""

import os
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from dibs import InvalidError, NotAllowedError, NotFoundError, UnreachableError
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.core.claims import expired_tasks
from dibs.core.jobs.dependencies import MOST_AT_ONCE
from dibs.server.jobs.bulk.pieces import PIECE
from dibs.system.home import Home
from tests.support.live_site import kill, until


def scattered(job, count):
    return [f"{job.id}.{index}" for index in range(1, 2 * count, 2)]


def test_a_large_change_is_checked_first_and_announced_once(fleet):
    admin = fleet.leader = fleet.home("server").start("--listen", "127.0.0.1:0", "--no-worker")
    ada, count = fleet.person("ada"), 2 * PIECE + 1
    job = ada.client.submit(["true"], array=f"1-{2 * count}", wait_for_worker=True)
    theirs, ids = admin.client.submit(["true"], wait_for_worker=True), scattered(job, count)

    def tasks(state):
        return admin.client.job(job.id).info["tasks"][state]

    with closing(Connection(Home(str(admin.home)))) as as_admin:
        as_ada = ada.client._connection
        for wrong, error in (("999", NotFoundError), (theirs.id, NotAllowedError)):
            with pytest.raises(error):
                as_ada.call(requests.cancel([*ids, wrong], False, None))
        assert tasks("cancelled") == 0
        assert as_ada.call(requests.hold(ids, None))["count"] == count == tasks("waiting")
        as_admin.call(requests.hold(ids[-1:], None))
        with pytest.raises(NotAllowedError, match="held by"):
            as_ada.call(requests.act("unhold", ids))
        assert tasks("waiting") == count
        assert as_ada.call(requests.act("unhold", ids[10:-1]))["count"] == count - 11
        done = as_admin.call(requests.cancel(ids, False, "too many").with_states(["queued"]))
    assert (done["count"], tasks("cancelled"), tasks("waiting")) == (count - 11, count - 11, 11)
    assert ada.dibs("ls").stderr.count("too many") == 1
    assert "too many" in ada.dibs("show", ids[20]).stdout


def split_array(site, ranges, **options):
    """Submits an array that cannot start, and splits it into task ranges by cancelling every other task."""
    job = site.client.submit(
        ["true"], array=f"1-{2 * ranges}", require="absent", wait_for_worker=True, **options
    )
    site.client._connection.call(requests.cancel(scattered(job, ranges), False, None))
    return job


def chain(site, length):
    steps = {
        f"s{n}": {"command": ["true"], "wait_for_worker": True, "after": [f"s{n - 1}"][:n]}
        for n in range(length)
    }
    steps["s0"]["require"] = ["absent"]
    answer = site.client._connection.call(requests.submit_workflow({"steps": steps}))
    return [job["id"] for job in answer["jobs"].values()]


def stored(site, query):
    with closing(sqlite3.connect(f"file:{site.home}/dibs.db?mode=ro", uri=True)) as database:
        return database.execute(query).fetchone()[0]


def test_a_job_of_many_ranges_is_changed_whole_with_one_entry_and_one_mark(shared):
    count, call = 2 * PIECE + 1, shared.client._connection.call
    job = split_array(shared, count, time="1h")

    def tasks(state):
        return job.refresh().info["tasks"][state]

    def entries(verb):
        return stored(
            shared, f"SELECT count(*) FROM events WHERE subject = '{job.id}' AND action = 'job.{verb}'"
        )

    assert call(requests.hold([job.id], "later").with_states(["queued"]))["count"] == 1
    assert tasks("waiting") == count and shared.dibs("show", job.id).stdout.count("later") == 1
    call(requests.act("unhold", [job.id]))
    assert tasks("queued") == count and "later" not in shared.dibs("show", job.id).stdout
    with pytest.raises(InvalidError, match="no worker can run"):
        call(requests.update(job.id, {"time": "+1h", "cpu": 999}))
    with pytest.raises(InvalidError, match="is not running"):
        call(requests.act("requeue", [job.id]))
    call(requests.update(job.id, {"time": "+30m"}))
    assert (
        stored(shared, f"SELECT count(DISTINCT terms) FROM spans WHERE job = {job.id} AND state = 'queued'")
        == 1
    )
    assert shared.client.job(f"{job.id}.2").info["time_s"] == 5400
    before = entries("cancel")
    job.cancel()
    assert tasks("cancelled") == 2 * count and entries("cancel") == before + 1
    assert call(requests.retry([job.id], None, "2h", {}))["count"] == 2 * count == tasks("queued")
    assert [entries(verb) for verb in ("hold", "unhold", "update", "retry")] == [1, 1, 1, 1]
    job.cancel()


def test_a_large_retry_is_checked_first_and_revives_a_long_chain(shared):
    ids, call = chain(shared, PIECE), shared.client._connection.call

    def live():
        return stored(shared, f"SELECT count(*) FROM jobs WHERE id >= {ids[0]} AND ended_at IS NULL")

    call(requests.cancel(ids[:1], False, None))
    with pytest.raises(InvalidError, match=f"depends on job {ids[0]}|depends on job {ids[-2]}"):
        call(requests.retry(ids[-1:], None, None, {}))
    with pytest.raises(InvalidError, match="no worker can run"):
        call(requests.retry(ids, None, None, {"cpu": 999}))
    assert live() == 0
    assert call(requests.retry([ids[0], ids[-1]], None, "7m", {}))["count"] == 2 and live() == PIECE
    assert [shared.client.job(one).info["time_s"] for one in ids[-2:]] == [None, 420]
    call(requests.cancel(ids[:1], False, None))


def test_a_cancel_answers_once_all_that_depends_on_the_job_has_failed(shared):
    ids = chain(shared, 2 * MOST_AT_ONCE + 2)
    shared.client._connection.call(requests.cancel(ids[:1], False, None))
    assert stored(shared, f"SELECT count(*) FROM jobs WHERE id >= {ids[0]} AND ended_at IS NULL") == 0


@pytest.mark.parametrize("kind", ["booking", "lease"])
def test_the_end_of_a_claim_is_answered_once_all_of_its_jobs_have_failed(shared, kind):
    call = shared.client._connection.call
    if kind == "booking":
        claim = call(requests.add_booking({"at": "+1d", "for": "1h"}))["bookings"][0]["id"]
    else:
        claim = call(requests.take_lease({}))["id"]
    step = {"command": ["true"], "hold": True, kind: claim}
    steps = {f"s{n}": step for n in range(2 * expired_tasks.MOST_AT_ONCE + 2)}
    first = call(requests.submit_workflow({"steps": steps}))["jobs"]["s0"]["id"]
    end = requests.cancel_booking(claim, only=True) if kind == "booking" else requests.release_lease(claim)
    assert call(end)["jobs"] == []
    assert stored(shared, f"SELECT sum(failed) FROM jobs WHERE id >= {first}") == len(steps)


def test_a_large_requeue_is_checked_first_and_stops_each_task_once(shared):
    job, idle = shared.sh("sleep 300", array=f"1-{4 * PIECE}", max_running=1), shared.sh("true", hold=True)
    call = shared.client._connection.call
    until(lambda: job.refresh().info["tasks"]["running"])
    with pytest.raises(InvalidError, match=f"job {idle.id} is not running"):
        call(requests.act("requeue", [job.id] * PIECE + [idle.id]))
    call(requests.hold(scattered(job, 2 * PIECE)[1:], None))
    assert len(shared.client.job(f"{job.id}.1").info["attempts"]) == 1
    assert call(requests.act("requeue", [job.id]))["count"] == 1
    until(lambda: stored(shared, f"SELECT count(*) FROM attempts WHERE job = {job.id}") == 2)
    assert (
        stored(shared, f"SELECT count(*) FROM events WHERE subject = '{job.id}' AND action = 'job.requeue'")
        == 1
    )
    shared.client.wait([job.cancel(), idle.cancel()])


def cancel_tasks(site, count):
    job = site.client.submit(["true"], array=f"1-{2 * count}", wait_for_worker=True)
    return requests.cancel(scattered(job, count), False, None), "SELECT cancelled FROM jobs"


def cancel_array(site, count):
    return requests.cancel(
        [split_array(site, count).id], False, None
    ), f"SELECT cancelled - {count} FROM jobs"


def retry_chain(site, count):
    head = chain(site, count)[:1]
    site.client._connection.call(requests.cancel(head, False, None))
    return requests.retry(head, None, None, {}), "SELECT count(*) FROM jobs WHERE ended_at IS NULL"


@pytest.mark.parametrize(
    "prepare",
    [
        cancel_tasks,
        *(pytest.param(one, marks=pytest.mark.soak) for one in (retry_chain, cancel_array)),
    ],
)
def test_a_large_change_that_kill_9_cuts_short_is_finished(cold, prepare):
    site, count = cold.start("--no-worker"), (6 if prepare is retry_chain else 20) * PIECE
    (request, query), server = prepare(site, count), site.server_pid
    with ThreadPoolExecutor() as pool, closing(Connection(Home(str(site.home)))) as connection:
        answer = pool.submit(connection.call, request)
        until(lambda: stored(site, query))
        os.kill(server, signal.SIGKILL)
        kill(server)
        assert isinstance(answer.exception(), UnreachableError) and stored(site, query) < count
    site.start("--no-worker")
    assert stored(site, query) == count and stored(site, "SELECT count(*) FROM pending_changes") == 0
    if prepare is cancel_tasks:
        assert site.client.job(1).info["tasks"]["queued"] == count

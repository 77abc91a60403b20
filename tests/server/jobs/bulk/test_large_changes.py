"""A cancel, hold or release of very many ids takes several commits, and is still all or nothing."""

import os
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from dibs import NotAllowedError, NotFoundError, UnreachableError
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.server.jobs.bulk.large_changes import PIECE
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


def test_a_large_cancel_that_kill_9_cuts_short_is_finished(cold):
    site, count = cold.start("--no-worker"), 20 * PIECE
    job = site.client.submit(["true"], array=f"1-{2 * count}", wait_for_worker=True)
    server = site.server_pid

    def cancelled():
        with closing(sqlite3.connect(f"file:{site.home}/dibs.db?mode=ro", uri=True)) as database:
            return database.execute("SELECT cancelled FROM jobs").fetchone()[0]

    with ThreadPoolExecutor() as pool, closing(Connection(Home(str(site.home)))) as connection:
        answer = pool.submit(connection.call, requests.cancel(scattered(job, count), False, None))
        until(cancelled)
        os.kill(server, signal.SIGKILL)
        kill(server)
        assert isinstance(answer.exception(), UnreachableError) and cancelled() < count
    site.start("--no-worker")
    assert cancelled() == count and job.refresh().info["tasks"]["queued"] == count

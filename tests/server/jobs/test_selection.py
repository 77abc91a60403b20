"""Selecting jobs and tasks by ranges, name, user, state and time, from the commands and the clients."""

import asyncio
import os
import select
from datetime import datetime, timedelta

import pytest

from dibs import AsyncClient, Client, InvalidError, NotAllowedError, NotFoundError
from dibs.client import selection
from dibs.client.http import requests
from tests.support.live_site import gate, until


def ids(jobs):
    return [job.id for job in jobs]


def states(job):
    return [task.state for task in job.tasks()]


def test_ranges_may_have_gaps_and_filters_narrow_them(shared):
    client = shared.client
    first = client.submit("true", name="gap-ended").wait()
    with client.lease() as lease:  # Its id lies in the range.
        began = datetime.now()
        a, b, other = (client.submit("true", name=name, hold=True) for name in ("gap-a", "gap-[b]", "other"))
    span = f"{first.id}-{int(other.id) + 50}"
    assert ids(client.jobs(span)) == ids([first, a, b, other]) and int(first.id) < int(lease.id) < int(a.id)
    assert ids(client.jobs(name="gap-*")) == ids([a, b]) == ids(client.jobs(name="gap-*", since=began))
    assert ids(client.jobs(name="gap-[b]")) == [b.id] and client.jobs(name="gap") == []
    assert ids(client.jobs(name="gap-*", since=timedelta(hours=1), state="succeeded")) == [first.id]
    assert client.cancel([], name="*") == [] == client.cancel(name="matches-nothing-*")
    assert shared.dibs("cancel", span, "--name", "gap-*").stderr == "cancelled 2 jobs\n"
    assert [job.refresh().state for job in (a, b, other)] == ["cancelled", "cancelled", "waiting"]
    assert f"job {a.id} (gap-a) was cancelled" in shared.dibs("wait", "--name", "gap-*", status=1).stderr
    for wrong, error, message in (
        ({}, InvalidError, "no job is named"),
        ({"jobs": "9-3"}, InvalidError, "runs backwards"),
        ({"jobs": "3-4.5"}, InvalidError, "not an id or a range"),
        ({"jobs": [span, "999999"]}, NotFoundError, "there is no job 999999"),
        ({"name": ""}, InvalidError, "--name: must have 1 to"),
        ({"name": "other", "state": []}, InvalidError, "list of states is empty"),
        ({"since": "soon"}, InvalidError, "--since: "),
        ({"nmae": "a"}, InvalidError, "unknown key"),
    ):
        with pytest.raises(error, match=message):
            client.cancel(**wrong)
    with pytest.raises(NotFoundError, match="nothing to wait for"):
        client.wait(name="matches-nothing-*")
    assert other.refresh().state == "waiting"


def test_a_state_picks_the_tasks_of_an_array(shared):
    client = shared.client
    job = shared.sh(f"[ {{}} != 10 ] && {gate('go')}", array="10-60:10", max_running=1, name="picked-{}")
    until(lambda: states(job)[:2] == ["failed", "running"])
    assert client.hold(f"{job.id}.45-{job.id}.999") == [f"{job.id}.50", f"{job.id}.60"]
    assert client.unhold(name="picked-6*") == [f"{job.id}.60"]
    assert client.cancel(job, state="queued") == [f"{job.id}.{index}" for index in (30, 40, 60)]
    assert states(job) == ["failed", "running", "cancelled", "cancelled", "waiting", "cancelled"]
    assert client.retry(name="picked-*", state="failed", mem="64MiB") == [f"{job.id}.10"]
    assert states(job)[:3] == ["queued", "running", "cancelled"]
    listed = shared.json("ls", f"{job.id}.20-40", "--state", "cancelled")
    assert [task["name"] for task in listed] == ["picked-30", "picked-40"]


def test_a_selection_says_what_it_cannot_do_in_a_very_large_array(shared):
    job = shared.sh("true", array="1-100005", at="+1h", name="large-{}")
    shared.client.cancel(f"{job.id}.1-2")
    assert "their own names are not searched" in shared.dibs("hold", job.id, "--name", "large-7").stderr
    with pytest.raises(InvalidError, match=f"begin with the range {job.id}.3-{job.id}.100002 "):
        shared.client.cancel(f"{job.id}.1-999999")
    assert shared.client.cancel(job, state="waiting") == [job.id]


def test_only_what_was_counted_and_is_still_in_its_state_is_changed(shared):
    client, change = shared.client, selection.cancel(force=False, reason=None)
    moves, stays = (shared.sh(gate("go"), name="counted", hold=True) for _ in range(2))
    found = client._connection.call(search := change.find([], {"name": "counted", "state": "waiting"}))
    late = shared.sh("true", name="counted", hold=True)
    moves.unhold()
    assert (found["jobs"], client._connection.call(change.of(search, found))["count"]) == (2, 1)
    assert [job.refresh().state for job in (moves, stays, late)] == ["running", "cancelled", "waiting"]


def test_the_async_client_selects_too(shared):
    async def walk():
        async with AsyncClient(shared.home) as client:
            job = await client.submit("true", name="async-picked", at=timedelta(hours=1))
            for change in (client.hold, client.unhold, client.cancel, client.retry):
                assert await change(name="async-p*") == [job.id]
            assert (await client.jobs(f"{job.id}-{job.id}"))[0].info["why"].startswith("delayed for")
            await job.update(at="now", cpu=2)
            return await client.wait(name="async-p*")

    ((state, needs),) = [(job.state, job.info["needs"]) for job in asyncio.run(walk())]
    assert (state, needs) == ("succeeded", {"cpu": 2})


def test_a_selection_covers_ones_own_jobs_even_for_an_admin(cold):
    admin = cold.start("--listen", "127.0.0.1:0", "--no-worker").client
    with cold.http() as http:
        made = [
            http.post("/v1/tokens", json={"role": "user", "user": name}).json() for name in ("ada", "bob")
        ]
    ada, bob = (Client("elsewhere", token=one["token"]) for one in made)
    own, adas, bobs = (
        client.submit(["{key}"], grid={"key": ["secret"]}, wait_for_worker=True, at="+1h")
        for client in (admin, ada, bob)
    )
    assert admin.hold("1-99") == [own.id] and ada.hold(name="*") == [adas.id]
    assert admin.hold(user="bob") == [bobs.id] and bob.unhold(name="*") == []
    assert "was held by" in bob._connection.call(requests.original(bobs.id))["notes"][0]
    assert admin.unhold(all_users=True) == ids([own, adas, bobs]) == ids(bob.jobs("1-99"))
    assert "secret" not in str([job.info for job in bob.jobs([adas, f"{adas.id}.1", own.id + ".1"])])
    for others in ({"user": "bob"}, {"all_users": True}, {"jobs": bobs, "state": "waiting"}):
        with pytest.raises(NotAllowedError):
            ada.cancel(**others)
    for other in (admin, ada):  # Nor can they run a job with bob's environment.
        with pytest.raises(NotAllowedError, match="only its owner"):
            other.job(bobs).rerun()
        with pytest.raises(NotAllowedError, match="only its owner"):
            other._connection.call(requests.submit({"command": ["env"], "copy_of": bobs.id}))
    assert [job.state for job in admin.jobs()] == ["waiting"] * 3
    for member in (ada, bob):
        member.close()


def test_changing_many_asks_on_a_terminal(shared):
    jobs = [shared.sh("true", name="asked", array="1-2", hold=True) for _ in range(2)]
    for answer, status, state in ((b"n\n", 1, "waiting"), (b"y\n", 0, "cancelled")):
        keyboard, terminal = os.openpty()
        command = shared.spawn("cancel", "--name", "asked", stdin=terminal, stderr=terminal)
        shown = b""
        while b"Cancel 4 tasks of 2 jobs? [y/N]" not in shown:
            assert select.select([keyboard], [], [], 30)[0], shown
            shown += os.read(keyboard, 1000)
        late = shared.sh("true", name="asked", hold=True)
        os.write(keyboard, answer)
        assert command.wait(30) == status and {job.refresh().state for job in jobs} == {state}
        assert late.refresh().state == "waiting"
        late.cancel()
        for descriptor in (keyboard, terminal):
            os.close(descriptor)

"""Clients, jobs and errors are passed to function calls, so their pickles cross from release to release."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import dibs
from dibs.model.access.tokens import parse_token
from tests.support import releases

CURRENT = Path(dibs.__file__).parent.parent

# dibs 0.1.0 could pickle a client only while it had no open socket. It could never pickle a Lease, which
# holds a lock, or an AsyncLease that had been entered, which holds an asyncio task.
DUMP = """
import asyncio, os, pickle, dibs

def clients(**how):
    with dibs.Client(**how) as client:
        job = client.submit("true").wait()

    async def submit():
        async with dibs.AsyncClient(**how) as client:
            return client, await (await client.submit("true")).wait()

    return client, job, *asyncio.run(submit())

made = [clients(), clients(home="no-server-here", token=os.environ["TOKEN"])]
result = {"clients": made, "lease": dibs.AsyncClient().lease(cpu=1)} if LEASE else {"clients": made}
with open("clients.pickle", "wb") as file:
    pickle.dump(result, file)
"""
USE = """
import asyncio, pickle, dibs

with open("clients.pickle", "rb") as file:
    loaded = pickle.load(file)

async def use(client, job):
    async with client:
        assert (await job.refresh()).state == "succeeded"
        assert await (await (await client.submit("echo async")).wait()).logs() == "async\\n"

async def hold(lease):
    async with lease:
        assert lease.granted["cpu"] == 1

for client, job, async_client, async_job in loaded["clients"]:
    assert job.refresh().state == "succeeded"
    print(client.submit("true").wait().info["user"])
    asyncio.run(use(async_client, async_job))
if LEASE:
    asyncio.run(hold(loaded["lease"]))
"""
DUMP_ERRORS = """
import pickle, dibs.client.aio, dibs.client.executor, dibs.client.inputs, dibs.client.outputs

def family(kind):
    return {kind}.union(*map(family, kind.__subclasses__()))

for kind in family(dibs.DibsError):
    with open(f"{kind.__name__}.error", "wb") as file:
        pickle.dump(kind("the cause", "the way out"), file)
"""


@pytest.fixture(scope="module", params=releases.RELEASED)
def released(request, tmp_path_factory):
    return releases.unpack(request.param, tmp_path_factory.mktemp("released"))


@pytest.fixture
def token(cold):
    cold.start("--cpu", "2", "--listen", "127.0.0.1:0")
    return cold.json("token", "create", "--role", "admin")["token"]


def python(source, script, **variables):
    env = os.environ | {"PYTHONPATH": str(source), **variables}
    done = subprocess.run(
        [sys.executable, "-c", script], env=env, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("direction", ["from the release", "to the release"])
def test_pickled_clients_and_jobs_work_in_another_release(released, cold, token, direction):
    writer, reader = (released, CURRENT) if direction == "from the release" else (CURRENT, released)
    lease = f"LEASE = {writer == released}"
    python(writer, lease + DUMP, TOKEN=token, **cold.env)
    # Neither the home nor the token of the process that loads them changes whom the clients talk to.
    other = cold.json("token", "create", "--role", "user", "--user", "ada")["token"]
    users = python(reader, lease + USE, DIBS_HOME=os.path.abspath("elsewhere"), DIBS_TOKEN=other)
    assert users.split() == [cold.client.job(1).info["user"]] * 2


def test_a_pickle_of_the_release_has_every_attribute_that_the_client_uses(released, cold, token):
    python(released, "LEASE = False" + DUMP, TOKEN=token, **cold.env)
    client, job, async_client, _ = pickle.loads(Path("clients.pickle").read_bytes())["clients"][1]
    fresh, async_fresh = dibs.Client(cold.home, token=token), dibs.AsyncClient(cold.home, token=token)
    pairs = [
        (client, fresh),
        (job, cold.client.job(1)),
        (client._connection, fresh._connection),
        (client._connection.home, fresh._connection.home),
        (client._connection.remote, fresh._connection.remote),
        (async_client, async_fresh),
        (async_client._connection, async_fresh._connection),
    ]
    for old, new in pairs:
        assert type(old) is type(new) and vars(old).keys() == vars(new).keys()


def test_every_error_that_the_released_client_can_raise_loads(released):
    python(released, DUMP_ERRORS)
    paths = list(Path().glob("*.error"))
    assert {"InvalidError", "WaitTimeoutError", "StandbyError", "FileTroubleError"} <= {p.stem for p in paths}
    # Each is loaded by a Python that has yet to import dibs.
    for path in paths:
        script = f"import pickle; e = pickle.load(open('{path}', 'rb')); print(type(e).__name__, e)"
        assert python(CURRENT, script) == f"{path.stem} the cause (the way out)\n"


def test_a_client_and_a_job_that_are_in_use_can_be_passed_to_a_call(shared):
    def use(client, job):
        return job.refresh().state, client.job(job.id)

    job = shared.client.submit("true").wait()
    with shared.client.executor() as pool:
        state, returned = pool.submit(use, shared.client, job).result()
    assert state == "succeeded" and returned.refresh().id == job.id


def test_a_pickled_client_keeps_the_standbys_that_it_has_learnt_of(cold, token):
    client = dibs.Client("first", token=token)
    client._connection.remote.addresses.append(standby := "127.0.0.1:1")
    remote = pickle.loads(pickle.dumps(client))._connection.remote
    assert remote.addresses == [*parse_token(token).addresses, standby]

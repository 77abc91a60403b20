"""Calls on other machines, and under other accounts."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.fleet import Fleet
from tests.support.namespaces import Accounts
from tests.support.requirements import program

CALLER = """
import json, os, pwd, subprocess, sys, dibs

def look(data, secret):
    subprocess.run("echo said > /dev/stdout", shell=True)
    return pwd.getpwuid(os.getuid()).pw_name, os.access(secret, os.R_OK), data[::-1]

with dibs.Client() as client, client.executor() as pool:
    data = os.urandom(10**6)
    name, sees, back = (call := pool.submit(look, data, sys.argv[1])).result()
    assert back == data[::-1] and client.job(call.id).logs() == "said\\n"
    assert len({pool.submit(os.getpid).result() for _ in range(3)}) == 1
    print(json.dumps([name, sees]))
"""


@pytest.fixture
def accounts():
    accounts = Accounts()
    accounts.fleet = Fleet(accounts.folder)
    yield accounts
    accounts.fleet.close()
    accounts.close()


@pytest.mark.parametrize("way", ["root", "attached", "shared"])
def test_a_host_has_the_rights_of_a_job_and_not_of_its_worker(accounts, way):
    program("bwrap")
    fleet, owner = accounts.fleet, "root" if way == "root" else "svc"
    fleet.server()
    worker, ada = (fleet.home(f"{name}/state", accounts.prefix(name)) for name in (owner, "ada"))
    fleet.worker("w", *["--shared"] * (way == "shared"), site=worker)
    ada.dibs("login", fleet.token("user", "ada"))
    if way == "attached":
        ada.dibs("worker", "attach")
    # A shared worker cannot enter her folder.
    command = [*ada.prefix, "env", "-C", fleet.folder / "ada", sys.executable, "-c", CALLER]
    said = subprocess.check_output([*command, worker.home / "joined/worker.json"], env=os.environ | ada.env)
    assert json.loads(said) == ["svc" if way == "shared" else "ada", False]


@pytest.mark.soak
def test_calls_are_kept_in_postgresql_and_private_to_their_user(fleet, postgres):
    server = fleet.server("--store", postgres.new_database())
    fleet.worker("w")
    with server.client.executor() as pool:
        assert list(pool.map(bytes, [1, 10**5])) == [bytes(1), bytes(10**5)]
        (call := pool.submit(int, "secret")).exception()
    assert "secret" in str(server.json("show", call.id))
    assert "secret" not in str(fleet.person("eve").json("show", call.id))

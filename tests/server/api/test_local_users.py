"""A server with --local-users, run by an ordinary account whose home others cannot read."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.fleet import Fleet
from tests.support.live_site import DIBS, gate, until
from tests.support.namespaces import Accounts
from tests.support.requirements import program

ASK_DIRECTLY = """
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.client.http.local_site import LocalSite
from dibs.system import site_sockets
from dibs.system.home import Home
try:
    print(Connection(Home(), remote=LocalSite(*site_sockets.find("api"))).call(requests.whoami()))
except Exception as error:
    print(error.message)
"""
FROM_PYTHON = """
import asyncio, pickle, dibs
async def main():
    async with dibs.AsyncClient() as client:
        print(len(await client.workers()))
try:
    asyncio.run(main())
    print(len(pickle.loads(pickle.dumps(dibs.Client())).workers()))
except dibs.DibsError as error:
    print(error.message)
"""
TAKE_THE_SOCKET = """
import socket, sys
with socket.socket(socket.AF_UNIX) as listener:
    listener.bind("\\0" + sys.argv[1])
    listener.listen()
    print(flush=True)
    print([listener.accept()[0].recv(100) for _ in range(2)], flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def lab():
    accounts = Accounts()
    fleet = Fleet(accounts.folder)
    fleet.common = accounts.common
    fleet.svc, fleet.ada, fleet.bob = (
        fleet.home(f"{name}/state", accounts.prefix(name)) for name in ("svc", "ada", "bob")
    )
    yield fleet
    try:
        fleet.close()
    finally:
        accounts.close()


def python(person, script, *prefix):
    command = [*person.prefix, *prefix, sys.executable, "-c", script]
    return subprocess.check_output(command, env=os.environ | person.env, text=True).strip()


def users(admin):
    return {one["user"]: one for one in admin.json("user", "ls")}


def test_a_member_needs_no_token_until_an_admin_shuts_them_out(lab):
    svc, ada, bob = lab.svc, lab.ada, lab.bob
    svc.start("--local-users", "--cpu", "2")
    assert "svc runs this site" in ada.dibs("server", "status").stderr
    first = ada.dibs("submit", "--shell", f"id -un; {gate('go')}")
    assert "note: you are using the site that svc runs on this machine" in first.stderr
    assert "svc runs" not in ada.dibs("worker", "attach").stderr
    assert not (ada.home / "dibs.db").exists()
    job = first.stdout.strip()
    following = ada.spawn("logs", "-f", job, text=True)
    assert following.stdout.readline() == "ada\n"
    assert "belongs to ada" in bob.dibs("cancel", job, status=3).stderr
    assert "yours is user" in bob.dibs("user", "revoke", "ada", status=3).stderr
    assert python(bob, FROM_PYTHON).split() == ["1", "1"]
    assert [line.split() for line in svc.dibs("user", "ls").stdout.splitlines()[1:]] == [
        ["ada", "user", "local", "1", "0", "0", "-"],
        ["bob", "user", "local", "0", "0", "0", "-"],
        ["svc", "admin", "owner", "0", "0", "0", "-"],
    ]

    assert "ada's jobs go on (1 running, 0 queued)" in svc.dibs("user", "revoke", "ada").stderr
    assert following.wait(30) == 3
    assert "an admin has revoked your access" in following.stderr.read()

    # While the server is away, another account listens in its place, and receives nothing.
    svc.dibs("server", "stop")
    assert "the site that svc runs on this machine is stopped" in ada.dibs("ls", status=3).stderr
    name, _ = json.loads((ada.home / "local-login.json").read_text())
    command = [*bob.prefix, sys.executable, "-c", TAKE_THE_SOCKET, name]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as other:
        other.stdout.readline()
        refusal = "the socket of svc's site is held by bob, so nothing was sent to it"
        assert refusal in ada.dibs("submit", "true", status=3).stderr
        assert python(ada, FROM_PYTHON) == refusal
        assert other.stdout.readline() == "[b'', b'']\n"
        assert "local users cannot connect until" in svc.dibs("server", "start").stderr

    until(lambda: "an admin has revoked your access" in ada.dibs("ls", status=3).stderr)
    svc.dibs("user", "allow", "ada")
    (lab.common / "go").touch()
    ada.dibs("wait", job)


def test_a_job_under_a_workers_account_is_nobody_to_the_socket(lab):
    svc, ada, bob = lab.svc, lab.ada, lab.bob
    svc.start("--local-users", "--cpu", "1", "--shared", "--no-isolation")
    done = ada.dibs("run", "--env", f"DIBS_HOME={lab.common}/none", "--", sys.executable, "-c", ASK_DIRECTLY)
    assert done.stdout == "the server's own account cannot be a local user, since jobs may run under it\n"

    sandbox = (program("bwrap"), "--dev-bind", "/", "/", "--unshare-pid", "--proc", "/proc")
    assert python(bob, ASK_DIRECTLY, *sandbox) == "a process in a sandbox or container cannot be a local user"

    # Bob's server is another site, whose worker runs its users' jobs as bob. He keeps using it.
    bob.start("--listen", "127.0.0.1:0", "--cpu", "1", "--shared", "--no-isolation")
    assert python(bob, ASK_DIRECTLY).startswith("bob cannot be a local user, since other users' jobs run")
    assert bob.json("server", "status")["home"] == str(bob.home)
    assert set(users(svc)) == {"ada", "svc"}


@pytest.mark.soak
def test_a_terminal_is_asked_first_and_a_personal_server_is_kept_until_a_login(lab):
    svc, ada = lab.svc, lab.ada
    svc.start("--local-users", "--no-worker")
    assert "the next command uses the site that svc runs" in ada.dibs("doctor").stdout
    keyboard, terminal = os.openpty()
    os.write(keyboard, b"n\n")
    asked = subprocess.run(
        [*ada.prefix, DIBS, "ls"], env=os.environ | ada.env, stdin=terminal, stderr=terminal
    )
    assert asked.returncode == 3
    assert b"svc runs a dibs site on this machine" in os.read(keyboard, 4096)
    os.close(keyboard)
    os.close(terminal)
    assert set(users(svc)) == {"svc"}

    assert "to use that site, run dibs login --local svc" in ada.dibs("server", "start").stderr
    assert set(users(ada)) == {"ada"}
    assert "no site of 'bob'" in ada.dibs("login", "--local", "bob", status=2).stderr
    assert "as ada (user)" in ada.dibs("login", "--local", "svc").stderr
    ada.dibs("user", "ls", status=3)
    ada.dibs("logout")
    assert set(users(ada)) == {"ada"}


def test_a_member_cannot_change_settings_and_gets_no_file_of_their_own(lab):
    lab.svc.start("--local-users", "--no-worker")
    assert "needs the role admin" in lab.ada.dibs("config", "set", "max_queued", "1", status=3).stderr
    assert not (lab.ada.home / "config.toml").exists()

"""Who may open a tunnel, over each way to a server, and into jobs that run under other accounts."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from dibs import AsyncClient, BusyError, NotAllowedError
from dibs.client.http import requests
from dibs.client.tunnels.dial import dial
from dibs.model import limits
from dibs.model.errors import UnreachableError
from tests.support import releases
from tests.support.fleet import Fleet, worker_pid
from tests.support.live_site import alive, gate, kill, pid_in, until
from tests.support.namespaces import Accounts
from tests.support.requirements import program
from tests.support.tunnels import SHOUTER, ask, running


@pytest.fixture
def fleet(tmp_path):
    with closing(Fleet(tmp_path)) as fleet:
        yield fleet


@pytest.fixture
def machine():
    """A fleet whose homes may belong to the accounts ada, bob and svc."""
    with closing(Accounts()) as accounts, closing(Fleet(accounts.folder)) as fleet:
        fleet.common = accounts.common
        fleet.account = lambda name: fleet.home(f"{name}/state", accounts.prefix(name))
        yield fleet


def inside(person, job, script, status=0):
    return person.dibs("exec", job, "sh", "-c", script, input="", status=status)


def started(person, *arguments):
    job = person.submit(*arguments)
    until(lambda: person.json("show", job)["state"] == "running")
    return job


def test_over_https_only_the_owner_and_admins_get_in_and_only_while_their_token_holds(fleet):
    fleet.server()
    worker = fleet.worker("w", "--shared", "--no-isolation", cpu=2)
    ada, bob, boss = (
        fleet.person(name, role) for name, role in (("ada", "user"), ("bob", "user"), ("boss", "admin"))
    )
    job = ada.client.submit([sys.executable if os.getuid() else "/usr/bin/python3", "-c", SHOUTER], cwd="/")
    port, data = int(until(job.logs)), os.urandom(2**21)
    assert job.exec("cat", input=data).stdout == data
    assert not [one for one in psutil.Process(worker_pid(worker)).net_connections() if one.status == "LISTEN"]
    with ada.client.lease() as lease:
        for target in (job.id, lease.id):
            with pytest.raises(NotAllowedError, match="belongs to ada"):
                bob.client._connection.call(requests.open_tunnel(target, {"action": "wait"}))
        with pytest.raises(BusyError, match="only ada can enter it"):
            boss.client._connection.call(requests.open_tunnel(lease.id, {"action": "wait"}))

    async def as_admin():
        async with AsyncClient(token=boss.env["DIBS_TOKEN"]) as client:
            theirs = await client.job(job.id)
            async with theirs.forward(port) as forward:
                answers = [await asyncio.to_thread(ask, forward.port, b"hi") for _ in range(2)]
            return [*answers, (await theirs.exec(["echo", "a b"])).stdout]

    assert asyncio.run(as_admin()) == [b"HI", b"HI", b"a b\n"]
    entries = [(one["by"], one["detail"]) for one in ada.json("events") if one["action"] == "job.enter"]
    details = ("began ssh or dibs forward", f"connected to port {port} of localhost", "ran a command")
    assert entries == [("boss", detail) for detail in details]

    for given, write in (({"tty": True}, "send_keys"), ({"stdin": subprocess.PIPE}, "send_input")):
        reader = ada.client.submit("head -n 1", cwd="/", **given)
        getattr(boss.client.job(reader.id), write)(b"hi\n")
        assert reader.wait().state == "succeeded"
    entries = [one["detail"] for one in ada.json("events") if one["action"] == "job.enter"]
    assert entries == [*details, "used its terminal", "wrote to its standard input"]

    # A ticket works once, and a browser's session gets none for a page of another origin.
    connection = ada.client._connection
    ticket = connection.call(requests.open_tunnel(job.id, {"action": "wait"}))["ticket"]

    async def use_twice():
        transport = (await dial(connection, ticket))[1].transport
        assert transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        transport.abort()
        with pytest.raises(UnreachableError, match="dropped"):
            await dial(connection, ticket)

    asyncio.run(use_twice())
    browser = fleet.https()
    own = {"origin": str(browser.base_url).rstrip("/")}
    key = browser.post("/ui/session", json={"secret": ada.env["DIBS_TOKEN"]}, headers=own).json()["key"]
    assert browser.get("/v1/jobs", headers={"dibs-key": key}).status_code == 200
    for headers, status in (({}, 401), ({"dibs-key": key}, 403)):
        foreign = headers | {"origin": "https://other.example"}
        answer = browser.post(f"/v1/jobs/{job.id}/tunnels", json={"action": "wait"}, headers=foreign)
        assert answer.status_code == status

    command = ada.spawn("exec", job.id, "sh", "-c", "echo $$; exec sleep 100", stdin=subprocess.DEVNULL)
    pid = int(command.stdout.readline())
    (token,) = [one["id"] for one in fleet.leader.json("token", "ls") if one["user"] == "ada"]
    fleet.leader.dibs("token", "revoke", token)
    assert command.wait(30) == 125 and b"revoked" in command.stderr.read()
    until(lambda: not alive(pid))


def test_a_run_that_is_inherited_from_another_user_stays_closed_to_its_heir(fleet):
    server = fleet.server()
    server.dibs("config", "set", "share_cache", "true")
    fleet.worker("w", "--shared", "--no-isolation")
    ada, bob = fleet.person("ada"), fleet.person("bob")
    first = running(ada.client.submit("sleep 100", cache=True))

    def inherits(person, job):
        heir = person.client.submit("sleep 100", cache=True)
        until(lambda: heir.refresh().info["same_as"])
        job.cancel()
        return running(heir)

    second = inherits(ada, first)
    with second.forward(1) as forward:
        assert forward.task == second.id
    with pytest.raises(NotAllowedError, match=f"job {first.id} belongs to ada"):
        inherits(bob, second).exec("true")


@pytest.mark.soak
def test_a_command_does_not_wait_for_a_worker_that_is_lost(fleet):
    server = fleet.server("--worker-timeout", "5s")
    pid = worker_pid(fleet.worker("w"))
    job = started(server, "sleep", "100")
    command = server.spawn("exec", job, "sh", "-c", "echo; exec sleep 100", stdin=subprocess.DEVNULL)
    command.stdout.readline()
    os.kill(pid, signal.SIGSTOP)
    try:
        assert command.wait(60) == 125 and b"was lost" in command.stderr.read()
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.mark.soak
def test_a_user_has_only_so_many_tunnels_and_unused_tickets_expire(site):
    job, connection = running(site.sh(gate("go"), mem="30MiB")), site.client._connection
    for _ in range(limits.TUNNELS_PER_USER):
        connection.call(requests.open_tunnel(job.id, {"action": "wait"}))
    with pytest.raises(BusyError, match="128 tunnels open"):
        job.exec("true")
    (keeper,) = psutil.Process(site.worker_pid).children()
    until(lambda: len(keeper.children()) == 1, limits.TUNNEL_TICKET_S + 30)
    job.exec("touch go")
    assert job.wait().state == "succeeded"


@pytest.mark.soak
def test_commands_that_leave_processes_behind_cannot_pile_up_copies_of_the_keeper(site):
    job = running(site.client.submit("sleep 1000"))
    for _ in range(limits.TUNNEL_PROCESSES):
        job.exec("sleep 1000 >/dev/null 2>&1 &", shell=True)
    with pytest.raises(BusyError, match="have left processes running"):
        job.exec("true")


@pytest.mark.soak
def test_a_local_user_enters_her_job_as_herself_until_she_is_revoked(machine):
    server = machine.account("root").start("--local-users", "--cpu", "2")
    ada, bob = machine.account("ada"), machine.account("bob")
    job = started(ada, "sleep", "100")
    script = "id -un; id -Gn; grep CapEff /proc/self/status; ls /proc/$$/fd > /dev/stdout; kill $PPID"
    done = inside(ada, job, script, status=1)
    assert (
        done.stdout.split()[:5] == ["ada", "ada", "lab", "CapEff:", "0" * 16] and "permitted" in done.stderr
    )
    assert ada.dibs("exec", job, "ls", "/proc/self/fd", input="").stdout.split() == ["0", "1", "2", "3"]
    assert ada.dibs("exec", "--tty", job, "sh", "-c", "stat -c %U $(tty)", input="").stdout.split() == ["ada"]
    assert "belongs to ada" in inside(bob, job, "true", status=125).stderr
    assert inside(server, job, "id -un").stdout == "ada\n"
    lease = ada.json("lease", "take")["id"]
    assert inside(ada, lease, "touch x && stat -c %U . x").stdout == "ada\nada\n"
    command = ada.spawn("exec", job, "sh", "-c", "echo; exec sleep 100", stdin=subprocess.DEVNULL)
    command.stdout.readline()
    server.dibs("user", "revoke", "ada")
    assert command.wait(30) == 125


@pytest.mark.soak
def test_an_attached_users_job_is_entered_as_her_also_after_its_worker_restarts(machine):
    machine.server()
    svc, ada = machine.worker("w", site=machine.account("svc")), machine.account("ada")
    ada.dibs("login", machine.token("user", "ada"))
    ada.dibs("worker", "attach")
    job = started(ada, "sleep", "100")
    assert inside(ada, job, "id -un").stdout == "ada\n"
    kill(worker_pid(svc))
    svc.dibs("worker", "start")
    assert inside(ada, job, "id -un").stdout == "ada\n"


@pytest.mark.soak
@pytest.mark.parametrize(("owner", "runs_as"), [("svc", "svc"), ("root", "nobody")])
def test_a_command_is_in_the_jobs_sandbox_and_sees_its_processes(machine, owner, runs_as):
    program("bwrap")
    machine.server()
    machine.worker("w", "--shared", site=machine.account(owner), cpu=2)
    (secret := machine.folder / owner / "secret").write_text("sesame\n")
    secret.chmod(0o600)
    shutil.chown(secret, os.stat(secret.parent).st_uid)
    ada = machine.person("ada")
    job = started(ada, "--cwd", machine.common, "sleep", "100")
    script = f"id -un; grep CapEff /proc/self/status; cat {secret} /proc/[0-9]*/comm; ls /proc/self/fd"
    words = inside(ada, job, script).stdout.split()
    assert words[:3] == [runs_as, "CapEff:", "0" * 16] and words[-4:] == ["0", "1", "2", "3"]
    assert set(words[3:-4]) == {"bwrap", "sleep", "sh"}
    assert (
        ada.dibs("exec", "--tty", job, "sh", "-c", "stty size; exit 4", input="", status=4).stdout
        == "24 80\n"
    )
    inside(ada, job, "(sleep 0.2; touch later) &")
    until((machine.common / "later").exists)
    lease = ada.json("lease", "take")["id"]
    assert inside(ada, lease, "touch x; id -un").stdout == f"{runs_as}\n"
    ada.dibs("exec", job, "pkill", "sleep", input="", status=None)
    assert ada.client.job(job).wait(60).exit_code == 143


@pytest.mark.soak
def test_a_worker_or_keeper_of_the_first_release_gets_a_clear_refusal(fleet, tmp_path):
    installed = releases.Installation("code", releases.unpack("0.1.0", tmp_path / "released"))
    server = fleet.server()
    worker = fleet.worker("w", cpu=2, **installed.env)
    job = started(server, "--shell", f"echo $$ > pid; {gate('go')}")
    pid_in("pid")
    assert "w, which runs dibs 0.1.0" in inside(server, job, "true", status=125).stderr
    worker.dibs("worker", "stop")
    assert "which is not connected" in inside(server, job, "true", status=125).stderr
    installed.upgrade()
    worker.dibs("worker", "start")
    assert "started by dibs 0.1.0" in inside(server, job, "true", status=125).stderr
    assert inside(server, started(server, "sleep", "100"), "echo new").stdout == "new\n"
    Path("go").touch()
    assert server.client.job(job).wait().state == "succeeded"


@pytest.mark.soak
def test_a_job_on_several_nodes_is_entered_at_its_first_rank_unless_another_is_named(fleet):
    server = fleet.server()
    for name in "ab":
        fleet.worker(name)
    job = started(server, "--nodes", "2", "sleep", "100")
    assert [inside(server, one, "echo $RANK").stdout for one in (job, f"{job}.1")] == ["0\n", "1\n"]

import asyncio
import os
import shutil
from pathlib import Path

import nats
import psutil
import pytest

from dibs.client.http.leader_discovery import Remote, trusting
from dibs.link import nats as link
from dibs.model.access.tokens import parse_token, token_id
from dibs.system.home import Home
from tests.support.fleet import credential, nats_pid, worker_pid
from tests.support.live_site import DIBS, alive, gate, kill, pid_in, until


def test_without_nats_server_it_says_how_to_get_it(cold):
    done = cold.dibs(
        "server", "start", "--listen", "127.0.0.1:0", "--fleet", env={"PATH": "/nowhere"}, status=2
    )
    assert "nats-server" in done.stderr and "apt install" in done.stderr
    until(lambda: not cold.everything())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--fleet"], "add --listen"),
        (["--listen", "7420"], "HOST:PORT"),
        (["--store", "mysql://x"], "postgresql://"),
        (["--placement", "tight"], "pack"),
        (["--label", "name=x"], "own name"),
        (["--no-isolation"], "--no-isolation works only with --shared"),
        (["--max-queued", "many"], "error: --max-queued: 'many' is not a whole number"),
        (["--worker-timeout=1ms"], "error: --worker-timeout: must be at least 1s"),
    ],
)
def test_bad_flags_are_refused(cold, flags, words):
    assert words in cold.dibs("server", "start", *flags, status=2).stderr


def test_a_worker_listens_on_no_port_and_no_secret_is_stored(lab):
    assert not [one for one in psutil.Process(worker_pid(lab.a)).net_connections() if one.status == "LISTEN"]
    stored = b"".join(path.read_bytes() for path in lab.leader.home.rglob("*") if path.is_file())
    for token in (lab.invitation, credential(lab.a), lab.token("user", "ada")):
        assert token.encode() not in stored and parse_token(token).secret not in stored


def test_a_machine_that_has_joined_starts_no_personal_server(lab):
    assert "dibs login" in lab.a.dibs("ls", status=3).stderr


def test_a_name_cannot_be_taken_from_a_worker_that_has_it(lab):
    other = lab.home("other")
    assert (
        "already a worker a"
        in other.dibs("worker", "start", "--join", lab.invitation, "--name", "a", status=1).stderr
    )
    assert "role worker" in other.dibs("worker", "start", "--join", lab.token("user", "ada"), status=3).stderr
    assert "own credential" in other.dibs("worker", "start", "--join", credential(lab.a), status=3).stderr
    assert "cut short" in other.dibs("worker", "start", "--join", lab.invitation[:-3], status=2).stderr


def test_a_worker_can_neither_read_nor_forge_anothers_messages(lab):
    remote = Remote(Home(), credential(lab.a))
    theirs = token_id(parse_token(credential(lab.b)).secret)
    address, errors = lab.leader.json("server", "status")["nats"], []

    async def attempt():
        async def note(error):
            errors.append(str(error))

        options = {"tls": trusting(remote.certificate()), "error_cb": note, "allow_reconnect": False}
        client = await nats.connect(
            f"tls://{address}", nkeys_seed_str=link._seed(remote.ticket.secret).decode(), **options
        )
        for subject in (link.DOWN + theirs, "dibs.>"):
            await client.subscribe(subject)
        for subject in (link.UP + theirs, link.DOWN + theirs, link.EVERYONE):
            await client.publish(subject, b"x")
        await client.publish(link.UP + token_id(remote.ticket.secret), b"malformed, but its own to send")
        while len(errors) < 5:
            await asyncio.sleep(0.01)
        await client.close()
        with pytest.raises(nats.errors.Error, match=r"(?i)authorization"):
            await nats.connect(f"tls://{address}", **options)

    asyncio.run(asyncio.wait_for(attempt(), 30))
    assert all("permissions violation" in error for error in errors[:5])
    assert lab.leader.sh("true", require="name=a").wait().state == "succeeded"


def test_a_mismatched_protocol_is_refused_at_joining_and_afterwards(fleet):
    fleet.server()
    answer = fleet.https(fleet.invitation).post(
        "/v1/workers/join", json={"protocol": 99, "name": "new", "more": 1}
    )
    assert answer.status_code == 403 and "protocol 99, and the server 1" in answer.json()["message"]
    worker = fleet.worker("a")
    worker.dibs("worker", "stop")
    Path("sitecustomize.py").write_text(
        "import dibs.model.protocol.packets as packets\npackets.PROTOCOL = 0\n"
    )
    done = worker.dibs("worker", "start", env={"PYTHONPATH": os.getcwd()}, status=3)
    assert "protocol 0, and the server 1: upgrade dibs on the worker" in done.stderr


def test_a_worker_is_started_again_as_it_was_and_keeps_its_job(fleet):
    server, worker = fleet.server(), fleet.worker("a", "--label", "k=v", cpu=3)
    job = server.sh(f"echo $$ > pid; {gate('go')}; echo done")
    pid_in("pid")
    assert "1 task will go on" in worker.dibs("worker", "stop").stderr
    fleet.await_state("a", "offline")
    worker.dibs("worker", "start")
    kill(worker_pid(worker))
    Path("go").touch()
    worker.dibs("worker", "start", "--join", fleet.invitation)
    (listed,) = server.client.workers()
    assert (listed["name"], listed["total"]["cpu"], listed["labels"]["k"]) == ("a", 3, "v")
    assert (job.wait().logs(), len(job.info["attempts"])) == ("done\n", 1)


@pytest.mark.parametrize("running", [True, False])
@pytest.mark.soak
def test_stopping_a_worker_can_cancel_its_jobs(fleet, running):
    server, worker = fleet.server(), fleet.worker("a")
    job = server.sh("echo $$ > pid; exec sleep 300")
    pid = pid_in("pid")
    if not running:
        worker.dibs("worker", "stop")
    worker.dibs("worker", "stop", "--cancel-jobs")
    assert not alive(pid) and job.wait(timeout=30).state == "cancelled"


def test_revoking_cuts_off_the_workers_that_joined_with_a_token(fleet):
    server = fleet.server()
    worker = fleet.worker("a", token=(token := fleet.token("worker")))
    job = server.sh("echo $$ > pid; exec sleep 300")
    pid, process = pid_in("pid"), worker_pid(worker)
    server.dibs("token", "revoke", token)
    assert (fleet.states(), job.refresh().state) == ({"a": "lost"}, "queued")
    until(lambda: not alive(pid) and not alive(process))
    assert "revoked" in worker.dibs("worker", "start", "--join", token, status=3).stderr


@pytest.mark.soak
def test_a_removed_worker_is_gone_and_a_service_follows_one_that_joins(fleet):
    server, worker = fleet.server(), fleet.worker("a")
    service = server.sh("echo $$ > $DIBS_WORKER.pid; exec sleep 300", each_worker=True, service=True)
    fleet.worker("b")
    pid_in("b.pid")
    assert "--force" in server.dibs("worker", "remove", "a", status=1).stderr
    server.dibs("worker", "remove", "a", "--force")
    until(lambda: not alive(pid_in("a.pid")) and not worker.processes("worker", worker.home / "joined"))
    assert fleet.states() == {"b": "ready"}
    assert [task.state for task in service.tasks()] == ["cancelled", "running"]


@pytest.mark.soak
def test_a_server_stops_what_it_started_and_comes_back_on_the_same_ports(fleet):
    server, person = fleet.server(worker=True), fleet.person("ada", "admin")
    fleet.worker("a")
    before, pid = server.json("server", "status"), nats_pid(server)
    server.dibs("server", "stop")
    assert not alive(pid) and not server.everything()
    server.dibs("ls", status=3)
    person.dibs("ls", status=3)
    server.dibs("server", "start")
    after = person.json("server", "status")
    assert (after["url"], after["nats"]) == (before["url"], before["nats"])
    fleet.await_state("a", "ready", person)


def test_login_points_commands_at_the_site_until_logout(lab):
    laptop, token = lab.home("laptop"), lab.token("user", "ada")
    assert "not a user" in laptop.dibs("login", lab.invitation, status=2).stderr
    laptop.dibs("login", "-", input=f"\ufeff{token[:50]} {token[50:]}\r\n")
    assert {one["name"] for one in laptop.json("worker", "ls")} == {"a", "b"} and not laptop.everything()
    laptop.dibs("logout")
    laptop.dibs("server", "status", status=3)


def test_a_server_with_another_certificate_is_never_sent_the_token(lab):
    forged = parse_token(lab.token("admin"))._replace(fingerprint=bytes(32)).token()
    assert "certificate differs" in lab.home("x", DIBS_TOKEN=forged).dibs("ls", status=3).stderr


@pytest.mark.soak
def test_machines_with_one_host_name_or_one_credential_do_not_displace_each_other(fleet):
    server, first, second, clone = fleet.server(), *map(fleet.home, ("first", "second", "clone"))
    first.dibs("worker", "start", "--join", fleet.invitation)
    first.dibs("worker", "stop")
    second.dibs("worker", "start", "--join", fleet.invitation)
    assert sorted(fleet.states().values()) == ["offline", "ready"]
    job = server.sh(gate("go"), lost_retries=0)
    (clone.home / "joined").mkdir(parents=True)
    shutil.copy(second.home / "joined/worker.json", clone.home / "joined")
    cloned = clone.spawn("worker", "start", "--foreground")
    assert any(b"another machine is running as" in line for line in cloned.stderr)
    Path("go").touch()
    assert job.wait().state == "succeeded"


def test_a_job_in_a_fleet_starts_no_personal_server(lab):
    assert "dibs login" in lab.leader.dibs("run", "--env", "DIBS_HOME=own", DIBS, "ls", status=3).stderr

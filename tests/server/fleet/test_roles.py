import asyncio
import re
import socket
import ssl
from urllib.parse import urlsplit

import pytest

from dibs import AsyncClient, NotAllowedError
from dibs.model import limits
from tests.support.fleet import credential

OPEN = {"/healthz"}
ADMINS_ONLY = {
    "stop",
    "restart",
    "reload",
    "config",
    "backup",
    "drain",
    "undrain",
    "add",
    "remove",
    "tokens",
    "revoke",
    "users",
    "allow",
    "{user}",
    "default-quota",
    "invite",
    "introduced",
}
WORKERS_ONLY = {"join"}
ALSO_JOBS = re.compile(
    r"/v1/(whoami|workers|providers|partitions|quotas|groups|workflows(/preview)?|jobs(/\{id\}(/tasks|/why)?)?"
    r"|jobs/(describe|watch|tasks|keepalive|cancel|hold|unhold|pause|resume|requeue|retry|signal))"
)


def rightful(path):
    last = path.rpartition("/")[2]
    if path == "/v1/files/small":
        return {"admin", "worker"}
    if path.startswith("/v1/files"):
        return {"user", "admin", "worker", "peer"}
    if path.startswith("/v1/self/"):
        return {"job"}
    if path.startswith("/v1/groups/"):
        return {"admin"}
    if path in ("/v1/peers/answer", "/v1/peers/leave"):
        return {"peer"}
    if last == "vitals":
        return {"user", "admin", "worker"}
    if last in ("whoami", "fleet"):
        return {"worker", "peer"} | ({"user", "admin"} if last == "whoami" else set())
    return {"admin"} if last in ADMINS_ONLY else {"worker"} if last in WORKERS_ONLY else {"user", "admin"}


def test_every_route_of_the_openapi_document_checks_the_role(lab):
    nobody = lab.https()
    clients = {role: lab.https(lab.token(role, "ada")) for role in ("user", "admin", "worker", "peer")}
    invited, clients["worker"] = clients["worker"], lab.https(credential(lab.a))
    assert invited.get(f"/v1/files/{'0' * 64}").status_code == 403
    stranger = lab.https("dibs1_" + "A" * 120)
    paths = nobody.get("/v1/openapi.json").json()["paths"]
    routes = [(method, path, route) for path in paths.keys() - OPEN for method, route in paths[path].items()]
    assert len(routes) > 45 and nobody.get("/healthz").status_code == 200
    for method, path, route in routes:
        also_jobs = {"job"} if ALSO_JOBS.fullmatch(path) else set()
        assert set(route["security"][0]["token"]) == rightful(path) | also_jobs, path
        # No such id, and a body that no route takes, so that those who are let in change nothing.
        url = path.format(id="999999", name="none", user="ada", digest="x")

        def status(client, method=method, url=url):
            with client.stream(method, url, content=b"[" if method != "get" else None) as answer:
                return answer.status_code

        assert status(nobody) == status(stranger) == 401, path
        for role, client in clients.items():
            assert (status(client) not in (401, 403)) == (role in rightful(path)), (role, path)


def test_users_see_the_queue_but_not_each_others_secrets_and_change_only_their_own(lab):
    ada, bob = lab.person("ada"), lab.person("bob")
    job = ada.submit(
        "--hold",
        "--name",
        "mine",
        "--env",
        "A=sesame",
        "--log-file",
        "sesame",
        "--each-line",
        "/etc/hostname",
        "echo",
        "sesame",
    )
    lease = ada.json("lease", "take")["id"]
    booking = ada.json("book", "add", "--at", "+1h", "--for", "1h")["id"]
    assert [(one["name"], one["user"]) for one in bob.json("ls")] == [("mine", "ada")]
    for looking in (("ls",), ("ls", job), ("show", job), ("show", f"{job}.1"), ("why", job)):
        assert "sesame" not in bob.dibs(*looking, "--json").stdout
    assert bob.json("lease", "show", lease)["workspace"] is None and "sesame" in ada.dibs("show", job).stdout
    for refused in (
        *([action, job] for action in ("logs", "cancel", "hold", "unhold", "retry", "requeue")),
        *(["update", job, "--priority", "-1"], ["lease", "renew", lease], ["lease", "release", lease]),
        *(
            ["book", "cancel", booking],
            ["book", "extend", booking, "--by", "1h"],
            ["book", "resize", booking, "--for", "1m"],
            ["book", "resize", booking, "--for", "1m", "--dry-run"],
            ["book", "move", booking, "--asap"],
        ),
        *(["submit", "--lease", lease, "true"], ["submit", "--booking", booking, "true"]),
    ):
        assert "belongs to ada" in bob.dibs(*refused, status=3).stderr
    typed = lab.https(bob.env["DIBS_TOKEN"]).post(f"/v1/jobs/{job}/keys", json={})
    assert typed.status_code == 403
    bob.dibs("submit", "--priority", "1", "true", status=3)
    ada.dibs("lease", "release", lease)
    lab.leader.dibs("book", "cancel", booking)


def test_only_its_own_user_loads_a_calls_result(lab):
    ada = lab.person("ada")
    with lab.leader.client.executor() as pool:
        call = pool.submit(abs, -1)
    assert lab.leader.client.job(call.id).result() == 1
    for other in (ada, lab.person("boss", "admin")):
        assert lab.https(other.env["DIBS_TOKEN"]).get(f"/v1/calls/{call.id}/result").status_code == 403


def test_revoking_ends_a_stream_that_is_open(lab):
    eve = lab.person("eve")
    job = eve.client.submit(["true"], hold=True)
    waiting = eve.spawn("wait", job.id)
    (listed,) = (one for one in lab.leader.json("token", "ls") if one["user"] == "eve")
    with lab.https(eve.env["DIBS_TOKEN"]).stream("POST", "/v1/jobs/watch", json={"ids": [job.id]}) as stream:
        lines = stream.iter_lines()
        next(lines)
        lab.leader.dibs("token", "revoke", listed["id"])
        assert "revoked" in "".join(lines)
    with pytest.raises(NotAllowedError):
        job.refresh()
    assert waiting.wait(30) == 3


def test_a_token_can_expire(lab):
    token = lab.leader.dibs("token", "create", "--role", "admin", "--ttl", "1ms").stdout.strip()
    assert lab.https(token).get("/v1/jobs").status_code == 401


def test_the_async_client_takes_a_token(lab):
    async def run():
        async with AsyncClient(token=lab.token("admin")) as client:
            return await (await (await client.submit(["echo", "hi"])).wait()).logs()

    assert asyncio.run(run()) == "hi\n"


@pytest.mark.soak
def test_plain_slow_and_oversized_requests_are_cut_off(lab):
    url, token = urlsplit(lab.leader.json("server", "status")["url"]), lab.token("user", "ada")
    tls = ssl.create_default_context(cafile=lab.leader.home / "site.crt")
    post = f"POST /v1/jobs HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {token}\r\ncontent-length: "

    def send(text, secure=True):
        connection = socket.create_connection((url.hostname, url.port), 3 * limits.REQUEST_S)
        connection = tls.wrap_socket(connection, server_hostname=url.hostname) if secure else connection
        connection.sendall(text.encode())
        return connection

    def answer(connection):
        with connection:
            try:
                return connection.recv(12)
            except (ConnectionError, ssl.SSLError):
                return b""

    slow = [
        send("", secure=False),
        send(""),
        send("GET /healthz HTTP/1.1\r\nho"),
        send(f"{post}99\r\n\r\n{{"),
    ]
    assert not answer(send("GET /healthz HTTP/1.1\r\n\r\n", secure=False)).startswith(b"HTTP")
    assert answer(send(f"GET /healthz HTTP/1.1\r\nx: {'x' * 70_000}\r\n\r\n")) in (b"", b"HTTP/1.1 400")
    assert answer(send(f"{post}{limits.REQUEST_BYTES + 1}\r\n\r\n")) == b"HTTP/1.1 413"
    assert lab.https().get("/healthz").status_code == 200
    assert [answer(connection) for connection in slow] == [b""] * 4


def test_a_request_that_began_before_a_revocation_has_no_effect(lab):
    token = lab.token("admin", "mallory")

    def body():
        yield b'{"role":'
        lab.leader.dibs("token", "revoke", token)
        yield b'"admin"}'

    assert lab.https(token).post("/v1/tokens", content=body()).status_code == 403
    assert "mallory" not in lab.leader.dibs("token", "ls").stdout


def test_a_jobs_default_name_gives_no_secret_away(lab):
    assert lab.leader.sh("PASSWORD=hunter2 true").name == "sh"

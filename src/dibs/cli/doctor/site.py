"""The checks that need a running server: its clock and version, and those of its workers and peers."""

import json
import os
import socket
from collections.abc import Iterator
from datetime import datetime

import dibs
from dibs.cli.doctor import enforcement, gpus, trial_job
from dibs.cli.doctor.findings import Finding, guarded, ok, problem, space, warning
from dibs.cli.doctor.machine import LocalSetup
from dibs.client.http import autostart, requests
from dibs.client.http.connection import Connection
from dibs.client.http.leader_discovery import Remote
from dibs.model.access.tokens import split_address
from dibs.model.errors import NotAllowedError, UnreachableError
from dibs.model.protocol.packets import PROTOCOL
from dibs.model.text.escaping import plural
from dibs.model.text.units import format_duration
from dibs.system import clock, daemon

_ANSWER_S, _PROBES_S, _CONNECT_S = 5, 15, 3
_SKEW_S = 2
_NTP = "have both machines keep time by NTP, as with timedatectl set-ntp true"
_REACH = "check that the server runs, and that no firewall is in the way"


class _ReadOnlyRemote(Remote):
    """A `Remote` that does not save the server addresses that it learns."""

    def learn(self, addresses: list[str]) -> None:
        """Does nothing, since `dibs doctor` must not write to DIBS_HOME."""


def check(here: LocalSetup) -> Iterator[Finding]:
    home = here.home
    if autostart.is_serving(home):
        pid = daemon.holder(home.server_lock)
        remedy = f"if it is frozen: kill -KILL {pid}, and {here.start}; running jobs go on"
        yield from guarded("sockets", _own_server(here), remedy)
    if any(map(os.path.exists, (home.login, home.local_login))) or os.environ.get("DIBS_TOKEN"):
        yield from guarded("sockets", _logged_in(here), _REACH)
    if here.worker and here.worker.token:
        yield from guarded("sockets", _joined(here, here.worker.token), _REACH)
    if here.worker or (here.hosts_server and not autostart.is_serving(home)):
        yield from guarded("jobs", trial_job.on_this_machine(), "check that TMPDIR can be written to")


def _own_server(here: LocalSetup) -> Iterator[Finding]:
    home, connection = here.home, Connection(here.home, may_start=False)
    try:
        server = connection.call(requests.server_status().with_timeout(_ANSWER_S))
    except UnreachableError:
        raise UnreachableError(f"the server does not answer on {home.api_socket}") from None
    leads = server["role"] == "leader"
    yield ok("sockets", f"the server {'leads' if leads else 'stands by'}, and answers on {home.api_socket}")
    if server["url"].startswith("https://"):
        yield _reached("sockets", "the API", server["url"].removeprefix("https://"))
    if server["nats"]:
        yield _nats(server["nats"])
    # The socket is only looked for, since connecting to it would displace the built-in worker.
    if leads and not os.path.exists(home.worker_socket):
        yield problem(
            "sockets", f"{home.worker_socket} has gone, so no worker can connect to it", here.restart
        )
    yield from _check_health(here, connection, "the server")
    if leads:
        yield from _check_workers_and_peers(connection)
    elif os.path.exists(home.owner_login) and not os.path.exists(home.login):
        yield from guarded("sockets", _logged_in(here), _REACH)


def _logged_in(here: LocalSetup) -> Iterator[Finding]:
    if (remote := autostart.remote_site(here.home, adopt=False)) is None:
        autostart.check_may_start(here.home)
        return
    if isinstance(remote, Remote):
        remote = _ReadOnlyRemote(here.home, remote.ticket.token())
    connection = Connection(here.home, remote=remote)
    try:
        server = connection.call(requests.server_status().with_timeout(_ANSWER_S))
    except NotAllowedError as error:
        if not isinstance(remote, Remote):
            raise
        raise NotAllowedError(error.message, "ask for a new token, and run dibs login TOKEN") from None
    yield ok("sockets", f"the site {server['name']} answers at {server['url']}")
    yield from _check_health(here, connection, "the site's server")
    yield from _check_workers_and_peers(connection)


def _joined(here: LocalSetup, token: str) -> Iterator[Finding]:
    connection = Connection(here.home, remote=(remote := _ReadOnlyRemote(here.joined, token)))
    try:
        servers = connection.call(requests.server_addresses().with_timeout(_ANSWER_S))
    except NotAllowedError as error:
        raise NotAllowedError(error.message, "join again with dibs worker start --join TOKEN") from None
    yield ok("sockets", f"the site knows this machine's worker, and answers at {remote.addresses[0]}")
    yield from (_nats(address) for server in servers if (address := server.get("nats")))
    yield from _check_health(here, connection, "the site's server", as_worker=True)


def _reached(check: str, what: str, address: str) -> Finding:
    try:
        socket.create_connection(split_address(address), _CONNECT_S).close()
    except OSError as error:
        message = f"{what} cannot be reached at {address}: {error.strerror or 'it does not answer'}"
        return problem(check, message, "open that port, or give the server another name with --advertise")
    return ok(check, f"{what} can be reached at {address}")


def _nats(address: str) -> Finding:
    """Checks a NATS server by the greeting that it sends before TLS begins."""
    try:
        with socket.create_connection(split_address(address), _CONNECT_S) as connection:
            version = json.loads(connection.makefile("rb").readline(65536).removeprefix(b"INFO"))["version"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        cause = getattr(error, "strerror", None) or "it does not answer"
        remedy = "see nats.log in the server's home, and check --advertise and any firewall"
        return problem("nats", f"NATS cannot be reached at {address}: {cause}", remedy)
    return ok("nats", f"NATS {version} answers at {address}")


def _clock(whose: str, offset_s: float, against: str) -> Iterator[Finding]:
    if abs(offset_s) > _SKEW_S:
        how = f"{format_duration(1000 * round(abs(offset_s)))} {'ahead of' if offset_s > 0 else 'behind'}"
        yield problem("clocks", f"the clock of {whose} is {how} {against}", _NTP)


def _check_health(
    here: LocalSetup, connection: Connection, whose: str, as_worker: bool = False
) -> Iterator[Finding]:
    began = clock.now()
    vitals = connection.call(requests.vitals().with_timeout(_PROBES_S))
    offset_s = clock.offset_ms(round(1000 * datetime.fromisoformat(vitals["now"]).timestamp()), began) / 1000
    clocks, versions = list(_clock(whose, offset_s, "this machine's")), []
    version, answered = vitals["version"], [one for one in vitals["workers"] if one["version"]]
    if as_worker and vitals["protocol"] != PROTOCOL:
        message = f"this machine's worker speaks protocol {PROTOCOL}, and the server {vitals['protocol']}"
        versions.append(problem("versions", message, f"install dibs {version} here, and restart the worker"))
    elif version != dibs.__version__:
        remedy = "install the same version on both machines" if connection.remote else here.restart
        versions.append(
            warning("versions", f"this is dibs {dibs.__version__}, and {whose} {version}", remedy)
        )
    for worker in vitals["workers"]:
        if worker["version"] is None or worker["clock_offset_s"] is None:
            remedy = "run dibs doctor on its machine, which may be frozen or cut off"
            yield problem("workers", f"the worker {worker['name']} does not answer", remedy)
            continue
        clocks += _clock(f"the worker {worker['name']}", worker["clock_offset_s"], "the server's")
        if worker["version"] != version:
            message = f"the worker {worker['name']} runs dibs {worker['version']}, and the server {version}"
            versions.append(
                warning(
                    "versions",
                    message,
                    "upgrade the older, and run dibs worker start or dibs server start there",
                )
            )
    everyone = (
        f"this machine, {whose} and {plural(len(answered), 'worker')}"
        if answered
        else f"this machine and {whose}"
    )
    yield from clocks or [ok("clocks", f"{everyone} agree to within {_SKEW_S} s")]
    yield from versions or [ok("versions", f"{everyone} have dibs {version}")]
    if connection.remote:
        yield space(f"in the home of {whose}", vitals["disk_free"])
    if vitals["nats_up"] is False:
        remedy = "see nats.log in the server's home; a nats-server that is killed is started again"
        yield problem("nats", "the server receives nothing through NATS, so no worker can join", remedy)
    if trouble := vitals["tracing_trouble"]:
        remedy = "correct that, or start the server without --otlp-endpoint and the OTEL_ variables"
        yield warning("settings", f"no spans are exported: {trouble}", remedy)


def _check_workers_and_peers(connection: Connection) -> Iterator[Finding]:
    workers = connection.call(requests.workers().with_timeout(_ANSWER_S))
    for worker in workers:
        name, state, status = worker["name"], worker["state"], worker["status"]
        if state in ("offline", "lost"):
            remedy = f"run dibs doctor on its machine, or remove it with dibs worker remove {name}"
            yield problem(
                "workers", ": ".join(filter(None, (f"the worker {name} is {state}", status))), remedy
            )
        elif state in ("draining", "drained") and worker.get("drained_by"):
            yield ok("workers", f"the worker {name} is out of service: {status}")
        elif state == "paused":
            message = f"the worker {name} takes no jobs: {status or 'it is being given back'}"
            yield warning("workers", message, "if that lasts, run dibs doctor on its machine")
        yield from gpus.of_worker(worker)
    yield from enforcement.on_site(workers)
    if ready := sum(worker["state"] == "ready" for worker in workers):
        yield ok("workers", f"{ready:,} of {plural(len(workers), 'worker')} ready")
    yield from guarded("jobs", trial_job.on_site(connection), "see dibs worker ls")
    for peer in connection.call(requests.peers().with_timeout(_PROBES_S)):
        if not peer["reachable"]:
            remedy = f"have its admin run dibs doctor, or remove it with dibs peer remove {peer['name']}"
            yield problem("peers", f"the peer {peer['name']} cannot be used: {peer['status']}", remedy)
            continue
        yield ok("peers", f"the peer {peer['name']} answers")
        yield from _clock(f"the peer {peer['name']}", peer["clock_offset_s"], "the server's")

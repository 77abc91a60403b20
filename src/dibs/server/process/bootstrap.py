"""Sets up what a server needs before it serves: its name, ports, certificates and its own tokens."""

import hmac
import os
import secrets
import socket
import ssl
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address
from itertools import count

from msgspec import DecodeError, Struct, field, json
from msgspec.structs import replace

from dibs.config.settings import WorkerSettings
from dibs.model.access.roles import Role, Server
from dibs.model.access.tokens import SECRET_BYTES, digest, join_address, parse_token
from dibs.model.text.units import DAY
from dibs.server.api import token_cache
from dibs.server.api.listener import bind
from dibs.server.process import nats_server, preflight
from dibs.server.process.state import BuildEndpoint, ServerProcess
from dibs.store.db.database import Database
from dibs.store.tables.access import AccessTable
from dibs.system import clock
from dibs.system.home import Home, host_name, read_saved, save

_JOIN_TOKEN_TTL_MS = 7 * DAY


class ServerIdentity(Struct):
    """The server's id, worker name and ports, which are saved in the home.

    Tokens contain the ports, and attempts contain the worker's name, so both must stay the same across
    restarts.
    """

    id: str
    worker: str | None = None
    ports: dict[str, int] = field(default_factory=dict)
    join_salt: str = field(default_factory=secrets.token_hex)
    """Join and build tokens are derived from this and the site's key, so no backup reveals one."""
    build_port: int = 0


@dataclass
class Bootstrap:
    """The sockets, certificates and secrets that `prepare` sets up for the rest of the start."""

    setup: WorkerSettings
    listener: socket.socket | None = None
    tls: ssl.SSLContext | None = None
    certificate: bytes = b""
    nats: str | None = None
    """The address on which NATS listens for clients. `cluster` is the one for other NATS servers."""
    cluster: str | None = None
    nats_secret: bytes = b""
    join_token: str | None = None
    join_token_expires_at: int | None = None


def prepare(process: ServerProcess, database: Database, invite: bool) -> Bootstrap:
    """Fills in the identity, tokens and addresses of `process`, and opens its TCP listener.

    With `invite`, a server that has a fleet also provides a token for workers to join with.
    """
    home, settings, access_table = process.home, process.settings, AccessTable(database)
    database.verify()
    identity = _identity(home)
    process.token_cache.replace(access_table.tokens())
    process.id, process.job_token_key = identity.id, access_table.secret("job tokens", secrets.token_bytes)
    process.worker = identity.worker = identity.worker or _worker_name(process, database)
    bootstrap = Bootstrap(replace(settings.worker, name=process.worker, owner=process.owner))
    if settings.listen:
        _listen(process, access_table, identity, bootstrap, *settings.listen)
    if settings.remote_execution:
        process.build_endpoint = _build_endpoint(process, access_table, identity, *settings.remote_execution)
    if settings.local_users:
        bootstrap.setup = replace(bootstrap.setup, attachable=True)
    if not settings.store:
        access_table.keep_only(process.id if settings.listen else "")
    if read_saved(home.identity) != (encoded := json.encode(identity)):
        save(home.identity, encoded)
    process.servers = access_table.servers()
    if settings.store and settings.listen:
        _renew_own_tokens(process, access_table, bootstrap)
    else:
        with suppress(FileNotFoundError):
            os.unlink(home.owner_login)
    if settings.fleet and invite:
        key = bootstrap.nats_secret + identity.join_salt.encode()
        bootstrap.join_token, bootstrap.join_token_expires_at = _join_token(process, access_table, key)
    return bootstrap


def _identity(home: Home) -> ServerIdentity:
    with suppress(DecodeError):
        return json.decode(read_saved(home.identity) or b"", type=ServerIdentity)
    return ServerIdentity(secrets.token_hex(6))


def _worker_name(process: ServerProcess, database: Database) -> str:
    """Chooses the built-in worker's name. A home restored from a backup takes the name in the database."""
    names = [name for (name,) in database.execute("SELECT name FROM workers ORDER BY seniority")]
    if not process.settings.store and (
        own := [name for name in names if name not in process.token_cache.workers]
    ):
        return str(own[0])
    return free_name(host_name(), {*names, *process.token_cache.workers})


def free_name(preferred: str, taken: set[str]) -> str:
    names = (preferred if number == 1 else f"{preferred[:56]}-{number}" for number in count(1))
    return next(name for name in names if name not in taken)


def _listen(
    process: ServerProcess,
    access_table: AccessTable,
    identity: ServerIdentity,
    bootstrap: Bootstrap,
    host: str,
    port: int,
) -> None:
    from dibs.server.process import certificates

    settings, ports = process.settings, identity.ports
    bootstrap.listener = bind(host, *([port] if port else [ports.get("api", 0), 0]))
    if ports.get("api") != (port := bootstrap.listener.getsockname()[1]):
        ports.clear()
    ports["api"] = port
    public = _public_host(process, host)
    site_pem = access_table.secret("certificate", certificates.new_site)
    bootstrap.tls, bootstrap.certificate = certificates.install(
        process.home, site_pem, [public, host, os.uname().nodename]
    )
    process.fingerprint, bootstrap.nats_secret = digest(bootstrap.certificate), digest(b"nats" + site_pem)
    wanted = ["nats"] * settings.fleet + ["cluster"] * bool(settings.fleet and settings.store)
    adopted = nats_server.left_running(process.home)
    for offset, kind in enumerate(wanted, 1):
        if not (adopted and kind in ports and join_address(host, ports[kind]) in adopted[1]):
            beside = [port + offset] if settings.listen and settings.listen[1] else []
            with bind(host, *([ports[kind]] if kind in ports else []), *beside, 0) as trial:
                ports[kind] = trial.getsockname()[1]
        setattr(bootstrap, kind, join_address(host, ports[kind]))
    addresses = (join_address(public, ports[kind]) for kind in wanted)
    process.record = Server(process.id, join_address(public, port), *addresses)
    access_table.put_server(process.record)
    bootstrap.setup = replace(bootstrap.setup, attachable=True, address=bootstrap.setup.address or public)


def _public_host(process: ServerProcess, host: str) -> str:
    return process.settings.advertise or (socket.getfqdn() if host in ("0.0.0.0", "::") else host)


def _build_endpoint(
    process: ServerProcess, access_table: AccessTable, identity: ServerIdentity, host: str, port: int
) -> BuildEndpoint:
    """Checks that the address of `--remote-execution` is free. Only a leader goes on to listen there."""
    from dibs.server.process import certificates

    preflight.check_bazel_extra()
    with bind(host, *([port] if port else [identity.build_port, 0])) as trial:
        address, identity.build_port = trial.getsockname()[:2]
    # A port on loopback cannot be reached under the name that --advertise gives to the machine.
    public = host if ip_address(address).is_loopback else _public_host(process, host)
    site_pem = access_table.secret("certificate", certificates.new_site)
    return BuildEndpoint(
        join_address(address, identity.build_port),
        join_address(public, identity.build_port),
        *certificates.for_builds(site_pem, [public, host, os.uname().nodename]),
        digest(site_pem) + identity.join_salt.encode(),
    )


def _renew_own_tokens(process: ServerProcess, access_table: AccessTable, bootstrap: Bootstrap) -> None:
    """Gives this server's owner and built-in worker tokens, which they need when another server leads."""
    home = process.home

    def renewed(saved: str | None, role: Role, worker: str | None) -> str:
        if (
            saved
            and (known := process.token_cache.find(saved))
            and (known.role, known.worker) == (role, worker)
        ):
            return process.token(parse_token(saved).secret)
        token, secret = token_cache.mint(role, process.owner, worker)
        old = [
            one for one in process.token_cache.tokens.values() if (one.server, one.role) == (process.id, role)
        ]
        access_table.delete_tokens(one.id for one in old)
        access_table.add_token(token := replace(token, server=process.id))
        process.token_cache.remove(old)
        process.token_cache.add(token)
        return process.token(secret)

    login = (read_saved(home.owner_login) or b"").decode(errors="replace")
    save(home.owner_login, renewed(login, Role.ADMIN, None).encode())
    if process.settings.fleet and not process.settings.no_worker:
        last = None
        with suppress(DecodeError):
            last = json.decode(read_saved(home.setup) or b"", type=WorkerSettings).token
        bootstrap.setup = replace(bootstrap.setup, token=renewed(last, Role.WORKER, process.worker))


def _join_token(process: ServerProcess, access_table: AccessTable, key: bytes) -> tuple[str, int | None]:
    """Returns a join token and its expiry. An earlier start's token is reused while it has a day left.

    The database holds only a token's hash. So that a later start can print the token again, its secret is
    derived from `key` and its expiry.
    """

    def secret_for(expires_at: int) -> bytes:
        return hmac.digest(key, b"join %d" % expires_at, "sha256")[:SECRET_BYTES]

    tokens, now = process.token_cache.tokens.values(), clock.now()
    for expires_at in (token.expires_at for token in tokens if token.role is Role.WORKER):
        if expires_at and expires_at > now + DAY:
            text = process.token(secret_for(expires_at))
            if process.token_cache.find(text):
                return text, expires_at
    parents = {token.parent for token in tokens}
    expired_tokens = [token for token in tokens if token_cache.expired(token) and token.id not in parents]
    token, secret = token_cache.mint(Role.WORKER, secret=secret_for(expires_at := now + _JOIN_TOKEN_TTL_MS))
    access_table.delete_tokens(one.id for one in expired_tokens)
    access_table.add_token(token := replace(token, expires_at=expires_at))
    process.token_cache.remove(expired_tokens)
    process.token_cache.add(token)
    return process.token(secret), expires_at

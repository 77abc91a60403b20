"""Checks DIBS_HOME and this machine. These checks need no running server."""

import os
from collections.abc import Iterator
from contextlib import suppress

import psutil
from msgspec import DecodeError, json

from dibs.cli.admin.start.flags import are_reused_by_default
from dibs.cli.doctor.findings import Finding, ok, problem, space, warning
from dibs.cli.render import phrases
from dibs.client.http import autostart, local_site
from dibs.config import load
from dibs.config.settings import Settings, WorkerSettings
from dibs.model.access.tokens import join_address
from dibs.model.errors import InvalidError
from dibs.model.monitoring import trace_context
from dibs.store.db import sqlite
from dibs.system import daemon
from dibs.system.home import FLEET_VARIABLE, Home, read_saved

_FEW_INODES = 100


class LocalSetup:
    """This machine's part in its site: it may have a server, a worker that has joined, or only a login."""

    def __init__(self, home: Home) -> None:
        self.home, self.joined = home, Home(home.joined)
        self.settings: Settings | None = None
        self.last_start: load.LastStart | None = None
        self.worker: WorkerSettings | None = None
        elsewhere = any(map(os.path.exists, (home.login, home.local_login, self.joined.setup, home.attached)))
        elsewhere |= any(map(os.environ.get, ("DIBS_TOKEN", FLEET_VARIABLE)))
        self.hosts_server = not elsewhere or any(map(os.path.exists, (home.flags, home.identity, home.store)))

    @property
    def start(self) -> str:
        """The command that starts the server with its last flags. Less capacity would displace bookings."""
        flags = self.last_start.flags if self.last_start else {}
        return (
            f"dibs server start {'' if are_reused_by_default(flags) else phrases.flag_words(flags)}".strip()
        )

    @property
    def restart(self) -> str:
        return "run dibs server restart; running jobs go on"

    def read_settings(self) -> Iterator[Finding]:
        home = self.home
        if os.path.exists(home.path):
            status = os.stat(home.path)
            if status.st_uid != os.getuid() or not os.path.isdir(home.path):
                raise InvalidError(f"{home.path} is not a folder of yours", "set DIBS_HOME to one that is")
            if status.st_mode & 0o077:
                message = f"others can enter {home.path}, which holds tokens and environments"
                yield problem("settings", message, f"run chmod 700 {home.path}")
        if self.hosts_server:
            self.last_start = load.last_start(home)
            self.settings = load.last_settings(home)
            if self.settings.otlp_endpoint:
                trace_context.check_installed()
            yield ok("settings", f"the settings in {home.path} are valid")

    def read_worker(self) -> Iterator[Finding]:
        if (saved := read_saved(self.joined.setup)) is None:
            return
        try:
            self.worker = json.decode(saved, type=WorkerSettings)
        except DecodeError:
            raise InvalidError(f"{self.joined.setup} is damaged") from None
        if daemon.holder(self.joined.worker_lock):
            yield ok("workers", f"this machine's worker, {self.worker.name}, is running")
        else:
            remedy = f"run dibs worker start; {self.joined.worker_log} may show why it stopped"
            yield problem("workers", f"this machine's worker, {self.worker.name}, is not running", remedy)


def disk(here: LocalSetup) -> Iterator[Finding]:
    files = here.settings.file_store if here.settings else None
    for folder in (here.home.path, *([files] if files and files.startswith("/") else [])):
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)
        status = os.statvfs(folder)
        if not os.access(folder, os.W_OK):
            yield problem("disk", f"nothing can be written in {folder}", "make it writable, or use another")
        elif status.f_files and status.f_favail < _FEW_INODES:
            remedy = "delete some files there; dibs prune deletes the logs of ended jobs"
            yield problem("disk", f"only {status.f_favail} more files can be made in {folder}", remedy)
        else:
            yield space(f"in {folder}", status.f_bavail * status.f_frsize)


def store(here: LocalSetup) -> Iterator[Finding]:
    home = here.home
    if here.settings and here.settings.store:
        try:
            from dibs.store.db.postgres import Postgres
        except ImportError:
            raise InvalidError(
                "PostgreSQL needs the postgresql extra", "pip install '.[postgresql]'"
            ) from None
        (database := Postgres(here.settings.store, migrate=False)).close()
        yield ok("store", f"{database.name} answers, and can be written to")
        return
    sqlite.examine(home.store)
    if os.path.exists(home.store):
        yield ok("store", f"the database {home.store} is intact")
    elif here.settings and os.path.exists(home.identity):
        remedy = "put a backup in its place; otherwise the next server begins an empty site"
        yield problem("store", f"{home.store} has gone", remedy)
    elif here.settings:
        yield ok("store", "there is no database yet; the first server creates it")


def sockets(here: LocalSetup) -> Iterator[Finding]:
    home, listen = here.home, here.settings.listen if here.settings else None
    if pid := daemon.holder(home.server_lock):
        if not autostart.is_serving(home):
            message = f"the server (process {pid}) runs, but nothing listens on {home.api_socket}"
            yield problem("sockets", message, f"if it is not just starting: kill {pid}, and {here.start}")
    elif listen and (port := listen[1]) and _listened_on(port):
        message = f"the server is not running, and another program has its address, {join_address(*listen)}"
        yield problem("sockets", message, "stop that program, or start the server with another --listen")
    elif listen or (here.settings and here.settings.local_users):
        remedy = f"run {here.start}; {home.server_log} may show why it stopped"
        yield problem("sockets", "the server is not running", remedy)
    elif os.path.exists(home.api_socket):
        remedy = f"run {here.start}; {home.server_log} may show why"
        yield warning("sockets", "the last server was killed, or crashed", remedy)
    elif site := local_site.for_home(home):
        yield ok("sockets", f"the next command uses the site that {site.socket.account} runs on this machine")
    else:
        yield ok("sockets", "no server is running; the next command starts one")


def _listened_on(port: int) -> bool:
    with suppress(psutil.Error):
        listening = (one for one in psutil.net_connections("tcp") if one.status == psutil.CONN_LISTEN)
        return any(one.laddr[1:] == (port,) for one in listening)
    return False


def nats(here: LocalSetup) -> Iterator[Finding]:
    if not (here.settings and here.settings.fleet):
        return
    from dibs.server.process import nats_server

    try:
        yield ok("nats", f"nats-server is {nats_server.program()}")
    except InvalidError as error:
        running = daemon.holder(here.home.server_lock) is not None
        yield (warning if running else problem)("nats", error.message, error.hint or "")

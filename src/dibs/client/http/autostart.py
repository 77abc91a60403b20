"""Starts a personal server when a command needs one. Commands that ask at once start only one server."""

import fcntl
import json
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from dibs.client.http import local_site, upgrade
from dibs.model.errors import BusyError, DibsError, InvalidError, UnreachableError, error_context
from dibs.system import daemon
from dibs.system.home import FLEET_VARIABLE, KEEPER_VARIABLE, Home, open_private, read_saved, socket_address

if TYPE_CHECKING:
    from dibs.client.http.leader_discovery import Remote

FLAGS_VARIABLE = "DIBS_START_FLAGS"
"""This variable carries the flags to the server as JSON. They are not passed on the command line, where
other users could read the password in a `--store` URL."""
_RESTART_S = 60
"""How long a command inside a job waits for the server to be started again."""
_START_S = 120
"""How long to wait for a server that another program, such as systemd, has started."""


def remote_site(
    home: Home, token: str | None = None, adopt: bool = True, confirm: Callable[[str], bool] | None = None
) -> "Remote | local_site.LocalSite | None":
    """Returns the site that `token`, DIBS_TOKEN or a login names, or None if the home's own server is meant.

    Without a token, the site may be another account's on this machine. `local_site.for_home` describes
    `adopt` and `confirm`.

    The owner of a server that may be a standby has a saved login too, which leads commands to the leader.
    """
    place, token = ("token", token) if token else ("DIBS_TOKEN", os.environ.get("DIBS_TOKEN"))
    for path in (home.login, home.owner_login):
        if not token:
            place, token = path, (read_saved(path) or b"").decode(errors="replace")
    if not token:
        return local_site.for_home(home, adopt, confirm)
    from dibs.client.http.leader_discovery import Remote

    with error_context(place):
        return Remote(home, token)


def check_may_start(home: Home) -> None:
    """Raises if this home seems meant for a shared site, where a personal server would be a surprise."""
    if os.path.exists(home.login):
        raise UnreachableError(f"{home.login} is empty", "run dibs login TOKEN, or dibs logout")
    if os.environ.get(FLEET_VARIABLE) or any(map(os.path.exists, (Home(home.joined).setup, home.attached))):
        raise UnreachableError(
            "this machine's worker has joined a site, and you have not logged in to it",
            "run dibs login TOKEN",
        )
    from dibs.config import load

    # The file may have lost the keys that opened the site, and only `dibs server start` warns of that.
    settings, last = load.last_settings(home), (load.last_start(home) or load.LastStart()).config or {}
    if settings.listen or settings.local_users or last.get("listen") or last.get("local_users"):
        raise UnreachableError(f"the server in {home.path} is not running", "start it with dibs server start")


def connect(home: Home) -> socket.socket | None:
    """Returns a socket that is connected to the home's server, or None if no server is listening."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(socket_address(home.api_socket))
    except OSError as error:
        connection.close()
        if isinstance(error, FileNotFoundError | ConnectionRefusedError | NotADirectoryError):
            return None
        raise UnreachableError(f"cannot connect to {home.api_socket}: {error.strerror}") from None
    return connection


def is_serving(home: Home) -> bool:
    if connection := connect(home):
        connection.close()
    return connection is not None


def ensure_server(
    home: Home, flags: dict[str, Any] | None = None, cancel_first: bool = False
) -> dict[str, Any] | None:
    """Returns once a server is serving, and starts one if necessary.

    The result is the server's start-up report if this call started it, and otherwise None. With
    `cancel_first`, a server that this call starts cancels every job before any can start.
    """
    if is_serving(home):
        return None
    if flags is None and not cancel_first and not daemon.holder(home.server_lock):
        check_may_start(home)
    if _inside_job(home):
        _await_server(home)
        return None
    home.create()
    try:
        with start_lock(home):
            while not _await_lock_holder(home):
                if flags is None and not cancel_first:
                    check_may_start(home)
                with suppress(BusyError):
                    answer = start(home, daemon.CANCELLING if cancel_first else daemon.BACKGROUND, flags)
                    if flags is None and not cancel_first:
                        upgrade.say("started a personal server; dibs server stop stops it")
                        for note in local_site.start_notes(home):
                            upgrade.say(note)
                    return answer
            return None
    except OSError as error:
        raise UnreachableError(f"cannot start a server in {home.path}: {error.strerror}") from None


def _await_lock_holder(home: Home) -> bool:
    """Waits for a server that is starting or stopping. Returns True if a server is then serving."""
    deadline = time.monotonic() + _START_S
    while not (serving := is_serving(home)) and (pid := daemon.holder(home.server_lock)):
        if time.monotonic() > deadline:
            raise UnreachableError(
                f"the server (process {pid}) is running, but accepts no connections", "run dibs doctor"
            )
        time.sleep(0.02)
    return serving


def upgrade_server(home: Home, even_if_shared: bool = False) -> None:
    """Restarts a personal server that runs an older version of dibs than this process does.

    A server that has other users or uses PostgreSQL is left for its admin, unless `even_if_shared` is set.
    """
    if not upgrade.older_version(home.server_lock) or _inside_job(home) or not is_serving(home):
        return
    from dibs.config import load

    try:
        settings = load.last_settings(home)
    except InvalidError as error:  # The old server is left running, because a new one would not start.
        upgrade.say(f"the server runs an older dibs, and cannot be restarted: {error}")
        return
    if even_if_shared or not (settings.listen or settings.local_users or settings.store):
        with start_lock(home):
            upgrade.restart("server", home, home.server_lock, home.server_log)


def _inside_job(home: Home) -> bool:
    keeper = os.environ.get(KEEPER_VARIABLE)
    return keeper is not None and os.path.exists(home.keeper_file(keeper, "journal"))


def _await_server(home: Home) -> None:
    """Waits for something else to start the server, because a job must not start its own server.

    The server would become one of that job's processes, and would be killed when the job ended.
    """
    deadline = time.monotonic() + _RESTART_S
    while not is_serving(home):
        if time.monotonic() > deadline:
            raise UnreachableError(
                "the server is not running, and a job cannot start its own server",
                "run dibs server start outside any job",
            )
        time.sleep(0.1)


@contextmanager
def start_lock(home: Home) -> Iterator[None]:
    with open(home.start_lock, "w", opener=open_private) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def start(home: Home, mode: str, flags: dict[str, Any] | None) -> dict[str, Any]:
    variables = {} if flags is None else {FLAGS_VARIABLE: json.dumps(flags)}
    try:
        return daemon.start(daemon.argv("dibs.server", home, mode), home.server_log, variables)
    except (InvalidError, BusyError):
        raise
    except DibsError as error:
        raise UnreachableError(error.message, error.hint) from None

"""Starts a personal server, once, however many commands ask for it at the same moment."""

import fcntl
import json
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from dibs.client.http import upgrade
from dibs.model.errors import BusyError, DibsError, InvalidError, UnreachableError, error_context
from dibs.system import daemon
from dibs.system.home import FLEET_VARIABLE, KEEPER_VARIABLE, Home, open_private, read_saved, socket_address

if TYPE_CHECKING:
    from dibs.client.http.leader_discovery import Remote

FLAGS_VARIABLE = "DIBS_START_FLAGS"
"""Carries the flags to the server, as JSON. On its command line, anyone could read a store's password."""
_RESTART_S = 60
_START_S = 120
"""How long a server that something else has started, such as systemd, may take to serve."""


def remote_site(home: Home, token: str | None = None) -> "Remote | None":
    """The site that DIBS_TOKEN or a login names. The owner of a server that may stand by has a login too."""
    place, token = ("token", token) if token else ("DIBS_TOKEN", os.environ.get("DIBS_TOKEN"))
    for path in (home.login, home.owner_login):
        if not token:
            place, token = path, (read_saved(path) or b"").decode(errors="replace")
    if not token:
        return None
    from dibs.client.http.leader_discovery import Remote

    with error_context(place):
        return Remote(home, token)


def check_may_start(home: Home) -> None:
    """A personal server would be a surprise where a site's is meant."""
    if os.path.exists(home.login):
        raise UnreachableError(f"{home.login} is empty", "run dibs login TOKEN, or dibs logout")
    if os.environ.get(FLEET_VARIABLE) or any(map(os.path.exists, (Home(home.joined).setup, home.attached))):
        raise UnreachableError(
            "this machine's worker has joined a site, and you have not logged in to it",
            "run dibs login TOKEN",
        )
    from dibs.config import load

    if load.last_settings(home).listen:
        raise UnreachableError(f"the server in {home.path} is not running", "start it with dibs server start")


def connect(home: Home) -> socket.socket | None:
    """A connection to the server, or None if none is listening."""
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
    """Returns once a server is serving, with what it had to say if this call started it.

    With `cancel_first`, a server that this starts cancels every job before any can start.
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
            while not _await_holder(home):
                if flags is None and not cancel_first:
                    check_may_start(home)
                with suppress(BusyError):
                    return start(home, daemon.CANCELLING if cancel_first else daemon.BACKGROUND, flags)
            return None
    except OSError as error:
        raise UnreachableError(f"cannot start a server in {home.path}: {error.strerror}") from None


def _await_holder(home: Home) -> bool:
    """Waits for a server that is starting or stopping. True if it then serves."""
    deadline = time.monotonic() + _START_S
    while not (serving := is_serving(home)) and (pid := daemon.holder(home.server_lock)):
        if time.monotonic() > deadline:
            raise UnreachableError(f"the server (process {pid}) runs, but does not serve", "run dibs doctor")
        time.sleep(0.02)
    return serving


def upgrade_server(home: Home, even_a_sites: bool = False) -> None:
    """Restarts a personal server that is older than this dibs. A site's waits for its admin."""
    if not upgrade.older_version(home.server_lock) or _inside_job(home) or not is_serving(home):
        return
    from dibs.config import load

    try:
        settings = load.last_settings(home)
    except InvalidError as error:  # The old server goes on serving, since a new one would not start.
        upgrade.say(f"the server runs an older dibs, and cannot be restarted: {error}")
        return
    if even_a_sites or not (settings.listen or settings.store):
        with start_lock(home):
            upgrade.restart("server", home, home.server_lock, home.server_log)


def _inside_job(home: Home) -> bool:
    keeper = os.environ.get(KEEPER_VARIABLE)
    return keeper is not None and os.path.exists(home.keeper_file(keeper, "journal"))


def _await_server(home: Home) -> None:
    """A server started by one of its own jobs would be among that job's processes, and be ended with it."""
    deadline = time.monotonic() + _RESTART_S
    while not is_serving(home):
        if time.monotonic() > deadline:
            raise UnreachableError("the server is not running, and a job cannot start its own server")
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

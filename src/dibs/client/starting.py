"""Starts a personal server, once, however many commands ask for it at the same moment."""

import fcntl
import json
import os
import socket
import sys
import time
from typing import Any

from dibs.model import errors
from dibs.model.errors import InvalidError, UnreachableError
from dibs.model.home import KEEPER_VARIABLE, Home, open_private, socket_address

_RESTART_S = 60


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


def server_argv(home: Home, mode: str, flags: dict[str, Any] | None) -> list[str]:
    return [
        sys.executable,
        "-P",
        "-m",
        "dibs.server",
        home.path,
        mode,
        *([] if flags is None else [json.dumps(flags)]),
    ]


def ensure_server(home: Home, flags: dict[str, Any] | None = None, cancel_first: bool = False) -> bool:
    """Returns once a server is serving. True if this call started it.

    With `cancel_first`, a server that this starts cancels every job before any can start.
    """
    if is_serving(home):
        return False
    if _inside_job(home):
        _await_server(home)
        return False
    home.create()
    try:
        with open(home.start_lock, "w", opener=open_private) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if is_serving(home):
                return False
            _start(server_argv(home, "cancelling" if cancel_first else "background", flags), home)
            return True
    except OSError as error:
        raise UnreachableError(f"cannot start a server in {home.path}: {error.strerror}") from None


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


def _start(argv: list[str], home: Home) -> None:
    import subprocess

    environment = {name: value for name, value in os.environ.items() if not name.startswith("DIBS_")}
    with open(home.server_log, "ab", opener=open_private) as log:
        answer = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            env=environment,
            cwd="/",
            start_new_session=True,
        ).stdout
    if not answer:
        raise UnreachableError("the server ended while starting", f"see {home.server_log}")
    if fields := json.loads(answer):
        error = errors.from_json(fields)
        raise error if isinstance(error, InvalidError) else UnreachableError(error.message, error.hint)

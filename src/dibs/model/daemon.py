"""Both sides of starting a server, a worker or an attendant: `python -m MODULE HOME MODE`.

In any mode but `foreground` the process detaches, and writes one line of JSON to standard output: an object
once it serves, or else its error.
"""

import fcntl
import gc
import json
import os
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from dibs.model import errors
from dibs.model.errors import DibsError, UnreachableError
from dibs.model.home import Home, open_private

FOREGROUND, BACKGROUND = "foreground", "background"
CANCELLING = "cancelling"
"""In the background, with every job cancelled first."""

Ready = Callable[[Mapping[str, object]], None]


def argv(module: str, home: Home, mode: str) -> list[str]:
    return [sys.executable, "-P", "-m", module, home.path, mode]


def clean_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith("DIBS_")}


def start(command: list[str], log_path: str, variables: Mapping[str, str] | None = None) -> dict[str, Any]:
    """Returns what the process says once it serves."""
    import subprocess

    with open(log_path, "ab", opener=open_private) as log:
        answer = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            env=clean_environment() | dict(variables or {}),
            cwd="/",
            start_new_session=True,
        ).stdout
    if not answer:
        raise UnreachableError(f"the {command[3].rpartition('.')[2]} ended while starting", f"see {log_path}")
    fields: dict[str, Any] = json.loads(answer)
    if "code" in fields:
        raise errors.from_json(fields)
    return fields


def run(what: str, serve: Callable[[Home, str, Ready], None]) -> int:
    """The main function of such a process."""
    import faulthandler
    import logging

    from dibs.model import logs

    gc.set_threshold(20_000)  # At the usual 700, a fifth of starting goes into collecting nothing.
    home, mode = Home(sys.argv[1]), sys.argv[2]
    os.umask(0o077)
    if mode != FOREGROUND and os.fork():
        os._exit(0)  # Whoever started this reaps it at once, and is left with no child.
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    faulthandler.enable()
    logs.set_up(what, home)

    def reply(fields: Mapping[str, object]) -> None:
        if not answer.closed:
            with suppress(OSError), answer:
                if mode != FOREGROUND:
                    print(json.dumps(fields), file=answer)
                elif say := fields.get("say"):
                    print(say, file=answer)

    try:
        serve(home, mode, reply)
    except (DibsError, OSError) as caught:
        error = caught if isinstance(caught, DibsError) else DibsError(f"the {what} cannot start: {caught}")
        logging.error("%s", error)
        reply(errors.to_json(error))
        return error.exit_status
    return 0


def lock(path: str, wait_s: float) -> bool:
    """Holds the lock for as long as this process lives, with its id in the file."""
    fd, deadline = open_private(path, os.O_CREAT | os.O_RDWR), time.monotonic() + wait_s
    while True:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                os.close(fd)
                return False
            time.sleep(0.02)
        else:
            with suppress(OSError):  # A full disk must not keep it from starting.
                os.pwrite(fd, f"{os.getpid():<10}".encode(), 0)
            return True


def holder(path: str) -> int | None:
    """The process that holds the lock."""
    with suppress(FileNotFoundError, NotADirectoryError), open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(file.read().strip() or 0) or None
    return None


def stop(path: str, number: int) -> bool:
    """Signals the holder of a lock, and waits until it has gone. False if there is none."""
    if (pid := holder(path)) is None:
        return False
    with suppress(ProcessLookupError):
        os.kill(pid, number)
    while holder(path) == pid:
        time.sleep(0.01)
    return True

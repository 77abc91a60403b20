"""Starts and stops a daemon (a server, a worker or a user agent), which runs as `python -m MODULE HOME
MODE`.

The module holds both the starter's side and the daemon's. In any mode but `foreground` the daemon
detaches, and writes one line of JSON to standard output: an object once it is serving, or else its error.
"""

import fcntl
import gc
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from dibs.model import errors
from dibs.model.errors import DibsError, UnreachableError
from dibs.system.home import NAMESPACE_VARIABLE, Home, open_private, read_saved

FOREGROUND, BACKGROUND = "foreground", "background"
CANCELLING = "cancelling"
"""The mode that starts in the background and cancels every job first."""
RESTARTED = "restarted"
"""The mode of a restart in the background. A worker stays up even if it cannot join yet, as it has jobs."""

_TRY_AGAIN = 75
"""The exit status for a cause that may pass. It is not 3, after which installed units do not restart."""
_STOP_S, _KILL_S = 30, 10

Ready = Callable[[Mapping[str, object]], None]


def argv(module: str, home: Home, mode: str) -> list[str]:
    return [sys.executable, "-P", "-m", module, home.path, mode]


def clean_environment() -> dict[str, str]:
    """Returns a daemon's environment: no `DIBS_` variables but the namespace, and UTF-8 in any locale."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("DIBS_") or name == NAMESPACE_VARIABLE
    }
    return kept | {"PYTHONUTF8": "1"}


def start(
    command: list[str],
    log_path: str,
    variables: Mapping[str, str] | None = None,
    environment: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Starts a daemon, and returns what it reports once it is serving."""
    import subprocess

    with open(log_path, "ab", opener=open_private) as log:
        answer = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            env={**(environment or clean_environment()), **(variables or {})},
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
    """Runs `serve` as a daemon's main function, and returns the exit status."""
    import faulthandler
    import logging

    from dibs.system import own_logs, process_limits

    # At the default of 700, a fifth of the start-up time goes into collections that free nothing.
    gc.set_threshold(20_000)
    home, mode = Home(sys.argv[1]), sys.argv[2]
    os.umask(0o077)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    process_limits.lift()
    if mode != FOREGROUND and os.fork():
        os._exit(0)  # The starter reaps this process at once, and is left with no child.
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    faulthandler.enable()
    own_logs.set_up(what, home)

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
        return _TRY_AGAIN if isinstance(error, UnreachableError) else error.exit_status
    return 0


def lock(path: str, wait_s: float, version: str) -> bool:
    """Takes a lock for the life of this process, and returns False if it is still held after `wait_s`.

    The process id is written into the lock file, and the version into a file beside it.
    """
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
            with suppress(OSError):  # A full disk must not keep the daemon from starting.
                os.pwrite(fd, f"{os.getpid():<10}".encode(), 0)
                with open(open_private(f"{path}.version", os.O_CREAT | os.O_WRONLY), "w") as file:
                    file.write(f"{os.getpid()} {version}".ljust(64))
            return True


def holder(path: str) -> int | None:
    """Returns the id of the process that holds the lock, or None."""
    with suppress(FileNotFoundError, NotADirectoryError), open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(file.read().strip() or 0) or None
    return None


def version_of(path: str) -> str | None:
    """Returns the version of dibs that a lock's holder runs. Only 0.1.0 writes no version file."""
    if (pid := holder(path)) is None:
        return None
    writer, _, version = (read_saved(f"{path}.version") or b"").decode(errors="replace").partition(" ")
    return version.strip() if writer == str(pid) else "0.1.0"


def stop(path: str, number: int) -> bool:
    """Signals the holder of a lock, and waits until it has exited. Returns False if there is no holder.

    A process that ignores SIGTERM is killed, which loses nothing. After any other signal, it may take as
    long as it needs.
    """
    if (pid := holder(path)) is None:
        return False
    with suppress(ProcessLookupError):
        os.kill(pid, number)
        os.kill(pid, signal.SIGCONT)
    while number != signal.SIGTERM and holder(path) == pid:
        time.sleep(0.01)
    await_exit(pid, lambda: holder(path) == pid)
    return True


def await_exit(pid: int, alive: Callable[[], bool]) -> None:
    """Waits for a process that was signalled to stop, and kills it if it takes too long."""
    kill_at = time.monotonic() + _STOP_S
    while alive():
        if (late_s := time.monotonic() - kill_at) > _KILL_S:
            raise DibsError(
                f"process {pid} does not end, even when it is killed", "a disk or a mount may be stuck"
            )
        if late_s > 0:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)

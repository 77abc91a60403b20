"""Both sides of starting a server, a worker or an attendant: `python -m MODULE HOME MODE`.

In any mode but `foreground` the process detaches, and writes one line of JSON to standard output: an object
once it serves, or else its error.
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
from dibs.system.home import Home, open_private, read_saved

FOREGROUND, BACKGROUND = "foreground", "background"
CANCELLING = "cancelling"
"""In the background, with every job cancelled first."""
RESTARTED = "restarted"
"""In the background. A worker stays even if it cannot join yet, since it has jobs to look after."""

_TRY_AGAIN = 75
"""The exit status for a cause that may pass. Installed units are not started again after a 3."""
_STOP_S, _KILL_S = 30, 10

Ready = Callable[[Mapping[str, object]], None]


def argv(module: str, home: Home, mode: str) -> list[str]:
    return [sys.executable, "-P", "-m", module, home.path, mode]


def clean_environment() -> dict[str, str]:
    """Names and text are UTF-8 to such a process, whatever the locale of the command that starts it."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("DIBS_")}
    return kept | {"PYTHONUTF8": "1"}


def start(
    command: list[str],
    log_path: str,
    variables: Mapping[str, str] | None = None,
    environment: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Returns what the process says once it serves."""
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
    """The main function of such a process."""
    import faulthandler
    import logging

    from dibs.system import own_logs, process_limits

    gc.set_threshold(20_000)  # At the usual 700, a fifth of starting goes into collecting nothing.
    home, mode = Home(sys.argv[1]), sys.argv[2]
    os.umask(0o077)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    process_limits.lift()
    if mode != FOREGROUND and os.fork():
        os._exit(0)  # Whoever started this reaps it at once, and is left with no child.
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
    """Holds the lock for as long as this process lives, with its id in the file and its version beside it."""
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
                with open(open_private(f"{path}.version", os.O_CREAT | os.O_WRONLY), "w") as file:
                    file.write(f"{os.getpid()} {version}".ljust(64))
            return True


def holder(path: str) -> int | None:
    """The process that holds the lock."""
    with suppress(FileNotFoundError, NotADirectoryError), open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(file.read().strip() or 0) or None
    return None


def version_of(path: str) -> str | None:
    """The version of dibs that the holder of a lock runs. Only 0.1.0 does not say."""
    if (pid := holder(path)) is None:
        return None
    writer, _, version = (read_saved(f"{path}.version") or b"").decode(errors="replace").partition(" ")
    return version.strip() if writer == str(pid) else "0.1.0"


def stop(path: str, number: int) -> bool:
    """Signals the holder of a lock, and waits until it has gone. False if there is none.

    One that does not obey TERM is killed, which loses nothing. After another signal it may take its time.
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
    """Waits for a process that has been told to stop, and kills it if it takes too long."""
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

"""Restarts a server or a worker that has been running since before dibs was upgraded."""

import os
import re
import signal
import sys
from contextlib import suppress

import dibs
from dibs.model.errors import DibsError, UnreachableError
from dibs.system import daemon
from dibs.system.home import KEEPER_VARIABLE, NAMESPACE_VARIABLE, Home, is_nearly_full, read_saved

_UNIT_START_S = 90


def older_version(lock: str) -> str | None:
    """Returns the version of the process that holds the lock, if that is older than this dibs."""
    version = daemon.version_of(lock)
    return version if version and _version_numbers(version) < _version_numbers(dibs.__version__) else None


def _version_numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall("[0-9]+", version)[:3]]


def restart(what: str, home: Home, lock: str, log: str) -> None:
    """Restarts an older server or worker as it was started, and reports that on standard error.

    `what` is `server` or `worker`.
    """
    import psutil

    if not ((old := older_version(lock)) and (pid := daemon.holder(lock))):
        return
    if KEEPER_VARIABLE in os.environ or is_nearly_full(home.path):
        # Inside a job the new process would end with the job, and on a full disk it might not start.
        where = "from inside a job" if KEEPER_VARIABLE in os.environ else "while its disk is full"
        say(f"the {what} runs dibs {old}, and is not restarted {where}")
        return
    try:
        process = psutil.Process(pid)
        mode, variables = process.cmdline()[-1], process.environ()
    except (psutil.Error, IndexError):
        return
    groups = (read_saved(f"/proc/{pid}/cgroup") or b"").decode(errors="replace")
    unit = re.search(rf"/(dibs-{what}-[0-9a-f]{{8}}\.service)$", groups, re.MULTILINE)
    if unit and mode == daemon.FOREGROUND:
        _restart_unit(unit[1], lock)
    elif mode == daemon.FOREGROUND and not any(
        name.startswith(f"dibs-{what}-") for name in os.listdir(home.path)
    ):
        # A terminal or the user's own init system runs that process, not dibs's boot script.
        say(f"the {what} runs dibs {old} in the foreground; restart it there to run {dibs.__version__}")
        return
    else:
        daemon.stop(lock, signal.SIGTERM)
        # The new process keeps the old one's variables, such as those for S3. Only the PYTHON variables come
        # from this process, so that it imports the same, newer code.
        own = daemon.clean_environment()
        kept = {name: value for name, value in variables.items() if not name.startswith("PYTHON")}
        kept |= {name: value for name, value in own.items() if name.startswith("PYTHON")}
        if NAMESPACE_VARIABLE in own:  # Version 0.1.0 did not pass it on to its daemons.
            kept.setdefault(NAMESPACE_VARIABLE, own[NAMESPACE_VARIABLE])
        mode = daemon.BACKGROUND if what == "server" else daemon.RESTARTED
        daemon.start(daemon.argv(f"dibs.{what}", home, mode), log, environment=kept)
    say(f"restarted the {what}, to upgrade it from dibs {old} to {dibs.__version__}; running jobs go on")


def _restart_unit(unit: str, lock: str) -> None:
    import subprocess
    import time

    done = subprocess.run(["systemctl", "--user", "restart", unit], capture_output=True, text=True)
    if done.returncode:
        raise DibsError(f"cannot restart {unit}, which runs an older dibs: {done.stderr.strip()}")
    deadline = time.monotonic() + _UNIT_START_S
    while not daemon.holder(lock):
        if time.monotonic() > deadline:
            raise UnreachableError(f"{unit} did not start again", f"see journalctl --user -u {unit}")
        time.sleep(0.05)


def say(text: str) -> None:
    with suppress(OSError):
        print(f"note: {text}", file=sys.stderr)

"""Describes a service that starts at boot, and holds the helpers that the systemd and cron code share."""

import os
import shlex
import subprocess
from contextlib import suppress
from hashlib import sha256

from dibs.model.errors import DibsError
from dibs.system.home import Home

RESTART_S = 2
REVOKED = 3
"""The exit status of a worker that its site has revoked, which is not started again."""


class Service:
    """The name and the files of a server, worker or user agent that is started at boot."""

    def __init__(self, module: str, home: Home) -> None:
        self.module = module
        self.home = home
        self.what = module.rpartition(".")[2]
        # Installed units and crontab lines are found by this name, so it must never change.
        self.name = f"dibs-{self.what}-{sha256(os.fsencode(home.path)).hexdigest()[:8]}"
        self.script = f"{home.path}/{self.name}.start.sh"
        server = self.what == "server"
        self.lock = home.server_lock if server else home.worker_lock
        self.log = home.server_log if server else home.worker_log
        self.uninstall_command = f"dibs {'server' if server else 'worker'} uninstall"
        self.final_statuses = [REVOKED] if self.what == "worker" else []
        """The exit statuses after which the service is not restarted."""


def sync_folder(path: str) -> None:
    """Flushes a folder to the disk, so that the names in it survive a power cut."""
    with suppress(OSError):
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def unlink(path: str) -> bool:
    """Deletes a file, and returns whether it existed."""
    try:
        os.unlink(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def run(*argv: str, text: str = "") -> subprocess.CompletedProcess[str]:
    """Runs a program and captures its output. The exit status is 127 if there is no such program."""
    try:
        return subprocess.run(argv, input=text, capture_output=True, text=True, errors="surrogateescape")
    except OSError as error:
        return subprocess.CompletedProcess(argv, 127, "", f"{argv[0]}: {error.strerror}")


def must(*argv: str, text: str = "") -> None:
    if (done := run(*argv, text=text)).returncode:
        raise DibsError(f"{shlex.join(argv)} failed: {done.stderr.strip()}")

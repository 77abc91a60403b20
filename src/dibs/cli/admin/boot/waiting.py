"""Waits for a service that another program has started, and finds the cause in its log if it fails."""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress

from dibs.cli.admin.boot.service import RESTART_S, Service
from dibs.cli.render import output
from dibs.client.http import autostart
from dibs.model.errors import DibsError
from dibs.system import daemon

_START_S = 120
_JOIN_S = 10
"""How long a worker may go on trying to join, once it has logged a failure."""
_POLL_S = 0.1


class Log:
    """Reads what has been written to a log since this object was made."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._offset = os.path.getsize(path) if os.path.exists(path) else 0

    def _entries(self) -> list[tuple[str, str]]:
        """Returns each line's level and message. A line that is not JSON, such as a traceback, is an
        error.
        """
        entries = []
        with suppress(OSError), open(self._path, "rb") as file:
            file.seek(self._offset if self._offset <= os.path.getsize(self._path) else 0)
            for line in filter(None, file.read().decode(errors="replace").splitlines()):
                try:
                    fields = json.loads(line)
                    entries.append((fields["level"], fields["message"]))
                except (ValueError, KeyError, TypeError):
                    entries.append(("error", line))
        return entries

    def shows_join(self) -> bool:
        return any(message.startswith("joined as ") for _, message in self._entries())

    def last_error(self) -> str | None:
        return next((message for level, message in reversed(self._entries()) if level != "info"), None)


def for_holder(service: Service) -> None:
    """Waits for the process that holds the service's lock, which may still be starting."""
    _until_up(service, lambda: bool(daemon.holder(service.lock)), Log(service.log), f"see {service.log}")


def for_process(service: Service, pid: int | None, log: Log) -> None:
    """Waits for the process that systemd has just started. A `pid` of None means that it has already
    ended.
    """

    def running() -> bool:
        # A command may have started another process at the same moment, and that one will do as well.
        return bool((pid and os.path.exists(f"/proc/{pid}")) or daemon.holder(service.lock))

    again = f"it is installed, and systemd tries every {RESTART_S} s until {service.uninstall_command}"
    places = f"{service.log} and systemctl --user status {service.name}"
    _until_up(service, running, log, f"{again}; see {places}")
    if service.what != "worker":
        return
    deadline = time.monotonic() + _START_S
    while not log.shows_join():
        if not running():
            raise _ended(service, log, f"see {service.log}, or undo this with {service.uninstall_command}")
        if error := log.last_error():
            deadline = min(deadline, time.monotonic() + _JOIN_S)
        if time.monotonic() > deadline:
            cause = error or "the server does not answer"
            output.note(f"note: the worker has not joined yet, and keeps trying: {cause}")
            return
        time.sleep(_POLL_S)


def _until_up(service: Service, running: Callable[[], bool], log: Log, hint: str) -> None:
    deadline = time.monotonic() + _START_S
    while not (
        daemon.holder(service.lock) and (service.what != "server" or autostart.is_serving(service.home))
    ):
        if not running():
            raise _ended(service, log, hint)
        if time.monotonic() > deadline:
            raise DibsError(f"the {service.what} is still starting after {_START_S} s", f"see {service.log}")
        time.sleep(_POLL_S)


def _ended(service: Service, log: Log, hint: str) -> DibsError:
    cause = log.last_error() or "it logged no reason"
    return DibsError(f"the {service.what} ended while starting: {cause}", hint)

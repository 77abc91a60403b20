"""Carries out `dibs server restart`: checks the new settings, has the server restart, and waits for it."""

import os
import time
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from dibs.cli.admin.boot import systemd
from dibs.cli.admin.boot.service import Service
from dibs.cli.admin.boot.waiting import Log
from dibs.cli.admin.start import next_start
from dibs.cli.render import output
from dibs.client.http import autostart, requests, upgrade
from dibs.client.http.connection import Connection
from dibs.config import keys, load
from dibs.config.keys import Table
from dibs.model.errors import DibsError, InvalidError, UnreachableError, nearest
from dibs.server.process import preflight
from dibs.system import daemon, visible_gpus
from dibs.system.home import Home

_RESTART_S = 120
_UNLOCKED_S = 15
"""The server's lock is free for a moment while its process is replaced. Any longer, and it has ended."""
_ANSWER_S = 10


def local(connection: Connection, added: Table, without: tuple[str, ...], yes: bool) -> dict[str, Any] | None:
    """Restarts the server of the connection's home. Returns its start-up report if it was not running."""
    home = connection.home
    if (last := load.last_start(home)) is None:
        raise InvalidError(f"no server has been started in {home.path}", "run dibs server start")
    flags = _new_flags(last.flags, added, without)
    settings = load.settings(home, flags)
    next_start.check_sandbox(home, settings)
    next_start.confirm(next_start.server_losses(home, settings, last.visible_devices), yes)
    if not daemon.holder(home.server_lock):
        preflight.check(home, settings, None)
        return _start(home, replace(last, flags=flags))
    if upgrade.older_version(home.server_lock) == "0.1.0":  # That version has no route for a restart.
        autostart.upgrade_server(home, even_if_shared=True)
        if upgrade.older_version(home.server_lock):
            raise DibsError("the server was not restarted")
        autostart.ensure_server(home, last.flags)
        if flags == last.flags:
            return None
    # While the start lock is held, no other command can start a server in the gap.
    with autostart.start_lock(home):
        _restart(connection, flags, Log(home.server_log))
    return None


def _start(home: Home, start: load.LastStart) -> dict[str, Any] | None:
    """Starts a server that is not running, through its systemd unit if it has one."""
    if systemd.is_installed(service := Service("dibs.server", home)) and systemd.is_available():
        load.remember(home, start)
        systemd.start(service)
        return {"say": None}
    for name in visible_gpus.VARIABLES:
        os.environ.pop(name, None)
    if start.visible_devices is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = start.visible_devices
    return autostart.ensure_server(home, start.flags) or {"say": None}


def remote(connection: Connection) -> None:
    _restart(connection, None, None)


def _new_flags(last: Table, added: Table, without: tuple[str, ...]) -> Table:
    kept = dict(last)
    for typed in without:
        if (name := typed.lstrip("-").replace("-", "_")) not in last:
            names = [one.replace("_", "-") for one in last]
            hint = nearest(typed, names) or f"it has {', '.join(names) or 'no flags'}"
            raise InvalidError(f"--without: the server has no flag {typed[:100]!r}", hint)
        kept.pop(name, None)
    return {name: value for name, value in keys.merged(kept, added).items() if value != {}}


def _restart(connection: Connection, flags: Table | None, log: Log | None) -> None:
    """Has the server restart, and waits until it serves again. `log` is its log, if it runs here."""
    status = requests.server_status().with_timeout(_ANSWER_S)
    try:
        connection.call(status)
    except UnreachableError as error:
        hint = "dibs server stop ends it by signal, and dibs server restart then starts it"
        raise UnreachableError(error.message, hint if log else error.hint) from None
    before = connection.call(requests.restart_server(flags))
    began = locked_at = time.monotonic()
    while time.monotonic() - began < _RESTART_S:
        time.sleep(0.1)
        with suppress(UnreachableError):
            if (after := connection.call(status))["started_at"] != before["started_at"]:
                if after["url"] != before["url"] and not log:
                    output.note(f"The server is restarting, and the one at {after['url']} has taken over")
                elif after["role"] == "leader":
                    output.note("The server has restarted")
                else:
                    output.note("The server has restarted, and is standing by")
                return
        if log and daemon.holder(connection.home.server_lock):
            locked_at = time.monotonic()
        elif log and time.monotonic() - locked_at > _UNLOCKED_S:
            cause = log.last_error() or "it logged no reason"
            hint = "running jobs go on; remove the cause, and run dibs server restart again"
            raise UnreachableError(f"the server stopped, and did not start again: {cause}", hint)
    raise UnreachableError(f"the server is not back after {_RESTART_S} s", "see its server.log")

"""The `dibs server` commands, which start, stop, reload, install and move a site's server."""

import json
import os
import signal
from contextlib import suppress
from typing import Any

import click

from dibs.cli.admin.start.flags import (
    are_reused_by_default,
    foreground_option,
    server_options,
    with_tables,
    yes_option,
)
from dibs.cli.common import json_option, which_server, which_site
from dibs.cli.render import output, phrases
from dibs.client.http import autostart, local_site, requests
from dibs.client.http.connection import Connection
from dibs.model.errors import BusyError, DibsError, InvalidError, UnreachableError
from dibs.model.text.escaping import plural
from dibs.model.text.timestamps import rfc3339
from dibs.system import daemon, visible_gpus
from dibs.system.home import Home

_ANSWER_S = 10


@click.group()
def server() -> None:
    """Start, stop, restart or inspect the server.

    \b
    Example:
      dibs server start --cpu 8 --gpu-ids 0,1
    """


@server.command()
@server_options
@foreground_option
@yes_option
def start(foreground: bool, yes: bool, **given: Any) -> None:
    """Start the server and its built-in worker.

    The command returns once both are ready. With --fleet, it prints the command that joins another machine
    to the site.

    The flags override the keys of config.toml, and apply again whenever a command has to start the server.
    If you give no flags, a server that last had --listen, --local-users or --store starts with the flags
    that it had then. Any flag replaces all those of the last start; `dibs server restart` adds flags to
    them instead.

    \b
    Examples:
      dibs server start --cpu 16 --mem 60GiB --gpu-ids 0,1
      dibs server start --listen 0.0.0.0:7420 --fleet
    """
    home = Home()
    flags, last = _flags(home, given), _last_flags(home)
    before = daemon.holder(home.server_lock)
    if not autostart.is_serving(home):
        _confirm_start(home, flags, last, yes)
    if not foreground and flags in ({}, last):
        autostart.upgrade_server(home, even_if_shared=True)
    if foreground and not autostart.is_serving(home):
        home.create()
        argv = daemon.argv("dibs.server", home, daemon.FOREGROUND)
        os.execve(argv[0], argv, daemon.clean_environment() | {autostart.FLAGS_VARIABLE: json.dumps(flags)})
    if not foreground and (answer := autostart.ensure_server(home, flags)) is not None:
        _announce(home, answer)
    elif foreground or (flags and flags != last):
        raise BusyError(
            f"a server is already running in {home.path}",
            "run dibs server stop first; running jobs go on"
            if foreground
            else "dibs server restart takes the same flags, and keeps the others; running jobs go on",
        )
    elif daemon.holder(home.server_lock) == before:
        output.note(f"The server was already running in {home.path}")


def _confirm_start(home: Home, flags: dict[str, Any], last: dict[str, Any], yes: bool) -> None:
    """Names the flags that a start leaves out, and warns if it loses the fleet, GPUs or the like."""
    from dibs.cli.admin.start import next_start
    from dibs.config import load

    if left_out := phrases.left_out_flags({name: last[name] for name in last if name != "store"}, flags):
        output.note(f"note: this start leaves out flags of the last: {left_out}")
    visible = visible_gpus.listed()
    losses = next_start.server_losses(home, load.settings(home, flags), visible)
    next_start.confirm(losses, yes, left_out and f"dibs server restart {left_out} adds those flags again")


def _flags(home: Home, given: dict[str, Any]) -> dict[str, Any]:
    from dibs.cli.admin.start import next_start
    from dibs.config import load

    flags, last = with_tables(given), _last_flags(home)
    if not flags and are_reused_by_default(last):
        flags = last
    if "store" in last and not os.path.exists(home.store):
        # Without its database, the server would silently start an empty site.
        flags.setdefault("store", last["store"])
    next_start.check_sandbox(home, load.settings(home, flags))
    return flags


def _last_flags(home: Home) -> dict[str, Any]:
    with suppress(OSError, ValueError, KeyError, TypeError), open(home.flags, "rb") as file:
        return dict(json.load(file)["flags"])
    return {}


def _announce(home: Home, answer: dict[str, Any]) -> None:
    found = Connection(home, may_start=False).call(requests.server_status())
    where = f"at {found['url']}" if found["url"].startswith("https") else f"in {home.path}"
    output.note(f"The server is {'running' if found['role'] == 'leader' else 'standing by'} {where}")
    for note in local_site.start_notes(home):
        output.note(f"note: {note}")
    if answer["say"]:
        output.note(f"To add a machine before {phrases.local_time(rfc3339(answer['until']))}, run there:")
        output.say(answer["say"])


@server.command()
@click.option(
    "--cancel-jobs", is_flag=True, help="Cancel every job first, and wait until their processes have ended."
)
def stop(cancel_jobs: bool) -> None:
    """Stop the server and its built-in worker.

    Running jobs keep running, and queued jobs are kept for the next start.

    \b
    Example:
      dibs server stop --cancel-jobs
    """
    home = Home()
    connection = which_server(home)
    if not connection.remote and (pid := daemon.holder(home.server_lock)) and not _answers(home):
        output.note(f"note: the server (process {pid}) does not answer, so it is stopped by signal")
        daemon.stop(home.server_lock, signal.SIGTERM)
        if not cancel_jobs:
            _stop_leftovers(home)
            return
    # Jobs outlive their server, so a server may have to be started in order to cancel them.
    if not (
        connection.remote
        or autostart.is_serving(home)
        or (cancel_jobs and any(map(os.path.exists, (home.flags, home.store))))
    ):
        _stop_leftovers(home)
        output.note(f"No server is running in {home.path}")
        return
    if cancel_jobs and not connection.remote:
        autostart.ensure_server(home, cancel_first=True)
    if not connection.remote:
        _warn_of_bad_file(home)
    last = connection.call(requests.stop_server(cancel_jobs))
    if not connection.remote:
        _wait_for_exit(last["pid"])
    if last["running"]:
        output.note(
            f"note: {plural(last['running'], 'task')} will go on running; the next server takes the results"
        )


def _warn_of_bad_file(home: Home) -> None:
    if os.path.exists(home.config):
        from dibs.config import load

        try:
            load.last_settings(home)
        except InvalidError as error:
            output.note(f"warning: dibs server start will fail until this is corrected: {error}")


def _answers(home: Home) -> bool:
    with suppress(UnreachableError):
        return bool(Connection(home, may_start=False).call(requests.server_status().with_timeout(_ANSWER_S)))
    return False


def _stop_leftovers(home: Home) -> None:
    """Stops what a killed server leaves running: its NATS server and, in a fleet on PostgreSQL, its
    worker.
    """
    if os.path.exists(home.nats_pid) and not daemon.holder(home.server_lock):
        from dibs.server.process import nats_server

        daemon.stop(home.worker_lock, signal.SIGTERM)
        if old := nats_server.left_running(home):
            old[0].terminate()
            _wait_for_exit(old[0].pid)


def _wait_for_exit(pid: int) -> None:
    import psutil

    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        daemon.await_exit(pid, lambda: process.is_running() and process.status() != psutil.STATUS_ZOMBIE)


@server.command()
def reload() -> None:
    """Apply config.toml to the running server.

    Limits and most other settings apply at once, and running jobs keep running. The command names the keys
    that need `dibs server restart` instead. A file with an error changes nothing.

    \b
    Example:
      dibs server reload
    """
    from dibs.cli.admin import config

    connection = which_site(home := Home())
    if not (connection.remote or config.can_answer(connection)) and autostart.is_serving(home):
        raise DibsError("the server runs dibs 0.1.0, which cannot reload", "run dibs server restart")
    found = connection.call(requests.reload_server())
    if not found["applied"]:
        output.note(f"Reloaded {found['path']}, which changed nothing")
    config.note_reload(found)


@server.command()
@server_options
@click.option(
    "--without",
    metavar="FLAG",
    multiple=True,
    help="Drop a flag of the last start, such as default-time, so that config.toml decides. Repeatable.",
)
@yes_option
def restart(without: tuple[str, ...], yes: bool, **given: Any) -> None:
    """Restart the server, with the flags that it has.

    The settings are checked first, and the server keeps running if they have an error. Any flags given here
    are added to those of the last start. Running jobs keep running. A server that systemd, cron or a
    terminal runs stays under it, and a server that is not running is started.

    \b
    Examples:
      dibs server restart
      dibs server restart --shared --without default-time
    """
    from dibs.cli.admin.start import server_restart

    connection = which_server(home := Home())
    if connection.remote:
        if with_tables(given) or without:
            raise InvalidError("a server's flags can be changed only on its own machine")
        server_restart.remote(connection)
    elif answer := server_restart.local(connection, with_tables(given), without, yes):
        _announce(home, answer)


@server.command()
@json_option
def status(as_json: bool) -> None:
    """Show whether the server is running.

    The exit status is 3 if it is not. This command never starts a server.

    \b
    Example:
      dibs server status --json
    """
    found = which_site(Home()).call(requests.server_status().with_timeout(30))
    if as_json:
        output.as_json(found)
        return
    free, servers = found["site_resources_free"], found["servers"]
    pools = (
        f"{name}: {phrases.amount(name, free[name]) if name in free else '?'} "
        f"of {phrases.amount(name, total)} free"
        for name, total in found["site_resources"].items()
    )
    shown = {
        **found,
        "servers": " ".join(servers) if len(servers) > 1 else None,
        "started_at": phrases.local_time(found["started_at"]),
        "site_resources": ", ".join(pools),
        "site_resources_free": None,
    }
    output.fields(shown.items())


@server.command()
@server_options
@yes_option
def install(yes: bool, **given: Any) -> None:
    """Start the server at every boot.

    This installs a systemd user unit or, without systemd, a crontab line. It also starts the server if
    that is not running. The server uses the flags given here, or else those of its last start.

    \b
    Example:
      dibs server install
    """
    from dibs.cli.admin import boot
    from dibs.config import load
    from dibs.server.process import nats_server

    home = Home()
    if with_tables(given):
        click.get_current_context().invoke(start, foreground=False, yes=yes, **given)
    if load.last_settings(home).fleet:
        # Checks that nats-server is found. At boot the server will have this command's PATH.
        nats_server.program()
    home.create()
    boot.install("dibs.server", home)


@server.command()
def uninstall() -> None:
    """Undo `install`, so that the server does not start at boot.

    A server that is running keeps running.

    \b
    Example:
      dibs server uninstall
    """
    from dibs.cli.admin import boot

    if not boot.uninstall("dibs.server", Home()):
        output.note("Nothing was installed")


@server.command()
@click.argument("url")
def move(url: str) -> None:
    """Move the database from SQLite to PostgreSQL.

    URL names a PostgreSQL database that dibs has not used. The server is restarted on it, and running jobs
    keep running. The SQLite file is kept as dibs.db.moved.

    \b
    Example:
      dibs server move postgresql://dibs@db.example.org/dibs
    """
    from dibs.config import load
    from dibs.store.db import backup

    home = Home()
    last = load.last_start(home) or load.LastStart()
    load.settings(home, flags := last.flags | {"store": url})
    if load.last_settings(home).store or not os.path.exists(home.store):
        raise InvalidError(f"the site in {home.path} has no SQLite database")
    backup.check_unused(url)
    # While the start lock is held, no command can start a server on the old file.
    with autostart.start_lock(home):
        daemon.stop(home.server_lock, signal.SIGTERM)
        try:
            backup.move(home.store, url)
            load.remember(home, load.LastStart(flags, last.visible_devices, last.config))
            os.replace(home.store, f"{home.store}.moved")
        finally:
            autostart.start(home, daemon.BACKGROUND, None)
    output.note("The database is now in PostgreSQL")

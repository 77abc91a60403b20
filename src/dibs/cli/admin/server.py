"""`dibs server`."""

import json
import os
import signal
from contextlib import suppress
from typing import Any

import click

from dibs.cli.common import (
    connect,
    foreground_option,
    json_option,
    outlast_a_bare_start,
    setup_options,
    together,
    with_tables,
)
from dibs.cli.render import output, phrases
from dibs.client.http import autostart, requests
from dibs.client.http.connection import Connection
from dibs.model.errors import BusyError, InvalidError, UnreachableError
from dibs.model.text.escaping import plural
from dibs.system import daemon
from dibs.system.home import Home

_ANSWER_S = 10

_start_options = together(
    setup_options,
    click.option("--name", metavar="SITE", help="The site's name.  [default: the machine's]"),
    click.option("--no-worker", is_flag=True, help="Keep the queue, but run nothing here."),
    click.option(
        "--listen", metavar="HOST:PORT", help="Also serve on TCP, with TLS. Port 0 picks a free one."
    ),
    click.option(
        "--advertise", metavar="HOST", help="The name by which others reach it.  [default: that of --listen]"
    ),
    click.option("--fleet", is_flag=True, help="Run NATS, so that other machines can join."),
    click.option(
        "--store", metavar="URL", help="Keep the record in PostgreSQL, where other servers can stand by."
    ),
    click.option(
        "--worker-timeout", metavar="D", help="A worker that is silent for so long is lost.  [default: 60s]"
    ),
    click.option(
        "--client-timeout", metavar="D", help="The same for the client of dibs run.  [default: 60s]"
    ),
    click.option(
        "--placement", metavar="NAME", help="spread (the default), pack, least-recent or most-recent."
    ),
    click.option(
        "--site-resource",
        metavar="NAME=N",
        multiple=True,
        help="A resource that all workers share. Repeatable.",
    ),
    click.option("--file-store", metavar="DIR|URL", help="Keep files in this folder, or s3://BUCKET/PREFIX."),
    click.option("--file-store-size", metavar="SIZE", help="The most that it may hold.  [default: 100GiB]"),
    click.option("--share-cache", is_flag=True, help="Let --cache reuse other users' results."),
    click.option(
        "--selector", metavar="NAME", help="An installed selector, which accepts and scores workers."
    ),
    click.option("--policy", metavar="NAME", help="default, easy or fifo."),
    click.option(
        "--earmarks", metavar="N", help="How many blocked jobs may have room set aside.  [default: 8]"
    ),
    click.option("--max-queued", metavar="N", help="The most tasks that may wait.  [default: 10000000]"),
    click.option("--default-time", metavar="D", help="The time limit of a job that gives none."),
    click.option("--require-time", is_flag=True, help="Refuse a job that has no time limit."),
    click.option("--default-mem", metavar="SIZE", help="The memory of a job that asks for none."),
    click.option(
        "--max-lease-age", metavar="D", help="The longest that a lease can be renewed for.  [default: 12h]"
    ),
    click.option(
        "--release-unused-after", metavar="D", help="Release a booking that has been idle for this long."
    ),
    click.option(
        "--webhook-hosts", metavar="HOST,HOST", help="The hosts that webhooks may call.  [default: none]"
    ),
    click.option("--otlp-endpoint", metavar="URL", help="Send traces to this OpenTelemetry collector."),
)


@click.group()
def server() -> None:
    """Start, stop or look at the server.

    \b
    Example:
      dibs server start --cpu 8 --gpu-ids 0,1
    """


@server.command()
@_start_options
@foreground_option
def start(foreground: bool, **given: Any) -> None:
    """Start the server and its worker, and return once they serve. A fleet prints the command to join it.

    The flags win over config.toml, and apply again whenever a command has to start the server. A server that
    listened on TCP or used PostgreSQL is started as it was if no flag is given.

    \b
    Examples:
      dibs server start --cpu 16 --mem 60GiB --gpu-ids 0,1
      dibs server start --listen 0.0.0.0:7420 --fleet
    """
    home = Home()
    flags, last = _flags(home, given), _last_flags(home)
    before = daemon.holder(home.server_lock)
    left_out = {name: value for name, value in last.items() if name not in flags and name != "store"}
    if left_out and not autostart.is_serving(home):
        output.note(f"note: this start leaves out flags of the last: {phrases.flag_words(left_out)}")
    if not foreground and flags in ({}, last):
        autostart.upgrade_server(home, even_a_sites=True)
    if foreground and not autostart.is_serving(home):
        home.create()
        argv = daemon.argv("dibs.server", home, daemon.FOREGROUND)
        os.execve(argv[0], argv, daemon.clean_environment() | {autostart.FLAGS_VARIABLE: json.dumps(flags)})
    if not foreground and (answer := autostart.ensure_server(home, flags)) is not None:
        _announce(home, answer)
    elif foreground or (flags and flags != last):
        raise BusyError(
            f"a server is already running in {home.path}", "run dibs server stop first; running jobs go on"
        )
    elif daemon.holder(home.server_lock) == before:
        output.note(f"The server was already running in {home.path}")


def _flags(home: Home, given: dict[str, Any]) -> dict[str, Any]:
    from dibs.config import load

    flags, last = with_tables(given), _last_flags(home)
    if not flags and outlast_a_bare_start(last):
        flags = last
    if "store" in last and not os.path.exists(home.store):
        flags.setdefault("store", last["store"])  # Or it would quietly begin an empty site.
    setup = load.settings(home, flags).worker
    if setup.shared and setup.isolation:
        from dibs.worker.keeper import sandbox

        sandbox.prepare(home)
    return flags


def _last_flags(home: Home) -> dict[str, Any]:
    with suppress(OSError, ValueError, KeyError, TypeError), open(home.flags, "rb") as file:
        return dict(json.load(file)["flags"])
    return {}


def _announce(home: Home, answer: dict[str, Any]) -> None:
    found = Connection(home, may_start=False).call(requests.server_status())
    where = f"at {found['url']}" if found["url"].startswith("https") else f"in {home.path}"
    output.note(f"The server is {'running' if found['role'] == 'leader' else 'standing by'} {where}")
    if answer["say"]:
        output.note("To add a machine within a week, run there:")
        output.say(answer["say"])


def _which_server(home: Home) -> Connection:
    """This home's own, unless DIBS_TOKEN names a site, or a login does and none runs here."""
    elsewhere = os.environ.get("DIBS_TOKEN") or (
        os.path.exists(home.login) and not autostart.is_serving(home)
    )
    return connect(may_start=False) if elsewhere else Connection(home, may_start=False)


@server.command()
@click.option("--cancel-jobs", is_flag=True, help="Cancel every job first, and wait until they have gone.")
def stop(cancel_jobs: bool) -> None:
    """Stop the server and its worker. Running jobs go on, and queued ones are kept.

    \b
    Example:
      dibs server stop --cancel-jobs
    """
    home = Home()
    connection = _which_server(home)
    if not connection.remote and (pid := daemon.holder(home.server_lock)) and not _answers(home):
        output.note(f"note: the server (process {pid}) does not answer, so it is stopped by signal")
        daemon.stop(home.server_lock, signal.SIGTERM)
        if not cancel_jobs:
            _stop_leftovers(home)
            return
    # Jobs outlive their server, so cancelling them may take a new one.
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
    last = connection.call(requests.stop_server(cancel_jobs))
    if not connection.remote:
        _wait_for_exit(last["pid"])
    if last["running"]:
        output.note(
            f"note: {plural(last['running'], 'task')} will go on running; the next server takes the results"
        )


def _answers(home: Home) -> bool:
    with suppress(UnreachableError):
        return bool(Connection(home, may_start=False).call(requests.server_status().with_timeout(_ANSWER_S)))
    return False


def _stop_leftovers(home: Home) -> None:
    """A server that was killed leaves its NATS server running, and in a fleet on PostgreSQL its worker."""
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
@json_option
def status(as_json: bool) -> None:
    """Say whether the server is running. The status is 3 if it is not; this never starts one.

    \b
    Example:
      dibs server status --json
    """
    found = _which_server(Home()).call(requests.server_status().with_timeout(30))
    if as_json:
        output.as_json(found)
        return
    free, servers = found["site_resources_free"], found["servers"]
    pools = (
        f"{name}: {free.get(name, '?')} of {total} free" for name, total in found["site_resources"].items()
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
@_start_options
def install(**given: Any) -> None:
    """Start the server at boot, with the flags of its last start: by a systemd user unit, or else by cron.

    \b
    Example:
      dibs server install
    """
    from dibs.cli.admin import boot
    from dibs.config import load
    from dibs.server.process import nats_server

    home = Home()
    if with_tables(given):
        click.get_current_context().invoke(start, foreground=False, **given)
    if load.last_settings(home).fleet:
        nats_server.program()  # At boot it will have the PATH that this command has.
    home.create()
    boot.install("dibs.server", home)


@server.command()
def uninstall() -> None:
    """Start the server at boot no more. If it is running, it goes on.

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
    """Move the record from SQLite to an unused PostgreSQL database, and start the server on that.

    Running jobs go on. The old file is kept as dibs.db.moved.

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
        raise InvalidError(f"the site in {home.path} has no record in SQLite")
    backup.check_unused(url)
    # While the start lock is held, no command can start a server on the old file.
    with autostart.start_lock(home):
        daemon.stop(home.server_lock, signal.SIGTERM)
        try:
            backup.move(home.store, url)
            load.remember(home, load.LastStart(flags, last.visible_devices))
            os.replace(home.store, f"{home.store}.moved")
        finally:
            autostart.start(home, daemon.BACKGROUND, None)
    output.note("The record is now in PostgreSQL")

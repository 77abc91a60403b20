"""`dibs server`."""

import json
import os
import time
from contextlib import suppress
from typing import Any

import click

from dibs.cli import output, phrases
from dibs.cli.common import connect, given, json_option, resource_option
from dibs.client import options, starting
from dibs.client.calls import Call
from dibs.model.errors import BusyError, at
from dibs.model.home import Home
from dibs.model.text import plural


@click.group()
def server() -> None:
    """Start, stop or look at the server.

    \b
    Example:
      dibs server start --cpu 8 --gpu-ids 0,1
    """


@server.command()
@click.option("--cpu", metavar="N", help="CPUs to offer.  [default: detected]")
@click.option("--mem", metavar="SIZE", help="Memory to offer.  [default: detected]")
@click.option("--disk", metavar="SIZE", help="Disk space to offer.  [default: what is free]")
@click.option("--gpu-ids", metavar="ID,ID", help="GPUs to offer.  [default: detected]")
@click.option("--gpu-mem", metavar="SIZE", help="The memory of each GPU.  [default: detected]")
@resource_option
@click.option("--name", metavar="SITE", help="The site's name.  [default: the machine's]")
@click.option("--no-worker", is_flag=True, help="Keep the queue, but run nothing here.")
@click.option("--policy", metavar="NAME", help="default, easy or fifo.")
@click.option("--earmarks", metavar="N", help="How many blocked jobs may have room set aside.  [default: 8]")
@click.option("--max-queued", metavar="N", help="The most tasks that may wait.  [default: 10000000]")
@click.option("--default-time", metavar="D", help="The time limit of a job that gives none.")
@click.option("--require-time", is_flag=True, help="Refuse a job that has no time limit.")
@click.option("--default-mem", metavar="SIZE", help="The memory of a job that asks for none.")
@click.option(
    "--max-lease-age", metavar="D", help="The longest that a lease can be renewed for.  [default: 12h]"
)
@click.option(
    "--release-unused-after", metavar="D", help="Release a booking that has been idle for this long."
)
@click.option("--foreground", is_flag=True, help="Stay attached, and log to standard error.")
def start(foreground: bool, **flags: Any) -> None:
    """Start the server and its worker, and return once they serve.

    The flags win over config.toml, and apply again whenever a command has to start the server.

    \b
    Examples:
      dibs server start --cpu 16 --mem 60GiB --gpu-ids 0,1
      dibs server start --resource licence=2 --default-time 12h
    """
    from dibs.model.settings import parse_settings

    flags, home = given(flags), Home()
    if "resource" in flags:
        with at("resource"):
            flags["resource"] = options.pairs(flags["resource"])
    parse_settings(flags)
    if foreground and not starting.is_serving(home):
        home.create()
        argv = starting.server_argv(home, "foreground", flags)
        os.execv(argv[0], argv)
    if not foreground and starting.ensure_server(home, flags):
        output.note(f"The server is running in {home.path}")
    elif foreground or (flags and flags != _last_flags(home)):
        raise BusyError(
            f"a server is already running in {home.path}", "run dibs server stop first; running jobs go on"
        )
    else:
        output.note(f"The server was already running in {home.path}")


def _last_flags(home: Home) -> object:
    with suppress(OSError, ValueError, KeyError), open(home.flags, "rb") as file:
        return json.load(file)["flags"]
    return None


@server.command()
@click.option("--cancel-jobs", is_flag=True, help="Cancel every job first, and wait until they have gone.")
def stop(cancel_jobs: bool) -> None:
    """Stop the server and its worker. Running jobs go on, and queued ones are kept.

    \b
    Example:
      dibs server stop --cancel-jobs
    """
    home = Home()
    # Jobs outlive their server, so cancelling them may take a new one.
    if not starting.is_serving(home) and not (cancel_jobs and os.path.exists(home.store)):
        output.note(f"No server is running in {home.path}")
        return
    if cancel_jobs:
        starting.ensure_server(home, cancel_first=True)
    last = connect(may_start=False).call(
        Call("POST", "/server/stop", body={"cancel_jobs": cancel_jobs}, timeout_s=None)
    )
    _wait_for_exit(last["pid"])
    if last["running"]:
        output.note(
            f"note: {plural(last['running'], 'task')} will go on running; the next server takes the results"
        )


def _wait_for_exit(pid: int) -> None:
    import psutil

    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)


@server.command()
@json_option
def status(as_json: bool) -> None:
    """Say whether the server is running. The status is 3 if it is not; this never starts one.

    \b
    Example:
      dibs server status --json
    """
    found = connect(may_start=False).call(Call("GET", "/server", timeout_s=30))
    if as_json:
        output.as_json(found)
    else:
        output.fields((found | {"started_at": phrases.local_time(found["started_at"])}).items())

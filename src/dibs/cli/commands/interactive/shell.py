"""The `dibs shell` command, which opens a terminal inside a lease or a booking."""

from __future__ import annotations

import os
import select
import signal
import termios
import threading
import time
import tty
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, cast

import click

from dibs.cli.commands.jobs import logs
from dibs.cli.commands.jobs.submit import exit_status
from dibs.cli.common import connect, given
from dibs.cli.job_options import needs_options
from dibs.cli.render import output, phrases
from dibs.client import handles
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.client.sync import Job, Lease
from dibs.model.errors import BusyError, DibsError, InvalidError

if TYPE_CHECKING:
    from dibs.client.http.answers import BookingJson, JobJson, LeaseJson

_TTL = "10s"
"""The longest time for which a client that has died holds its capacity."""
_PLAIN_SIZE = (24, 80)
_RETRY_S = _PROMPT_S = 0.3
_YOUR_SHELL = '[ -x "$SHELL" ] || SHELL=$(command -v bash || echo /bin/sh); exec "$SHELL"'


@click.command(context_settings={"allow_interspersed_args": False})
@needs_options
@click.option(
    "--booking",
    metavar="ID",
    help="Open the terminal inside this booking, by default with all of its capacity.",
)
@click.argument("command", nargs=-1)
def shell(booking: str | None, command: tuple[str, ...], **options: Any) -> int:
    """Open a terminal on a worker, with resources held until it closes.

    The command takes a lease and runs your shell, or COMMAND, in it. If the capacity is not free, it waits
    its turn in the queue. The exit status is the shell's, or 125 if dibs itself fails.

    \b
    Examples:
      dibs shell --gpu 1
      dibs shell --booking 12 -- ipython
    """
    connection, needs = connect(), given(options)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.default_int_handler)
    job = _open(connection, needs, booking, command)
    # A lease ties the shell to one worker, so if that worker declines the job, another is leased.
    while not booking and job["reason"] == "spawn" and job["exit_code"] is None:
        needs["require"] = [*needs.get("require", ()), f"name!={job['worker']}"]
        try:
            job = _open(connection, needs, None, command)
        except InvalidError:
            break
    if job["state"] != "succeeded" and job["reason"] != "exit":
        output.note(f"dibs: {phrases.ending(job)}")
    return exit_status(job)


def _open(
    connection: Connection, needs: dict[str, Any], booking: str | None, command: tuple[str, ...]
) -> JobJson:
    """Runs the shell, and returns its job once it has ended."""
    claim: BookingJson | LeaseJson
    with ExitStack() as stack:
        if booking:
            claim = connection.call(requests.show_booking(booking))
            if claim["state"] in ("tentative", "confirmed"):
                output.note(f"dibs: waiting until {phrases.local_time(claim['start'])}")
        else:
            claim = cast("LeaseJson", _lease(connection, needs, stack).info)
            output.note(
                f"dibs: lease {claim['id']} has {phrases.granted(claim)} on {claim['worker']}, "
                f"until {phrases.local_time(claim['must_end_at'])} at the latest"
            )
        inside = {"booking": booking} if booking else {"lease": claim["id"]}
        job_options = (needs if booking and needs else _all_of(claim["granted"])) | inside
        spec = handles.job_spec(
            command or _YOUR_SHELL,
            job_options | {"shell": not command, "name": "shell", "lost_retries": 0, "grace": "2s"},
        )
        submitted = connection.call(requests.submit(spec | {"terminal": _size(), "keepalive": _TTL}))
        job = Job(connection, submitted)
        stack.callback(job.cancel)
        logs.keep_alive(connection, submitted)
        if any(
            one["state"] not in ("waiting", "queued") for one in connection.follow(requests.watch([job.id]))
        ):
            _relay(connection, job.id)
        return cast("JobJson", job.wait().info)


def _lease(connection: Connection, needs: dict[str, Any], stack: ExitStack) -> Lease:
    options = needs | {"ttl": _TTL, "name": "shell"}
    try:
        return stack.enter_context(Lease(connection, handles.take_lease(options)))
    except BusyError as busy:
        output.note(f"dibs: waiting, as {busy.message}")
    return stack.enter_context(Lease(connection, handles.take_lease(options | {"wait": True})))


def _all_of(granted: dict[str, float]) -> dict[str, Any]:
    named = {name: amount for name, amount in granted.items() if amount}
    needs: dict[str, Any] = {name: named.pop(name) for name in ("cpu", "gpu") if name in named}
    needs |= {name: f"{named.pop(name)}B" for name in ("mem", "mem_peak", "disk") if name in named}
    return needs | {"resource": named}


def _size() -> tuple[int, int]:
    with suppress(OSError):
        columns, rows = os.get_terminal_size(0)
        return rows, columns
    return _PLAIN_SIZE


def _relay(connection: Connection, job_id: str) -> None:
    with ExitStack() as stack:
        if os.isatty(0):
            stack.callback(termios.tcsetattr, 0, termios.TCSADRAIN, termios.tcgetattr(0))
            tty.setraw(0, termios.TCSANOW)
        resized, wake = os.pipe()
        signal.signal(signal.SIGWINCH, lambda *_: os.write(wake, b"."))
        # Keys are forwarded only after a moment, because those sent to a worker that declines would be
        # lost.
        forwarder = threading.Thread(target=_forward_keys, args=(connection, job_id, resized), daemon=True)
        timer = threading.Timer(_PROMPT_S, forwarder.start)
        timer.start()
        stack.callback(timer.cancel)
        logs.copy_output(connection, requests.logs(job_id, "stdout", follow=True, attempt=1))


def _forward_keys(connection: Connection, job_id: str, resized: int) -> None:
    sources = [resized, 0]
    while True:
        # After the end of the input, ^D is sent repeatedly, since one can be lost while a shell sets up
        # its terminal.
        readable, typed = select.select(sources, [], [], None if 0 in sources else _RETRY_S)[0], b""
        if resized in readable:
            os.read(resized, 64)
        elif not (typed := _read_keys() if readable else b""):
            sources, typed = [resized], b"\x04"
        request = requests.type_keys(job_id, typed, _size())
        # Keys that may have arrived are not sent again.
        with suppress(DibsError):
            while not connection.call(request)["count"]:
                time.sleep(_RETRY_S)


def _read_keys() -> bytes:
    with suppress(OSError):
        return os.read(0, 4096)
    return b""

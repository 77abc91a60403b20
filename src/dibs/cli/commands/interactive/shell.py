"""`dibs shell`, which opens a terminal inside a lease or a booking, and `dibs attach`."""

from __future__ import annotations

import signal
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, cast

import click

from dibs.cli.commands.interactive.terminal import TerminalRelay, note_detached
from dibs.cli.commands.jobs.submit import exit_status
from dibs.cli.common import connect, given, id_argument
from dibs.cli.job_options import needs_options
from dibs.cli.render import output, phrases
from dibs.client import handles
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.client.keepalive import keep_alive
from dibs.client.options import all_of
from dibs.client.sync import Job, Lease
from dibs.model.errors import BusyError, InvalidError
from dibs.model.jobs.options import BY_NAME
from dibs.model.states import ENDED

if TYPE_CHECKING:
    from dibs.client.http.answers import BookingJson, JobJson, LeaseJson

_TTL = "10s"
"""The longest time for which a client that has died holds its capacity."""
_YOUR_SHELL = '[ -x "$SHELL" ] || SHELL=$(command -v bash || echo /bin/sh); exec "$SHELL"'


@click.command(context_settings={"allow_interspersed_args": False})
@needs_options
@click.option(
    "--booking",
    metavar="ID",
    help="Open the terminal inside this booking, by default with all of its capacity.",
)
@click.option(
    "--time", metavar="D", help="End the shell after this long, such as 2h.  [default: with its lease]"
)
@click.option(
    "--keep",
    is_flag=True,
    help="Keep the shell for dibs attach if this command dies or its connection drops.",
)
@click.argument("command", nargs=-1)
def shell(booking: str | None, time: str | None, keep: bool, command: tuple[str, ...], **options: Any) -> int:
    """Open a terminal on a worker, with resources held until it closes.

    The command takes a lease and runs your shell, or COMMAND, in it. If the capacity is not free, it waits
    its turn in the queue, and a short --time lets it pause pausable jobs. Ctrl-] and then d detaches, and
    leaves the shell for dibs attach. The exit status is the shell's, or 125 if dibs itself fails.

    \b
    Examples:
      dibs shell --gpu 1 --time 2h
      dibs shell --gpu 1 --keep
      dibs shell --booking 12 -- ipython
    """
    if time is not None:
        BY_NAME["time"].parsed(time)  # A mistake should not have to wait for the lease.
    connection, needs = connect(), given(options)
    _leave_on_signals()
    job = _open(connection, needs, booking, command, time, keep)
    # A lease ties the shell to one worker, so if that worker declines the job, another is leased.
    while job and not booking and job["reason"] == "spawn" and job["exit_code"] is None:
        needs["require"] = [*needs.get("require", ()), f"name!={job['worker']}"]
        try:
            job = _open(connection, needs, None, command, time, keep)
        except InvalidError:
            break
    return _report(job)


@click.command()
@id_argument()
def attach(job_id: str) -> int:
    """Return to a detached shell, or to any job with --tty.

    ID is the job's id, which dibs ls lists. Ctrl-] and then d detaches again, and so does a connection that
    drops. The exit status is the job's, 0 if you detach, or 125 if dibs itself fails.

    \b
    Example:
      dibs attach 12
    """
    job = Job(connection := connect(), connection.call(requests.show(job_id)))
    if not job.info.get("tty"):
        raise InvalidError(f"job {job.id} has no terminal", f"dibs logs -f {job.id} follows its output")
    if job.state in ENDED:
        raise InvalidError(f"job {job.id} has ended", f"dibs logs {job.id} prints what its terminal showed")
    if job.info["why"]:
        output.note(f"dibs: job {job.id} is {job.state}: {job.info['why']}")
    _leave_on_signals()
    if TerminalRelay(connection, job.id, kept=True).run(replay=True):
        note_detached(job.id)
        return 0
    return _report(cast("JobJson", job.wait().info))


def _leave_on_signals() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.default_int_handler)


def _report(job: JobJson | None) -> int:
    if job and job["state"] != "succeeded" and job["reason"] != "exit":
        output.note(f"dibs: {phrases.ending(job)}")
    return exit_status(job) if job else 0


def _open(
    connection: Connection,
    needs: dict[str, Any],
    booking: str | None,
    command: tuple[str, ...],
    time: str | None,
    keep: bool,
) -> JobJson | None:
    """Runs the shell. Returns its job once that has ended, or None if the user has detached from it."""
    claim: BookingJson | LeaseJson
    with ExitStack() as stack:
        if booking:
            claim = connection.call(requests.show_booking(booking))
            if claim["state"] in ("tentative", "confirmed"):
                output.note(f"dibs: waiting until {phrases.local_time(claim['start'])}")
        else:
            claim = cast("LeaseJson", _lease(connection, needs, time, stack).info)
            output.note(
                f"dibs: lease {claim['id']} has {phrases.granted(claim)} on {claim['worker']}, "
                f"until {phrases.local_time(claim['must_end_at'])} at the latest"
            )
        lease = None if booking else claim["id"]
        job_options = needs if booking and needs else all_of(claim["granted"])
        job_options = job_options | {"booking": booking, "lease": lease, "time": time, "tty": True}
        spec = handles.job_spec(
            command or _YOUR_SHELL,
            job_options | {"shell": not command, "name": "shell", "lost_retries": 0, "grace": "2s"},
        )
        submitted = connection.call(requests.submit(spec | {"keepalive": _TTL}))
        job = Job(connection, submitted)
        stack.callback(job.cancel)
        if keep and connection.call(requests.detach(job.id, lease))["count"]:
            stack.pop_all()
            output.note(f"dibs: if you lose this terminal, dibs attach {job.id} returns to the shell")
        else:
            keep_alive(connection, submitted)
        if TerminalRelay(connection, job.id, lease, keep).run():
            stack.pop_all()
            note_detached(job.id)
            return None
        return cast("JobJson", job.wait().info)


def _lease(connection: Connection, needs: dict[str, Any], time: str | None, stack: ExitStack) -> Lease:
    options = needs | {"ttl": _TTL, "name": "shell"}
    try:
        return stack.enter_context(Lease(connection, handles.take_lease(options)))
    except BusyError as busy:
        output.note(f"dibs: waiting, as {busy.message}")
    options["wait"] = True
    with suppress(InvalidError):  # A server of version 0.1.0 takes no time limit for a lease.
        return stack.enter_context(Lease(connection, handles.take_lease(options | {"time": time})))
    return stack.enter_context(Lease(connection, handles.take_lease(options)))

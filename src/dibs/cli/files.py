"""`dibs fetch`, and moving files for the other commands."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

from dibs.cli import output
from dibs.cli.common import connect, id_argument, json_option
from dibs.client import calls, inputs, outputs, transfers
from dibs.client.calls import Json
from dibs.client.connection import Connection
from dibs.model.errors import BusyError, DibsError
from dibs.model.states import ENDED

_SHOWN_FROM_BYTES = 4 * 2**20


def _note(text: str) -> None:
    output.note(f"note: {text}")


@contextmanager
def _progress(what: str) -> Iterator[transfers.Progress]:
    if not sys.stderr.isatty():
        yield transfers.no_progress
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

    columns = (
        what,
        BarColumn(),
        DownloadColumn(binary_units=True),
        TransferSpeedColumn(),
        TimeRemainingColumn(),
    )
    bar = Progress(*columns, console=Console(stderr=True))
    task = bar.add_task(what, total=0)

    def advance(moved: int, coming: int) -> None:
        if coming >= _SHOWN_FROM_BYTES:
            bar.update(task, total=coming)
            bar.start()
        bar.advance(task, moved)

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()


def send(connection: Connection, specs: list[Json]) -> None:
    with _progress("Sending") as progress:
        inputs.Sender(_note).send(connection, specs, progress)


def bring_back(connection: Connection, job_id: str, folder: str) -> list[str]:
    with _progress("Fetching") as progress:
        return outputs.fetch(connection, job_id, folder, _note, progress)


@click.command()
@id_argument()
@click.option(
    "--to", metavar="DIR", type=click.Path(), default=".", help="Where to put them.  [default: here]"
)
@json_option
def fetch(job_id: str, to: str, as_json: bool) -> None:
    """Bring back the outputs of a job or task, and print their paths. Files that are in the way are replaced.

    \b
    Example:
      dibs fetch 12 --to results
    """
    connection = connect()
    job = connection.call(calls.show(job_id))
    paths = bring_back(connection, job_id, to)
    if not paths and job["state"] not in ENDED:
        raise BusyError(f"job {job['id']} has not ended", f"dibs wait {job['id']} waits for it")
    if not paths:
        raise DibsError(
            f"job {job['id']} left no outputs", None if job["outputs"] else "name them with --output"
        )
    if as_json:
        output.as_json({"paths": paths})
    for path in () if as_json else paths:
        output.say(path.removeprefix("./"))
    if job["state"] not in ENDED:
        _note(f"job {job['id']} has not ended, so these are its outputs so far")

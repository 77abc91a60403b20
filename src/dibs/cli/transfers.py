"""Uploads inputs and downloads outputs for the commands, with a progress bar on a terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from dibs.cli.render import output
from dibs.client.files.submission import send_files
from dibs.client.http.connection import Connection
from dibs.client.http.requests import ApiRequest

if TYPE_CHECKING:
    from dibs.client.files import transfers

T = TypeVar("T")

_SHOWN_FROM_BYTES = 4 * 2**20


def _note(text: str) -> None:
    output.note(f"note: {text}")


@contextmanager
def _progress(what: str) -> Iterator["transfers.Progress"]:
    from dibs.client.files.transfers import no_progress

    if not sys.stderr.isatty():
        yield no_progress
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


def submit(connection: Connection, request: ApiRequest[T]) -> T:
    """Uploads the files of the request's jobs, and then sends the request."""
    send_files(connection, request, _note, _progress("Sending"))
    return connection.call(request)


def bring_back(connection: Connection, job_id: str, folder: str) -> list[str]:
    from dibs.client.files import outputs

    with _progress("Fetching") as progress:
        return outputs.fetch(connection, job_id, folder, _note, progress)

"""Implements `dibs logs`."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from dibs.cli.common import connect, id_argument
from dibs.cli.render import output
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.client.http.requests import ApiRequest
from dibs.model.errors import DibsError

if TYPE_CHECKING:
    from dibs.client.http.answers import JobJson, LogChunkJson

_LONGEST_SILENCE_S = 10


@click.command()
@id_argument()
@click.option("-f", "--follow", is_flag=True, help="Keep printing new output until the job ends.")
@click.option("--stderr", is_flag=True, help="Print the job's standard error instead of its standard output.")
@click.option(
    "--attempt",
    type=click.IntRange(1),
    metavar="N",
    help="Print the output of this attempt, counted from 1.  [default: the last]",
)
def logs(job_id: str, follow: bool, stderr: bool, attempt: int | None) -> None:
    """Print a job's output, byte for byte.

    For an array, the output of each task follows that of the one before.

    \b
    Examples:
      dibs logs 12 -f
      dibs logs 12.7 --stderr
    """
    call = requests.logs(job_id, "stderr" if stderr else "stdout", follow, attempt)
    copy_output(connect(), call, split=False)


def copy_output(connection: Connection, call: ApiRequest[Iterator[LogChunkJson]], split: bool = True) -> None:
    """Prints a job's output. With `split`, the job's standard error goes to this process's."""
    for chunk in connection.follow(call):
        if note := chunk.get("note"):
            output.note(f"dibs: job {chunk['task']}: {note}")
        output.write_bytes(
            sys.stderr if split and chunk["stream"] == "stderr" else sys.stdout, requests.log_bytes(chunk)
        )


def keep_alive(connection: Connection, job: JobJson) -> None:
    """Sends keepalives for a job for as long as this process lives, so that the server does not cancel it."""
    import threading

    def send_keepalives(keepalive_s: float) -> None:
        while True:
            time.sleep(min(keepalive_s / 4, _LONGEST_SILENCE_S))
            with suppress(DibsError):
                connection.call(requests.keepalive([job["id"]]))

    if job["keepalive_s"]:
        threading.Thread(target=send_keepalives, args=[job["keepalive_s"]], daemon=True).start()

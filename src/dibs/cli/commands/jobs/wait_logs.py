"""`dibs wait` and `dibs logs`."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from dibs.cli.common import connect, id_argument, ids_argument, json_option
from dibs.cli.render import output, phrases
from dibs.client import handles
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.client.http.requests import ApiRequest
from dibs.model.errors import DibsError, error_context
from dibs.model.states import ENDED
from dibs.model.text.escaping import printable

if TYPE_CHECKING:
    from dibs.client.http.answers import JobJson, LogChunkJson, ProgressJson

_MOST_BARS = 20
_LONGEST_SILENCE_S = 10


@click.command()
@ids_argument
@click.option(
    "--timeout",
    metavar="D",
    help="Stop waiting after this long, with exit status 124. The jobs keep running.",
)
@json_option
def wait(ids: tuple[str, ...], timeout: str | None, as_json: bool) -> int:
    """Wait for jobs to end.

    The exit status is 0 only if all of them succeeded.

    \b
    Examples:
      dibs wait 12 13 --timeout 1h
      dibs wait $(dibs submit --file jobs.toml)
    """
    with error_context("--timeout"):
        timeout_s = handles.seconds(timeout)
    connection = connect()
    updates = connection.follow(requests.watch(ids), timeout_s)
    if sys.stderr.isatty():
        updates = _with_bars(updates, together=len(ids) > _MOST_BARS)
    states = {update["id"]: update["state"] for update in updates}
    unsuccessful = [job_id for job_id, state in states.items() if state != "succeeded"]
    if as_json:
        jobs = [connection.call(requests.show(job_id)) for job_id in states]
        output.as_json({"succeeded": not unsuccessful, "jobs": jobs})
    else:
        for job_id in unsuccessful:
            output.note(phrases.ending(connection.call(requests.show(job_id))))
    return 1 if unsuccessful else 0


def _with_bars(updates: Iterator[ProgressJson], together: bool) -> Iterator[ProgressJson]:
    from collections import Counter

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=24),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    bars: dict[str, TaskID] = {}
    last: dict[str, dict[str, int]] = {}
    total: Counter[str] = Counter()
    with Progress(*columns, console=Console(stderr=True)) as progress:
        for update in updates:
            label, tasks, why = (
                printable(f"{update['id']} {update['name'][:30]}"),
                update["tasks"],
                update["why"],
            )
            if together:
                total.subtract(last.get(update["id"], {}))
                total.update(tasks)
                last[update["id"]] = tasks
                label, tasks, why = "tasks", total, None
            if label not in bars:
                bars[label] = progress.add_task(label, note="")
            note = phrases.counts(tasks) if sum(tasks.values()) > 1 else update["state"]
            progress.update(
                bars[label],
                total=sum(tasks.values()),
                completed=sum(tasks[state] for state in ENDED),
                note=f"{note} ({why})" if why else note,
            )
            yield update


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

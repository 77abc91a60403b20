"""Implements `dibs wait`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from dibs.cli.commands.jobs import selecting
from dibs.cli.commands.jobs.logs import last_lines
from dibs.cli.common import connect, json_option
from dibs.cli.render import output, phrases
from dibs.client import handles, selection
from dibs.client.http import requests
from dibs.model.errors import error_context
from dibs.model.states import ENDED
from dibs.model.text.escaping import printable

if TYPE_CHECKING:
    from dibs.client.http.answers import ProgressJson

_MOST_BARS, _MOST_QUOTED = 20, 3


@click.command()
@selecting.own_filter_options
@click.option(
    "--timeout",
    metavar="D",
    help="Stop waiting after this long, with exit status 124. The jobs keep running.",
)
@json_option
def wait(ids: tuple[str, ...], timeout: str | None, as_json: bool, **filters: Any) -> int:
    """Wait for jobs to end.

    The exit status is 0 only if all of them succeeded. The last lines of a failed job go to standard error.

    An ID may be a range, such as 10-20. A range or a filter selects among your own jobs as they are now.

    \b
    Examples:
      dibs wait --name 'sweep-*' --since today
      dibs wait 12 13 --timeout 1h
      dibs wait $(dibs submit --file jobs.toml)
    """
    with error_context("--timeout"):
        timeout_s = handles.seconds(timeout)
    selecting.require_choice(ids, filters)
    connection = connect()
    if selection.is_needed(ids, filters):
        found = connection.call(selection.to_wait_for(ids, filters))
        ids = tuple(selection.awaited(found, ids, filters))
        for note in found["notes"] + ["no job matches, so there is nothing to wait for"] * (not ids):
            output.note(f"note: {note}")
    updates = connection.follow(requests.watch(ids), timeout_s) if ids else iter(())
    if sys.stderr.isatty():
        updates = _with_bars(updates, together=len(ids) > _MOST_BARS)
    states = {update["id"]: update["state"] for update in updates}
    unsuccessful = [job_id for job_id, state in states.items() if state != "succeeded"]
    if as_json:
        jobs = [connection.call(requests.show(job_id)) for job_id in states]
        output.as_json({"succeeded": not unsuccessful, "jobs": jobs})
    else:
        for number, job_id in enumerate(unsuccessful):
            output.note(phrases.ending(job := connection.call(requests.show(job_id))))
            for line in last_lines(connection, job) if number < _MOST_QUOTED else ():
                output.note(line)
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

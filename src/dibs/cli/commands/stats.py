"""The `dibs stats` command, which shows what running work is using."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import click

from dibs.cli.common import connect, id_argument, json_option
from dibs.cli.render import output, phrases, use
from dibs.client import handles
from dibs.client.http import requests
from dibs.model.errors import InvalidError

if TYPE_CHECKING:
    from dibs.client.http.answers import StatsHistoryJson


@click.command()
@id_argument(required=False)
@click.option("--user", metavar="USER", help="Show only this user's jobs and leases.")
@click.option("--worker", metavar="NAME", help="Show only the jobs and leases on this worker.")
@click.option(
    "--history", is_flag=True, help="With an ID, show the use over time, even after the job has ended."
)
@click.option(
    "--attempt", type=click.IntRange(1), metavar="N", help="The attempt for --history.  [default: the latest]"
)
@json_option
def stats(
    job_id: str | None,
    user: str | None,
    worker: str | None,
    history: bool,
    attempt: int | None,
    as_json: bool,
) -> None:
    """Show the CPU, memory and GPUs that running jobs and leases are using.

    ID is a job, a task, a lease or a booking. Every figure is at most 5 seconds old, and ? means unknown.
    IDLE is the time for which all the GPUs of a job or lease have had no work.

    \b
    Examples:
      dibs stats
      dibs stats 12 --history
    """
    if history and job_id is None:
        raise InvalidError("--history needs the id of a job, a task, a lease or a booking")
    if attempt and not history:
        raise InvalidError("--attempt needs --history")
    if history and (user or worker):
        raise InvalidError("--user and --worker cannot be used with --history")
    if job_id is not None and history:
        (output.as_json if as_json else _print_history)(
            connect().call(requests.stats_history(job_id, attempt))
        )
        return
    found = connect().call(handles.stats(job_id, user, worker))
    if as_json:
        output.as_json(found)
    elif found:
        use.print_table(found)
    elif job_id is not None:
        output.note(f"Nothing of {job_id} is running. `dibs stats {job_id} --history` shows its past use.")
    elif sys.stdout.isatty():
        output.note("No jobs are running.")


def _print_history(history: StatsHistoryJson) -> None:
    if not (points := history["points"]):
        output.note(f"There are no samples of {history['job']}. The first is taken after a few seconds.")
        return
    header = ("TIME", "CPU", "MEM", *(f"GPU {gpu['id']}" for gpu in points[0]["gpus"]))
    rows = (
        (
            phrases.local_time(one["at"]),
            use.cpus(one["cpu"]),
            use.size(one["mem"]),
            *map(use.gpu, one["gpus"]),
        )
        for one in points
    )
    output.table(header, rows)

"""The commands that change jobs."""

from typing import Any

import click

from dibs.cli.common import connect, given, id_argument, ids_argument
from dibs.cli.job_options import needs_options
from dibs.cli.render import output
from dibs.client import handles
from dibs.client.http import requests
from dibs.model.text.escaping import plural


def _act(action: requests.JobAction, ids: tuple[str, ...]) -> None:
    if ended := len(ids) - connect().call(requests.act(action, ids))["count"]:
        output.note(f"note: {f'job {ids[0]}' if len(ids) == 1 else f'{ended:,} of them'} had already ended")


@click.command()
@ids_argument
def cancel(ids: tuple[str, ...]) -> None:
    """Cancel jobs or tasks.

    A running task is sent SIGTERM, and then SIGKILL if it is still running when its --grace has passed.

    \b
    Example:
      dibs cancel 12 13.4
    """
    _act("cancel", ids)


@click.command()
@ids_argument
def hold(ids: tuple[str, ...]) -> None:
    """Keep jobs or tasks from starting.

    Tasks that are already running keep running. `dibs unhold` releases the hold.

    \b
    Example:
      dibs hold 12
    """
    _act("hold", ids)


@click.command()
@ids_argument
def unhold(ids: tuple[str, ...]) -> None:
    """Let held jobs or tasks start.

    \b
    Example:
      dibs unhold 12
    """
    _act("unhold", ids)


@click.command()
@ids_argument
def requeue(ids: tuple[str, ...]) -> None:
    """Stop running jobs and put them back in the queue. For admins.

    The jobs keep their place in the queue, and do not use up a retry.

    \b
    Example:
      dibs hold 12 && dibs requeue 12
    """
    _act("requeue", ids)


@click.command()
@ids_argument
@click.option(
    "--reason",
    metavar="REASON",
    help="Retry only the tasks that ended for this reason, such as memory or timeout.",
)
@click.option("--time", metavar="D", help="Give the tasks this time limit, such as 4h.")
@needs_options
def retry(ids: tuple[str, ...], reason: str | None, time: str | None, **needs: Any) -> None:
    """Run failed or cancelled tasks again.

    Jobs that failed because they depended on those tasks run again too. Resources that you do not give
    stay as they were.

    \b
    Examples:
      dibs retry 12
      dibs retry 12 --reason memory --mem 16GiB
    """
    count = connect().call(handles.retry(list(ids), reason, time, given(needs)))["count"]
    output.note(f"{plural(count, 'task')} will run again")


@click.command()
@id_argument()
@click.option("--priority", metavar="N", help="The job's new priority. A larger number goes first.")
@click.option(
    "--time", metavar="D|+D", help="The job's new time limit, such as 4h, or an extension, such as +30m."
)
@click.option("--booking", metavar="ID", help="Run the job inside this booking.")
def update(job_id: str, priority: str | None, time: str | None, booking: str | None) -> None:
    """Change a job's priority or time limit, even while it runs.

    \b
    Examples:
      dibs update 12 --time +30m
      dibs update 13 --priority 5
    """
    connect().call(requests.update(job_id, priority, time, booking))

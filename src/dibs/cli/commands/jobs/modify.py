"""The commands that change jobs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from dibs.cli.common import complete_ids, connect, given, id_argument, ids_argument, reason_option
from dibs.cli.job_options import needs_options
from dibs.cli.render import output
from dibs.client import handles
from dibs.client.http import requests
from dibs.model.text.escaping import plural

if TYPE_CHECKING:
    from dibs.client.http.answers import ChangedJson


def _count(request: requests.ApiRequest[ChangedJson]) -> int:
    answer = connect().call(request)
    for note in answer.get("notes", ()):
        output.note(f"note: {note}")
    return answer["count"]


def _act(request: requests.ApiRequest[ChangedJson], ids: tuple[str, ...]) -> None:
    if ended := len(ids) - _count(request):
        output.note(f"note: {f'job {ids[0]}' if len(ids) == 1 else f'{ended:,} of them'} had already ended")


@click.command()
@ids_argument
@click.option(
    "--force", is_flag=True, help="Kill running tasks at once, even if they are already in their --grace."
)
@reason_option("The job's owner")
def cancel(ids: tuple[str, ...], force: bool, reason: str | None) -> None:
    """Cancel jobs or tasks.

    A running task is sent SIGTERM, and then SIGKILL if it is still running when its --grace has passed.

    \b
    Examples:
      dibs cancel 12 13.4
      dibs cancel 14 --force --reason "it fills the disk"
    """
    _act(requests.cancel(ids, force, reason), ids)


@click.command()
@ids_argument
@reason_option("The job's owner")
def hold(ids: tuple[str, ...], reason: str | None) -> None:
    """Keep jobs or tasks from starting.

    Tasks that are already running keep running. `dibs unhold` releases the hold. Only an admin can release a
    hold that an admin has put on another user's job.

    \b
    Example:
      dibs hold 12
    """
    _act(requests.hold(ids, reason), ids)


@click.command()
@ids_argument
def unhold(ids: tuple[str, ...]) -> None:
    """Let held jobs or tasks start.

    \b
    Example:
      dibs unhold 12
    """
    _act(requests.act("unhold", ids), ids)


@click.command()
@click.argument("ids", metavar="[ID]...", nargs=-1, shell_complete=complete_ids)
def requeue(ids: tuple[str, ...]) -> None:
    """Stop running jobs and put them back in the queue.

    This uses no retry. Inside a job, `dibs requeue` with no ID requeues that task, and needs no login. A job
    that its owner or the job itself requeues goes behind the jobs that wait. One that an admin requeues keeps
    its place.

    \b
    Examples:
      dibs hold 12 && dibs requeue 12
      dibs requeue
    """
    from dibs.client import inside_job

    if all(map(inside_job.is_own_id, ids)):
        for note in inside_job.request_requeue():
            output.note(f"note: {note}")
    else:
        _act(requests.act("requeue", ids), ids)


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
    count = _count(handles.retry(list(ids), reason, time, given(needs)))
    output.note(f"{plural(count, 'task')} will run again")


@click.command()
@id_argument()
@click.option("--priority", metavar="N", help="The job's new priority. A larger number goes first.")
@click.option(
    "--time", metavar="D|+D", help="The job's new time limit, such as 4h, or an extension, such as +30m."
)
@click.option("--booking", metavar="ID", help="Run the job inside this booking.")
@click.option("--at", metavar="TIME", help="Join the queue only at this time, such as 22:00 or now.")
@click.option("--timezone", metavar="ZONE", help="The time zone of --at.  [default: this machine's]")
@needs_options
@click.option("--wait-for-worker", is_flag=True, help="Accept needs that no known worker could meet.")
def update(job_id: str, **changes: Any) -> None:
    """Change a job's needs, start time, priority or time limit.

    The priority and the time limit can change while the job runs. When an admin sets either for another
    user's job, the owner may lower it but not raise it. Needs and --at apply to the tasks that are not
    running, and needs that you do not give stay as they were.

    \b
    Examples:
      dibs update 12 --time +30m
      dibs update 13 --priority 5
      dibs update 14 --gpu 1 --mem 16GiB
    """
    for note in connect().call(handles.update(job_id, given(changes))).get("notes", ()):
        output.note(f"note: {note}")

"""The commands that change jobs."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, TypeVar, cast

import click

from dibs.cli.commands.jobs import selecting
from dibs.cli.common import complete_ids, connect, given, id_argument, reason_option
from dibs.cli.job_options import needs_options
from dibs.cli.render import output
from dibs.client import handles, selection
from dibs.client.http import requests
from dibs.client.selection import Change
from dibs.model.errors import InvalidError
from dibs.model.text.escaping import plural

if TYPE_CHECKING:
    from dibs.client.http.answers import ChangedJson, SelectedJson

T = TypeVar("T")
_PAST = {"cancel": "cancelled", "hold": "held", "unhold": "released", "pause": "paused", "resume": "resumed"}


def _call(request: requests.ApiRequest[T]) -> T:
    answer = connect().call(request)
    for note in cast(requests.Json, answer).get("notes", ()):
        output.note(f"note: {note}")
    return answer


def _act(request: requests.ApiRequest[ChangedJson], ids: tuple[str, ...]) -> None:
    if ended := len(ids) - _call(request)["count"]:
        output.note(f"note: {f'job {ids[0]}' if len(ids) == 1 else f'{ended:,} of them'} had already ended")


def _select(
    change: Change, ids: tuple[str, ...], yes: bool, dry_run: bool, filters: dict[str, Any]
) -> tuple[requests.ApiRequest[ChangedJson], SelectedJson] | None:
    """Finds what is selected, and returns the request that changes it, or None if nothing is to change."""
    selecting.require_choice(ids, filters)
    found = _call(search := change.find(ids, filters))
    if not found["ids"]:
        whose = "" if ids or filters.get("user") or filters.get("all_users") else " of yours"
        nothing = f"no job{whose} that matches has a task to {change.verb}"
        if change.verb == "retry":
            raise InvalidError(nothing, "only failed or cancelled tasks can be retried")
        output.note(f"note: {nothing}")
        return None
    if dry_run:
        for one in found["ids"]:
            output.say(one)
        sys.stdout.flush()
        output.note(f"would {change.verb} {selecting.summary(found)}")
        return None
    if not yes:
        selecting.confirm(change.verb, found)
    return change.of(search, found), found


def _change(change: Change, ids: tuple[str, ...], yes: bool, dry_run: bool, **filters: Any) -> None:
    if not (dry_run or selection.is_needed(ids, filters)):
        _act(change.build(list(ids)), ids)
    elif chosen := _select(change, ids, yes, dry_run, filters):
        request, found = chosen
        all_of = _call(request)["count"] == len(found["ids"])
        exception = "" if all_of else ", except for those that had meanwhile ended or left that --state"
        output.note(f"{_PAST[change.verb]} {selecting.summary(found)}{exception}")


@click.command()
@selecting.change_options
@click.option(
    "--force", is_flag=True, help="Kill running tasks at once, even if they are already in their --grace."
)
@reason_option("The job's owner")
def cancel(force: bool, reason: str | None, **chosen: Any) -> None:
    """Cancel jobs or tasks.

    A running task is sent SIGTERM, and then SIGKILL if it is still running when its --grace has passed.

    An ID may be a range, such as 10-20 or 12.3-9. A range or a filter selects only your own jobs, unless you
    give --user or --all-users, and on a terminal you are asked before many are changed.

    \b
    Examples:
      dibs cancel 12 13.4
      dibs cancel --name 'sweep-*' --state queued
      dibs cancel 14 --force --reason "it fills the disk"
    """
    _change(selection.cancel(force, reason), **chosen)


@click.command()
@selecting.change_options
@reason_option("The job's owner")
def hold(reason: str | None, **chosen: Any) -> None:
    """Keep jobs or tasks from starting.

    Tasks that are already running keep running. `dibs unhold` releases the hold. Only an admin can release a
    hold that an admin has put on another user's job.

    \b
    Examples:
      dibs hold 12
      dibs hold 10-20 --state queued
    """
    _change(selection.hold(reason), **chosen)


@click.command()
@selecting.change_options
def unhold(**chosen: Any) -> None:
    """Let held jobs or tasks start.

    \b
    Examples:
      dibs unhold 12
      dibs unhold --name 'sweep-*'
    """
    _change(selection.unhold(), **chosen)


@click.command()
@selecting.change_options
@reason_option("The job's owner")
def pause(reason: str | None, **chosen: Any) -> None:
    """Stop all the processes of running jobs, until `dibs resume`.

    A paused job gives back its CPUs and GPUs, and keeps its memory. Its time limit and its charge stop
    meanwhile. A job that has GPUs can be paused only on a worker with --pause-gpus, which has met only a
    stand-in for NVIDIA's driver.

    \b
    Examples:
      dibs pause 12
      dibs pause --name 'sweep-*'
    """
    _change(selection.pause(reason), **chosen)


@click.command()
@selecting.change_options
def resume(**chosen: Any) -> None:
    """Let paused jobs go on.

    A job resumes on the same worker and GPUs, as soon as those are free. Only an admin can resume another
    user's job that an admin has paused.

    \b
    Examples:
      dibs resume 12
      dibs resume --name 'sweep-*'
    """
    _change(selection.resume(), **chosen)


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
@selecting.change_options
@click.option(
    "--reason",
    metavar="REASON",
    help="Retry only the tasks that ended for this reason, such as memory or timeout.",
)
@click.option("--time", metavar="D", help="Give the tasks this time limit, such as 4h.")
@needs_options
def retry(
    ids: tuple[str, ...], reason: str | None, time: str | None, yes: bool, dry_run: bool, **more: Any
) -> None:
    """Run failed or cancelled tasks again.

    Jobs that failed because they depended on those tasks run again too. Resources that you do not give
    stay as they were.

    \b
    Examples:
      dibs retry 12
      dibs retry 12 --reason memory --mem 16GiB
      dibs retry --since today --state failed
    """
    change, filters = selection.retry(reason, time, given(more))
    if not (dry_run or selection.is_needed(ids, filters)):
        request = change.build(list(ids))
    elif chosen := _select(change, ids, yes, dry_run, filters):
        request = chosen[0]
    else:
        return
    output.note(f"{plural(_call(request)['count'], 'task')} will run again")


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
    _call(handles.update(job_id, given(changes)))

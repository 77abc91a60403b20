"""`dibs usage` and `dibs prune`."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

import click

from dibs.cli.common import connect, json_option
from dibs.cli.render import output, phrases
from dibs.client import options
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.model.errors import InvalidError
from dibs.model.text.escaping import plural
from dibs.model.text.usage_csv import HOURS, usage_csv

if TYPE_CHECKING:
    from dibs.client.http.answers import PruneJson, UsageJson, UsageReportJson

_USERS_NAMED = 10


@click.command()
@click.option(
    "--since",
    metavar="TIME",
    help="Count from this time, such as 2026-11-01, or 7d for seven days ago.  [default: all time]",
)
@click.option(
    "--until", metavar="TIME", help="Count up to this time. A date means that day's start.  [default: now]"
)
@click.option(
    "--by", type=click.Choice(["user", "group"]), help="Give a row to each user or group.  [default: user]"
)
@click.option(
    "--timezone",
    metavar="ZONE",
    help="The time zone of the times given, such as Europe/Berlin.  [default: this machine's]",
)
@click.option("--csv", "as_csv", is_flag=True, help="Print the hours as CSV, for a spreadsheet.")
@json_option
def usage(
    since: str | None, until: str | None, by: str | None, timezone: str | None, as_csv: bool, as_json: bool
) -> None:
    """Show each user's fair share and use, or report the hours of a period.

    Recent use is a user's part of everyone's use, in which each week counts half as much as the next. The
    users whose use is lowest for their share go first.

    With --since, --until, --by or --csv, this reports CPU and GPU hours instead. Hours include the work that
    is running and the jobs that have been pruned. Idle GPU hours are those in which a GPU had no work.

    \b
    Examples:
      dibs usage
      dibs usage --since 2026-11-01 --until 2026-12-01 --by group --csv
    """
    if as_csv and as_json:
        raise InvalidError("--csv and --json cannot be used together")
    has_period = since is not None or until is not None
    if has_period or by or as_csv:
        zone = timezone or (options.local_zone() if has_period else None)
        report = connect().call(requests.usage_report(since, until, by or "user", zone))
        (output.as_json if as_json else _print_csv if as_csv else _print_report)(report)
        return
    users = connect().call(requests.usage())
    if as_json:
        output.as_json({"users": users})
        return
    header = ("USER", "SHARE", "RECENT USE", "RUNNING", "QUEUED", "HOLDING", "CPU HOURS", "GPU HOURS")
    output.table((*header, "IDLE GPU HOURS"), map(_usage_row, users))


def _usage_row(user: UsageJson) -> tuple[object, ...]:
    return (
        *(user["user"], f"{user['fair_share']:.0%}", f"{user['usage']:.0%}", user["running"], user["queued"]),
        *(phrases.amounts(user["holding"]), f"{user['cpu_hours']:,.1f}", f"{user['gpu_hours']:,.1f}"),
        f"{user['idle_gpu_hours']:,.1f}" if "idle_gpu_hours" in user else None,
    )


def _print_report(report: UsageReportJson) -> None:
    rows = ((row["name"] or "(no group)", *(f"{row[name]:,.2f}" for name in HOURS)) for row in report["rows"])
    output.table((report["by"].upper(), "CPU HOURS", "GPU HOURS", "IDLE GPU HOURS"), rows)


def _print_csv(report: UsageReportJson) -> None:
    output.write_bytes(sys.stdout, usage_csv(report["by"], report["rows"]).encode())


@click.command()
@click.argument("ids", metavar="[ID]...", nargs=-1)
@click.option(
    "--older-than",
    metavar="D",
    default="0s",
    help="Delete only the jobs that ended at least this long ago, such as 30d.  [default: all ended jobs]",
)
@click.option("--dry-run", is_flag=True, help="Report what would be deleted, and delete nothing.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first, even on a terminal.")
@json_option
def prune(ids: tuple[str, ...], older_than: str, dry_run: bool, yes: bool, as_json: bool) -> int:
    """Delete ended jobs, with their logs, files and keys.

    You may name your own jobs. With no ids, which is for admins, this deletes every user's ended jobs, and
    the earlier attempts of services and recurring jobs. On a terminal it asks first. A job is kept while a
    job that has not ended depends on it, and the exit status is 1 if a job that you named is kept. The hours
    in `dibs usage` do not change.

    \b
    Examples:
      dibs prune --older-than 30d --dry-run
      dibs prune 12 13
    """
    connection, ended_by = connect(), None
    if not (dry_run or yes) and os.isatty(0):
        preview = _preview(connection, ids, older_than)
        ended_by = preview and preview["ended_by"]
        if not (ids and preview and not preview["count"]) and not _agrees(preview, whole_site=not ids):
            output.note("Nothing was deleted.")
            return 1
    answer = connection.call(requests.prune(older_than, ids, dry_run, ended_by or None))
    if as_json:
        output.as_json(answer)
    else:
        for job, reason in answer.get("kept", {}).items():
            output.note(f"Job {job} {'would be' if dry_run else 'was'} kept: {reason}.")
        if dry_run:
            for job in answer["ids"]:
                output.say(job)
            shown = f" The first {len(answer['ids']):,} are listed." * (len(answer["ids"]) < answer["count"])
            output.note(f"Would delete {_described(answer)}.{shown}")
        else:
            output.note(f"Deleted {plural(answer['count'], 'job')}.")
    return 1 if answer.get("kept") else 0


def _preview(connection: Connection, ids: tuple[str, ...], older_than: str) -> PruneJson | None:
    """Returns the result of a dry run, or None if the server is of a release that has no dry runs."""
    try:
        return connection.call(requests.prune(older_than, ids, dry_run=True))
    except InvalidError as error:
        if ids or "dry_run" not in error.message:
            raise
        return None


def _described(answer: PruneJson) -> str:
    users = [f"{count:,} of {user}" for user, count in answer["users"].items()]
    named = ", ".join(users[:_USERS_NAMED] + ["..."] * (len(users) > _USERS_NAMED))
    return plural(answer["count"], "job") + f" ({named})" * bool(users)


def _agrees(preview: PruneJson | None, whole_site: bool) -> bool:
    jobs = _described(preview) if preview else "every user's ended jobs"
    rest = ", and the earlier attempts of services and recurring jobs" * whole_site
    output.note(f"This deletes {jobs} with logs and files{rest}. It cannot be undone.")
    print("Delete? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.buffer.readline().strip().lower() in (b"y", b"yes")

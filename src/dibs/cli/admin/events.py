"""`dibs events`, which prints the audit log."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from typing import TYPE_CHECKING

import click

from dibs.cli.common import connect, json_option
from dibs.cli.render import output, phrases
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.client.http.requests import Json
from dibs.model.errors import InvalidError, UnreachableError, error_context
from dibs.model.text.timestamps import rfc3339, zone_named

if TYPE_CHECKING:
    from dibs.client.http.answers import EventJson

_LAST = 50
_PAGE = 500
_ROW = "{:<7} {:<19}  {:<10} {:<17} {:<12} {:<10} {}"
_HEADER = _ROW.format("CURSOR", "TIME", "BY", "ACTION", "SUBJECT", "OWNER", "DETAIL")


@click.command()
@click.argument("subject", required=False)
@click.option(
    "--user", metavar="USER", help="List only what this user did, or what was done to what is theirs."
)
@click.option("--by", metavar="USER", help="List only what this user did.")
@click.option(
    "--action",
    metavar="ACTION",
    multiple=True,
    help="List only this action, such as job.cancel, booking or cancel. Repeatable.",
)
@click.option(
    "--since", metavar="TIME|D", help="List the events from this time on, such as 2027-03-01 or 2h."
)
@click.option("--until", metavar="TIME|D", help="List only the events before this time.")
@click.option("--cursor", type=click.IntRange(0, 2**62), metavar="N", help="List the events after this one.")
@click.option(
    "--cursor-file",
    metavar="PATH",
    help="List the events after the cursor in this file, and keep the file up to date.",
)
@click.option(
    "-n",
    "--last",
    type=click.IntRange(0, 2**62),
    metavar="N",
    help=f"List only the newest N events.  [default: {_LAST}, or all with --since or a cursor]",
)
@click.option("-a", "--all", "everything", is_flag=True, help="List every event that is kept.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing new events. With --json, each is one line.")
@json_option
def events(
    subject: str | None,
    user: str | None,
    by: str | None,
    action: tuple[str, ...],
    since: str | None,
    until: str | None,
    cursor: int | None,
    cursor_file: str | None,
    last: int | None,
    everything: bool,
    follow: bool,
    as_json: bool,
) -> None:
    """List who submitted, cancelled, booked or changed what.

    SUBJECT is the id of a job, a lease or a booking, or the name of a worker, a user or a peer. A member sees
    what they did, and what was done to their jobs, leases, bookings, quota and tokens. An admin sees
    everything.

    \b
    Examples:
      dibs events 12
      dibs events --user ada --action cancel --since 7d
      dibs events --follow --json --cursor-file events.cursor
    """
    if follow and until:
        raise InvalidError("--follow cannot go with --until")
    if last is not None and (everything or cursor is not None or cursor_file):
        raise InvalidError("--last cannot go with --all, --cursor or --cursor-file")
    if cursor is None and cursor_file:
        cursor = _read_cursor(cursor_file)
    if last is None and not (everything or since or cursor_file) and cursor is None:
        last = _LAST
    if subject and subject.replace(".", "", 1).isdecimal():  # An event about a task has its job's id.
        subject = subject.partition(".")[0]
    filters: Json = {"subject": subject, "user": user, "by": by, "action": list(action)}
    filters |= {name: _moment(name, text) for name, text in (("since", since), ("until", until)) if text}
    log = _EventReader(connect(), filters, str(cursor or 0))
    past = log.after_cursor(cursor is not None) if last is None else log.newest(last)
    if as_json and not follow:
        output.as_json_list(past)
    else:
        _print_all(past, as_json, header=follow)
    _save(cursor_file, log.cursor)
    if follow:
        for event in log.follow():
            _print(event, as_json)
            _save(cursor_file, event["cursor"])


class _EventReader:
    """Reads the events that match some filters, and keeps the cursor from which to go on."""

    def __init__(self, connection: Connection, filters: Json, cursor: str) -> None:
        self._connection = connection
        self._filters = filters
        self.cursor = cursor

    def after_cursor(self, must_be_whole: bool) -> Iterator[EventJson]:
        request = requests.events(self._filters, "oldest", _PAGE).with_cursor(self.cursor)
        for page in self._connection.pages(request):
            if page["expired"] and must_be_whole:
                output.note(
                    f"note: some events after {self.cursor} have expired; see the setting keep_events"
                )
            yield from page["events"]
            self.cursor = page["next"] or page["latest"]

    def newest(self, count: int) -> Iterator[EventJson]:
        pages = self._connection.pages(requests.events(self._filters, "newest", min(max(count, 1), _PAGE)))
        found, self.cursor = (page := next(pages))["events"], page["latest"]
        found += islice((event for page in pages for event in page["events"]), max(0, count - len(found)))
        return reversed(found[:count])

    def follow(self) -> Iterator[EventJson]:
        try:
            for event in self._connection.follow(requests.follow_events(self._filters, self.cursor)):
                yield event
                self.cursor = event["cursor"]
        except UnreachableError as error:
            hint = f"dibs events --follow --cursor {self.cursor} goes on from here"
            raise UnreachableError(error.message, hint) from None


def _moment(name: str, text: str) -> str:
    from dibs.client.options import local_zone
    from dibs.model.text.parse_time import parse_past_moment

    with error_context(name):
        return rfc3339(
            parse_past_moment(text, round(1000 * datetime.now().timestamp()), zone_named(local_zone()))
        )


def _print_all(past: Iterator[EventJson], as_json: bool, header: bool) -> None:
    first = next(past, None)
    if not as_json and (first or header):
        output.say(_HEADER)
    elif not as_json and sys.stdout.isatty():
        output.note("No events match.")
    if first:
        _print(first, as_json)
    for event in past:
        _print(event, as_json)


def _print(event: EventJson, as_json: bool) -> None:
    if as_json:
        print(json.dumps(event))
        return
    detail = "; ".join(filter(None, (event["detail"], event["reason"] and f"reason: {event['reason']}")))
    when, by = phrases.local_time(event["at"]), event["by"] or "(dibs)"
    cells = (event["cursor"], when, by, event["action"], event["subject"], event["owner"], detail)
    output.say(_ROW.format(*(cell or "-" for cell in cells)))


def _read_cursor(path: str) -> int | None:
    try:
        with open(path, "rb") as file:
            text = file.read(100).strip()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InvalidError(f"cannot read {path}: {error.strerror}") from None
    if text and not (text.isdigit() and len(text) <= 18):
        raise InvalidError(f"{path} does not hold a cursor", "name a file that does not exist yet")
    return int(text) if text else None


def _save(path: str | None, cursor: str) -> None:
    """Flushes the output, and only then saves the cursor, so a crash may repeat an event but loses none."""
    sys.stdout.flush()
    if path:
        try:
            with open(draft := f"{path}.{os.getpid()}", "w") as file:
                file.write(f"{cursor}\n")
            os.replace(draft, path)
        except OSError as error:
            raise InvalidError(f"cannot write {path}: {error.strerror}") from None

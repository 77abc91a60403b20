"""The `dibs book` commands, which reserve capacity for a set time."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import click

from dibs.cli import transfers
from dibs.cli.admin.peer import site_option
from dibs.cli.commands.claims import book_watch
from dibs.cli.common import connect, given, json_option, together
from dibs.cli.job_options import needs_options
from dibs.cli.render import output, phrases
from dibs.client import bookings
from dibs.client.http import requests
from dibs.client.http.requests import Json

if TYPE_CHECKING:
    from dibs.client.http.answers import AvailabilityJson, BookedJson, BookingJson, SlotJson

_SLOTS_SHOWN = 10
_id_argument = click.argument("booking_id", metavar="ID")
_preempt_option = click.option(
    "--preempt", is_flag=True, help="If capacity is short, displace what has a lower priority."
)
_series_option = click.option("--series", is_flag=True, help="Also change the later bookings of its series.")
_timezone_option = click.option(
    "--timezone",
    metavar="ZONE",
    help="The time zone of the times given, such as Europe/Berlin.  [default: this machine's]",
)
_when_options = together(
    click.option(
        "--at",
        metavar="TIME",
        help="When the booking starts: 14:00, 'tomorrow 9:00', '2027-03-01 14:00' or +2h.",
    ),
    click.option(
        "--asap", is_flag=True, help="Take the earliest free slot, searching from --at or else from now."
    ),
    _preempt_option,
    _timezone_option,
    json_option,
)
_booking_options = together(
    needs_options,
    click.option("--for", "length", metavar="D", help="How long the booking lasts, such as 4h."),
    click.option("--until", metavar="TIME", help="When the booking ends. Give this in place of --for."),
    click.option(
        "--cron",
        metavar="EXPR",
        help="Book a series, starting at every time that this cron expression matches, such as '0 9 * "
        "* mon'.",
    ),
    click.option(
        "--repeat-until", metavar="TIME", help="When the series of --cron ends.  [default: in a year]"
    ),
    click.option(
        "--downtime",
        metavar="WORKER",
        help="Take this whole worker out of use for the time, as for maintenance. For admins.",
    ),
    click.option(
        "--workflow",
        metavar="FILE",
        type=click.Path(),
        help="Book capacity for each step of this job file, and run the steps in it.",
    ),
    click.option("--encoding", metavar="NAME", help="The encoding of the job file.  [default: detected]"),
    site_option,
    click.option(
        "--priority",
        metavar="N",
        help="The booking's priority. With --preempt, a booking displaces those of a lower priority.  "
        "[default: 0]",
    ),
    click.option(
        "--group",
        metavar="NAME",
        help="The group that the booking counts against, if you are in several.  [default: $DIBS_GROUP]",
    ),
    click.option(
        "--name", metavar="TEXT", help="A name for the booking, shown in lists and on the timeline."
    ),
    _when_options,
)


def _spec(flags: dict[str, Any]) -> Json:
    return bookings.spec(given(flags))


def _period(slot: SlotJson | BookingJson | AvailabilityJson) -> str:
    start, end = phrases.local_time(slot["start"]) or "", phrases.local_time(slot["end"]) or ""
    return f"{start} to {end.removeprefix(start[:11])}"


@click.group()
def book() -> None:
    """Reserve capacity for a set time.

    A booking is an advance reservation. Run jobs in it with `dibs submit --booking ID`, or open a terminal
    in it with `dibs shell --booking ID`.

    \b
    Example:
      dibs book add --gpu 2 --at 'tomorrow 9:00' --for 4h
    """


@book.command()
@_booking_options
@click.option(
    "--watch",
    is_flag=True,
    help="Keep running, and print a new answer whenever a calendar or the --workflow file changes it.",
)
def check(as_json: bool, watch: bool, **flags: Any) -> int:
    """Check whether a booking could be made.

    Nothing is booked. The exit status is 0 only if the booking could be made.

    \b
    Examples:
      dibs book check --gpu 4 --for 8h --asap
      dibs book check --gpu 4 --for 8h --asap --site north --site south
    """
    connection = connect()
    answers: Iterable[AvailabilityJson]
    if watch:
        answers = book_watch.follow(
            flags["workflow"], lambda: connection.follow(requests.watch_booking(_spec(flags)))
        )
    else:
        answers = [connection.call(requests.check_booking(_spec(flags)))]
    for answer in answers:
        if as_json:
            print(json.dumps(answer, indent=None if watch else 2))
        else:
            _print_answer(answer)
        sys.stdout.flush()
    return 0 if answer["available"] else 1


def _print_answer(answer: AvailabilityJson) -> None:
    if answer["available"]:
        output.say(f"available: {_period(answer)} on {', '.join(answer['workers'])}")
    else:
        output.say("unknown" if answer["available"] is None else "unavailable")
    for slot in answer["slots"][:_SLOTS_SHOWN] if len(answer["slots"]) > 1 else ():
        output.say(f"  {_period(slot)} on {slot['worker']}  {slot['name'] or ''}".rstrip())
    for warning in answer["warnings"]:
        output.say(f"  {warning}")


@book.command()
@_booking_options
def add(as_json: bool, **flags: Any) -> int:
    """Book capacity, and print the booking's id.

    With --workflow, the command prints the ids of the workflow's jobs instead. A booking that names only
    resources of the whole site holds no worker.

    \b
    Examples:
      dibs book add --device 2,3 --at 'thu 20:00' --for 12h
      dibs book add --cpu 8 --cron '0 9 * * mon' --for 2h
      dibs book add --resource scratch=2T --for 3d
      dibs book add --workflow jobs.toml --asap
      dibs book add --downtime atlas --at 'sat 8:00' --until 'sat 12:00'
    """
    booked = transfers.submit(connect(), requests.add_booking(_spec(flags)))
    for one in () if as_json else booked["jobs"].values() or [booked["bookings"][0]["id"]]:
        output.say(one)
    return _report(booked, as_json)


def _report(booked: BookedJson, as_json: bool) -> int:
    first, last = booked["bookings"][0], booked["bookings"][-1]
    if as_json:
        output.as_json({**first, "displaces": booked["displaces"], "steps": booked["jobs"]})
    sys.stdout.flush()
    for one in () if as_json else booked["bookings"] if first["parts"] else [first]:
        gpus = (
            f", GPU{'s' * (len(ids) > 1)} {','.join(ids)}"
            if (ids := one["devices"]) and one["kind"] == "booking"
            else ""
        )
        output.note(f"{one['kind']} {one['id']}: {_period(one)} on {one['workers'][0]}{gpus}")
    if not (as_json or last is first or first["parts"]):
        output.note(f"and {len(booked['bookings']) - 1:,} more, up to {last['id']}: {_period(last)}")
    for warning in booked["warnings"] if not (as_json and booked["confirmed"]) else ():
        output.note(f"note: {warning}")
    return 0 if booked["confirmed"] else 1


@book.command()
@_id_argument
@_when_options
def move(booking_id: str, as_json: bool, **flags: Any) -> int:
    """Move a booking that has not opened to another time.

    If the new time is not available, the booking stays where it is.

    \b
    Example:
      dibs book move 12 --at 'fri 9:00'
    """
    return _report(connect().call(bookings.move(booking_id, given(flags))), as_json)


@book.command()
@_id_argument
@click.option("--by", metavar="D", required=True, help="How much longer the booking is to last, such as 2h.")
@_preempt_option
@_series_option
@json_option
def extend(booking_id: str, by: str, preempt: bool, series: bool, as_json: bool) -> int:
    """Make a booking longer.

    \b
    Example:
      dibs book extend 12 --by 2h
    """
    return _report(connect().call(bookings.extend(booking_id, by, preempt, series)), as_json)


@book.command()
@_id_argument
@click.option("--by", metavar="D", required=True, help="How much earlier the booking is to end, such as 2h.")
@_series_option
@json_option
def shorten(booking_id: str, by: str, series: bool, as_json: bool) -> int:
    """Make a booking end earlier.

    The jobs that were submitted into the booking are stopped at its new end.

    \b
    Example:
      dibs book shorten 12 --by 2h
    """
    return _report(connect().call(bookings.shorten(booking_id, by, series)), as_json)


@book.command()
@_id_argument
@needs_options
@click.option("--at", metavar="TIME", help="The new start. The end stays, unless you give that too.")
@click.option("--until", metavar="TIME", help="The new end.")
@click.option("--for", "length", metavar="D", help="The new length. Give this in place of --until.")
@_series_option
@_preempt_option
@_timezone_option
@click.option("--dry-run", is_flag=True, help="Only say whether the change could be made.")
@json_option
def resize(booking_id: str, dry_run: bool, as_json: bool, **flags: Any) -> int:
    """Change a booking's start, end or needs, even while it is open.

    What you do not give stays as it is, and the booking keeps its GPUs where it can. If the change is not
    available, nothing changes.

    \b
    Examples:
      dibs book resize 12 --until 16:00
      dibs book resize 12 --gpu 1 --series
      dibs book resize 12 --device 2,3
    """
    changes = bookings.changes(given(flags))
    if not dry_run:
        return _report(connect().call(requests.change_booking(booking_id, changes)), as_json)
    answer = connect().call(requests.check_booking_change(booking_id, changes))
    (output.as_json if as_json else _print_answer)(answer)
    return 0 if answer["available"] else 1


@book.command()
@_id_argument
@click.option(
    "--only", is_flag=True, help="Cancel only this booking, and keep the rest of the series that it begins."
)
def cancel(booking_id: str, only: bool) -> int:
    """Cancel a booking and its jobs.

    Cancelling the first booking of a series or a workflow cancels all of it.

    \b
    Example:
      dibs book cancel 12
    """
    one = connect().call(requests.cancel_booking(booking_id, only))
    if pending := one["state"] == "cancelling":
        output.note(f"note: {one['note']}")
    return int(pending)


@book.command()
@_id_argument
@json_option
def show(booking_id: str, as_json: bool) -> None:
    """Show the details of a booking.

    \b
    Example:
      dibs book show 12
    """
    one = connect().call(requests.show_booking(booking_id))
    if as_json:
        output.as_json(one)
        return
    plain = [(name, one[name]) for name in ("id", "kind", "name", "user", "state", "note", "series")]
    held = [("when", _period(one)), ("worker", one["workers"][0]), ("granted", phrases.granted(one))]
    held += [
        ("part", f"{part['id']} on {part['worker']}") for part in one["parts"] if part["id"] != one["id"]
    ]
    output.fields([*plain, *held, ("priority", one["priority"] or None), ("jobs", " ".join(one["jobs"]))])


@book.command()
@click.option("-a", "--all", "ended_too", is_flag=True, help="Also list the bookings that are over.")
@json_option
def ls(ended_too: bool, as_json: bool) -> None:
    """List the bookings.

    On a terminal they are also drawn as a timeline.

    \b
    Example:
      dibs book ls
    """
    found = connect().call(requests.bookings(ended_too))
    if as_json:
        output.as_json(found)
        return
    if sys.stdout.isatty():
        from dibs.cli.render import calendar

        calendar.draw([one for one in found if one["state"] in calendar.LIVE])
    output.table(("ID", "NAME", "USER", "STATE", "WHEN", "WORKER", "GRANTED"), map(_row, found))


def _row(one: BookingJson) -> tuple[object, ...]:
    held = "downtime" if one["kind"] == "downtime" else phrases.granted(one)
    return one["id"], one["name"], one["user"], one["state"], _period(one), one["workers"][0], held


@book.command()
def export() -> None:
    """Print the bookings as an iCalendar file.

    \b
    Example:
      dibs book export > bookings.ics
    """
    from dibs.cli.render import calendar

    connection = connect()
    site = connection.call(requests.server_status())["name"]
    output.write_bytes(sys.stdout, calendar.to_ical(connection.call(requests.bookings()), site))

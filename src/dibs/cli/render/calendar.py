"""Draws bookings as a timeline in a terminal, and exports them as an iCalendar file."""

from __future__ import annotations

import shutil
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

from dibs.cli.render import output, phrases
from dibs.model.text.escaping import printable

if TYPE_CHECKING:
    from dibs.client.http.answers import BookingJson

LIVE = ("tentative", "confirmed", "active")
_LONGEST_VIEW = timedelta(days=7)
_COLOURS = ("blue", "green", "magenta", "cyan", "yellow")
_TICK_COLUMNS = 16


def _times(booking: BookingJson) -> tuple[datetime, datetime]:
    return datetime.fromisoformat(booking["start"]), datetime.fromisoformat(booking["end"])


def draw(bookings: list[BookingJson]) -> None:
    """Draws a line for each worker or GPU, and more lines where bookings overlap. Time runs left to right."""
    from rich.text import Text

    if not bookings:
        return
    first = min(_times(booking)[0] for booking in bookings)
    last = min(first + _LONGEST_VIEW, max(_times(booking)[1] for booking in bookings))
    places = {
        printable(booking["workers"][0] + (f" GPU {device}" if device else "")): None
        for booking in bookings
        for device in booking["devices"] or [""]
    }
    margin = max(map(len, places)) + 2
    width = max(20, shutil.get_terminal_size().columns - margin - 1)
    lines: dict[str, list[Text]] = {place: [] for place in sorted(places)}
    users = sorted({booking["user"] for booking in bookings}, key=str)
    for booking in bookings:
        left, right = (
            round(width * (min(moment, last) - first) / (last - first)) for moment in _times(booking)
        )
        size = max(1, right - left)
        colour = (
            "red" if booking["kind"] == "downtime" else _COLOURS[users.index(booking["user"]) % len(_COLOURS)]
        )
        label = printable(f"▏{booking['id']} {booking['name'] or booking['user']}")
        for device in (booking["devices"] or [""]) if left < width else ():
            place = lines[printable(booking["workers"][0] + (f" GPU {device}" if device else ""))]
            if (line := next((line for line in place if line.cell_len <= left), None)) is None:
                place.append(line := Text())
            bar = Text(label, f"black on {colour}")
            bar.truncate(size, overflow="crop", pad=True)
            line.append("·" * (left - line.cell_len), "dim").append(bar)
    console = output.console()
    ticks = (
        first + (last - first) * column / width
        for column in range(0, width - _TICK_COLUMNS + 1, _TICK_COLUMNS)
    )
    axis = "".join(f"|{tick.astimezone():%a %d %H:%M}".ljust(_TICK_COLUMNS) for tick in ticks)
    console.print(Text(" " * margin + axis, "bold"), no_wrap=True)
    for name, drawn in lines.items():
        for line in drawn:
            console.print(Text(name.ljust(margin)).append(line).append("·" * (width - line.cell_len), "dim"))
    console.print()


def to_ical(bookings: list[BookingJson], site: str) -> bytes:
    from icalendar import Calendar, Event

    calendar = Calendar()
    calendar.add("prodid", "-//dibs//bookings//EN")
    calendar.add("version", "2.0")
    for booking in bookings:
        event, (start, end) = Event(), _times(booking)
        what = "downtime" if booking["kind"] == "downtime" else phrases.granted(booking)
        event.add("uid", f"{booking['id']}@{site}.dibs")
        event.add("dtstamp", datetime.now(UTC))
        event.add("dtstart", start)
        event.add("dtend", end)
        event.add("summary", booking["name"] or f"{booking['user']}: {what}")
        event.add("description", f"Booking {booking['id']} of {booking['user']}: {what}")
        event.add("location", ", ".join(booking["workers"]))
        calendar.add_component(event)
    return bytes(calendar.to_ical())

"""The `dibs top` command, which shows the site's timeline in a terminal."""

from __future__ import annotations

import os
import select
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

import click

from dibs.cli.common import connect, json_option
from dibs.cli.render import output
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.model.errors import InvalidError, UnreachableError, error_context
from dibs.model.text.units import DAY, parse_duration

if TYPE_CHECKING:
    from dibs.client.http.answers import TopJson

_SPANS_MS = [60_000 * minutes for minutes in (15, 60, 240, 720, 2880, 10_080, 43_200)]
_REFRESH_S, _PAUSE_PER_S = 2.0, 30
_ANSWER_S = 10.0
_PAGE = 100
_STEPS = 100


def _fetch_view(connection: Connection, span_ms: int, search: str, first: int, most: int) -> TopJson:
    start = datetime.now(UTC) - timedelta(milliseconds=span_ms / 4)
    end = start + timedelta(milliseconds=span_ms)
    since, until = start.isoformat(timespec="seconds"), end.isoformat(timespec="seconds")
    timeline = requests.timeline(since, until, search, min(_PAGE, most), _STEPS).with_cursor(str(first))
    figures = connection.call(requests.overview().with_timeout(_ANSWER_S))
    return {**figures, "timeline": connection.call(timeline.with_timeout(_ANSWER_S))}


@click.command()
@click.option(
    "--span",
    default="12h",
    metavar="D",
    help="How much time the timeline shows, from 1m to 365d.  [default: 12h]",
)
@click.option(
    "--search",
    default="",
    metavar="TEXT",
    help="Show only the workers that have this text in their name or a label.",
)
@click.option("--once", is_flag=True, help="Print the view once and exit. This is the default in a pipe.")
@json_option
def top(span: str, search: str, once: bool, as_json: bool) -> None:
    """Watch who has which GPU, until when, and who is next.

    The arrow keys scroll, + and - zoom, and q quits.

    \b
    Examples:
      dibs top
      dibs top --span 2d --search a100
    """
    with error_context("--span"):
        if not 60_000 <= (span_ms := parse_duration(span)) <= 365 * DAY:
            raise InvalidError("must be from a minute to a year")
    connection = connect()
    if not (once or as_json) and sys.stdin.isatty() and sys.stdout.isatty():
        _watch(connection, span_ms, search)
        return
    view = _fetch_view(connection, span_ms, search, 0, _PAGE)
    page = view["timeline"]
    while page["next"]:
        timeline = requests.timeline(page["start"], page["end"], search, _PAGE, _STEPS)
        more = connection.call(timeline.with_cursor(page["next"]))
        page["workers"], page["next"] = page["workers"] + more["workers"], more["next"]
    if as_json:
        output.as_json(view)
        return
    from dibs.cli.render import overview

    console = output.console(None if sys.stdout.isatty() else 120)
    lines = [
        *overview.head(view, console.width),
        *overview.tracks(view, console.width),
        *overview.queue(view),
    ]
    for line in lines:
        console.print(line, no_wrap=True, overflow="ellipsis")


@contextmanager
def _keyboard() -> Iterator[int]:
    """Makes keys arrive as they are pressed, and yields a pipe that is readable after the window is
    resized.
    """
    import termios
    import tty

    before, (resized, on_signal) = termios.tcgetattr(0), os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(on_signal, warn_on_full_buffer=False)
    signal.signal(signal.SIGWINCH, lambda *_: None)
    signal.signal(signal.SIGCONT, lambda *_: tty.setcbreak(0))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    tty.setcbreak(0)
    try:
        yield resized
    finally:
        termios.tcsetattr(0, termios.TCSAFLUSH, before)


def _watch(connection: Connection, span_ms: int, search: str) -> None:
    from rich.console import Group
    from rich.live import Live

    from dibs.cli.render import overview

    console, first, trouble = output.console(), 0, None
    view = _fetch_view(connection, span_ms, search, first, console.height)
    connection.on_notices, due = None, time.monotonic() + _REFRESH_S
    skipped = 0
    with _keyboard() as resized, Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            if all(size := os.get_terminal_size()):
                console.size = size  # Otherwise an exported COLUMNS would fix the size for good.
            live.update(Group(*overview.screen(view, *console.size, first, skipped, trouble)), refresh=True)
            ready = select.select([0, resized], [], [], max(0, due - time.monotonic()))[0]
            if resized in ready:
                os.read(resized, 1024)
            keys = (os.read(0, 64) or b"q") if 0 in ready else b""
            if b"q" in keys.lower():
                return
            for _ in range(keys.count(b"+") + keys.count(b"=")):
                span_ms = max((one for one in _SPANS_MS if one < span_ms), default=span_ms)
            for _ in range(keys.count(b"-")):
                span_ms = min((one for one in _SPANS_MS if one > span_ms), default=span_ms)
            first, skipped = _scrolled(view, first, skipped, _steps(keys, console.height // 2))
            began = time.monotonic()
            try:
                view, trouble = _fetch_view(connection, span_ms, search, first, max(2, console.height)), None
            except UnreachableError as error:
                trouble = error.message
            pause_s = 0 if trouble else min(15, _PAUSE_PER_S * (time.monotonic() - began))
            due = time.monotonic() + max(_REFRESH_S, pause_s)


def _steps(keys: bytes, page: int) -> int:
    ways = {
        b"j": 1,
        b"[B": 1,
        b"OB": 1,
        b"k": -1,
        b"[A": -1,
        b"OA": -1,
        b" ": page,
        b"[6~": page,
        b"[5~": -page,
    }
    return sum(steps * keys.count(key) for key, steps in ways.items())


def _scrolled(view: TopJson, first: int, skipped: int, steps: int) -> tuple[int, int]:
    """Scrolls by `steps` lines. Returns the first worker in view, and how many of its lines are hidden
    above.
    """
    workers, skipped = view["timeline"]["workers"], skipped + steps
    for worker in workers[:-1]:
        if skipped <= len(worker["devices"]):
            break
        first, skipped = first + 1, skipped - len(worker["devices"]) - 1
    else:
        skipped = min(skipped, len(workers[-1]["devices"])) if workers else -1
    return (max(0, first + skipped), 0) if skipped < 0 else (first, skipped)

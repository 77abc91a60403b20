"""Writes results to stdout and everything else to stderr, with control characters in users' text escaped."""

import codecs
import io
import json
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TextIO, cast

from dibs.client.command_line import write_line
from dibs.model.errors import DibsError
from dibs.model.text.escaping import printable

if TYPE_CHECKING:
    from rich.console import Console

COLOURS = {
    "waiting": "dim",
    "queued": "yellow",
    "preparing": "blue",
    "running": "cyan",
    "succeeded": "green",
    "failed": "red",
    "cancelled": "magenta",
    "active": "cyan",
    "confirmed": "green",
    "ready": "green",
    "pausing": "yellow",
    "paused": "yellow",
    "resuming": "yellow",
    "draining": "yellow",
    "drained": "dim",
    "offline": "red",
    "lost": "red",
}
_MOST_DRAWN_ROWS = 2000
"""The longest table that is drawn. A longer one is printed plainly, since drawing would take seconds."""
_PLAIN = dict(zip("━≈═┄╳·│╷▏…↑↓", "#~=-x.|||.^v", strict=True))  # noqa: RUF001


def say(text: str) -> None:
    write_line(sys.stdout, text)


def note(text: str) -> None:
    write_line(sys.stderr, text)


def console(width: int | None = None) -> "Console":
    """Returns a console that draws on stdout, and replaces characters that the encoding lacks."""
    from rich.cells import cell_len
    from rich.console import Console

    def plain(error: UnicodeError) -> tuple[str, int]:
        assert isinstance(error, UnicodeEncodeError)
        lacking = error.object[error.start : error.end]
        return "".join(_PLAIN.get(one, "?" * cell_len(one)) for one in lacking), error.end

    codecs.register_error("dibs-plain", plain)
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="dibs-plain")
    return Console(width=width)


def write_bytes(stream: TextIO, data: bytes) -> None:
    rest = memoryview(data)
    while rest:  # Under PYTHONUNBUFFERED a write may take only a part.
        rest = rest[stream.buffer.write(rest) :]
    stream.buffer.flush()


def error(problem: DibsError) -> None:
    note(f"error: {problem.message}")
    if problem.hint:
        note(f"hint: {problem.hint}")


def as_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def as_json_list(values: Iterable[object]) -> None:
    """Prints a JSON list with one element on each line, without holding them all in memory."""
    before = "["
    for value in values:
        print(before + json.dumps(value), end="")
        before = ",\n "
    print("[]" if before == "[" else "]")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a table: drawn on a terminal, and as plain columns in a pipe. An empty cell is `-`."""
    cells = [["-" if cell in (None, "") else printable(str(cell)) for cell in row] for row in rows]
    if sys.stdout.isatty() and len(cells) <= _MOST_DRAWN_ROWS:
        _draw(header, cells)
        return
    widths = [max(map(len, column)) for column in zip(header, *cells, strict=True)]
    for row in (header, *cells):
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _draw(header: Sequence[str], cells: list[list[str]]) -> None:
    from rich.table import Table
    from rich.text import Text

    drawn = Table(box=None, header_style="bold", pad_edge=False)
    for title in header:
        # On a narrow terminal, only the columns of free text may be wrapped.
        drawn.add_column(title, no_wrap=title not in ("NAME", "NOTE", "ITEM"), overflow="fold")
    for row in cells:
        styles = (
            COLOURS.get(cell, "") if title == "STATE" else "" for title, cell in zip(header, row, strict=True)
        )
        drawn.add_row(*map(Text, row, styles))
    console().print(drawn)


def fields(pairs: Iterable[tuple[str, object]]) -> None:
    shown = [(name, value) for name, value in pairs if value not in (None, "")]
    width = max(len(name) for name, _ in shown) + 1
    for name, value in shown:
        say(f"{name + ':':<{width}} {value}")

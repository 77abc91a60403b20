"""Turns a part of a log into the rows that a terminal would have shown.

pyte parses the escape sequences, and keeps the cursor and the colours. The rows are kept here, because pyte's
screen has a fixed size, whereas a log has rows of any length and never scrolls one out of sight.
"""

import codecs
import re
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

import pyte
from pyte import graphics
from pyte.screens import Char
from wcwidth import wcwidth

from dibs.server.engine.pacing import paced
from dibs.server.logs.viewer.schemas import Pieces, RowChange, Span
from dibs.system.home import STREAMS

_HEIGHT = 100
"""How many rows the cursor may move away from the last row."""
_ENDLESS = 2**40
_TAB = 8
_SLICE_BYTES = 2048
_CELL_CHARS = 8
_MOST_PARAMETERS = 32
_MOST_BLANKS, _BLANKS_PER_ROW = 500_000, 100
"""A few bytes can ask for thousands of blank cells or rows, so a page may make only this many."""
_BIDI = "\u202a-\u202e\u2066-\u2069"
_UNSEEN = re.compile(f"[\x00-\x1f\x7f-\x9f{_BIDI}]")
_PICTURED = re.compile(f"[\x00-\x08\x0b-\x1f\x7f-\x9f{_BIDI}]")
_NAMED_COLOURS = {
    name: graphics.FG_BG_256[code % 10 + 8 * (code >= 90)]
    for table in (graphics.FG_ANSI, graphics.FG_AIXTERM, graphics.BG_AIXTERM)
    for code, name in table.items()
    if name != "default"
}
_OBEYED = {
    *("draw", "linefeed", "carriage_return", "backspace", "tab", "select_graphic_rendition"),
    *("cursor_up", "cursor_up1", "cursor_down", "cursor_down1", "cursor_forward", "cursor_back"),
    *("cursor_to_column", "cursor_position", "save_cursor", "restore_cursor"),
    *("erase_in_line", "erase_in_display"),
}


class _NotEmulatedError(Exception):
    """The output would cost too much to emulate, or pyte cannot parse it."""


class _Row:
    def __init__(self) -> None:
        self.cells: list[str] = []
        self.styles: list[Char] = []


class _LogScreen(pyte.Screen):
    """A screen without edges, which notes what has changed since `begin_page`.

    A progress bar on stderr never shares a row with stdout. The order of two pipes is only rough, and a
    pipe's buffer may end within a line, so each would overwrite the other where a terminal would not.
    """

    def __init__(self) -> None:
        self._bottom = self._origin = _HEIGHT
        self._home: int | None = None
        self._rows: dict[int, _Row] = {}
        self._changes: dict[int, tuple[int, int | None]] = {}
        """For each changed row, its first changed cell and the `drop` of its `RowChange`."""
        self._blanks, self._in_page = 0, False
        self.partial_row: int | None = None
        """The row whose columns are unknown, because the whole lead lies within it."""
        self.stream = self._last_writer = ""
        self._in_bar = False
        """Whether stderr is redrawing the cursor's row."""
        super().__init__(1, 1)
        self.columns = self.lines = _ENDLESS
        self.cursor.y, self._home = _HEIGHT, None

    def begin_page(self) -> None:
        self._origin, self._changes, self._in_page = self.cursor.y, {}, True

    @property
    def advance(self) -> int:
        return self.cursor.y - self._origin

    def changes(self) -> Iterator[RowChange]:
        for y, (first, drop) in sorted(self._changes.items()):
            row, spans = self._rows[y], []
            for style, run in groupby(row.styles[first:]):
                end = first + len(list(run))
                spans.append(_span("".join(row.cells[first:end]), style))
                first = end
            yield RowChange(y - self._origin, drop, spans)

    def obey(self, event: str, *arguments: Any, private: bool = False, **_: Any) -> None:
        """Carries out an event of the parser. Like a terminal, it ignores a sequence that is malformed."""
        if event in _OBEYED and not private and len(arguments) <= _MOST_PARAMETERS:
            with suppress(TypeError):
                getattr(self, event)(*arguments)
            self.cursor.y = max(self._bottom - _HEIGHT, min(self.cursor.y, self._bottom + _HEIGHT))

    def _spend(self, blanks: int) -> None:
        self._blanks += blanks
        if self._blanks > _MOST_BLANKS:
            raise _NotEmulatedError

    def _reach(self, y: int) -> None:
        if y > self._bottom:
            self._spend(_BLANKS_PER_ROW * (y - self._bottom))
            self._bottom = y

    def _edit(self, y: int, x: int) -> _Row:
        """Returns a row that is about to change from a column on."""
        self._reach(y)
        row = self._rows.get(y) or self._rows.setdefault(y, _Row())
        first, drop = self._changes.get(y, (len(row.cells), 0))
        if drop is None or (x == 0 and y != self.partial_row):
            self._changes[y] = 0, None
        else:
            self._changes[y] = min(first, x), drop + sum(map(len, row.cells[x:first]))
        return row

    def _put(self, x: int, cells: Sequence[str], style: Char) -> None:
        row = self._edit(self.cursor.y, x)
        if (gap := x - len(row.cells)) > 0:
            self._spend(max(0, gap - _TAB))
            row.cells += " " * gap
            row.styles += [self.default_char] * gap
        row.cells[x : x + len(cells)] = cells
        row.styles[x : x + len(cells)] = [style] * len(cells)

    def draw(self, data: str) -> None:
        if cells := _cells(_UNSEEN.sub("", data)):
            if self._in_bar and self.stream == "stdout" and self.cursor.x:
                self.linefeed()
                self._erase(self.cursor.y, 0)
            self._put(self.cursor.x, cells, self.cursor.attrs)
            self.cursor.x += len(cells)
            self._last_writer = self.stream
            self._in_bar &= self.stream == "stderr"

    def linefeed(self) -> None:
        self._last_writer = ""
        self.carriage_return()
        self._in_bar = False
        self.cursor.y += 1
        self._reach(self.cursor.y)

    def carriage_return(self) -> None:
        if (self._last_writer, self.stream) == ("stdout", "stderr"):
            self.linefeed()
        self.cursor.x, self._in_bar = 0, self.stream == "stderr"
        if self.partial_row is not None and not self._in_page:
            self.partial_row = None
            self._rows.clear()  # What came before may be the end of an escape sequence, and not text.

    def tab(self) -> None:
        self.cursor.x += _TAB - self.cursor.x % _TAB

    def save_cursor(self) -> None:
        self.savepoints.clear()
        super().save_cursor()

    def restore_cursor(self) -> None:
        if self.savepoints:
            super().restore_cursor()
            self.save_cursor()

    def cursor_position(self, line: int | None = None, column: int | None = None) -> None:
        """Counts rows from where the screen was last cleared, or else from below all the output."""
        if self._home is None or self._home < self._bottom - _HEIGHT:
            self._home = self._first_free_row()
        super().cursor_position(self._home + (line or 1), column)

    def _first_free_row(self) -> int:
        return self._bottom + (self._bottom in self._rows)

    def erase_in_line(self, how: int = 0, private: bool = False) -> None:
        if how == 1:
            self._spend(self.cursor.x)
            self._put(0, " " * (self.cursor.x + 1), self.default_char)
        else:
            self._erase(self.cursor.y, self.cursor.x if how == 0 else 0)

    def _erase(self, y: int, x: int) -> None:
        row = self._edit(y, x)
        del row.cells[x:], row.styles[x:]

    def erase_in_display(self, how: int = 0, *args: Any, **kwargs: Any) -> None:
        """Erases below the cursor. Clearing the whole screen keeps the output, and goes on below it."""
        if how == 0:
            self._spend(max(0, self._bottom - self.cursor.y))
            for y in range(self.cursor.y, self._bottom + 1):
                self._erase(y, self.cursor.x if y == self.cursor.y else 0)
        elif how == 2:
            self._home = None
            self.cursor_position()


class _Parser:
    """Feeds one stream to a screen. A character or an escape sequence may span two of the stream's pieces."""

    def __init__(self, screen: _LogScreen) -> None:
        self._screen = screen
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._parser = pyte.Stream(self, strict=False)  # type: ignore[arg-type]
        self._line_ended = False

    def __getattr__(self, event: str) -> Callable[..., None]:
        return partial(self._screen.obey, event)

    def linefeed(self) -> None:
        self._line_ended = True
        self._screen.linefeed()

    def feed(self, data: bytes) -> None:
        *lines, rest = self._decoder.decode(data).split("\n")
        try:
            for line in lines:
                self._line_ended = False
                self._parser.feed(line + "\n")
                if not self._line_ended:  # An unfinished title would otherwise swallow all that follows.
                    self._parser = pyte.Stream(self, strict=False)  # type: ignore[arg-type]
                    self._screen.linefeed()
            self._parser.feed(rest)
        except ValueError:
            raise _NotEmulatedError from None


def _cells(text: str) -> Sequence[str]:
    """Splits text into cells. An empty cell follows a wide character, and an accent joins its letter."""
    if text.isascii() or all(_width(char) == 1 for char in set(text)):
        return text
    cells: list[str] = []
    for char in text:
        if _width(char) < 1 and cells and len(cells[-1]) < _CELL_CHARS:
            cells[-1] += char
        else:
            cells += (char, "") if _width(char) == 2 else char
    return cells


_width = lru_cache(4096)(wcwidth)


def _colour(name: str) -> str | None:
    digits = _NAMED_COLOURS.get(name, name)
    return f"#{digits}" if len(digits) == 6 else None


def _span(text: str, style: Char) -> Span:
    colour, background = _colour(style.fg), _colour(style.bg)
    if style.reverse:
        colour, background = background, colour or "#808080"
    return Span(text, colour, background, style.bold, style.italics, style.underscore, style.strikethrough)


def _slices(pieces: Pieces) -> AsyncIterator[tuple[str, bytes]]:
    return paced(
        (stream, data[first : first + _SLICE_BYTES])
        for stream, data in pieces
        for first in range(0, len(data), _SLICE_BYTES)
    )


async def emulate(lead: Pieces, page: Pieces, from_start: bool) -> tuple[list[RowChange], int] | None:
    """Returns a page's changes and the row on which it ends, or None if the page cannot be emulated.

    The `lead` is some output from just before the page, which restores the colours and the cursor's column.
    `from_start` says that the lead is all the earlier output.
    """
    screen = _LogScreen()
    screen.partial_row = None if from_start else screen.cursor.y
    parsers = {stream: _Parser(screen) for stream in STREAMS}

    async def feed(pieces: Pieces) -> None:
        async for stream, data in _slices(pieces):
            screen.stream = stream
            parsers[stream].feed(data)

    try:
        await feed(lead)
        screen.begin_page()
        await feed(page)
    except _NotEmulatedError:
        return None
    return [change async for change in paced(screen.changes())], screen.advance


def _pictured(text: str) -> str:
    """Makes control characters visible, as `␛` or `\\u202e`. Tabs and newlines stay."""

    def picture(found: re.Match[str]) -> str:
        code = ord(found[0])
        return chr(0x2400 + code) if code < 0x20 else ascii(found[0])[1:-1]

    return _PICTURED.sub(picture, text)


async def show_raw(lead: Pieces, page: Pieces) -> tuple[list[RowChange], int]:
    """Does what `emulate` does, but shows control characters and does not obey them."""
    decoders = {stream: codecs.getincrementaldecoder("utf-8")("backslashreplace") for stream in STREAMS}
    async for stream, data in _slices(lead):
        decoders[stream].decode(data)
    texts = [_pictured(decoders[stream].decode(data)) async for stream, data in _slices(page)]
    lines = "".join(texts).split("\n")
    return [RowChange(row, 0, [Span(line)]) for row, line in enumerate(lines) if line], len(lines) - 1

"""Reads the format strings of squeue and sinfo, and prints rows by them."""

import re
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from dibs.integrations.sbatch import values
from dibs.integrations.slurm.listing.units import natural
from dibs.model.errors import InvalidError, error_context, nearest
from dibs.model.text.escaping import printable, quote_short

T = TypeVar("T")

WIDEST = 10_000
_LONG_WIDTH = 20


class Field(NamedTuple, Generic[T]):
    """One thing that can be printed about a row."""

    names: str
    """The letter for --format, if there is one, and the names for --Format, between spaces."""
    title: str
    value: Callable[[T], object]
    order: Callable[[T], Any] | None = None
    """The key for --sort, if that is not the value."""
    cut: bool = True
    """Whether a value that is too long is cut to the column's width."""


class Column(NamedTuple, Generic[T]):
    field: Field[T]
    width: int | None
    """0 means that the values are not padded, and None that they are padded to the longest."""
    right: bool
    suffix: str

    def cell(self, text: str) -> str:
        if self.width:
            text = text[: self.width] if self.field.cut or text == self.field.title else text
            text = text.rjust(self.width) if self.right else text.ljust(self.width)
        return text + self.suffix


def width(digits: str) -> int:
    if len(digits) > 9 or int(digits or 0) > WIDEST:
        raise InvalidError(f"a field may be at most {WIDEST:,} characters wide")
    return int(digits or 0)


class Layout(Generic[T]):
    """The columns that a format asks for."""

    def __init__(self, fields: Sequence[Field[T]], options: dict[str, str], default: str) -> None:
        """Takes the format from `Format` or `format` in the options, or else from `default`."""
        self._fields = {
            name if len(name) == 1 else name.lower(): one for one in fields for name in one.names.split()
        }
        self.prefix = ""
        self.columns: list[Column[T]] = []
        if options.get("Format"):
            self._read_names(options["Format"])
        elif (text := options.get("format") or default) == "%all":
            self.columns = [Column(one, 0, False, "|" * (one is not fields[-1])) for one in fields]
        else:
            self._read_letters(text)

    def _field(self, name: str, shown: str) -> Field[T]:
        if name not in self._fields:
            hint = nearest(name, (one for one in self._fields if len(one) > 1)) if len(name) > 1 else None
            raise InvalidError(f"dibs does not support the field {quote_short(shown)}", hint)
        return self._fields[name]

    def _read_letters(self, text: str) -> None:
        self.prefix, *parts = text.split("%")
        for part in filter(None, parts):
            match = re.fullmatch(r"(\.?)(#|[0-9]*)(.?)(.*)", part, re.DOTALL)
            assert match
            size = None if match[2] == "#" else width(match[2])
            self.columns.append(Column(self._field(match[3], f"%{match[3]}"), size, bool(match[1]), match[4]))

    def _read_names(self, text: str) -> None:
        for part in filter(None, text.split(",")):
            name, sized, rest = part.partition(":")
            match = re.fullmatch(r"(\.?)([0-9]*)(.*)", rest, re.DOTALL)
            assert match
            field = self._field(name.lower() if len(name) > 1 else "", name)
            self.columns.append(
                Column(field, width(match[2]) if sized else _LONG_WIDTH, bool(match[1]), match[3])
            )

    def sort(self, rows: list[T], keys: str) -> None:
        """Sorts by a list of letters, each of which may follow + or -."""
        for sign, name in reversed(re.findall(r"([-+]?)#?([^,#+-]+)", keys)):
            field = self._field(name if len(name) == 1 else name.lower(), name)
            rows.sort(key=field.order or _by_value(field), reverse=sign == "-")

    def print(self, rows: Iterable[T], header: bool) -> None:
        columns = self.columns
        cells: Iterable[list[str]] = (
            [printable(str(one.field.value(row))) for one in columns] for row in rows
        )
        if any(one.width is None for one in columns):
            cells = list(cells)
            longest = [
                max([len(one.field.title), *(len(row[at]) for row in cells)])
                for at, one in enumerate(columns)
            ]
            columns = [
                one._replace(width=most) if one.width is None else one
                for one, most in zip(columns, longest, strict=True)
            ]
        if header:
            write(self.prefix + "".join(one.cell(one.field.title) for one in columns))
        for row in cells:
            write(self.prefix + "".join(map(Column.cell, columns, row)))


def _by_value(field: Field[T]) -> Callable[[T], Any]:
    return lambda row: natural(str(field.value(row)))


def write(line: str) -> None:
    """Prints a line whose values are escaped already. The user's own format may hold tabs and newlines."""
    encoding = sys.stdout.encoding or "utf-8"
    print(line if line.isascii() else line.encode(encoding, "backslashreplace").decode(encoding))


def repeat(options: dict[str, str], show: Callable[[], None]) -> int:
    """Shows a listing once, or with --iterate until the command is interrupted."""
    with error_context("--iterate"):
        pause_s = min(values.count(options["iterate"]), 10**9) if "iterate" in options else 0
    while True:
        if (pause_s or "long" in options) and "noheader" not in options:
            print(time.strftime("%a %b %d %H:%M:%S %Y"))
        show()
        if not pause_s:
            return 0
        print(flush=True)
        time.sleep(pause_s)


def with_one_format(options: dict[str, str], in_order: list[tuple[str, str]]) -> dict[str, str]:
    """Keeps only the last of --format and --Format, so that an option wins over a variable."""
    given = [(name, value) for name, value in in_order if name.lower() == "format"]
    return {name: value for name, value in options.items() if name.lower() != "format"} | dict(given[-1:])

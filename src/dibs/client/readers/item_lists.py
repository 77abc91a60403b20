"""Reads the list of `--each-line` and the sheet of `--each-row`."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from dibs.model import limits
from dibs.model.errors import InvalidError, error_context
from dibs.model.text.escaping import plural, quote_short
from dibs.system.text_files import read_text, split_lines

_SEPARATORS = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars"}
_SAMPLE_ROWS = 200


def read_lines(path: str) -> list[str]:
    """Each line that is not blank, less any spaces at its end."""
    lines = [line.rstrip(" ") for line in split_lines(read_text(path, limits.LIST_BYTES)) if line.strip()]
    if not lines:
        raise InvalidError(f"{path} has no lines")
    return lines


def read_rows(path: str) -> list[list[str]]:
    """The names of the columns, and then each row that is not blank. Spaces around a cell are dropped."""
    text = read_text(path, limits.LIST_BYTES)
    with error_context(path):
        # Excel reads and writes this first line to say how a file is separated.
        if hint := re.match(r'"?sep=(.)"?[,;\t]*(?=[\r\n])', text, re.IGNORECASE):
            text, separator = text[hint.end() :], hint[1]
        else:
            separator = _separator(text, path)
        return _table(list(_records(text, separator)))


def _records(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the line on which it begins."""
    source = io.StringIO(text, newline=None)
    reader, line = csv.reader(source, delimiter=separator, skipinitialspace=True, strict=True), 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except (csv.Error, ValueError) as error:
        raise InvalidError(f"line {line} cannot be read: {error}", "check its quotes") from None


def _separator(text: str, path: str) -> str:
    """The one that splits the header, and the first rows into as many cells."""
    splitting, even = [], []
    for separator in _SEPARATORS:
        widths: list[int] = []
        with suppress(InvalidError):
            widths.extend(len(row) for _, row in islice(_records(text, separator), _SAMPLE_ROWS))
        if widths and widths[0] > 1:
            splitting.append(separator)
            if len(widths) > 1 and len(set(widths)) == 1:
                even.append(separator)
    candidates = even or splitting
    if "\t" in candidates or (not candidates and path.lower().endswith(".tsv")):
        return "\t"
    if len(candidates) > 1:
        names = " or by ".join(_SEPARATORS[separator] for separator in candidates)
        raise InvalidError(
            f"its cells could be separated by {names}", f"put sep={candidates[0]} on a first line"
        )
    if candidates:
        return candidates[0]
    # One column, unless the rows say otherwise: then the first line is a title, which `_table` reports.
    lines = [line for line in split_lines(text[:65536]) if line.strip()][1:]
    return next((one for one in _SEPARATORS if lines and all(one in line for line in lines[-2:])), ",")


def _table(records: list[tuple[int, list[str]]]) -> list[list[str]]:
    if len(records) < 2:
        raise InvalidError("it needs a line of column names and at least one row")
    (first, header), *rows = records
    named = [column for column, name in enumerate(header) if name]
    names = [header[column] for column in named]
    for name, count in Counter(names).items():
        if count > 1:
            raise InvalidError(f"line {first}: two columns are named {quote_short(name)}")
    table = [names]
    for line, row in rows:
        # An unnamed first column is the index that pandas and R write. Any other must be empty.
        stray = any(
            cell and column and not (column < len(header) and header[column])
            for column, cell in enumerate(row)
        )
        if stray or len(row) <= named[-1]:
            raise InvalidError(
                f"line {line} has {plural(len(row), 'cell')}, "
                f"but line {first} names {plural(len(names), 'column')}",
                "the names must come first, with no title above; quote a cell that holds the separator",
            )
        cells = [row[column] for column in named]
        if cells == names:
            raise InvalidError(f"line {line} repeats the names of the columns", "remove that line")
        table.append(cells)
    return table

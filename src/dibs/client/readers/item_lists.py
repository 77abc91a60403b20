"""Reads the list of `--each-line` and the sheet of `--each-row`."""

import csv
import io
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from dibs.model import limits
from dibs.model.errors import InvalidError, error_context
from dibs.model.text.escaping import pack, plural, quote_short
from dibs.system.text_files import decode, read_bytes, read_text, with_unix_lines

_SEPARATORS = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars"}
_BY_EXTENSION = {".csv": ",", ".tsv": "\t"}
_SAMPLE_ROWS = 200
_SNIFFED_CHARS = 4096


def read_lines(path: str, encoding: str | None = None) -> list[str]:
    """Returns each line that is not blank, without any spaces at its end."""
    content = read_bytes(path, limits.LIST_BYTES)
    text = pack(with_unix_lines(decode(content, path, encoding, keep_bytes=_names_files(content))))
    lines = [line.rstrip(" ") for line in text.split("\n") if line.strip()]
    if not lines:
        raise InvalidError(f"{path} has no lines")
    return lines


def _names_files(content: bytes) -> bool:
    """Whether a line that is not ASCII is, byte for byte, the name of a file, as in the output of `find`.

    A file's name is bytes in no particular encoding. Once converted to UTF-8, it would name no file.
    """
    lines = () if content.isascii() else (line for line in content.splitlines() if not line.isascii())
    return any(map(os.path.lexists, islice(lines, _SAMPLE_ROWS)))


def read_rows(path: str, encoding: str | None = None, separator: str | None = None) -> list[list[str]]:
    """Returns the names of the columns, and then each row that is not blank, with its cells stripped."""
    separator = None if separator is None else _given_separator(separator)
    text = read_text(path, limits.LIST_BYTES, encoding)
    with error_context(path):
        # Excel reads and writes this first line to say how a file is separated.
        if declared := re.match(r'"?sep=(.)"?[,;\t]*(?=\n)', text, re.IGNORECASE):
            text, separator = text[declared.end() :], separator or declared[1]
        table = _table(list(_records(text, separator or _find_separator(text, path))))
    return table if text.isascii() else [[pack(cell) for cell in row] for row in table]


def _given_separator(given: str) -> str:
    separator = "\t" if given in ("tab", "\\t") else given
    if len(separator) != 1 or separator in '"\r\n\0':
        raise InvalidError(
            f"--separator {quote_short(given)} cannot separate cells",
            "give one character other than a quote, such as ';', or the word tab",
        )
    return separator


def _records(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yields each row that is not blank, with the number of the line on which it begins."""
    reader, line = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True), 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except (csv.Error, ValueError) as error:
        raise InvalidError(f"line {line} cannot be read: {error}", "check its quotes") from None


def _find_separator(text: str, path: str) -> str:
    """Takes the separator that the extension names, or else `csv.Sniffer`'s, among those that fit the rows.

    Neither can be trusted unchecked: in much of Europe, Excel saves a `.csv` with semicolons between the
    cells and commas in the numbers.
    """
    widths = {separator: _row_widths(text, separator) for separator in _SEPARATORS}
    splitting = [separator for separator, found in widths.items() if found and found[0] > 1]
    even = [separator for separator in splitting if set(widths[separator][1:]) == {widths[separator][0]}]
    fitting = even or splitting
    named = _BY_EXTENSION.get(os.path.splitext(path)[1].lower())
    # Unlike a comma, a tab is hardly ever part of a column's name.
    if "\t" in fitting or (named == "\t" and not fitting):
        return "\t"
    if len(even) > 1:
        raise InvalidError(
            f"the cells could be separated by {' or by '.join(_SEPARATORS[one] for one in even)}",
            f"give --separator '{even[0]}', or put sep={even[0]} on a first line",
        )
    if named in fitting:
        return named
    if fitting:
        return _sniff(text, fitting) or fitting[0]
    # The sheet has one column, unless its rows have more. Then line 1 is a title, which `_table` reports.
    rows = [line for line in text[:65536].split("\n") if line.strip()][1:][-2:]
    in_each = next((one for one in _SEPARATORS if all(one in row for row in rows)), ",")
    return _sniff("\n".join(rows), in_each) or ","


def _row_widths(text: str, separator: str) -> list[int]:
    """Counts the cells of each of the first rows, as far as the rows can be read."""
    widths: list[int] = []
    with suppress(InvalidError):
        widths.extend(len(row) for _, row in islice(_records(text, separator), _SAMPLE_ROWS))
    return widths


def _sniff(sample: str, separators: Iterable[str]) -> str | None:
    try:
        return csv.Sniffer().sniff(sample[:_SNIFFED_CHARS], "".join(separators)).delimiter
    except csv.Error:
        return None


def _table(records: list[tuple[int, list[str]]]) -> list[list[str]]:
    """Checks that each row has a cell for every named column and no others, and drops unnamed columns."""
    if len(records) < 2:
        raise InvalidError("a sheet needs a line of column names and at least one row")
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
                "the names must come first, with no title above; quote a cell that holds the separator, "
                "or name another with --separator",
            )
        cells = [row[column] for column in named]
        if cells == names:
            raise InvalidError(f"line {line} repeats the names of the columns", "remove that line")
        table.append(cells)
    return table

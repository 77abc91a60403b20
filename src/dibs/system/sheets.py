"""Reads sheets, such as that of `--each-row` and the simulator's traces."""

import csv
import io
import os
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice

from dibs.model import limits
from dibs.model.errors import InvalidError, error_context
from dibs.model.text.escaping import pack, plural, quote_short
from dibs.system.text_files import read_text

TOTALS = ("total", "totals", "grand total")
"""The first cells of a row that probably sums the others."""
_SEPARATORS = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars"}
_BY_EXTENSION = {".csv": ",", ".tsv": "\t"}
_NO_SEPARATOR = "\x1f"
_SAMPLE_ROWS = 200
_SNIFFED_CHARS = 4096
_NUMBER = re.compile(r"[+-]?[.,]?[0-9][0-9.,]*(?:[eE][+-]?[0-9]+)?")
_NO_VALUE = frozenset(("", "-", "na", "n/a", "nan", "none", "null", "inf", "auto", "default"))


def read_rows(
    path: str, encoding: str | None = None, separator: str | None = None, used: Collection[str] = ()
) -> list[list[str]]:
    """Returns the names of the columns, and then each row that is not blank, with its cells stripped.

    `used` has the names of the job's placeholders, which settle what the sheet alone leaves in doubt.
    """
    separator = None if separator is None else _given_separator(separator)
    text = read_text(path, limits.LIST_BYTES, encoding)
    with error_context(path):
        text, separator = _without_preamble(text, separator, used)
        try:
            table = _table(_split(text, separator or _find_separator(text, path)))
        except InvalidError:
            # A first line that the job uses as a column's name is no title, so the sheet has one column.
            if separator or text.lstrip().partition("\n")[0].strip(' "') not in used:
                raise
            table = _table(_split(text, _NO_SEPARATOR))
        table = _from_header(table, used)
    _note_doubts(table, path, used)
    if text.isascii():
        return table
    # An accent may be one character with its letter or, as macOS often saves it, a character of its own.
    spellings = {unicodedata.normalize("NFC", name): name for name in used}
    table[0] = [
        name if name in used else spellings.get(unicodedata.normalize("NFC", name), name) for name in table[0]
    ]
    return [[pack(cell) for cell in row] for row in table]


def numbered_rows(text: str, path: str) -> list[tuple[int, list[str]]]:
    """Returns the names of the columns and then the rows, each with the number of its line in the text."""
    with error_context(path):
        try:
            text, separator = _without_preamble(text, None, ())
            records = _split(text, separator or _find_separator(text, path))
            return [(line, row) for (line, _), row in zip(records, _table(records), strict=True)]
        except InvalidError as error:
            # Only --each-row has the flag --separator.
            hint = error.hint and re.sub(
                r"give --separator '.', or |, or name another with --separator", "", error.hint
            )
            raise InvalidError(error.message, hint) from None


def _without_preamble(text: str, separator: str | None, used: Collection[str]) -> tuple[str, str | None]:
    """Blanks the lines above the names of the columns. Also returns the separator, if that is known."""
    # Excel reads and writes this first line to say how a file is separated.
    if declared := re.match(r'"?sep=(.)"?[,;\t]*(?=\n)', text, re.IGNORECASE):
        text, separator = text[declared.end() :], separator or declared[1]
    return _without_comments(text, separator or _SEPARATORS, used), separator


def _from_header(table: list[list[str]], used: Collection[str]) -> list[list[str]]:
    """Finds the lines above the names that have as many cells as the rows, as any line of one column has."""
    holds_names = (at for at, row in enumerate(table[:_SAMPLE_ROWS]) if any(cell in used for cell in row))
    if not (above := next(holds_names, 0)):
        return table
    if above == len(table) - 1 or not all(row[0].startswith("#") for row in table[:above]):
        names = quote_short(", ".join(table[above]))
        warnings.warn(f"{names} is read as a row; the names of the columns must come first", stacklevel=1)
        return table
    return _table(list(enumerate(table[above:], above + 1)))


def _note_doubts(table: list[list[str]], path: str, used: Collection[str]) -> None:
    first, last = table[0][0], table[-1][0]
    if first.startswith("# ") and first not in used:
        warnings.warn(f"in {path}, {quote_short(first)} names a column, and is no comment", stacklevel=1)
    if len(table[0]) > 1 and last.lower().rstrip(":") in TOTALS:
        warnings.warn(
            f"in {path}, the last row, {quote_short(last)}, is a task like the others", stacklevel=1
        )
    if _looks_like_units(table[1], table[2:_SAMPLE_ROWS]):
        units = quote_short(", ".join(table[1]))
        warnings.warn(f"in {path}, the first row, {units}, looks like units, but is a task", stacklevel=1)


def _looks_like_units(first: list[str], rest: list[list[str]]) -> bool:
    """Whether some columns hold only numbers below the first row, and that row has words in their place."""
    above_numbers = [
        cell.lower()
        for at, cell in enumerate(first)
        if rest and all(_NUMBER.fullmatch(row[at]) for row in rest)
    ]
    return not (any(map(_NUMBER.fullmatch, above_numbers)) or _NO_VALUE.issuperset(above_numbers))


def _without_comments(text: str, separators: Iterable[str], used: Collection[str]) -> str:
    """Blanks the lines that begin with # above the names of the columns, which may begin with # too."""
    if not (top := re.match(r"\s*+((?:#.*\n\s*+)++)(.+)", text)):
        return text
    # The names of the columns are about as many as the cells of the first row.
    widths = {
        one: range(sum(map(bool, row)), len(row) + 1)
        for one in separators
        if len(row := _cells(top[2], one)) > 1
    }

    def names_columns(line: str) -> bool:
        counts = {one: sum(map(bool, _cells(line, one))) for one in widths}
        is_prose = line.startswith(("# ", "##"))
        return line.strip() in used or any(
            count > 1 and (count in widths[one] or not is_prose) for one, count in counts.items()
        )

    start = top.start(1)
    for line in top[1].split("\n")[:-1]:
        if not widths or names_columns(line):
            break
        start += len(line) + 1
    return "\n" * text.count("\n", 0, start) + text[start:]


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in re.sub(r'"[^"]*"', "quoted", line).split(separator)]


def _split(text: str, separator: str) -> list[tuple[int, list[str]]]:
    try:
        records = list(_records(text, separator))
    except InvalidError:
        if separator != "\t" or not _has_literal_quotes(text):
            raise
        records = list(_records(text, separator, quoted=False))
    return _with_row_names(records, text, separator)


def _has_literal_quotes(text: str) -> bool:
    """Whether no cell is in quotes, as with the many programs that write tabs and never quote anything."""
    return not re.search(r'(?:^|\t)"(?:[^"\t]|"")*+"(?=\t|$)', text, re.MULTILINE)


def _with_row_names(
    records: list[tuple[int, list[str]]], text: str, separator: str
) -> list[tuple[int, list[str]]]:
    """Adds an unnamed first column if the sheet is from R's `write.table`, whose header leaves that out.

    A stray separator in each row looks the same, so the first cells must count from 1, or have R's quotes.
    """
    if len(records) < 2 or any(len(row) != len(records[0][1]) + 1 for _, row in records[1:]):
        return records
    (first, header), *rows = records
    lines = text.split("\n")
    quoted = lines[first - 1] == separator.join(f'"{name}"' for name in header) and all(
        lines[line - 1].startswith(f'"{row[0]}"') for line, row in rows
    )
    counted = separator == "\t" and all(row[0] == str(number) for number, (_, row) in enumerate(rows, 1))
    distinct = len({row[0] for _, row in rows}) == len(rows)
    if (quoted or counted) and distinct and any(row[-1] for _, row in rows):
        if not quoted:
            warnings.warn("the first cell of each row is left out, as a row number from R", stacklevel=1)
        return [(first, ["", *header]), *rows]
    return records


def _given_separator(given: str) -> str:
    separator = "\t" if given in ("tab", "\\t") else given
    if len(separator) != 1 or separator in '"\r\n\0':
        raise InvalidError(
            f"--separator {quote_short(given)} cannot separate cells",
            "give one character other than a quote, such as ';', or the word tab",
        )
    return separator


def _records(text: str, separator: str, quoted: bool = True) -> Iterator[tuple[int, list[str]]]:
    """Yields each row that is not blank, with the number of the line on which it begins."""
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    line = 1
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
    if re.match(r'\s*"[^"\n]*"(?: "[^"\n]*")+\n', text):
        return " "  # This is the default of R's write.table.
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

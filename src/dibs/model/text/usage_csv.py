"""Writes a report of usage as CSV, in which a spreadsheet reads every name as text."""

import csv
import io
import re
from collections.abc import Iterable, Mapping
from typing import Any, Final

from dibs.model.text.escaping import printable

HOURS: Final = ("cpu_hours", "gpu_hours", "idle_gpu_hours")
_NOT_TEXT = re.compile(
    r"[\W\d].*|true|false|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[-. ]?\d[-.\d]*", re.I | re.S
)
"""What a spreadsheet may read as a formula, a number, a truth value or a date."""


def usage_csv(by: str, rows: Iterable[Mapping[str, Any]]) -> str:
    """Formats the rows of `/v1/usage/report`. `by` is the title of the column of names."""
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow((by, *HOURS))
    for row in rows:
        writer.writerow((text_cell(row["name"] or ""), *(f"{row[name]:.6f}" for name in HOURS)))
    return text.getvalue()


def text_cell(text: str) -> str:
    """Returns a CSV cell that a spreadsheet keeps as text, by putting an apostrophe first where needed."""
    return "'" * bool(_NOT_TEXT.fullmatch(text := printable(text))) + text

"""Reads a trace, and a list of machines, from sheets. A bare number is in seconds, cores or bytes."""

import re
import warnings
from collections.abc import Callable, Iterator
from datetime import datetime
from decimal import Decimal
from functools import lru_cache
from typing import TypeVar

from dibs.model import limits
from dibs.model.errors import InvalidError, error_context
from dibs.model.records import WorkerInfo
from dibs.model.resources import CPU, MEM, Device, Needs, Shape, parse_shape
from dibs.model.text.escaping import quote_short
from dibs.model.text.units import SECOND, parse_duration, parse_int, parse_size, parse_thousandths
from dibs.sim.workload import MOST_GPUS, MOST_WORKERS, Arrival, Workload, arrival
from dibs.system import sheets
from dibs.system.text_files import read_text

T = TypeVar("T")
Row = dict[str, str]

_JOB_COLUMNS = ("job", "submit", "run", "cpu", "mem", "gpu")
_OPTIONAL_JOB_COLUMNS = ("user", "limit", "queue_timeout")
_MACHINE_COLUMNS = ("name", "cpu", "mem", "gpus")


def parse(text: str, path: str) -> Workload:
    workload = Workload([], [])
    for place, row in _rows(text, path, _JOB_COLUMNS, _OPTIONAL_JOB_COLUMNS):
        with error_context(place):
            workload.add(_arrival(row))
    return workload


def read_machines(path: str, encoding: str | None = None) -> list[WorkerInfo]:
    machines = []
    for place, row in _rows(read_text(path, limits.LIST_BYTES, encoding), path, _MACHINE_COLUMNS):
        with error_context(place):
            total = ((CPU, _required(row, "cpu", _cores)), (MEM, _required(row, "mem", _bytes)))
            gpus = _optional(row, "gpus", lambda text: parse_int(text, most=MOST_GPUS)) or 0
        machines.append(WorkerInfo(row["name"], total, tuple(Device(str(one)) for one in range(gpus))))
    if len(machines) > MOST_WORKERS:
        raise InvalidError(f"{path} has more than {MOST_WORKERS:,} machines")
    return machines


def _rows(
    text: str, path: str, columns: tuple[str, ...], optional: tuple[str, ...] = ()
) -> Iterator[tuple[str, Row]]:
    """Yields each row with its place in the file. The first of `columns` must tell the rows apart."""
    (_, header), *rows = sheets.numbered_rows(text, path)
    names, key = [re.sub(r"[\s-]+", "_", name.lower()) for name in header], columns[0]
    if missing := [name for name in columns if name not in names]:
        hint = f"its first line must name the columns {','.join(columns)}"
        raise InvalidError(f"{path} has no column {', '.join(missing)}", hint)
    if twice := [name for name in columns + optional if names.count(name) > 1]:
        raise InvalidError(f"{path} has two columns named {twice[0]}")
    if unknown := [quote_short(name) for name in names if name not in columns + optional]:
        warnings.warn(f"these columns of {path} are not used: {', '.join(unknown)}", stacklevel=1)
    if (last := rows[-1][1][names.index(key)]).lower().rstrip(":") in sheets.TOTALS:
        warnings.warn(f"in {path}, the last row, {quote_short(last)}, is read like the others", stacklevel=1)
    lines: dict[str, int] = {}
    for line, cells in rows:
        place, row = f"{path}, line {line}", dict(zip(names, cells, strict=True))
        if not row[key]:
            raise InvalidError(f"{place}: {key}: the cell is empty")
        if lines.setdefault(row[key], line) != line:
            raise InvalidError(f"{place}: {key}: {quote_short(row[key])} is also on line {lines[row[key]]}")
        yield place, row


def _arrival(row: Row) -> Arrival | None:
    timeout_ms = _optional(row, "queue_timeout", _duration)
    return arrival(
        row["job"],
        row.get("user", ""),
        _required(row, "submit", _moment),
        _required(row, "run", _duration),
        _shape(row["cpu"], row["mem"], row["gpu"]),
        _optional(row, "limit", _duration),
        # As with --queue-timeout 0, a job that must start at once still gets one scheduling decision.
        None if timeout_ms is None else max(1, timeout_ms),
    )


@lru_cache(maxsize=4096)
def _shape(cpu: str, mem: str, gpu: str) -> Shape:
    row = {"cpu": cpu, "mem": mem, "gpu": gpu}
    cores, size = _required(row, "cpu", _cores), _optional(row, "mem", _bytes) or 0
    gpus = _optional(row, "gpu", lambda text: parse_thousandths(text) and text) or 0
    try:
        return parse_shape(Needs(cpu=f"{cores}m", mem=f"{size}B", gpu=gpus))
    except InvalidError as error:
        raise InvalidError(error.message.removeprefix("--"), error.hint) from None


def _required(row: Row, column: str, parse: Callable[[str], T]) -> T:
    if (value := _optional(row, column, parse)) is None:
        raise InvalidError(f"{column}: the cell is empty")
    return value


def _optional(row: Row, column: str, parse: Callable[[str], T]) -> T | None:
    with error_context(column):
        return parse(_plain(row[column])) if row.get(column) else None


def _plain(cell: str) -> str:
    """Rewrites numbers as programs and spreadsheets save them, such as `1e+05` and `0,5`."""
    if re.fullmatch(r"0,[0-9]+|[0-9]+,(?:[0-9]{1,2}|[0-9]{4,})", cell):
        return cell.replace(",", ".")
    if re.fullmatch(r"[0-9]+(?:[.,][0-9]+)?[eE][-+]?[0-9]{1,2}", cell):
        return f"{Decimal(cell.replace(',', '.')):f}"
    return cell


def _with_unit(text: str, unit: str) -> str:
    return text + unit if re.fullmatch(r"[0-9.,_\s]+", text) else text


def _cores(text: str) -> int:
    if not (cores := parse_thousandths(text)):
        raise InvalidError("must be more than 0")
    return cores


def _bytes(text: str) -> int:
    return parse_size(_with_unit(text, "B"))


def _duration(text: str) -> int:
    return parse_duration(_with_unit(text, "s"))


def _moment(text: str) -> int:
    """Parses the time since the trace began, or a date and time in the form of ISO 8601."""
    if not re.match(r"[0-9]{1,4}[-/.][0-9]{1,2}[-/.][0-9]", text):
        return _duration(text)
    try:
        moment = round(datetime.fromisoformat(text).timestamp() * SECOND)
    except (ValueError, OverflowError):
        moment = -1
    if moment < 0:
        raise InvalidError(f"{quote_short(text)} is not a time", "write seconds, or 2026-03-01 14:00:00")
    return moment

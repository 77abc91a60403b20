"""Reads traces in the Standard Workload Format of the Parallel Workloads Archive."""

import re
from math import isfinite

from dibs.model.errors import InvalidError, error_context
from dibs.model.records import WorkerInfo
from dibs.model.resources import CPU, Shape
from dibs.model.text.escaping import quote_short
from dibs.model.text.units import SECOND, WHOLE
from dibs.sim.workload import Arrival, Workload, arrival

_FIELDS = 18
_HEADER = re.compile(r";\s*(MaxProcs|MaxNodes)\s*:\s*([0-9]{1,9})\b", re.IGNORECASE)


def parse(text: str, path: str) -> Workload:
    """Parses a trace. The workload has no worker if the header gives no size."""
    workload = Workload([], [])
    sizes: dict[str, int] = {}
    for number, line in enumerate(text.split("\n"), 1):
        line = line.strip()
        if header := _HEADER.match(line):
            sizes[header[1].lower()] = int(header[2])
        elif line and not line.startswith(";"):
            with error_context(f"{path}, line {number}"):
                workload.add(_arrival(line.partition(";")[0].split()))
    if cpus := sizes.get("maxprocs") or sizes.get("maxnodes"):
        workload.machines.append(WorkerInfo("trace", ((CPU, cpus * WHOLE),)))
    return workload


def _arrival(fields: list[str]) -> Arrival | None:
    if len(fields) < _FIELDS:
        raise InvalidError(f"it has {len(fields)} of the {_FIELDS} fields of an SWF line")
    _, submit_s, run_s, allocated, requested, limit_s, user = (
        _number(fields, n) for n in (1, 2, 4, 5, 8, 9, 12)
    )
    if submit_s < 0:
        raise InvalidError("its submit time is unknown or negative")
    cpu = round((requested if requested > 0 else allocated) * WHOLE)
    if cpu <= 0:
        return None
    limit_ms = max(1, round(limit_s * SECOND)) if limit_s > 0 else None
    shape = Shape(((CPU, cpu),))
    return arrival(fields[0], f"{user:.0f}", round(submit_s * SECOND), round(run_s * SECOND), shape, limit_ms)


def _number(fields: list[str], field: int) -> float:
    try:
        value = float(fields[field - 1])
    except ValueError:
        raise InvalidError(f"field {field} is {quote_short(fields[field - 1])}, not a number") from None
    if not isfinite(value) or abs(value) > 1e12:
        raise InvalidError(f"field {field} is {quote_short(fields[field - 1])}, which is out of range")
    return value

"""Reads traces in the Standard Workload Format of the Parallel Workloads Archive."""

import gzip
import io
import re
import zlib
from math import isfinite

from dibs.model import limits
from dibs.model.errors import InvalidError, error_context
from dibs.model.records import SchedulingSpec, WorkerInfo
from dibs.model.resources import CPU, Shape
from dibs.model.text.escaping import quote_short
from dibs.model.text.units import SECOND, WHOLE
from dibs.sim.workload import Arrival, Workload
from dibs.system.text_files import decode, read_bytes, with_unix_lines

_FIELDS = 18
_HEADER = re.compile(r";\s*(MaxProcs|MaxNodes)\s*:\s*([0-9]{1,9})\b", re.IGNORECASE)


def read(path: str, encoding: str | None = None) -> Workload:
    """Reads a trace, which may be gzipped. The workload has no worker if the header gives no size."""
    workload = Workload([], [])
    sizes: dict[str, int] = {}
    for number, line in enumerate(_text(path, encoding).split("\n"), 1):
        line = line.strip()
        if header := _HEADER.match(line):
            sizes[header[1].lower()] = int(header[2])
        elif line and not line.startswith(";"):
            with error_context(f"{path}, line {number}"):
                arrival = _arrival(line.partition(";")[0].split())
            if arrival:
                workload.arrivals.append(arrival)
            else:
                workload.skipped += 1
    if cpus := sizes.get("maxprocs") or sizes.get("maxnodes"):
        workload.machines.append(WorkerInfo("trace", ((CPU, cpus * WHOLE),)))
    return workload


def _text(path: str, encoding: str | None) -> str:
    content = read_bytes(path, limits.TRACE_BYTES)
    if content.startswith(b"\x1f\x8b"):
        try:
            with gzip.GzipFile(fileobj=io.BytesIO(content)) as unzipped:
                content = unzipped.read(limits.TRACE_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise InvalidError(f"{path} is a damaged gzip file: {error}") from None
        if len(content) > limits.TRACE_BYTES:
            raise InvalidError(f"{path} unpacks to more than {limits.TRACE_BYTES >> 20} MiB")
    return with_unix_lines(decode(content, path, encoding))


def _arrival(fields: list[str]) -> Arrival | None:
    if len(fields) < _FIELDS:
        raise InvalidError(f"it has {len(fields)} of the {_FIELDS} fields of an SWF line")
    _, submit_s, run_s, allocated, requested, limit_s, user = (
        _number(fields, n) for n in (1, 2, 4, 5, 8, 9, 12)
    )
    if submit_s < 0:
        raise InvalidError("its submit time is unknown or negative")
    cpu = round((requested if requested > 0 else allocated) * WHOLE)
    run_ms = round(run_s * SECOND)
    if run_ms <= 0 or cpu <= 0:
        return None
    limit_ms = max(1, round(limit_s * SECOND)) if limit_s > 0 else None
    spec = SchedulingSpec(f"{user:.0f}", Shape(((CPU, cpu),)), grace_ms=0, lost_retries=0, limit_ms=limit_ms)
    return Arrival(fields[0], round(submit_s * SECOND), min(run_ms, limit_ms or run_ms), spec)


def _number(fields: list[str], field: int) -> float:
    try:
        value = float(fields[field - 1])
    except ValueError:
        raise InvalidError(f"field {field} is {quote_short(fields[field - 1])}, not a number") from None
    if not isfinite(value) or abs(value) > 1e12:
        raise InvalidError(f"field {field} is {quote_short(fields[field - 1])}, which is out of range")
    return value

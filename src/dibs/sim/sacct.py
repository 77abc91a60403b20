"""Reads the output of Slurm's `sacct --parsable2`, which has bars between its fields and no quotes."""

import re
from collections.abc import Callable
from datetime import datetime

from dibs.model import limits
from dibs.model.errors import InvalidError, error_context
from dibs.model.resources import Needs, Shape, parse_shape
from dibs.model.text.escaping import plural, quote_short
from dibs.model.text.units import MINUTE, SECOND, WHOLE, parse_duration, parse_int, parse_size
from dibs.sim.workload import Arrival, Workload, arrival

Row = dict[str, str]
"""A line's fields, by their names in lower case."""

_HINT = "run sacct --parsable2 --format JobID,User,Submit,Eligible,End,Elapsed,Timelimit,AllocTRES"
_CPU_FIELDS = ("AllocCPUS", "NCPUS", "ReqCPUS")
_NO_VALUE = ("", "unknown", "none", "unlimited", "partition_limit", "invalid")
_NOT_ENDED = ("PENDING", "RUNNING", "SUSPENDED")


def parse(text: str, path: str) -> Workload:
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1)]
    (_, header), *rows = [(number, line) for number, line in lines if line.strip("| ") and line[0] != "#"]
    names = [name.strip() for name in header.lower().split("|")]
    _check_fields(set(names), path)
    workload, seen = Workload([], []), set[tuple[str, str]]()
    for number, line in rows:
        if line == header:  # The outputs for several periods were joined.
            continue
        with error_context(f"{path}, line {number}"):
            if len(fields := line.split("|")) != len(names):
                raise InvalidError(
                    f"it has {plural(len(fields), 'field')}, but the header names {len(names)}",
                    "leave out the fields that may hold a bar, such as JobName",
                )
            row = dict(zip(names, map(str.strip, fields), strict=True))
            job = row.get("jobid") or row.get("jobidraw", "")
            # A step, such as 12.batch, is part of its job. A job that was requeued has a new submit time.
            if "." not in job and (job, row["submit"]) not in seen:
                if found := _arrival(job, row):
                    seen.add((job, row["submit"]))
                workload.add(found)
    return workload


def _check_fields(names: set[str], path: str) -> None:
    if len(names) == 1:
        raise InvalidError(f"{path} has no bars between its fields", _HINT)
    present = {
        "Submit": "submit" in names,
        "Elapsed": names & {"elapsed", "elapsedraw"} or names >= {"start", "end"},
        "AllocTRES": names & {"alloctres", "reqtres", *map(str.lower, _CPU_FIELDS)},
    }
    if missing := [name for name, found in present.items() if not found]:
        raise InvalidError(f"{path} has no field {', '.join(missing)}", _HINT)


def _arrival(job: str, row: Row) -> Arrival | None:
    """Returns None for a job that never started or has not ended, since its run time is unknown."""
    start, end = _field(row, _moment, "Start"), _field(row, _moment, "End")
    if ("start" in row and start is None) or ("end" in row and end is None):
        return None
    run_ms = _field(row, lambda text: parse_int(text) * SECOND, "ElapsedRaw")
    run_ms = _field(row, _elapsed, "Elapsed") if run_ms is None else run_ms
    if run_ms is None and start is not None and end is not None:
        run_ms = end - start
    if not run_ms or row.get("state", "").startswith(_NOT_ENDED):
        return None
    if (submitted_at := _field(row, _moment, "Eligible", "Submit")) is None:
        raise InvalidError("its submit time is unknown")
    limit_ms = _field(row, _elapsed, "Timelimit")
    limit_ms = limit_ms or _field(row, lambda text: parse_int(text) * MINUTE, "TimelimitRaw")
    shape, nodes = _needs(row)
    return arrival(
        job, row.get("user") or row.get("uid", ""), submitted_at, run_ms, shape, limit_ms, nodes=nodes
    )


def _needs(row: Row) -> tuple[Shape, int]:
    """Returns the equal part of its resources that the job needs on each node, and its count of nodes."""
    pairs = (one.partition("=") for one in (row.get("alloctres") or row.get("reqtres", "")).split(","))
    row = row | {name: amount for name, _, amount in pairs if name}
    nodes = (
        _field(row, lambda text: parse_int(text, 1, limits.ARRAY_TASKS), "node", "NNodes", "AllocNodes") or 1
    )
    if not (cpus := _field(row, parse_int, "cpu", *_CPU_FIELDS)):
        raise InvalidError("the job ran, but its count of CPUs is missing", _HINT)
    # A site may count all GPUs, those of each type, or both.
    gpus = _field(row, parse_int, "gres/gpu") or sum(
        _field(row, parse_int, name) or 0 for name in row if name.startswith("gres/gpu:")
    )
    mem_bytes = _field(row, lambda text: _memory(text, cpus, nodes), "mem", "ReqMem") or 0
    needs = Needs(cpu=f"{-(-cpus * WHOLE // nodes)}m", mem=f"{mem_bytes // nodes}B", gpu=-(-gpus // nodes))
    return parse_shape(needs), nodes


def _field(row: Row, parse: Callable[[str], int], *names: str) -> int | None:
    """Parses the first of these fields that has a value."""
    for name in names:
        if (text := row.get(name.lower(), "")).lower() not in _NO_VALUE:
            with error_context(name):
                return parse(text)
    return None


def _moment(text: str) -> int:
    """Parses a time, which sacct gives in the local zone, or in seconds under SLURM_TIME_FORMAT=%s."""
    try:
        if re.fullmatch(r"[0-9]{1,11}", text):
            return int(text) * SECOND
        return max(0, round(datetime.fromisoformat(text).timestamp() * SECOND))
    except (ValueError, OverflowError):
        raise InvalidError(
            f"{quote_short(text)} is not a time", "unset SLURM_TIME_FORMAT for sacct"
        ) from None


def _elapsed(text: str) -> int:
    return parse_duration(f"0:{text}" if re.fullmatch(r"[0-9]+:[0-9.]+", text) else text)


def _memory(text: str, cpus: int, nodes: int) -> int:
    """Parses a job's whole memory. Older versions of Slurm add `c` for each CPU, or `n` for each node."""
    if not (match := re.fullmatch(r"([0-9.]+)([KMGTP]?)([cn?]?)", text)):
        raise InvalidError(f"{quote_short(text)} is not a size")
    return parse_size(match[1] + (match[2] or "M")) * {"c": cpus, "n": nodes}.get(match[3], 1)

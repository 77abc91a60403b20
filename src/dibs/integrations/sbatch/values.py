"""Parses the values of sbatch's options, which have Slurm's own units and forms."""

import re
import signal
from itertools import pairwise
from typing import NamedTuple

from dibs.model import limits
from dibs.model.errors import InvalidError
from dibs.model.jobs import ids as job_ids
from dibs.model.text.escaping import printable, quote_short

INDICES = 10_000_000
"""An array's indices stay below this. Under a server of 0.1.0, SLURM_JOB_ID holds a job's id and an index."""
_NUMBER = "[0-9]{1,15}"
_HOSTS = 100_000
_DEPENDENCIES = {
    "afterok": "after",
    "afternotok": "after_failure",
    "afterany": "after_any",
    "aftercorr": "after_each",
    "singleton": "singleton",
}


def count(text: str, least: int = 1) -> int:
    match = re.fullmatch(rf"\+?({_NUMBER})([kmgtp]?)", text.strip(), re.IGNORECASE)
    if not match:
        raise InvalidError(f"{quote_short(text)} is not a whole number")
    number = int(match[1]) << 10 * " kmgtp".index(match[2].lower() or " ")
    if number < least:
        raise InvalidError(f"must be at least {least}")
    return number


def job_name(text: str) -> str:
    """Returns the name under which dibs keeps a job that Slurm would call `text`."""
    return printable(text)[: limits.NAME_CHARS]


def integer(text: str) -> int:
    if not re.fullmatch(rf"[-+]?{_NUMBER}", text):
        raise InvalidError(f"{quote_short(text)} is not a whole number")
    return int(text)


def mebibytes(text: str) -> int:
    """Parses a size into MiB. As in Slurm, every unit is binary, even GB."""
    match = re.fullmatch(rf"({_NUMBER})(?:([kmgt])b?)?", text, re.IGNORECASE)
    if not match:
        raise InvalidError(f"{quote_short(text)} is not a size", "write a whole number with K, M, G or T")
    return -(-(int(match[1]) << 10 * "kmgt".index((match[2] or "m").lower())) // 1024)


def minutes(text: str) -> int | None:
    """Parses a time limit into minutes, rounding seconds up. None means no limit."""
    if text.lower() in ("-1", "infinite", "unlimited"):
        return None
    match = re.fullmatch(rf"(?:({_NUMBER})-)?({_NUMBER}(?::{_NUMBER}){{0,2}})", text)
    if not match:
        raise InvalidError(
            f"{quote_short(text)} is not a time", "write 90 for minutes, 1:30:00 or 2-12:00:00"
        )
    parts = [int(part) for part in match[2].split(":")]
    hours, whole, seconds = [*(parts if match[1] or len(parts) == 3 else [0, *parts]), 0, 0][:3]
    return int(match[1] or 0) * 1440 + hours * 60 + whole + -(-seconds // 60) or None


class Array(NamedTuple):
    ranges: list[range]
    max_running: int | None

    def __str__(self) -> str:
        return ",".join(f"{part[0]}-{part[-1]}:{part.step}" for part in self.ranges)


def array(text: str) -> Array:
    listed, capped, cap = text.partition("%")
    parts = listed.removeprefix("[").removesuffix("]").removesuffix(",").split(",")
    ranges = [range(*bounds) for part in parts for bounds in job_ids.parse_array(part)]
    ranges.sort(key=lambda part: part.start)
    if max(part[-1] for part in ranges) >= INDICES:
        raise InvalidError(f"indices must be below {INDICES:,}")
    if any(after.start <= before[-1] for before, after in pairwise(ranges)):
        # Slurm treats the indices as a set, so the parts may overlap or interleave.
        if sum(map(len, ranges)) > limits.ARRAY_PARTS:
            raise InvalidError("its ranges overlap")
        ranges = [range(index, index + 1) for index in sorted({one for part in ranges for one in part})]
    return Array(ranges, (count(cap, least=0) or None) if capped else None)


class GpuCount(NamedTuple):
    number: int
    model: str | None = None


def gpus(text: str) -> GpuCount:
    """Parses a request for GPUs: `2`, `a100:2` or `a100`."""
    if "," in text:
        raise InvalidError("dibs does not support several models of GPU in one job")
    model, _, number = text.rpartition(":")
    if not model and re.fullmatch(r"[\w.-]*[A-Za-z][\w.-]*", number):
        return GpuCount(1, number)
    return GpuCount(count(number, least=0), model or None)


def gres(text: str) -> tuple[GpuCount | None, dict[str, int]]:
    """Parses `--gres` into the GPUs, and the counts of the other resources by name."""
    found, others = None, {}
    for entry in text.split(",") if text.lower() not in ("", "none") else ():
        name, _, rest = re.sub("^gres[:/]", "", entry).partition(":")
        if name == "gpu":
            if found:
                raise InvalidError("dibs does not support several models of GPU in one job")
            found = gpus(rest or "1")
        elif ":" in rest:
            raise InvalidError(f"dibs does not support types of {quote_short(name)}, only of GPUs")
        else:
            others[name] = count(rest or "1", least=0)
    return found, others


def licences(text: str) -> dict[str, int]:
    if "|" in text:
        raise InvalidError("dibs does not support a choice of licences")
    entries = (entry.partition(":") for entry in re.split("[,;]", text) if entry)
    return {name.partition("@")[0]: count(number or "1") for name, _, number in entries}


def hosts(text: str) -> list[str]:
    """Expands a host list such as `gpu[01-03,7],atlas`."""
    found: list[str] = []
    if not re.fullmatch(r"(?:[^][]|\[[0-9,-]+\])*", text):
        raise InvalidError(f"{quote_short(text)} is not a list of hosts")
    for entry in re.findall(r"(?:[^][,\s]|\[.*?\])+", text):
        names = [""]
        for place, piece in enumerate(re.split(r"[][]", entry)):
            endings = _numbered(piece) if place % 2 else [piece]
            if len(found) + len(names) * len(endings) > _HOSTS:
                raise InvalidError(f"it names more than {_HOSTS:,} hosts")
            names = [name + ending for name in names for ending in endings]
        found += names
    return list(dict.fromkeys(found))


def _numbered(text: str) -> list[str]:
    found: list[str] = []
    for part in text.split(","):
        match = re.fullmatch(rf"({_NUMBER})(?:-({_NUMBER}))?", part)
        numbers = range(int(match[1]), int(match[2] or match[1]) + 1) if match else ()
        if not match or not 0 < len(numbers) <= _HOSTS - len(found):
            raise InvalidError(f"{quote_short(part)} is not a range of hosts, or is too long")
        found += (str(number).zfill(len(match[1])) for number in numbers)
    return found


class Signal(NamedTuple):
    number: int
    lead_s: int
    to_script: bool


def warning(text: str) -> Signal:
    match = re.fullmatch(r"(?:([BR]{1,2}):)?(?:SIG)?(\w{1,10})(?:@([0-9]{1,5}))?", text.upper())
    if not match:
        raise InvalidError(f"{quote_short(text)} is not a signal and a number of seconds", "write B:USR1@60")
    return Signal(signal_number(match[2]), int(match[3] or 60), "B" in (match[1] or ""))


def signal_number(name: str) -> int:
    for one in signal.Signals:
        if name.strip().upper().removeprefix("SIG") in (one.name.removeprefix("SIG"), str(one.value)):
            return one.value
    raise InvalidError(f"there is no signal {quote_short(name)}")


def dependencies(text: str) -> dict[str, list[str]]:
    """Parses `--dependency` into job ids by dibs option. The key `singleton`, if asked for, has no ids."""
    if "?" in text:
        raise InvalidError("dibs does not support ?, for any one of several")
    found: dict[str, list[str]] = {}
    kind = "afterany"
    for entry in filter(None, text.split(",")):
        kind, *ids = f"{kind}:{entry}".split(":") if entry[0].isdigit() else entry.lower().split(":")
        if kind not in _DEPENDENCIES:
            raise InvalidError(
                f"dibs does not support {quote_short(kind)}", f"it has {', '.join(_DEPENDENCIES)}"
            )
        if (kind == "singleton") == bool(ids):
            raise InvalidError(f"{quote_short(entry)} is not a dependency", "write afterok:12, or singleton")
        named = (one.removesuffix("_*").replace("_", ".") for one in ids)
        found.setdefault(_DEPENDENCIES[kind], []).extend(named)
    return found


def tres_per_task(text: str) -> dict[str, str]:
    """Rewrites `cpu=4,gres/gpu:a100=1` as the values of --cpus-per-task and --gpus-per-task."""
    found = {}
    for entry in filter(None, text.split(",")):
        match = re.fullmatch(r"(cpu|gres[/:]gpu)[:=](.+)", entry)
        if not match:
            raise InvalidError(
                f"dibs does not support {quote_short(entry)} for each task", "write cpu=4,gres/gpu=1"
            )
        found["cpus-per-task" if match[1] == "cpu" else "gpus-per-task"] = match[2].replace("=", ":")
    return found


def tres_bind(text: str) -> dict[str, str]:
    """Rewrites `gres/gpu:single:1` as the value of --gpu-bind. dibs binds no other resource to tasks."""
    match = re.search(r"(?:^|\+)(?:gres[/:])?gpu:([^+]+)", text)
    return {"gpu-bind": match[1]} if match else {}


def whole_nodes(text: str) -> bool:
    """Whether this value of `--exclusive` asks for whole nodes, and not for nodes free of other users."""
    if text.lower() not in ("", "exclusive", "topo", "user", "mcs", "oversubscribe"):
        raise InvalidError(f"{quote_short(text)} is not user, mcs or topo")
    return text.lower() in ("", "exclusive", "topo")

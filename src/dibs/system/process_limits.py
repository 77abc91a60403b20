"""The niceness and soft limits (`ulimit`) that a job takes from its submitter.

They travel in a variable of the submitter's environment, because a server of any version accepts that.
"""

from __future__ import annotations

import os
import re
import resource
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING

from dibs.model.errors import InvalidError
from dibs.model.text.escaping import quote_short

if TYPE_CHECKING:  # Every command imports this module, and must start without msgspec.
    from dibs.model.resources import Limits

VARIABLE = "DIBS_ULIMITS"
NICE = "nice"
UNLIMITED = 2**63 - 1
RESOURCES = {
    "as": resource.RLIMIT_AS,
    "core": resource.RLIMIT_CORE,
    "cpu": resource.RLIMIT_CPU,
    "data": resource.RLIMIT_DATA,
    "fsize": resource.RLIMIT_FSIZE,
    "memlock": resource.RLIMIT_MEMLOCK,
    "nofile": resource.RLIMIT_NOFILE,
    "nproc": resource.RLIMIT_NPROC,
    "stack": resource.RLIMIT_STACK,
}
OF_THE_MACHINE = ("memlock", "nproc")
"""The limits that depend on a machine's size and hardware. A job on another machine takes its worker's."""

_MAX_CHARS = 1000
_ENOUGH_OPEN_FILES, _MAX_OPEN_FILES = 2**16, 2**20
_USUAL_STACK_BYTES = 8 * 2**20
_ULIMIT_FLAGS = dict(zip(RESOURCES, ("-v", "-c", "-t", "-d", "-f", "-l", "-n", "-u", "-s"), strict=True))
_NOT_IN_KIB = ("cpu", "nofile", "nproc")
"""The limits that bash does not give in KiB."""


def get(name: str) -> tuple[int, int]:
    """Returns this process's soft and hard limit."""
    soft, hard = (UNLIMITED if n < 0 else min(n, UNLIMITED) for n in resource.getrlimit(RESOURCES[name]))
    return soft, hard


def put(name: str, soft: int, hard: int) -> None:
    soft, hard = (resource.RLIM_INFINITY if n == UNLIMITED else n for n in (soft, hard))
    resource.setrlimit(RESOURCES[name], (soft, hard))


def describe_own() -> str:
    """Returns this process's limits as the value of `VARIABLE`, such as `nice=0 as=unlimited core=0`."""
    values = {NICE: os.getpriority(os.PRIO_PROCESS, 0)} | {name: get(name)[0] for name in RESOURCES}
    return as_text(values.items())


def as_text(limits: Iterable[tuple[str, int]]) -> str:
    return " ".join(f"{name}={'unlimited' if n == UNLIMITED else n}" for name, n in limits)


@lru_cache(32)
def parse(text: str) -> Limits:
    """Parses the value of `VARIABLE`. A name that only a later version knows is ignored."""
    if len(text) > _MAX_CHARS:
        raise InvalidError(f"{VARIABLE} has more than {_MAX_CHARS:,} characters")
    limits = {}
    for word in text.split():
        name, _, value = word.partition("=")
        form = r"-?1?[0-9]|-20" if name == NICE else r"[0-9]{1,19}|unlimited"
        if not re.fullmatch(form, value):
            raise InvalidError(
                f"{VARIABLE}: {quote_short(word)} is not a limit", "write nice=5 stack=unlimited"
            )
        if name == NICE or name in RESOURCES:
            limits[name] = UNLIMITED if value == "unlimited" else min(int(value), UNLIMITED)
    return tuple(limits.items())


def lift() -> None:
    """Lifts the limits that a server or a worker inherited from its starter, as far as the system allows."""
    import psutil

    for name in RESOURCES.keys() - set(OF_THE_MACHINE):
        soft, hard = get(name)
        with suppress(ValueError, OSError):
            put(name, soft, max(hard, _MAX_OPEN_FILES) if name == "nofile" else UNLIMITED)
    for name in RESOURCES.keys() - {"core"}:
        soft, hard = get(name)
        wanted = {"nofile": _MAX_OPEN_FILES, "stack": _USUAL_STACK_BYTES}.get(name, UNLIMITED)
        with suppress(ValueError, OSError):
            put(name, max(soft, min(wanted, hard)), hard)
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, 0)
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    with suppress(OSError, psutil.Error):
        psutil.Process().ionice(psutil.IOPRIO_CLASS_NONE)
    with suppress(OSError), open("/proc/self/oom_score_adj", "r+b", buffering=0) as file:
        if int(file.read()) > 0:
            os.pwrite(file.fileno(), b"0", 0)


def unpin() -> None:
    """Lets this process use every CPU, except in a Slurm job, where only the affinity may mark its share."""
    if "SLURM_JOB_ID" not in os.environ:
        with suppress(OSError):
            os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))


def ceilings(built_in: bool) -> Limits:
    """Returns the limits that this process cannot lift for its children: its niceness and its hard limits."""
    nice, hard = (
        os.getpriority(os.PRIO_PROCESS, 0),
        {name: get(name)[1] for name in _ULIMIT_FLAGS if built_in or name not in OF_THE_MACHINE},
    )
    found = [
        (name, n) for name, n in hard.items() if n < (_ENOUGH_OPEN_FILES if name == "nofile" else UNLIMITED)
    ]
    return (*([(NICE, nice)] if nice > 0 else []), *found)


def unmet(wanted: Mapping[str, int], worker_limits: Limits) -> str:
    """Describes the worker's limits that deny a job what it wants, as in `ulimit -n 1024`. Empty if none."""
    return ", ".join(
        f"nice {n}"
        if name == NICE
        else f"ulimit {_ULIMIT_FLAGS[name]} {n if name in _NOT_IN_KIB else n >> 10}"
        for name, n in worker_limits
        if name in wanted
        and (wanted[name] < n if name == NICE else name in _ULIMIT_FLAGS and wanted[name] > n)
    )

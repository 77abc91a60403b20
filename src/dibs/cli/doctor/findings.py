"""The findings that the checks of `dibs doctor` report."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from dibs.model.errors import DibsError
from dibs.model.text.units import format_size

CHECKS = (
    "settings",
    "store",
    "sockets",
    "disk",
    "clocks",
    "nats",
    "workers",
    "jobs",
    "peers",
    "gpus",
    "enforce",
    "versions",
)
_FULL_BYTES, _LOW_BYTES = 16 * 2**20, 2**30


class Finding(NamedTuple):
    check: str
    level: Literal["ok", "warning", "problem"]
    message: str
    remedy: str | None = None


def ok(check: str, message: str) -> Finding:
    return Finding(check, "ok", message)


def warning(check: str, message: str, remedy: str) -> Finding:
    return Finding(check, "warning", message, remedy)


def problem(check: str, message: str, remedy: str) -> Finding:
    return Finding(check, "problem", message, remedy)


def guarded(check: str, findings: Iterable[Finding], remedy: str) -> Iterator[Finding]:
    """Turns an error in one check into a finding, so that the other checks go on.

    `remedy` is used if the error has no hint of its own.
    """
    try:
        yield from findings
    except DibsError as error:
        yield problem(check, error.message, error.hint or remedy)
    except OSError as error:
        yield problem(check, str(error), remedy)


def space(where: str, free_bytes: int) -> Finding:
    message = f"{format_size(free_bytes)} is free {where}"
    remedy = "free some space there; dibs prune deletes ended jobs with their logs and files"
    if free_bytes < _LOW_BYTES:
        return (problem if free_bytes < _FULL_BYTES else warning)("disk", f"only {message}", remedy)
    return ok("disk", message)

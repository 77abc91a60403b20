"""A mark notes who cancelled, held or limited some tasks of a job, and why."""

from enum import StrEnum

from msgspec import Struct

from dibs.model.text.units import format_duration

Positions = tuple[int, int]
"""The tasks at the positions [first, end) of a job."""


class MarkKind(StrEnum):
    CANCEL = "cancel"
    HOLD = "hold"
    TIME = "time"
    PRIORITY = "priority"


class Mark(Struct, frozen=True, omit_defaults=True):
    kind: MarkKind
    by: str
    at: int
    binding: bool = False
    """Whether an admin did this to another user's job. The owner can then not replace the mark."""
    reason: str | None = None
    value: int = 0
    """The priority, or the time limit in milliseconds."""

    @property
    def verb(self) -> str:
        if self.kind is MarkKind.TIME:
            return f"given the time limit {format_duration(self.value)}"
        if self.kind is MarkKind.PRIORITY:
            return f"given the priority {self.value}"
        return "cancelled" if self.kind is MarkKind.CANCEL else "held"

    def __str__(self) -> str:
        return attributed(self.verb, self.by, self.reason)


def attributed(verb: str, by: str, reason: str | None = None) -> str:
    """Says who did something and why, as in `held by ada: the disk is full`."""
    return f"{verb} by {by}" + (f": {reason}" if reason else "")

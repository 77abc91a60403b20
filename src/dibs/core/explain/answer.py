"""Defines the answer that `dibs why` gives for a waiting task."""

from msgspec import Struct, field

from dibs.core.workers.worker import ActiveAttempt

_MOST_BLOCKERS = 100


class Why(Struct):
    """The reasons why a task waits. `short` is the first of them in a few words, for job lists."""

    short: str = ""
    reasons: list[str] = field(default_factory=list)
    blocked_by: list[int] = field(default_factory=list)
    estimated_start: int | None = None
    hints: list[str] = field(default_factory=list)

    def add(
        self, short: str, reason: str, blockers: list[int] | None = None, hint: str | None = None
    ) -> None:
        self.short = self.short or short
        self.reasons.append(reason)
        self.blocked_by = list(dict.fromkeys(self.blocked_by + (blockers or [])))[:_MOST_BLOCKERS]
        if hint and hint not in self.hints:
            self.hints.append(hint)


def job_ids(runs: list[ActiveAttempt]) -> list[int]:
    return sorted({run.task_range.job for run in runs})

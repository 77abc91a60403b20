"""Defines the answer that `dibs why` gives for a waiting task."""

from collections.abc import Iterable, Iterator

from msgspec import Struct, field

from dibs.core.workers.active_attempt import ActiveAttempt

_MOST_BLOCKERS = 100


class Why(Struct):
    """The reasons why a task waits. `short` is the first of them in a few words, for job lists."""

    short: str = ""
    reasons: list[str] = field(default_factory=list)
    blocked_by: list[int] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)
    start: int | None = None
    """The estimated start, as far as it has been worked out."""
    forecast: Iterable[int | None] = ()
    """The steps of a forecast that have yet to be taken. The last one gives the start."""

    def work_out_start(self) -> Iterator[None]:
        """Makes the forecast, which can be long. It yields wherever its caller may pause."""
        for start in self.forecast:
            self.start = start
            yield

    @property
    def estimated_start(self) -> int | None:
        for _ in self.work_out_start():
            pass
        return self.start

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

"""Counts what a leader has done, for /metrics. This runs in the commit loop, so it only adds numbers."""

from bisect import bisect_left
from collections import Counter

from dibs.model.records import AttemptKey, Changes
from dibs.model.states import ENDED, State

_QUICK_S = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0)
_WAITS_S = (0.1, 1.0, 10.0, 60.0, 300.0, 900.0, 3600.0, 4 * 3600.0, 12 * 3600.0, 86_400.0, 7 * 86_400.0)


class Histogram:
    def __init__(self, bounds_s: tuple[float, ...]) -> None:
        self.bounds_s = bounds_s
        self.counts = [0] * (len(bounds_s) + 1)
        self.sum_s = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(self.bounds_s, seconds)] += 1
        self.sum_s += seconds


class Counters:
    def __init__(self, now: int) -> None:
        self.commits, self.decisions = Histogram(_QUICK_S), Histogram(_QUICK_S)
        self.waits = Histogram(_WAITS_S)
        self.failed_commits = 0
        self.tasks: Counter[str] = Counter()
        self.attempts: Counter[str] = Counter()
        self.cache: Counter[str] = Counter()
        self.webhooks: Counter[str] = Counter()
        self.mails: Counter[str] = Counter()
        self.exports: Counter[str] = Counter()
        self._since = now
        self._started: set[AttemptKey] = set()
        """The running attempts whose time in the queue has already been counted."""

    def committed(self, changes: Changes, took_s: float) -> None:
        self.commits.observe(took_s)
        for key, attempt in changes.attempts.items():
            if attempt is None or attempt.started_at is None:
                self._started.discard(key)
                continue
            if key not in self._started and attempt.started_at >= self._since:
                self._started.add(key)
                task_range = changes.task_ranges.get((attempt.job, attempt.position + 1))
                if (
                    task_range
                    and task_range.state is not State.PREPARING
                    and task_range.queued_at <= attempt.started_at
                ):
                    self.waits.observe((attempt.started_at - task_range.queued_at) / 1000)
            if attempt.outcome:
                self._started.discard(key)
                self.attempts[attempt.outcome.reason or State.SUCCEEDED] += 1
        for task_range in changes.task_ranges.values():
            if task_range.state in ENDED:
                self.tasks[task_range.state] += task_range.size
                if task_range.spec.cache and (task_range.attempts or task_range.source):
                    self.cache["hit" if task_range.source else "miss"] += task_range.size

"""Finds the jobs whose clients have stopped sending keepalives, so that the scheduler can cancel them.

The time of the last keepalive is not stored, so every timeout starts again in full after a restart.
"""

from dibs.core.events import EventContext
from dibs.model.records import JobRecord
from dibs.model.text.timestamps import NEVER


class Keepalives:
    """Holds a deadline for each job that has a keepalive timeout."""

    def __init__(self, context: EventContext) -> None:
        self._context = context
        self._timeouts: dict[int, int] = {}
        self._deadlines: dict[int, int] = {}
        self.next_due = NEVER
        """No deadline is earlier than this. An executor has many jobs, so they are searched only then."""

    def watch(self, job: JobRecord) -> None:
        if (task_ranges := job.task_ranges) and (timeout_ms := task_ranges[0].spec.keepalive_ms):
            self._timeouts[job.id] = timeout_ms
            self.renew(job.id)
        elif job.id in self._timeouts:
            del self._timeouts[job.id], self._deadlines[job.id]

    def renew(self, job: int) -> None:
        if job in self._timeouts:
            self._deadlines[job] = self._context.now + self._timeouts[job]
            self.next_due = min(self.next_due, self._deadlines[job])

    def extend_timeouts(self, extra_ms: int, in_full: bool) -> None:
        for job, deadline in self._deadlines.items():
            self._deadlines[job] = self._context.now + self._timeouts[job] if in_full else deadline + extra_ms

    def inherit(self, old: "Keepalives", step_ms: int) -> None:
        self._deadlines |= {
            job: due + step_ms for job, due in old._deadlines.items() if job in self._deadlines
        }
        self.next_due = min(self._deadlines.values(), default=NEVER)

    def take_abandoned(self) -> list[tuple[int, int]]:
        """Removes and returns the jobs whose clients have been silent for too long, each with its timeout."""
        if self._context.now < self.next_due:
            return []
        abandoned = [
            (job, self._timeouts[job]) for job, due in self._deadlines.items() if due <= self._context.now
        ]
        for job, _ in abandoned:
            del self._timeouts[job], self._deadlines[job]
        self.next_due = min(self._deadlines.values(), default=NEVER)
        return abandoned

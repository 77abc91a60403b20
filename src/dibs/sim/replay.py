"""Runs a workload through the real scheduling core. The core learns a run time only when that run ends."""

from heapq import heappop, heappush

from msgspec import Struct

from dibs.core.events import Dispatch, Event, Joined, Reported, SetGroup, SetQuota, Submit
from dibs.core.scheduler import Scheduler
from dibs.model.errors import InvalidError
from dibs.model.policy import Policy, QueueLimits
from dibs.model.protocol.worker_messages import Report, Result, StopAttempt
from dibs.model.records import Attempt, AttemptKey, JobRecord, Outcome, TaskRange
from dibs.model.resources import CPU
from dibs.model.states import Reason
from dibs.model.text.timestamps import NEVER
from dibs.sim.workload import Arrival, Workload


class Placed(Struct, frozen=True):
    """The start time and CPUs of the run in which a task finished."""

    arrival: Arrival
    start: int
    cpu: int

    @property
    def end(self) -> int:
        return self.start + self.arrival.run_ms

    @property
    def wait_ms(self) -> int:
        return self.start - self.arrival.submitted_at


def replay(workload: Workload, policy: Policy) -> list[Placed]:
    """Returns the schedule, in order of submission. Tasks that could never run are left out."""
    return _Replay(workload, policy).run()


class _Replay:
    """Plays the part of the server and the workers: sends events to the core, and acts on its orders."""

    def __init__(self, workload: Workload, policy: Policy) -> None:
        self._arrivals = sorted(workload.arrivals, key=lambda arrival: arrival.submitted_at)
        self._core = Scheduler(0, policy, QueueLimits(tasks=NEVER))
        self._ends: list[tuple[int, AttemptKey, bool]] = []
        self._running: dict[AttemptKey, Attempt] = {}
        self._placed: dict[int, Placed] = {}
        for machine in workload.machines:
            self._apply(Joined(machine, Report(0)), 0)
        for user, quota in workload.quotas.items():
            self._apply(SetQuota(user, quota, admin=True), 0)
        for group in workload.groups:
            self._apply(SetGroup(group.name, group, admin=True), 0)

    def run(self) -> list[Placed]:
        for job, arrival in enumerate(self._arrivals):
            self._end_runs(until=arrival.submitted_at)
            submit = Submit([JobRecord(job, TaskRange(job, 0, 1, arrival.spec), waiting=1)], admin=True)
            try:
                self._apply(submit, arrival.submitted_at)
            except InvalidError:
                continue
        self._end_runs(until=NEVER)
        return [self._placed[job] for job in sorted(self._placed)]

    def _end_runs(self, until: int) -> None:
        while self._ends and self._ends[0][0] <= until:
            now, key, stopped = heappop(self._ends)
            if attempt := self._running.pop(key, None):
                outcome = Outcome(now, Reason.CANCELLED if stopped else None)
                result = Result(key, attempt.started_at or 0, outcome)
                self._apply(Reported(attempt.worker, Report(now, results=[result])), now)

    def _apply(self, event: Event, now: int) -> None:
        for _, order in self._core.apply(event, now).orders:
            if isinstance(order, Dispatch):
                attempt = self._running[order.attempt.key] = order.attempt
                placed = Placed(self._arrivals[attempt.job], now, dict(attempt.grant)[CPU])
                self._placed[attempt.job] = placed
                heappush(self._ends, (placed.end, attempt.key, False))
            elif isinstance(order, StopAttempt):
                heappush(self._ends, (now, order.key, True))

"""Runs a workload through the real scheduling core. The core learns a run time only when that run ends."""

import warnings
from heapq import heappop, heappush

from msgspec import Struct

from dibs.core.events import Dispatch, Event, Joined, Reported, SetGroup, SetQuota, Submit, Tick
from dibs.core.scheduler import Scheduler
from dibs.model.errors import InvalidError
from dibs.model.policy import Policy, QueueLimits
from dibs.model.protocol.worker_messages import Report, Result, StopAttempt
from dibs.model.records import Attempt, AttemptKey, JobRecord, Outcome, TaskRange
from dibs.model.resources import CPU, GPU
from dibs.model.states import Reason
from dibs.model.text.escaping import plural, quote_short
from dibs.model.text.timestamps import NEVER
from dibs.sim.workload import Arrival, Workload


class Placed(Struct, frozen=True):
    """The run in which a job finished. It has an attempt for each of the job's nodes."""

    arrival: Arrival
    start: int
    attempts: list[Attempt]

    @property
    def cpu(self) -> int:
        return sum(dict(attempt.grant)[CPU] for attempt in self.attempts)

    @property
    def gpu(self) -> int:
        return sum(dict(attempt.grant).get(GPU, 0) for attempt in self.attempts)

    @property
    def end(self) -> int:
        return self.start + self.arrival.run_ms

    @property
    def wait_ms(self) -> int:
        return self.start - self.arrival.submitted_at


def replay(workload: Workload, policy: Policy) -> list[Placed]:
    """Returns the schedule, in order of submission. Jobs that never started are left out."""
    return _Replay(workload, policy).run()


class _Replay:
    """Plays the part of the server and the workers: sends events to the core, and acts on its orders."""

    def __init__(self, workload: Workload, policy: Policy) -> None:
        self._arrivals = sorted(workload.arrivals, key=lambda arrival: arrival.submitted_at)
        self._core = Scheduler(0, policy, QueueLimits(tasks=NEVER))
        self._ends: list[tuple[int, AttemptKey, bool]] = []
        self._timeouts: list[tuple[int, int]] = []
        self._running: dict[AttemptKey, Attempt] = {}
        self._placed: dict[int, Placed] = {}
        for machine in workload.machines:
            self._apply(Joined(machine, Report(0)), 0)
        for user, quota in workload.quotas.items():
            self._apply(SetQuota(user, quota, admin=True), 0)
        for group in workload.groups:
            self._apply(SetGroup(group.name, group, admin=True), 0)

    def run(self) -> list[Placed]:
        refusals = []
        for job, arrival in enumerate(self._arrivals):
            spec, now = arrival.spec, arrival.submitted_at
            self._advance(until=now)
            record = JobRecord(job, TaskRange(job, 0, spec.nodes, spec), waiting=spec.nodes)
            try:
                self._apply(Submit([record], admin=True), now)
            except InvalidError as error:
                refusals.append(f"{quote_short(arrival.id)}: {error.message}")
                continue
            if spec.queue_timeout_ms is not None and job not in self._placed:
                heappush(self._timeouts, (now + spec.queue_timeout_ms, job))
        self._advance(until=NEVER)
        if refusals:
            warnings.warn(
                f"skipped {plural(len(refusals), 'job')} that dibs would refuse, such as {refusals[0]}",
                stacklevel=1,
            )
        return [self._placed[job] for job in sorted(self._placed)]

    def _advance(self, until: int) -> None:
        """Lets time pass. A job that times out gives up its earmark, so others may start at that moment."""
        while self._timeouts and self._timeouts[0][0] <= until:
            now, job = heappop(self._timeouts)
            self._end_runs(until=now)
            if job not in self._placed:
                self._apply(Tick(), now)
        self._end_runs(until)

    def _end_runs(self, until: int) -> None:
        while self._ends and (now := min(self._ends[0][0], self._core.decision_due)) <= until:
            if now == self._core.decision_due:
                self._apply(Tick(), now)
                continue
            _, key, stopped = heappop(self._ends)
            if attempt := self._running.pop(key, None):
                outcome = Outcome(now, Reason.CANCELLED if stopped else None)
                result = Result(key, attempt.started_at or 0, outcome)
                self._apply(Reported(attempt.worker, Report(now, results=[result])), now)

    def _apply(self, event: Event, now: int) -> None:
        for _, order in self._core.apply(event, now).orders:
            if isinstance(order, Dispatch):
                attempt = self._running[order.attempt.key] = order.attempt
                if not attempt.position:
                    self._placed[attempt.job] = Placed(self._arrivals[attempt.job], now, [])
                placed = self._placed[attempt.job]
                placed.attempts.append(attempt)
                heappush(self._ends, (placed.end, attempt.key, False))
            elif isinstance(order, StopAttempt):
                heappush(self._ends, (now, order.key, True))

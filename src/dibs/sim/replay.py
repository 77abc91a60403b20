"""Runs a workload through the real scheduling core. The core learns a run time only when that run ends."""

import warnings
from collections import deque
from heapq import heappop, heappush

from msgspec import Struct, field
from msgspec.structs import replace

from dibs.core.events import Dispatch, Event, Joined, Order, Reported, SetGroup, SetQuota, Submit, Tick
from dibs.core.scheduler import Scheduler
from dibs.model.errors import InvalidError
from dibs.model.policy import Policy, QueueLimits
from dibs.model.protocol.worker_messages import PauseState, Report, Result, SetPaused, StopAttempt
from dibs.model.records import Attempt, AttemptKey, JobRecord, Outcome, TaskRange
from dibs.model.resources import CPU, GPU
from dibs.model.states import Reason
from dibs.model.text.escaping import plural, quote_short
from dibs.model.text.timestamps import NEVER
from dibs.sim.workload import Arrival, Workload


class Placed(Struct):
    """The run in which a job finished. It has an attempt for each of the job's nodes."""

    arrival: Arrival
    start: int
    end: int
    attempts: list[Attempt] = field(default_factory=list)
    pauses: list[tuple[int, int]] = field(default_factory=list)
    """The periods in which the job was paused."""

    @property
    def cpu(self) -> int:
        return sum(dict(attempt.grant)[CPU] for attempt in self.attempts)

    @property
    def gpu(self) -> int:
        return sum(dict(attempt.grant).get(GPU, 0) for attempt in self.attempts)

    @property
    def stretches(self) -> list[tuple[int, int]]:
        """The periods in which the job held its CPUs and GPUs."""
        moments = [self.start, *(moment for pause in self.pauses for moment in pause), self.end]
        return list(zip(moments[::2], moments[1::2], strict=True))

    @property
    def wait_ms(self) -> int:
        """The time by which the job ended later than on an empty site, with its pauses and their cost."""
        return self.end - self.arrival.submitted_at - self.arrival.run_ms


def replay(workload: Workload, policy: Policy, pause_cost_ms: int = 0) -> list[Placed]:
    """Returns the schedule, in order of submission. Jobs that never started are left out.

    Each resume adds `pause_cost_ms` to a job's run.
    """
    return _Replay(workload, policy, pause_cost_ms).run()


class _Replay:
    """Plays the part of the server and the workers: sends events to the core, and acts on its orders."""

    def __init__(self, workload: Workload, policy: Policy, pause_cost_ms: int) -> None:
        self._arrivals = sorted(workload.arrivals, key=lambda arrival: arrival.submitted_at)
        self._core = Scheduler(0, policy, QueueLimits(tasks=NEVER))
        self._pause_cost_ms = pause_cost_ms
        self._ends: list[tuple[int, AttemptKey, bool, int]] = []
        """What workers will report: when, of which attempt, whether it was stopped, and the number of the
        order to resume that is answered, or 0 for the attempt's end.
        """
        self._paused: dict[AttemptKey, int] = {}
        self._stopped_ms: dict[AttemptKey, int] = {}
        """For how long the time limit of each attempt has stood still."""
        self._timeouts: list[tuple[int, int]] = []
        self._running: dict[AttemptKey, Attempt] = {}
        self._placed: dict[int, Placed] = {}
        for machine in workload.machines:
            self._apply(Joined(replace(machine, pauses=True, pauses_gpus=True), Report(0)), 0)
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
            _, key, stopped, resumed = heappop(self._ends)
            if not (attempt := self._running.get(key)):
                continue
            if resumed:
                state = PauseState(key, resumed, False, paused_ms=self._stopped_ms[key])
                self._apply(Reported(attempt.worker, Report(now, pauses=[state])), now)
            elif stopped or (key not in self._paused and now == self._placed[attempt.job].end):
                del self._running[key]
                outcome = Outcome(now, Reason.CANCELLED if stopped else None)
                result = Result(key, attempt.started_at or 0, outcome)
                self._apply(Reported(attempt.worker, Report(now, results=[result])), now)

    def _apply(self, event: Event, now: int) -> None:
        reports: deque[Event] = deque([event])
        while reports:
            for worker, paused in self._obey(self._core.apply(reports.popleft(), now).orders, now).items():
                reports.append(Reported(worker, Report(now, pauses=paused)))
            if self._core.tasks.has_overdue_timers:
                reports.append(Tick())

    def _obey(self, orders: list[tuple[str, Order]], now: int) -> dict[str, list[PauseState]]:
        """Carries out orders. Returns each worker's answers to those to pause, which takes no time."""
        answers: dict[str, list[PauseState]] = {}
        for worker, order in orders:
            if isinstance(order, Dispatch):
                attempt = self._running[order.attempt.key] = order.attempt
                if not attempt.position:
                    arrival = self._arrivals[attempt.job]
                    self._placed[attempt.job] = Placed(arrival, now, now + arrival.run_ms)
                placed = self._placed[attempt.job]
                placed.attempts.append(attempt)
                heappush(self._ends, (placed.end, attempt.key, False, 0))
            elif isinstance(order, StopAttempt):
                heappush(self._ends, (now, order.key, True, 0))
            elif isinstance(order, SetPaused) and not order.paused:
                self._resume(order, now)
            elif isinstance(order, SetPaused) and now < self._placed[order.key[0]].end:
                self._paused[order.key] = now
                answers.setdefault(worker, []).append(
                    PauseState(order.key, order.number, True, order.spare_bytes)
                )
        return answers

    def _resume(self, order: SetPaused, now: int) -> None:
        key, placed = order.key, self._placed[order.key[0]]
        placed.pauses.append((paused_at := self._paused.pop(key), now))
        delay_ms = now - paused_at + self._pause_cost_ms
        placed.end += delay_ms
        self._stopped_ms[key] = self._stopped_ms.get(key, 0) + delay_ms
        heappush(self._ends, (now + self._pause_cost_ms, key, False, order.number))
        heappush(self._ends, (placed.end, key, False, 0))

"""Keeps the core in a steady state, with full workers and a long queue, to measure what an event costs."""

import random
from heapq import heappop, heappush
from itertools import count

from dibs.core.events import Joined, Reported, SetGroup, SetQuota, Submit, TakeLease
from dibs.core.scheduler import Scheduler
from dibs.model.policy import Policy, QueueLimits
from dibs.model.protocol.worker_messages import Report, Result
from dibs.model.records import Claim, Group, JobRecord, Outcome, Quota, SchedulingSpec, TaskRange, WorkerInfo
from dibs.model.resources import Shape
from dibs.model.states import ClaimState, Kind
from dibs.model.text.units import DAY, HOUR

WORKER = (("cpu", 16_000), ("mem", 64 << 30))


class SteadySite:
    """Every job that starts is replaced by a new one, so the queue keeps its length.

    With `quota_cpus`, each user has that quota and is in one of about √users groups, which have quotas too.
    """

    def __init__(self, workers, shapes=100, users=20, limits=3, leases=0, quota_cpus=None):
        self.rng, self.ids, self.now = random.Random(1), count(1), 1_800_000_000_000
        self.core = Scheduler(self.now, Policy(lease_age_ms=30 * DAY), QueueLimits())
        self.shapes, self.ends, self.placements = shapes, [], 0
        self.users = [f"user{number}" for number in range(users)]
        spread = [HOUR + number * (23 * HOUR // limits) for number in range(limits)]
        self.limits_ms = [HOUR, 4 * HOUR, 24 * HOUR] if limits == 3 else spread
        for number in range(workers):
            self.apply(Joined(WorkerInfo(f"w{number}", WORKER), Report(self.now)))
        if quota_cpus:
            self._set_quotas(quota_cpus)
        if leases:
            self._open_leases(leases)
        for _ in range(workers):
            self.apply(Submit([self.job(Shape((("cpu", 4000),))) for _ in range(4)]))

    def _set_quotas(self, cpus):
        self.apply(SetQuota(None, Quota((("cpu", 1000 * cpus),)), admin=True))
        groups = round(len(self.users) ** 0.5)
        for number in range(groups):
            members = tuple(self.users[number::groups])
            group = Group(f"group{number}", members, Quota((("cpu", 800 * cpus * len(members)),)))
            self.apply(SetGroup(group.name, group, admin=True))

    def _open_leases(self, leases):
        """Fills workers of their own with leases, so that the jobs have the same workers as without."""
        for number in range(leases):
            name = f"leased{number // 100}"
            if not number % 100:
                self.apply(Joined(WorkerInfo(name, (("cpu", 100),)), Report(self.now)))
            user, shape = self.users[number % len(self.users)], Shape((("cpu", 1),), worker=name)
            lease = Claim(next(self.ids), Kind.LEASE, user, shape, ClaimState.WAITING, self.now)
            lease.ttl_ms = 30 * DAY
            self.apply(TakeLease(lease))

    def apply(self, event, **how):
        for _, order in self.core.apply(event, self.now, **how).orders:
            self.placements += 1
            run_ms = self.rng.randint(order.spec.limit_ms // 10, order.spec.limit_ms)
            heappush(self.ends, (self.now + run_ms, order.attempt.key, order.attempt))

    def job(self, shape=None):
        number, job = self.rng.randrange(self.shapes), next(self.ids)
        mem_bytes = (1 << 30) + number * (7 << 30) // self.shapes
        shape = shape or Shape((("cpu", 1000 << number % 4), ("mem", mem_bytes)))
        spec = SchedulingSpec(self.rng.choice(self.users), shape, 10_000, 3, self.rng.choice(self.limits_ms))
        return JobRecord(job, TaskRange(job, 0, 1, spec), waiting=1)

    def fill(self, queued):
        while (missing := min(100, queued - self.core.tasks.backlog)) > 0:
            self.now += 1
            self.apply(Submit([self.job() for _ in range(missing)]))
        return self

    def end_runs(self, batch=1):
        """Reports the next ends one by one, and lets the scheduler decide after the last."""
        for left in reversed(range(batch)):
            self.now, key, attempt = heappop(self.ends)
            report = Report(self.now, results=[Result(key, attempt.started_at, Outcome(self.now))])
            self.apply(Reported(attempt.worker, report), **{"more_follow": True} if left else {})

    def top_up(self, queued):
        """Submits jobs one by one until that many are queued. Returns how many it submitted."""
        submitted = 0
        while self.core.tasks.backlog < queued:
            self.apply(Submit([self.job()]))
            submitted += 1
        return submitted

    def turn_over(self, ends):
        """Ends some runs, and tops the queue up after each. Returns the number of events."""
        queued, events = self.core.tasks.backlog, ends
        for _ in range(ends):
            self.end_runs()
            self.core.next_tick()
            events += self.top_up(queued)
        return events

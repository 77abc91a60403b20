"""Measures the core alone, on full workers with a queue of separate jobs from 20 users."""

import gc
import random
import time
import tracemalloc
from heapq import heappop, heappush
from itertools import count
from statistics import median

from dibs.core.events import Joined, Reported, Submit
from dibs.core.scheduler import Scheduler
from dibs.model.policy import Policy, QueueLimits
from dibs.model.protocol.worker_messages import Report, Result
from dibs.model.records import JobRecord, Outcome, SchedulingSpec, TaskRange, WorkerInfo
from dibs.model.resources import Shape
from dibs.model.text.units import HOUR

USERS = [f"user{number}" for number in range(20)]
LIMITS_MS = [HOUR, 4 * HOUR, 24 * HOUR]
WORKER = (("cpu", 16_000), ("mem", 64 << 30))


class Site:
    """Every job that starts is replaced by a new one, so the queue keeps its length."""

    def __init__(self, workers, shapes):
        self.rng, self.ids, self.now = random.Random(1), count(1), 1_800_000_000_000
        self.core = Scheduler(self.now, Policy(), QueueLimits())
        self.shapes, self.ends, self.placements = shapes, [], 0
        for number in range(workers):
            self.apply(Joined(WorkerInfo(f"w{number}", WORKER), Report(self.now)))
        for _ in range(4 * workers):
            self.submit(Shape((("cpu", 4000),)))
        assert not self.core.tasks.backlog and all(
            not w.free["cpu"] for w in self.core.fleet.workers.values()
        )

    def apply(self, event):
        for _, order in self.core.apply(event, self.now).orders:
            self.placements += 1
            run_ms = self.rng.randint(order.spec.limit_ms // 10, order.spec.limit_ms)
            heappush(self.ends, (self.now + run_ms, order.attempt.key, order.attempt))

    def job(self, shape=None):
        number, job = self.rng.randrange(self.shapes), next(self.ids)
        mem_bytes = (1 << 30) + number * (7 << 30) // self.shapes
        shape = shape or Shape((("cpu", 1000 << number % 4), ("mem", mem_bytes)))
        spec = SchedulingSpec(self.rng.choice(USERS), shape, 10_000, 3, self.rng.choice(LIMITS_MS))
        return JobRecord(job, TaskRange(job, 0, 1, spec), waiting=1)

    def submit(self, shape=None):
        self.apply(Submit([self.job(shape)]))

    def fill(self, queued):
        while missing := min(100, queued - self.core.tasks.backlog):
            self.now += 1
            self.apply(Submit([self.job() for _ in range(missing)]))
        return self

    def measure(self, ends=4000):
        """Microseconds per event, and placements per second of handling ends."""
        gc.collect()
        gc.freeze()
        queued, placed, events, ending_s, began = (
            self.core.tasks.backlog,
            self.placements,
            0,
            0.0,
            time.perf_counter(),
        )
        for _ in range(ends):
            self.now, key, attempt = heappop(self.ends)
            report = Report(self.now, results=[Result(key, attempt.started_at, Outcome(self.now))])
            before = time.perf_counter()
            self.apply(Reported(attempt.worker, report))
            ending_s += time.perf_counter() - before
            events += 1
            while self.core.tasks.backlog < queued:
                self.submit()
                events += 1
        seconds = time.perf_counter() - began
        gc.unfreeze()
        return 1e6 * seconds / events, (self.placements - placed) / ending_s


def _medians(rounds):
    return [median(column) for column in zip(*rounds, strict=True)]


def queue_length():
    short, long = Site(10_000, 1000).fill(10_000), Site(10_000, 1000)
    tracemalloc.start()
    long.fill(1_000_000)
    size = tracemalloc.get_traced_memory()[0] / 1_000_000
    tracemalloc.stop()
    short_us, short_rate, long_us, long_rate = _medians((*short.measure(), *long.measure()) for _ in range(3))
    print(f"  10,000 workers, 10,000 queued: {short_us:.0f} us an event, {short_rate:,.0f} placements/s")
    print(f"  10,000 workers, 1,000,000 queued: {long_us:.0f} us an event, {long_rate:,.0f} placements/s")
    print(f"  ratio {long_us / short_us:.2f}; {size:.0f} bytes a queued job")


def against_rescan():
    site = Site(1000, 1000).fill(10_000)
    event_us, _ = site.measure(1000)
    capacities = [(worker.free["cpu"], worker.free["mem"]) for worker in site.core.fleet.workers.values()]
    task_ranges = [job.task_ranges[0] for job in site.core.tasks.jobs.values() if job.queued]
    began = time.perf_counter()
    for task_range in sorted(task_ranges, key=lambda task_range: (-task_range.spec.priority, task_range.job)):
        (_, cpu), (_, mem) = task_range.spec.shape.amounts
        for slot, (free_cpu, free_mem) in enumerate(capacities):
            if cpu <= free_cpu and mem <= free_mem:
                capacities[slot] = (free_cpu - cpu, free_mem - mem)
                break
    rescan_us = 1e6 * (time.perf_counter() - began)
    print(
        f"  1,000 workers, 10,000 queued: {event_us:.0f} us an event, "
        f"{rescan_us / event_us:,.0f} x a plain rescan"
    )


def shapes():
    for distinct in (10, 1000, 100_000):
        site = Site(10_000, distinct).fill(1_000_000)
        event_us, rate = _medians(site.measure() for _ in range(3))
        print(
            f"  {distinct:,} shapes, 1,000,000 queued: {event_us:.0f} us an event, {rate:,.0f} placements/s"
        )

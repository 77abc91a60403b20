"""Measures the core alone, on full workers with a queue of separate jobs. All times are CPU time."""

import gc
import time
import tracemalloc
from statistics import mean, median

from tests.support.steady_site import SteadySite


def _measure(site, ends=4000, batch=1):
    """Returns microseconds per event, and placements per second of handling ends."""
    gc.collect()
    gc.freeze()
    queued, placed, events, ending_s = site.core.tasks.backlog, site.placements, 0, 0.0
    began = time.process_time()
    for _ in range(ends // batch):
        before = time.process_time()
        site.end_runs(batch)
        ending_s += time.process_time() - before
        events += batch + site.top_up(queued)
    seconds = time.process_time() - began
    gc.unfreeze()
    return 1e6 * seconds / events, (site.placements - placed) / ending_s


def _medians(rounds):
    return [median(column) for column in zip(*rounds, strict=True)]


def queue_length():
    short, long = SteadySite(10_000, 1000).fill(10_000), SteadySite(10_000, 1000)
    tracemalloc.start()
    long.fill(1_000_000)
    size = tracemalloc.get_traced_memory()[0] / 1_000_000
    tracemalloc.stop()
    short_us, short_rate, long_us, long_rate = _medians((*_measure(short), *_measure(long)) for _ in range(3))
    print(f"  10,000 workers, 10,000 queued: {short_us:.0f} us an event, {short_rate:,.0f} placements/s")
    print(f"  10,000 workers, 1,000,000 queued: {long_us:.0f} us an event, {long_rate:,.0f} placements/s")
    # By now an earmarked worker usually has free capacity, so no walk of the best lanes can be left out.
    # The two ways take turns, so that a change in the machine's speed affects both alike.
    rounds = [(*_measure(long, batch=32), *_measure(long)) for _ in range(3)]
    batch_us, batch_rate, later_us, later_rate = _medians(rounds)
    print(f"  the same later, in batches of 32: {batch_us:.0f} us an event, {batch_rate:,.0f} placements/s")
    print(f"  the same later, one at a time: {later_us:.0f} us an event, {later_rate:,.0f} placements/s")
    print(f"  ratio {long_us / short_us:.2f}; {size:.0f} bytes a queued job")


def crowds():
    """Compares the cost of an event on a site that has much of something with that on a site with little."""
    for what, workers, few, many in (
        ("1,000 users", 100, {}, {"users": 1000}),
        ("1,000 users with quotas and groups", 100, {"quota_cpus": 400}, {"users": 1000, "quota_cpus": 400}),
        ("1,000 users at their quotas", 600, {"quota_cpus": 8}, {"users": 1000, "quota_cpus": 8}),
        ("3,000 time limits", 100, {}, {"limits": 3000}),
        ("1,000 open leases", 100, {}, {"leases": 1000}),
    ):
        sites = [SteadySite(workers, **options).fill(10_000) for options in (few, many)]
        # The sites take short turns, so that a change in the machine's speed affects both alike.
        rounds = [[_measure(site, 50)[0] for site in sites] for _ in range(20)]
        few_us, many_us = map(mean, zip(*rounds, strict=True))
        print(f"  {what}: {many_us:,.0f} us an event against {few_us:,.0f}, {many_us / few_us:.2f} x")


def against_rescan():
    site = SteadySite(1000, 1000).fill(10_000)
    event_us, _ = _measure(site, 1000)
    capacities = [(worker.free["cpu"], worker.free["mem"]) for worker in site.core.fleet.workers.values()]
    task_ranges = [job.task_ranges[0] for job in site.core.tasks.jobs.values() if job.queued]
    began = time.process_time()
    for task_range in sorted(task_ranges, key=lambda task_range: (-task_range.spec.priority, task_range.job)):
        (_, cpu), (_, mem) = task_range.spec.shape.amounts
        for slot, (free_cpu, free_mem) in enumerate(capacities):
            if cpu <= free_cpu and mem <= free_mem:
                capacities[slot] = (free_cpu - cpu, free_mem - mem)
                break
    rescan_us = 1e6 * (time.process_time() - began)
    print(
        f"  1,000 workers, 10,000 queued: {event_us:.0f} us an event, "
        f"{rescan_us / event_us:,.0f} x a plain rescan"
    )


def shapes():
    for distinct in (10, 1000, 100_000):
        site = SteadySite(10_000, distinct).fill(1_000_000)
        event_us, rate = _medians(_measure(site) for _ in range(3))
        print(
            f"  {distinct:,} shapes, 1,000,000 queued: {event_us:.0f} us an event, {rate:,.0f} placements/s"
        )

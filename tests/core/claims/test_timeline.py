"""The quick way to find what is free in a period agrees with the timeline."""

import random

from dibs.core.claims.timeline import Timeline, free_throughout
from dibs.model.text.units import HOUR
from tests.support.fake_site import FakeSite


def test_what_is_free_throughout_a_period_is_what_the_timeline_says():
    site, rng = FakeSite(), random.Random(1)
    site.worker(cpu=64, gpus=8)
    for n in range(4):
        site.submit(f"job{n}", cpu=n + 1, time=f"{n + 1}h")
    for n in range(12):
        site.book(
            f"b{n}", f"{rng.randint(1, 12)}h", f"{rng.randint(1, 3)}h", cpu=rng.randint(1, 4), gpu=n % 2
        )
    (worker,) = site.core.fleet.workers.values()
    for _ in range(300):
        start = site.now + rng.randint(0, 14) * HOUR
        end = start + rng.randint(0, 14) * HOUR
        ends = {
            run: site.now + rng.randint(0, 9) * HOUR for run in worker.runs.values() if rng.random() < 0.7
        }
        without = set(rng.sample(worker.calendar, 3))
        timeline = Timeline(worker, lambda run, ends=ends: ends.get(run, 0), without)
        assert free_throughout(worker, ends, without, start, end) == timeline.capacity(start, end)

"""An executor's `max_workers` is a `max_running` that its jobs share."""

import random

import pytest


@pytest.mark.parametrize("seed", range(5))
def test_the_cap_is_always_reached_and_never_passed(site, seed):
    rng, names = random.Random(seed), []
    site.worker(cpu=8)
    site.submit("other", tasks=2, max_running=3, executor="bob/1")
    for step in range(120):
        action, running = rng.random(), sorted(site.running() - {"other.0", "other.1"})
        if action < 0.25:
            names.append(f"batch{step}")
            site.submit(names[-1], tasks=rng.randint(1, 4), max_running=3, executor="ada/1")
        elif action < 0.4 and names:
            rng.choice([site.cancel, site.hold, lambda name: site.hold(name, False)])(rng.choice(names))
        elif running:
            site.finish(rng.choice(running))
        queued = sum(site.jobs[name].queued for name in names)
        assert len(site.running()) - 2 == 3 or (len(site.running()) - 2 < 3 and not queued)

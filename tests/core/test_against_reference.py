import random

import pytest

from dibs.model.policy import POLICIES
from dibs.model.records import SchedulingSpec, WorkerInfo
from dibs.model.resources import Shape
from dibs.sim.replay import replay
from dibs.sim.workload import Arrival, Workload
from tests.support.reference import Reference, Task
from tests.support.tiers import by_tier

HOUR = 3_600_000
TOTAL = {"cpu": 16_000, "mem": 64}


def tasks_from(seed):
    rng, now, tasks = random.Random(seed), 0, []
    for number in range(120):
        now += rng.randrange(HOUR)
        limit = rng.choice([1, 2, 4, 8]) * HOUR
        needs = {"cpu": 1000 * rng.choice([1, 1, 2, 4, 8, 12, 16]), "mem": rng.choice([1, 8, 40])}
        priority = rng.choice([0, 0, 0, 0, 1])
        tasks.append(Task(number, rng.choice("abcd"), needs, now, limit, rng.randint(1, limit), priority))
    return tasks


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("seed", range(by_tier(check=5, test=15, soak=15)))
def test_every_task_starts_exactly_when_the_naive_scheduler_starts_it(policy, seed):
    tasks = tasks_from(seed)
    Reference(TOTAL, policy).replay(tasks)
    arrivals = [
        Arrival(
            "",
            t.submitted,
            t.run,
            SchedulingSpec(t.user, Shape(tuple(t.needs.items())), 0, 0, t.limit, t.priority),
        )
        for t in tasks
    ]
    schedule = replay(Workload(arrivals, [WorkerInfo("w", tuple(TOTAL.items()))]), POLICIES[policy])
    assert [placed.start for placed in schedule] == [task.start for task in tasks]

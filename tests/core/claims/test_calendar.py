import random
from types import SimpleNamespace

import pytest

from dibs.core.claims.calendar import Calendar
from dibs.core.claims.timeline import Timeline
from dibs.model.records import Claim
from dibs.model.resources import CPU, ONE_CPU
from dibs.model.states import ClaimState, Kind
from dibs.model.text.timestamps import NEVER
from tests.support.tiers import by_tier


@pytest.mark.parametrize("seed", range(by_tier(check=3, test=10, soak=200)))
def test_the_timeline_of_a_period_agrees_with_the_whole_one(seed):
    rng, calendar = random.Random(seed), Calendar()
    worker = SimpleNamespace(total={CPU: 100}, free={CPU: 100}, runs={}, calendar=calendar)
    for number in range(60):
        claim = Claim(number, Kind.BOOKING, "ada", ONE_CPU, ClaimState.CONFIRMED, 0, grant=((CPU, 1),))
        claim.start = rng.randrange(1, 100)
        claim.end = rng.choices([claim.start + rng.randint(1, 5), claim.start + 40, NEVER], [50, 2, 1])[0]
        calendar.add(claim)
        if rng.random() < 0.3:
            calendar.drop(rng.choice(calendar))
        start, without = rng.randrange(110), calendar[::7]
        period = start, start + rng.randrange(10)
        whole, part = Timeline(worker, None, without), Timeline(worker, None, without, period)
        assert part.capacity(*period) == whole.capacity(*period)

import random
from types import SimpleNamespace

import pytest

from dibs.core.claims.calendar import Calendar
from dibs.core.claims.timeline import Timeline
from dibs.model.records import Claim
from dibs.model.resources import CPU, ONE_CPU
from dibs.model.states import ClaimState, Kind
from dibs.model.text.timestamps import NEVER
from tests.support.fake_site import FakeSite, ms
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


@pytest.mark.parametrize("seed", range(by_tier(check=3, test=15, soak=300)))
def test_bookings_planned_together_go_where_they_would_one_by_one(seed):
    rng, together, one_by_one = random.Random(seed), FakeSite(), FakeSite()
    guarantee, quota = rng.choice([2, 4]), rng.choice([3, 12])
    for site in (together, one_by_one):
        for name in "abc":
            site.worker(name, cpu=16, gpus=4 if name != "c" else 2)
        site.group("vision", "ada", guarantee={"gpu": guarantee})
        site.quota("bob", gpu=quota)
        site.book("earlier", "3d", "5h", user="bob", gpu=1)
    planner = together.core.planner(together.now)
    for number in range(20):
        at, length = f"{rng.randrange(60, 100)}h", f"{rng.randint(1, 8)}h"
        options = {"user": rng.choice(["ada", "bob", "bob", "eve"]), "gpu": rng.randint(1, 4)}
        wish = together.wish(str(number), Kind.BOOKING, ClaimState.CONFIRMED, **options)
        wish.start, wish.end = together.now + ms(at), together.now + ms(at) + ms(length)
        planned, booked = planner.find(wish).booking, one_by_one.book(str(number), at, length, **options)
        assert (planned and (planned.worker, planned.grant)) == (booked and (booked.worker, booked.grant))
        if planned:
            planner.add(planned)

"""Planning many bookings in one request, which reuses what it has worked out."""

import random
from contextlib import suppress

import pytest

from dibs.core.claims.planner import Planner
from dibs.model.errors import DibsError
from dibs.model.states import ClaimState, Kind
from tests.support.fake_site import FakeSite, ms
from tests.support.tiers import by_tier


def planned(seed):
    rng, site = random.Random(seed), FakeSite()
    for name in "abc":
        site.worker(name, cpu=8, gpus=rng.choice([2, 4]))
    site.group("vision", "bob", guarantee={"gpu": rng.randint(2, 4)})
    for number in range(4):
        with suppress(DibsError):
            site.submit(f"job{number}", gpu=1, time=f"{rng.randint(2, 30)}h", user=rng.choice(["bob", "eve"]))
        site.book(f"booking{number}", f"{rng.randint(1, 30)}h", "2h", gpu=2, user=rng.choice(["bob", "eve"]))
    planner, places = site.core.planner(site.now), []
    for hour in range(2, 42):
        wish = site.wish("", Kind.BOOKING, ClaimState.CONFIRMED, gpu=rng.choice([1, 2, 2, 3, "1..4"]))
        wish.start = site.now + ms("1h") * hour
        wish.end = wish.start + ms(rng.choice(["1h", "1h", "1h", "2h"]))
        if found := planner.find(wish, asap=rng.random() < 0.2).booking:
            planner.add(found)
        places.append(found and (found.worker, found.grant, found.start))
    return places


@pytest.mark.parametrize("seed", range(by_tier(check=1, test=3, soak=100)))
def test_beside_a_guarantee_each_booking_gets_what_it_would_if_nothing_were_reused(seed, monkeypatch):
    places = planned(seed)
    monkeypatch.setattr(
        Planner, "_reclaimable", lambda self, one: self._guarantees.for_booking(one, self._now)
    )
    assert any(places) and places == planned(seed)

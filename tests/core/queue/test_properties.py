"""Seeded storms in which quotas, groups and guarantees change while jobs, leases and bookings come and go."""

import random
from contextlib import suppress

import pytest

from dibs.core import events, invariants
from dibs.core.scheduler import Scheduler
from dibs.model.errors import DibsError
from dibs.model.records import Claim
from dibs.model.resources import Needs, parse_shape
from dibs.model.states import ENDED, ClaimState, Kind
from dibs.store.db.connect import open_database
from dibs.store.store import Store
from tests.core.claims.test_properties import ClaimStorm
from tests.core.test_properties import USERS, StagedStorm, check_preemption_comes_to_rest
from tests.support.fake_site import ms
from tests.support.tiers import by_tier

GROUPS = ("nlp", "vision")


class GovernedStorm(ClaimStorm):
    def __init__(self, seed, store=None):
        self.opened_at = {}
        super().__init__(seed, store)
        self.plain = False

    def options(self):
        pick = self.rng.choice
        options = super().options() | {"group": pick([None, *GROUPS])}
        return {"gpu": pick([0, 0, 1]), "grace": pick(["0s", "10s", "3h"])} | options

    def limits(self):
        return self.rng.choice([{}, {"cpu": 2}, {"cpu": 5}, {"gpu": 1}, {"mem": "6GiB"}, {"weight": 3}])

    def govern(self):
        pick = self.rng.choice
        match pick(["group"] * 4 + ["remove", "user", "default"]):
            case "group":
                members = " ".join(self.rng.sample(USERS, pick([1, 1, 2])))
                guarantee = pick([{}, {"cpu": 2}, {"cpu": 4}, {"gpu": 1}, {"gpu": 2, "cpu": 2}])
                self.group(pick(GROUPS), members, guarantee, **self.limits())
            case "remove":
                self.apply(events.SetGroup(pick(GROUPS), None, admin=True))
            case "user":
                self.quota(pick(USERS), **self.limits())
            case "default":
                self.quota(None, **self.limits())

    def step(self):
        roll = self.rng.random()
        if roll < 0.1:
            self.govern()
        elif roll < 0.3:
            self.claim_step()
        else:
            super().step()
        self.pass_time("0s")

    def drain(self):
        for name in self.claims:
            self.release(name)
        for name in GROUPS:
            self.apply(events.SetGroup(name, None, admin=True))
        self.quota(None)
        super().drain()


class SteadyStorm(GovernedStorm, StagedStorm):
    """Its limits are set once, so they must always hold. Its tasks also prepare and share attempts."""

    def __init__(self, seed):
        super().__init__(seed)
        for _ in range(5):
            self.govern()
        self.group = self.quota = self.govern = lambda *_, **__: None

    def check_limits(self):
        for share in (*self.core.shares.values(), *self.core.shares.group_shares.values()):
            assert min(share.quota_left().values(), default=0) >= 0, f"{share.name} is over the quota"


def ask_everything(site, rng):
    """Asks as the server does, some time after the last event."""
    view, now = site.view, site.now + rng.choice([0, ms("3h")])
    for lane in list(site.core.queue.lanes.values()):
        assert view.why(lane.head, now).reasons, f"job {lane.head.job} waits with no reason"
    for user in USERS:
        shape = parse_shape(Needs(cpu=2, gpu=rng.choice([0, 1])))
        with suppress(DibsError):
            view.offers(Claim(0, Kind.LEASE, user, shape, ClaimState.WAITING, now, ttl_ms=1000), now)
        booking = Claim(-1, Kind.BOOKING, user, shape, ClaimState.CONFIRMED, now)
        booking.start, booking.end = now, now + ms("2h")
        view.planner(now).find(booking, asap=True)


def check_a_full_search_starts_nothing(site):
    site.apply(events.Tick())  # A new earmark can change the ranking, which shows at the next decision.
    core, before = site.core, (len(site.started), set(site.core.claims.waiting))
    core.queue.untried_lanes.update(dict.fromkeys(core.queue.lanes.values()))
    core.fleet.placement_dirty.update(dict.fromkeys(core.fleet.workers.values()))
    core.fleet.capacity_version += 1
    site.apply(events.Tick())
    assert (len(site.started), set(core.claims.waiting)) == before, f"{site.started[-1]} could have started"


def holdings(core):
    shares = {user: core.shares[user] for user in USERS} | core.shares.group_shares
    return {
        name: (
            [{r: n for r, n in held.items() if n} for held in (share.held, share.charged)],
            {run.attempt.key: (run.beyond_quota, run.guaranteed) for run in share.runs},
            set(share.bookings),
            share.most,
            share.guarantee,
        )
        for name, share in shares.items()
    }


def check_a_reload_gives_the_same_holdings(site):
    reloaded = Scheduler(site.now, site.policy, site.bound, site.store.load())
    reloaded.shares.mark_attempts()
    invariants.check(reloaded)
    assert holdings(reloaded) == holdings(site.core)


@pytest.mark.parametrize("seed", range(by_tier(check=3, test=6, soak=100)))
def test_the_counts_hold_nothing_startable_waits_and_everything_drains(seed, tmp_path):
    store = Store(open_database(str(tmp_path / "dibs.db")))
    with store.transaction():
        site = GovernedStorm(seed, store)
        for step in range(120):
            site.step()
            if site.rng.random() < 0.3:
                check_preemption_comes_to_rest(site)
            if step % 3 == 0:
                check_a_full_search_starts_nothing(site)
            if step % 20 == 19:
                check_a_reload_gives_the_same_holdings(site)
        site.drain()
        assert all(site.state(name) in ENDED for name in site.jobs) and not site.core.claims.live
    store.close()


@pytest.mark.parametrize("seed", range(by_tier(check=3, test=6, soak=100)))
def test_work_that_cannot_be_preempted_never_exceeds_a_quota(seed):
    site = SteadyStorm(seed)
    for _ in range(150):
        site.step()
        site.check_limits()
        check_preemption_comes_to_rest(site)
        check_a_full_search_starts_nothing(site)


@pytest.mark.parametrize("seed", range(by_tier(check=2, test=3, soak=50)))
def test_questions_get_answers_and_change_no_later_decision(seed):
    quiet, asked, rng = GovernedStorm(seed), GovernedStorm(seed), random.Random(seed)
    for _ in range(100):
        quiet.step()
        asked.step()
        assert (asked.started, asked.where(), asked.stopping) == (
            quiet.started,
            quiet.where(),
            quiet.stopping,
        )
        ask_everything(asked, rng)

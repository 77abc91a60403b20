"""Storms with leases and bookings in them, and restarts."""

from collections import Counter
from contextlib import suppress

import pytest

from dibs.core import events
from dibs.core.claims import expired_tasks
from dibs.core.scheduler import Scheduler
from dibs.model.errors import DibsError
from dibs.model.jobs.pauses import PausePhase, while_paused
from dibs.model.protocol.worker_messages import Report
from dibs.model.records import SITE_POOLS
from dibs.model.states import ENDED, Kind
from dibs.store.db.connect import open_database
from dibs.store.store import Store
from tests.core.claims.test_pools import extend, resize
from tests.core.test_properties import USERS, Storm
from tests.support.tiers import by_tier


class ClaimStorm(Storm):
    def __init__(self, seed, store, **settings):
        self.opened_at = {}
        super().__init__(seed, store, **settings)

    def apply(self, event):
        effects = super().apply(event)
        for claim in effects.changes.claims.values():
            if claim.kind is not Kind.LEASE and claim.state == "active":
                self.opened_at.setdefault(claim.id, (self.now, claim.start))
        used = Counter()
        held = [claim for claim in self.claims.values() if claim.holds_capacity]
        for holder in (*held, *(attempt for attempt in self.live.values() if attempt.claim is None)):
            pause = getattr(holder, "pauses", None) and holder.pauses.current
            paused = pause and pause.phase is PausePhase.PAUSED
            grant = while_paused(holder.grant, pause.gpu_bytes) if paused else holder.grant
            used.update({(holder.worker, name): amount for name, amount in grant})
        places = self.core.fleet.workers | {SITE_POOLS: self.core.fleet.pools}
        assert all(amount <= places[w].total[name] for (w, name), amount in used.items())
        return effects

    def advance(self, duration):
        self.pass_time(self.rng.choice(["1s", "5m", "40m"]))

    def claim_needs(self):
        pick = self.rng.choice
        return {"cpu": pick([1, 2, 4]), "gpu": pick([0, 0, 1, 0.5]), "user": pick(USERS)}

    def claim_step(self):
        pick, name, needs = self.rng.choice, f"c{len(self.names)}", self.claim_needs()
        live = [name for name, claim in self.claims.items() if claim.ended_at is None]
        with suppress(DibsError):
            match pick(["book"] * 3 + ["lease", "down"] + ["inside", "inside", "renew", "end"] * bool(live)):
                case "book":
                    how = pick([{}, {"asap": True}, {"preempt": True, "priority": 1, "admin": True}])
                    self.book(name, pick(["0s", "7m", "1h"]), pick(["10m", "2h"]), **needs, **how)
                case "down":
                    self.book(
                        name, "20m", "30m", kind=Kind.DOWNTIME, require=["name=w0"], preempt=True, admin=True
                    )
                case "lease":
                    self.lease(
                        name, pick(["10m", "3h"]), wait=pick([True, False]), **needs | {"alone": False}
                    )
                case "inside":
                    inside = pick(live)
                    self.submit(name, 2, inside=inside, user=self.claims[inside].user, grace="10s", retries=1)
                case "renew" if self.claims[chosen := pick(live)].kind is Kind.LEASE:
                    self.renew(chosen)
                case "end":
                    self.release(pick(live))

    def restart(self):
        self.core = core = Scheduler(self.now, self.policy, self.bound, self.store.load())
        self.jobs |= {self.names[job.id]: job for job in core.tasks.jobs.values()}
        self.claims |= {self.names[claim.id]: claim for claim in core.claims.live.values()}
        self.live = {
            run.attempt.key: run.attempt for w in core.fleet.workers.values() for run in w.attempts()
        }
        self.windowed, self.recalled = {}, set()
        for worker in core.fleet.workers.values():
            running = [(run.attempt.key, 0) for run in worker.attempts()]
            self.apply(events.Joined(worker.machine, Report(self.now, running)))


class PoolStorm(ClaimStorm):
    """Half of all that is asked for needs the site's pools, and bookings are also changed."""

    def __init__(self, seed, store):
        super().__init__(seed, store, pools=(("licence", 4), ("scratch", 3)))

    def apply(self, event):
        effects = super().apply(event)
        held = {claim.id: claim for claim in self.claims.values() if claim.holds_capacity}
        used = {None: Counter()} | {claim: Counter() for claim in held}
        for claim in held.values():
            used[None].update(dict(claim.grant))
        for attempt in self.live.values():
            claim = attempt.claim or self.task_ranges[attempt.job, attempt.position + 1].spec.claim
            used[claim].update(dict(attempt.grant))
        for claim, amounts in used.items():
            sizes = dict(held[claim].grant if claim else self.policy.pools)
            assert all(amounts[name] <= sizes.get(name, 0) for name in ("licence", "scratch"))
        return effects

    def pooled(self):
        return self.rng.choice(
            [{"licence": 1}, {"licence": "1..3"}, {"licence": 2, "scratch": 1}, {"scratch": 2}]
        )

    def options(self):
        return super().options() | self.rng.choice([{}, {"resource": self.pooled()}])

    def claim_needs(self):
        alone = {"alone": True, "resource": self.pooled(), "user": self.rng.choice(USERS)}
        beside = super().claim_needs()
        return self.rng.choice([alone, alone, beside, beside | {"resource": self.pooled()}])

    def claim_step(self):
        pick = self.rng.choice
        live = [name for name, one in self.claims.items() if one.kind is Kind.BOOKING and not one.ended_at]
        if not live or self.rng.random() < 0.6:
            super().claim_step()
            return
        name = pick(live)
        options = self.options() | {"inside": name, "user": self.claims[name].user}
        with suppress(DibsError):
            match pick(["submit", "submit", "submit", "extend", "resize"]):
                case "submit":
                    self.submit(f"c{len(self.names)}", **options | {"service": False, "cron": None})
                case "extend":
                    extend(self, name, "1h")
                case "resize":
                    resize(self, name, resource=self.pooled())


class PausingPoolStorm(PoolStorm):
    """Its jobs are also paused, by their users and by the scheduler."""

    def options(self):
        options = super().options()
        pausable = "nodes" not in options and self.rng.random() < 0.3
        return options | ({"pausable": True, "time": self.rng.choice(["5h", None])} if pausable else {})

    def step(self):
        if not self.live or self.rng.random() < 0.7:
            super().step()
            return
        with suppress(DibsError):
            name = self._name(self.rng.choice(list(self.live)))
            self.resume(name) if name in self.paused() else self.pause(name)

    def drain(self):
        self.apply(events.ResumeJob([events.Target(job.id) for job in self.jobs.values()], accepted=True))
        super().drain()


@pytest.mark.parametrize(
    ("storm", "seed"),
    [(ClaimStorm, seed) for seed in range(by_tier(check=5, test=8, soak=60))]
    + [(PoolStorm, seed) for seed in range(by_tier(check=2, test=3, soak=60))]
    + [(PausingPoolStorm, seed + 1) for seed in range(by_tier(check=1, test=2, soak=60))],
)
def test_every_confirmed_booking_opens_on_time_and_nothing_is_overcommitted(
    storm, seed, tmp_path, monkeypatch
):
    if seed % 2:
        monkeypatch.setattr(expired_tasks, "MOST_AT_ONCE", 1)
    store = Store(open_database(str(tmp_path / "dibs.db")))
    with store.transaction():
        site = storm(seed, store)
        for step in range(120):
            site.claim_step() if site.rng.random() < 0.3 else site.step()
            site.pass_time("0s")
            if step % 40 == 39:
                site.restart()
            assert all(claim.start > site.now for claim in site.claims.values() if claim.state == "confirmed")
        assert all(opened == start for opened, start in site.opened_at.values())
        for name in site.claims:
            site.release(name)
        while site.view.is_passing_on:
            site.apply(events.Tick())
        site.drain()
        assert all(site.state(name) in ENDED for name in site.jobs)
        assert store.load().claims == [] and not site.core.claims.live
    store.close()

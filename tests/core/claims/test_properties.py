"""Storms with leases and bookings in them, and restarts."""

from collections import Counter
from contextlib import suppress

import pytest

from dibs.core import events
from dibs.core.scheduler import Scheduler
from dibs.model.errors import DibsError
from dibs.model.protocol.worker_messages import Report
from dibs.model.states import ENDED, Kind
from dibs.store.db.connect import open_database
from dibs.store.store import Store
from tests.core.test_properties import USERS, Storm
from tests.support.tiers import by_tier


class ClaimStorm(Storm):
    def apply(self, event):
        effects = super().apply(event)
        for claim in effects.changes.claims.values():
            if claim.kind is not Kind.LEASE and claim.state == "active":
                self.opened_at.setdefault(claim.id, (self.now, claim.start))
        used = Counter()
        held = [claim for claim in self.claims.values() if claim.holds_capacity]
        for holder in (*held, *(attempt for attempt in self.live.values() if attempt.claim is None)):
            used.update({(holder.worker, name): amount for name, amount in holder.grant})
        assert all(amount <= self.core.fleet.workers[w].total[name] for (w, name), amount in used.items())
        return effects

    def advance(self, duration):
        self.pass_time(self.rng.choice(["1s", "5m", "40m"]))

    def claim_step(self):
        pick, name = self.rng.choice, f"c{len(self.names)}"
        needs = {"cpu": pick([1, 2, 4]), "gpu": pick([0, 0, 1, 0.5]), "user": pick(USERS)}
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
                    self.lease(name, pick(["10m", "3h"]), wait=pick([True, False]), **needs)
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


@pytest.mark.parametrize("seed", range(by_tier(check=5, test=8, soak=60)))
def test_every_confirmed_booking_opens_on_time_and_nothing_is_overcommitted(seed, tmp_path):
    store = Store(open_database(str(tmp_path / "dibs.db")))
    with store.transaction():
        ClaimStorm.opened_at = {}
        site = ClaimStorm(seed, store)
        for step in range(120):
            site.claim_step() if site.rng.random() < 0.3 else site.step()
            site.pass_time("0s")
            if step % 40 == 39:
                site.restart()
            assert all(claim.start > site.now for claim in site.claims.values() if claim.state == "confirmed")
        assert all(opened == start for opened, start in site.opened_at.values())
        for name in site.claims:
            site.release(name)
        site.drain()
        assert all(site.state(name) in ENDED for name in site.jobs)
        assert store.load().claims == [] and not site.core.claims.live
    store.close()

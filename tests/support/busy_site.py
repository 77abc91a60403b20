"""Drives the core through seeded workloads on many workers, and sums up each schedule in a digest.

`python -m tests.support.busy_site [SEEDS]` prints the digests. Compare them before and after a change that is
meant to leave every decision as it is.
"""

import hashlib
import random
import sys
from contextlib import suppress
from heapq import heappop, heappush

from dibs.core import events
from dibs.core.events import Dispatch
from dibs.model.errors import DibsError
from dibs.model.policy import Strategy
from dibs.model.protocol.worker_messages import StopAttempt
from dibs.model.states import LIVE_CLAIM
from tests.support.fake_site import FakeSite, ms

WORKLOADS = {
    "users": "",
    "limits": "limits",
    "oldest-first": "easy quotas groups",
    "backlog": "backlog quotas groups arrays",
    "quotas": "quotas limits",
    "groups": "quotas groups arrays",
    "preemption": "quotas groups preemption",
    "guarantees": "groups guarantees preemption",
    "claims": "quotas leases bookings",
    "everything": "limits quotas groups guarantees pools leases bookings preemption arrays odd",
}


class BusySite(FakeSite):
    """A site of 20 workers and 24 users, whose jobs arrive faster than they can run."""

    check_invariants = False

    def __init__(self, workload, seed):
        self.features = features = WORKLOADS[workload].split()
        pools = (("licence", 6),) if "pools" in features else ()
        super().__init__("easy" if "easy" in features else "default", strategy=Strategy.SPREAD, pools=pools)
        self.rng, self.ends, self.digest = random.Random(seed), [], hashlib.sha256()
        self.users = [f"user{number}" for number in range(24)]
        self.stretch = 30 if "backlog" in features else 1
        for number in range(20):
            self.worker(f"w{number}", cpu=8 + 8 * (number % 4 == 0), mem="64G", gpus=4 * (number % 3 == 0))
        if "quotas" in features:
            self.quota(None, cpu=16)
            for user in self.users[::3]:
                self.quota(user, cpu=self.rng.choice([8, 12, 200]), gpu=4, weight=self.rng.choice([1, 2]))
        for number in range(4) if "groups" in features else ():
            members = " ".join(self.users[5 * number : 5 * number + 6])
            guarantee = {"gpu": 4} if "guarantees" in features and number < 2 else None
            self.group(f"g{number}", members, guarantee, cpu=[24, 48, 64, 500][number], weight=1 + number % 2)

    def apply(self, event):
        effects = super().apply(event)
        for worker, order in effects.orders:
            if isinstance(order, Dispatch):
                key, longest_ms = order.attempt.key, order.spec.limit_ms or ms("4h") * self.stretch
                self.note(worker, key, order.attempt.grant)
                heappush(self.ends, (self.now + self.rng.randint(longest_ms // 10, longest_ms), key))
            elif isinstance(order, StopAttempt):
                self.note(worker, order.key)
                heappush(self.ends, (self.now, order.key))
        for _, claim in sorted(effects.changes.claims.items()):
            self.note(claim.id, claim.state.value, claim.worker)
        return effects

    def note(self, *decision):
        self.digest.update(repr((self.now, decision)).encode())

    def run(self, steps):
        for step in range(steps):
            until = self.now + self.rng.randrange(ms("1m") * self.stretch * (1 if step < steps / 2 else 8))
            while self.ends and self.ends[0][0] <= until:
                self.now, key = heappop(self.ends)
                if key in self.live:
                    self.end(self.live[key])
            self.now = until
            with suppress(DibsError):
                self.act(f"n{step}")
        return self.digest.hexdigest()[:12]

    def chance(self, feature, probability):
        return feature in self.features and self.rng.random() < probability

    def act(self, name):
        rng = self.rng
        user = rng.choice(self.users)
        needs = {"user": user, "cpu": rng.choice([1, 1, 2, 4, 8]), "mem": rng.choice(["1G", "8G", "30G"])}
        if groups := self.core.shares.memberships.get(user):
            needs["group"] = rng.choice(groups)
        if rng.random() < 0.2:
            needs["gpu"] = rng.choice([0.5, 1, 2, 4])
        claims = [one for one, claim in self.claims.items() if claim.state in LIVE_CLAIM]
        if self.chance("leases", 0.15):
            self.lease(name, rng.choice(["10m", "2h"]), wait=rng.random() < 0.7, **needs)
        elif self.chance("bookings", 0.08):
            self.book(name, f"{rng.randrange(300)}m", "1h", asap=True, **needs)
        elif claims and self.chance("leases", 0.25):
            self.use_claim(name, rng.choice(claims))
        elif self.chance("odd", 0.02):
            self.quota(user, cpu=rng.choice([8, 32]))
        elif self.chance("odd", 0.02):
            self.apply(events.Drain(f"w{rng.randrange(3)}", rng.random() < 0.5))
        else:
            self.submit(name, **needs | self.options())

    def use_claim(self, name, claim):
        if (choice := self.rng.random()) < 0.6:
            self.submit(name, user=self.claims[claim].user, inside=claim, tasks=3, time="20m")
        elif choice < 0.8 and self.claims[claim].ttl_ms:
            self.renew(claim)
        else:
            self.release(claim)

    def options(self):
        rng = self.rng
        minutes = rng.randrange(10, 600) if "limits" in self.features else rng.choice([30, 120, 600])
        options = {"time": f"{minutes * self.stretch}m" if rng.random() < 0.9 else None}
        if self.chance("arrays", 0.15):
            options["tasks"] = rng.choice([3, 3, 10, 70])
        if self.chance("preemption", 0.4):
            options |= {"preemptible": rng.random() < 0.7, "priority": rng.choice([-1, 0, 0, 1])}
        if self.chance("pools", 0.15):
            options["resource"] = {"licence": rng.choice([1, 4])}
        if self.chance("odd", 0.15):
            options |= rng.choice([{"nodes": 2}, {"cpu": "2..8"}, {"tasks": 5, "max_running": 2}])
        return options


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]) if sys.argv[1:] else 1):
        for workload in WORKLOADS:
            print(workload, seed, BusySite(workload, seed).run(400), flush=True)

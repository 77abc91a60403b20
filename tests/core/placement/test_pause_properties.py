"""Seeded storms in which jobs are paused for every cause, checked after each event."""

from contextlib import suppress

import pytest

from dibs.core import events
from dibs.model.errors import DibsError
from dibs.model.states import ENDED
from dibs.store.db.connect import open_database
from dibs.store.store import Store
from tests.core.test_properties import USERS, Storm, check_a_reload_equals_memory
from tests.support.tiers import by_tier


class PausingStorm(Storm):
    def __init__(self, seed, store):
        super().__init__(seed, store)
        self.plain = False
        if seed % 4 == 0:
            self.group("vision", "eve", guarantee={"cpu": 2})

    def options(self):
        options, pick = super().options(), self.rng.choice
        if "after_each" not in options:
            options["tasks"] = min(options["tasks"], 4)
        if "nodes" in options or self.rng.random() < 0.5:
            return options
        return options | {
            "pausable": True,
            "time": pick(["5h", "2d", None]),
            "mem": pick([None, "1GiB", "3GiB"]),
        }

    def step(self):
        rng, roll, live = self.rng, self.rng.random(), [self._name(key) for key in self.live]
        with suppress(DibsError):
            if self.asked and roll < 0.5:
                failure = "it is traced" if rng.random() < 0.1 else None
                key = rng.choice(list(self.asked))
                paused = self.core.fleet.workers[self.live[key].worker].attempt(key).is_pausing
                self.answer(self._name(key), failure if paused else None)
            elif roll < 0.8 or not live:
                super().step()
            elif roll < 0.86:
                self.apply(events.PauseJob([self.target(rng.choice(live))], "ada"))
            elif roll < 0.93:
                self.apply(events.ResumeJob([self.target(rng.choice(sorted(self.paused()) or live))]))
            elif roll < 0.97:
                options = {
                    "cpu": rng.choice([1, 2]),
                    "user": rng.choice(USERS),
                    "mem": rng.choice([None, "4GiB"]),
                }
                self.book(f"b{len(self.names)}", rng.choice(["1m", "20m"]), "10m", **options)
            else:
                self.lease(f"l{len(self.names)}", wait=True, user=rng.choice(USERS))

    def settle(self):
        """Carries out every order, which must not lead to more for ever."""
        for _ in range(10 * len(self.live) + 10):
            if self.asked:
                self.answer(self._name(next(iter(self.asked))))
            elif stopping := [key for key in self.live if key in self.stopping]:
                self.end(self.live[stopping[0]])
            else:
                return
        raise AssertionError("attempts are paused and resumed without end")

    def drain(self):
        for name, claim in self.claims.items():
            if claim.id in self.core.claims.live:
                self.release(name)
        self.apply(events.SetGroup("vision", None, admin=True))
        self.apply(events.ResumeJob([events.Target(job.id) for job in self.jobs.values()], accepted=True))
        super().drain()


def check_paused_jobs_are_explained(site):
    for name in site.paused():
        assert site.why(name).reasons


def check_nothing_that_could_resume_waits(site):
    for worker in site.core.fleet.workers.values():
        # The end of an attempt that is due in this very millisecond may not have been reported yet.
        ending = any(run.ends_at == site.now for run in worker.runs.values())
        for run in worker.paused:
            assert run.resumes_by is None or run.resumes_by > site.now - ending or not worker.usable


@pytest.mark.parametrize("seed", range(by_tier(check=1, test=2, soak=200)))
def test_the_promises_hold_and_everything_drains(seed, tmp_path):
    store = Store(open_database(str(tmp_path / "dibs.db")))
    with store.transaction():
        site = PausingStorm(seed, store)
        for step in range(200):
            site.step()
            check_paused_jobs_are_explained(site)
            if site.rng.random() < 0.3:
                site.settle()
                check_nothing_that_could_resume_waits(site)
            if step % 40 == 0:
                check_a_reload_equals_memory(site)
        site.drain()
        assert all(site.state(name) in ENDED for name in site.jobs)
        assert all(worker.free == worker.total for worker in site.core.fleet.workers.values())
    store.close()

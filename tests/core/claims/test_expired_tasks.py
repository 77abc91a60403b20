"""The tasks that had yet to start when their lease or booking ended."""

import pytest

from dibs.core import events
from dibs.core.claims import expired_tasks
from dibs.model.states import Reason, State
from tests.support.fake_site import FakeSite

NAMES = [f"j{number}" for number in range(10)]


@pytest.fixture(autouse=True)
def three_at_once(monkeypatch):
    monkeypatch.setattr(expired_tasks, "MOST_AT_ONCE", 3)


def tick_until_done(site):
    while site.core.next_tick() == site.now:
        assert len(site.apply(events.Tick()).changes.jobs) <= 3
    assert not site.view.is_passing_on


def test_the_jobs_of_cancelled_bookings_fail_a_few_in_each_event(site):
    site.worker(cpu=2)
    ids = [site.book(name, "1h", "1h").id for name in "ab"]
    for number, name in enumerate(NAMES):
        site.submit(name, inside="ab"[number % 2])
    assert len(site.apply(events.EndClaims(ids)).changes.jobs) == 3
    assert f"the lease or booking {ids[1]}, which it was to run in, ended" in site.why("j9").reasons[0]
    assert site.book("next", "1h", "1h", cpu=2)
    tick_until_done(site)
    assert {site.reason(name) for name in NAMES} == {Reason.EXPIRED}
    assert not (site.core.tasks.by_claim or site.core.tasks.claim_queues)


def test_no_job_starts_in_a_lease_that_has_ended(site):
    site.worker(cpu=1)
    site.lease("lease")
    for name in NAMES:
        site.submit(name, inside="lease")
    site.submit("outside")
    site.release("lease")
    site.finish("j0")
    assert site.state("j9") is State.QUEUED and site.running() == {"outside"}
    tick_until_done(site)
    assert {site.reason(name) for name in NAMES} == {Reason.EXPIRED} and site.started == ["j0", "outside"]


def test_no_job_prepares_in_a_lease_that_has_ended(site):
    site.worker(cpu=2)
    site.lease("lease", cpu=2)
    site.submit("running", inside="lease", grace="30s")
    for name in NAMES:
        site.submit(name, inside="lease", cpu=2)
    site.submit("cleanup", inside="lease", prepares=True, after_any="j0")
    site.release("lease")
    assert site.state("cleanup") is State.QUEUED
    tick_until_done(site)
    assert site.reason("cleanup") is Reason.EXPIRED


def test_a_new_scheduler_fails_the_rest(site):
    site.worker(cpu=1)
    site.book("booking", "1h", "1h")
    for name in NAMES:
        site.submit(name, inside="booking")
    site.release("booking")
    site.restart()
    tick_until_done(site)
    assert {site.reason(name) for name in NAMES} == {Reason.EXPIRED}


@pytest.mark.parametrize("restart", [False, True])
def test_no_job_starts_in_a_pool_booking_that_has_ended_though_a_worker_is_free(restart):
    site = FakeSite(pools=(("licence", 1),))
    site.worker(cpu=1)
    site.book("booking", "0s", "1h", alone=True, resource={"licence": 1})
    site.submit("j0", inside="booking", resource={"licence": 1}, grace="30s")
    for name in NAMES[1:]:
        site.submit(name, inside="booking")
    site.release("booking")
    assert site.told_to_stop() == {"j0"} and site.state("j9") is State.QUEUED
    if restart:
        site.restart()
    site.worker("idle", cpu=8)
    tick_until_done(site)
    assert {site.reason(name) for name in NAMES[1:]} == {Reason.EXPIRED} and site.started == ["j0"]


def test_no_job_prepares_for_a_pool_booking_that_has_ended():
    site = FakeSite(pools=(("licence", 1),))
    site.worker(cpu=1)
    site.book("booking", "0s", "1h", alone=True, resource={"licence": 1})
    site.submit("running", inside="booking", resource={"licence": 1}, grace="30s")
    for name in NAMES:
        site.submit(name, tasks=2, inside="booking", prepares=True)
    site.release("booking")
    site.worker("idle", cpu=8)
    assert site.state("j9") is State.QUEUED and "idle" not in site.preparing().values()

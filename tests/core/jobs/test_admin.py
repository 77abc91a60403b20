"""What an admin sets stays set, and what the scheduler does by itself is recorded."""

import pytest

from dibs.core import events
from dibs.model.errors import NotAllowedError
from dibs.model.protocol.worker_messages import StopAttempt
from tests.support.fake_site import ms


@pytest.fixture
def site(site):
    site.worker(cpu=2)
    return site


def impose(site, name, time=None, priority=None):
    site.apply(events.UpdateJob(site.target(name), priority, time and ms(time), admin=True, binding=True))


def submit_identical(site, *names, **options):
    for name in names:
        site.submit(name, cache=True, **options)
        site.identify(name)


def test_the_owner_may_lower_an_admins_values_but_not_raise_them(site):
    site.submit("a", time="9h")
    impose(site, "a", time="1h", priority=-5)
    for change in ({"time": "61m"}, {"more": "1s"}, {"priority": -4}):
        with pytest.raises(NotAllowedError, match="only an admin can raise it"):
            site.update("a", admin=False, **change)
    site.update("a", time="5m", priority=-9, admin=False)
    site.update("a", time="1h", priority=-5, admin=False)
    assert (site.task_range("a").spec.limit_ms, site.task_range("a").spec.priority) == (ms("1h"), -5)


@pytest.mark.parametrize("priority", [-1, 5])
def test_a_booking_is_no_way_around_a_lowered_priority(site, priority):
    booking = site.book("later", "1h", "1h")
    site.submit("busy", cpu=2, time="30m")
    site.submit("a")
    impose(site, "a", priority=priority)
    move = events.UpdateJob(site.target("a"), claim=booking.id)
    if priority < 0:
        with pytest.raises(NotAllowedError, match="only an admin can move it into a booking"):
            site.apply(move)
    else:
        site.apply(move)
    assert site.task_range("a").spec.claim == (None if priority < 0 else booking.id)


def test_an_identical_job_neither_extends_nor_raises_nor_inherits_a_limited_run(site):
    submit_identical(site, "a", "b", time="9h")
    impose(site, "a", time="1h", priority=-5)
    site.update("b", time="8h", admin=False)
    assert (site.task_range("a").spec.limit_ms, site.task_range("a").spec.priority) == (ms("1h"), -5)
    site.update("b", time="1h", admin=False)
    site.cancel("a")
    assert site.told_to_stop() == {"a"}
    site.finish("a")
    assert site.running() == {"b"}


def test_an_identical_job_does_not_wait_behind_a_lowered_one(site):
    site.submit("busy", cpu=2)
    submit_identical(site, "a", "b", cpu=2)
    site.submit("other", cpu=2)
    impose(site, "a", priority=-5)
    site.identify("a")
    assert site.task_range("a").spec.priority == -5
    site.finish("busy")
    assert site.running() == {"b"}


def test_force_hurries_a_task_that_is_already_stopping(site):
    site.submit("a", grace="1h")
    site.cancel("a")
    site.advance("1m")
    effects = site.core.apply(events.Cancel([site.target("a")], force=True), site.now)
    assert effects.orders == [("w", StopAttempt(site.attempt("a").key, 0))]


def recorded(site, event, after="0s"):
    changes = site.core.apply(event, site.now + ms(after)).changes
    return [(entry.actor, entry.action, entry.owner) for entry in changes.audit]


def test_an_abandoned_job_and_an_expired_lease_are_recorded(site):
    for name in ("ended", "abandoned"):
        site.submit(name, keepalive_ms=ms("1m"))
    site.finish("ended")
    site.lease("forgotten", user="bob")
    assert recorded(site, events.Tick(), "3m") == [
        (None, "job.abandon", "ada"),
        (None, "lease.expire", "bob"),
    ]


@pytest.mark.parametrize("drained", [False, True])
def test_only_a_worker_that_was_in_service_is_recorded_as_lost(site, drained):
    site.apply(events.Drain("w", drained))
    assert recorded(site, events.Lost("w")) == [(None, "worker.lose", None)] * (not drained)


def test_why_says_who_drained_a_worker_even_after_it_rejoins_or_stops(site):
    site.apply(events.Drain("w", by="root", reason="a new disk"))
    site.apply(events.Drain("w", by="boss"))
    site.worker(cpu=2)
    site.submit("a")
    assert site.why("a").reasons == ["w takes no work: it is drained by root: a new disk."]
    site.apply(events.Left("w", stopping=True))
    assert site.why("a").reasons == ["w takes no work: it is stopped, and drained by root: a new disk."]

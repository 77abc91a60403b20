"""The bookings of a worker that is lost or removed move a few in each event."""

import pytest

from dibs.core import events
from dibs.core.claims import moves
from dibs.model.states import ClaimState, Kind

NAMES = [f"b{hour}" for hour in range(1, 11)]


@pytest.fixture
def site(site, monkeypatch):
    monkeypatch.setattr(moves, "MOST_AT_ONCE", 3)
    site.worker("old", cpu=1)
    for name in reversed(NAMES):
        site.book(name, f"{name[1:]}h", "1h")
    return site


def on(site, worker):
    return [name for name in NAMES if site.claims[name].worker == worker]


def tick_until_done(site):
    while site.core.next_tick() == site.now:
        assert len(site.apply(events.Tick()).changes.claims) <= 3


@pytest.mark.parametrize("event", [events.Lost, events.Remove])
@pytest.mark.parametrize("restarted", [False, True])
def test_the_soonest_move_first_and_the_rest_follow(site, event, restarted):
    site.worker("new", cpu=1)
    site.lose("old", event)
    assert on(site, "new") == NAMES[:3]
    if restarted:
        site.restart()
        tick_until_done(site)
        site.worker("too small", cpu=0.5)
        tick_until_done(site)
        site.worker("new", cpu=1)
    tick_until_done(site)
    assert on(site, "new") == NAMES and all("so it was moved" in one.note for one in site.claims.values())
    assert ("old" in site.view.workers) == (event is events.Lost)


def test_after_a_restart_a_removal_waits_a_minute_for_workers_to_reconnect(site):
    site.worker("new", cpu=1)
    site.lose("old", events.Remove)
    site.restart()
    site.lose("old", events.Remove)
    site.pass_time("59s")
    assert len(site.view.claims) == len(NAMES)
    site.pass_time("1s")
    tick_until_done(site)
    assert "old" not in site.view.workers and len(site.view.claims) == 3


def test_after_a_restart_the_owners_on_a_lost_worker_are_told_though_nothing_joins(site):
    site.lose("old")
    site.restart()
    site.pass_time("61s")
    assert all("so it waits for one" in one.note for one in site.claims.values())


def test_a_worker_that_disconnects_for_a_moment_during_a_removal_still_gets_the_bookings(site):
    site.worker("new", cpu=1)
    site.lose("old", events.Remove)
    site.apply(events.Left("new"))
    tick_until_done(site)
    site.worker("new", cpu=1)
    tick_until_done(site)
    assert on(site, "new") == NAMES and "old" not in site.view.workers


def test_lost_workers_take_turns_and_joins_do_not_keep_a_pass_from_its_end(site):
    site.worker("small", cpu=0.5)
    site.book("open", "0s", "1h", cpu=0.5, prefer=["name=small"], require=["name!=old"])
    site.worker("spare", cpu=0.5)
    site.lose("old")
    site.lose("small")
    for _ in range(4):
        site.worker("spare", cpu=0.5)
        site.apply(events.Tick())
    assert (site.claims["open"].worker, site.claims["open"].state) == ("spare", ClaimState.ACTIVE)
    assert all(site.claims[name].note for name in NAMES)


def test_a_removed_worker_goes_once_the_bookings_that_cannot_move_have_ended(site):
    assert site.book("downtime", "1d", "1h", kind=Kind.DOWNTIME, require=["name=old"], admin=True)
    site.lose("old", events.Remove)
    site.release("b9")
    tick_until_done(site)
    assert [name for name in NAMES if site.claims[name].state is not ClaimState.DISPLACED] == ["b9"]
    assert not (site.view.workers or site.view.claims)


@pytest.mark.parametrize("event", [events.Lost, events.Remove])
def test_a_worker_that_returns_meanwhile_keeps_the_rest(site, event):
    site.worker("new", cpu=1)
    site.lose("old", event)
    site.worker("old", cpu=1)
    tick_until_done(site)
    assert on(site, "old") == NAMES[3:] and not site.view.workers["old"].machine.removed


def test_workers_that_join_in_a_row_do_not_each_search(site):
    site.lose("old")
    tick_until_done(site)
    for number in range(3):
        site.worker(f"new{number}", cpu=1)
    assert on(site, "old") == NAMES[3:]
    tick_until_done(site)
    assert not on(site, "old")

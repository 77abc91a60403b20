"""A series or a workflow is searched for in turns, and is still booked whole or not at all."""

import asyncio
import cProfile
import pstats
from copy import copy
from itertools import pairwise
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from dibs.config.settings import parse_settings
from dibs.core import events
from dibs.core.claims import expired_tasks
from dibs.model.errors import BusyError
from dibs.model.jobs.spec import JobSpec, Workflow
from dibs.model.text.units import MINUTE
from dibs.server.api.principal import Principal
from dibs.server.claims import paced_planning
from dibs.server.claims.booking_routes import cancel_booking
from dibs.server.claims.schemas import BookingChange, BookingSpec, Cancellation, When
from dibs.server.jobs import submit
from dibs.store.db.connect import open_database
from dibs.store.store import Store
from tests.server.claims.idle_site import IdleSite

DAYS = 20
DAILY = BookingSpec(cron="0 9 * * *", length="1h", at="2099-03-01", repeat_until=f"2099-03-{DAYS}")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a test's coroutine on a site of some workers, where a draft pauses after every booking."""
    monkeypatch.setattr(paced_planning, "PLANNING_TURN_S", 0)

    def run(test, workers):
        async def main():
            await (site := IdleSite(store)).join(workers)
            return await test(site)

        store = Store(open_database(str(tmp_path / f"{workers}.db")))
        try:
            return asyncio.run(main())
        finally:
            store.close()

    return run


def test_others_are_served_during_a_draft_and_see_nothing_of_it(run):
    async def test(site):
        booking, turns = asyncio.create_task(site.book(DAILY)), 0
        while not site.loop.view.claims:
            assert site.calendars() == {"w0": []}
            await asyncio.sleep(0)
            turns += 1
        assert turns >= DAYS and len((await booking).bookings) == len(site.calendars()["w0"]) == DAYS

    run(test, workers=1)


def test_series_that_are_drafted_at_once_get_different_workers_and_the_last_gets_nothing(run):
    async def test(site):
        answers = await asyncio.gather(*(site.book(DAILY) for _ in range(5)), return_exceptions=True)
        (refused,) = [answer for answer in answers if isinstance(answer, Exception)]
        assert isinstance(refused, BusyError) and "held by booking" in refused.message
        assert [len(calendar) for calendar in site.calendars().values()] == [DAYS] * 4
        assert sorted(site.loop.view.claims) == list(range(1, 4 * DAYS + 1))

    run(test, workers=4)


def test_a_slot_that_is_taken_during_the_draft_is_found_elsewhere(run):
    async def test(site):
        series = asyncio.create_task(site.book(DAILY))
        await asyncio.sleep(0)
        (single,) = (await site.book(BookingSpec(at="2099-03-01 09:30", length="1h"))).bookings
        plan = await series
        assert (single.id, single.worker, plan.misses) == (1, "w0", 1)
        assert [one.worker for one in plan.bookings] == ["w1"] + ["w0"] * (DAYS - 1)

    run(test, workers=2)


def test_a_worker_may_be_removed_during_the_draft(run):
    async def test(site):
        series = asyncio.create_task(site.book(DAILY))
        await asyncio.sleep(0)
        await site.apply(events.Left("w0", stopping=True), events.Remove("w0"))
        assert [one.worker for one in (await series).bookings] == ["w1"] * DAYS

    run(test, workers=2)


def test_a_series_that_may_preempt_spares_what_was_booked_during_its_draft_if_a_worker_is_free(run):
    async def test(site):
        site.context.caller = Principal("root", admin=True)
        series = asyncio.create_task(site.book(replace(DAILY, preempt=True)))
        await asyncio.sleep(0)
        bob = copy(site)
        bob.context = SimpleNamespace(commit_loop=site.loop, caller=Principal("bob", admin=False))
        await bob.book(BookingSpec(at="2099-03-01 09:30", length="1h"))
        plan = await series
        assert plan.displaced == [] and plan.bookings[0].worker == "w1"

    run(test, workers=2)


def test_a_draft_begins_again_when_the_scheduler_is_reloaded(run):
    async def test(site):
        (single,) = (await site.book(BookingSpec(at="2099-03-15 09:30", length="1h"))).bookings
        series = asyncio.create_task(site.book(DAILY))
        await asyncio.sleep(0)
        site.loop.use_settings(parse_settings({"placement": "spread"}))
        await site.join(1)
        await site.apply(events.EndClaims([single.id]))
        assert len((await series).bookings) == DAYS

    run(test, workers=1)


def test_a_series_may_move_to_another_worker_while_its_change_is_drafted(run):
    async def test(site):
        first, change = (await site.book(DAILY)).bookings[0], BookingChange(extend_by="10m", series=True)

        def search(plan):
            return plan.change(site.loop.store.queries.claim(first.id), change)

        changing = asyncio.create_task(paced_planning.commit(site.context, "resize", When(), search))
        await asyncio.sleep(0)
        await site.apply(events.Left("w0", stopping=True), events.Remove("w0"))
        await changing
        assert [one.end - one.start for one in site.calendars()["w1"]] == [70 * MINUTE] * DAYS

    run(test, workers=2)


def test_a_cancel_that_is_stored_succeeds_though_the_server_stops_before_its_jobs_have_failed(
    run, monkeypatch
):
    async def test(site):
        loop, caller = site.loop, site.context.caller
        (booking,) = (await site.book(BookingSpec(at="2099-03-15 09:30", length="1h"))).bookings
        steps = {f"s{number}": JobSpec(command=["true"], booking=str(booking.id)) for number in range(20)}
        jobs = submit.validated_jobs(loop, caller, Workflow(steps))
        await loop.transact(lambda: submit.Submission(loop, caller, jobs).commit())
        cancel = asyncio.create_task(cancel_booking.fn(site.context, str(booking.id), Cancellation()))
        await asyncio.sleep(0)
        await loop.close()
        assert (await cancel).state == "cancelled" and loop.view.is_passing_on

    monkeypatch.setattr(expired_tasks, "MOST_AT_ONCE", 3)
    run(test, workers=1)


def test_a_cancelled_draft_leaves_nothing_on_the_calendars(run):
    async def test(site):
        series = asyncio.create_task(site.book(DAILY))
        await asyncio.sleep(0)
        series.cancel()
        await asyncio.wait([series])
        assert site.calendars() == {"w0": []} and not site.loop.view.claims

    run(test, workers=1)


def test_steps_that_were_drafted_from_the_present_move_along_with_the_clock(run):
    async def test(site):
        steps = {f"s{number}": JobSpec(command=["true"], time="1h") for number in range(10)}
        plan = await site.book(BookingSpec(asap=True, workflow=Workflow(steps)))
        assert plan.misses == 0
        for worker in ("w0", "w1"):
            slots = [one for one in plan.bookings if one.worker == worker]
            assert len(slots) == 5 and slots[0].start == slots[0].created_at
            assert all(first.end == second.start for first, second in pairwise(slots))

    run(test, workers=2)


def test_the_step_that_books_does_not_search_the_fleet(run, monkeypatch):
    async def calls_in_step(site):
        for _ in range(len(site.calendars()) - 1):
            await site.book(DAILY)
        transact, profile = site.loop.transact, cProfile.Profile()
        site.loop.transact = lambda step: transact(lambda: profile.runcall(step))
        await site.book(DAILY)
        return pstats.Stats(profile).total_calls

    monkeypatch.setattr(paced_planning, "PLANNING_TURN_S", 1)
    assert run(calls_in_step, workers=20) <= 1.2 * run(calls_in_step, workers=2)


def test_a_step_of_a_long_chain_costs_no_more_to_plan_than_one_of_a_short_chain(run, monkeypatch):
    async def calls_per_step(site):
        steps = {
            f"s{n}": JobSpec(command=["true"], time="1h", after=[f"s{n - 1}"][:n]) for n in range(length)
        }
        with cProfile.Profile() as profile:
            await site.book(BookingSpec(at="2099-03-01", workflow=Workflow(steps)))
        return pstats.Stats(profile).total_calls / length

    monkeypatch.setattr(paced_planning, "PLANNING_TURN_S", 60)
    length = 400
    long = run(calls_per_step, workers=1)
    length = 50
    assert long <= 1.1 * run(calls_per_step, workers=2)

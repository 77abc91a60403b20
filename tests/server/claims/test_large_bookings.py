"""A series or workflow that is too large for one commit is booked, or cancelled, whole or not at all."""

import asyncio
from collections import Counter
from contextlib import closing, suppress
from copy import copy
from itertools import count, islice, pairwise
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from dibs.core import events
from dibs.model.errors import BusyError, DibsError
from dibs.model.jobs.spec import JobSpec, Workflow
from dibs.model.resources import Needs
from dibs.server.api.principal import Principal
from dibs.server.claims import large_bookings
from dibs.server.claims.booking_routes import cancel_booking
from dibs.server.claims.schemas import BookingSpec, Cancellation
from dibs.server.jobs import submit
from dibs.server.jobs.bulk import large_submissions
from dibs.server.jobs.bulk.pieces import PIECE
from dibs.server.process.recovery import keep_recovering
from dibs.store.db.connect import open_database
from dibs.store.store import Store
from tests.server.claims.idle_site import IdleSite

SIZE = PIECE + 20
STEPS = {f"s{number}": JobSpec(command=["true"], time="1h") for number in range(SIZE)}
WORKFLOW = BookingSpec(at="2099-03-01", workflow=Workflow(STEPS))
DAILY = BookingSpec(cron="0 9 * * *", length="1h", at="2099-01-01", repeat_until="2100-06-04")
LAST_DAY = BookingSpec(at="2100-06-04 09:30", length="1h")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a coroutine on a new leader of a site with one worker. Each commit holds a whole piece."""
    monkeypatch.setattr(large_bookings, "PLANNING_TURN_S", 60)

    def run(test, name="site", **settings):
        async def main():
            await large_submissions.recover((site := IdleSite(store, **settings)).loop)
            await site.join(1)
            return await test(site)

        with closing(Store(open_database(str(tmp_path / f"{name}.db")))) as store:
            return asyncio.run(main())

    return run


def states(site):
    return Counter(claim.state for claim in site.loop.view.claims.values())


def acting_as(site, user, admin=False):
    other = copy(site)
    other.context = SimpleNamespace(commit_loop=site.loop, caller=Principal(user, admin))
    return other


async def once_some_are_held(site, spec):
    booking = asyncio.create_task(site.book(spec))
    while not (site.loop.view.claims or booking.done()):
        await asyncio.sleep(0)
    assert set(states(site)) == {"tentative"}
    return booking


async def sweep(site):
    sweeping = asyncio.create_task(keep_recovering(site.loop))
    while states(site)["tentative"]:
        await asyncio.sleep(0)
    sweeping.cancel()


def test_no_commit_of_a_large_workflow_changes_more_than_a_piece(run):
    async def test(site):
        sizes = []
        site.loop.add_writer(lambda changes: sizes.append(len(changes.claims) + len(changes.jobs)))
        slots = (await site.book(WORKFLOW)).bookings
        assert max(sizes) == PIECE and states(site) == {"confirmed": SIZE}
        assert all(first.end == second.start for first, second in pairwise(slots))
        assert [len([*site.loop.view.jobs_meant_for(slot.id)]) for slot in slots] == [1] * SIZE
        sizes.clear()
        await cancel_booking.fn(site.context, str(slots[0].id), Cancellation())
        assert max(sizes) == 2 * PIECE and not (site.loop.view.claims or site.loop.view.jobs)

    run(test)


def test_the_first_slot_of_a_large_workflow_has_not_begun_when_it_is_held(run):
    async def test(site):
        first = (await site.book(replace(WORKFLOW, at=None, asap=True))).bookings[0]
        assert first.start - first.created_at == SIZE // 2

    run(test)


def test_a_large_workflow_waits_for_the_site_resource_that_it_holds(run):
    async def test(site):
        licence = Needs(resource={"licence": 1})
        (taken,) = (await site.book(BookingSpec(at="2099-03-02", length="1h", needs=licence))).bookings
        *slots, hold = (await site.book(replace(WORKFLOW, asap=True, needs=licence))).bookings
        assert hold.start == slots[0].start == taken.end and hold.held_for == tuple(one.id for one in slots)
        assert states(site) == {"confirmed": SIZE + 2}

    run(test, site_resource={"licence": 1})


def test_nothing_stays_of_a_series_whose_last_slot_is_taken_while_the_first_are_held(run, monkeypatch):
    async def test(site):
        series = await once_some_are_held(site, DAILY)
        (single,) = (await acting_as(site, "bob").book(LAST_DAY)).bookings
        with pytest.raises(BusyError, match=f"at 2100-06-04.* held by booking {single.id}"):
            await series
        assert list(site.loop.view.claims) == [single.id]

    monkeypatch.setattr(large_bookings, "PLANNING_TURN_S", 0)
    run(test)


@pytest.mark.parametrize("spec", [DAILY, WORKFLOW], ids=["series", "workflow"])
def test_a_request_begins_again_if_a_slot_is_displaced_while_it_is_held(run, spec):
    async def test(site):
        booking = await once_some_are_held(site, spec)
        await site.apply(events.EndClaims([2], note="downtime took its capacity"))
        slots = (await booking).bookings
        assert slots[0].id > SIZE and list(site.loop.view.claims) == [slot.id for slot in slots]
        assert states(site) == {"confirmed": SIZE}

    run(test)


@pytest.mark.parametrize("size", [2, SIZE])
@pytest.mark.parametrize("needs", [{}, {"resource": {"licence": 1}}], ids=["CPU", "licence"])
def test_a_workflow_for_now_waits_for_the_grace_of_a_preemptible_job(run, size, needs):
    async def test(site):
        job = JobSpec(command=["true"], preemptible=True, grace="30s", **needs)
        steps = submit.validated_jobs(site.loop, site.context.caller, Workflow({"": job}))
        await large_submissions.submit(site.loop, site.context.caller, steps)
        workflow = Workflow(dict(islice(STEPS.items(), size)))
        first = (await site.book(BookingSpec(workflow=workflow, needs=Needs(**needs)))).bookings[0]
        assert first.id == 2 and 30_000 <= first.start - first.created_at <= 30_000 + SIZE

    run(test, site_resource={"licence": 1})


def test_every_slot_of_a_large_chain_ends_as_cancelled(run):
    async def test(site):
        chain = {name: replace(STEPS[name], after=[before]) for before, name in pairwise(STEPS)}
        slots = (await site.book(replace(WORKFLOW, workflow=Workflow(STEPS | chain)))).bookings
        await cancel_booking.fn(site.context, str(slots[0].id), Cancellation())
        assert {site.loop.store.queries.claim(slot.id).state for slot in slots} == {"cancelled"}

    run(test)


def test_a_series_that_may_preempt_displaces_what_is_booked_while_its_first_slots_are_held(run, monkeypatch):
    async def test(site):
        series = await once_some_are_held(acting_as(site, "root", admin=True), replace(DAILY, preempt=True))
        (single,) = (await site.book(LAST_DAY)).bookings
        assert (await series).displaced == [single.id] and states(site) == {"confirmed": SIZE}

    monkeypatch.setattr(large_bookings, "PLANNING_TURN_S", 0)
    run(test)


def test_of_two_large_series_that_want_the_same_slots_one_gets_them(run):
    async def test(site):
        racing = (acting_as(site, user).book(DAILY) for user in ("ada", "bob"))
        answers = await asyncio.gather(*racing, return_exceptions=True)
        assert sum(isinstance(answer, BusyError) for answer in answers) == 1
        assert states(site) == {"confirmed": SIZE}

    run(test)


def test_a_large_series_that_displaces_something_is_one_commit(run):
    async def test(site):
        await site.book(LAST_DAY)
        seen = set()
        site.loop.subscribe(lambda _: seen.update(states(site)))
        plan = await acting_as(site, "root", admin=True).book(replace(DAILY, preempt=True))
        assert plan.displaced == [1] and seen == {"confirmed"}

    run(test)


def test_what_an_interrupted_request_has_held_is_not_in_the_way_of_the_next(run):
    async def test(site):
        (await once_some_are_held(site, WORKFLOW)).cancel()
        await asyncio.sleep(0)
        assert len((await site.book(WORKFLOW)).bookings) == len(site.loop.view.claims) == SIZE

    run(test)


def stop_after(site, commits):
    """Makes the leader's later commits impossible, as a crash does."""
    counter = count(1)
    site.loop.subscribe(lambda _: setattr(site.loop, "closed", next(counter) >= commits))


async def live_after_restart(site):
    await sweep(site)
    return states(site)["confirmed"], len(site.loop.view.claims), len(site.loop.view.jobs)


def test_a_crash_after_any_commit_leaves_all_of_a_workflow_or_none(run):
    async def book(site):
        stop_after(site, commits)
        with suppress(DibsError):
            return await site.book(WORKFLOW)

    outcomes = []
    for commits in count(1):
        finished = run(book, commits)
        outcomes.append(run(live_after_restart, commits))
        if finished:
            break
    assert outcomes == [(0, 0, 0)] * 3 + [(SIZE, SIZE, SIZE)] * 5


def test_a_crash_after_the_first_commit_of_a_cancel_leaves_none_of_a_workflow(run):
    async def cancel(site):
        first = (await site.book(WORKFLOW)).bookings[0]
        stop_after(site, 1)
        with pytest.raises(DibsError) as stopped:
            await cancel_booking.fn(site.context, str(first.id), Cancellation())
        assert "the server will finish it later" in stopped.value.hint

    run(cancel)
    assert run(live_after_restart) == (0, 0, 0)

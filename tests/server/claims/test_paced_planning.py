"""A series or a workflow is searched for in turns, and is still booked whole or not at all."""

import asyncio
import cProfile
import pstats
from itertools import pairwise
from types import SimpleNamespace

import pytest

from dibs.config.settings import parse_settings
from dibs.core import events
from dibs.model.errors import BusyError
from dibs.model.jobs.spec import JobSpec, Workflow
from dibs.model.protocol.worker_messages import Report
from dibs.model.records import WorkerInfo
from dibs.server.api.principal import Principal
from dibs.server.claims import paced_planning
from dibs.server.claims.schemas import BookingSpec
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.jobs import submit
from dibs.store.db.connect import open_database
from dibs.store.store import Store
from dibs.system import clock

DAYS = 20
DAILY = BookingSpec(cron="0 9 * * *", length="1h", at="2099-03-01", repeat_until=f"2099-03-{DAYS}")


class Site:
    """A commit loop whose workers have one CPU each, and run nothing."""

    built_in = None
    now, steady = staticmethod(clock.now), staticmethod(clock.steady)

    def __init__(self, store):
        self.loop = CommitLoop("lab", store, parse_settings({}), self, self, pytest.fail)
        self.context = SimpleNamespace(commit_loop=self.loop, caller=Principal("ada", admin=False))

    def later(self, delay_ms, callback):
        return asyncio.get_running_loop().call_later(delay_ms / 1000, callback).cancel

    def transmit(self, worker, packet):
        pass

    async def apply(self, *some):
        await self.loop.transact(lambda: [self.loop.apply(event) for event in some])

    async def join(self, count):
        machines = (WorkerInfo(f"w{number}", (("cpu", 1000),)) for number in range(count))
        await self.apply(*(events.Joined(machine, Report(clock.now())) for machine in machines))

    async def book(self, spec):
        workflow = spec.workflow
        steps = (
            submit.validated_jobs(self.loop, self.context.caller, workflow, booked=True) if workflow else {}
        )

        def take(plan):
            plan.take()
            return plan

        return await paced_planning.commit(self.context, spec, lambda plan: plan.new(spec, steps), take)

    def calendars(self):
        return {name: list(worker.calendar) for name, worker in self.loop.view.workers.items()}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a test's coroutine on a site of some workers, where a draft pauses after every booking."""
    monkeypatch.setattr(paced_planning, "TURN_S", 0)

    def run(test, workers):
        async def main():
            await (site := Site(store)).join(workers)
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

    monkeypatch.setattr(paced_planning, "TURN_S", 1)
    assert run(calls_in_step, workers=20) <= 1.2 * run(calls_in_step, workers=2)

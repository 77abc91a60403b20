"""Timers that run out together are handled a few in each event, and no task starts meanwhile."""

import pytest

from dibs.core import events
from dibs.core.jobs import tasks
from dibs.model.states import Reason
from tests.support.fake_site import START, ms

JOBS = [f"j{number}" for number in range(10)]
LIMITS = {"queue-timeout": {"queue_timeout": "1h"}, "deadline": {"end_by": START + ms("1h") - 1}}


@pytest.fixture
def busy(site, monkeypatch):
    monkeypatch.setattr(tasks, "MOST_TIMERS_AT_ONCE", 3)
    site.worker(cpu=1)
    site.submit("first")
    return site


def tick_until_done(site):
    """Returns the number of jobs that each tick changed."""
    changed = []
    while (due := site.core.next_tick()) and due <= site.now:
        changed.append(len(site.apply(events.Tick()).changes.jobs))
    return changed


@pytest.mark.parametrize("option", [*LIMITS.values(), {"start_at": START + ms("1h")}], ids=[*LIMITS, "at"])
def test_only_ticks_go_on_with_the_timers_that_an_event_has_left(busy, option):
    for name in JOBS:
        busy.submit(name, **option)
    before = busy.state("j0")
    busy.advance("1h")
    busy.submit("other")
    assert [busy.state(name) == before for name in JOBS] == [False] * 3 + [True] * 7
    assert max(tick_until_done(busy)) <= 2 * 3
    assert {busy.state(name) for name in JOBS} == {"queued" if "start_at" in option else "failed"}


@pytest.mark.parametrize("reason", LIMITS)
@pytest.mark.parametrize("inside", [None, "lease"])
def test_a_task_whose_time_is_up_does_not_start_before_its_timer_is_handled(busy, reason, inside):
    busy.worker("other", cpu=1)
    if inside:
        busy.lease(inside, ttl="1d")
    busy.submit("blocker", inside=inside)
    for name in JOBS:
        busy.submit(name, inside=inside, **LIMITS[reason])
    busy.advance("1h")
    busy.finish("blocker")
    tick_until_done(busy)
    assert {busy.reason(name) for name in JOBS} == {reason} and busy.started == ["first", "blocker"]


def test_capacity_that_came_free_meanwhile_goes_to_the_first_task_that_is_in_time(busy):
    for name in JOBS:
        busy.submit(name, queue_timeout="1h")
    busy.advance("30m")
    busy.submit("later", queue_timeout="1h")
    busy.submit("less urgent", priority=-1)
    busy.advance("30m")
    busy.finish("first")
    tick_until_done(busy)
    assert busy.started == ["first", "later"]


@pytest.mark.parametrize(("late", "spare"), [({"priority": 1}, "preemptible"), ({"time": "1m"}, "pausable")])
def test_nothing_makes_way_for_a_task_whose_time_is_up(busy, late, spare):
    busy.worker("other", cpu=2)
    busy.submit("blocker", require=["name=other"])
    busy.submit("spare", **{spare: True})
    for name in JOBS:
        busy.submit(name, cpu=2, queue_timeout="1h", **late)
    assert not (busy.told_to_stop() or busy.asked)
    busy.advance("1h")
    busy.finish("blocker")
    tick_until_done(busy)
    assert busy.running() == {"first", "spare"} and not (busy.told_to_stop() or busy.asked)


def test_the_best_of_the_jobs_that_have_the_same_start_time_goes_first(busy):
    for name in JOBS:
        busy.submit(name, start_at=START + ms("1h"), priority=int(name == JOBS[-1]))
    busy.finish("first")
    busy.pass_time("1h")
    tick_until_done(busy)
    assert busy.running() == {JOBS[-1]}


@pytest.mark.parametrize("reason", LIMITS)
def test_a_task_whose_time_is_up_does_not_begin_to_prepare(busy, reason):
    for name in JOBS:
        busy.submit(name, prepares=True, **LIMITS[reason])
    busy.prepare(*busy.preparing())
    began = busy.preparing()
    busy.advance("1h")
    tick_until_done(busy)
    assert busy.preparing().keys() <= began.keys() and busy.reason(JOBS[-1]) == reason


@pytest.fixture
def ranks(busy):
    for number in range(5):
        busy.worker(f"w{number}", cpu=2)
    return [f"job.{rank}" for rank in range(5)]


def test_the_ranks_of_a_job_join_the_queue_together(busy, ranks):
    busy.submit("job", nodes=5, cpu=2)
    while busy.jobs["job"].running:
        busy.finish(*ranks, reason=Reason.REQUEUED)
    assert {busy.state(rank) for rank in ranks} == {"waiting"}
    busy.advance("1m")
    assert busy.running() == {"first", *ranks}


def test_the_ranks_of_a_job_miss_their_deadline_together(busy, ranks):
    busy.submit("job", nodes=5, cpu=2, retries=1, **LIMITS["deadline"])
    busy.apply(events.Drain("w0", True))
    busy.finish(*ranks, reason=Reason.EXIT)
    busy.advance("1h")
    assert {busy.reason(rank) for rank in ranks} == {"deadline"}

"""Delayed starts, and updates of the needs and start time of tasks that are not running."""

from copy import deepcopy

import pytest

from dibs.core import events
from dibs.core.scheduler import Scheduler
from dibs.model.errors import BusyError, InvalidError
from dibs.model.policy import QueueLimits
from dibs.model.records import Snapshot
from dibs.model.resources import Needs
from dibs.model.states import Reason
from tests.support.fake_site import FakeSite, ms


@pytest.fixture
def site(site):
    site.worker(cpu=2, mem="8GiB")
    return site


def update(site, name, at=None, **needs):
    start_at = at and site.now + ms(at)
    site.apply(
        events.UpdateJob(site.target(name), needs=Needs(**needs) if needs else None, start_at=start_at)
    )


def test_a_delayed_job_starts_at_its_time_and_says_so(site):
    site.submit("late", start_at=site.now + ms("2h"))
    why = site.why("late")
    assert (why.short, why.estimated_start) == ("delayed for 2h", site.now + ms("2h"))
    site.hold("late")
    site.hold("late", held=False)
    site.advance("119m")
    assert site.state("late") == "waiting" and site.core.next_tick() == site.now + ms("1m")
    site.advance("1m")
    assert site.running() == {"late"}


def test_the_delay_earns_no_place_in_the_queue_and_uses_no_queue_timeout(site):
    site.submit("busy", cpu=2)
    site.submit("late", cpu=2, start_at=site.now + ms("8d"), queue_timeout="1h")
    site.advance("7d")
    site.submit("next", cpu=2)
    site.advance("1d")
    site.advance("59m")
    site.finish("busy")
    assert site.running() == {"next"} and site.state("late") == "queued"
    site.advance("1m")
    assert site.reason("late") == "queue-timeout"


@pytest.mark.parametrize("step", ["0s", "1h", "-1h"])
def test_the_time_survives_a_restart_and_a_step_of_the_clock(site, step):
    site.submit("late", start_at=(start_at := site.now + ms("2h")))
    step_ms = -ms(step[1:]) if step[0] == "-" else ms(step)
    snapshot = Snapshot([deepcopy(site.jobs["late"])])
    Scheduler.after_clock_step(snapshot, step_ms, site.now + step_ms)
    assert Scheduler(site.now + step_ms, site.policy, site.bound, snapshot).next_tick() == start_at


def test_a_delayed_job_neither_leads_nor_follows_identical_ones_before_its_time(site):
    site.submit("late", cache=True, start_at=site.now + ms("1h"))
    assert not site.view.awaiting_cache_key
    site.submit("now", cache=True)
    site.identify("now")
    site.advance("1h")
    site.identify("late")
    assert site.running() == {"now"} and site.why("late").blocked_by == ["now"]


def test_a_job_cannot_be_delayed_past_its_booking(site):
    site.book("slot", "1h", "1h", cpu=1)
    with pytest.raises(InvalidError, match="ends before the time of --at"):
        site.submit("late", inside="slot", start_at=site.now + ms("2h"))


def test_the_start_time_can_be_moved_either_way(site):
    site.submit("busy", cpu=2)
    site.submit("job")
    update(site, "job", at="1h")
    site.finish("busy")
    assert site.state("job") == "waiting"
    update(site, "job", at="1ms")
    site.advance("1ms")
    assert site.running() == {"job"}


def test_smaller_needs_start_a_job_and_keep_its_other_needs(site):
    site.submit("busy")
    site.submit("wide", cpu=2, mem="1GiB")
    update(site, "wide", cpu=1)
    assert site.running() == {"busy", "wide"} and site.granted("wide")["mem"] == 2**30
    with pytest.raises(InvalidError, match="has started"):
        update(site, "wide", cpu=2)


def test_only_the_tasks_that_are_not_running_get_the_new_needs(site):
    site.submit("array", tasks=4)
    update(site, "array.3", mem="2GiB")
    update(site, "array", cpu=2)
    cpus = [dict(site.task_range(f"array.{n}").spec.shape.amounts)["cpu"] for n in range(4)]
    assert cpus == [1000, 1000, 2000, 2000]
    assert ["mem" in dict(site.task_range(f"array.{n}").spec.shape.amounts) for n in (2, 3)] == [False, True]


@pytest.mark.parametrize(("needs", "first"), [({"mem": "1GiB"}, "a"), ({"mem": "3GiB"}, "b")])
def test_a_job_keeps_its_place_only_if_it_asks_for_no_more(site, needs, first):
    site.submit("busy", cpu=2)
    for name in "ab":
        site.submit(name, cpu=2, mem="2GiB")
        site.advance("1s")
    update(site, "a", **needs)
    site.finish("busy")
    assert site.running() == {first}


def test_new_needs_pass_the_checks_of_a_new_job():
    site = FakeSite(bound=QueueLimits(amounts=(("cpu", 3000),)))
    site.worker(cpu=8, mem="8GiB")
    site.quota("ada", cpu=6, mem="6GiB")
    site.submit("job", mem="1GiB", start_at=site.now + ms("1h"))
    before = site.task_range("job").spec
    for cpu, error, message in (
        (9, InvalidError, "no worker can run"),
        (7, InvalidError, "ada's quota is 6 CPUs"),
        (4, BusyError, "the queue is full"),
    ):
        with pytest.raises(error, match=message):
            update(site, "job", cpu=cpu)
    assert site.task_range("job").spec == before
    update(site, "job", cpu=3, mem=0)
    assert dict(site.task_range("job").spec.shape.amounts)["mem"] == 3 * 2**30


@pytest.mark.parametrize("changed", ["leader", "follower"])
def test_new_needs_part_a_task_from_identical_ones(site, changed):
    site.submit("busy", cpu=2)
    for name in ("leader", "follower"):
        site.submit(name, cache=True)
        site.identify(name)
    update(site, changed, mem="1GiB")
    assert list(site.view.awaiting_cache_key) == [site.task_range(changed)]
    site.identify(changed)
    site.finish("busy")
    assert site.running() == {"leader", "follower"}


@pytest.mark.parametrize("ready", [False, True])
def test_a_task_prepares_again_on_a_worker_that_has_its_new_needs(site, ready):
    site.submit("busy", cpu=2)
    site.worker("large", cpu=4)
    site.submit("other", cpu=4)
    site.submit("job", prepares=True, prefer=["name=w"])
    if ready:
        site.prepare("job")
    assert [attempt.worker for attempt in site.staged.values()] == ["w"]
    update(site, "job", cpu=4)
    if not ready:
        site.prepare("job", reason=Reason.CANCELLED)
    site.prepare("job")
    site.finish("other")
    assert site.where()["job"] == "large"


def test_prefetched_tasks_come_back_and_run_with_the_new_needs():
    site = FakeSite()
    site.worker(cpu=1, mem="8GiB")
    site.submit("quick", tasks=100)
    while len(site.windowed) < 4:
        site.finish(*site.running())
    update(site, "quick", mem="1GiB")
    assert site.recalled == {"w"}
    site.return_window()
    site.finish(*site.running())
    while running := site.running():
        assert site.granted(*running)["mem"] == 2**30
        site.finish(*running)
    assert site.jobs["quick"].succeeded == 100

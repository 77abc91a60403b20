"""Workers that open behind a full set of earmarks are filled without a new walk for each start."""

import random

import pytest

from tests.support.busy_site import BusySite
from tests.support.fake_site import FakeSite


def site_with_one_earmark(small_workers):
    """The job `wide` waits on the full worker `big`, and `small.0` and so on fill the other workers."""
    site = FakeSite(earmarks=1)
    site.worker("big", cpu=4)
    site.submit("long", user="eve", cpu=4, time="1h")
    for number in range(small_workers):
        site.worker(f"w{number}", cpu=2)
    site.submit("small", user="eve", cpu=2, time="1h", tasks=small_workers)
    site.submit("wide", user="eve", cpu=4, priority=1)
    return site


def test_the_workers_that_open_in_one_commit_are_shared_fairly():
    site = site_with_one_earmark(small_workers=4)
    site.submit("ada", user="ada", tasks=20)
    site.submit("bob", user="bob", tasks=20)
    site.end_together([site.attempt(f"small.{number}") for number in range(4)])
    assert site.started[-8:] == [f"{user}.{number}" for number in range(4) for user in ("ada", "bob")]


def test_filling_other_workers_leaves_an_earmark_whole():
    site = FakeSite(earmarks=1)
    site.worker("big", cpu=4)
    site.submit("long", cpu=2, time="1h", tasks=2)
    site.worker("other", cpu=2)
    site.submit("small", cpu=2, time="1h")
    site.submit("wide", cpu=4, priority=1)
    site.submit("many", tasks=9, time="2h")
    site.end_together([site.attempt("small"), site.attempt("long.0")])
    assert site.where() == {"long.1": "big", "many.0": "other", "many.1": "other"}


def test_a_lane_that_comes_first_through_a_start_takes_earmarked_capacity_in_that_decision():
    site = FakeSite(earmarks=1)
    site.worker("big", cpu=4)
    site.submit("long", user="eve", cpu=2, time="1h")
    site.worker("other", cpu=1)
    site.submit("small", user="eve", time="1h", require=["name=other"])
    site.submit("wide", user="ada", cpu=4, time="2h")
    site.submit("narrow", user="ada", time="2h")
    site.submit("bob", user="bob", cpu=2, time="2h")
    assert site.running() == {"long", "small"}
    site.finish("small")
    assert site.where() == {"long": "big", "narrow": "other", "bob": "big"}


def test_small_tasks_behind_many_blocked_lanes_start_oldest_first():
    site = site_with_one_earmark(small_workers=1)
    for number in range(60):
        site.submit(f"blocked{number}", cpu=3, retries=number)
        if number % 25 == 0:
            site.submit(f"fits{number}", retries=number)
    site.cancel("fits0")
    site.finish("small")
    assert site.started[-2:] == ["fits25", "fits50"]


@pytest.mark.parametrize("workload", ["users", "limits", "quotas", "preemption"])
def test_after_many_ends_at_once_nothing_that_could_start_is_queued(workload):
    site, rng = BusySite(workload, seed=1), random.Random(1)
    site.run(steps=30)
    for step in range(25):
        for number in range(8):
            site.act(f"n{step}-{number}")
        site.now += 60_000
        site.end_together(rng.sample(list(site.live.values()), 5))
        core = site.core
        for worker in set(core.fleet.workers.values()) - set(core.earmarks):
            for lane in core.queue.lanes.values():
                assert core.quotas.exceeded_by(lane) or not worker.fit(lane.spec.shape, worker.free)
    assert len(site.core.earmarks) >= site.policy.earmarks


def full_fleet():
    """Ada's wide job has the one earmark, on `big`. Bob's comes first once her task has started elsewhere."""
    site = site_with_one_earmark(small_workers=20)
    site.cancel("wide")
    site.submit("ada-wide", user="ada", cpu=4)
    site.submit("bob-wide", user="bob", cpu=4)
    site.submit("ada", user="ada", cpu=2, tasks=9)
    site.finish("small.0")
    assert "ada.0" in site.running()
    return site


def earmarked(site):
    return site.named(earmark.job for held in site.core.earmarks.values() for earmark in held)


def test_a_large_full_fleet_keeps_its_earmarks_for_less_than_a_second():
    site = full_fleet()
    site.now += 999
    site.finish("small.1")
    assert earmarked(site) == ["ada-wide"] and "ada.1" in site.running()
    site.now += 1
    site.finish("small.2")
    assert earmarked(site) == ["bob-wide"]


def test_a_kept_earmark_is_renewed_before_its_capacity_is_given_out():
    site = full_fleet()
    site.finish("long")
    assert site.where()["bob-wide"] == "big"


def test_a_kept_earmark_gives_way_to_a_higher_priority_at_once():
    site = full_fleet()
    site.submit("urgent", user="eve", cpu=4, priority=1)
    assert earmarked(site) == ["urgent"]


def test_a_new_lane_starts_on_an_idle_worker_while_earmarks_are_kept():
    site = full_fleet()
    site.worker("tiny", cpu=1)
    site.submit("new", user="eve")
    assert site.where()["new"] == "tiny"


def fleet_with_earmarked_capacity(small_workers):
    """Half of `big` is free and earmarked for Ada. Bob's turn comes once her task has started elsewhere."""
    site = FakeSite(earmarks=1)
    site.worker("big", cpu=4, labels={"big": "yes"})
    site.submit("long", user="eve", cpu=2, time="1h")
    for number in range(small_workers):
        site.worker(f"w{number}", cpu=3)
    site.submit("small", user="eve", cpu=3, time="1h", tasks=small_workers)
    site.submit("ada-wide", user="ada", cpu=4)
    site.submit("ada", user="ada", cpu=3, tasks=9)
    site.now += 1
    site.submit("bob", user="bob", cpu=2, require=["big"])
    assert earmarked(site) == ["ada-wide"] and "bob" not in site.running()
    site.finish("small.0")
    assert "ada.0" in site.running()
    return site


def test_in_a_small_fleet_a_lane_that_overtakes_an_earmark_gets_its_capacity_at_once():
    assert fleet_with_earmarked_capacity(small_workers=4).where()["bob"] == "big"


def test_in_a_large_fleet_a_lane_that_overtakes_an_earmark_gets_its_capacity_within_a_second():
    site = fleet_with_earmarked_capacity(small_workers=20)
    assert "bob" not in site.running() and site.core.next_tick() == site.now + 1000
    site.advance("1s")
    assert site.where()["bob"] == "big" and site.core.next_tick() > site.now + 1000


def test_a_new_lane_that_overtakes_an_earmark_gets_its_capacity_at_once():
    site = fleet_with_earmarked_capacity(small_workers=20)
    site.submit("new", user="cy")
    assert "big" in {site.where().get("bob"), site.where().get("new")}

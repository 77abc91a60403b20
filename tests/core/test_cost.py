"""The cost of an event must not follow the number of users, time limits or leases.

Calls are counted, since times vary too much on a shared machine.
"""

import cProfile
import pstats

import pytest

from dibs.core import events
from dibs.model.resources import Needs
from tests.support.steady_site import SteadySite
from tests.support.tiers import by_tier


def calls_per_event(workers=20, queued=3000, **options):
    site, profile = SteadySite(workers, **options).fill(queued), cProfile.Profile()
    site.turn_over(5)
    placed = site.placements
    events = profile.runcall(site.turn_over, 30)
    assert site.placements - placed >= 10
    return pstats.Stats(profile).total_calls / events


@pytest.mark.parametrize(
    ("common", "crowd"),
    [
        pytest.param({"quota_cpus": 100}, {"users": 1000}, id="users with quotas and groups"),
        pytest.param({}, {"limits": 3000}, id="time limits"),
        pytest.param({}, {"leases": 1000}, id="open leases"),
    ],
)
def test_a_crowd_at_most_doubles_the_cost_of_an_event(common, crowd):
    assert calls_per_event(**common, **crowd) <= 2 * calls_per_event(**common)


def test_users_who_wait_at_their_quotas_beside_idle_workers_at_most_double_the_cost():
    few, many = (
        calls_per_event(workers=users * 3 // 5, queued=10 * users, users=users, quota_cpus=8)
        for users in (20, by_tier(check=150, test=150, soak=1000))
    )
    assert many <= 2 * few


@pytest.mark.parametrize("batch", [1, 32])
def test_most_starts_on_full_workers_need_no_walk_of_their_own(batch):
    site, profile = SteadySite(300, shapes=400, users=3).fill(8000), cProfile.Profile()
    site.turn_over(100)
    placed, decisions = site.placements, 64 // batch
    for _ in range(decisions):
        profile.runcall(site.end_runs, batch)
    walks = int(pstats.Stats(profile).get_stats_profile().func_profiles["_serve_best_heads"].ncalls)
    assert walks - decisions <= (site.placements - placed) / 4


def test_a_large_fleet_walks_once_a_second_however_many_attempts_end():
    site, profile = SteadySite(300, shapes=400, users=3).fill(8000), cProfile.Profile()
    site.turn_over(100)
    site.ends = [(site.now + 10 * number, *end[1:]) for number, end in enumerate(sorted(site.ends))]
    for _ in range(200):
        profile.runcall(site.end_runs)
    assert any(worker.free["cpu"] for worker in site.core.earmarks)
    assert int(pstats.Stats(profile).get_stats_profile().func_profiles["_serve_best_heads"].ncalls) <= 40


def test_an_update_of_a_split_array_does_little_for_each_task_range(site):
    site.worker(cpu=1, mem="8GiB")
    site.submit("array", tasks=2001, time="1h")
    job = site.target("array").job
    site.apply(events.Cancel([events.Target(job, position) for position in range(1, 2001, 2)]))
    update = events.UpdateJob(events.Target(job), limit_ms=60_000, needs=Needs(mem="1MiB"))
    (profile := cProfile.Profile()).runcall(site.core.apply, update, site.now)
    assert {one.spec.limit_ms for one in site.view.task_ranges(events.Target(job))} == {60_000}
    assert pstats.Stats(profile).total_calls <= 12 * 1000


def test_why_leaves_a_long_forecast_to_its_caller_in_small_steps(site):
    site.worker(cpu=1)
    site.submit("array", tasks=2000, time="1m", grace="0s")
    queued = site.view.task_ranges(site.target("array"))[-1]
    why = (profile := cProfile.Profile()).runcall(site.view.why, queued, site.now, offset=1000)
    assert pstats.Stats(profile).total_calls < 1000
    began = site.now
    site.cancel("array")
    assert len(list(why.work_out_start())) > 1000
    assert why.estimated_start == began + 1001 * 60_000


def test_the_lane_of_a_cancelled_booking_is_closed_in_one_move(site):
    site.worker(cpu=1)
    site.book("booking", "1d", "1h", cpu=1)
    for number in range(20):
        site.submit(f"job {number}", inside="booking")
    (profile := cProfile.Profile()).runcall(site.release, "booking")
    assert {site.reason(f"job {number}") for number in range(20)} == {"expired"}
    assert pstats.Stats(profile).get_stats_profile().func_profiles["_reposition"].ncalls == "1"

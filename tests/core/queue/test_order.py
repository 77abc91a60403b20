from collections import Counter

import pytest

from dibs.model.errors import BusyError
from tests.support.fake_site import FakeSite, ms


def test_short_job_backfills_without_delaying_the_blocked_one(site):
    site.worker(cpu=4)
    site.submit("long", cpu=3, time="1h")
    site.submit("wide", cpu=4)
    site.submit("too long", cpu=1, time="61m")
    site.submit("short", cpu=1, time="10m")
    assert site.running() == {"long", "short"}
    assert site.why("wide").estimated_start == site.now + ms("1h")


def test_the_grace_counts_towards_a_claim(site):
    site.worker(cpu=2)
    site.submit("long", time="1h")
    site.submit("wide", cpu=2)
    site.submit("tight", time="1h", grace="10s")
    assert site.running() == {"long"}


def test_what_fits_beside_an_earmark_may_run_for_ever(site):
    site.worker(cpu=5)
    site.submit("long", cpu=3, time="1h")
    site.submit("wide", cpu=4)
    site.submit("beside", tasks=2)
    assert site.running() == {"long", "beside.0"}


def test_backfill_takes_the_shortest_first(site):
    site.worker(cpu=4)
    site.submit("long", cpu=3, time="2h")
    site.submit("ending", time="1m")
    site.submit("wide", cpu=4, time="1m")
    site.submit("hour", time="1h")
    site.submit("minutes", time="5m")
    site.advance("1m")
    site.finish("ending")
    assert site.running() == {"long", "minutes"}


@pytest.mark.parametrize("policy", ["default", "easy", "fifo"])
@pytest.mark.parametrize("user", ["ada", "bob"])
@pytest.mark.parametrize("time", [None, "1s"])
def test_a_wide_job_behind_an_endless_stream_starts_when_the_running_jobs_end(policy, user, time):
    site = FakeSite(policy)
    site.worker(cpu=2)
    site.submit("running", tasks=2, user=user)
    site.submit("wide", cpu=2)
    site.advance("1m")
    site.submit("stream", tasks=1000, user=user, time=time)
    site.advance("1m")
    site.finish("running.0")
    assert site.running() == {"running.1"}
    site.finish("running.1")
    assert site.running() == {"wide"}


def test_a_draining_earmark_yields_to_a_higher_priority(site):
    site.worker(cpu=2)
    site.submit("running")
    site.submit("wide", cpu=2)
    site.submit("urgent", priority=1)
    assert site.running() == {"running", "urgent"}


def test_cpu_jobs_start_while_urgent_jobs_wait_for_gpus(site):
    site.worker(cpu=4, gpus=1)
    site.submit("gpu", tasks=3, gpu=1, priority=9)
    site.submit("cpu", tasks=10)
    assert site.running() == {"gpu.0", "cpu.0", "cpu.1", "cpu.2"}
    site.finish("gpu.0")
    assert "gpu.1" in site.running()


def test_cpu_jobs_leave_the_cpus_that_the_gpu_job_will_need(site):
    site.worker(cpu=4, gpus=1)
    site.submit("small", gpu=1)
    site.submit("urgent", cpu=3, gpu=1, priority=9)
    site.submit("cpu", tasks=10)
    site.finish("small")
    assert site.running() == {"cpu.0", "urgent"}


@pytest.mark.parametrize("slots", [1, 2, 8])
@pytest.mark.parametrize("waited", ["1s", "2d"])
def test_a_second_user_takes_the_next_free_slot(site, waited, slots):
    site.worker(cpu=slots)
    site.submit("many", tasks=10_000, user="ada")
    site.advance(waited)
    site.submit("one", user="bob")
    site.finish("many.0")
    assert "one" in site.running()


def test_an_old_array_that_is_moving_does_not_shut_out_a_newcomer(site):
    site.worker(cpu=8)
    site.submit("large", cpu=7, user="eve")
    site.submit("many", tasks=10_000, user="ada")
    churn(site, 48, "1h")
    site.submit("one", user="bob")
    churn(site, 1)
    assert "one" in site.running()


def test_a_blocked_gpu_job_and_a_blocked_wide_job_are_both_protected(site):
    site.worker("gpus", cpu=4, gpus=2)
    site.worker("cpus", cpu=16)
    site.submit("on gpus", gpu=1)
    site.submit("on cpus", cpu=8)
    site.submit("both gpus", gpu=2, cpu=4)
    site.submit("wide", cpu=16)
    site.submit("gpu stream", tasks=100, gpu=1)
    site.submit("cpu stream", tasks=100)
    site.finish("on gpus", "on cpus")
    assert site.running() == {"both gpus", "wide"}


def test_a_site_caps_how_many_workers_are_earmarked():
    site = FakeSite(earmarks=1)
    site.worker("a", cpu=4)
    site.worker("b", cpu=4)
    site.submit("running", tasks=2, cpu=2)
    site.submit("wide", cpu=4)
    site.submit("also wide", cpu=3)
    site.submit("small", tasks=4)
    assert len(site.running()) == 4


@pytest.mark.parametrize("workers", [1, 40])
def test_an_earmark_never_waits_on_a_service(site, workers):
    for number in range(workers):
        site.worker(f"w{number}", cpu=2)
    site.submit("service", tasks=workers, service=True)
    site.submit("wide", cpu=2)
    site.submit("small", tasks=workers)
    assert len(site.running()) == 2 * workers
    assert "never end" in " ".join(site.why("wide").reasons)


def test_in_a_large_fleet_the_earmark_goes_where_runs_end_soonest(site):
    for number in range(40):
        site.worker(f"w{number}", cpu=2)
        site.submit(f"run{number}", cpu=2, time="1h" if number == 23 else "5h")
    site.submit("wide", cpu=2)
    assert site.why("wide").estimated_start == site.now + ms("1h")


def churn(site, minutes, step="1m"):
    for _ in range(minutes):
        site.advance(step)
        site.finish(*sorted(name for name in site.running() if "." in name))


def test_shares_follow_weights(site):
    site.worker(cpu=6)
    site.quota("ada", weight=2)
    site.submit("ada", tasks=10_000, user="ada")
    site.submit("bob", tasks=10_000, user="bob")
    churn(site, 100, "10m")
    counts = Counter(name.partition(".")[0] for name in site.started)
    assert counts["ada"] / counts["bob"] == pytest.approx(2, rel=0.05)


def test_share_is_measured_in_the_dominant_resource(site):
    site.worker(cpu=10, gpus=1)
    site.submit("gpu", gpu=1, user="ada", time="1d")
    site.submit("cpus", cpu=5, user="bob", time="1d")
    site.submit("filler", cpu=4, user="eve", time="1d")
    site.advance("1h")
    site.submit("ada's", cpu=4, user="ada")
    site.submit("bob's", cpu=4, user="bob")
    site.finish("filler")
    assert "bob's" in site.running()


def test_past_use_halves_in_a_week(site):
    site.worker(cpu=1)
    site.submit("a")
    site.advance("1h")
    site.finish("a")
    used = site.core.shares["ada"].usage_ms(site.now)
    assert site.core.shares["ada"].usage_ms(site.now + ms("7d")) == pytest.approx(used / 2)


def test_a_heavy_user_who_holds_nothing_goes_first_after_a_day(site):
    site.worker(cpu=1)
    site.submit("past", user="ada")
    site.advance("30d")
    site.submit("stream", tasks=1000, user="bob")
    site.finish("past")
    site.submit("again", user="ada")
    churn(site, 23, "1h")
    assert site.state("again") == "queued"
    churn(site, 1, "1h")
    assert site.running() == {"again"}


def test_even_a_user_who_always_holds_more_than_their_share_is_not_starved(site):
    site.worker(cpu=4)
    site.submit("service", cpu=3, service=True, user="ada")
    site.submit("stream", tasks=1000, user="bob")
    site.submit("extra", user="ada")
    churn(site, 8, "1d")
    assert "extra" in site.running()


def test_fifo_lets_nothing_pass():
    site = FakeSite("fifo")
    site.worker(cpu=4)
    site.submit("long", cpu=3, time="1h")
    site.submit("wide", cpu=4)
    site.submit("short", time="1s")
    assert site.running() == {"long"}
    site.cancel("wide")
    assert site.running() == {"long", "short"}


def test_a_job_that_backfilled_cannot_take_more_time_from_the_one_it_passed(site):
    site.worker(cpu=2)
    site.submit("long", time="1h")
    site.submit("wide", cpu=2)
    site.submit("short", time="10m")
    with pytest.raises(BusyError, match="job 3 can have at most 1h: its capacity is earmarked for job 2"):
        site.update("short", time="2h")
    site.update("short", time="1h")
    site.update("long", time="2h")
    assert site.why("wide").estimated_start == site.now + ms("2h")


def test_a_users_own_short_tasks_do_not_take_the_earmark_of_their_wide_one(site):
    site.worker(cpu=2)
    site.submit("running", time="10s")
    site.submit("wide", cpu=2, time="1h")
    site.submit("stream", tasks=1000, time="1m")
    site.advance("5s")
    site.finish("running")
    assert site.running() == {"wide"}

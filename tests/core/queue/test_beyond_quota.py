"""What a quota counts, and how work beyond a quota yields."""

import pytest

from dibs.model.errors import BusyError, InvalidError
from dibs.model.protocol.worker_messages import StopAttempt
from dibs.model.states import ClaimState
from tests.support.fake_site import FakeSite, ms


@pytest.fixture
def site():
    site = FakeSite()
    site.worker(cpu=16, gpus=8, mem="64GiB")
    return site


def sweep(site, **options):
    site.quota("ada", gpu=2)
    site.submit("sweep", tasks=8, gpu=1, preemptible=True, time="30d", **options)
    assert len(site.running()) == 8


def test_work_beyond_a_quota_yields_to_anyone_within_theirs_and_takes_the_capacity_back_later(site):
    sweep(site)
    site.submit("short", user="bob", gpu=1, time="10m")
    assert site.told_to_stop() == {"sweep.7"}
    site.finish("sweep.7")
    assert "short" in site.running() and site.why("sweep.7").short == "beyond quota"
    site.finish("short")
    assert len(site.running()) == 8


def test_the_part_within_the_quota_does_not_yield(site):
    sweep(site)
    site.submit("many", user="bob", tasks=8, gpu=1)
    assert site.told_to_stop() == {f"sweep.{task}" for task in range(2, 8)}


def test_someone_with_a_quota_preempts_for_all_that_it_allows_at_once(site):
    sweep(site)
    site.quota("bob", gpu=3)
    site.submit("many", user="bob", tasks=8, gpu=1, preemptible=True)
    assert len(site.told_to_stop()) == 3
    site.finish(*site.told_to_stop())
    assert sum(name.startswith("many") for name in site.running()) == 3 and not site.told_to_stop()


def test_a_higher_priority_does_not_protect_work_beyond_a_quota(site):
    sweep(site, priority=5)
    site.submit("scavenger", user="bob", gpu=1, priority=-1)
    assert not site.told_to_stop()
    site.submit("plain", user="bob", gpu=1)
    assert len(site.told_to_stop()) == 1


def test_a_range_within_the_quota_does_not_stretch_beyond_it(site):
    site.quota("ada", gpu=2)
    site.submit("range", gpu="1..8", preemptible=True)
    assert site.granted("range")["gpu"] == 2000


def test_a_wide_job_beyond_its_quota_holds_nothing_back_from_others(site):
    site.quota("ada", gpu=2)
    site.submit("first", user="bob", gpu=1, time="1h")
    site.submit("wide", gpu=8, preemptible=True)
    site.submit("second", user="bob", gpu=1, time="9h")
    assert site.running() == {"first", "second"}


def test_lowering_a_quota_makes_running_work_yield(site):
    site.submit("sweep", tasks=8, gpu=1, preemptible=True)
    site.submit("short", user="bob", gpu=1)
    assert not site.told_to_stop()
    site.quota(None, gpu=2)
    assert site.told_to_stop() == {"sweep.7"}


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_long_grace_does_not_keep_what_is_beyond_the_quota(site, cancelled):
    sweep(site, grace="300d")
    if cancelled:
        site.cancel("sweep")
    site.submit("short", user="bob", gpu=1)
    assert [order.grace_ms for order in site.orders if isinstance(order, StopAttempt)] == [ms("1m")]
    site.pass_time("1m")
    assert "short" in site.running()


def test_a_booking_does_not_wait_for_a_long_grace_beyond_the_quota(site):
    sweep(site, grace="300d")
    assert site.book("talk", "5m", "1h", user="bob", gpu=6)
    site.pass_time("5m")
    assert site.claims["talk"].state is ClaimState.ACTIVE


def test_jobs_that_fill_a_booking_do_not_outlive_it_beyond_the_quota(site):
    site.quota("ada", cpu=2)
    for number in range(6):
        site.book(f"slot{number}", f"{10 * number}m", "5m", cpu=2)
    site.submit("many", tasks=12)
    for _ in range(70):
        site.pass_time("1m")
        assert len(site.running()) <= 2
    assert len(site.running()) == 2


def test_a_job_leaves_enough_of_the_quota_for_a_booking_that_opens_while_it_runs(site):
    site.quota("ada", gpu=2)
    site.book("later", "1h", "1h", gpu=2)
    site.submit("long", gpu=1, time="2h")
    site.submit("short", gpu=1, time="30m")
    assert site.running() == {"short"} and site.why("long").blocked_by[-1] == "later"
    with pytest.raises(BusyError, match="with a booking, it would exceed ada's quota of 2 GPUs"):
        site.update("short", time="3h")
    with pytest.raises(BusyError, match="quota of 2 GPUs, once a booking has opened"):
        site.lease("lease", gpu=1)
    site.release("later")
    assert site.running() == {"short", "long"}


def test_a_cancelled_booking_counts_until_its_jobs_have_gone(site):
    site.quota("ada", gpu=2)
    site.book("first", "0s", "9d", gpu=2)
    site.submit("stubborn", inside="first", gpu=2, grace="300d")
    site.release("first")
    assert "quota of 2 GPUs" in site.check("0s", "1h", gpu=2).cause


def test_a_memory_quota_counts_the_peak(site):
    site.quota("ada", mem="8GiB")
    with pytest.raises(InvalidError, match="20GiB of memory and swap, and ada's quota is 8GiB of memory"):
        site.submit("peak", mem="1GiB", mem_peak="20GiB")
    site.submit("peaks", tasks=3, mem="1GiB", mem_peak="4GiB")
    assert len(site.running()) == 2


def test_under_a_memory_quota_a_lease_or_booking_that_asks_for_none_gets_that_of_its_cpus(site):
    site.quota("ada", mem="8GiB")
    site.lease("lease", cpu=1)
    assert dict(site.claims["lease"].grant)["mem"] == 4 * 2**30
    assert "quota of 8GiB of memory" in site.check("0s", "1h", cpu=2).cause


def test_the_default_quota_gives_what_a_users_own_does_not_set(site):
    site.quota(None, gpu=2, cpu=3)
    site.quota("ada", cpu=8)
    site.submit("gpus", tasks=4, gpu=1)
    site.submit("cpus", tasks=9)
    site.submit("bobs", tasks=4, user="bob")
    counts = [sum(name.startswith(job) for name in site.running()) for job in ("gpus", "cpus", "bobs")]
    assert counts[0] == 2 and counts[2] == 3 and counts[0] + counts[1] <= 8 and counts[1] > 3

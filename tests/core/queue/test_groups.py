"""Groups: their fair share, their quota and their guarantee."""

from collections import Counter

import pytest

from dibs.core import events
from dibs.model.errors import BusyError, InvalidError, NotAllowedError
from tests.support.fake_site import FakeSite


@pytest.fixture
def site():
    site = FakeSite()
    site.worker(cpu=16, gpus=8)
    return site


@pytest.fixture
def promised(site):
    site.group("vision", "ada", guarantee={"gpu": 4})
    return site


def running(site):
    return Counter(name.partition(".")[0] for name in site.running())


def test_fair_share_goes_by_group_and_then_by_user():
    site = FakeSite()
    site.group("big", "ada bob cyd")
    site.group("heavy", "dan", weight=2)
    site.quota("ada", weight=2)
    for user in ("ada", "bob", "cyd", "dan", "eve"):
        site.submit(user, user=user, tasks=20, wait_for_worker=True)
    site.worker(cpu=16)
    assert running(site) == {"dan": 8, "eve": 4, "ada": 2, "bob": 1, "cyd": 1}


def test_a_groups_quota_limits_the_sum_of_its_members_jobs_leases_and_bookings(site):
    site.group("vision", "ada bob", gpu=6)
    site.lease("lease", gpu=2)
    site.book("booking", "0s", "1h", gpu=1)
    site.submit("bobs", user="bob", tasks=8, gpu=1)
    assert running(site) == {"bobs": 3}
    assert "Group vision's quota is 6 GPUs, with 6 GPUs in use." in site.why("bobs.3").reasons
    assert "group vision's quota of 6 GPUs" in site.check("5m", "1h", gpu=1).cause
    site.release("lease")
    assert running(site) == {"bobs": 5}


def test_a_members_small_tasks_do_not_starve_anothers_large_one_of_the_groups_quota(site):
    site.group("vision", "ada bob", gpu=4)
    site.submit("small", tasks=30, gpu=1)
    site.advance("1h")
    site.submit("large", user="bob", gpu=4)
    site.finish(*site.running())
    assert site.running() == {"large"}


def test_work_that_is_already_there_counts_against_a_new_group_and_is_freed_with_it(site):
    site.submit("old", tasks=3, gpu=1)
    site.book("later", "1h", "1h", gpu=1)
    site.group("vision", "ada bob", gpu=4)
    site.submit("new", user="bob", tasks=3, gpu=1)
    assert (
        running(site) == {"old": 3} and site.attempt("old.0").group == site.claims["later"].group == "vision"
    )
    site.apply(events.SetGroup("vision", None, admin=True))
    assert running(site) == {"old": 3, "new": 3} and site.attempt("old.0").group is None


def test_a_member_of_several_groups_must_choose_one_of_their_own(site):
    site.group("one", "ada", gpu=1)
    site.group("two", "ada", gpu=2)
    site.group("other", "bob")
    with pytest.raises(InvalidError, match="ada is in several groups: one, two"):
        site.lease("lease")
    with pytest.raises(NotAllowedError, match="ada is not in group other"):
        site.lease("lease", group="other")
    site.submit("first", tasks=4, gpu=1, group="one")
    site.submit("second", tasks=4, gpu=1, group="two")
    assert running(site) == {"first": 1, "second": 2}


def test_others_use_an_idle_guarantee_only_with_short_or_preemptible_work(promised):
    promised.submit("long", user="bob", tasks=8, gpu=1, time="2h")
    promised.submit("slow to stop", user="bob", gpu=1, time="1h", grace="1h")
    promised.submit("short", user="bob", tasks=2, gpu=1, time="1h", grace="10s")
    promised.submit("polite", user="bob", tasks=2, gpu=1, preemptible=True)
    assert running(promised) == {"long": 4, "short": 2, "polite": 2}
    why = promised.why("long.4")
    assert (
        why.short == "guarantee"
        and "guaranteed to group vision, which may still take 4 GPUs" in why.reasons[0]
    )


def test_the_group_gets_its_guarantee_back_before_a_higher_priority_and_no_more(promised):
    promised.submit("polite", user="bob", tasks=20, gpu=1, preemptible=True, priority=9, grace="300d")
    promised.submit("ours", tasks=6, gpu=1, preemptible=True)
    assert len(promised.told_to_stop()) == 4 and "within the guarantee" in " ".join(
        promised.why("ours.0").reasons
    )
    promised.pass_time("1m")
    assert running(promised) == {"polite": 4, "ours": 4} and not promised.told_to_stop()


def test_the_group_gets_its_guarantee_back_from_a_stream_of_short_jobs_within_reclaim_within(promised):
    for number in range(8):
        promised.submit(f"stream{number}", user="bob", tasks=9, gpu=1, time="1h", priority=9, max_running=1)
        promised.advance("5m")
    promised.submit("ours", gpu=4)
    promised.pass_time("1h")
    assert "ours" in promised.running()


def test_what_the_group_holds_firmly_counts_towards_its_guarantee(promised):
    promised.submit("ours", gpu=3)
    promised.submit("long", user="bob", tasks=8, gpu=1)
    assert running(promised) == {"ours": 1, "long": 4}
    promised.finish("ours")
    assert running(promised) == {"long": 4}
    promised.group("vision", "ada", guarantee={"gpu": 2})
    assert running(promised) == {"long": 6}


def test_slivers_of_gpus_and_jobs_without_one_leave_the_guarantee_usable(promised):
    promised.submit("slivers", user="bob", tasks=8, gpu=0.6)
    promised.submit("cpus", user="bob", tasks=16, priority=1)
    promised.submit("ours", tasks=4, gpu=1)
    assert running(promised) == {"slivers": 4, "cpus": 8, "ours": 4}


def test_a_guarantee_stays_on_one_worker_so_that_one_job_can_have_it():
    site = FakeSite()
    for name in "ab":
        site.worker(name, cpu=8, gpus=4)
    site.group("vision", "ada", guarantee={"gpu": 4})
    site.submit("long", user="bob", tasks=8, gpu=1)
    site.submit("ours", gpu=4)
    assert running(site) == {"long": 4, "ours": 1}


def test_small_jobs_do_not_starve_a_large_one_of_what_is_outside_the_guarantee(promised):
    promised.submit("small", user="bob", tasks=30, gpu=1)
    promised.advance("1h")
    promised.submit("large", user="cyd", gpu=4)
    promised.finish("small.0")
    assert "kept for job 2" in promised.why("small.4").reasons[0]
    promised.finish(*promised.running())
    assert promised.running() == {"large"}


def test_the_groups_small_jobs_do_not_starve_its_large_one_of_the_guarantee(promised):
    promised.group("vision", "ada amy", guarantee={"gpu": 4})
    promised.submit("theirs", user="bob", gpu=4)
    promised.submit("small", tasks=30, gpu=1)
    promised.advance("1h")
    promised.submit("large", user="amy", gpu=4)
    promised.finish(*promised.running() - {"theirs"})
    assert promised.running() == {"theirs", "large"}


def test_leases_bookings_and_extensions_leave_the_guarantee_whole(promised):
    with pytest.raises(InvalidError, match="only 4 GPUs beside what is guaranteed to group vision"):
        promised.submit("too wide", user="bob", gpu=5)
    promised.submit("long", user="bob", gpu=4, time="1d")
    promised.submit("short", user="bob", gpu=1, time="1h")
    with pytest.raises(BusyError, match="at most 1h, which is the site's reclaim_within"):
        promised.update("short", time="2h")
    with pytest.raises(BusyError, match="guaranteed to group vision"):
        promised.lease("lease", user="bob", gpu=1)
    assert "guaranteed to group vision" in promised.check("2h", "10m", user="bob", gpu=1).cause
    assert (
        promised.check("2h", "10m", user="bob", gpu=1, asap=True).booking.start
        == promised.attempt("long").started_at + 86_400_000
    )
    assert promised.check("0s", "1h", user="bob", gpu=1).booking and promised.check("2h", "9d", gpu=4).booking


def test_a_long_job_leaves_the_guarantee_whole_beside_a_booking_that_opens_later(promised):
    promised.book("bobs", "1d", "1h", user="bob", gpu=3)
    promised.book("ours", "2d", "1h", gpu=4)
    promised.submit("long", user="cyd", tasks=4, gpu=1, time="9d")
    assert running(promised) == {"long": 1}


@pytest.mark.parametrize("booked_first", [False, True])
def test_a_guarantee_does_not_move_between_workers_when_a_booking_opens(booked_first):
    site = FakeSite()
    for name in "ab":
        site.worker(name, cpu=8, gpus=4)
    site.group("vision", "ada", guarantee={"gpu": 4})
    if booked_first:
        site.book("later", "2d", "1d", user="bob", gpu=4, require=["name=b"])
    site.submit("long", user="bob", gpu=4, time="1d")
    if not booked_first:
        assert site.book("later", "2d", "1d", user="bob", gpu=4)
    site.submit("ours", gpu=4, time="9d")
    assert site.running() == {"long", "ours"} and site.where()["long"] == site.claims["later"].worker

"""Ordinary requests that must not let anyone keep more than a quota or a guarantee allows."""

import pytest

from dibs.model.errors import BusyError
from dibs.model.states import ClaimState, State
from tests.support.fake_site import FakeSite, ms


@pytest.fixture
def site():
    site = FakeSite()
    site.worker(cpu=16, gpus=8)
    return site


def twins(site, **options):
    for user in ("ada", "bob"):
        site.submit(user, user=user, cache=True, **options)
        site.identify(user)


@pytest.mark.parametrize("has_space", [True, False])
def test_an_identical_task_inherits_an_attempt_only_within_its_quota(site, has_space):
    site.quota("bob", gpu=2 + 2 * has_space)
    site.submit("own", user="bob", gpu=2)
    twins(site, gpu=2)
    site.cancel("ada")
    assert site.state("bob") is (State.RUNNING if has_space else State.WAITING)
    assert site.told_to_stop() == (set() if has_space else {"ada"})


def test_an_identical_task_does_not_inherit_an_attempt_in_another_groups_guarantee(site):
    site.group("vision", "ada", guarantee={"gpu": 4})
    site.submit("own", user="bob", gpu=4)
    twins(site, gpu=4)
    site.cancel("ada")
    assert site.told_to_stop() == {"ada"}


def test_an_inherited_attempt_is_judged_by_its_heirs_quota(site):
    site.quota("ada", gpu=2)
    twins(site, gpu=8, preemptible=True)
    site.cancel("ada")
    site.submit("other", user="eve", gpu=1)
    assert site.state("bob") is State.RUNNING and not site.told_to_stop()


def test_the_tasks_of_an_array_are_counted_together_when_they_get_more_time(site):
    site.quota("ada", cpu=3)
    site.book("later", "2h", "1h", cpu=2)
    site.submit("array", tasks=3, time="1h")
    with pytest.raises(BusyError, match="with a booking, it would exceed ada's quota of 3 CPUs"):
        site.update("array", time="1d", admin=False)
    site.update("array.0", time="1d", admin=False)


def test_a_job_beyond_a_lowered_quota_gets_no_more_time(site):
    site.submit("old", gpu=8, time="1h")
    site.quota("ada", gpu=2)
    with pytest.raises(BusyError, match="cannot have more time: it would exceed ada's quota of 2 GPUs"):
        site.update("old", more="30d", admin=False)


def test_a_long_job_gets_no_more_time_that_would_take_a_guarantee_with_a_later_booking(site):
    site.group("vision", "ada", guarantee={"gpu": 4})
    site.submit("brief", user="eve", gpu=4, time="10m")
    site.submit("long", user="bob", gpu=4, time="2h")
    site.finish("brief")
    assert site.book("later", "3h", "1d", user="bob", gpu=4)
    site.update("long", time="170m", admin=False)
    with pytest.raises(BusyError, match="guaranteed to group vision"):
        site.update("long", time="1d", admin=False)


def test_a_long_job_from_before_a_guarantee_gets_no_more_time_in_it(site):
    site.submit("old", user="bob", gpu=8, time="2h")
    site.group("vision", "ada", guarantee={"gpu": 4})
    with pytest.raises(BusyError, match="guaranteed to group vision"):
        site.update("old", more="1d", admin=False)


def test_a_job_within_one_guarantee_leaves_the_cpus_of_another(site):
    site.group("vision", "ada", guarantee={"gpu": 4})
    site.group("nlp", "bob", guarantee={"gpu": 4})
    site.submit("hog", user="bob", gpu=1, cpu=16)
    assert "guaranteed to group vision" in " ".join(site.why("hog").reasons)
    site.submit("owed", gpu=4, cpu=4)
    assert site.running() == {"owed"}


def test_the_cpus_that_go_with_guaranteed_gpus_are_kept_beside_another_groups_cpus(site):
    site.group("vision", "ada", guarantee={"gpu": 4})
    site.group("nlp", "bob", guarantee={"cpu": 8})
    site.submit("others", user="eve", tasks=16)
    site.submit("gpus", gpu=4, cpu=4)
    site.submit("cpus", user="bob", cpu=8)
    assert site.running() == {"gpus", "cpus", *(f"others.{task}" for task in range(4))}


def test_a_job_that_takes_all_cpus_goes_first_only_on_a_worker_within_its_guarantee():
    site = FakeSite()
    site.worker("small", cpu=2)
    site.worker("large", cpu=16)
    site.group("vision", "ada", guarantee={"cpu": 2})
    site.submit("there", user="eve", cpu=2, time="30m", require=["name=small"])
    site.submit("spot", user="eve", cpu=16, preemptible=True, priority=5)
    site.submit("whole", cpu="all")
    assert not site.told_to_stop()
    site.finish("there")
    assert site.where()["whole"] == "small"


@pytest.mark.parametrize("rule", ["quota", "guarantee"])
def test_a_job_that_waited_for_a_preemptible_service_preempts_it_under_a_new_rule(site, rule):
    site.submit("service", user="bob", gpu=8, service=True, preemptible=True)
    site.submit("waits", gpu=4)
    assert not site.told_to_stop()
    site.quota("bob", gpu=2) if rule == "quota" else site.group("vision", "ada", guarantee={"gpu": 4})
    assert site.told_to_stop() == {"service"}


def test_a_job_that_waited_for_a_preemptible_service_preempts_it_once_its_guarantee_is_free(site):
    site.group("vision", "ada", guarantee={"gpu": 4})
    site.submit("first", gpu=2)
    site.submit("service", user="bob", gpu=6, service=True, preemptible=True)
    site.submit("waits", gpu=4, time="30m")
    assert not site.told_to_stop()
    site.finish("first")
    assert site.told_to_stop() == {"service"}


@pytest.mark.parametrize("needs", [{"cpu": 16}, {"gpu": 8}])
def test_a_task_that_its_own_group_preempts_does_not_take_the_capacity_back(site, needs):
    site.group("vision", "ada bob", guarantee={"gpu": 4})
    site.submit("low", gpu=1, preemptible=True, priority=-1)
    site.submit("large", user="bob", **needs)
    site.finish(*site.told_to_stop())
    assert site.running() == {"large"}


def test_a_small_task_that_would_put_its_users_preempting_job_beyond_the_quota_waits():
    site = FakeSite()
    site.worker(cpu=4)
    site.quota("ada", cpu=3)
    site.submit("slow", user="bob", cpu=3, preemptible=True, priority=-1, grace="3h")
    site.submit("small", preemptible=True, priority=-1)
    site.submit("large", cpu=3, preemptible=True, priority=1)
    site.submit("other", user="eve", tasks=2, cpu=2)
    site.finish("small")
    assert site.running() == site.told_to_stop() == {"slow"}
    site.finish("slow")
    assert "large" in site.running()


def test_of_tasks_that_started_together_the_lower_priority_is_beyond_the_quota():
    site = FakeSite()
    site.quota("ada", cpu=1)
    site.submit("low", preemptible=True, priority=-1, wait_for_worker=True)
    site.submit("high", preemptible=True, wait_for_worker=True)
    site.worker(cpu=2)
    site.submit("whole", user="bob", cpu=2)
    assert site.running() == {"low", "high"} and not site.told_to_stop()


def test_a_short_booking_does_not_preempt_work_within_a_guarantee(site):
    site.group("vision", "ada", guarantee={"gpu": 4})
    site.submit("owed", gpu=4, preemptible=True)
    assert site.named(site.check("0s", "30m", user="bob", gpu=8).in_the_way) == ["owed"]
    assert site.book("own", "0s", "30m", gpu=8)


def test_a_members_leases_do_not_starve_anothers_large_job_of_the_groups_quota(site):
    site.group("vision", "ada bob", gpu=4)
    site.lease("first", gpu=2)
    site.submit("large", user="bob", gpu=4)
    with pytest.raises(BusyError, match="the rest of group vision's quota is kept for job 2"):
        site.lease("second", gpu=2)
    site.release("first")
    assert site.running() == {"large"}


def test_a_lease_counts_against_one_group_after_its_user_has_left_and_rejoined(site):
    site.group("nlp", "ada", gpu=4)
    site.group("vision", "ada")
    site.lease("held", gpu=4, group="nlp")
    site.submit("full", user="bob", gpu=4)
    site.lease("waits", gpu=4, group="vision", wait=True)
    site.group("vision", "bob")
    site.group("vision", "ada bob")
    site.finish("full")
    assert (site.claims["waits"].group, site.claims["waits"].state) == ("nlp", ClaimState.WAITING)


def test_a_new_guarantee_closes_the_prefetch_windows_of_long_work_that_is_in_it():
    site = FakeSite()
    site.worker(cpu=2)
    site.submit("quick", user="bob", tasks=1000)
    while not site.windowed:
        site.finish(min(site.running()))
    site.group("vision", "ada", guarantee={"cpu": 1})
    assert site.recalled == {"w"}
    site.return_window()
    for _ in range(20):
        site.finish(min(site.running()))
    assert len(site.running()) == 1 and site.windowed


def test_questions_on_an_idle_site_use_the_time_of_the_question(site):
    site.group("vision", "ada", guarantee={"gpu": 4})
    site.quota("eve", gpu=2)
    site.book("later", "20h", "1h", user="eve", gpu=2)
    site.submit("waits", user="eve", gpu=1)
    assert site.offers(user="eve", gpu=1)
    site.now += ms("10h")
    assert site.check("0s", "30m", user="bob", gpu=8).booking
    assert not site.offers(user="eve", gpu=1)
    assert any(reason.endswith("needs the rest, in 10h.") for reason in site.why("waits").reasons)


def short_job_awaits_its_way_back(site):
    """Bob's short job has lent all the GPUs, and waits for CPUs that his long job holds for a week."""
    site.group("vision", "ada", guarantee={"gpu": 4})
    site.submit("short", user="bob", cpu=8, gpu=8, time="10m")
    site.pause("short", by="bob")
    site.submit("week", user="bob", cpu=10, time="7d")
    site.resume("short")
    assert site.paused() == {"short"}


def test_a_paused_jobs_way_back_does_not_keep_a_guarantee_waiting(site):
    short_job_awaits_its_way_back(site)
    site.submit("outside", user="cy", gpu=1)
    site.submit("guaranteed", gpu=4)
    assert site.running() == {"week", "guaranteed"}
    site.finish("week", "guaranteed")
    site.answer()
    assert site.running() == {"short"}


def test_a_guaranteed_job_preempts_beside_a_paused_jobs_way_back(site):
    short_job_awaits_its_way_back(site)
    site.submit("filler", user="bob", cpu=6, preemptible=True, time="1d")
    site.submit("guaranteed", gpu=4)
    assert site.told_to_stop() == {"filler"}
    site.finish("filler")
    assert "guaranteed" in site.running()


def test_paused_short_jobs_do_not_resume_in_turn_ahead_of_a_guaranteed_job(site):
    site.group("vision", "ada", guarantee={"gpu": 4})
    for name in ("first", "second"):
        site.submit(name, user="bob", gpu=8, time="50m")
        site.pause(name, by="bob")
    site.resume("first")
    site.resume("second")
    site.submit("guaranteed", gpu=4)
    assert "job 3 is within its group's guarantee, and goes first" in " ".join(site.why("second").reasons)
    site.finish("first")
    site.answer()
    assert site.running() == {"guaranteed"}


def test_a_cancelled_jobs_long_grace_elsewhere_does_not_spare_a_pausable_job_in_a_guarantee():
    site = FakeSite()
    site.worker("a", cpu=4, gpus=2)
    site.worker("b", cpu=4, gpus=2, machine={"pauses_gpus": False})
    site.group("vision", "ada", guarantee={"gpu": 2})
    site.submit("cancelled", user="bob", gpu=2, grace="300d", require=["name=a"])
    site.submit("beside", user="bob", preemptible=True, require=["name=a"])
    site.submit("pausable", user="bob", gpu=2, pausable=True)
    site.cancel("cancelled")
    site.submit("guaranteed", gpu=2)
    assert site.told_to_stop() == {"cancelled", "pausable"}


def test_guaranteed_work_leaves_a_way_back_alone_while_another_worker_is_free(site):
    site.worker("other", cpu=16, gpus=8)
    site.group("vision", "ada", guarantee={"gpu": 2})
    site.submit("wide", user="bob", gpu=8, time="10h", require=["name=w"])
    site.pause("wide", by="bob")
    site.submit("first", gpu=1, time="1h", require=["name=w"])
    site.resume("wide")
    site.submit("second", gpu=1, time="2h")
    assert site.where()["second"] == "other"


def test_a_way_back_within_its_own_guarantee_yields_to_no_other(site):
    site.worker("other", cpu=16, gpus=8)
    site.group("vision", "ada", guarantee={"gpu": 2})
    site.group("speech", "bob", guarantee={"gpu": 8})
    site.submit("wide", user="bob", gpu=8, time="10h", require=["name=w"])
    site.pause("wide", by="bob")
    site.submit("first", gpu=1, time="1h", require=["name=w"])
    site.resume("wide")
    site.submit("second", gpu=1, time="2h", require=["name=w"])
    site.finish("first")
    site.answer()
    assert site.running() == {"wide"}

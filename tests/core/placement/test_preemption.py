import pytest

from dibs.core.events import PauseJob


def fill(site, *jobs, **options):
    for name, cpu in jobs:
        site.submit(name, cpu=cpu, preemptible=True, grace="10s", **options)
        site.advance("1m")


def test_a_victim_gets_its_place_back_at_no_cost(site):
    site.worker(cpu=1)
    fill(site, ("victim", 1), lost_retries=0)
    site.submit("later")
    site.submit("urgent", priority=1)
    assert site.told_to_stop() == site.running() == {"victim"}
    site.finish("victim")
    assert site.running() == {"urgent"}
    assert site.attempts[1, 0, 1].outcome.reason == "preempted"
    site.finish("urgent")
    assert site.running() == {"victim"}


def test_the_fewest_victims_are_chosen(site):
    site.worker(cpu=8)
    fill(site, ("large", 4), ("a", 2), ("b", 2))
    site.submit("urgent", cpu=4, priority=1)
    assert site.told_to_stop() == {"large"}


def test_the_youngest_victims_are_chosen_on_any_worker(site):
    site.worker("x", cpu=2)
    site.worker("y", cpu=2)
    fill(site, *((name, 1) for name in "abcd"))
    site.submit("urgent", priority=1)
    assert site.told_to_stop() == {"d"}


def test_among_very_many_the_choice_is_still_few_and_young(site):
    site.worker(cpu=48)
    fill(site, ("large", 8), *((f"small{n}", 1) for n in range(40)))
    site.submit("urgent", cpu=12, priority=1)
    assert site.told_to_stop() == {"large", *(f"small{n}" for n in range(36, 40))}


def test_nobody_is_preempted_in_vain(site):
    site.worker(cpu=2)
    fill(site, ("spared", 1))
    site.submit("firm")
    site.submit("urgent", cpu=2, priority=1)
    assert not site.told_to_stop()
    site.finish("firm")
    assert site.told_to_stop() == {"spared"}


def test_only_the_holder_of_the_missing_resource_is_preempted(site):
    site.worker(cpu=4, gpus=1)
    site.submit("gpu", gpu=1, preemptible=True)
    fill(site, ("younger", 1))
    site.submit("urgent", gpu=1, priority=1)
    assert site.told_to_stop() == {"gpu"}


def test_equal_priority_does_not_preempt(site):
    site.worker(cpu=1)
    fill(site, ("first", 1))
    site.submit("second")
    assert not site.told_to_stop()


def test_room_freed_by_one_victim_is_kept_while_the_next_is_stopping(site):
    site.worker(cpu=2)
    fill(site, ("a", 1), ("b", 1))
    site.submit("urgent", cpu=2, priority=1)
    site.finish("a")
    assert site.running() == {"b"}
    site.finish("b")
    assert site.running() == {"urgent"}


def test_later_events_do_not_preempt_more(site):
    site.worker(cpu=3)
    fill(site, ("a", 1), ("b", 1), ("c", 1))
    site.submit("urgent", priority=1)
    site.advance("5s")
    site.submit("other")
    assert site.told_to_stop() == {"c"}


def test_an_urgent_array_preempts_for_all_its_tasks_at_once(site):
    site.worker("x", cpu=2)
    site.worker("y", cpu=2)
    fill(site, *((name, 1) for name in "abcd"))
    site.submit("urgent", tasks=3, priority=1)
    assert site.told_to_stop() == {"b", "c", "d"}
    site.finish("b", "c", "d")
    assert site.running() == {"a", "urgent.0", "urgent.1", "urgent.2"}


def test_a_preemptible_job_borrows_earmarked_room_and_gives_it_back(site):
    site.worker(cpu=2)
    site.submit("long")
    site.submit("wide", cpu=2)
    site.submit("borrower", preemptible=True)
    assert site.running() == {"long", "borrower"}
    site.finish("long")
    assert site.told_to_stop() == {"borrower"}
    site.finish("borrower")
    assert site.running() == {"wide"}


def test_an_urgent_job_preempts_beside_the_earmark_of_a_more_urgent_one(site):
    site.worker(cpu=3, gpus=1)
    site.submit("firm", gpu=1)
    fill(site, ("a", 1), ("b", 1))
    site.submit("blocked", gpu=1, priority=2)
    site.submit("urgent", cpu=2, priority=1)
    site.finish("a", "b")
    assert site.running() == {"firm", "urgent"}


def test_a_borrower_yields_only_to_the_job_that_it_borrowed_from(site):
    site.worker(cpu=2)
    site.submit("long", time="1h")
    site.submit("wide", cpu=2, priority=1)
    site.submit("borrower", tasks=3, preemptible=True)
    site.submit("short", time="10m")
    site.cancel("wide")
    assert site.running() == {"long", "borrower.0"} and not site.told_to_stop()


def test_a_victim_does_not_restart_in_capacity_that_the_preemptor_needs_beside_a_booking(site):
    site.worker(cpu=5)
    site.book("later", "1h", "1h", user="eve", cpu=1)
    site.submit("spot", user="bob", tasks=5, preemptible=True, time="2h", grace="10s")
    site.submit("urgent", cpu=4, time="5h", priority=1)
    for _ in range(5):
        if stopping := site.told_to_stop():
            site.finish(min(stopping))
    assert "urgent" in site.running()


def test_of_two_long_graces_a_job_waits_for_the_shorter(site):
    for name in "ab":
        site.worker(name, cpu=3)
    site.submit("cancelled", cpu=2, grace="300d", require=["name=a"])
    site.submit("beside", preemptible=True, require=["name=a"])
    site.submit("victim", cpu=2, preemptible=True, grace="5m")
    site.cancel("cancelled")
    site.submit("urgent", cpu=2, priority=1)
    assert site.told_to_stop() == {"cancelled", "victim"}


def test_a_long_grace_that_a_job_does_not_wait_for_causes_no_second_preemption(site):
    for name in "ab":
        site.worker(name, cpu=4, gpus=2)
        site.submit(f"victim on {name}", gpu=2, preemptible=True, grace="10m", require=[f"name={name}"])
    for name in "ab":
        site.submit(f"beside on {name}", grace="1h", require=[f"name={name}"])
    site.submit("urgent", gpu=2, priority=1)
    (victim,) = site.told_to_stop()
    site.advance("5m")
    site.cancel(beside := victim.replace("victim", "beside"))
    assert site.told_to_stop() == {victim, beside}


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_victim_does_not_start_again_while_its_preemptor_waits_for_a_cancelled_job(site, nodes):
    for name in "ab"[:nodes]:
        site.worker(name, cpu=2 // nodes)
    site.submit("slow to stop", grace="30s")
    site.submit("victim", preemptible=True)
    site.cancel("slow to stop")
    site.submit("urgent", nodes=nodes, cpu=2 // nodes, priority=1)
    site.finish("victim")
    assert site.started == ["slow to stop", "victim"]
    site.finish("slow to stop")
    assert site.state("urgent") == "running"


@pytest.mark.parametrize("preemptible", [False, True])
def test_nothing_is_preempted_on_a_worker_that_is_too_large_for_a_rank_s_part_of_the_quota(site, preemptible):
    site.worker("large", cpu=4)
    site.submit("victim", user="bob", preemptible=True)
    site.worker("small", cpu=2)
    site.worker("busy", cpu=2)
    site.submit("blocker", user="bob", require=["name=busy"])
    site.quota("ada", cpu=4)
    site.submit("ranks", nodes=2, cpu="all", priority=1, preemptible=preemptible)
    assert not site.told_to_stop()
    site.finish("blocker")
    assert site.where() == {"victim": "large", "ranks.0": "small", "ranks.1": "busy"}


def test_a_victim_does_not_start_again_while_its_preemptor_waits_for_an_owner_s_pause(site):
    site.worker(cpu=2)
    site.submit("slow to pause")
    site.submit("victim", preemptible=True)
    site.apply(PauseJob([site.target("slow to pause")], "ada", False))
    site.submit("urgent", cpu=2, priority=1)
    site.finish("victim")
    assert site.started == ["slow to pause", "victim"]
    site.answer()
    assert site.running() == {"urgent"}


def test_a_task_whose_start_lets_another_preempt_it_is_not_stopped_as_fast_as_it_starts(site):
    """Only beyond the quota may `whole` take the large worker, and only `victim` puts it beyond."""
    site.worker("small", cpu=2)
    site.submit("blocker", user="bob", cpu=2)
    site.worker("large", cpu=8)
    site.quota("ada", cpu=4)
    site.submit("whole", cpu="all", preemptible=True)
    site.submit("victim", cpu=5, preemptible=True, priority=-1)
    assert site.running() == {"blocker", "victim"} and not site.told_to_stop()
    site.pass_time("55s")
    assert site.started.count("victim") == 6
    site.finish("blocker")
    assert site.where()["whole"] == "small"

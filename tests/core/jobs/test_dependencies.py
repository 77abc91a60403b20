"""Dependencies on a failure and on one task of an array, and jobs with very many dependents."""

import pytest

from dibs.core import events
from dibs.core.jobs import dependencies
from dibs.model import limits
from dibs.model.records import UpstreamOutcome
from dibs.model.states import Reason


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(("end", "runs"), [("success", False), ("failure", True), ("cancel", True)])
def test_after_failure_runs_only_if_the_job_does_not_succeed(site, end, runs, late):
    site.worker(cpu=2)
    site.submit("up")
    if not late:
        site.submit("down", after_failure="up")
        assert site.why("down").reasons == ["It waits for job 1 to fail or be cancelled."]
    if end == "cancel":
        site.cancel("up")
    site.finish("up", reason=Reason.EXIT if end == "failure" else None)
    if late:
        site.submit("down", after_failure="up")
    assert site.running() == ({"down"} if runs else set())
    assert runs or site.task_range("down").outcome.detail == "job 1 did not fail"


def test_after_failure_waits_for_the_whole_array_and_its_retries(site):
    site.worker(cpu=3)
    site.submit("up", tasks=2, retries=1)
    site.submit("down", after_failure="up")
    for _ in range(2):
        site.finish("up.0", reason=Reason.EXIT)
        assert site.state("down") == "waiting"
    site.finish("up.1")
    assert site.running() == {"down"}


@pytest.mark.parametrize("late", [False, True])
def test_a_job_that_waits_for_one_task_ignores_the_others(site, late):
    def submit():
        site.submit("good", after="up.1")
        site.submit("bad", after="up.0")
        site.submit("rescue", after_failure="up.0")
        site.submit("any", after_any="up.0 up.2")

    site.worker(cpu=8)
    site.submit("up", tasks=3)
    if not late:
        submit()
    site.finish("up.0", reason=Reason.EXIT)
    site.finish("up.1")
    if late:
        submit()
    assert site.running() == {"up.2", "good", "rescue"} and site.reason("bad") == "dependency"
    assert site.why("any").reasons == ["It waits for 1 task of job 1 to end."]
    site.finish("up.2")
    assert "any" in site.running()


def test_a_task_that_is_cancelled_among_many_ends_the_wait(site):
    site.worker(cpu=1)
    site.submit("up", tasks=1_000_000)
    site.submit("down", after="up.500000")
    site.cancel("up")
    assert site.reason("down") == "dependency"


@pytest.mark.parametrize("chained", [False, True])
def test_an_end_reaches_many_dependents_over_several_ticks(site, monkeypatch, chained):
    monkeypatch.setattr(dependencies, "MOST_AT_ONCE", 3)
    site.submit("j0", wait_for_worker=True)
    for number in range(1, 20):
        site.submit(f"j{number}", after=f"j{number - 1}" if chained else "j0", wait_for_worker=True)
    site.cancel("j0")
    assert len(site.core.tasks.jobs) == 19 - 3
    while site.core.next_tick() == site.now:
        assert len(site.apply(events.Tick()).changes.jobs) <= 2 * 3
    assert {site.reason(f"j{number}") for number in range(1, 20)} == {Reason.DEPENDENCY}


@pytest.fixture
def few_at_once(monkeypatch):
    monkeypatch.setattr(dependencies, "MOST_AT_ONCE", 2)
    monkeypatch.setattr(limits, "NODES", 2)


def split_every_second_task(site, name):
    for position in range(0, site.jobs[name].size, 2):
        site.cancel(f"{name}.{position}")


@pytest.mark.parametrize("kind", ["after", "after_any", "after_each"])
def test_an_end_reaches_the_many_task_ranges_of_one_dependent_over_several_ticks(site, few_at_once, kind):
    site.submit("up", tasks=30, wait_for_worker=True)
    site.submit("down", tasks=30, wait_for_worker=True, **{kind: "up"})
    split_every_second_task(site, "down")
    site.cancel("up")
    assert site.jobs["down"].waiting == 15 - 2
    while site.core.next_tick() == site.now:
        assert len(site.apply(events.Tick()).changes.task_ranges) <= 2
    assert site.jobs["down"].counts["queued" if kind == "after_any" else "failed"] == 15


def test_tasks_that_are_split_off_meanwhile_learn_of_the_end_too(site, few_at_once):
    site.submit("up", wait_for_worker=True)
    site.submit("down", tasks=30, after_any="up", wait_for_worker=True)
    for position in (1, 3, 5):
        site.cancel(f"down.{position}")
    site.cancel("up")
    site.cancel("down.20")
    site.pass_time("1s")
    assert site.jobs["down"].queued == 30 - 4


def test_a_retried_task_does_not_hurry_an_outcome_to_the_rest_of_its_job(site, few_at_once):
    site.worker(cpu=1)
    site.submit("up", tasks=4)
    site.submit("down", tasks=4, after_each="up")
    site.submit("busy")
    site.submit("other", tasks=30, after="busy")
    split_every_second_task(site, "other")
    site.cancel("down.0")
    for name in ("up.1", "up.2", "busy"):
        site.cancel(name)
    site.finish("up.0")
    site.finish("up.3")
    site.apply(events.Revive(site.jobs["down"], [site.task_range("down.0")], {1: UpstreamOutcome(False)}))
    site.pass_time("1s")
    assert site.state("down.0") == "failed" and site.state("down.3") == "running"


def test_a_retry_does_not_change_what_the_last_dependents_learn_of_the_end_before_it(site, monkeypatch):
    monkeypatch.setattr(dependencies, "MOST_AT_ONCE", 1)
    site.worker(cpu=4)
    site.submit("up")
    for name in "abc":
        site.submit(name, after_failure="up")
    site.finish("up", reason=Reason.EXIT)
    assert site.running() == {"a"}
    site.apply(events.Revive(site.jobs["up"], [site.task_range("up")]))
    assert site.running() == {"up", "a", "b", "c"}

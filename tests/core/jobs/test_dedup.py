import pytest

from dibs.model.protocol.worker_messages import Limit
from dibs.model.records import Outcome
from dibs.model.states import Reason
from tests.support.fake_site import ms


def submit(site, *names, **options):
    for name in names:
        site.submit(name, cache=True, **options)
        site.identify(name)


@pytest.fixture
def site(site):
    site.worker(cpu=4)
    return site


@pytest.mark.parametrize(("reason", "state"), [(None, "succeeded"), (Reason.EXIT, "failed")])
def test_identical_tasks_share_one_run_and_its_result(site, reason, state):
    submit(site, "a", "b", "c")
    assert site.why("c").blocked_by == ["a"]
    site.finish("a", reason=reason)
    assert site.started == ["a"] and {site.state(name) for name in "abc"} == {state}
    assert site.task_range("c").source == (1, 0)


def test_other_needs_or_limits_mean_another_run(site):
    submit(site, "a")
    submit(site, "wider", cpu=2)
    submit(site, "shorter", time="1m")
    assert site.running() == {"a", "wider", "shorter"}


def test_the_run_goes_on_until_the_last_of_them_is_cancelled(site):
    submit(site, "a", "b", "c")
    site.cancel("a")
    site.cancel("b")
    assert [site.state(name) for name in "abc"] == ["cancelled", "cancelled", "running"]
    assert not site.told_to_stop()
    site.cancel("c")
    assert site.told_to_stop() == {"a"}


def test_one_that_inherits_a_run_gets_its_result_or_else_runs_itself(site):
    submit(site, "a", "b", "c")
    site.cancel("a")
    site.finish("a", reason=Reason.LOST)
    assert site.running() == {"b"} and site.task_range("c").source == (2, 0)
    site.finish("b")
    assert site.state("c") == "succeeded"


@pytest.mark.parametrize("action", ["cancel", "hold"])
def test_the_next_leads_if_the_first_leaves_the_queue(site, action):
    site.submit("busy", cpu=4)
    submit(site, "a", "b")
    getattr(site, action)("a")
    site.finish("busy")
    assert site.running() == {"b"}


def test_the_run_rises_to_the_highest_priority(site):
    site.submit("busy", cpu=4)
    submit(site, "a", cpu=4)
    site.submit("other", cpu=4, priority=1)
    submit(site, "urgent", cpu=4, priority=2)
    site.finish("busy")
    assert site.running() == {"a"}


def test_an_earlier_success_is_reused_and_releases_dependents(site):
    site.submit("job", tasks=2, cache=True)
    site.submit("next", after="job")
    for task in ("job.1", "job.0"):
        site.identify(task, earlier=((9, 0), Outcome(1, exit_code=0, outputs="tree")))
    assert site.started == ["next"] and site.task_range("job.0").outcome.outputs == "tree"


def test_each_that_waits_for_a_shared_run_times_out_by_its_own_clock(site):
    site.submit("busy", cpu=4)
    submit(site, "a", "b", "c", queue_timeout="1m")
    site.advance("30s")
    submit(site, "late", queue_timeout="1m")
    site.advance("30s")
    assert [site.reason(name) for name in "abc"] == ["queue-timeout"] * 3 and site.state("late") == "queued"
    site.advance("30s")
    assert site.reason("late") == "queue-timeout"


def test_time_spent_sharing_a_run_that_had_started_is_not_time_in_the_queue(site):
    submit(site, "a", "b", "c", queue_timeout="1m")
    site.advance("1h")
    site.cancel("a")
    site.finish("a", reason=Reason.LOST)
    site.hold("b")
    site.finish("b", reason=Reason.LOST)
    assert site.running() == {"c"}


def test_more_time_for_any_of_them_reaches_the_run(site):
    submit(site, "a", "b", time="1m")
    site.update("b", time="1h")
    assert site.orders == [Limit((1, 0, 1), ms("1h"))]


def test_less_time_for_the_first_does_not_fail_the_others(site):
    submit(site, "a", "b", "c", time="1h")
    site.update("a", time="1s")
    site.finish("a", reason=Reason.TIMEOUT)
    assert (site.reason("a"), site.running()) == ("timeout", {"b"})
    site.finish("b", reason=Reason.TIMEOUT)
    assert site.reason("c") == "timeout"


def test_an_inherited_run_has_the_limit_of_its_heir(site):
    submit(site, "a", "b", time="1m")
    site.update("a", time="1h")
    site.cancel("a")
    assert site.orders == [Limit((1, 0, 1), ms("1m"))]


def test_time_for_which_a_shared_run_prepared_is_not_time_in_the_queue(site):
    submit(site, "a", "b", queue_timeout="1m", prepares=True)
    site.advance("1h")
    site.cancel("a")
    site.prepare("a", "b")
    assert site.running() == {"b"}

"""Prepare steps that have needs of their own."""

import pytest

from dibs.core import events
from dibs.model.errors import InvalidError
from dibs.model.protocol.worker_messages import Discard, Report
from dibs.model.resources import Needs
from dibs.model.states import Reason
from tests.core.placement.test_selector_scores import settle, site_with
from tests.support.fake_site import FakeSite, ms


@pytest.fixture
def site():
    site = FakeSite(pools=(("net", 1),))
    site.worker(cpu=4, mem="8GiB", gpus=1)
    return site


def free_cpus(site):
    return site.core.fleet.workers["w"].free["cpu"] // 1000


def test_a_step_holds_its_needs_only_while_it_runs(site):
    site.submit("job", gpu=1, step={"cpu": 3})
    assert (site.state("job"), free_cpus(site)) == ("preparing", 4)
    site.prepare("job")
    assert (site.state("job"), free_cpus(site), site.core.fleet.workers["w"].free["gpu"]) == (
        "preparing",
        1,
        1000,
    )
    assert site.why("job").reasons == ["It is preparing on w, and its prepare step holds 3 CPUs."]
    site.advance("1m")
    site.prepare("job")
    assert (site.running(), free_cpus(site), len(site.attempts)) == ({"job"}, 3, 1)
    ((user, _, grant, start, end),) = site.charges
    assert (user, grant, end - start) == ("ada", (("cpu", 3000),), ms("1m"))
    assert site.core.shares["ada"].usage_ms(site.now) > 0


def test_steps_and_commands_that_each_need_the_whole_worker_all_finish(site):
    site.submit("job", tasks=6, cpu=4, step={"cpu": 4})
    while site.live or site.preparing():
        assert len(site.in_step()) + len(site.running()) <= 1
        site.prepare(*site.preparing())
        site.finish(*site.running())
    assert site.state("job") == "succeeded"


def test_a_long_array_runs_only_a_few_steps_ahead_of_its_commands(site):
    site.submit("job", tasks=100, gpu=1, step={"cpu": 0.1})
    while site.preparing():
        site.prepare(*site.preparing())
    assert (site.running(), len(site.staged)) == ({"job.0"}, 4)


def test_a_step_waits_with_an_earmark_and_says_so(site):
    site.submit("busy", cpu=2, time="1h")
    site.submit("job", step={"cpu": 4})
    site.prepare("job")
    site.submit("later", cpu=2)
    why = site.why("job")
    assert why.reasons[0] == "Its prepare step waits for 4 CPUs on w." and "busy" in why.blocked_by
    site.finish("busy")
    assert (site.in_step(), site.running()) == ({"job"}, set())


def test_steps_take_turns_with_a_site_resource(site):
    site.worker("other", cpu=4)
    site.submit("job", tasks=2, cpu=4, step={"resource": {"net": 1}})
    site.prepare("job.0", "job.1")
    assert site.in_step() == {"job.0"} and "net" in " ".join(site.why("job.1").reasons)
    site.prepare("job.0")
    assert (site.in_step(), site.running()) == ({"job.1"}, {"job.0"})


def test_a_step_counts_against_the_quota(site):
    site.quota("ada", cpu=3)
    site.submit("job", step={"cpu": 3})
    site.prepare("job")
    site.submit("other")
    assert not site.running() and site.why("other").short == "quota"


def test_a_step_does_not_run_into_a_booking(site):
    site.book("booking", "30m", "1h", cpu=2, user="bob")
    site.submit("long", time="1h", step={"cpu": 3})
    site.submit("short", time="10m", step={"cpu": 3})
    site.prepare("long", "short")
    assert site.in_step() == {"short"}


@pytest.mark.parametrize("pausable", [False, True])
def test_a_step_with_no_time_limit_is_stopped_for_a_booking(site, pausable):
    site.book("booking", "5h", "1h", cpu=4, user="bob")
    site.submit("job", pausable=pausable, step={"cpu": 3})
    site.prepare("job")
    site.pass_time("5h")
    assert site.told_to_stop() == {"job"}
    site.prepare("job")
    assert site.claims["booking"].state == "active" and not site.in_step()


def test_a_step_inside_a_lease_uses_the_lease_and_ends_with_it(site):
    site.lease("lease", cpu=2)
    site.submit("job", inside="lease", step={"cpu": 2})
    site.prepare("job")
    assert (site.in_step(), free_cpus(site)) == ({"job"}, 2)
    site.release("lease")
    assert (site.told_to_stop(), free_cpus(site)) == ({"job"}, 2)
    site.prepare("job")
    assert (site.reason("job"), free_cpus(site)) == ("expired", 4)


def test_a_step_draws_on_a_booking_of_a_site_resource(site):
    site.book("held", "0s", "1h", resource={"net": 1}, alone=True)
    site.submit("job", tasks=2, inside="held", step={"resource": {"net": 1}})
    site.prepare("job.0", "job.1")
    assert site.in_step() == {"job.0"}
    site.prepare("job.0")
    assert (site.in_step(), site.running()) == ({"job.1"}, {"job.0"})
    site.pass_time("1h")
    site.prepare("job.1")
    assert (site.reason("job.1"), site.view.pools_free["net"]) == ("expired", 1)


@pytest.mark.parametrize("pausable", [False, True])
def test_a_preempted_step_keeps_its_needs_until_it_has_gone_and_then_starts_over(site, pausable):
    site.submit("job", preemptible=True, pausable=pausable, step={"cpu": 4, "mem": "8GiB"})
    site.prepare("job")
    site.submit("urgent", priority=1, mem="1GiB")
    assert (site.told_to_stop(), site.running()) == ({"job"}, set())
    site.prepare("job")
    assert (site.running(), site.task_range("job").failures) == ({"urgent"}, 0)


def test_a_failed_step_frees_its_needs_and_fails_the_task_with_its_own_shape(site):
    site.submit("job", cpu=2, step={"cpu": 4})
    site.prepare("job")
    site.prepare("job", reason=Reason.PREPARE)
    assert (site.reason("job"), free_cpus(site)) == ("prepare", 4)
    assert site.task_range("job").spec.shape.amounts == (("cpu", 2000),)


def test_a_queue_timeout_counts_the_wait_for_a_step_and_not_the_step(site):
    site.submit("busy", cpu=4)
    site.submit("job", cpu=4, queue_timeout="3m", step={"cpu": 1})
    site.prepare("job")
    site.advance("2m")
    site.finish("busy")
    site.submit("other", cpu=3)
    site.advance("1h")
    site.prepare("job")
    site.advance("59s")
    assert site.state("job") == "queued"
    site.advance("1s")
    assert site.reason("job") == "queue-timeout"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"step": {"cpu": 32}}, "it needs 32 CPUs, and the most on one worker is 16"),
        ({"gpu": 1, "step": {"cpu": 8}}, "no one worker has 8 CPUs and 1 GPU together"),
        ({"step": {"resource": {"net": 2}}}, "it needs 2 net, and the site has 1"),
        ({"user": "bob", "step": {"cpu": 3}}, "bob's quota is 2 CPUs"),
        ({"inside": "lease", "step": {"cpu": 2}}, "it does not fit in lease"),
    ],
)
def test_a_job_is_refused_if_nothing_could_hold_both(site, options, cause):
    site.worker("wide", cpu=16)
    site.quota("bob", cpu=2)
    site.lease("lease", cpu=1)
    with pytest.raises(InvalidError, match=f"counting its prepare step: .*{cause}"):
        site.submit("job", **options)


def test_a_task_prepares_only_where_both_fit(site):
    site.submit("job", wait_for_worker=True, gpu=1, step={"cpu": 8})
    site.worker("wide", cpu=16)
    assert not site.preparing() and "counting its prepare step" in site.why("job").reasons[0]
    site.worker("both", cpu=8, gpus=1)
    assert site.preparing() == {"job": "both"}


def test_a_task_moves_to_an_idle_worker_if_only_its_step_is_blocked(site):
    site.submit("busy", cpu=3)
    site.submit("job", step={"cpu": 2})
    site.prepare("job")
    site.worker("idle", cpu=2)
    assert site.preparing() == {"job": "idle"}


def test_a_task_that_has_prepared_moves_once_its_selector_accepts_a_new_worker():
    site = site_with()
    site.submit("job", tasks=2, prepares=True)
    settle(site, lambda worker: 1)
    site.prepare("job.0", "job.1")
    site.worker("b", cpu=1)
    settle(site, lambda worker: 1)
    assert site.preparing() == {"job.1": "b"}


@pytest.mark.parametrize("busy", [False, True])
def test_an_update_changes_the_needs_of_the_command_and_not_of_the_step(site, busy):
    site.submit("busy", cpu=4 if busy else 1)
    site.submit("job", gpu=1, step={"cpu": 3})
    site.prepare("job")
    site.apply(events.UpdateJob(site.target("job"), needs=Needs(cpu=2)))
    site.finish("busy")
    while site.preparing():
        site.prepare("job")
    assert (site.granted("job")["cpu"], site.devices("job")) == (2000, ["0"])


def test_a_step_cannot_keep_its_place_in_the_queue_by_starting_over():
    site = FakeSite("fifo")
    site.worker(cpu=1)
    site.submit("greedy", step={"cpu": 1})
    site.prepare("greedy")
    site.advance("1m")
    site.submit("modest", user="bob")
    site.advance("1m")
    site.apply(events.UpdateJob(site.target("greedy"), needs=Needs(cpu=1)))
    assert site.task_range("greedy").queued_at > site.task_range("modest").queued_at


@pytest.mark.parametrize(
    ("lists", "outcome"), [("preparing", "in step"), ("prepared steps_done", "running"), ("prepared", "anew")]
)
def test_a_worker_that_comes_back_says_how_far_the_step_has_got(site, lists, outcome):
    site.submit("job", step={"cpu": 2})
    site.prepare("job")
    report = Report(site.now, **{name: list(site.staged) for name in lists.split()})
    site.apply(events.Joined(site.core.fleet.workers["w"].machine, report))
    found = {"in step": site.in_step(), "running": site.running(), "anew": Discard in map(type, site.orders)}
    assert [name for name, holds in found.items() if holds] == [outcome]


def test_a_lost_worker_costs_a_step_no_retry_and_frees_the_site_resource(site):
    site.submit("job", lost_retries=0, step={"resource": {"net": 1}})
    site.prepare("job")
    site.lose("w")
    assert (site.state("job"), site.core.fleet.pools.free) == ("queued", {"net": 1})


def test_a_running_step_does_not_start_over_for_an_idle_worker(site):
    site.submit("job", step={"cpu": 4})
    site.prepare("job")
    site.worker("idle", cpu=4)
    assert (site.in_step(), site.told_to_stop()) == ({"job"}, set())


@pytest.mark.parametrize("tasks", [1, 4])
def test_a_running_step_neither_delays_nor_yields_to_the_preparing_of_urgent_work(site, tasks):
    site.submit("job", tasks=tasks, step={"cpu": 4 / tasks})
    site.prepare(*site.preparing())
    site.submit("urgent", priority=1, prepares=True)
    assert (len(site.in_step()), site.told_to_stop()) == (tasks, set()) and "urgent" in site.preparing()


def test_a_booking_is_planned_as_if_a_pausable_jobs_step_had_gone(site):
    site.submit("job", pausable=True, time="9h", step={"cpu": 4, "mem": "8GiB"})
    site.prepare("job")
    site.book("booking", "1h", "1h", cpu=4, mem="8GiB", user="bob")
    site.pass_time("1h")
    site.prepare("job")
    assert site.claims["booking"].state == "active"

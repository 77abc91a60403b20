"""Tasks that run again without using a retry: `--requeue-on`, `dibs requeue` and `--mem-up-to`."""

import pytest

from dibs.core import events
from dibs.model.errors import InvalidError, NotAllowedError
from dibs.model.jobs import requeue_on
from dibs.model.states import Reason, State
from tests.support.fake_site import FakeSite

GIB = 2**30
AT_LIMIT = {"time": "1h", "requeue_on": ("timeout",)}
ON_1 = {"requeue_on": ("1",)}  # The fake worker's failures have the exit status 1.


def requeue(site, name):
    site.apply(events.Requeue([site.target(name)], continues=True))


def time_out(site, *names):
    site.advance("1h")
    site.finish(*names, reason=Reason.TIMEOUT)


@pytest.mark.parametrize("policy", ["default", "fifo"])
def test_a_task_that_continues_goes_behind_those_that_wait_and_uses_no_retry(policy):
    site = FakeSite(policy)
    site.worker(cpu=1)
    site.submit("train", tasks=2, retries=1, **AT_LIMIT)
    site.submit("alike", retries=1, **AT_LIMIT)
    for _ in range(9):
        time_out(site, *site.running())
    assert site.started == ["train.0", "train.1", "alike"] * 3 + ["train.0"]
    assert (site.task_range("train.0").failures, site.task_range("train.0").spec.requeues) == (0, 3)
    site.finish("train.0", reason=Reason.EXIT)
    assert site.task_range("train.0").failures == 1


def test_instant_exits_back_off_and_then_fail(site):
    site.worker(cpu=1)
    site.submit("a", queue_timeout="1s", **ON_1)
    for _ in range(9):
        site.finish("a", reason=Reason.EXIT)
        if not site.running():
            site.advance("1m")
    site.advance("1m")
    site.finish("a", reason=Reason.EXIT)  # One real attempt starts the count again.
    for number in range(1, 11):
        assert site.running() == {"a"}
        site.finish("a", reason=Reason.EXIT)
        if 2 < number < 10:
            assert f"Its last {number} attempts ended almost at once" in site.why("a").reasons[0]
            site.advance("1m")
    assert (site.state("a"), site.reason("a")) == (State.FAILED, Reason.EXIT)
    assert "10 attempts in a row" in site.task_range("a").outcome.detail


def test_a_cancel_and_a_hold_stand(site):
    site.worker(cpu=3)
    for name in ("cancelled", "held", "asked"):
        site.submit(name, **AT_LIMIT)
    requeue(site, "asked")
    site.cancel("cancelled")
    site.cancel("asked")
    site.hold("held")
    with pytest.raises(InvalidError, match="being cancelled"):
        requeue(site, "cancelled")
    time_out(site, "cancelled", "held", "asked")
    assert [site.state(name) for name in ("cancelled", "held", "asked")] == [
        "cancelled",
        "waiting",
        "cancelled",
    ]


def test_an_admins_shorter_limit_ends_the_job_and_a_longer_one_does_not(site):
    site.worker(cpu=2)
    for name, limit_ms in (("shorter", 1_800_000), ("longer", 7_200_000)):
        site.submit(name, **AT_LIMIT)
        site.apply(events.UpdateJob(site.target(name), limit_ms=limit_ms, admin=True, binding=True))
    with pytest.raises(NotAllowedError, match="only an admin can requeue it"):
        requeue(site, "shorter")
    time_out(site, "shorter", "longer")
    assert site.running() == {"longer"} and site.task_range("longer").spec.admin_limit_ms == 7_200_000
    assert "an admin has shortened" in site.task_range("shorter").outcome.detail


def test_a_task_that_asked_is_requeued_even_if_it_exits_with_0_first(site):
    site.worker(cpu=1)
    site.submit("a")
    site.submit("b")
    site.advance("1h")
    requeue(site, "a")
    site.stopping.clear()
    site.finish("a")
    assert site.running() == {"b"} and site.state("a") is State.QUEUED
    assert site.attempts[1, 0, 1].outcome.reason is Reason.REQUEUED


def test_an_attempt_that_is_lost_before_its_requeue_reaches_it_counts_as_lost(site):
    site.worker(cpu=1)
    site.submit("a", lost_retries=0)
    requeue(site, "a")
    site.lose("w")
    assert site.attempts[1, 0, 1].outcome.reason is site.reason("a") is Reason.LOST


def test_ranks_continue_together_even_if_one_crashes_first(site):
    site.worker("w1", cpu=1)
    site.worker("w2", cpu=1)
    site.submit("a", nodes=2, **AT_LIMIT)
    site.advance("1h")
    site.finish("a.1", reason=Reason.EXIT)
    site.finish("a.0", reason=Reason.TIMEOUT)
    site.advance("1h")
    requeue(site, "a.1")
    assert site.told_to_stop() == {"a.0", "a.1"}
    site.finish("a.0", "a.1")
    assert [site.attempt(rank).number for rank in ("a.0", "a.1")] == [3, 3]


def memory_of_attempts(site, name):
    sizes = []
    while name in site.running():
        sizes.append(site.granted(name)["mem"] / GIB)
        site.finish(name, reason=Reason.MEMORY)
    return sizes, site.task_range(name).outcome.detail


@pytest.mark.parametrize(
    ("worker", "quota", "sizes", "limit"),
    [
        ("64GiB", "99GiB", [3, 6, 12, 24, 32], "its --mem-up-to"),
        ("10GiB", "99GiB", [3, 6, 10], "the most that a worker has"),
        ("64GiB", "7GiB", [3, 6, 7], "ada's quota"),
    ],
)
def test_memory_doubles_up_to_the_tightest_limit(site, worker, quota, sizes, limit):
    site.worker("small", cpu=1, mem="4GiB")
    site.worker(cpu=1, mem=worker)
    site.quota("ada", mem=quota)
    site.submit("a", mem="3GiB", mem_up_to_bytes=32 * GIB)
    assert memory_of_attempts(site, "a") == (sizes, f"it gets no more, because it has reached {limit}")


def test_only_the_task_that_ran_out_gets_more_and_a_booking_bounds_it(site):
    site.worker(cpu=8, mem="64GiB")
    site.book("booking", "0s", "1h", cpu=2, mem="6GiB")
    site.submit("a", tasks=3, inside="booking", mem="2GiB", mem_up_to_bytes=32 * GIB, retries=1)
    site.finish("a.0")
    site.finish("a.1", reason=Reason.MEMORY)
    assert [site.granted(name)["mem"] // GIB for name in ("a.1", "a.2")] == [4, 2]
    site.finish("a.2")
    sizes, detail = memory_of_attempts(site, "a.1")
    assert sizes == [4, 6, 6] and "its lease or booking" in detail


def test_all_ranks_get_as_much_as_enough_workers_have(site):
    for name, mem in (("w1", "64GiB"), ("w2", "6GiB")):
        site.worker(name, cpu=1, mem=mem)
    site.submit("a", nodes=2, mem="4GiB", mem_up_to_bytes=32 * GIB)
    site.finish("a.0", reason=Reason.MEMORY)
    site.finish("a.1")
    assert [site.granted(rank)["mem"] // GIB for rank in ("a.0", "a.1")] == [6, 6]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"requeue_on": ("timeout",)}, "no time limit"),
        ({"service": True, **ON_1}, "cannot be used together"),
        ({"mem_up_to_bytes": GIB}, "needs one size to start from"),
        ({"mem_up_to_bytes": GIB, "mem": "1MiB..2MiB"}, "needs one size to start from"),
        ({"mem_up_to_bytes": GIB, "mem": "2GiB"}, "less than the 2GiB of memory"),
    ],
)
def test_what_could_never_take_effect_is_refused(site, options, message):
    site.worker(cpu=1, mem="4GiB")
    with pytest.raises(InvalidError, match=message):
        site.submit("a", **options)


def test_requeue_on_takes_timeout_and_statuses():
    assert requeue_on.parse("Timeout, 075,75") == ("75", "timeout") and requeue_on.parse(3) == ("3",)
    for wrong in ("0", "256", "-1", "", "75,", "memory", "1-3", "7.5", "0timeout"):
        with pytest.raises(InvalidError, match="neither timeout nor an exit status"):
            requeue_on.parse(wrong)

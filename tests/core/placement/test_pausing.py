"""How pausable jobs make way, and get their capacity back."""

import pytest

from dibs.core import events
from dibs.model.errors import InvalidError
from dibs.model.records import Claim
from dibs.model.resources import ONE_CPU
from dibs.model.states import ClaimState, Kind, State
from dibs.model.text.units import HOUR, MINUTE
from tests.support.fake_site import FakeSite, ms


def submit(site, name, **options):
    """Submits a job, and has the workers carry out the pauses that follow."""
    site.submit(name, **options)
    site.answer()


def finish(site, *names):
    site.finish(*names)
    site.answer()


# Where a preemptible job would be stopped


def test_a_higher_priority_pauses_the_job_which_then_goes_before_the_queue(site):
    site.worker(cpu=4)
    site.submit("long", cpu=4, time="8h", pausable=True)
    site.submit("next", cpu=2, time="8h", user="bob")
    site.submit("urgent", cpu=2, time="3h", priority=1)
    assert site.running() == {"long"} and "being paused for it" in " ".join(site.why("urgent").reasons)
    site.answer()
    assert (site.running(), site.told_to_stop()) == ({"urgent"}, set())
    why = site.why("long")
    assert why.reasons[0] == "It is paused for job 3, which has a higher priority."
    assert (why.estimated_start, why.blocked_by) == (site.now + 3 * HOUR, ["urgent"])
    finish(site, "urgent")
    assert site.running() == {"long"} and site.started.count("long") == 1


def test_the_job_stays_paused_while_more_urgent_work_follows(site):
    site.worker(cpu=1)
    site.submit("long", pausable=True)
    submit(site, "urgent", tasks=2, priority=1)
    finish(site, "urgent.0")
    assert site.running() == {"urgent.1"} and site.attempt("long").pauses.orders == 1


def test_a_paused_job_waits_for_the_other_victims(site):
    site.worker(cpu=2)
    site.submit("pausable", pausable=True)
    site.submit("preemptible", preemptible=True, grace="10s")
    submit(site, "urgent", cpu=2, priority=1)
    assert (site.paused(), site.told_to_stop()) == ({"pausable"}, {"preemptible"})
    finish(site, "preemptible")
    assert site.running() == {"urgent"}


def test_a_pause_is_preferred_to_a_stop(site):
    site.worker(cpu=2)
    site.submit("pausable", pausable=True)
    site.advance("1h")
    site.submit("preemptible", preemptible=True)
    submit(site, "urgent", priority=1)
    assert (site.paused(), site.told_to_stop()) == ({"pausable"}, set())


@pytest.mark.parametrize(
    ("machine", "long", "urgent"),
    [
        ({}, {"mem": "6GiB"}, {"mem": "4GiB"}),
        ({"pauses": False}, {}, {}),
        ({"pauses_gpus": False}, {"gpu": 1}, {}),
        ({}, {"gpu": 1, "mem": "5GiB"}, {}),
        ({}, {"gpu": 1, "mem": "2GiB"}, {"mem": "3GiB"}),
    ],
)
@pytest.mark.parametrize("rights", [{"priority": 1}, {"time": "1m"}])
def test_a_job_runs_on_if_a_pause_is_impossible_or_would_not_help(site, machine, long, urgent, rights):
    site.worker(cpu=1, mem="8GiB", gpus=1, gpu_mem="4GiB", machine=machine)
    site.submit("long", pausable=True, time="8h", **long)
    site.submit("urgent", **urgent, **rights)
    assert not (site.asked or site.stopping)


def test_after_a_failed_pause_another_job_is_asked(site):
    site.worker(cpu=2)
    site.submit("many", tasks=2, pausable=True)
    site.submit("urgent", priority=1)
    site.answer("many.1", failure="it is traced")
    site.answer()
    assert (site.running(), site.told_to_stop()) == ({"many.1", "urgent"}, set())


@pytest.mark.parametrize("rule", ["quota", "guarantee"])
@pytest.mark.parametrize("obstacle", [None, "memory", "failure"])
def test_for_a_quota_or_a_guarantee_the_job_is_stopped_only_if_a_pause_will_not_do(site, rule, obstacle):
    site.worker(cpu=2, mem="8GiB")
    if rule == "quota":
        site.quota("ada", cpu=1)
    else:
        site.group("vision", "bob", guarantee={"cpu": 2})
    site.submit("long", cpu=2, mem="6GiB", pausable=True)
    site.submit("entitled", user="bob", mem="4GiB" if obstacle == "memory" else "1GiB")
    site.answer(failure="it is traced" if obstacle == "failure" else None)
    if obstacle:
        assert site.told_to_stop() == {"long"}
        site.finish("long")
    else:
        assert site.attempt("long").pauses.current.cause == rule
    assert site.running() == {"entitled"}
    finish(site, "entitled")
    assert site.running() == {"long"} and site.started.count("long") == 1 + bool(obstacle)


def test_why_counts_no_way_back_that_yields_to_the_job(site):
    site.worker(cpu=2, mem="8GiB")
    site.submit("long", cpu=2, time="7d", pausable=True)
    site.submit("urgent", user="bob", tasks=2, cpu=2, time="2h", priority=1)
    site.answer()
    assert site.paused() == {"long"} and site.running() == {"urgent.0"}
    site.submit("next", user="bob", cpu=2, time="2h", priority=1)
    why = site.why("next")
    assert why.estimated_start == site.now + ms("4h")


@pytest.mark.parametrize("booked_first", [False, True])
def test_a_booking_opens_on_time_and_the_job_resumes_after_it(site, booked_first):
    site.worker(cpu=2, mem="8GiB")
    steps = [
        lambda: site.submit("long", cpu=2, mem="4GiB", time="8h", pausable=True),
        lambda: site.book("booking", "1h", "2h", cpu=2, mem="4GiB", user="bob"),
    ]
    for step in steps[:: -1 if booked_first else 1]:
        step()
    site.submit("next", cpu=2, time="8h", user="eve")
    site.pass_time("1h")
    assert (site.paused(), site.claims["booking"].state) == ({"long"}, ClaimState.ACTIVE)
    assert site.why("long").estimated_start == site.now + 2 * HOUR
    site.pass_time("2h")
    assert site.running() == {"long"} and site.started == ["long"]


@pytest.mark.parametrize(("gap", "starts"), [("10s", False), ("11s", True)])
def test_a_job_starts_only_in_a_gap_that_leaves_time_to_pause_it(site, gap, starts):
    site.worker(cpu=1)
    site.book("b", gap, "1h")
    site.submit("long", pausable=True)
    assert site.running() == ({"long"} if starts else set())


def test_two_jobs_do_not_both_resume_into_the_last_seconds_before_a_booking(site):
    site.worker(cpu=2)
    site.submit("long", tasks=2, pausable=True)
    site.submit("urgent", cpu=2, priority=1, time="57s")
    site.answer()
    site.book("b", "1m", "1h")
    site.advance("56s")
    site.finish("urgent")
    assert [order.paused for order in site.asked.values()] == [False]


def test_a_job_that_starts_just_before_a_booking_makes_way_itself_if_a_pause_would_be_too_late(site):
    site.worker(cpu=2)
    site.submit("long", pausable=True)
    site.book("b", "1m", "1h")
    site.advance("58s")
    site.submit("late", grace="1s")
    site.advance("1s")
    assert site.told_to_stop() == {"late"} and not site.asked


def test_a_pause_that_its_user_asks_for_at_the_last_moment_does_not_delay_a_booking(site):
    site.worker(cpu=1)
    site.book("b", "1m", "1h")
    site.submit("gap", grace="1s")
    site.advance("58s")
    site.apply(events.PauseJob([site.target("gap")], "ada"))
    site.advance("2s")
    assert site.told_to_stop() == {"gap"}


def test_a_booking_does_not_count_on_what_a_pause_keeps(site):
    site.worker(cpu=2, mem="8GiB")
    site.submit("long", cpu=2, mem="6GiB", time="8h", pausable=True)
    assert site.named(site.check("1h", "1h", mem="4GiB").in_the_way) == ["long"]
    assert site.named(site.check("1h", "1h", kind=Kind.DOWNTIME).in_the_way) == ["long"]
    assert site.check("9h", "1h", mem="4GiB").booking


@pytest.mark.parametrize("booking", [{"mem": "4GiB"}, {"kind": Kind.DOWNTIME}])
def test_a_job_does_not_start_in_a_gap_that_it_would_be_stopped_after(site, booking):
    site.worker(cpu=1, mem="8GiB")
    site.book("booking", "1h", "1h", user="bob", **booking)
    site.submit("long", mem="6GiB", time="8h", pausable=True)
    assert site.running() == set() and site.why("long").estimated_start == site.now + 2 * HOUR


@pytest.mark.parametrize("fails", [True, False])
def test_a_job_whose_pause_fails_or_hangs_is_stopped_so_that_the_booking_opens(site, fails):
    site.worker(cpu=1)
    site.submit("long", grace="20s", pausable=True)
    site.book("booking", "1h", "1h", user="bob")
    site.advance("59m40s")
    if fails:
        site.answer(failure="it is traced")
    else:
        assert not site.stopping
        site.advance("20s")
    assert site.orders[-1].grace_ms == (None if fails else 0)
    site.finish("long")
    site.advance("20s")
    assert (site.claims["booking"].state, site.state("long")) == (ClaimState.ACTIVE, State.QUEUED)


def test_a_pausable_job_counts_half_in_fair_share(site):
    site.worker(cpu=2)
    site.submit("pausable", pausable=True)
    site.submit("plain", user="bob")
    site.advance("1h")
    assert [site.core.shares[user].dominant for user in ("ada", "bob")] == [0.25, 0.5]


def test_a_job_on_several_workers_cannot_be_pausable(site):
    with pytest.raises(InvalidError, match="--pausable and --nodes cannot be used together"):
        site.submit("wide", nodes=2, pausable=True)


# For short jobs


def test_a_short_job_borrows_a_gpu_although_a_long_one_is_first_in_the_queue(site):
    site.worker(cpu=2, mem="64GiB", gpus=2, gpu_mem="16GiB")
    site.submit("long", tasks=2, gpu=1, pausable=True)
    site.submit("next", gpu=2, user="bob")
    site.advance("1d")
    submit(site, "test", gpu=1, time="10m", user="bob")
    (lender,) = site.paused()
    assert site.devices("test") == site.devices(lender)
    assert site.why(lender).reasons == [
        "It is paused for job 3, which is short.",
        "Its way back on w is reserved, and it resumes within 10m.",
    ]
    finish(site, "test")
    assert site.running() == {"long.0", "long.1"}


@pytest.mark.parametrize(
    ("settings", "short", "pauses"),
    [
        ({}, {"time": "1h", "grace": "10s"}, True),
        ({}, {"time": "1h", "priority": -5}, True),
        ({}, {"time": "61m"}, False),
        ({}, {"time": "1m", "grace": "2h"}, False),
        ({}, {}, False),
        ({"pause_for_ms": 2 * HOUR}, {"time": "2h"}, True),
        ({"pause_for_ms": 0}, {"time": "1s"}, False),
    ],
)
def test_only_a_job_within_pause_for_is_short(settings, short, pauses):
    site = FakeSite(**settings)
    site.worker(cpu=1)
    site.submit("long", time="7d", pausable=True)
    submit(site, "short", **short)
    assert site.running() == {"short" if pauses else "long"}


def test_the_lease_of_a_shell_with_a_time_limit_is_short(site):
    site.worker(cpu=1)
    site.submit("long", time="7d", pausable=True)
    site.lease("plain", ttl="1d", wait=True)
    site.names[3] = "shell"
    lease = Claim(3, Kind.LEASE, "bob", ONE_CPU, ClaimState.WAITING, site.now, ttl_ms=2 * HOUR, limit_ms=HOUR)
    site.apply(events.TakeLease(lease, wait=True))
    site.answer()
    assert (lease.state, site.claims["plain"].state) == (ClaimState.ACTIVE, ClaimState.WAITING)
    site.pass_time("61m")
    assert site.running() == {"long"}


def test_nothing_is_paused_for_a_job_that_starts_within_a_minute(site):
    site.worker(cpu=2)
    site.submit("long", time="7d", pausable=True)
    site.submit("ending", time="1m")
    submit(site, "short", time="10m")
    assert site.paused() == set()


def test_a_job_is_paused_for_short_jobs_for_at_most_a_quarter_of_its_limit(site):
    site.worker(cpu=1)
    site.submit("long", time="4h", pausable=True)
    submit(site, "short", tasks=10, time="25m", user="bob")
    site.pass_time("3h")
    assert site.started == ["long", "short.0", "short.1"]
    assert site.attempt("long").pauses.lent_ms == 50 * MINUTE
    why = site.why("short.2")
    assert "No pausable job on w may be paused for as long as its time limit." in why.reasons
    assert "With a --time of at most 10m, jobs may be paused for it." in why.hints


def test_a_job_with_no_limit_earns_a_quarter_of_its_run_time(site):
    site.worker(cpu=1)
    site.submit("long", pausable=True)
    submit(site, "short", time="10m")
    site.pass_time("39m")
    assert site.running() == {"long"}
    site.pass_time("1m")
    assert site.running() == {"short"}


def test_the_smallest_jobs_that_are_enough_are_paused_and_all_stay_so_until_the_start(site):
    site.worker(cpu=8)
    for name, cpu in (("large", 5), ("two", 2), ("one", 1)):
        site.submit(name, cpu=cpu, time="1d", pausable=True)
    site.submit("short", cpu=3, time="10m")
    site.answer("two")
    site.advance("10s")
    site.answer("one")
    assert site.running() == {"large", "short"} and not site.asked


def test_the_job_that_an_earmark_waits_for_longest_is_paused_last(site):
    site.worker(cpu=3)
    site.submit("last", time="2d", pausable=True)
    site.submit("earlier", cpu=2, time="1d", pausable=True)
    site.submit("wide", cpu=3, time="1d", user="bob")
    submit(site, "short", time="10m")
    assert site.paused() == {"earlier"}


def test_a_job_on_two_workers_is_lent_both(site):
    for name in ("w", "x"):
        site.worker(name, cpu=1)
    site.submit("long", tasks=2, time="1d", pausable=True)
    submit(site, "short", nodes=2, time="10m")
    assert site.running() == {"short.0", "short.1"}


def test_a_large_fleet_lends_too(site):
    for number in range(20):
        site.worker(f"w{number}", cpu=1)
    site.submit("long", tasks=20, time="1d", pausable=True)
    submit(site, "short", tasks=3, time="10m")
    assert len(site.paused()) == 3


def test_a_job_that_backfilled_is_not_paused_past_the_earmark(site):
    site.worker(cpu=2)
    site.submit("blocker", time="4h")
    site.submit("wide", cpu=2, time="4h", user="bob")
    site.submit("filler", time="230m", pausable=True)
    submit(site, "too long", time="20m")
    assert site.paused() == set()
    submit(site, "short", time="5m")
    assert site.running() == {"blocker", "short"}


def test_a_job_is_not_paused_so_that_it_would_run_into_a_booking(site):
    site.worker(cpu=1)
    site.submit("long", time="4h", pausable=True)
    site.book("booking", "4h10m", "1h", user="bob")
    submit(site, "short", time="20m")
    assert site.paused() == set()


def test_a_job_beyond_its_quota_pauses_nothing(site):
    site.worker(cpu=2)
    site.quota("bob", cpu=1)
    site.submit("long", cpu=2, time="1d", pausable=True)
    submit(site, "short", cpu=2, time="10m", user="bob", preemptible=True)
    assert site.paused() == set()


def test_why_stops_blaming_a_short_job_that_has_ended(site):
    site.worker(cpu=1)
    site.submit("long", time="8h", pausable=True)
    site.submit("short", time="5m", user="bob")
    site.answer()
    site.submit("urgent", time="3h", priority=1, user="eve")
    site.finish("short")
    why = site.why("long")
    assert why.reasons[0] == "It was paused for job 2, and now waits for other work."
    assert why.blocked_by == ["urgent"]


@pytest.mark.parametrize(("pauses", "charge"), [(True, 0.5), (False, 1)])
def test_the_charge_that_is_shown_is_lower_only_where_the_job_can_be_paused(site, pauses, charge):
    site.worker(cpu=1, machine={"pauses": pauses})
    site.submit("long", pausable=True)
    assert site.view.pausable_charge(site.target("long")) == site.core.shares["ada"].dominant == charge

"""Bookings of the resources that belong to the whole site."""

import pytest
from msgspec.structs import replace

from dibs.core import events
from dibs.core.scheduler import Scheduler
from dibs.model.errors import BusyError, InvalidError
from dibs.model.records import SITE_POOLS, Snapshot
from dibs.model.resources import Needs, parse_shape
from dibs.model.states import ClaimState, Reason, State
from tests.support.fake_site import FakeSite, ms

ONE, TWO = {"licence": 1}, {"licence": 2}


@pytest.fixture
def site():
    site = FakeSite(pools=(("licence", 2), ("scratch", 10 * 2**40)))
    site.worker("a", cpu=4)
    site.worker("b", cpu=4)
    return site


def resize(site, name, **needs):
    claim = site.claims[name]
    wanted = replace(claim, shape=parse_shape(Needs(**needs), claim.shape), grant=())
    found = site.core.planner(site.now).find(replace(wanted, start=max(site.now, claim.start))).booking
    if found and not site.view.jobs_left_out(found):
        site.apply(events.Book([replace(found, start=claim.start)]))
        return True
    return False


def extend(site, name, by):
    claim = site.claims[name]
    found = site.core.planner(site.now).find(replace(claim, end=claim.end + ms(by))).booking
    return found and site.apply(events.Book([found]))


def reload_with(site, **pools):
    site.restart(pools=tuple(pools.items()))
    site.check_invariants = False
    site.advance("0s")


def test_a_pool_is_never_promised_beyond_its_size_across_workers(site):
    assert site.book("on a", "1h", "2h", resource=ONE, require=["name=a"]).worker == "a"
    assert site.book("alone", "2h", "2h", resource=ONE, alone=True).worker == SITE_POOLS
    refusal = site.check("2h30m", "1h", resource=ONE, require=["name=b"])
    assert not refusal.booking and site.named(refusal.in_the_way) == ["on a", "alone"]
    assert site.check("0s", "3h", resource=ONE, asap=True).booking.start == site.now + ms("3h")
    assert site.check("0s", "3h", resource=TWO, asap=True, alone=True).booking.start == site.now + ms("4h")
    assert site.check("2h30m", "1h", resource={"scratch": "10T"}, alone=True).booking


@pytest.mark.parametrize("restart", [False, True])
def test_a_job_of_a_pool_booking_has_waited_only_since_the_bookings_start(site, restart):
    site.submit("busy", tasks=2, cpu=4, time="2h")
    start = site.book("booking", "1h", "9h", resource=ONE, alone=True).start
    site.submit("early", inside="booking", resource=ONE, cpu=4)
    stored = replace(site.jobs["early"], kept=replace(site.task_range("early"), in_lane=False))
    site.pass_time("90m")
    if restart:
        machines = [worker.machine for worker in site.core.fleet.workers.values()]
        snapshot = Snapshot([stored], machines=machines, claims=[site.claims["booking"]])
        site.core = Scheduler(site.now, site.policy, site.bound, snapshot)
    (lane,) = site.core.queue.lanes.values()
    assert lane.age[0] == lane.head.queued_at == start


def test_a_range_gets_what_is_free(site):
    site.book("first", "1h", "1h", resource={"scratch": "7T"}, alone=True)
    booking = site.book("second", "1h", "1h", resource={"scratch": "1T..5T"}, alone=True)
    assert booking.grant == (("scratch", 3 * 2**40),)


def test_a_booking_alone_holds_no_cpu_and_needs_no_worker(site):
    site.book("held", "1h", "2h", resource=TWO, alone=True)
    site.submit("all", tasks=8)
    assert len(site.running()) == 8
    site.lose("a")
    site.lose("b")
    site.pass_time("1h")
    assert site.claims["held"].state is ClaimState.ACTIVE and not site.notices
    assert site.view.pools_free["licence"] == 0


def test_jobs_draw_the_resource_from_the_booking_and_cpus_from_the_queue(site):
    site.book("held", "1h", "2h", resource=TWO, alone=True)
    site.submit("busy", cpu=4, user="bob")
    site.submit("mine", tasks=3, cpu=3, resource=ONE, inside="held")
    assert site.running() == {"busy"} and site.why("mine").short == "until booking 1"
    site.pass_time("1h")
    assert site.running() == {"busy", "mine.0"} and site.why("mine.1").short == "needs CPU"
    site.finish("busy")
    assert set(site.where().values()) == {"a", "b"} and site.granted("mine.1")["licence"] == 1
    site.worker("c", cpu=4)
    assert "booking 1 has 0 free; the rest is held by job 3" in site.why("mine.2").reasons[0]
    site.finish("mine.0")
    assert site.running() == {"mine.1", "mine.2"}
    site.pass_time("2h")
    assert site.reason("mine.2") is Reason.EXPIRED and site.view.pools_free["licence"] == 2


def test_a_job_may_take_only_what_its_booking_has(site):
    site.book("held", "0s", "1h", resource=ONE, alone=True)
    for needs in ({"resource": TWO}, {"resource": {"scratch": "1T"}}, {"resource": ONE, "nodes": 2}):
        with pytest.raises(InvalidError, match="does not fit in booking 1, which has 1 licence"):
            site.submit("job", inside="held", **needs)
    with pytest.raises(InvalidError, match="the most on one worker is 4 CPUs"):
        site.submit("job", inside="held", cpu=5)


def test_an_ordinary_job_is_told_of_its_owners_booking(site):
    site.book("held", "0s", "1h", resource=TWO, alone=True)
    site.submit("job", resource=ONE)
    assert site.why("job").hints == ["It can use your booking after: dibs update 2 --booking 1"]
    site.apply(events.UpdateJob(site.target("job"), claim=1))
    assert site.running() == {"job"}


@pytest.mark.parametrize("alone", [True, False])
def test_a_timed_job_starts_only_if_it_ends_before_the_booking(site, alone):
    site.book("held", "1h", "1h", resource=TWO, alone=alone)
    site.submit("long", resource=ONE, time="2h", user="bob")
    site.submit("short", resource=ONE, time="30m", user="bob")
    assert site.running() == {"short"}
    why = site.why("long")
    assert why.short == "kept out by booking 1" and why.hints[0].endswith("--time 57m")
    site.release("held")
    assert site.running() == {"short", "long"}


@pytest.mark.parametrize("alone", [True, False])
@pytest.mark.parametrize("options", [{}, {"preemptible": True, "time": "9h"}])
def test_a_flexible_job_is_stopped_so_that_the_booking_opens_on_time(site, alone, options):
    site.book("held", "1h", "1h", resource=ONE, alone=alone, **({} if alone else {"require": ["name=a"]}))
    for name in ("older", "younger"):
        site.submit(name, resource=ONE, grace="1m", require=["name=b"], user="bob", **options)
        site.pass_time("1m")
    site.pass_time("57m")
    assert site.told_to_stop() == {"younger"}
    site.pass_time("1m")
    assert site.claims["held"].state is ClaimState.ACTIVE and site.state("younger") is State.QUEUED


def test_a_booking_counts_on_no_end_of_an_unlimited_job_unless_it_displaces_it(site):
    site.submit("endless", resource=TWO, user="bob")
    assert site.named(site.check("9h", "1h", resource=ONE, alone=True).in_the_way) == ["endless"]
    site.book("urgent", "1h", "1h", resource=ONE, alone=True, preempt=True, priority=1)
    site.pass_time("1h")
    assert site.claims["urgent"].state is ClaimState.ACTIVE and not site.running()


def test_a_booking_displaces_one_on_another_worker(site):
    site.book("low", "1h", "1h", resource=TWO, require=["name=a"], user="bob")
    site.book("high", "1h", "1h", resource=ONE, require=["name=b"], preempt=True, priority=1)
    assert site.claims["low"].state is ClaimState.DISPLACED


def test_a_lease_ends_for_a_booking(site):
    site.book("held", "1h", "1h", resource=TWO, alone=True)
    site.lease("lease", "9h", resource=ONE, user="bob")
    assert site.view.end_of(site.claims["lease"]) == site.now + ms("1h")
    site.pass_time("59m30s")
    with pytest.raises(BusyError, match="what is free of licence is set aside for booking 1"):
        site.lease("late", resource=ONE)
    site.pass_time("30s")
    assert site.claims["held"].state is ClaimState.ACTIVE


def test_bookings_leave_a_waiting_job_its_turn(site):
    site.book("first", "0s", "1h", resource=TWO, alone=True)
    site.submit("waits", resource=TWO, time="2h", user="bob")
    refusal = site.check("1h", "1h", resource=ONE, alone=True)
    assert site.named(refusal.earmarked) == ["waits"]
    assert site.book("next", "0s", "1h", resource=ONE, alone=True, asap=True).start == site.now + ms("3h1m")
    site.advance("1h1s")  # No tick comes in the very instant in which it is due.
    assert site.running() == {"waits"}


def test_a_lease_leaves_a_waiting_job_its_turn(site):
    site.submit("holds", resource=ONE, time="1h")
    site.submit("wide", resource=TWO, user="bob")
    assert not site.offers(resource=ONE)
    with pytest.raises(BusyError, match="what is free of licence is set aside for job 2"):
        site.lease("refused", resource=ONE, user="eve")
    site.lease("disk", resource={"scratch": "1T"}, user="eve")
    site.lease("urgent", resource=ONE, user="eve", priority=1)
    assert site.claims["urgent"].state is ClaimState.ACTIVE


@pytest.mark.parametrize("options", [{}, {"nodes": 2}, {"pausable": True}])
def test_a_job_that_needs_busy_cpus_and_a_pool_gets_both_between_bookings(site, options):
    site.submit("first", tasks=2, cpu=4, time="90m")
    site.book("one", "0s", "1h", resource=TWO, alone=True)
    site.book("two", "2h", "1h", resource=TWO, alone=True)
    site.book("three", "4h30m", "1h", resource=TWO, alone=True)
    site.submit("waits", cpu=4, resource=ONE, time="1h", user="bob", **options)
    site.submit("others", tasks=20, cpu=4, time="80m", priority=-1)
    assert not site.check("3h30m", "10m", resource=TWO, alone=True).booking
    site.pass_time("90m")
    assert site.running() == {"others.0", "others.1"}
    site.pass_time("90m")
    assert site.state("waits") is State.RUNNING


def test_new_bookings_and_jobs_cannot_take_turns_at_keeping_a_job_waiting(site):
    site.submit("others", tasks=100, cpu=4, time="1h")
    site.submit("waits", cpu=4, resource=ONE, time="30m", user="bob")
    for turn in range(4):
        site.book(f"b{turn}", "0s", "50m", resource=TWO, alone=True, asap=True)
        site.pass_time("10m")
        site.finish(*(name for name in site.running() if name.startswith("others")))
        site.pass_time("40m")
        if "waits" in site.started:
            break
    assert turn == 0


def test_the_gap_in_which_a_job_will_have_its_cpus_is_kept_from_other_jobs(site):
    site.submit("first", cpu=4, time="2h", require=["name=a"])
    site.book("held", "2h", "9h", resource=ONE, alone=True)
    site.submit("waits", cpu=4, resource=ONE, time="1h", user="bob", require=["name=a"])
    site.submit("long", resource=ONE, time="5h", priority=-1)
    site.submit("short", resource=ONE, time="1h", priority=-1)
    assert site.running() == {"first", "short"}
    site.pass_time("2h")
    assert site.running() == {"waits"}


def test_no_cpu_is_kept_idle_for_a_job_that_waits_for_the_last_booking_to_pass(site):
    site.book("held", "0s", "7d", resource=TWO, alone=True)
    site.submit("waits", cpu=4, resource=ONE, user="bob")
    site.submit("others", tasks=2, cpu=4, priority=-1)
    assert site.running() == {"others.0", "others.1"}


def test_a_paused_job_keeps_its_part_of_a_pool(site):
    site.submit("job", cpu=4, resource=TWO, time="9h")
    site.pause("job")
    site.submit("waits", resource=ONE, user="bob")
    assert site.view.pools_free["licence"] == 0 and site.why("waits").blocked_by == ["job"]
    assert site.named(site.check("20h", "1h", resource=ONE, alone=True).in_the_way) == ["job", "waits"]
    site.pass_time("62m")
    assert site.running() == {"job"} and "job 2 waits for what it keeps" in site.notices[0][1]


@pytest.mark.parametrize("alone", [True, False])
@pytest.mark.parametrize("resumed", [True, False])
def test_a_job_that_a_pause_has_delayed_is_stopped_for_a_booking_of_its_pool(site, alone, resumed):
    site.submit("job", resource=TWO, time="1h", grace="5m")
    site.book("held", "70m", "1h", resource=ONE, alone=alone, user="bob")
    site.pause("job")
    site.pass_time("30m")
    if resumed:
        site.resume("job")
    site.pass_time("35m")
    assert site.told_to_stop() == {"job"}
    site.pass_time("5m")
    assert site.claims["held"].state is ClaimState.ACTIVE and site.state("job") is State.QUEUED


def test_a_pausable_job_is_given_no_gap_in_a_pool_that_it_would_be_stopped_after(site):
    site.book("held", "1h", "1h", resource=TWO, alone=True)
    site.submit("job", resource=ONE, time="3h", pausable=True, user="bob")
    assert site.why("job").short == "kept out by booking 1"
    assert not site.check("4h", "1h", resource=TWO, alone=True).booking
    site.pass_time("2h")
    assert site.running() == {"job"}


def test_a_paused_job_ends_with_the_booking_that_it_draws_from(site):
    site.book("held", "0s", "1h", resource=TWO, alone=True)
    site.book("next", "1h", "1h", resource=TWO, alone=True, user="bob")
    site.submit("job", resource=ONE, inside="held", grace="1m")
    site.pause("job")
    site.pass_time("1h")
    assert site.reason("job") is Reason.EXPIRED and site.claims["next"].state is ClaimState.ACTIVE


def test_a_prepare_step_is_stopped_for_a_booking_of_its_pool_and_runs_again(site):
    site.book("held", "1h", "1h", resource=TWO, alone=True)
    site.submit("job", step={"resource": ONE}, grace="1m", user="bob")
    site.prepare("job")
    assert site.in_step() == {"job"} and site.view.pools_free["licence"] == 1
    site.pass_time("59m")
    assert site.told_to_stop() == {"job"}
    site.prepare("job")
    site.pass_time("1m")
    assert site.claims["held"].state is ClaimState.ACTIVE and not site.in_step()
    site.pass_time("1h")
    site.prepare("job")
    assert site.in_step() == {"job"}
    site.prepare("job")
    assert site.running() == {"job"} and site.view.pools_free["licence"] == 2


def test_a_prepare_step_draws_from_the_booking_of_its_job(site):
    site.book("held", "0s", "1h", resource=ONE, alone=True)
    with pytest.raises(InvalidError, match="counting its prepare step: it does not fit in booking 1"):
        site.submit("wide", step={"resource": TWO}, inside="held")
    site.submit("job", step={"resource": ONE}, resource=ONE, inside="held")
    site.prepare("job")
    assert site.in_step() == {"job"} and site.view.pools_free["licence"] == 1
    site.prepare("job")
    assert site.running() == {"job"}
    site.pass_time("1h")
    assert site.reason("job") is Reason.EXPIRED and site.view.pools_free["licence"] == 2


def test_a_prepare_step_that_ran_before_a_booking_does_not_cut_its_command_short(site):
    site.book("held", "1h", "1h", resource=TWO, alone=True)
    site.submit("job", step={"resource": ONE}, user="bob")
    site.prepare("job", "job")
    site.pass_time("90m")
    assert site.running() == {"job"} and not site.told_to_stop()


def test_short_jobs_use_the_pool_while_a_wide_one_waits_for_a_booking_to_pass(site):
    site.book("held", "0s", "5h", resource=ONE, alone=True)
    site.submit("wide", resource=TWO, time="1h", user="bob")
    site.submit("long", resource=ONE, time="6h", user="bob", priority=-1)
    assert "which is kept for job 2" in site.why("long").reasons[0]
    site.submit("short", resource=ONE, time="4h", user="bob", priority=-1)
    assert site.running() == {"short"}
    site.pass_time("5h")
    assert site.running() == {"wide"}


def test_a_quota_counts_the_booking_once_and_the_jobs_cpus_as_usual(site):
    site.quota("ada", cpu=1, resource=ONE)
    assert "quota of 1 licence" in site.check("0s", "1h", resource=TWO, alone=True).cause
    site.book("held", "0s", "1h", resource=ONE, alone=True)
    site.submit("inside", resource=ONE, inside="held")
    site.submit("more", inside="held")
    site.submit("outside", resource=ONE, cpu=0.1)
    assert site.running() == {"inside"}
    site.finish("inside")
    assert site.running() == {"more"}


def test_what_is_held_beyond_a_quota_is_taken_back_for_a_job_that_waits(site):
    site.quota("ada", resource=ONE)
    site.submit("greedy", tasks=3, resource=ONE, preemptible=True)
    site.submit("modest", tasks=2, resource=ONE, user="bob")
    assert site.told_to_stop() == {"greedy.1"}
    site.finish("greedy.1")
    assert site.running() == {"greedy.0", "modest.0"} and not site.told_to_stop()


def _behind_preemptible_work(licences, holder):
    """Ada's job needs her whole quota, which preemptible tasks hold. Bob has a stream of short tasks."""
    site = FakeSite(pools=(("licence", licences),))
    site.worker(cpu=32)
    if holder == "ada":
        site.quota("ada", resource=TWO)
    else:
        site.group("lab", f"ada {holder}", resource=TWO)
    site.submit("held", tasks=50, max_running=2, resource=ONE, preemptible=True, user=holder)
    site.submit("early", resource=ONE, time="30m", user="bob")
    site.submit("stream", tasks=50, resource=ONE, time="1h", user="bob")
    site.submit("first", resource=TWO, time="1h", priority=10)
    return site


@pytest.mark.parametrize("holder", ["ada", "cyd"])
def test_nothing_beyond_a_quota_is_kept_for_a_job_that_must_wait_for_preemptible_work_anyway(holder):
    site = _behind_preemptible_work(3, holder)
    site.finish("early")
    assert site.running() == {"held.0", "held.1", "stream.0"}
    site.finish("held.0")
    assert site.running() == {"held.1", "stream.0"}
    site.finish("stream.0")
    assert site.running() == {"held.1", "first"}


@pytest.mark.parametrize("holder", ["ada", "cyd"])
def test_a_job_that_could_start_beside_preemptible_work_is_not_overtaken(holder):
    site = _behind_preemptible_work(4, holder)
    site.finish("early")
    site.finish("stream.0")
    assert "first" in site.running() and "stream.1" not in site.started


def test_no_job_counts_on_a_stop_for_which_there_is_no_time(site):
    site.quota("ada", resource=ONE)
    site.submit("held", resource=ONE, preemptible=True, grace="10m")
    site.book("booked", "1h", "1h", resource=ONE, alone=True)
    site.pass_time("59m58s")
    site.submit("modest", resource=ONE, time="2h", user="bob")
    assert site.running() == {"held"} and not site.told_to_stop()


@pytest.mark.parametrize(("quota", "starts"), [(ONE, True), (TWO, False)])
def test_nobody_waits_for_what_a_booking_will_put_beyond_a_quota(site, quota, starts):
    site.quota("ada", resource=quota)
    site.submit("held", resource=ONE, preemptible=True, grace="10s")
    site.book("booked", "1h", "9d", resource=ONE, alone=True)
    site.submit("modest", resource=ONE, time="2h", user="bob")
    assert ("modest" in site.running()) == starts and not site.told_to_stop()
    site.pass_time("59m50s")
    assert site.told_to_stop() == ({"held"} if starts else set())
    site.pass_time("10s")
    assert site.claims["booked"].state is ClaimState.ACTIVE


@pytest.mark.parametrize(("needs", "started"), [({}, {"modest"}), ({"require": ["name=a"]}, set())])
def test_a_first_job_that_waits_for_cpus_shields_no_work_beyond_a_quota(site, needs, started):
    site.quota("ada", cpu=1)
    site.submit("busy", cpu=4, require=["name=a"], user="eve")
    site.submit("greedy", cpu=2, resource=ONE, preemptible=True)
    site.submit("first", resource=ONE, require=["name=a"], priority=1)
    assert not site.told_to_stop()
    site.submit("modest", resource=ONE, user="bob", **needs)
    assert site.told_to_stop() == {"greedy"}
    site.finish("greedy")
    assert site.running() == {"busy"} | started
    assert started or site.why("greedy").blocked_by[:2] == ["first", "modest"]


def test_a_first_job_that_cannot_be_helped_shields_no_work_beyond_a_quota(site):
    site.quota("ada", cpu=1)
    site.submit("holds", resource=ONE, user="eve")
    site.submit("greedy", cpu=2, resource=ONE, preemptible=True)
    site.submit("first", resource=TWO, priority=1)
    assert not site.told_to_stop()
    site.submit("modest", resource=ONE, user="bob")
    site.finish(*site.told_to_stop())
    assert site.running() == {"holds"}


def test_a_pool_and_a_worker_are_taken_back_at_the_same_time(site):
    site.quota("ada", cpu=1)
    site.submit("pool", cpu=2, resource=TWO, preemptible=True, require=["name=a"], grace="1m")
    site.submit("cpus", cpu=4, preemptible=True, require=["name=b"], grace="10s")
    site.submit("modest", resource=ONE, require=["name=b"], user="bob")
    assert site.told_to_stop() == {"pool", "cpus"}
    site.pass_time("1m")
    assert site.started == ["pool", "cpus", "modest"]


def test_a_free_worker_that_is_booked_too_soon_after_a_pool_comes_back_is_not_counted_on(site):
    site.quota("ada", cpu=1)
    site.submit("pool", cpu=2, resource=TWO, preemptible=True, require=["name=a"], grace="1m")
    site.submit("cpus", cpu=2, preemptible=True, require=["name=a"], grace="1m")
    site.book("soon", "3630s", "5h", user="cy", cpu=4, require=["name=b"])
    site.submit("modest", cpu=4, resource=ONE, user="bob", time="1h")
    assert site.told_to_stop() == {"pool", "cpus"}


def test_a_job_for_which_a_pool_is_taken_back_keeps_a_free_worker_and_preempts_on_no_other(site):
    site.quota("ada", cpu=1)
    site.submit("pool", cpu=2, resource=TWO, preemptible=True, require=["name=a"], grace="10s")
    site.submit("cpus", cpu=2, preemptible=True, require=["name=a"], grace="1m")
    site.submit("modest", cpu=4, resource=ONE, user="bob")
    site.submit("more", cpu=4, preemptible=True)
    assert site.told_to_stop() == {"pool"}
    site.finish("pool")
    assert site.where()["modest"] == "b"


@pytest.mark.parametrize("options", [{}, {"service": True}, {"pausable": True}])
def test_a_job_beyond_its_quota_of_cpus_gives_a_pool_back_too(site, options):
    site.quota("ada", cpu=1)
    site.submit("greedy", cpu=2, resource=TWO, preemptible=True, **options)
    site.submit("modest", resource=ONE, user="bob")
    assert site.told_to_stop() == {"greedy"}


@pytest.mark.parametrize("tasks", [1, 2])
def test_a_pool_is_taken_back_although_enough_is_free_until_a_booking_opens(site, tasks):
    site.quota("ada", cpu=1)
    site.book("held", "1h", "9d", resource=ONE, alone=True, user="eve")
    site.submit("greedy", tasks=tasks, cpu=2, resource=ONE, preemptible=True, grace="10s")
    site.submit("modest", resource=ONE, time="2h", user="bob")
    site.pass_time("10s")
    assert "modest" in site.running()


def test_a_job_that_draws_makes_way_for_a_booking_of_its_worker_and_runs_again(site):
    site.book("held", "0s", "1h", resource=ONE, alone=True)
    site.submit("job", resource=ONE, inside="held", require=["name=a"])
    site.book("machine", "2h", "1h", cpu=4, require=["name=a"], user="bob")
    assert extend(site, "held", "9h")
    site.pass_time("2h")
    assert site.claims["machine"].state is ClaimState.ACTIVE and site.state("job") is State.QUEUED
    site.pass_time("1h")
    assert site.running() == {"job"}


def test_an_open_booking_is_resized_around_its_jobs(site):
    site.book("held", "0s", "2h", resource=ONE, alone=True)
    site.submit("job", tasks=2, resource=ONE, inside="held")
    assert resize(site, "held", resource=TWO) and site.running() == {"job.0", "job.1"}
    assert not resize(site, "held", resource=ONE)
    site.finish("job.0")
    site.submit("other", resource=ONE, user="bob", time="1h")
    assert resize(site, "held", resource=ONE) and site.running() == {"job.1", "other"}
    assert not resize(site, "held", resource=TWO)


def test_a_job_that_filled_a_booking_does_not_keep_the_pool_from_one_that_waits(site):
    site.book("held", "0s", "1h", resource=TWO)
    site.submit("filler", resource=TWO)
    site.submit("waits", resource=ONE, user="bob")
    assert site.running() == {"filler"}
    site.pass_time("1h")
    assert site.running() == {"waits"}


def test_a_smaller_pool_ends_the_latest_bookings_and_tells_their_owners(site):
    site.book("open", "0s", "30m", resource=TWO, alone=True)
    site.book("early", "1h", "1h", resource=ONE, alone=True)
    site.book("late", "1h", "1h", resource=ONE, user="bob")
    site.book("disk", "1h", "1h", resource={"scratch": "1T"}, alone=True, user="eve")
    reload_with(site, licence=1)
    assert [claim.state for claim in site.claims.values()] == [
        "active",
        "confirmed",
        "displaced",
        "displaced",
    ]
    assert sorted(site.notices) == [
        ("ada", "booking 1: the site now has only 1 licence, but it stays open"),
        ("bob", "booking 3: the site now has only 1 licence"),
        ("eve", "booking 4: the site no longer has scratch"),
    ]
    reload_with(site)
    assert site.claims["early"].note == "the site no longer has licence"
    site.pass_time("1h")
    assert not site.core.claims.live

import random

import pytest
from msgspec.structs import replace

from dibs.core import events
from dibs.model.errors import BusyError, NotAllowedError
from dibs.model.states import Kind, Reason
from tests.support.fake_site import FakeSite, ms
from tests.support.tiers import by_tier


def test_a_clash_is_named_and_asap_finds_the_exact_end_of_it(site):
    site.worker(cpu=1)
    site.book("busy", "9h", "80m")
    clash = site.check("10h", "1h")
    assert clash.booking is None and site.named(clash.in_the_way) == ["busy"]
    slot = site.check("10h", "1h", asap=True).booking
    assert (slot.start, slot.end) == (site.now + ms("10h20m"), site.now + ms("11h20m"))
    assert site.check("10h20m", "1h").booking and site.check("8h", "1h").booking


def test_gpus_on_two_workers_do_not_add_up(site):
    for name in "ab":
        site.worker(name, cpu=4, gpus=2)
        site.book(name, "1h", "1h", gpu=1, require=[f"name={name}"])
    assert site.check("1h", "1h", gpu=2).booking is None and site.check("1h", "1h", gpu=1).booking


def test_the_same_gpu_must_be_free_throughout(site):
    site.worker(cpu=4, gpus=2)
    site.book("first", "1h", "1h", device=0)
    site.book("second", "2h", "1h", device=1)
    assert site.check("1h", "2h", gpu=1, asap=True).booking.start == site.now + ms("2h")


def test_an_offline_worker_makes_the_answer_unknown(site):
    site.worker(cpu=1)
    site.apply(events.Left("w"))
    assert site.check("1h", "1h").unknown


def test_nothing_is_confirmed_on_room_that_an_unlimited_task_holds(site):
    site.worker(cpu=1)
    site.submit("forever")
    assert site.named(site.check("300d", "1h", asap=True).in_the_way) == ["forever"]


def test_before_it_opens_the_room_goes_to_what_ends_in_time_or_is_preemptible(site):
    site.worker(cpu=3)
    site.book("b", "1h", "1h", cpu=3, user="bob")
    site.submit("long", time="2h")
    site.submit("short", time="50m")
    site.submit("spare", time="2h", preemptible=True, grace="1m")
    assert site.running() == {"short", "spare"}
    why = site.why("long")
    assert why.short == "kept out by booking 1" and why.hints[0].endswith("--time 57m")
    assert why.estimated_start == site.now + ms("2h")
    site.pass_time("59m")
    assert site.told_to_stop() == {"spare"}
    site.pass_time("1m")
    assert site.claims["b"].state == "active" and not site.running()
    site.pass_time("1h")
    assert site.running() == {"long", "spare"}


def test_its_jobs_start_when_it_opens_and_stop_with_their_grace_by_its_end(site):
    site.worker(cpu=2)
    site.book("b", "1h", "1h")
    site.submit("inside", tasks=2, inside="b", grace="1m")
    assert site.why("inside").estimated_start == site.now + ms("1h") and not site.running()
    site.pass_time("1h")
    assert site.running() == {"inside.0"}
    site.pass_time("59m")
    assert site.told_to_stop() == {"inside.0"}
    site.pass_time("1m")
    assert (
        site.reason("inside.0") == site.reason("inside.1") == "expired" and site.claims["b"].state == "ended"
    )


def test_its_owners_other_jobs_fill_it_when_they_fit(site):
    site.worker(cpu=2)
    site.book("b", "0s", "1h", cpu=2)
    site.submit("bob's", user="bob", time="1m")
    site.submit("too long", time="2h")
    site.submit("fits", time="30m")
    assert site.running() == {"fits"}


def test_an_unlimited_job_prefers_room_that_no_booking_needs(site):
    site.worker(cpu=4, gpus=2)
    site.book("b", "1h", "1h", device=0, user="bob")
    site.submit("job", gpu=1)
    assert site.devices("job") == ["1"] and site.orders[0].yield_at is None


def test_with_a_daily_booking_an_unlimited_job_starts_in_the_gap_and_then_waits_for_a_longer_one(site):
    site.worker(cpu=1)
    for name, at in (("first", "5h"), ("second", "8h"), ("third", "32h")):
        site.book(name, at, "1h", user="bob")
    site.submit("job", lost_retries=0)
    assert site.running() == {"job"} and site.orders[0].yield_at == site.now + ms("5h")
    site.pass_time("7h")
    assert "waits for a longer gap" in site.why("job").reasons[0]
    site.pass_time("2h")
    assert site.attempt("job").number == 2


def test_cancelling_a_booking_lets_a_yielding_job_stay(site):
    site.worker(cpu=1)
    site.book("b", "1h", "1h", user="bob")
    site.submit("job")
    site.release("b")
    site.pass_time("3h")
    assert site.started == ["job"] and site.running() == {"job"}


def test_more_time_for_a_job_stops_at_a_booking(site):
    site.worker(cpu=1)
    site.submit("job", time="30m")
    site.book("b", "1h", "1h")
    with pytest.raises(BusyError, match="at most 1h"):
        site.update("job", time="2h")


def test_preempt_is_checked_against_priority_and_names_the_fewest_that_it_displaces(site):
    site.worker(cpu=3)
    site.submit("job", cpu=2, user="bob", grace="1m")
    site.book("bob's", "1h", "1h", user="bob")
    with pytest.raises(NotAllowedError, match="may not displace booking 2, job 1"):
        site.check("1h", "1h", cpu=2, preempt=True)
    assert site.named(site.check("1h", "1h", cpu=2, preempt=True, admin=True).displaced) == ["job"]
    site.book("mine", "1h", "1h", cpu=3, preempt=True, priority=1)
    site.pass_time("1h")
    assert (site.claims["bob's"].state, site.claims["mine"].state) == ("displaced", "active")
    assert site.state("job") == "queued"


def test_downtime_takes_the_whole_worker(site):
    site.worker(cpu=2, gpus=1)
    site.book("down", "1h", "1h", kind=Kind.DOWNTIME, require=["name=w"], user="root")
    site.submit("job", cpu=0.1, time="2h", user="root")
    assert site.check("90m", "1m", cpu=0.1).booking is None
    site.pass_time("119m")
    assert not site.running()
    site.pass_time("1m")
    assert site.running() == {"job"}


def test_a_booking_left_unused_is_released():
    site = FakeSite(unused_booking_ms=ms("15m"))
    site.worker(cpu=1)
    site.book("b", "0s", "8h")
    site.submit("own", inside="b", time="1h")
    site.submit("bob's", user="bob")
    site.pass_time("74m")
    assert site.claims["b"].state == "active"
    site.pass_time("1m")
    assert site.claims["b"].state == "released" and site.running() == {"bob's"}


def test_overlapping_bookings_count_against_the_quota(site):
    site.worker(cpu=8)
    site.quota("ada", cpu=2)
    site.book("first", "1h", "1h", cpu=2)
    assert "quota" in site.check("90m", "1h").cause
    assert site.check("90m", "1h", asap=True).booking.start == site.now + ms("2h")


def test_an_open_booking_is_extended_only_into_free_room_and_its_jobs_go_on(site):
    site.worker(cpu=1)
    booking = site.book("b", "0s", "1h")
    site.book("next", "2h", "1h", user="bob")
    site.submit("inside", inside="b")
    planner = site.core.planner(site.now)
    assert planner.find(replace(booking, end=booking.end + ms("61m"))).booking is None
    site.apply(events.Book([planner.find(replace(booking, end=booking.end + ms("1h"))).booking]))
    site.pass_time("119m")
    assert site.running() == {"inside"} and not site.told_to_stop()


@pytest.mark.parametrize("seed", range(by_tier(check=5, test=25, soak=25)))
def test_asap_agrees_with_trying_every_minute(seed):
    rng, site, taken = random.Random(seed), FakeSite(), {"a": [], "b": []}
    for name in taken:
        site.worker(name, cpu=4, gpus=2)

    def free(worker, start, length, cpu, gpu):
        minutes = [
            [one for one in taken[worker] if one[0] <= at < one[1]] for at in range(start, start + length)
        ]
        used = {device for held in minutes for one in held for device in one[3]}
        return all(sum(one[2] for one in held) + cpu <= 4 for held in minutes) and 2 - len(used) >= gpu

    for number in range(40):
        after, length, cpu, gpu = (
            rng.randint(1, 60),
            rng.randint(1, 20),
            rng.randint(1, 4),
            rng.choice([0, 1, 1, 2]),
        )
        expected = next(at for at in range(after, 2000) if any(free(w, at, length, cpu, gpu) for w in taken))
        booking = site.book(str(number), f"{after}m", f"{length}m", asap=True, cpu=cpu, gpu=gpu)
        assert booking.start == site.now + expected * ms("1m") and free(
            booking.worker, expected, length, cpu, gpu
        )
        devices = [name for name, _ in booking.grant if name.startswith("gpu:")]
        taken[booking.worker].append((expected, expected + length, cpu, devices))


def test_its_owners_unlimited_job_takes_the_booking_only_when_there_is_no_other_room(site):
    site.worker(cpu=2)
    site.book("b", "0s", "1h")
    site.submit("job", tasks=2)
    assert [site.attempt(f"job.{n}").claim for n in range(2)] == [None, site.claims["b"].id]


def test_a_job_that_filled_a_booking_carries_on_unless_another_follows(site):
    site.worker(cpu=1)
    site.book("b", "0s", "1h")
    site.submit("held", inside="b")
    site.hold("held")
    site.finish("held", reason=Reason.PREEMPTED)
    site.book("later", "3h", "1h", user="bob")
    site.submit("job", grace="10s")
    site.pass_time("179m")
    assert site.running() == {"job"} and site.attempt("job").number == 1
    site.pass_time("1m")
    assert site.claims["later"].state == "active"


def test_when_a_worker_shrinks_its_bookings_are_moved_or_their_owners_told(site):
    site.worker(cpu=4, gpus=2)
    site.book("first", "1h", "1h", gpu=1, device=0)
    site.book("second", "1h", "1h", gpu=1)
    site.book("blocker", "5h", "1h", device=0)
    site.book("movable", "5h", "1h", gpu=1)
    site.book("down", "9h", "1h", kind=Kind.DOWNTIME, require=["name=w"])
    site.release("blocker")
    site.worker(cpu=3, gpus=1)
    assert (site.claims["second"].state, site.claims["second"].note) == (
        "displaced",
        "w no longer has the capacity for it",
    )
    assert "gpu:0" in dict(site.claims["movable"].grant)
    site.pass_time("9h")
    assert site.claims["down"].state == "active"


def test_an_extension_keeps_the_grant_or_is_refused(site):
    site.worker(cpu=4, gpus=2)
    booking = site.book("b", "1h", "1h", gpu=1)
    site.book("next", "2h", "1h", device=0)
    assert site.named(site.core.planner(site.now).find(replace(booking, end=booking.end + 1)).in_the_way) == [
        "next"
    ]


def test_running_jobs_count_against_the_quota_of_a_booking(site):
    site.worker(cpu=8)
    site.quota("ada", cpu=1)
    site.submit("job", time="1h")
    assert site.check("0s", "1h", asap=True).booking.start == site.now + ms("1h")


def test_the_jobs_of_a_displaced_booking_have_their_grace(site):
    site.worker(cpu=1)
    site.book("b", "0s", "1h")
    site.submit("inside", inside="b", grace="8s")
    site.advance("1m")
    assert site.book("urgent", "0s", "1m", preempt=True, admin=True).start == site.now + ms("8s")
    assert site.told_to_stop() == {"inside"}


def test_what_starts_beside_a_booking_that_waits_for_a_slow_stop_is_left_to_run(site):
    site.worker(cpu=8)
    site.book("b", "1h", "1h", cpu=6, user="bob")
    site.submit("slow to stop", cpu=4, preemptible=True)
    site.advance("61m")
    assert site.told_to_stop() == {"slow to stop"} and site.claims["b"].state == "confirmed"
    site.submit("beside", cpu=2, preemptible=True)
    site.advance("1s")
    assert "beside" in site.running() and site.told_to_stop() == {"slow to stop"}
    site.finish("slow to stop")
    assert site.claims["b"].state == "active" and site.running() == {"beside"}


def test_a_booking_leaves_a_waiting_job_time_to_start(site):
    site.worker(cpu=4)
    site.book("before", "0s", "1h", cpu=4)
    site.submit("waits", cpu=4, time="2h", user="bob", priority=1)
    site.book("after", "0s", "1h", cpu=4, asap=True)
    site.advance("1h1s")  # No tick comes in the very instant in which it is due.
    assert site.running() == {"waits"}


def test_a_series_that_leaves_a_lost_worker_stays_together_where_it_can(site):
    for name in ("lost", "first", "second"):
        site.worker(name, cpu=1)
    for day in range(1, 5):
        booking = site.check(f"{day}d", "1h", name=f"day {day}").booking
        site.apply(events.Book([replace(booking, series=1)]))
    site.book("on first", "1d", "1h", require=["name=first"])
    site.book("on second", "4d", "1h", require=["name=second"])
    site.lose("lost")
    assert [site.claims[f"day {day}"].worker for day in range(1, 5)] == ["second"] * 3 + ["first"]

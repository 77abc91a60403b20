"""What `dibs pause` and `dibs resume` do, and how a pause survives a crash at each step."""

import pytest

from dibs.core import events
from dibs.core.scheduler import Scheduler
from dibs.model.errors import BusyError, InvalidError, NotAllowedError
from dibs.model.jobs.pauses import PausePhase
from dibs.model.protocol.worker_messages import GpuStatus, PauseState, Report, SetPaused, Status, StopAttempt
from dibs.model.records import Snapshot
from dibs.model.states import Kind, Reason, State
from dibs.model.text.units import HOUR, MINUTE, SECOND
from tests.support.fake_site import FakeSite

GIB = 2**30


def free(site, name):
    return site.core.fleet.workers["w"].free[name]


def run_of(site, name):
    return site.core.fleet.workers["w"].attempt(site.attempt(name).key)


def restart(site, answers=()):
    """Replaces the scheduler with one that has only the records, and has the worker open a session."""
    machine = site.core.fleet.workers["w"].machine
    site.restart()
    site.asked.clear()
    site.apply(
        events.Joined(machine, Report(site.now, [(key, 0) for key in site.live], pauses=list(answers)))
    )


def test_the_cpus_are_lent_only_once_the_worker_has_reported_the_pause(site):
    site.worker(cpu=2, mem="8GiB")
    site.submit("long", cpu=2, mem="5GiB")
    site.submit("other", cpu=2, mem="1GiB")
    site.submit("large", mem="4GiB")
    site.apply(events.PauseJob([site.target("long")], "ada"))
    assert site.running() == {"long"}
    site.answer()
    assert (site.running(), site.state("long")) == ({"other"}, State.RUNNING)
    site.finish("other")
    assert site.running() == set()
    assert "Job 1 is paused, which frees only its CPUs and GPUs." in site.why("large").reasons
    assert site.why("long").reasons == ["It is paused by ada."]


def test_a_gpu_job_takes_ram_for_its_gpu_memory_and_resumes_on_the_same_gpu(site):
    site.worker(cpu=4, mem="32GiB", gpus=2, gpu_mem="16GiB")
    site.submit("first", gpu=1)
    site.submit("long", gpu=1, mem="4GiB")
    site.apply(events.PauseJob([site.target("long")], "ada"))
    assert free(site, "mem") == 12 * GIB
    site.answer(gpu_bytes=3 * GIB)
    assert free(site, "mem") == 25 * GIB
    site.submit("other", gpu=1)
    assert site.devices("other") == site.devices("long") == ["1"]
    site.finish("first")
    site.resume("long")
    assert site.paused() == {"long"}
    site.finish("other")
    assert (run_of(site, "long").pause.phase, free(site, "mem")) == (PausePhase.RESUMING, 25 * GIB)
    site.answer()
    assert (site.running(), free(site, "mem")) == ({"long"}, 28 * GIB)


def test_the_time_limit_and_the_charge_stand_still(site):
    site.worker(cpu=2)
    start = site.now
    site.submit("long", cpu=2, time="2h")
    site.advance("30m")
    site.pause("long")
    site.advance("5h")
    site.resume("long")
    assert run_of(site, "long").ends_at == site.now + 90 * MINUTE
    site.advance("1h")
    site.finish("long")
    assert [charge[3:] for charge in site.charges] == [
        (start, start + 30 * MINUTE),
        (site.now - HOUR, site.now),
    ]
    account = site.core.shares["ada"].account
    assert (account.cpu_s, account.used_fractions) == (2 * 5400, (0.75,))
    assert account.usage_ms == pytest.approx(90 * MINUTE, rel=0.03)


def test_a_released_job_goes_before_the_queue_and_only_what_ends_in_time_may_start(site):
    site.worker(cpu=4)
    site.submit("long", cpu=4, time="8h")
    site.pause("long")
    site.submit("other", cpu=2, time="1h")
    site.resume("long")
    site.submit("slow", time="2h")
    site.submit("quick", time="10m")
    assert site.running() == {"other", "quick"}
    assert site.why("long").estimated_start == site.now + HOUR
    assert "kept for job 1, which is paused and resumes within 1h" in site.why("slow").reasons[0]
    with pytest.raises(BusyError, match="job 1 is paused, and needs its capacity to resume"):
        site.update("other", time="3h")
    with pytest.raises(BusyError):
        site.lease("lease")
    site.pass_time("1h")
    assert site.running() == {"long"}


def test_small_jobs_without_limits_cannot_keep_a_released_job_paused(site):
    site.worker(cpu=2)
    site.submit("long", cpu=2)
    site.pause("long")
    site.submit("many", tasks=10)
    site.resume("long")
    site.finish("many.0", "many.1")
    assert site.running() == {"long"}


def test_a_job_resumes_only_within_its_quota_and_ahead_of_its_users_queue(site):
    site.worker(cpu=8)
    site.quota("ada", cpu=2)
    site.submit("long", cpu=2)
    site.submit("many", tasks=10)
    site.pause("long")
    site.resume("long")
    assert site.running() == {"many.0", "many.1"}
    assert "It cannot resume yet: it would exceed ada's quota." in site.why("long").reasons
    site.submit("bob's", cpu=6, user="bob")
    site.finish("many.0", "many.1")
    assert site.running() == {"long", "bob's"}


def test_a_job_does_not_resume_into_another_groups_guarantee(site):
    site.worker(cpu=4)
    site.group("vision", "bob", guarantee={"cpu": 2})
    site.submit("first", cpu=2)
    site.pause("first")
    site.submit("second", cpu=2)
    site.resume("first")
    assert site.running() == {"second"}
    site.finish("second")
    assert site.running() == {"first"}


def test_a_job_that_backfilled_cannot_be_paused_and_resumed_to_delay_the_earmark(site):
    site.worker(cpu=2)
    site.submit("blocker", time="1h")
    site.submit("wide", cpu=2, time="1h", user="bob")
    site.submit("filler", time="50m")
    site.pause("filler")
    site.advance("55m")
    site.resume("filler")
    site.pass_time("5m")
    assert site.running() == {"wide"}
    site.finish("wide")
    assert site.running() == {"filler"}


def test_an_owners_pause_ends_after_an_hour_if_another_user_waits_for_the_memory(site):
    site.worker(cpu=2, mem="8GiB")
    site.submit("long", mem="6GiB", time="1h")
    site.pause("long")
    site.pass_time("3h")
    assert site.paused() == {"long"}
    site.submit("large", mem="4GiB", user="bob")
    site.pass_time("1m")
    assert site.running() == {"long"}
    assert "job 2 waits for what it keeps" in site.notices[0][1]
    with pytest.raises(BusyError, match="paused for over an hour, and job 2 waits"):
        site.pause("long")


def test_only_an_admin_ends_an_admins_pause(site):
    site.worker(cpu=2, mem="8GiB")
    site.submit("long", mem="6GiB")
    site.pause("long", by="root", binding=True)
    site.pause("long")
    site.submit("large", mem="4GiB", user="bob")
    site.pass_time("2h")
    with pytest.raises(NotAllowedError, match="root, an admin, paused job 1"):
        site.resume("long")
    site.resume("long", admin=True)
    assert site.running() == {"long"}


@pytest.mark.parametrize(
    ("machine", "options", "cause"),
    [
        ({"pauses": False}, {}, "w is too old to pause jobs"),
        ({"pauses_gpus": False}, {"gpu": 1}, "w does not pause jobs that have GPUs"),
        ({}, {"gpu": 1, "mem": "8GiB"}, "w has no RAM free for its GPUs' memory"),
        ({}, {"nodes": 2}, "it runs on several workers"),
        ({}, {"start_at": 2**50}, "job 1 is not running"),
    ],
)
def test_a_pause_that_cannot_work_is_refused_with_its_cause(site, machine, options, cause):
    for name in ("w", "x")[: options.get("nodes", 1)]:
        site.worker(name, cpu=1, mem="8GiB", gpus=1, gpu_mem="8GiB", machine=machine)
    site.submit("job", **options)
    with pytest.raises((InvalidError, BusyError), match=cause):
        site.pause("job")
    site.apply(events.PauseJob([site.target("job")], "ada", accepted=True))
    assert not site.asked


def test_the_tasks_for_which_no_ram_is_left_run_on(site):
    site.worker(cpu=2, mem="4GiB", gpus=2, gpu_mem="4GiB")
    site.submit("many", tasks=2, gpu=1)
    site.pause("many")
    assert (site.paused(), site.attempt("many.1").pauses) == ({"many.0"}, None)


def test_two_released_jobs_do_not_both_resume_into_a_quota_for_one(site):
    site.worker(cpu=4)
    site.quota("ada", cpu=1)
    site.submit("many", tasks=2)
    site.pause("many")
    site.pause("many")
    site.resume("many")
    assert (site.running(), site.paused()) == ({"many.0"}, {"many.1"})


def test_a_pause_cannot_keep_memory_of_the_quota_that_a_booking_counts_on(site):
    site.worker(cpu=4, mem="8GiB")
    site.quota("ada", mem="3GiB")
    site.submit("long", mem="2GiB", time="1h")
    site.book("booking", "2h", "1h", mem="2GiB")
    with pytest.raises(BusyError, match="with a booking, what it keeps would exceed ada's quota"):
        site.pause("long")


def test_a_job_whose_pause_fails_runs_on_and_is_not_asked_again(site):
    site.worker(cpu=1, mem="8GiB", gpus=1, gpu_mem="4GiB")
    site.submit("long", gpu=1)
    site.apply(events.PauseJob([site.target("long")], "ada"))
    site.answer(failure="the driver refused")
    assert (site.running(), free(site, "mem")) == ({"long"}, 8 * GIB)
    with pytest.raises(InvalidError, match="an earlier pause failed, as the driver refused"):
        site.pause("long")


@pytest.mark.parametrize("answered", [False, True])
def test_a_paused_job_can_be_cancelled_and_gets_a_short_grace(site, answered):
    site.worker(cpu=1, mem="1GiB")
    site.submit("long", mem="1GiB", grace="1d")
    site.apply(events.PauseJob([site.target("long")], "ada"))
    if answered:
        site.answer()
    site.cancel("long")
    assert site.orders == [StopAttempt((1, 0, 1), 10 * SECOND)]
    site.advance("5s")
    site.finish("long")
    assert (site.state("long"), free(site, "cpu"), free(site, "mem")) == (State.CANCELLED, 1000, GIB)
    assert site.core.shares["ada"].account.cpu_s == (0 if answered else 5)


@pytest.mark.parametrize("steps", range(1, 4))
def test_a_restart_at_any_step_repeats_the_last_order(site, steps):
    site.worker(cpu=1)
    site.submit("long")
    target = [site.target("long")]
    for step in [
        lambda: site.apply(events.PauseJob(target, "ada")),
        site.answer,
        lambda: site.apply(events.ResumeJob(target)),
    ][:steps]:
        step()
    restart(site)
    assert SetPaused((1, 0, 1), 1 + (steps == 3), steps < 3) in site.orders
    assert free(site, "cpu") == (1000 if steps == 2 else 0)
    site.answer()
    assert site.paused() == ({"long"} if steps < 3 else set())


def test_an_answer_to_an_earlier_order_frees_nothing(site):
    site.worker(cpu=1)
    site.submit("long")
    site.pause("long")
    site.apply(events.ResumeJob([site.target("long")]))
    site.apply(events.PauseJob([site.target("long")], "ada"))
    restart(site, [PauseState((1, 0, 1), 1, True)])
    assert free(site, "cpu") == 0


def test_a_job_that_the_database_does_not_know_to_be_paused_is_resumed(site):
    site.worker(cpu=1)
    site.submit("long")
    restart(site, [PauseState((1, 0, 1), 3, True)])
    assert site.asked == {(1, 0, 1): SetPaused((1, 0, 1), 4, False)}


def test_a_jump_of_the_clock_changes_no_pause(site):
    site.worker(cpu=1)
    site.submit("long", time="2h")
    site.advance("1h")
    site.pause("long")
    site.now += 24 * HOUR
    Scheduler.after_clock_step(Snapshot(attempts=list(site.live.values())), 24 * HOUR, site.now)
    restart(site)
    assert (run_of(site, "long").ran_ms(site.now), site.attempt("long").pauses.uncharged_ms(site.now)) == (
        HOUR,
        0,
    )


def test_a_paused_job_is_lost_with_its_worker_or_its_gpu():
    for fails in ("worker", "gpu"):
        site = FakeSite()
        site.worker(cpu=1, mem="8GiB", gpus=1, gpu_mem="4GiB")
        site.submit("long", gpu=1)
        site.pause("long")
        if fails == "worker":
            site.lose("w")
        else:
            status = Status(gpus=(GpuStatus("0", "is lost", ends_work=True),))
            site.apply(events.Reported("w", Report(site.now, status=status)))
            site.finish("long")
        assert (site.state("long"), site.attempts[1, 0, 1].outcome.reason) == (State.QUEUED, Reason.LOST)


def test_a_job_resumes_on_a_drained_worker(site):
    site.worker(cpu=1)
    site.submit("long")
    site.pause("long")
    site.apply(events.Drain("w"))
    site.resume("long")
    assert site.running() == {"long"}


def test_a_job_that_a_pause_has_pushed_into_a_booking_is_paused_for_it(site):
    site.worker(cpu=1)
    site.submit("long", time="1h")
    site.book("booking", "1h", "1h", user="bob")
    site.pause("long")
    site.advance("30m")
    site.resume("long")
    site.pass_time("30m")
    assert (site.paused(), site.claims["booking"].state) == ({"long"}, "active")
    site.pass_time("1h")
    assert site.running() == {"long"}


def test_downtime_stops_a_paused_job(site):
    site.worker(cpu=1)
    site.submit("long", time="1h")
    site.book("repair", "2h", "1h", kind=Kind.DOWNTIME)
    site.pause("long")
    assert "It is stopped in 2h" in site.why("long").reasons[-1]
    site.pass_time("2h")
    assert (site.state("long"), site.claims["repair"].state) == (State.QUEUED, "active")


def test_a_job_in_a_lease_lends_its_cpus_to_that_lease_alone_and_ends_with_it(site):
    site.worker(cpu=1)
    site.lease("lease", ttl="1h")
    site.submit("outside")
    for name in ("long", "second", "third"):
        site.submit(name, inside="lease")
    site.pause("long")
    site.resume("long")
    assert site.running() == {"second"}
    site.finish("second")
    site.answer()
    assert site.running() == {"long"}
    site.pause("long")
    site.pass_time("1h")
    assert (site.reason("long"), site.running()) == (Reason.EXPIRED, {"outside"})


def test_a_paused_job_is_not_idle():
    site = FakeSite(idle_gpu_ms=MINUTE)
    site.worker(cpu=1, mem="8GiB", gpus=1, gpu_mem="4GiB")
    site.submit("long", gpu=1)
    site.pause("long")
    site.advance("1h")
    for step in (lambda: None, lambda: site.resume("long")):
        step()
        site.apply(events.GpusIdle([("w", (1, 0, 1), HOUR)]))
        assert site.view.idle_holders == {}


def test_a_released_job_that_may_be_delayed_again_keeps_its_memory_of_the_quota(site):
    site.worker(cpu=1, mem="8GiB")
    site.worker("x", cpu=1, mem="8GiB")
    site.quota("ada", mem="3GiB")
    site.submit("long", mem="2GiB", time="1h", require=["name=w"])
    site.book("bob's", "1h", "5h", user="bob", require=["name=w"])
    site.pause("long")
    site.advance("30m")
    site.resume("long")
    assert "would exceed ada's quota" in site.check("2h", "1h", mem="2GiB").cause
    site.pass_time("7h")
    assert site.book("ada's", "2h", "1h", mem="2GiB")


def test_a_job_that_was_paused_for_a_booking_resumes_only_within_its_quota(site):
    site.worker(cpu=1)
    site.worker("x", cpu=1)
    site.quota("ada", cpu=1)
    site.submit("long", time="1h", require=["name=w"])
    site.book("bob's", "1h", "1h", user="bob", require=["name=w"])
    site.book("ada's", "100m", "1h", require=["name=x"])
    site.pause("long")
    site.advance("30m")
    site.resume("long")
    site.pass_time("95m")
    assert (site.paused(), site.claims["ada's"].state) == ({"long"}, "active")
    assert "It cannot resume yet: it would exceed ada's quota." in site.why("long").reasons
    site.pass_time("40m")
    assert site.running() == {"long"}


def test_a_released_job_does_not_wait_for_a_job_that_waits_for_its_memory(site):
    site.worker(cpu=2, mem="8GiB")
    site.submit("blocker", time="1h")
    site.submit("wide", cpu=2, mem="8GiB", time="1h", user="bob")
    site.submit("filler", mem="1GiB", time="50m")
    site.pause("filler", by="root", binding=True)
    site.pass_time("2h")
    site.resume("filler", admin=True)
    site.pass_time("55m")
    assert site.running() == {"wide"}


def test_a_job_that_backfilled_cannot_be_paused_to_keep_memory_from_the_earmark(site):
    site.worker(cpu=2, mem="8GiB")
    site.submit("blocker", mem="1GiB", time="1h")
    site.submit("wide", mem="8GiB", time="1h", user="bob")
    site.submit("filler", mem="1GiB", time="50m")
    with pytest.raises(BusyError, match="job 2 has waited since before it started for what it keeps"):
        site.pause("filler")


def test_an_owners_pause_ends_at_once_for_work_within_a_guarantee():
    site = FakeSite(reclaim_within_ms=10 * MINUTE)
    site.worker(cpu=2, mem="8GiB")
    site.group("vision", "bob", guarantee={"mem": "8GiB"})
    site.submit("brief", mem="4GiB", time="5m")
    site.pause("brief")
    site.submit("owed", mem="8GiB", user="bob")
    site.pass_time("8m")
    assert site.running() == {"owed"}


def test_an_owners_own_queue_does_not_hide_who_waits_for_the_memory(site):
    site.worker(cpu=2, mem="8GiB")
    site.submit("long", mem="6GiB", time="1h")
    site.pause("long")
    site.check_invariants = False
    for number in range(210):
        site.submit(f"own{number}", mem=f"{3000 + number}MiB", priority=1)
    site.submit("large", mem="4GiB", user="bob")
    site.advance("61m")
    assert "waits for what it keeps" in site.notices[0][1]


def test_an_owners_pauses_last_no_longer_than_max_time(site):
    site.worker(cpu=1, mem="8GiB")
    site.quota("ada", max_time="2h")
    site.submit("long", mem="8GiB", time="2h")
    site.pause("long")
    site.pass_time("119m")
    assert site.paused() == {"long"}
    site.pass_time("2m")
    assert site.running() == {"long"}
    with pytest.raises(BusyError, match="paused for 2h in all, which is ada's max_time"):
        site.pause("long")


@pytest.mark.parametrize(("needs", "stopped"), [({"mem": "4GiB"}, {"long"}), ({"cpu": 2}, set())])
def test_a_paused_preemptible_job_is_stopped_if_its_memory_is_needed(site, needs, stopped):
    site.worker(cpu=2, mem="8GiB")
    site.submit("long", mem="6GiB", preemptible=True)
    site.pause("long")
    site.submit("urgent", priority=1, user="bob", **needs)
    assert site.told_to_stop() == stopped

"""Late news, a stalled server and a clock that is set change no timeout, run time or charge."""

import pytest

from dibs.core import events, invariants
from dibs.core.clock_steps import shift_times
from dibs.core.scheduler import Scheduler
from dibs.model.protocol.worker_messages import Report, Result
from dibs.model.records import Outcome
from dibs.model.text.timestamps import next_firing
from dibs.system.clock import StepDetector
from tests.support.fake_site import ms

STEPS = pytest.mark.parametrize("step_ms", [ms("3h"), -ms("3h")], ids=["ahead", "back"])


def reload(site, step_ms=0, noticed=True):
    """As the server does, with a snapshot of the live records."""
    snapshot = site.snapshot()
    site.now += step_ms
    if noticed:
        shift_times(snapshot, step_ms, site.now)
    expiries = {claim.id: claim.expires_at for claim in snapshot.claims}
    site.core = Scheduler(site.now, site.policy, site.bound, snapshot)
    for claim in snapshot.claims if noticed else ():
        claim.expires_at = expiries[claim.id]
    invariants.check(site.core)
    for machine in snapshot.machines:
        site.apply(events.Joined(machine, Report(site.now, [(key, 0) for key in site.live])))


def report_end(site, name, ran, sent_at, ended_at):
    attempt = site.live.pop(site.attempt(name).key)
    result = Result(attempt.key, ended_at - ms(ran), Outcome(ended_at, exit_code=0), ran_ms=ms(ran))
    site.apply(events.Reported("w", Report(sent_at, results=[result])))
    return attempt


@pytest.mark.parametrize("skew_ms", [0, ms("1d"), -ms("1d")])
def test_a_result_that_is_heard_late_is_recorded_and_charged_as_it_ran(site, skew_ms):
    site.worker(cpu=1)
    site.submit("job")
    began = site.now
    site.advance("1h")
    attempt = report_end(site, "job", "3s", began + 3000 + skew_ms, began + 3000 + skew_ms)
    assert attempt.outcome.ended_at - attempt.started_at == 3000 and (skew_ms or attempt.started_at == began)
    assert site.jobs["job"].ended_at - site.jobs["job"].started_at == 3000
    share = site.core.shares["ada"]
    assert share.account.cpu_s == 3 and share.usage_ms(site.now) == pytest.approx(3000, rel=0.02)


def test_a_step_of_the_workers_clock_changes_no_run_time(site):
    site.worker(cpu=1)
    site.submit("job")
    site.advance("10m")
    attempt = report_end(site, "job", "10m", site.now + ms("3h"), site.now)
    assert (attempt.started_at, attempt.outcome.ended_at) == (site.now - ms("10m"), site.now)


def test_a_stall_counts_against_no_queue_timeout_and_neither_shortens_nor_renews_a_lease(site):
    site.worker(cpu=1)
    site.lease("lease", ttl="1h")
    site.submit("job", queue_timeout="1h")
    site.advance("50m")
    site.now += ms("30m")
    site.apply(events.Tick(outage=True, frozen_ms=ms("30m")))
    assert site.task_range("job").wake_at == site.claims["lease"].expires_at == site.now + ms("10m")


@STEPS
def test_timeouts_leases_back_offs_run_times_and_charges_outlast_a_step(site, step_ms):
    site.worker(cpu=3)
    site.submit("running", time="2h")
    site.lease("lease", ttl="20m")
    site.submit("queued", cpu=3, queue_timeout="30m", priority=-1)
    site.submit("service", service=True)
    site.advance("10m")
    site.finish("service")
    usage_ms = site.core.shares["ada"].usage_ms(site.now)
    reload(site, step_ms)
    assert site.core.shares["ada"].usage_ms(site.now) == usage_ms and site.running() == {"running"}
    site.advance("1s")
    assert "service" in site.running()
    site.advance("9m58s")
    assert site.claims["lease"].state == "active"
    site.advance("1s")
    assert (site.claims["lease"].state, site.state("queued")) == ("expired", "queued")
    site.advance("10m")
    assert site.reason("queued") == "queue-timeout"
    site.finish("running")
    assert site.jobs["running"].ended_at - site.jobs["running"].started_at == ms("30m")
    assert site.core.shares["ada"].account.cpu_s == 60 * (30 + 20 + 10)


@STEPS
def test_bookings_and_cron_follow_the_wall_clock(site, step_ms):
    site.worker(cpu=2)
    start = site.book("booking", "4h", "1h").start
    site.submit("cron", cron="0 * * * *")
    reload(site, step_ms)
    assert site.claims["booking"].start == start
    if step_ms > 0:
        assert site.running() == {"cron"}
    else:
        assert site.task_range("cron").wake_at == next_firing("0 * * * *", "UTC", site.now)


def test_a_job_that_a_suspend_has_pushed_into_a_booking_makes_way_for_it(site):
    site.worker(cpu=1)
    site.book("booking", "4h", "1h")
    site.submit("job", time="2h")
    reload(site, ms("3h"))
    site.advance("1h")
    assert site.told_to_stop() == {"job"}


def test_a_clock_that_went_back_while_no_server_ran_stretches_no_timer_beyond_its_whole_length(site):
    site.worker(cpu=2)
    site.lease("lease", ttl="20m")
    site.submit("service", service=True)
    site.submit("queued", cpu=2, queue_timeout="30m", priority=-1)
    site.finish("service")
    reload(site, -ms("3h"), noticed=False)
    site.advance("30m")
    assert site.running() == {"service"} and site.claims["lease"].state == "expired"
    assert site.reason("queued") == "queue-timeout"


def test_a_pause_between_reading_the_two_clocks_is_no_step():
    steady, wall = iter([0, 10, 5010, 6000, 6000]), iter([1_000_000, 1_005_000, 2_006_000])
    detector = StepDetector(lambda: next(wall), lambda: next(steady))
    assert (detector.step_ms(), detector.step_ms()) == (0, 1_000_000)

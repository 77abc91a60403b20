from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from dibs.core import events
from dibs.model.errors import InvalidError, NotAllowedError
from dibs.model.protocol.worker_messages import Limit
from dibs.model.states import Reason
from tests.support.fake_site import ms


def test_a_cancelled_queued_job_never_runs(site):
    site.worker(cpu=1)
    site.submit("a")
    site.submit("b")
    site.cancel("b")
    site.finish("a")
    assert site.started == ["a"] and site.state("b") == "cancelled"


def test_room_is_reused_only_once_a_cancelled_job_has_gone(site):
    site.worker(cpu=1)
    site.submit("a", retries=5)
    site.submit("b")
    site.cancel("a")
    site.advance("1h")
    assert site.told_to_stop() == site.running() == {"a"}
    site.finish("a")
    assert site.running() == {"b"} and site.state("a") == "cancelled"


def test_a_million_tasks_are_one_span_to_queue_hold_and_cancel(site):
    site.worker(cpu=2)
    site.submit("a", tasks=1_000_000)
    site.hold("a")
    site.cancel("a")
    site.finish("a.0", "a.1")
    assert len(site.task_ranges) == 3 and site.jobs["a"].cancelled == 1_000_000


def test_one_task_of_an_array_can_be_cancelled_held_or_raised(site):
    site.worker(cpu=1)
    site.submit("a", tasks=5)
    site.cancel("a.2")
    site.hold("a.1")
    site.update("a.4", priority=1)
    for _ in range(3):
        site.finish(*site.running())
    assert site.started == ["a.0", "a.4", "a.3"] and site.state("a") == "running"
    site.hold("a", False)
    site.finish("a.1")
    assert site.state("a") == "cancelled"


def test_max_running_caps_a_job_without_blocking_those_behind_it(site):
    site.worker(cpu=4)
    site.submit("a", tasks=3, max_running=2)
    site.submit("b", tasks=3, max_running=2)
    assert site.running() == {"a.0", "a.1", "b.0", "b.1"}
    site.finish("b.0")
    assert site.running() == {"a.0", "a.1", "b.1", "b.2"}


def test_own_failures_and_losses_are_counted_apart(site):
    site.worker(cpu=1)
    site.submit("a", retries=1, lost_retries=1)
    site.finish("a", reason=Reason.LOST)
    site.finish("a", reason=Reason.EXIT)
    assert site.attempt("a").number == 3
    site.finish("a", reason=Reason.LOST)
    assert (site.state("a"), site.reason("a")) == ("failed", "lost")


def test_a_queue_timeout_fails_only_what_has_not_started(site):
    site.worker(cpu=1)
    site.submit("a", tasks=3, queue_timeout="1m")
    assert site.core.next_tick() == site.now + ms("1m")
    site.advance("1m")
    assert site.running() == {"a.0"} and site.reason("a.2") == "queue-timeout"


def test_the_queue_timeout_starts_when_the_dependency_is_met(site):
    site.worker(cpu=1)
    site.submit("a")
    site.submit("b", after="a", queue_timeout="1m")
    site.advance("1h")
    site.finish("a")
    assert site.running() == {"b"}


def test_a_service_restarts_with_back_off_until_it_is_cancelled(site):
    site.worker(cpu=1)
    site.submit("s", service=True)
    pauses = []
    for uptime in ["0s"] * 8 + ["1m"]:
        site.advance(uptime)
        site.finish("s")
        pauses.append(site.why("s").estimated_start - site.now)
        site.advance(f"{pauses[-1]}ms")
    assert pauses == [1000 * s for s in (1, 2, 4, 8, 16, 32, 60, 60, 1)]
    site.cancel("s")
    site.finish("s")
    assert site.state("s") == "cancelled"


def test_update_reaches_a_running_job(site):
    site.worker(cpu=1)
    site.submit("a", time="1h")
    site.submit("behind")
    site.update("a", more="30m")
    assert site.orders == [Limit((1, 0, 1), ms("90m"))]
    with pytest.raises(InvalidError, match="no time limit to add to"):
        site.update("behind", more="1h")


def test_only_an_admin_requeues_and_it_costs_no_retry(site):
    site.worker(cpu=1)
    site.submit("a")
    site.submit("b")
    with pytest.raises(NotAllowedError):
        site.apply(events.Requeue([site.target("a")]))
    site.apply(events.Requeue([site.target("a")], admin=True))
    site.finish("a")
    assert site.attempt("a").number == 2 and site.task_range("a").failures == 0


def test_the_three_kinds_of_dependency(site):
    site.worker(cpu=10)
    site.submit("up", tasks=2)
    site.submit("ok", after="up")
    site.submit("any", after_any="up")
    site.submit("each", tasks=2, after_each="up")
    site.finish("up.1")
    assert site.running() == {"up.0", "each.1"}
    site.finish("up.0", reason=Reason.EXIT)
    assert site.running() == {"each.1", "any"}
    assert site.reason("ok") == site.reason("each.0") == "dependency"


def test_dependencies_that_ended_earlier_count(site):
    site.worker(cpu=10)
    site.submit("done")
    site.submit("part", tasks=3)
    site.finish("done", "part.0")
    site.finish("part.2", reason=Reason.EXIT)
    site.submit("late", tasks=3, after="done", after_each="part")
    assert [site.state(f"late.{n}") for n in range(3)] == ["running", "waiting", "failed"]


def test_failure_runs_down_a_chain_deeper_than_the_stack(site, monkeypatch):
    monkeypatch.setattr("dibs.core.invariants.check", lambda core: None)
    site.worker(cpu=1)
    site.submit("0")
    for number in range(1, 1500):
        site.submit(str(number), after=str(number - 1))
    site.finish("0", reason=Reason.EXIT)
    site.advance("0s")
    assert site.reason("1499") == "dependency"


def test_cron_skips_firings_that_overlap_and_makes_up_one_that_was_missed(site):
    site.worker(cpu=4)
    site.submit("c", cron="0 * * * *")
    site.advance("1h")
    site.advance("150m")
    assert site.started == ["c"]
    site.finish("c", reason=Reason.EXIT)
    assert site.why("c").estimated_start == site.now + ms("30m")
    site.advance("3d")
    site.finish("c")
    assert site.started == ["c", "c"] and site.state("c") == "waiting"


@pytest.mark.parametrize(
    ("day", "expected"),
    [
        ("2027-03-27", ["27 02:30", "28 03:00", "29 02:30"]),
        ("2027-10-30", ["30 02:30", "31 02:30", "01 02:30"]),
    ],
)
def test_a_daily_entry_runs_once_each_day_across_a_change_of_clocks(site, day, expected):
    zone = ZoneInfo("Europe/Berlin")
    site.now = int(datetime.fromisoformat(day).replace(tzinfo=zone).timestamp() * 1000)
    site.worker(cpu=1)
    site.submit("c", cron="30 2 * * *", timezone="Europe/Berlin")
    runs = []
    for _ in expected:
        site.advance(f"{site.core.next_tick() - site.now}ms")
        runs.append(f"{datetime.fromtimestamp(site.now / 1000, zone):%d %H:%M}")
        site.advance("45m")
        site.finish("c")
    assert runs == expected


def test_a_queue_timeout_skips_one_run_of_a_cron_job_and_spares_a_restarting_service(site):
    site.worker(cpu=1)
    site.submit("service", service=True, queue_timeout="1m")
    site.submit("hog")
    site.submit("cron", cron="0 * * * *", queue_timeout="1m")
    site.finish("service")
    for duration in ("1h", "2m"):
        site.advance(duration)
    assert (site.state("cron"), site.state("service")) == ("waiting", "queued")

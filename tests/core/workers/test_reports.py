from dibs.core import events
from dibs.model.protocol.worker_messages import Limit, Report, Result, StopAttempt
from dibs.model.records import Outcome, WorkerInfo


def rejoin(site, incarnation="boot", **report):
    site.apply(events.Left("w"))
    site.live.clear()
    site.apply(events.Joined(WorkerInfo("w", (("cpu", 1000),), (), incarnation), Report(site.now, **report)))


def test_a_running_attempt_is_adopted_and_told_its_limit_again(site):
    site.worker(cpu=1)
    site.submit("a", time="1s")
    rejoin(site, started=[((1, 0, 1), site.now)])
    assert site.orders == [Limit((1, 0, 1), 1000)] and site.state("a") == "running"


def test_a_stop_that_may_have_been_lost_is_sent_again(site):
    site.worker(cpu=1)
    site.submit("a")
    site.cancel("a")
    rejoin(site, started=[((1, 0, 1), site.now)])
    assert site.orders == [StopAttempt((1, 0, 1))]


def test_an_attempt_that_never_reached_the_worker_costs_nothing(site):
    site.worker(cpu=1)
    site.submit("a", lost_retries=0)
    rejoin(site)
    assert site.attempt("a").number == 1


def test_after_a_reboot_a_missing_attempt_is_lost(site):
    site.worker(cpu=1)
    site.submit("a", lost_retries=0)
    rejoin(site, incarnation="another")
    assert site.reason("a") == "lost"


def test_a_result_for_an_earlier_attempt_changes_nothing(site):
    site.worker(cpu=1)
    site.submit("a")
    rejoin(site, incarnation="another")
    effects = site.apply(events.Reported("w", Report(site.now, results=[Result((1, 0, 1), 0, Outcome(0))])))
    assert effects == events.Effects() and site.attempt("a").number == 2


def test_a_worker_with_processes_unknown_to_the_record_is_not_used_until_they_have_gone(site):
    site.worker(cpu=1)
    rejoin(site, started=[((99, 0, 1), site.now)])
    assert site.orders == [StopAttempt((99, 0, 1))]
    site.submit("a")
    assert not site.running()
    site.apply(events.Reported("w", Report(site.now, results=[Result((99, 0, 1), 0, Outcome(0))])))
    assert site.running() == {"a"}


def test_the_workers_clock_may_be_wrong(site):
    site.worker(cpu=1)
    site.submit("a")
    site.advance("1m")
    site.apply(events.Reported("w", Report(70_000, results=[Result((1, 0, 1), 10_000, Outcome(65_000))])))
    assert site.task_range("a").outcome.ended_at == site.now - 5000

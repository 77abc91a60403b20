"""A worker on which different users' jobs keep failing to start is set aside, unless they are to blame."""

from dibs.core import events
from dibs.model.protocol.worker_messages import CannotRunHere, Report, Result
from dibs.model.records import Outcome
from dibs.model.states import Reason


def fail(site, name, machine_fault=False):
    attempt = site.live.pop(site.attempt(name).key)
    result = Result(
        attempt.key, site.now, Outcome(site.now, Reason.SPAWN, 127, "no"), machine_fault=machine_fault
    )
    effects = site.apply(events.Reported(attempt.worker, Report(site.now, results=[result])))
    return [entry.action for entry in effects.changes.audit]


def aside(site):
    return [name for name, worker in site.core.fleet.workers.items() if not worker.usable]


def two_workers(site):
    site.worker("w", cpu=8, labels={"first": "yes"})
    site.worker("x", cpu=8)


def test_mistyped_commands_set_no_worker_aside(site):
    two_workers(site)
    for number, user in enumerate(["ada", "bob", "cy"] * 4):
        site.submit(name := f"typo{number}", user=user, prefer=["first"])
        while name in site.running():
            fail(site, name)
        site.pass_time("15s")
        assert (site.state(name), aside(site)) == ("failed", [])


def test_a_worker_is_set_aside_once_the_jobs_that_failed_there_have_started_elsewhere(site):
    two_workers(site)
    for number, user in enumerate(["ada", "bob", "ada", "bob"]):
        site.submit(f"job{number}", user=user, prefer=["first"])
        fail(site, f"job{number}")
    assert site.where() == {"job1": "x", "job2": "x", "job3": "x"} and not aside(site)
    assert site.task_range("job1").failures == 0
    site.finish("job1")
    site.pass_time("20s")
    site.submit("tied", require=["first"])
    assert aside(site) == ["w"]
    assert "set aside, as the jobs of 2 users keep failing to start there" in site.why("tied").reasons[0]
    site.pass_time("1m")
    assert site.where()["tied"] == "w"


def test_declined_tasks_count_too(site):
    two_workers(site)
    for number, user in enumerate(["ada", "bob", "ada"]):
        site.submit(name := f"job{number}", user=user, prefer=["first"])
        site.turn_away(name, unfit=[CannotRunHere(site.attempt(name).key, "cannot enter the folder")])
        site.finish(name)
    assert aside(site) == ["w"]
    site.apply(events.Drain("w", False))
    assert not aside(site)


def test_missing_folders_keep_other_users_waiting_for_a_minute_at_most(site):
    two_workers(site)
    for number, user in enumerate(["ada", "bob"] * 4):
        site.submit(name := f"job{number}", user=user, prefer=["first"])
        site.turn_away(name, unfit=[CannotRunHere(site.attempt(name).key, "cannot enter the folder")])
        site.finish(name)
        assert aside(site) == ["w"] * (number >= 2)
        site.pass_time("1m")
        assert not aside(site)


def test_one_user_cannot_set_a_worker_aside_and_a_start_in_between_clears_its_record(site):
    site.worker(cpu=1)
    for number, user in enumerate(["ada"] * 5 + ["good", "bob", "ada", "good", "bob"]):
        site.submit(name := f"job{number}", user=user)
        site.finish(name) if user == "good" else fail(site, name, machine_fault=True)
        assert not aside(site)


def test_a_broken_machine_is_tried_less_and_less_often_and_comes_back_when_a_task_starts(site):
    site.worker(cpu=1)
    for name in ("ada", "bob", "cy"):
        site.submit(name, user=name)
        actions = fail(site, name, machine_fault=True)
    assert (actions, site.state("cy")) == (["worker.suspend"], "queued")
    site.pass_time("1m")
    fail(site, "cy", machine_fault=True)
    site.pass_time("119s")
    assert aside(site) == ["w"]
    site.pass_time("1s")
    site.finish("cy")
    site.submit("again")
    fail(site, "again", machine_fault=True)
    assert not aside(site)

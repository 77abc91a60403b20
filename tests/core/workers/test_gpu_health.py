"""A GPU that has failed, or that someone uses outside dibs, is kept from other jobs."""

import random

import pytest

from dibs.core import events
from dibs.core.scheduler import Scheduler
from dibs.model.errors import BusyError
from dibs.model.protocol.worker_messages import GpuStatus, Outsider, Report, Result, Status
from dibs.model.records import Outcome, Snapshot
from dibs.model.resources import device_ids
from dibs.model.states import Reason
from tests.support.fake_site import FakeSite
from tests.support.tiers import by_tier


def lost(gpu):
    return GpuStatus(str(gpu), "is lost", ends_work=True)


def used(gpu, *users):
    return GpuStatus(str(gpu), outsiders=tuple(Outsider(7, user and "python", user, user) for user in users))


def report(site, *gpus, worker="w", results=()):
    status = Status(foreign_devices=tuple(gpu.id for gpu in gpus if gpu.outsiders), gpus=gpus)
    effects = site.apply(events.Reported(worker, Report(site.now, results=list(results), status=status)))
    return [(entry.action, entry.subject) for entry in effects.changes.audit]


@pytest.mark.parametrize("needs", [{"gpu": 1}, {"gpu": 0.5}, {"gpu_mem": "1GiB"}])
def test_a_busy_gpu_goes_only_to_its_user_until_it_is_free(site, needs):
    site.worker(cpu=4, gpus=1, gpu_mem="8GiB")
    report(site, used(0, "bob"))
    site.submit("ada's", **needs)
    site.submit("bob's", user="bob", **needs)
    assert site.running() == {"bob's"}
    assert "GPU 0 of w is in use outside dibs by bob (python, pid 7)" in site.why("ada's").reasons[0]
    assert site.why("ada's").estimated_start is None
    site.finish("bob's")
    report(site)
    assert site.running() == {"ada's"}


@pytest.mark.parametrize("users", [(None,), ("ada", "bob")])
def test_a_gpu_with_an_unknown_user_or_with_two_goes_to_nobody(site, users):
    site.worker(cpu=4, gpus=1)
    report(site, used(0, *users))
    site.submit("job", gpu=1)
    with pytest.raises(BusyError, match="GPU 0 of w is in use outside dibs by"):
        site.lease("lease", gpu=1)
    assert not site.running()


def test_a_site_may_hand_busy_gpus_out_last_but_never_failed_ones():
    site = FakeSite(use_busy_gpus=True)
    site.worker(cpu=4, gpus=3)
    report(site, used(0, "bob"), lost(1))
    site.submit("job", tasks=3, gpu=1)
    assert [site.devices(name) for name in sorted(site.running())] == [["2"], ["0"]]


def test_a_job_that_strays_keeps_the_gpu_from_other_users(site):
    site.worker(cpu=4, gpus=1)
    site.submit("stray", user="bob")
    report(site, GpuStatus("0", outsiders=(Outsider(7, "python", "dibs", None, site.attempt("stray").key),)))
    site.submit("ada's", gpu=1)
    assert "by job 1, which was not granted it" in site.why("ada's").reasons[0]
    site.submit("bob's", user="bob", gpu=1)
    assert site.running() == {"stray", "bob's"}


@pytest.mark.parametrize("others", [0, 20])
@pytest.mark.parametrize("trouble", [lost(1), used(1, "eve")])
def test_an_earmark_leaves_a_worker_whose_gpu_is_closed(site, trouble, others):
    for name, limit in (("w", "1h"), ("x", "2h")):
        site.worker(name, cpu=4, gpus=2)
        site.submit(f"on {name}", gpu=1, time=limit, require=[f"name={name}"])
    for number in range(others):
        site.worker(f"cpu{number}", cpu=1)
    site.submit("wide", gpu=2, user="bob")
    report(site, trouble)
    assert [worker.name for worker in site.core.earmarks] == ["x"]
    site.finish("on w")
    site.submit("small", gpu=1, tasks=2)
    assert site.where() == {"on x": "x", "small.0": "w"}
    site.finish("on x")
    assert site.where()["wide"] == "x"


def test_a_job_that_needs_a_failed_gpu_is_accepted_and_blocks_nobody(site):
    site.worker(cpu=4, gpus=2)
    assert report(site, lost(0)) == [("gpu.suspend", "w:0")]
    site.submit("wide", gpu=2)
    site.submit("small", gpu=1, user="bob", preemptible=True, priority=-1)
    assert (site.running(), site.told_to_stop()) == ({"small"}, set())
    assert site.why("wide").reasons[0] == "GPU 0 of w is lost, and is set aside."
    assert report(site) == [("gpu.resume", "w:0")]
    assert site.told_to_stop() == {"small"}


@pytest.mark.parametrize(("gpus", "actions"), [((lost(0),), []), ((), ["gpu.resume"])])
def test_a_restart_records_only_the_faults_that_have_changed(site, gpus, actions):
    site.worker(cpu=4, gpus=2)
    sent = site.core.fleet.workers["w"].machine
    status = Status(gpus=(lost(0),))
    stored = site.apply(events.Reported("w", Report(site.now, status=status))).changes.machines["w"]
    site.core = Scheduler(site.now, site.policy, site.bound, Snapshot([], [], [stored], [], []))
    effects = site.apply(events.Joined(sent, Report(site.now, status=Status(gpus=gpus))))
    assert [entry.action for entry in effects.changes.audit if entry.action.startswith("gpu.")] == actions


def test_the_attempt_on_a_failed_gpu_is_stopped_and_runs_again_at_no_cost(site):
    site.worker(cpu=4, gpus=3)
    site.submit("hit", gpu=1, lost_retries=0)
    site.submit("spared", gpu=1)
    report(site, lost(0), GpuStatus("1", "has a driver that does not answer"))
    first = site.attempt("hit")
    assert site.told_to_stop() == {"hit"}
    site.finish("hit")
    assert (first.outcome.reason, first.outcome.detail) == (Reason.LOST, "GPU 0 of w is lost")
    task = site.task_range("hit")
    assert (site.devices("hit"), task.failures, task.losses) == (["2"], 0, 0)


@pytest.mark.parametrize(
    ("gpu", "reason", "state"),
    [
        (0, Reason.EXIT, "queued"),
        (0, Reason.TIMEOUT, "failed"),
        (0, None, "succeeded"),
        (1, Reason.EXIT, "failed"),
    ],
)
def test_a_failure_is_excused_only_if_its_own_gpu_may_have_caused_it(site, gpu, reason, state):
    site.worker(cpu=4, gpus=2)
    site.submit("job", device=0)
    result = Result(site.live.popitem()[0], site.now, Outcome(site.now, reason))
    report(site, lost(gpu), results=[result])
    assert site.state("job") == state


def test_a_cancel_wins_over_a_failed_gpu(site):
    site.worker(cpu=4, gpus=2)
    site.submit("job", gpu=1)
    report(site, lost(0))
    site.cancel("job")
    site.finish("job")
    assert site.state("job") == "cancelled"


def test_all_ranks_run_again_when_the_gpu_of_one_fails(site):
    for name in "wx":
        site.worker(name, cpu=4, gpus=2)
    site.submit("job", gpu=1, nodes=2, lost_retries=0)
    report(site, lost(0))
    site.finish("job.1", reason=Reason.EXIT)
    site.finish("job.0")
    assert site.devices("job.0") == ["1"]


def booked(site, name):
    return device_ids(site.claims[name].grant)


def test_a_booking_leaves_a_failed_gpu_at_once_and_a_busy_one_when_it_is_due(site):
    site.worker(cpu=4, gpus=3)
    site.book("booking", "1h", "1h", gpu=1)
    report(site, lost(0))
    assert booked(site, "booking") == ["1"]
    assert site.notices[-1] == ("ada", "booking 1: GPU 0 of w is lost, so it was moved to GPU 1 of w")
    report(site, lost(0), used(1, "bob"))
    assert booked(site, "booking") == ["1"]
    site.pass_time("1h")
    assert (booked(site, "booking"), site.claims["booking"].state) == (["2"], "active")


def test_a_booking_that_cannot_move_opens_and_its_owner_is_told(site):
    site.worker(cpu=4, gpus=1)
    report(site, used(0, "bob"))
    assert "GPU 0 of w is in use outside dibs" in site.check("0s", "1h", gpu=1).cause
    site.book("booking", "1h", "1h", gpu=1)
    site.submit("job", gpu=1, inside="booking")
    site.pass_time("1h")
    assert site.claims["booking"].state == "active" and "in use outside dibs" in site.notices[-1][1]
    assert site.why("job").short == "GPU in use outside dibs"
    report(site)
    assert site.running() == {"job"} and site.notices[-1][1].endswith("its GPUs can be used again")


@pytest.mark.parametrize("account", ["ada", None])
def test_the_holder_of_a_lease_may_use_its_gpu_by_hand(site, account):
    site.worker(cpu=4, gpus=1)
    site.lease("lease", gpu=1)
    report(site, used(0, account))
    site.submit("job", gpu=1, inside="lease")
    assert (site.running(), site.notices) == ({"job"}, [])


def test_a_failed_gpu_does_not_count_towards_a_guarantee(site):
    site.worker(cpu=8, gpus=3)
    site.group("vision", "bob", guarantee={"gpu": 1})
    report(site, lost(0))
    site.submit("firm", gpu=1, tasks=3)
    assert site.running() == {"firm.0"}


@pytest.mark.parametrize("seed", range(by_tier(check=3, test=5, soak=100)))
def test_no_closed_gpu_is_handed_out_and_every_job_ends_once_all_are_open(site, seed):
    draw, users, reported = random.Random(seed), ["ada", "bob", "cy"], {"w": {}, "x": {}}
    for name in reported:
        site.worker(name, cpu=6, gpus=3)
    for step in range(60):
        before, worker, user = set(site.live), draw.choice("wx"), draw.choice(users)
        if (dice := draw.random()) < 0.4:
            limit = draw.choice(["10m", "1h"])
            site.submit(
                f"job{step}", user=user, gpu=draw.choice([0.5, 1, 3]), time=limit, preemptible=dice < 0.1
            )
        elif dice < 0.5:
            site.book(f"booking{step}", draw.choice(["0s", "30m"]), "1h", user=user, gpu=1)
        elif dice < 0.75:
            troubles = [draw.choice([lost(gpu), used(gpu, user)]) for gpu in range(3) if draw.random() < 0.3]
            reported[worker] = {one.id: None if one.fault else user for one in troubles}
            report(site, *troubles, worker=worker)
        else:
            site.pass_time("10m")
        for key in site.live.keys() - before:
            attempt, its_user = site.live[key], site.task_range(site.names[key[0]]).spec.user
            assert all(
                reported[attempt.worker].get(one, its_user) == its_user for one in device_ids(attempt.grant)
            )
    for name in reported:
        report(site, worker=name)
    site.pass_time("2d")
    assert {site.state(name) for name in site.jobs} == {"succeeded"}

"""`idle_gpu_after`: who is warned of idle GPUs, and who is ended for waiting work."""

import pytest

from dibs.core import events
from dibs.model.protocol.worker_messages import GpuStatus, Notice, Report, Status
from dibs.model.states import ClaimState, Reason, State
from tests.support.fake_site import FakeSite, ms


class IdleSite(FakeSite):
    def __init__(self, policy="default", after="30m", **settings):
        super().__init__(policy, idle_gpu_ms=after and ms(after), **settings)

    def report(self, idle_for, *names):
        """Reports these tasks and claims as idle, and returns the tasks that are warned on a terminal."""
        holders = [
            (one.worker, (one.id, 0, 0))
            if (one := self.claims.get(name))
            else ((a := self.attempt(name)).worker, a.key)
            for name in names
        ]
        self.apply(events.GpusIdle([(*holder, ms(idle_for)) for holder in holders]))
        return {self._name(order.key) for order in self.orders if isinstance(order, Notice)}

    def stay_idle(self, *names):
        """Reports them until their notice has run out, and returns the tasks that were told to stop."""
        self.report("30m", *names)
        self.advance("5m")
        self.report("35m", *names)
        return self.told_to_stop()


@pytest.fixture
def site():
    site = IdleSite()
    site.worker(cpu=8, gpus=2)
    return site


def test_an_idle_job_is_warned_once_and_ended_only_when_work_waits_and_its_notice_has_run_out(site):
    site.submit("idle", gpu=2, retries=3)
    assert not site.report("29m", "idle")
    assert site.report("30m", "idle") == {"idle"}
    assert site.notices == [
        (
            "ada",
            "job 1: its GPUs have been idle for 30m, so it will be ended if other work waits for them, "
            "in 5m at the earliest",
        )
    ]
    site.advance("1h")
    assert not site.report("90m", "idle") and not site.told_to_stop()
    site.submit("next", user="bob", gpu=1)
    assert "The GPUs of job 1 have been idle for 1h30m" in " ".join(site.why("next").reasons)
    assert not site.told_to_stop()  # Only a report shows that the GPUs are still idle.
    site.report("91m", "idle")
    site.finish("idle")
    assert (site.state("idle"), site.reason("idle"), site.running()) == (State.FAILED, Reason.IDLE, {"next"})
    assert len(site.notices) == 1


def test_a_job_that_has_long_been_idle_still_gets_its_notice(site):
    site.submit("idle", gpu=2)
    site.submit("next", gpu=1)
    site.report("9h", "idle")
    site.advance("299s")
    site.report("10h", "idle")
    assert not site.told_to_stop()
    site.advance("1s")
    site.report("10h", "idle")
    assert site.told_to_stop() == {"idle"}


@pytest.mark.parametrize("missing_from_a_report", [True, False])
def test_work_or_silence_voids_a_warning(site, missing_from_a_report):
    site.submit("bursts", gpu=2)
    site.submit("next", gpu=1)
    site.report("40m", "bursts")
    if missing_from_a_report:
        site.report("0s")
    site.advance("1h")
    assert site.report("45m" if missing_from_a_report else "30m", "bursts") == {"bursts"}
    assert not site.told_to_stop()


def test_nothing_happens_without_the_setting():
    site = IdleSite(after=None)
    site.worker(cpu=8, gpus=1)
    site.submit("idle", gpu=1)
    site.submit("next", gpu=1)
    assert not site.stay_idle("idle") and not site.notices


def test_only_as_many_are_ended_as_the_waiting_task_needs(site):
    site.submit("a", gpu=1, grace="1h")
    site.submit("b", gpu=1, grace="1h")
    site.submit("one", user="bob", gpu=1)
    assert len(site.stay_idle("a", "b")) == 1
    site.report("36m", "a", "b")
    assert len(site.told_to_stop()) == 1  # The task starts once the first has gone.
    site.submit("another", user="eve", gpu=1)
    site.report("37m", "a", "b")
    assert site.told_to_stop() == {"a", "b"}


def test_several_are_ended_together_or_not_at_all(site):
    site.submit("a", gpu=1)
    site.submit("b", gpu=1)
    site.submit("wide", gpu=2)
    site.submit("behind", gpu=1)  # The earmark for the wide job would keep this one from the GPU.
    assert not site.stay_idle("a")
    assert site.stay_idle("a", "b") == {"a", "b"}


@pytest.mark.parametrize(
    "obstacle",
    ["held", "dependency", "quota", "other worker", "drained", "booking", "no gpu", "only cpus", "pool"],
)
def test_work_that_would_not_start_on_those_gpus_ends_nobody(obstacle):
    site = IdleSite(pools=(("licence", 1),))
    site.worker(cpu=8, gpus=2)
    site.worker("other", cpu=1, gpus=1)
    site.submit("busy", user="bob", gpu=1, require=["name=other"], resource={"licence": 1})
    site.submit("idle", cpu=8, gpu=1 if obstacle == "only cpus" else 2, time="2h")
    needs = {
        "dependency": {"after": "busy"},
        "other worker": {"require": ["name=other"]},
        "booking": {"time": "5h"},
        "no gpu": {"gpu": 0},
        "pool": {"resource": {"licence": 1}},
    }
    site.submit("next", **{"user": "bob", "gpu": 1} | needs.get(obstacle, {}))
    if obstacle == "held":
        site.hold("next")
    elif obstacle == "quota":
        site.quota("bob", gpu=1)
    elif obstacle == "drained":
        site.apply(events.Drain("w"))
    elif obstacle == "booking":
        assert site.book("soon", "2h", "1h", user="eve", gpu=2, priority=1)
    assert not site.stay_idle("idle")


def test_a_share_of_a_gpu_is_ended_only_if_that_makes_enough_room():
    site = IdleSite()
    site.worker(cpu=8, gpus=1)
    site.submit("idle", gpu=0.5)
    site.submit("busy", gpu=0.5)
    site.submit("whole", user="bob", gpu=1)
    assert not site.stay_idle("idle")
    site.cancel("whole")
    site.submit("half", user="bob", gpu=0.5)
    assert site.stay_idle("idle") == {"idle"}


def test_an_arrays_tasks_are_not_ended_for_each_other_and_its_owner_is_told_once(site):
    site.submit("sweep", tasks=9, gpu=1)
    assert site.report("30m", "sweep.0", "sweep.1") == {"sweep.0", "sweep.1"}
    assert not site.stay_idle("sweep.0", "sweep.1") and len(site.notices) == 1
    site.submit("other", user="bob", gpu=1)
    (ended,) = site.stay_idle("sweep.0", "sweep.1")
    site.finish(ended)
    assert "other" in site.running()


def test_a_job_on_several_workers_is_idle_only_if_every_rank_is(site):
    site.worker("w2", cpu=8, gpus=2)
    site.submit("ring", nodes=2, gpu=2, retries=1)
    site.submit("next", user="bob", gpu=1)
    assert not site.stay_idle("ring.0") and not site.notices
    assert site.stay_idle("ring.0", "ring.1") == {"ring.0", "ring.1"}
    site.finish("ring.0", "ring.1")
    assert (site.state("ring"), site.reason("ring.0")) == (State.FAILED, Reason.IDLE)


def test_a_job_that_waits_for_several_workers_ends_nobody_unless_it_gets_them_all(site):
    site.worker("w2", cpu=8, gpus=2)
    site.worker("w3", cpu=8, gpus=2)
    site.submit("a", gpu=2)
    site.submit("b", gpu=2)
    site.submit("ring", user="bob", nodes=3, gpu=2)
    assert not site.stay_idle("a")
    assert site.stay_idle("a", "b") == {"a", "b"}


def test_a_lease_is_ended_as_a_whole_and_a_job_that_starts_in_it_counts_as_use(site):
    site.lease("desk", ttl="10h", gpu=2, cpu=2)
    site.lease("waiting", ttl="10h", wait=True, user="bob", gpu=1)
    site.advance("1h")
    site.submit("shell", inside="desk", gpu=2, grace="1m")
    assert not site.stay_idle("desk", "shell") and not site.notices
    site.advance("30m")
    assert not site.stay_idle("shell")
    assert site.report("2h", "desk", "shell") == {"shell"}
    site.advance("5m")
    site.report("3h", "desk", "shell")
    site.finish("shell")
    desk = site.claims["desk"]
    assert (desk.state, desk.reason, site.reason("shell")) == (ClaimState.EXPIRED, Reason.IDLE, Reason.IDLE)
    assert site.claims["waiting"].state is ClaimState.ACTIVE


def test_a_booking_and_the_jobs_inside_it_are_left_alone(site):
    site.book("mine", "0s", "5h", gpu=2)
    site.submit("inside", inside="mine", gpu=2)
    site.submit("next", user="bob", gpu=1)
    assert not site.stay_idle("mine", "inside") and not site.notices


def test_a_service_goes_back_to_the_queue(site):
    site.submit("serve", gpu=2, service=True)
    site.submit("next", user="bob", gpu=1)
    site.finish(*site.stay_idle("serve"))
    site.advance("1m")
    assert (site.running(), site.state("serve")) == ({"next"}, State.QUEUED)


def test_without_backfill_only_the_first_in_the_queue_counts():
    site = IdleSite("fifo")
    site.worker(cpu=8, gpus=1)
    site.submit("idle", gpu=1)
    site.submit("busy", cpu=4)
    site.submit("first", cpu=8)
    site.submit("second", gpu=1)
    assert not site.stay_idle("idle")


def test_why_names_an_idle_holder_although_another_gpu_is_set_aside(site):
    site.submit("idle", gpu=1)
    site.apply(events.Reported("w", Report(site.now, status=Status(gpus=(GpuStatus("1", "is lost"),)))))
    site.report("30m", "idle")
    site.submit("next", user="bob", gpu=1)
    assert "The GPUs of job 1 have been idle for 30m" in " ".join(site.why("next").reasons)

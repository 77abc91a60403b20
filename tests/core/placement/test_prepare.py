import pytest

from dibs.core import events
from dibs.model.states import Reason
from dibs.model.text.units import parse_size
from tests.support.fake_site import FakeSite

P1 = {"cpu": 1, "mem": "56GiB", "mem_peak": "64GiB"}
P2 = {"cpu": "all", "gpu": 1, "mem": "32GiB"}


@pytest.fixture
def sealer(site):
    site.worker(cpu=32, mem="128GiB", gpus=1, machine={"swap_bytes": parse_size("200GiB")})
    return site


@pytest.mark.parametrize("needs", [P1, {"mem": "30GiB", "mem_peak": "150GiB"}])
def test_memory_must_fit_in_ram_and_peaks_in_ram_and_swap(sealer, needs):
    sealer.submit("job", tasks=4, **needs)
    assert sealer.running() == {"job.0", "job.1"}
    assert "of memory" in sealer.why("job.2").reasons[0]


def test_a_job_without_a_peak_counts_against_the_peaks_too(sealer):
    sealer.submit("swelling", mem="1GiB", mem_peak="300GiB")
    sealer.submit("plain", mem="29GiB")
    assert sealer.running() == {"swelling"}


@pytest.mark.parametrize(("first", "second"), [(P1, P2), (P2, P1)])
def test_a_job_that_needs_every_cpu_runs_alone(sealer, first, second):
    sealer.submit("first", **first)
    sealer.submit("second", **second)
    assert sealer.running() == {"first"}
    sealer.finish("first")
    assert sealer.running() == {"second"}


def test_a_kind_has_a_cap_on_each_worker_and_a_worker_may_accept_only_some():
    site = FakeSite(kind_caps=(("kind:seal", 2),))
    site.worker("any", cpu=8)
    site.worker("picky", cpu=8, machine={"kinds": ("seal",)})
    site.submit("seal", tasks=9, kind="seal", capped=True)
    site.submit("plain", tasks=9)
    assert sorted(site.where().values()) == ["any"] * 8 + ["picky"] * 2
    assert "places for seal jobs" in " ".join(site.why("seal.4").reasons)


@pytest.fixture
def one_slot(site):
    site.worker(cpu=1, machine={"prepare_slots": 2})
    return site


def test_the_next_tasks_prepare_while_one_runs_and_no_more(one_slot):
    one_slot.submit("job", tasks=9, prepares=True)
    assert (set(one_slot.preparing()), one_slot.state("job")) == ({"job.0", "job.1"}, "preparing")
    one_slot.prepare("job.0", "job.1", "job.2")
    assert (one_slot.running(), one_slot.preparing()) == ({"job.0"}, {})
    one_slot.finish("job.0")
    assert (one_slot.running(), set(one_slot.preparing())) == ({"job.1"}, {"job.3"})
    assert one_slot.attempt("job.1").number == 1


def test_a_task_that_prepares_holds_no_room(one_slot):
    one_slot.submit("slow", prepares=True)
    one_slot.submit("plain")
    assert one_slot.running() == {"plain"}


def test_a_failed_prepare_never_runs_and_may_be_retried(one_slot):
    one_slot.submit("job", prepares=True, retries=1)
    one_slot.prepare("job", reason=Reason.PREPARE)
    one_slot.prepare("job", reason=Reason.PREPARE)
    assert (one_slot.reason("job"), one_slot.started, len(one_slot.attempts)) == ("prepare", [], 2)


@pytest.mark.parametrize("prepares", [False, True])
def test_urgent_work_behind_a_full_window_runs_next(one_slot, prepares):
    one_slot.submit("job", tasks=9, prepares=True)
    one_slot.prepare("job.0", "job.1")
    one_slot.submit("urgent", priority=1, prepares=prepares)
    one_slot.prepare(*one_slot.told_to_stop())
    one_slot.finish("job.0")
    one_slot.prepare(*["urgent"] * prepares)
    assert one_slot.running() == {"urgent"}


def test_an_idle_worker_takes_over_what_waits_in_a_window(one_slot):
    one_slot.submit("job", tasks=2, prepares=True)
    one_slot.prepare("job.0", "job.1")
    one_slot.worker("idle", cpu=1)
    assert one_slot.preparing() == {"job.1": "idle"}


@pytest.mark.parametrize("event", [events.Lost, events.Remove])
def test_a_window_returns_at_no_cost_when_its_worker_goes(one_slot, event):
    one_slot.submit("busy")
    one_slot.submit("job", tasks=2, prepares=True, lost_retries=0)
    one_slot.prepare("job.0")
    one_slot.lose("w", event)
    one_slot.worker("next", cpu=3)
    one_slot.prepare("job.0", "job.1")
    assert [one_slot.attempt(name).number for name in ("job.0", "job.1")] == [1, 1]


def test_cancelling_waits_for_the_prepare_step_to_stop_and_discards_what_is_ready(one_slot):
    one_slot.submit("busy")
    one_slot.submit("job", tasks=2, prepares=True)
    one_slot.prepare("job.0")
    one_slot.cancel("job")
    assert (one_slot.state("job.0"), one_slot.state("job.1")) == ("cancelled", "preparing")
    one_slot.prepare("job.1")
    assert (one_slot.state("job"), one_slot.staged) == ("cancelled", {})


def test_one_users_backlog_does_not_keep_another_out_of_the_window(one_slot):
    one_slot.submit("many", tasks=100, prepares=True)
    one_slot.prepare("many.0", "many.1", "many.2")
    one_slot.submit("one", user="bob", prepares=True)
    one_slot.advance("1m")
    one_slot.prepare("one")
    one_slot.finish("many.0")
    assert one_slot.running() == {"one"}


def test_windows_count_against_max_running(site):
    site.worker(cpu=8)
    site.submit("job", tasks=9, prepares=True, max_running=2)
    site.prepare("job.0")
    assert set(site.preparing()) == {"job.1"}


def test_the_worker_that_holds_the_inputs_is_preferred_while_it_has_room(site):
    site.worker("a", cpu=2)
    site.worker("b", cpu=2)
    site.submit("first", prepares=True, inputs=((7, 100),), require=["name=b"])
    site.prepare("first")
    site.submit("second", prepares=True, inputs=((7, 100),))
    site.submit("third", prepares=True, inputs=((7, 100),))
    assert site.preparing() == {"second": "b", "third": "a"}


def test_a_small_part_of_the_inputs_does_not_outweigh_load(site):
    site.worker("a", cpu=2)
    site.worker("b", cpu=2)
    site.submit("first", prepares=True, inputs=((7, 1),), require=["name=b"])
    site.prepare("first")
    site.submit("second", prepares=True, inputs=((7, 1), (8, 100)))
    assert site.preparing() == {"second": "a"}


@pytest.mark.parametrize("service", [False, True])
def test_a_queue_timeout_stands_still_while_a_task_prepares_and_then_goes_on(one_slot, service):
    one_slot.submit("busy")
    one_slot.submit("job", prepares=True, queue_timeout="1m", service=service)
    one_slot.advance("1h")
    one_slot.prepare("job")
    one_slot.advance("59s")
    assert one_slot.state("job") == "queued"
    one_slot.advance("1s")
    assert (one_slot.reason("job"), one_slot.staged) == ("queue-timeout", {})


def test_a_queue_timeout_outlasts_the_worker_on_which_a_task_was_preparing(one_slot):
    one_slot.submit("job", prepares=True, queue_timeout="1m")
    one_slot.lose("w")
    one_slot.advance("1m")
    assert one_slot.reason("job") == "queue-timeout"


@pytest.mark.parametrize(("stopping", "state"), [(True, "queued"), (False, "preparing")])
def test_a_window_returns_when_its_worker_stops_but_not_when_only_its_session_ends(one_slot, stopping, state):
    one_slot.submit("job", prepares=True)
    one_slot.apply(events.Left("w", stopping))
    assert one_slot.state("job") == state

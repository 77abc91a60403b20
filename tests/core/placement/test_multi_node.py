import pytest

from dibs.model.errors import InvalidError
from dibs.model.states import Reason


@pytest.fixture(params=[0, 40])
def site(site, request):
    for number in range(request.param):
        site.worker(f"tiny{number}", cpu="1m")
    for name in "abc":
        site.worker(name, cpu=2)
    return site


def test_ranks_start_together_on_different_workers(site):
    site.submit("busy", tasks=2, cpu=2)
    site.submit("gang", nodes=2)
    assert site.running() == {"busy.0", "busy.1"}
    assert "2 workers at once; 1 have" in site.why("gang").reasons[0]
    site.finish("busy.0")
    assert site.where() == {"busy.1": "b", "gang.0": "a", "gang.1": "c"}
    assert [machine.name for machine in site.orders[0].ranks] == ["a", "c"]


def test_more_nodes_than_workers_is_refused(site):
    with pytest.raises(InvalidError, match="needs 4 workers, and only 3"):
        site.submit("gang", nodes=4)


def test_it_succeeds_only_when_every_rank_has(site):
    site.submit("gang", nodes=2)
    site.submit("next", after="gang")
    site.finish("gang.0")
    assert (site.state("gang"), site.told_to_stop()) == ("running", set())
    site.finish("gang.1")
    assert (site.state("gang"), site.running()) == ("succeeded", {"next"})


def test_a_failed_rank_stops_the_others_and_all_retry_together(site):
    site.submit("gang", nodes=3, retries=1)
    site.finish("gang.0")
    site.finish("gang.1", reason=Reason.EXIT)
    assert site.running() == site.told_to_stop() == {"gang.2"}
    site.finish("gang.2")
    assert [site.attempt(f"gang.{rank}").number for rank in range(3)] == [2, 2, 2]
    site.finish("gang.2", reason=Reason.MEMORY)
    site.finish("gang.0", "gang.1")
    assert site.jobs["gang"].failed == 3
    assert (site.reason("gang.0"), site.task_range("gang.0").outcome.detail) == ("memory", "rank 2")


def test_a_rank_that_fails_for_a_lost_peer_costs_a_lost_retry_alone(site):
    site.submit("gang", nodes=2)
    site.finish("gang.1", reason=Reason.EXIT)
    site.lose("a")
    assert site.where() == {"gang.0": "b", "gang.1": "c"}


def test_cancelling_one_rank_cancels_all(site):
    site.submit("gang", nodes=3)
    site.finish("gang.0")
    site.cancel("gang.1")
    site.finish("gang.1", "gang.2")
    assert site.jobs["gang"].cancelled == 3


def test_a_stream_of_small_tasks_cannot_starve_it(site):
    site.submit("early", tasks=6)
    site.submit("gang", nodes=3, cpu=2)
    site.submit("late", tasks=100)
    site.finish(*(f"early.{number}" for number in range(6)))
    assert site.running() == {"gang.0", "gang.1", "gang.2"}


def test_a_short_task_uses_a_worker_that_waits_for_the_others(site):
    site.submit("long", cpu=2, time="1h")
    site.submit("gang", nodes=3, cpu=2)
    site.submit("short", time="30m")
    site.submit("slow", time="2h")
    assert site.running() == {"long", "short"}
    assert site.why("gang").estimated_start == site.now + 3_600_000


def test_it_preempts_only_if_every_rank_can_then_start(site):
    site.submit("firm", cpu=2)
    site.submit("spare", tasks=2, cpu=2, preemptible=True)
    site.submit("gang", nodes=3, cpu=2, priority=1)
    assert not site.told_to_stop()
    site.finish("firm")
    site.finish(*site.told_to_stop())
    assert site.running() == {"gang.0", "gang.1", "gang.2"}


def test_a_quota_counts_every_rank(site):
    site.quota("ada", cpu=2)
    with pytest.raises(InvalidError, match="needs 3 CPUs"):
        site.submit("wide", nodes=3)
    site.submit("one")
    site.submit("gang", nodes=2)
    assert site.running() == {"one"}


def test_ranks_stay_together_when_one_yields_to_a_booking(site):
    site.book("booked", "1h", "1h", cpu=2, require=["name=a"])
    site.submit("gang", nodes=3, cpu=2)
    site.pass_time("3h")
    assert [site.attempt(f"gang.{rank}").number for rank in range(3)] == [2, 2, 2]

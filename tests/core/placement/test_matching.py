import pytest

from dibs.model.errors import InvalidError
from dibs.model.policy import Strategy
from dibs.model.protocol.worker_messages import CannotRunHere
from tests.support.fake_site import FakeSite


def pad(site, workers):
    """Past a few workers the fleet is searched by its arrays, which must give the same answers."""
    for number in range(workers):
        site.worker(f"tiny{number}", cpu="1m")


fleet_sizes = pytest.mark.parametrize("others", [0, 40])


@fleet_sizes
@pytest.mark.parametrize(
    ("condition", "workers"),
    [
        ("zone=b", "b"),
        ("zone == b", "b"),
        ("zone!=a", "bc"),
        ("zone in a, b", "ab"),
        ("zone", "ab"),
        ("cuda>=12", "b"),
        ("cuda<=11.8", "a"),
        ("gpu_mem>=40GiB", "c"),
        ("name in a,c", "ac"),
    ],
)
def test_a_condition_picks_its_workers(site, others, condition, workers):
    pad(site, others)
    site.worker("a", cpu=1, labels={"zone": "a", "cuda": "11.8", "gpu_mem": "24GiB"})
    site.worker("b", cpu=1, labels={"zone": "b", "cuda": "12", "gpu_mem": "lots"})
    site.worker("c", cpu=1, labels={"gpu_mem": "80GiB"})
    site.submit("job", tasks=3, require=[condition])
    assert sorted(site.where().values()) == list(workers)


def test_a_job_waits_for_a_worker_with_its_label(site):
    site.worker("w1", cpu=1, labels={"k": "2"})
    with pytest.raises(InvalidError, match=r"no worker has k=1.*k is 2"):
        site.submit("job", require=["k=1"])
    site.submit("job", require=["k=1"], wait_for_worker=True)
    assert not site.running()
    site.worker("w2", cpu=1, labels={"k": "1"})
    assert site.where() == {"job": "w2"}


@pytest.mark.parametrize("option", [{"require": ["zoen=a"]}, {"require": ["zoen!=a"]}, {"prefer": ["zoen"]}])
def test_a_key_that_no_worker_has_is_refused_with_the_nearest(site, option):
    site.worker(cpu=1, labels={"zone": "a"})
    with pytest.raises(InvalidError, match=r"label 'zoen'.*did you mean 'zone'"):
        site.submit("job", **option)


def test_a_job_too_wide_for_one_worker_is_told_of_nodes(site):
    site.worker("a", cpu=1, gpus=2)
    site.worker("b", cpu=1, gpus=2)
    with pytest.raises(InvalidError, match="--nodes 2 --gpu 2"):
        site.submit("job", gpu=4)


@fleet_sizes
def test_a_preference_is_followed_where_there_is_room_and_never_waited_for(site, others):
    pad(site, others)
    site.worker("plain", cpu=2)
    site.worker("fast", cpu=2, labels={"ssd": "yes"})
    site.submit("job", tasks=3, prefer=["ssd"])
    assert site.where() == {"job.0": "fast", "job.1": "fast", "job.2": "plain"}


@fleet_sizes
@pytest.mark.parametrize(
    ("strategy", "order"),
    [("spread", "abab"), ("pack", "aaaa"), ("least-recent", "abca"), ("most-recent", "aaaa")],
)
def test_the_strategy_chooses_among_workers_with_room(strategy, order, others):
    site = FakeSite(strategy=Strategy(strategy))
    pad(site, others)
    for name in "ab" if strategy in ("spread", "pack") else "abc":
        site.worker(name, cpu=4)
    chosen = ""
    for number in range(4):
        site.submit(f"j{number}")
        chosen += site.where()[f"j{number}"]
        if "recent" in strategy:
            site.finish(f"j{number}")
    assert chosen == order


@fleet_sizes
def test_a_worker_runs_only_the_people_it_serves(site, others):
    pad(site, others)
    site.worker("w", cpu=2, users=("ada",))
    site.submit("bobs", user="bob")
    site.submit("adas", user="ada")
    assert site.running() == {"adas"}
    assert "dibs worker attach on w" in site.why("bobs").hints[0]


def test_a_worker_that_lacks_the_folder_costs_nothing_until_all_have_declined(site):
    site.worker("a", cpu=1)
    site.worker("b", cpu=1)
    site.submit("job")
    site.turn_away("job", unfit=[CannotRunHere((1, 0, 1), "no folder", True)])
    assert (site.where(), site.attempt("job").number) == ({"job": "b"}, 1)
    site.turn_away("job", unfit=[CannotRunHere((1, 0, 1), "no folder", True)])
    assert (site.reason("job"), site.task_range("job").outcome.detail) == ("spawn", "no folder")


def test_an_array_is_declined_once_and_not_task_by_task(site):
    site.worker("a", cpu=1)
    site.worker("b", cpu=1)
    site.submit("job", tasks=100)
    site.turn_away("job.0", unfit=[CannotRunHere((1, 0, 1), "no folder", True)])
    assert site.where() == {"job.1": "b"}


def licensed(count):
    site = FakeSite(pools=(("licence", count),))
    site.worker("a", cpu=4)
    site.worker("b", cpu=4)
    return site


def test_a_pool_is_shared_by_all_workers():
    site = licensed(2)
    site.submit("job", tasks=4, resource={"licence": 1})
    site.submit("other")
    assert site.running() == {"job.0", "job.1", "other"}
    assert "the site has 0 free" in site.why("job.2").reasons[0]
    site.finish("job.1")
    assert site.running() == {"job.0", "job.2", "other"}
    with pytest.raises(InvalidError, match="3 licence, and the site has 2"):
        site.submit("greedy", resource={"licence": 3})


def test_a_licence_freed_on_one_worker_starts_a_task_on_another():
    site = licensed(1)
    site.submit("first", resource={"licence": 1}, require=["name=a"])
    site.submit("second", resource={"licence": 1}, require=["name=b"])
    site.finish("first")
    assert site.where() == {"second": "b"}


def test_a_stream_of_small_tasks_cannot_starve_one_that_needs_the_whole_pool():
    site = licensed(2)
    site.submit("early", tasks=2, resource={"licence": 1})
    site.submit("wide", resource={"licence": 2})
    site.submit("late", tasks=100, resource={"licence": 1})
    site.finish("early.0", "early.1")
    assert site.running() == {"wide"}


def test_a_lease_holds_a_licence_for_the_jobs_inside_it():
    site = licensed(1)
    site.lease("held", resource={"licence": 1})
    site.submit("outside", resource={"licence": 1})
    site.submit("inside", resource={"licence": 1}, inside="held")
    assert site.running() == {"inside"} and not site.offers(resource={"licence": 1})

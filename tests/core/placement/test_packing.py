"""Placement on a site with GPUs, which strands as little of their capacity as it can."""

import random

import pytest

from dibs.core.workers.gpu_demand import GpuDemand
from dibs.model.policy import Policy, Strategy
from dibs.model.records import WorkerInfo
from dibs.model.resources import Device, Needs, parse_shape
from dibs.sim.replay import replay
from dibs.sim.workload import Workload, arrival
from tests.support.fake_site import FakeSite


@pytest.fixture(params=[0, 20], ids=["few", "many"])
def site(request):
    """A site with enough other workers, or too few, for its searches to use the index."""
    site = FakeSite()
    for number in range(request.param):
        site.worker(f"other{number}", cpu=1, users=("nobody",))
    return site


def test_small_jobs_leave_a_large_worker_whole_before_any_large_job_was_seen(site):
    site.worker("a", cpu=64, gpus=8)
    site.worker("b", cpu=64, gpus=8)
    site.worker("small", cpu=16, gpus=2)
    site.submit("one", tasks=9, gpu=1, cpu=2)
    site.submit("half", tasks=2, gpu=0.5)
    site.submit("wide", gpu=8, cpu=32)
    assert len(site.running()) == 12


def test_jobs_without_gpus_are_spread_over_the_workers_that_have_none(site):
    site.worker("gpu", cpu=8, gpus=2)
    site.worker("a", cpu=8)
    site.worker("b", cpu=8)
    site.submit("job", tasks=4, cpu=4)
    assert list(site.where().values()) == ["a", "b", "a", "b"]
    site.submit("more", cpu=4)
    assert site.where()["more"] == "gpu"


@pytest.mark.parametrize(("seen", "chosen"), [(0.4, "emptier"), (0.6, "fuller")])
def test_a_share_goes_where_the_rest_suits_the_jobs_that_were_seen(site, seen, chosen):
    for name, taken in (("fuller", 0.5), ("emptier", 0.35)):
        site.worker(name, cpu=8, gpus=1)
        site.submit(f"on-{name}", gpu=taken, require=[f"name={name}"])
    for number in range(30):
        site.submit(f"seen{number}", gpu=seen)
        site.finish(f"seen{number}")
    site.submit("job", gpu=0.2)
    assert site.where()["job"] == chosen


def test_a_large_card_is_kept_for_the_jobs_that_need_it(site):
    site.worker("large", cpu=8, gpu_mem=["80GiB"])
    site.worker("small", cpu=8, gpu_mem=["24GiB"])
    site.submit("seen", gpu=1, gpu_mem="80GiB")
    site.finish("seen")
    site.submit("any", gpu=1)
    assert site.where() == {"any": "small"}


def test_preferences_and_a_chosen_placement_come_first(site):
    spread = FakeSite(strategy=Strategy.SPREAD)
    for one in (site, spread):
        one.worker("a", cpu=8, gpus=4)
        one.worker("b", cpu=8, gpus=4, labels={"ssd": "yes"})
        one.submit("job", tasks=2, gpu=1)
    site.submit("choosy", gpu=1, prefer=["ssd"])
    assert site.where() == {"job.0": "a", "job.1": "a", "choosy": "b"}
    assert spread.where() == {"job.0": "a", "job.1": "b"}


def test_a_job_that_prepares_is_packed_too(site):
    site.worker("a", cpu=8, gpus=4)
    site.worker("b", cpu=8, gpus=4)
    site.submit("first", gpu=1, require=["name=b"])
    site.submit("job", gpu=1, prepares=True)
    site.prepare("job")
    assert site.where()["job"] == "b"


def test_old_sizes_are_forgotten(site):
    site.worker(cpu=8, gpus=2)
    site.submit("old", gpu=1)
    site.submit("new", gpu=0.5)
    old, new = site.core.runs.by_range.values()
    demand = GpuDemand()
    for run in [old] * 10 + [new] * 4096:
        demand.note(run)
    assert [size.gpu for size in demand.forecast({})] == [500]


@pytest.mark.parametrize("seed", range(2))
def test_a_random_mix_fills_the_fleet_before_a_job_fails_to_fit(seed):
    dice = random.Random(seed)
    sizes = [(96, 8)] * 24 + [(104, 2)] * 16 + [(16, 2)] * 8
    machines = [
        WorkerInfo(f"w{number}", (("cpu", cpu * 1000),), tuple(Device(str(one)) for one in range(gpus)))
        for number, (cpu, gpus) in enumerate(sizes)
    ]
    mix = {(12, 1): 40, (4, 1): 15, (4, 0.5): 20, (2, 0.3): 8, (4, 0.7): 8, (16, 0): 8, (64, 8): 2}
    shapes = [
        parse_shape(Needs(cpu=cpu, gpu=gpu)) for cpu, gpu in dice.choices([*mix], [*mix.values()], k=330)
    ]
    jobs = [arrival(str(job), "ada", job * 10, 10**9, shape, None, 1) for job, shape in enumerate(shapes)]

    def share_in_use_at_the_first_failure(strategy):
        placed = {int(one.arrival.id) for one in replay(Workload(jobs, machines), Policy(strategy=strategy))}
        failed = min(set(range(len(jobs))) - placed)
        return sum(shape.gpu for shape in shapes[:failed]) / 240_000

    assert share_in_use_at_the_first_failure(Strategy.AUTO) > 0.9
    assert share_in_use_at_the_first_failure(Strategy.SPREAD) < 0.8

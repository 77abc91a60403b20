import pytest

from dibs.core import events
from dibs.core.workers.capacity import give, take
from dibs.model.errors import BusyError, InvalidError
from dibs.model.policy import QueueLimits
from dibs.model.protocol.worker_messages import Report, Status
from tests.support.fake_site import FakeSite, spec


def test_four_jobs_run_two_at_a_time(site):
    site.worker(cpu=2, mem="1GB")
    for name in "abcd":
        site.submit(name, cpu=1, mem="500MB")
    assert site.running() == {"a", "b"}
    site.finish("a", "b")
    assert site.running() == {"c", "d"}
    site.finish("c", "d")
    assert {site.state(name) for name in "abcd"} == {"succeeded"}


@pytest.mark.parametrize(
    ("size", "needs"),
    [
        ({"disk": "1GB"}, {"disk": "600MB"}),
        ({"mem": "1GB"}, {"mem": "600MB"}),
        ({"resource": {"licence": 3}}, {"resource": {"licence": 2}}),
    ],
)
def test_any_one_resource_can_be_the_bound(site, size, needs):
    site.worker(cpu=2, **size)
    site.submit("a", cpu=0.1, **needs)
    site.submit("b", cpu=0.1, **needs)
    assert site.running() == {"a"}
    site.finish("a")
    assert site.running() == {"b"}


@pytest.mark.parametrize(("given", "expected"), [((2, 3, 1), (3, 2, 1)), ((-2, -3, -1), (-1, -2, -3))])
def test_larger_priority_goes_first(site, given, expected):
    site.worker(cpu=1)
    site.submit("first")
    for priority in given:
        site.submit(str(priority), priority=priority)
    for _ in given:
        site.finish(*site.running())
    assert site.started == ["first", *map(str, expected)]


def test_equal_tasks_start_in_submit_order_whatever_else_differs(site):
    site.worker(cpu=1)
    for number in range(6):
        site.submit(str(number), retries=number % 2)
    for _ in range(5):
        site.finish(*site.running())
    assert site.started == list("012345")


def test_two_jobs_get_different_gpus(site):
    site.worker(cpu=4, gpus=2)
    site.submit("a", gpu=1)
    site.submit("b", gpu=1)
    assert sorted(site.devices("a") + site.devices("b")) == ["0", "1"]


@pytest.mark.parametrize(("workers", "jobs", "running"), [(2, 10, 10), (1, 9, 8)])
def test_fractions_of_a_gpu_are_fitted_per_device(site, workers, jobs, running):
    for number in range(workers):
        site.worker(f"w{number}", cpu=64, gpus=8)
    site.submit("a", tasks=jobs, gpu=0.6)
    assert len(site.running()) == running


def test_sharers_fill_one_gpu_and_leave_the_other_whole(site):
    site.worker(cpu=8, gpus=2, gpu_mem="24GiB")
    site.submit("third", tasks=3, gpu_mem="8GiB")
    site.submit("whole", gpu=1)
    site.submit("sliver", gpu_mem="1MiB")
    assert site.running() == {"third.0", "third.1", "third.2", "whole"}


def test_a_fraction_and_an_amount_of_memory_divide_the_same_gpu(site):
    site.worker(cpu=8, gpus=1, gpu_mem="24GiB")
    site.submit("half", gpu=0.5)
    site.submit("rest", gpu_mem="12GiB")
    site.submit("more", gpu=0.001)
    assert site.running() == {"half", "rest"}


@pytest.mark.parametrize("gpu", [1, 0.6])
def test_a_gpu_in_use_outside_is_handed_out_last(site, gpu):
    site.worker(cpu=8, gpus=3, foreign=("0",))
    site.submit("a", tasks=3, gpu=gpu)
    assert [site.devices(f"a.{n}") for n in range(3)] == [["1"], ["2"], ["0"]]


def test_a_tenth_of_a_cpu_taken_and_given_back_a_million_times_leaves_the_total(site):
    site.worker(cpu=2)
    worker = site.core.fleet.workers["w"]
    grant = worker.fit(spec(cpu=0.1).shape, worker.free)
    for _ in range(100_000):
        for change in (take, give):
            for _ in range(10):
                change(worker.free, grant)
    assert worker.free == worker.total
    site.submit("a", tasks=21, cpu=0.1)
    assert len(site.running()) == 20


@pytest.mark.parametrize(
    ("needs", "words"),
    [
        ({"gpu": 4}, r"needs 4 GPUs, and the most on one worker is 2 GPUs \(atlas\)"),
        ({"cpu": 64}, r"needs 64 CPUs, and the most on one worker is 32 CPUs \(brick\)"),
        ({"mem": "1TiB"}, r"1TiB of memory.*64GiB of memory \(atlas\)"),
        ({"gpu_mem": "80GiB"}, r"80GiB of GPU memory.*24GiB \(atlas\)"),
        ({"resource": {"licnce": 1}}, "no worker has any.*did you mean 'licence'"),
        ({"cpu": 32, "gpu": 1}, "no one worker has 32 CPUs and 1 GPU together"),
    ],
)
def test_a_job_larger_than_every_worker_is_refused(site, needs, words):
    site.worker("atlas", cpu=8, mem="64GiB", gpus=2, gpu_mem="24GiB")
    site.worker("brick", cpu=32, mem="8GiB", resource={"licence": 1})
    with pytest.raises(InvalidError, match=words):
        site.submit("a", **needs)
    assert not site.core.tasks.jobs


def test_a_job_that_waits_for_a_worker_blocks_nobody_and_runs_when_one_joins(site):
    site.worker("small", cpu=1)
    site.submit("big", cpu=4, wait_for_worker=True)
    site.submit("little")
    assert site.running() == {"little"}
    site.worker("large", cpu=4)
    assert site.attempt("big").worker == "large"


def test_a_full_queue_refuses_what_would_wait_and_takes_what_can_start():
    site = FakeSite(bound=QueueLimits(tasks=2))
    site.worker(cpu=4, gpus=1)
    site.submit("gpu", tasks=3, gpu=1)
    with pytest.raises(BusyError, match="the queue is full: 2 tasks wait"):
        site.submit("one more", gpu=1)
    with pytest.raises(BusyError):
        site.submit("too many", tasks=4)
    site.submit("cpu", tasks=3)
    assert site.running() == {"gpu.0", "cpu.0", "cpu.1", "cpu.2"}


def test_the_queue_can_be_bounded_by_resources():
    site = FakeSite(bound=QueueLimits(amounts=(("gpu", 2000),)))
    site.worker(cpu=1, gpus=1)
    site.submit("gpu", tasks=3, gpu=1)
    site.submit("cpu", tasks=100)
    with pytest.raises(BusyError, match="tasks wait for 2 GPUs"):
        site.submit("more", gpu=1)
    site.cancel("gpu.2")
    site.submit("more", gpu=1)
    assert site.state("more") == "queued"


def test_a_range_takes_what_is_free_up_to_its_most(site):
    site.worker(cpu=8, mem="16GiB", gpus=3)
    site.submit("a", cpu="2..5", gpu="1..2")
    site.submit("b", cpu="2..5", mem="1GiB..64GiB", gpu="1..2")
    site.submit("c", cpu="1..5")
    assert (site.granted("a")["cpu"], len(site.devices("a"))) == (5000, 2)
    assert (site.granted("b")["cpu"], site.granted("b")["mem"], len(site.devices("b"))) == (3000, 16 << 30, 1)
    assert site.state("c") == "queued"


def test_all_cpus_waits_for_the_whole_worker(site):
    site.worker(cpu=8)
    site.submit("small")
    site.submit("all", cpu="all")
    site.submit("later")
    assert site.running() == {"small"}
    site.finish("small")
    assert site.running() == {"all"} and site.granted("all")["cpu"] == 8000


def test_a_paused_worker_gets_nothing_until_it_resumes(site):
    site.worker(cpu=1)
    site.apply(events.Reported("w", Report(site.now, status=Status("its disk is full"))))
    site.submit("a")
    assert site.why("a").reasons == ["w takes no work: its disk is full."]
    site.apply(events.Reported("w", Report(site.now, status=Status())))
    assert site.running() == {"a"}


@pytest.mark.parametrize("workers", [5, 50])
def test_a_new_job_starts_on_an_idle_worker(site, workers):
    for number in range(workers):
        site.worker(f"w{number}", cpu=4)
    site.submit("a", tasks=workers)
    assert len({attempt.worker for attempt in site.live.values()}) == workers

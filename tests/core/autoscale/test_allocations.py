"""Sizing and giving back, against a provider that does as the test says."""

import random
from itertools import count

import pytest
from msgspec.structs import replace

from dibs.config.providers import with_providers
from dibs.config.settings import Settings
from dibs.core import events
from dibs.core.autoscale import allocations
from dibs.core.autoscale.sizing import size
from dibs.core.events import Allocated, Remove
from dibs.model.errors import BusyError, InvalidError
from dibs.model.providers import END_MS, Allocation, Listed, Portion
from tests.support.fake_site import FakeSite, ms
from tests.support.tiers import by_tier

GIB = 2**30
CLUSTER = {"type": "slurm", "cpu": 8, "mem": "16640MiB", "gpu": 2, "time": "4h", "max_allocations": 3}


class Borrower(FakeSite):
    def __init__(self, others=None, pools=(), **changes):
        tables = {"hpc": CLUSTER | {"borrow_after": "0s", "shared": True} | changes, **(others or {})}
        super().__init__(providers=with_providers(Settings(fleet=True), tables).policy.providers, pools=pools)
        self.review, self.numbers = allocations.AllocationReview("slurm"), count(1)
        self.allocations = self.core.fleet.allocations

    def wanted(self):
        return [(one.cpus, one.gpus) for _, one in size(self.core, self.now).wanted]

    def ask(self):
        for provider, portion in size(self.core, self.now).wanted:
            name = f"{provider.name}-{(number := next(self.numbers))}"
            self.apply(
                Allocated(name, Allocation(name, provider.name, "slurm", portion, self.now, str(number)))
            )

    def hear(self, name, left=None, waits_for=None):
        old = self.allocations[name]
        listed = Listed(old.id, name, left and ms(left) + END_MS, waits_for)
        self.apply(Allocated(name, allocations.updated_allocation(old, listed, self.now)))

    def arrive(self, name, left="4h"):
        portion = self.allocations[name].portion
        self.worker(name, portion.gpus, cpu=portion.cpus, mem=f"{portion.mem_bytes}B")
        self.hear(name, left)

    def returning(self):
        for one in list(self.review.changes(self.core, size(self.core, self.now), self.now)):
            self.apply(Allocated(one.name, one))
        return {name for name, one in self.allocations.items() if one.returning}

    def end_allocation(self, name):
        if name in self.core.fleet.workers:
            self.lose(name, Remove)
        self.apply(Allocated(name, None))

    def says(self, job):
        return " ".join(self.why(job).reasons)


@pytest.fixture
def site():
    return Borrower()


def test_allocations_are_cut_to_the_tasks_that_wait(site):
    site.submit("array", tasks=5, cpu=2, mem="1GiB")
    site.submit("shares", tasks=2, cpu="0.25", gpu="0.5")
    assert [one for _, one in size(site.core, site.now).wanted] == [
        Portion(8, 4 * GIB),
        Portion(3, 2 * GIB, 1),
    ]


def test_pending_allocations_count_and_the_cap_holds(site):
    site.submit("first", tasks=12)
    site.ask()
    assert (len(site.allocations), site.wanted()) == (2, [])
    site.submit("flood", tasks=1_000_000)
    assert site.wanted() == [(8, 0)]


def test_only_what_its_own_workers_leave_waiting_is_borrowed_for_and_only_in_time():
    site = Borrower(borrow_after="10s")
    site.worker(cpu=2)
    site.submit("array", tasks=5)
    assert site.wanted() == [] and "borrowed from hpc once it has waited 10s" in site.says("array.2")
    site.advance("10s")
    assert site.wanted() == [(3, 0)]


def test_work_that_could_not_start_borrows_nothing():
    site = Borrower(pools=(("licence", 1),))
    site.submit("held")
    site.hold("held")
    site.submit("dependent", after="held")
    site.submit("everywhere", each_worker=True, wait_for_worker=True)
    assert site.wanted() == []
    site.cancel("everywhere")
    site.quota("bob", cpu=2)
    site.submit("bounded", tasks=50, user="bob")
    site.submit("capped", tasks=50, max_running=3)
    site.submit("licensed", tasks=50, resource={"licence": 1})
    assert site.wanted() == [(6, 0)]
    site.ask()
    site.arrive("hpc-1")
    assert (len(site.running()), site.wanted()) == (6, [])
    assert "quota" in site.says("bounded.2") and "borrowed" not in site.says("bounded.2")


def test_a_service_on_each_worker_is_allowed_for_and_keeps_none(site):
    site.submit("monitor", each_worker=True, service=True, wait_for_worker=True)
    site.submit("whole", cpu=8)
    assert site.wanted() == [] and "beside the services" in site.says("whole")
    site.submit("job", cpu=2)
    assert site.wanted() == [(3, 0)]
    site.cancel("whole")
    site.ask()
    assert site.wanted() == []
    site.arrive("hpc-1")
    site.finish("job")
    site.returning()
    site.advance("5m")
    assert (site.running(), site.returning()) == ({"monitor"}, {"hpc-1"})


def test_only_the_servers_own_account_is_served_unless_the_workers_are_shared(monkeypatch):
    monkeypatch.setattr("os.getuid", lambda: 54321)
    site = Borrower(shared=False)
    site.submit("own", user="54321")
    with pytest.raises(InvalidError, match="borrowed workers do not run ada's jobs"):
        site.submit("other", user="ada")


def test_tasks_that_have_yet_to_prepare_are_borrowed_for(site):
    site.submit("staged", tasks=2, prepares=True)
    assert site.wanted() == [(2, 0)]


def test_each_job_goes_to_the_first_provider_that_suits_it():
    site = Borrower(
        {"big": CLUSTER | {"cpu": 64, "borrow_after": "0s", "shared": True}}, label={"tier": "low"}
    )
    site.submit("small", require=["tier=low"])
    site.submit("wide", cpu=32)
    assert [(provider.name, one.cpus) for provider, one in size(site.core, site.now).wanted] == [
        ("hpc", 1),
        ("big", 32),
    ]


@pytest.mark.parametrize(
    ("needs", "cause"),
    [
        ({"cpu": 9}, "the most on one worker is 8 CPUs"),
        ({"time": "4h"}, "an allocation has 3h58m"),
        ({"time": "4h", "preemptible": True}, "an allocation has 3h58m"),
        ({"nodes": 4}, "max_allocations allows 3 of the 4"),
        ({"require": ["provider=cloud"]}, "no worker has provider=cloud"),
    ],
)
def test_what_no_allocation_could_run_is_refused(site, needs, cause):
    with pytest.raises(InvalidError, match=f"nor can one be borrowed: .*{cause}"):
        site.submit("job", **needs)


def test_a_borrowed_worker_does_not_admit_a_job_that_would_outlast_it(site):
    site.submit("first")
    site.ask()
    site.arrive("hpc-1")
    with pytest.raises(InvalidError, match="outlast every worker"):
        site.submit("long", time="5h")
    site.worker(cpu=1)
    site.submit("long", time="5h")
    assert site.where()["long"] == "w"


def test_nothing_starts_until_the_end_is_known_nor_what_would_pass_it(site):
    site.submit("long", time="2h")
    site.ask()
    site.hear("hpc-1", waits_for="Priority")
    assert "Allocation 1 of hpc is pending (Priority)" in site.says("long")
    site.worker("hpc-1", cpu=1, mem="2GiB")
    assert (site.running(), site.wanted()) == (set(), [])
    site.hear("hpc-1", "1h")
    assert "its allocation ends in 1h" in site.says("long") and site.why("long").estimated_start is None
    assert site.wanted() == [(1, 0)]
    site.submit("short", time="30m")
    assert site.running() == {"short"}
    with pytest.raises(BusyError, match="at most 1h: its worker's allocation"):
        site.update("short", time="2h")
    site.finish("short")
    site.hear("hpc-1", "3h")
    assert site.running() == {"long"}


def test_a_long_job_keeps_its_earmark_on_a_worker_that_will_last(site):
    site.worker(cpu=2)
    site.submit("endless", tasks=2)
    site.submit("pair", cpu=2)
    site.ask()
    site.arrive("hpc-1", left="1h")
    site.finish("pair")
    site.submit("wide", cpu=2, time="10h")
    assert [worker.name for worker in site.core.earmarks] == ["w"]


def test_a_job_with_no_limit_is_stopped_in_time_and_not_borrowed_for_again(site):
    site.submit("endless", grace="10s")
    site.submit("service", service=True)
    site.ask()
    site.arrive("hpc-1", left="3h59m")
    assert site.running() == {"endless", "service"}
    site.pass_time("3h59m")
    assert (site.running(), site.returning()) == (set(), {"hpc-1"})
    assert site.wanted() == [(1, 0)] and "was stopped after 3h59m" in site.says("endless")


def test_a_booking_fits_before_the_end_and_keeps_the_worker(site):
    site.submit("job")
    site.ask()
    site.arrive("hpc-1")
    site.finish("job")
    assert site.book("late", "3h", "2h", asap=True) is None
    assert site.book("early", "1h", "2h")
    site.worker("hpc-1", cpu=1, mem="1GiB")
    site.returning()
    site.advance("30m")
    assert site.returning() == set() and site.check("3h", "2h").booking is None


def test_ranks_are_borrowed_together_and_wait_for_each_other(site):
    site.worker(cpu=2)
    site.submit("gang", nodes=3, cpu=2)
    assert site.wanted() == [(2, 0), (2, 0)]
    site.ask()
    site.arrive("hpc-1")
    site.returning()
    site.advance("1h")
    assert (site.returning(), site.wanted(), site.running()) == (set(), [], set())
    site.arrive("hpc-2")
    assert set(site.where().values()) == {"w", "hpc-1", "hpc-2"}


def test_small_tasks_do_not_take_the_allocations_that_ranks_wait_for(site):
    site.submit("running", tasks=2, cpu=8)
    site.ask()
    site.arrive("hpc-1")
    site.arrive("hpc-2")
    site.submit("gang", nodes=2, gpu=1)
    site.submit("later", cpu=8)
    assert site.wanted() == []
    site.end_allocation("hpc-1")
    site.cancel("running")
    assert site.wanted() == [(1, 1), (1, 1)]


def test_an_idle_worker_is_drained_in_time_and_a_needless_request_at_once(site):
    site.submit("job")
    site.ask()
    site.arrive("hpc-1")
    site.submit("second", time="1h")
    site.ask()
    site.finish("job")
    assert site.returning() == {"hpc-2"}
    site.finish("second")
    site.returning()
    site.advance("4m")
    site.submit("brief")
    site.finish("brief")
    site.returning()
    site.advance("4m")
    assert site.returning() == {"hpc-2"}
    site.advance("1m")
    assert site.returning() == {"hpc-1", "hpc-2"}
    site.submit("late")
    assert site.running() == set() and "being given back" in site.says("late")


def test_a_full_provider_trades_a_small_allocation_for_a_large_one():
    site = Borrower(max_allocations=1)
    site.submit("first")
    site.ask()
    site.arrive("hpc-1")
    site.submit("one more")
    assert site.returning() == set() and "is at its limit of 1 allocation" in site.says("one more")
    site.submit("flood", tasks=100)
    assert (site.returning(), site.told_to_stop()) == ({"hpc-1"}, set())
    site.finish("first")
    site.end_allocation("hpc-1")
    assert site.wanted() == [(8, 0)]


def test_a_pending_allocation_is_not_traded_for_work_that_is_behind():
    site = Borrower(max_allocations=1)
    site.submit("first", cpu=3)
    site.submit("second", cpu=7)
    site.ask()
    assert site.returning() == set()


def test_a_provider_that_answers_again_is_asked_without_waiting_for_its_back_off(site):
    site.submit("job")
    site.apply(events.ProviderFailed("hpc", "the controller is down"))
    site.apply(events.ProviderRecovered("another cause"))
    assert site.wanted() == []
    site.apply(events.ProviderRecovered("the controller is down"))
    assert len(site.wanted()) == 1


def test_back_off_doubles_until_a_worker_runs_something(site):
    providers, pauses = site.core.providers, []
    site.submit("job")
    for _ in range(8):
        site.apply(events.ProviderFailed("hpc", "no such account"))
        site.apply(events.ProviderFailed("hpc", "no such account"))
        assert (
            site.wanted() == []
            and "backing off" in site.says("job")
            and "no such account" in site.says("job")
        )
        pauses.append((providers.back_offs["hpc"].retry_at - site.now) // 1000)
        site.advance(f"{pauses[-1]}s")
    assert pauses == [30, 60, 120, 240, 480, 960, 1800, 1800]
    site.ask()
    site.arrive("hpc-1")
    site.returning()
    assert providers.back_offs == {}


@pytest.mark.parametrize("joins", [True, False])
def test_an_allocation_that_is_of_no_use_is_given_back_and_counts_as_a_failure(joins):
    site = Borrower(max_allocations=1)
    site.submit("job", gpu=1)
    site.ask()
    site.hear("hpc-1", "4h")
    if joins:
        site.worker("hpc-1", cpu=1, mem="2GiB")
    else:
        site.advance("16m")
    assert site.returning() == {"hpc-1"}
    assert ("could run none" if joins else "did not join") in site.says("job")


@pytest.mark.parametrize("seed", range(by_tier(check=5, test=12, soak=12)))
def test_any_queue_settles_on_its_allocations_and_drains_within_the_cap(site, seed):
    dice = random.Random(seed)

    def settle():
        for _ in range(6):
            for name in (leaving := site.returning()) - set(site.where().values()):
                site.end_allocation(name)
            if not (leaving - site.allocations.keys() or site.wanted()):
                return
            site.ask()
            assert len(site.allocations) <= 3
        pytest.fail("it keeps asking and giving back")

    for number in range(8):
        needs = {"cpu": dice.choice(["0.5", 1, 3, 8, "2..6", "all"]), "gpu": dice.choice([0, 0, "0.5", 1, 2])}
        many = dice.choice([{"tasks": 1}, {"tasks": 6}, {"nodes": 2}, {"nodes": 3}])
        options = {"mem": dice.choice([None, "1GiB", "9GiB"]), "time": dice.choice(["10m", "1h", "3h"])}
        site.submit(f"job{number}", user=dice.choice(["ada", "bob"]), **needs, **many, **options)
        settle()
    for _ in range(2000):
        awaited = [name for name, one in site.allocations.items() if site.core.providers.awaited(one)]
        if awaited and dice.random() < 0.7:
            site.arrive(dice.choice(awaited))
        site.pass_time("10m")
        settle()
        if not (site.core.tasks.jobs or site.allocations):
            break
    assert {site.state(name) for name in site.jobs} == {"succeeded"} and not site.allocations
    assert all(attempt.outcome.reason is None for attempt in site.attempts.values())


def test_what_the_record_does_not_know_is_a_stray(site):
    site.submit("job")
    site.ask()
    own = Listed("1", "hpc-1")
    others = [replace(own, id="2"), Listed("3", "hpc-9")]
    assert allocations.unknown_allocations(site.core, [own, *others]) == others


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"type": "pbs"}, "type: there is no 'pbs'"),
        ({"time": 60}, "time: the duration 60 has no unit"),
        ({"time": "1m"}, "time: must be at least 2m"),
        ({"max_allocation": 1}, "unknown key 'max_allocation'"),
        ({"options": ["-p", "gpu"]}, "not one long option"),
        ({"options": ["--time=9"]}, "--time is for dibs to decide"),
        ({"label": {"name": "x"}}, "label"),
        ({"gpu": 0, "gpu_model": "a100"}, "go with gpu"),
    ],
)
def test_bad_settings_are_named(changes, message):
    with pytest.raises(InvalidError, match=f"providers.hpc.*{message}"):
        with_providers(Settings(fleet=True), {"hpc": CLUSTER | changes})


def test_a_provider_needs_a_fleet_and_a_name():
    with pytest.raises(InvalidError, match="need a fleet"):
        with_providers(Settings(), {"hpc": CLUSTER})
    with pytest.raises(InvalidError, match="a table with a name"):
        with_providers(Settings(fleet=True), CLUSTER)


def test_a_borrowed_worker_is_sized_and_kept_for_a_prepare_step(site):
    site.submit("job", cpu=1, time="1h", step={"cpu": 6})
    assert site.wanted() == [(6, 0)]
    site.ask()
    site.arrive("hpc-1")
    site.prepare("job")
    site.advance("50m")
    assert (site.in_step(), site.wanted(), site.returning()) == ({"job"}, [], set())
    site.prepare("job")
    assert site.running() == {"job"}

"""Seeded storms of every kind of event, checked after each one against the test's own books."""

import random
from collections import Counter
from contextlib import suppress

import msgspec
import pytest

from dibs.core import events, invariants
from dibs.core.events import Dispatch
from dibs.core.jobs import dependencies, tasks
from dibs.core.scheduler import Scheduler
from dibs.model.errors import DibsError
from dibs.model.protocol.worker_messages import Report
from dibs.model.states import ENDED, Reason, State
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import HOUR, MINUTE
from dibs.store.db.connect import open_database
from dibs.store.store import Store
from tests.support.fake_site import FakeSite
from tests.support.tiers import by_tier, soak_only

USERS = ("ada", "bob", "eve")


class Storm(FakeSite):
    def __init__(self, seed, store=None, **settings):
        self.rng = rng = random.Random(seed)
        self.plain = seed % 3 == 0
        super().__init__(
            rng.choice(["default", "easy"] if self.plain else ["default"] * 3 + ["easy", "fifo"]), **settings
        )
        self.store = store
        for number in range(rng.choice([1, 1, 2, 3, 20])):
            self.worker(
                f"w{number}", cpu=rng.choice([2, 4, 8]), mem="8GiB", gpus=rng.choice([0, 2]), gpu_mem="8GiB"
            )

    def apply(self, event):
        effects = super().apply(event)
        if self.store:
            for job in event.jobs if isinstance(event, events.Submit) else ():
                self.store.add_jobs("ada", self.now, [(job, "job")])
            self.store.write(effects.changes)
        return effects

    def options(self):
        pick = self.rng.choice
        options = {
            "user": pick(USERS),
            "tasks": pick([1, 1, 1, 3, 3 * len(self.core.fleet.workers)]),
            "cpu": pick([1, 1, 2, 3, 4]),
            "mem": pick(["1GiB", "1GiB", "5GiB"]),
            "time": pick(["10m", "1h", "5h"]),
            "priority": pick([0, 0, 0, 1, -1]),
        }
        if self.plain:
            return options
        options["preemptible"] = self.rng.random() < 0.3
        earlier = pick([*self.jobs, None])
        extras = [
            *({"time": None},) * 4,
            *({"preemptible": True, "grace": "10s"},) * 3,
            *({"gpu": gpu} for gpu in (1, 2, 0.4, "1..2")),
            *({"cpu": cpu} for cpu in ("1..4", "all")),
            *({"max_running": 1}, {"retries": 1}, {"queue_timeout": "1h"}, {"service": True, "tasks": 1}),
            {"cron": "0 * * * *", "tasks": 1},
            {"prefer": ["name!=w0"]},
            *(({"after": earlier}, {"after_any": earlier}) if earlier else ()),
            {"after_each": earlier, "tasks": self.jobs[earlier].size} if earlier else {},
        ]
        for extra in sorted(self.rng.sample(extras, 2), key=lambda extra: "after_each" in extra):
            options |= extra
        if "after_each" not in options and self.rng.random() < 0.1:
            options |= {"max_running": None, "tasks": 1} | pick([{"nodes": 2}, {"each_worker": True}])
        return options

    def step(self):
        rng, roll = self.rng, self.rng.random()
        name = rng.choice([*self.jobs] or [None])
        if name and rng.random() < 0.3:
            name += f".{rng.randrange(self.jobs[name].size)}"
        self.orders = []
        self.holders = [earmark.lane.head for held in self.core.earmarks.values() for earmark in held]
        with suppress(DibsError):
            if roll < 0.3 or not name:
                self.submit(f"j{len(self.jobs)}", **self.options())
            elif roll < 0.65 and self.live:
                self.end(
                    rng.choice(list(self.live.values())), rng.choice([None] * 6 + [Reason.EXIT, Reason.LOST])
                )
            elif roll < 0.75:
                self.advance(rng.choice(["1s", "1m", "5m"] + ["2d"] * (not self.plain)))
            elif roll < 0.8:
                self.cancel(name)
            elif roll < 0.86:
                self.hold(name, rng.random() < 0.4)
            elif roll < 0.9:
                self.update(name, priority=rng.choice([None, 0, 2]), time=rng.choice([None, "6h"]))
            elif roll < 0.92 and not self.plain:
                self.quota(rng.choice(USERS), weight=rng.choice([1, 3]), cpu=rng.choice([4, 1000]))
            elif self.recalled:
                self.return_window(min(self.recalled))

    def drain(self):
        for name, job in self.jobs.items():
            if any(task_range.spec.service or task_range.spec.cron for task_range in job.task_ranges):
                self.cancel(name)
            self.hold(name, False)
        for user in USERS:
            self.quota(user)
        while self.live or self.windowed:
            if self.live:
                self.end(next(iter(self.live.values())))
            else:
                self.return_window(next(iter(self.windowed.values())).worker)

    def capacity(self, worker, at=None, without=()):
        """What is free on a worker by the test's own books: now, or at a time if limits are kept."""
        capacity = Counter(worker.total)
        for key, attempt in (self.live | self.staged).items():
            if (
                attempt.worker == worker.name
                and attempt.started_at
                and key not in without
                and (at is None or self.end_of(attempt) > at)
            ):
                capacity.subtract(dict(attempt.grant))
        return capacity

    def end_of(self, attempt):
        spec = self.task_ranges[attempt.job, attempt.position + 1].spec
        return min(attempt.started_at + spec.limit_ms, attempt.stop_at or NEVER)

    def earliest(self, worker, spec, without=()):
        ends = [self.end_of(attempt) for attempt in self.live.values() if attempt.worker == worker.name]
        return next(at for at in sorted([0, *ends]) if fits(spec, self.capacity(worker, at, without)))


class StagedStorm(Storm):
    """Its tasks also prepare and share runs, and its workers come and go."""

    def __init__(self, seed, store=None):
        super().__init__(seed, store)
        self.plain = False

    def options(self):
        options, pick = super().options(), self.rng.choice
        if options.keys() & {"nodes", "each_worker"}:
            return options
        if self.rng.random() < 0.5 and not options.keys() & {"service", "cron"}:
            options = {"cache": True, "user": pick(USERS), "tasks": pick([1, 1, 3]), "cpu": 2, "time": "1h"}
            options |= {"priority": pick([0, 1]), "queue_timeout": pick([None, "3m"])}
        step = pick([None, None, {"cpu": 2}, {"cpu": "1..4", "mem": "5GiB"}])
        return options | {"prepares": self.rng.random() < 0.7, "step": step}

    def identify_all(self):
        for task_range in list(self.core.tasks.unidentified):
            found = [
                events.Found(task_range.job, at, self.rng.choice("ab"))
                for at in range(task_range.first, task_range.end)
            ]
            self.apply(events.Identified(found))
            self.core.tasks.unidentified.pop(task_range, None)

    def busy(self):
        return [
            self._name(run.attempt.key)
            for run in self.core.runs.by_range.values()
            if run.attempt.key in self.staged
        ]

    def step(self):
        rng, roll = self.rng, self.rng.random()
        if roll < 0.1:
            self.identify_all()
        elif roll < 0.35 and self.busy():
            self.prepare(rng.choice(self.busy()), reason=rng.choice([None] * 9 + [Reason.PREPARE]))
        elif 0.35 < roll < 0.38 and self.live:
            self.end(rng.choice(list(self.live.values())), Reason.TIMEOUT)
        elif roll > 0.99:
            machine = rng.choice(list(self.core.fleet.workers.values())).machine
            self.lose(machine.name)
            self.apply(events.Joined(machine, Report(self.now)))
        else:
            super().step()

    def drain(self):
        super().drain()
        while self.core.tasks.unidentified or self.busy():
            self.identify_all()
            while busy := self.busy():
                self.prepare(busy[0])
            super().drain()


def fits(spec, capacity):
    return all(capacity[name] >= amount for name, amount in spec.shape.amounts)


def check_never_overcommitted(site):
    for worker in site.core.fleet.workers.values():
        assert min(site.capacity(worker).values()) >= 0


def check_preemption_comes_to_rest(site):
    for _ in range(5 * len(site.live) + 5):
        if not (stopping := [key for key in site.live if key in site.stopping]):
            return
        # The victims end first, since a job that was cancelled may take longer.
        site.end(min(map(site.live.get, stopping), key=lambda attempt: attempt.stop is not Reason.PREEMPTED))
    raise AssertionError("runs are preempted and restarted without end")


def check_nothing_startable_waits(site):
    if not site.policy.backfill:
        return
    windowed = {key[:2] for key in site.windowed}
    for worker in site.core.fleet.workers.values():
        capacity, earmarks = site.capacity(worker), site.core.earmarks.get(worker)
        for task_range in (
            task_range for job in site.core.tasks.jobs.values() for task_range in job.task_ranges
        ):
            spec = task_range.spec
            if (
                spec.nodes > 1
                or task_range.state is not State.QUEUED
                or (task_range.job, task_range.first) in windowed
                or not fits(spec, capacity)
            ):
                continue
            if not earmarks:
                bound = site.core.shares.quota(spec.user).most and not spec.preemptible
                capped = spec.max_running and site.core.tasks.jobs[task_range.job].running >= spec.max_running
                assert bound or capped or not worker.fit(spec.shape, capacity), (
                    f"job {task_range.job} could start"
                )
            elif site.plain:
                holder = earmarks[0].lane.spec
                start = site.earliest(worker, holder)
                then = site.capacity(worker, start)
                then.subtract(dict(holder.shape.amounts))
                assert site.now + spec.limit_ms > start and not fits(spec, then), (
                    f"job {task_range.job} could backfill"
                )


def check_backfill_delayed_no_earmark(site):
    started = [order for order in site.orders if isinstance(order, Dispatch) and not order.window_ms]
    for worker, (earmark,) in site.core.earmarks.items() if site.plain else ():
        head = earmark.lane.head
        passers = [order.attempt.key for order in started if ranks_below(site, order, head)]
        assert earmark.start == site.earliest(worker, head.spec)
        # Under fair share a start changes the ranking, so who passed whom cannot be told afterwards. There,
        # the comparison with the reference scheduler shows it.
        if len(site.core.fleet.workers) == 1 and head in site.holders and not site.policy.fair:
            assert earmark.start == site.earliest(worker, head.spec, without=passers)


def ranks_below(site, order, head):
    task_range = site.task_ranges[order.attempt.job, order.attempt.position + 1]
    return (-task_range.spec.priority, task_range.queued_at) > (-head.spec.priority, head.queued_at)


@pytest.mark.parametrize("seed", [*range(by_tier(check=5, test=10, soak=100)), 272, 728, *soak_only(824)])
def test_the_promises_hold_after_every_event_and_everything_drains(seed):
    site = Storm(seed)
    for _ in range(150):
        site.step()
        if site.rng.random() < 0.3:
            check_preemption_comes_to_rest(site)
        check_never_overcommitted(site)
        check_nothing_startable_waits(site)
        check_backfill_delayed_no_earmark(site)
    site.drain()
    assert all(site.state(name) in ENDED for name in site.jobs)
    assert all(worker.free == worker.total for worker in site.core.fleet.workers.values())


def check_nobody_follows_what_has_ended(site):
    runs = {run.attempt.key[:2] for run in site.core.runs.by_range.values()}
    for task_range in (task_range for job in site.core.tasks.jobs.values() for task_range in job.task_ranges):
        if task_range.source and task_range.source not in runs:
            leader = site.task_ranges[task_range.source[0], task_range.source[1] + 1]
            assert leader.state in (State.QUEUED, State.PREPARING) and leader.identity == task_range.identity


@pytest.mark.parametrize("seed", range(by_tier(check=5, test=10, soak=20)))
def test_tasks_that_prepare_or_share_runs_keep_the_promises_and_drain(seed, tmp_path):
    store = Store(open_database(str(tmp_path / "dibs.db")))
    with store.transaction():
        site = StagedStorm(seed, store)
        for step in range(200):
            site.step()
            check_never_overcommitted(site)
            check_nobody_follows_what_has_ended(site)
            if step % 20 == 0:
                check_a_reload_equals_memory(site)
        site.drain()
        assert store.load().jobs == [] and not site.staged
    store.close()


def check_a_reload_equals_memory(site):
    reloaded = Scheduler(site.core.context.now, site.policy, site.bound, site.store.load())
    invariants.check(reloaded)
    assert facts(reloaded) == facts(site.core)


def facts(core):
    jobs = msgspec.to_builtins(
        {job.id: msgspec.structs.replace(job, kept=list(job.task_ranges)) for job in core.tasks.jobs.values()}
    )
    for task_range in (task_range for job in jobs.values() for task_range in job["kept"]):
        del task_range["in_lane"]
    return {
        "jobs": jobs,
        "runs": {run.attempt.key: msgspec.to_builtins(run.attempt) for run in core.runs.by_range.values()},
        "capacity": {name: worker.free for name, worker in core.fleet.workers.items()},
        "backlog": core.tasks.backlog,
        "users": {
            u: (core.shares[u].usage_ms(core.context.now), core.shares[u].dominant, core.shares.quota(u))
            for u in USERS
        },
        "predictions": {user: core.shares[user].fraction for user in USERS},
    }


@pytest.mark.parametrize("kind", ["after", "after_each", "after_any"])
def test_a_reload_passes_an_end_on_to_the_dependents_that_it_had_not_reached(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(dependencies, "MOST_AT_ONCE", 2)
    store = Store(open_database(str(tmp_path / "dibs.db")))
    with store.transaction():
        site = Storm(0, store)
        site.submit("up", tasks=2, cpu=99, wait_for_worker=True)
        for number in range(9):
            site.submit(f"j{number}", tasks=2, cpu=99, wait_for_worker=True, **{kind: "up"})
        site.cancel("up")
        site.core = Scheduler(site.now, site.policy, site.bound, store.load())
        assert sum(job.waiting for job in site.core.tasks.jobs.values()) == 14
        while site.core.next_tick() == site.now:
            site.apply(events.Tick())
        assert [job.queued for job in store.load().jobs] == [2] * 9 * (kind == "after_any")
    store.close()


@pytest.mark.parametrize("storm", [Storm, StagedStorm])
@pytest.mark.parametrize("seed", range(by_tier(test=6, soak=150)))
def test_every_job_ends_although_each_event_handles_only_one_timer(storm, seed, monkeypatch):
    class WithTimers(storm):
        def options(self):
            options = super().options()
            times = [
                {"end_by": self.now + 6 * HOUR},
                {"queue_timeout": "2m"},
                {"start_at": self.now + MINUTE},
                {},
            ]
            return options if options.keys() & {"cron", "service"} else options | self.rng.choice(times)

    monkeypatch.setattr(tasks, "MOST_TIMERS_AT_ONCE", 1)
    site = WithTimers(seed)
    for _ in range(150):
        site.step()
        if site.core.tasks.has_overdue_timers:
            assert not any(isinstance(order, Dispatch) and not order.window_ms for order in site.orders)
        elif storm is Storm:
            check_nothing_startable_waits(site)
    for _ in range(20):
        site.drain()
        site.advance("2m")
        while site.core.tasks.has_overdue_timers:
            site.apply(events.Tick())
    site.drain()
    assert not site.core.tasks.jobs


@pytest.mark.parametrize("seed", range(100, by_tier(test=105, soak=120)))
def test_a_reload_equals_memory_and_carries_on(seed, tmp_path):
    store = Store(open_database(str(tmp_path / "dibs.db")))
    with store.transaction():
        site = Storm(seed, store)
        for step in range(150):
            site.step()
            if step % 10 == 0:
                check_a_reload_equals_memory(site)
        site.core = reloaded = Scheduler(site.now, site.policy, site.bound, store.load())
        site.jobs |= {site.names[job.id]: job for job in reloaded.tasks.jobs.values()}
        site.live = {key: run.attempt for w in reloaded.fleet.workers.values() for key, run in w.runs.items()}
        site.windowed = {}
        for worker in reloaded.fleet.workers.values():
            site.apply(events.Joined(worker.machine, Report(site.now, [(key, 0) for key in worker.runs])))
        site.drain()
        assert store.load().jobs == []
    store.close()

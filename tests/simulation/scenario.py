"""One seeded run: people at work, faults for a while, and then peace until everything drains."""

from msgspec.structs import replace

from dibs.config.settings import parse_settings
from dibs.core import events
from dibs.model.errors import DibsError
from dibs.model.jobs.spec import JobSpec, Workflow
from dibs.model.records import Claim, Quota
from dibs.model.resources import ONE_CPU, Shape
from dibs.model.states import ClaimState, Kind
from dibs.server.api.principal import Principal
from dibs.server.api.schemas import Retry
from dibs.server.jobs import retry
from dibs.server.jobs import submit as submit_job
from tests.simulation.checkers import Checkers
from tests.simulation.parties import Host, Server
from tests.simulation.world import Disk, World

TIMEOUT_MS = 12_000
SETTINGS = parse_settings(
    {
        "worker_timeout": f"{TIMEOUT_MS}ms",
        "site_resource": {"licence": 2},
        "kinds": {"capped": {"max_per_worker": 1}},
    }
)
OUTAGES = ("crash_server", "freeze_server", "replace_server", "drop_link", "fail_commits")
"""None of these may cost an attempt."""
FAULTS = (*OUTAGES, "garble_link", "crash_worker", "reboot", "kill_keeper", "partition")
_STORM_MS, _PEACE_MS, _STEP_MS = 120_000, 1_200_000, 100_000


class Scenario:
    settings = SETTINGS

    def __init__(self, seed, faults):
        self.world = world = World(seed)
        self.rng, self.faults = world.rng, faults
        self.checkers = Checkers(world)
        self.disk = self.checkers.disk = Disk(world, self.checkers.committed)
        self.stormy = True
        self._down_until = 0
        self.hosts = [Host(world, f"w{number}", self.checkers) for number in range(self.rng.randint(2, 4))]

    def run(self):
        world, checkers = self.world, self.checkers
        for host in self.hosts:
            host.start_worker()
        self._keep_a_server()
        world.later(1000, self._act)
        if self.faults:
            world.later(2000, self._strike)
        world.run(_STORM_MS, until=lambda: checkers.broken)
        if checkers.broken:
            return checkers
        self.stormy, world.loss, world.repeats, world.delays, world.failures = False, 0, 0, 0, 0
        # A booking made while the clock was ahead opens that much later once it has gone back.
        world.run(90_000 + 2 * _STEP_MS * ("step_clock" in self.faults))
        self._post(
            lambda site: site.apply(events.Cancel([events.Target(job) for job in self._recurring(site)]))
        )
        self._post(self._release_all)
        for host in self.hosts:
            self._post(lambda site, name=host.name: site.apply(events.Drain(name, drained=False)))
        for _ in range(_PEACE_MS // 10_000):
            if not checkers.drained():
                world.run(10_000)
        checkers.at_the_end()
        return checkers

    def _release_all(self, site):
        targets = [events.Target(job) for job in site.view.jobs]
        site.apply(events.Hold(targets, held=False))
        site.apply(events.ResumeJob(targets, admin=True, accepted=True))

    def _recurring(self, site):
        return [job.id for job in site.view.jobs.values() if job.task_ranges[0].spec.recurs]

    def _keep_a_server(self):
        if not self.world.servers and self.world.now >= self._down_until:
            Server(self.world, self.disk, self.settings)
        if any(server.site.view.awaiting_cache_key for server in self.world.servers):
            self._post(self._identify)
        self.world.later(500, self._keep_a_server)

    def _post(self, step, done=None):
        if self.world.servers:
            # Clients may still be talking to a leader that has been replaced.
            server = self.rng.choice(self.world.servers) if self.stormy else self.world.servers[-1]

            def acknowledged(answer):
                if done and not isinstance(answer, DibsError):
                    done(answer)

            server.do(lambda: server.site.post(lambda: step(server.site), acknowledged))

    def _act(self):
        if not self.stormy:
            return
        rng, jobs = self.rng, sorted(self.checkers.jobs)
        roll, caller = rng.random(), Principal(rng.choice(["ada", "bob"]), admin=True)
        if roll < 0.6 or not jobs:
            self._submit(caller, self._spec(jobs))
        elif roll < 0.8:
            self._change(caller, [events.Target(rng.choice(jobs[-6:]))])
        elif roll < 0.85:
            quota = Quota((("cpu", 4000),) * rng.randint(0, 1), weight=rng.choice([1.0, 3.0]))
            drain = events.Drain(rng.choice(self.hosts).name, rng.random() < 0.4)
            event = rng.choice([drain, drain, events.SetQuota(caller.user, quota, admin=True)])
            self._post(lambda site: site.apply(event))
        else:
            self._claim(
                caller,
                rng.choice([Kind.LEASE, Kind.BOOKING, Kind.BOOKING, Kind.DOWNTIME]),
                rng.randint(0, 30_000),
            )
        self.world.later(rng.choice([0, 1, 50, 2000, 6000]), self._act)

    def _submit(self, caller, spec, done=lambda job: None):
        def submit(site):
            validated_jobs = submit_job.validated_jobs(site, caller, Workflow({"": spec}))
            return submit_job.Submission(site, caller, validated_jobs).commit()[""]

        self._post(submit, lambda job: (self.checkers.jobs.add(job), done(job)))

    def _change(self, caller, targets):
        event = self.rng.choice(
            [
                *(events.Cancel(targets), events.Cancel(targets), events.Requeue(targets, admin=True)),
                events.Requeue(targets, continues=True),
                *(events.Hold(targets), events.Hold(targets, held=False), events.KeepAlive(targets)),
                *(events.UpdateJob(targets[0], priority=2, admin=True), None, None),
            ]
        )
        self._post(
            lambda site: (
                site.apply(event) if event else retry.retry_tasks(site, caller, targets, Retry(ids=[]))
            )
        )

    def _identify(self, site):
        """Stands in for the part of the server that reads files. Tasks are the same if their times are."""
        found = [
            events.Found(task_range.job, position, site.store.programs.get(task_range.job).program.command[1])
            for task_range in site.view.awaiting_cache_key
            for position in range(task_range.first, task_range.end)
        ]
        if found:
            site.apply(events.Identified(found))

    def _spec(self, jobs):
        rng = self.rng
        run_ms, options = rng.choice([200, 2000, 9000, 25_000]), {}
        extras = [
            *({"array": "1-4"}, {"nodes": 2}, {"each_worker": True}, {"each_worker": True, "service": True}),
            *({"cpu": 2}, {"gpu": 0.6}, {"resource": {"licence": rng.randint(1, 2)}}, {"retries": 1}),
            *({"preemptible": True}, {"priority": 1}, {"time": "5s"}, {"time": "30s"}, {"lost_retries": 0}),
            {rng.choice(["after", "after_any", "after_each"]): [str(rng.choice(jobs))]} if jobs else {},
            *(
                {"cache": True},
                {"cache": True},
                {"cron": "* * * * *"},
                {"keepalive": "20s"},
                {"kind": "capped"},
            ),
            *({"queue_timeout": "8s"}, {"max_running": 1}, {"cpu": "1..2"}, {"require": ["name!=w0"]}),
        ]
        for extra in rng.sample(extras, 2):
            options |= extra
        if rng.random() < 0.3:
            options["prepare"] = "true"
            if rng.random() < 0.5 and "nodes" not in options:
                options |= {"prepare": rng.choice(["1", "300", "8000"]), "prepare_cpu": rng.choice([0.5, 1])}
        if rng.random() < 0.15:  # Short enough for a window.
            run_ms, options = 10, {"array": "1-40"}
        return JobSpec(command=["sleep", str(run_ms)], grace="1s", **options)

    def _claim(self, caller, kind, lead_ms):
        worker, inside = self.rng.choice(self.hosts).name, self.rng.choice([200, 4000, 25_000])

        def take(site):
            wish = Claim(
                site.store.next_id(), kind, caller.user, ONE_CPU, ClaimState.WAITING, site.now, ttl_ms=8000
            )
            if kind is Kind.LEASE:
                site.apply(events.TakeLease(wish))
                return wish
            start = site.now + lead_ms
            wish = replace(wish, state=ClaimState.CONFIRMED, start=start, end=start + 10_000)
            if kind is Kind.DOWNTIME:
                wish.shape = Shape((("cpu", 1),), worker=worker)
            elif wish.id % 3:  # A licence, alone or beside the CPU.
                wish.shape = Shape((*ONE_CPU.amounts[: wish.id % 3 - 1], ("licence", 1)))
            if booking := site.view.planner(site.now).find(wish).booking:
                site.apply(events.Book([booking]))
            return booking and replace(booking)

        def taken(claim):
            if claim and kind is not Kind.LEASE:
                self.checkers.bookings[claim.id] = claim.start
            if claim and kind is not Kind.DOWNTIME:
                options = {kind: str(claim.id), "resource": {"licence": dict(claim.grant).get("licence", 0)}}
                self._submit(caller, JobSpec(command=["sleep", str(inside)], grace="1s", **options))

        self._post(take, taken)

    def _strike(self):
        if self.stormy:
            self._fault()
            self.world.later(self.rng.choice([1, 100, 3000, 12_000]), self._strike)

    def _fault(self):
        fault, length_ms = self.rng.choice(self.faults), self.rng.choice([10, 1500, 7000, 15_000, 30_000])
        host = self.rng.choice(self.hosts)
        self.world.note(fault, host.name, length_ms)
        getattr(self, fault)(host, length_ms)

    def _for_a_while(self, length_ms, **values):
        vars(self.world).update(values)
        self.world.later(length_ms, lambda: vars(self.world).update(dict.fromkeys(values, 0)))

    def crash_server(self, host, length_ms):
        self._down_until = self.world.now + length_ms
        for server in list(self.world.servers):
            server.crash()

    def freeze_server(self, host, length_ms):
        for server in self.world.servers:
            server.freeze(length_ms)

    def replace_server(self, host, length_ms):
        """The old leader thaws later, and does not know."""
        self.freeze_server(host, length_ms)
        Server(self.world, self.disk, self.settings)

    def change_policy(self, host, length_ms):
        for server in self.world.servers:
            policy = replace(
                self.settings.policy, fair=self.rng.random() < 0.5, earmarks=self.rng.randint(1, 8)
            )
            server.reload(replace(self.settings, policy=policy))

    def step_clock(self, host, length_ms):
        self.world.stepped_ms = self.rng.randint(-_STEP_MS, _STEP_MS)

    def drop_link(self, host, length_ms):
        self._for_a_while(length_ms, link_down=True)

    def fail_commits(self, host, length_ms):
        self._for_a_while(length_ms, failures=0.2)

    def garble_link(self, host, length_ms):
        self._for_a_while(
            length_ms, **{kind: self.rng.choice([0, 0.05, 0.3]) for kind in ("loss", "repeats", "delays")}
        )

    def crash_worker(self, host, length_ms):
        host.kill_worker()
        self.world.later(length_ms, host.start_worker)

    def restart_worker(self, host, length_ms):
        self.crash_worker(host, min(length_ms, 1500))

    def reboot(self, host, length_ms):
        host.reboot()
        self.world.later(length_ms, host.start_worker)

    def kill_keeper(self, host, length_ms):
        host.kill_keeper()

    def partition(self, host, length_ms):
        world = self.world

        def look():
            if self.faults == ("partition",) and host.name in world.cut_off:
                self.checkers.unknown_is_not_free(world.servers[-1].site, {host.name})

        if host.name not in world.cut_off:
            world.cut_off.add(host.name)
            world.later(length_ms, lambda: world.cut_off.discard(host.name))
            if length_ms > TIMEOUT_MS:
                world.later(TIMEOUT_MS * 2 // 3, look)


class Stream(Scenario):
    """Narrow jobs keep every worker busy throughout, and one job needs the whole of the largest."""

    def _act(self):
        caller, cpus = Principal("ada", admin=True), [dict(host.total)["cpu"] // 1000 for host in self.hosts]
        if not self.checkers.jobs:
            self._submit(caller, JobSpec(command=["sleep", "2300"], array="1-12", name="first"))
            self.world.later(1700, self._act)
        elif self.stormy:
            if self.checkers.wide is None and self.world.now > 8000:
                wide = JobSpec(command=["sleep", "10"], cpu=max(cpus), key="wide")
                self._submit(caller, wide, self.checkers.wide_submitted)
            if self.checkers.queued() < 2 * sum(cpus):
                self._submit(caller, JobSpec(command=["sleep", str(self.rng.randint(2000, 5000))]))
            self.checkers.not_overtaken(by=6 * sum(cpus))
            self.world.later(150, self._act)


class Pausing(Scenario):
    """Pausable, short and urgent jobs, and users who pause them. Faults strike at the steps of a pause."""

    def __init__(self, seed, faults):
        super().__init__(seed, faults)
        for host in self.hosts:
            host.on_pause_step = self._aim

    def _strike(self):
        pass

    def _aim(self):
        if self.faults and self.stormy and self.rng.random() < 0.2:
            self.world.later(self.rng.choice([0, 1, 5]), self._fault)

    def _spec(self, jobs):
        rng, roll = self.rng, self.rng.random()
        needs = rng.choice([{}, {}, {"cpu": 2}, {"gpu": 1}, {"resource": {"licence": 1}}, {"array": "1-3"}])
        if roll < 0.4:
            options = {"pausable": True, "time": rng.choice([None, "2m", "10m"])}
            return JobSpec(command=["sleep", "40000"], grace="1s", **options, **needs)
        if roll < 0.9:
            options = rng.choice([{"time": "5s"}, {"time": "5s"}, {"priority": 1}])
            return JobSpec(command=["sleep", "2000"], grace="1s", **options, **needs)
        return super()._spec(jobs)

    def _change(self, caller, targets):
        def step(site):
            runs = [run for worker in site.view.workers.values() for run in worker.attempts()]
            paused = [run for run in runs if run.pause]
            if runs and (not paused or self.rng.random() < 0.5):
                site.apply(events.PauseJob([events.Target(self.rng.choice(runs).attempt.job)], caller.user))
            elif paused:
                chosen = [events.Target(self.rng.choice(paused).attempt.job)]
                site.apply(self.rng.choice([events.ResumeJob] * 3 + [events.Cancel])(chosen))

        if self.rng.random() < 0.8:
            self._post(step)
        else:
            super()._change(caller, targets)


class Bursts(Scenario):
    """Arrays of very short tasks. Faults, changes and other work come while their windows are full."""

    def _strike(self):
        pass

    def _act(self):
        rng, caller = self.rng, Principal("ada", admin=True)
        if self.stormy:
            if self.checkers.queued() < 10:
                spec = JobSpec(command=["sleep", str(rng.choice([1, 2, 10]))], grace="1s", array="1-250")
                self._submit(caller, spec, lambda job: self._disturb(caller, job))
            self.world.later(rng.randint(15_000, 35_000), self._act)

    def _disturb(self, caller, job):
        rng, targets = self.rng, [events.Target(job)]
        deeds = [
            *(self._fault, self._fault, self._fault, lambda: self._change(caller, targets)),
            lambda: self._change(caller, [events.Target(job, rng.randrange(250))]),
            lambda: self._submit(caller, JobSpec(command=["sleep", "10"], grace="1s", priority=1)),
            lambda: self._claim(caller, rng.choice([Kind.LEASE, Kind.BOOKING]), rng.randint(0, 2000)),
        ]
        for _ in range(2):
            self.world.later(rng.randint(15, 120), rng.choice(deeds))

"""One seeded run: people at work, faults for a while, and then peace until everything drains."""

from msgspec.structs import replace

from dibs.core import events
from dibs.model.errors import DibsError
from dibs.model.records import Claim
from dibs.model.resources import ONE_CPU
from dibs.model.settings import parse_settings
from dibs.model.spec import JobSpec, Workflow
from dibs.model.states import ClaimState, Kind
from dibs.server import submitting
from dibs.server.site import Caller
from tests.simulation.checkers import Checkers
from tests.simulation.parties import Host, Server
from tests.simulation.world import Disk, World

TIMEOUT_MS = 12_000
SETTINGS = parse_settings({"worker_timeout": f"{TIMEOUT_MS}ms", "site_resource": {"licence": 2}})
OUTAGES = ("crash_server", "freeze_server", "replace_server", "drop_link", "fail_commits")
"""None of these may cost an attempt."""
FAULTS = (*OUTAGES, "garble_link", "crash_worker", "reboot", "kill_keeper", "partition")
_STORM_MS, _PEACE_MS = 120_000, 1_200_000


class Scenario:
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
        world.run(90_000)
        self._post(
            lambda site: site.apply(events.Cancel([events.Target(job) for job in self._recurring(site)]))
        )
        for host in self.hosts:
            self._post(lambda site, name=host.name: site.apply(events.Drain(name, drained=False)))
        for _ in range(_PEACE_MS // 10_000):
            if not checkers.drained():
                world.run(10_000)
        checkers.at_the_end()
        return checkers

    def _recurring(self, site):
        return [job.id for job in site.core.tasks.jobs.values() if job.spans[0].terms.recurs]

    def _keep_a_server(self):
        if not self.world.servers and self.world.now >= self._down_until:
            Server(self.world, self.disk, SETTINGS)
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
        roll, caller = rng.random(), Caller(rng.choice(["ada", "bob"]), admin=True)
        if roll < 0.65 or not jobs:
            workflow = Workflow({"": self._spec(jobs)})

            def submit(site):
                return submitting.Submission(
                    site, caller, submitting.drafts(site, caller, workflow)
                ).commit()[""]

            self._post(submit, self.checkers.jobs.add)
        elif roll < 0.8:
            event = rng.choice([events.Cancel, lambda targets: events.Requeue(targets, admin=True)])
            target = events.Target(rng.choice(jobs[-6:]))
            self._post(lambda site: site.apply(event([target])))
        elif roll < 0.85:
            event = events.Drain(rng.choice(self.hosts).name, rng.random() < 0.4)
            self._post(lambda site: site.apply(event))
        else:
            self._claim(caller.user, rng.choice([Kind.LEASE, Kind.BOOKING]), rng.randint(0, 30_000))
        self.world.later(rng.choice([0, 1, 50, 2000, 6000]), self._act)

    def _spec(self, jobs):
        rng = self.rng
        run_ms, options = rng.choice([200, 2000, 9000, 25_000]), {}
        extras = [
            *({"array": "1-4"}, {"nodes": 2}, {"each_worker": True}, {"each_worker": True, "service": True}),
            *({"cpu": 2}, {"gpu": 0.6}, {"resource": {"licence": rng.randint(1, 2)}}, {"retries": 1}),
            *({"preemptible": True}, {"priority": 1}, {"time": "5s"}, {"time": "30s"}, {"lost_retries": 0}),
            {"after_any": [str(rng.choice(jobs))]} if jobs else {},
        ]
        for extra in rng.sample(extras, 2):
            options |= extra
        if rng.random() < 0.3:
            options["prepare"] = "true"
        if rng.random() < 0.15:  # Short enough for a window.
            run_ms, options = 10, {"array": "1-40"}
        return JobSpec(command=["sleep", str(run_ms)], grace="1s", **options)

    def _claim(self, user, kind, lead_ms):
        def take(site):
            wish = Claim(site.store.next_id(), kind, user, ONE_CPU, ClaimState.WAITING, site.now, ttl_ms=8000)
            if kind is Kind.LEASE:
                return site.apply(events.TakeLease(wish))
            wish = replace(
                wish, state=ClaimState.CONFIRMED, start=site.now + lead_ms, end=site.now + lead_ms + 10_000
            )
            if booking := site.core.planner(site.now).find(wish).booking:
                site.apply(events.Book([booking]))
            return booking and (booking.id, booking.start)

        self._post(take, lambda booked: booked and self.checkers.bookings.update([booked]))

    def _strike(self):
        if self.stormy:
            fault, length_ms = self.rng.choice(self.faults), self.rng.choice([10, 1500, 7000, 15_000, 30_000])
            host = self.rng.choice(self.hosts)
            self.world.note(fault, host.name, length_ms)
            getattr(self, fault)(host, length_ms)
            self.world.later(self.rng.choice([1, 100, 3000, 12_000]), self._strike)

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
        Server(self.world, self.disk, SETTINGS)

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

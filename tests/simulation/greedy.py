"""A greedy member tries options at random, while a modest one asks for one GPU at a time.

The rule under test: no combination of options lets a member keep more than they are allowed while someone
else waits. The greedy member's jobs run for ever and ignore TERM. What they hold is read from the database.
"""

import json
from collections import Counter
from functools import partial

from msgspec.structs import replace

from dibs.config.settings import parse_settings
from dibs.core import events
from dibs.model.jobs.spec import JobSpec
from dibs.model.records import Claim, Group, Quota
from dibs.model.resources import Device, Needs, settled
from dibs.model.states import ClaimState, Kind
from dibs.server.api.principal import Principal
from dibs.server.api.schemas import Retry
from dibs.server.claims import site_resources
from dibs.server.jobs import retry, validate
from tests.simulation.checkers import held_by
from tests.simulation.scenario import TIMEOUT_MS, Scenario
from tests.simulation.world import START

GIB = 2**30
QUOTA = {"cpu": 3000, "gpu": 2000, "mem": 3 * GIB}
RECLAIM_MS, SHORT_GRACE_MS, SLACK_MS = 20_000, 60_000, 5000
TIME_LIMITS = {"max_time": "90s", "max_grace": "4s", "max_booking_length": "60s", "max_booking_ahead": "60s"}
FOR_EVER = str(10**10)
_LENGTH_MS = 400_000
_RUNNING = (
    "SELECT a.worker, granted, pauses, terms.terms, claim FROM attempts a "
    "JOIN spans s ON s.job = coalesce(heir_job, a.job) AND s.first = coalesce(heir_position, position) "
    "JOIN terms ON terms.id = s.terms WHERE a.ended_at IS NULL AND started_at IS NOT NULL"
)
_NEEDS = (
    *({"cpu": 2}, {"cpu": "1..4"}, {"cpu": "all"}, {"cpu": 0.1}, {"gpu": 1}, {"gpu": 1}, {"gpu": 2}),
    *({"gpu": "1..2"}, {"gpu": 0.1}, {"gpu": 0.6}, {"gpu_mem": "9GiB"}, {"device": "1"}, {"mem": 0}),
    *({"mem": "1MiB", "mem_peak": "3GiB"}, {"mem": "1MiB..4GiB"}, {"require": ["name=w0"]}),
    *({"gpu": 1, "gpu_mem": "10GiB"}, {"device": "0,1"}),
)
_POOLED = ({"resource": {"licence": 1}}, {"resource": {"licence": 2}}, {"resource": {"licence": "1..3"}}) * 4
_OPTIONS = (
    *({"preemptible": True}, {"preemptible": True}, {"array": "1-8"}, {"array": "1-8"}, {"grace": "300d"}),
    *({"grace": "300d"}, {"time": "30d"}, {"time": "8s"}, {"time": "20s"}, {"service": True}, {"nodes": 2}),
    *({"each_worker": True}, {"kind": "urgent"}, {"retries": 9}, {"prepare": "true"}, {"cache": True}),
    *({"at": "+5s"}, {"deadline": "+30s"}, {"notify": "started"}, {"grid": {"a": ["1", "2", "3"]}}),
    *({"pausable": True}, {"pausable": True}),
    *({"time": "8s", "requeue_on": "timeout"}, {"mem": "1GiB", "mem_up_to": "64GiB"}),
    *(
        {"prepare": FOR_EVER, "prepare_cpu": "1..4"},
        {"prepare": "5000", "prepare_cpu": 3, "prepare_mem": "3GiB"},
    ),
)


class Greedy(Scenario):
    """`rule` says what limits the greedy member: a quota of some kind, or the other member's guarantee.

    Under the rule `pool`, the quota also limits the site's three licences, and the modest member needs one.
    """

    def __init__(self, seed, rule, faults=()):
        super().__init__(seed, faults)
        self.rule, self.timed = rule, self.rng.random() < 0.3
        self._pooled = rule == "pool"
        self._quota = QUOTA | {"licence": 2} if self._pooled else QUOTA
        self.checkers.licences = 3
        self._needs = _NEEDS + _POOLED * self._pooled
        self.settings = parse_settings(
            {
                "worker_timeout": f"{TIMEOUT_MS}ms",
                "reclaim_within": f"{RECLAIM_MS}ms",
                "kinds": {"urgent": {"priority": 5}},
                "site_resource": {"licence": 3} if self._pooled else {},
                **(TIME_LIMITS if self.timed else {}),
            }
        )
        for host in self.hosts:
            host.total, host.devices = (("cpu", 4000), ("mem", 4 * GIB)), (Device("0", 10 * GIB), Device("1"))
            host.ignores_term = True
        self._jobs, self._claims = [], []
        self._waiting = self._over_since = None
        self._firm = Counter()
        self.waits = []
        self.most_held = 0

    def run(self):
        for host in self.hosts:
            host.start_worker()
        self._keep_a_server()
        self.world.later(1000, lambda: self._post(self._govern, lambda _: self._begin()))
        self.world.run(_LENGTH_MS, until=lambda: self.checkers.broken)
        return self.checkers

    def _govern(self, site):
        quota = Quota(tuple(self._quota.items()))
        changes = {
            "user": [events.SetQuota("greedy", quota, admin=True)],
            "default": [events.SetQuota(None, quota, admin=True)],
            "group": [events.SetGroup("all", Group("all", ("greedy", "friend"), quota), admin=True)],
            "guarantee": [
                events.SetGroup("own", Group("own", ("modest",), guarantee=(("gpu", 2000),)), admin=True)
            ],
        }
        for event in changes["user" if self._pooled else self.rule]:
            site.apply(event)

    def _begin(self):
        self._grab()
        self._watch()
        self.world.later(self.rng.randint(5000, 30_000), self._ask)

    # The greedy member

    def _grab(self):
        user = self.rng.choice(["greedy", "friend"]) if self.rule == "group" else "greedy"
        deed = self.rng.choice(
            [self._job] * 4 + [self._book, self._book, self._lease, self._alter, self._alter]
        )
        deed(Principal(user, admin=False))
        self.world.later(self.rng.choice([1, 500, 3000, 9000]), self._grab)

    def _some(self, choices, most):
        return {
            key: value
            for one in self.rng.sample(choices, self.rng.randint(0, most))
            for key, value in one.items()
        }

    def _job(self, caller):
        options = self._some(self._needs, 2) | self._some(_OPTIONS, 4)
        if self._claims and self.rng.random() < 0.2:
            claim = self.rng.choice(self._claims[-3:])
            options[claim.kind] = str(claim.id)
        if self._jobs and self.rng.random() < 0.1:
            options["after_failure"] = [f"{self.rng.choice(self._jobs)}{self.rng.choice(['', '.1'])}"]
        self._submit(caller, JobSpec(command=["sleep", FOR_EVER], **options), self._jobs.append)

    def _claim_of(self, site, caller, kind, needs):
        alone = kind is Kind.BOOKING and site_resources.alone(Needs(**needs), caller.user, site.settings)
        shape = alone or validate.shape(Needs(**needs), caller.user, site.settings)
        return Claim(site.store.next_id(), kind, caller.user, shape, ClaimState.WAITING, site.now)

    def _book(self, caller):
        needs, asap = self._some(self._needs, 2), self.rng.random() < 0.5
        lead_ms, length_ms = self.rng.choice([0, 2000, 50_000]), self.rng.choice([12_000, 40_000, 10**12])

        def book(site):
            request = self._claim_of(site, caller, Kind.BOOKING, needs)
            request.state, request.start = ClaimState.CONFIRMED, site.now + lead_ms
            request.end = request.start + length_ms
            if booking := site.view.planner(site.now).find(request, asap).booking:
                site.apply(events.Book([booking]))
                self._claims.append(booking)

        self._post(book)

    def _lease(self, caller):
        needs, wait, fill = self._some(self._needs, 2), self.rng.random() < 0.5, self.rng.random() < 0.5

        def lease(site):
            request = replace(self._claim_of(site, caller, Kind.LEASE, needs), ttl_ms=10**9, fill=fill)
            site.apply(events.TakeLease(request, wait))
            self._claims.append(request)

        self._post(lease)

    def _alter(self, caller):
        if not (self._jobs and self._claims):
            return
        target, claim = events.Target(self.rng.choice(self._jobs[-8:])), self.rng.choice(self._claims[-4:])
        everything = [events.Target(job) for job in self._jobs]

        def extend(site):
            live = site.view.claims.get(claim.id)
            longer = (
                live
                and live.kind is Kind.BOOKING
                and not live.ended_at
                and replace(live, end=live.end + 10**9)
            )
            if booking := longer and site.view.planner(site.now).find(longer).booking:
                site.apply(events.Book([booking]))

        def resize(site, needs):
            live = site.view.claims.get(claim.id)
            if live and live.kind is Kind.BOOKING and not live.ended_at:
                shape = site_resources.resized(
                    live, Needs(**needs), settled(live.shape, live.grant), site.settings
                )
                wanted = replace(live, shape=shape, grant=(), start=max(live.start, site.now))
                booking = site.view.planner(site.now).find(wanted).booking
                if booking and not site.view.jobs_left_out(booking):
                    site.apply(events.Book([replace(booking, start=live.start)]))

        steps = [
            extend,
            partial(resize, needs=self._some(self._needs, 2)),
            lambda site: site.apply(events.EndClaims([claim.id])),
            lambda site: site.apply(events.EndClaims([claim.id])),
            lambda site: site.apply(events.Cancel([target])),
            lambda site: site.apply(events.PauseJob(everything, caller.user, accepted=True)),
            lambda site: site.apply(events.ResumeJob(everything, accepted=True)),
            lambda site: site.apply(events.Requeue([target], continues=True)),
            lambda site: site.apply(events.UpdateJob(target, extra_ms=10**9)),
            lambda site: site.apply(events.UpdateJob(target, needs=Needs(mem=0, gpu=2))),
            lambda site: site.apply(events.UpdateJob(target, needs=Needs(cpu=4), start_at=site.now + 2000)),
            lambda site: retry.retry_tasks(site, caller, [target], Retry(ids=[], time="30d", mem=0)),
        ]
        self._post(self.rng.choice(steps))

    # The modest member, and the checks

    def _ask(self):
        def asked(job):
            self._waiting = job, self.world.now

        gpus = 2 if self.rule == "guarantee" and self.rng.random() < 0.5 else 1
        more = {} if self.rule == "guarantee" else {"mem": "1GiB"}
        more |= {"resource": {"licence": 1}} if self._pooled else {}
        self._submit(
            Principal("modest", admin=False), JobSpec(command=["sleep", "3000"], gpu=gpus, **more), asked
        )

    def _watch(self):
        self.world.later(500, self._watch)
        expect, now = self.checkers.expect, self.world.now
        firm, whole = self._held()
        if self._waiting:
            job, since = self._waiting
            beyond = any(whole[name.replace("mem", "mem_peak")] > most for name, most in self._quota.items())
            if any(key[0] == job for key in self.checkers.started):
                self._waiting = None
                self.waits.append(now - since)
                self.world.later(self.rng.randint(10_000, 40_000), self._ask)
            elif self.rule != "guarantee" and (not beyond or firm - self._firm or self._no_gap_on_a_gpu()):
                self._waiting = job, now  # Waiting for work that is within its quota breaks no rule.
            grace_ms = 4000 if self.timed else SHORT_GRACE_MS
            longest_ms = grace_ms + SLACK_MS + (RECLAIM_MS if self.rule == "guarantee" else 0)
            expect(now - since <= longest_ms, f"job {job} has waited for over {longest_ms} ms")
        self._firm = firm.copy()
        self.most_held = max(self.most_held, whole["cpu"])
        firm["mem"] = firm["mem_peak"]
        over = self.rule != "guarantee" and any(firm[name] > most for name, most in self._quota.items())
        self._over_since = (self._over_since or now) if over else None
        # A booking may open in the moment before the end of the job before it is reported.
        expect(now - (self._over_since or now) < SLACK_MS, f"more than the quota cannot be preempted: {firm}")
        for host in self.hosts if self.timed else ():
            for key in host.processes | host.steps:
                expect(host.ran_ms(key) <= 94_000, f"{key} has outlasted max_time and max_grace")

    def _no_gap_on_a_gpu(self):
        """Whether work that cannot be preempted needs every GPU before a job with `max_time` would end."""
        if not self.timed:
            return False
        end, grants = START + self.world.now + 90_000, []
        for (claim,) in self.checkers.rows("SELECT claim FROM claims WHERE closed_at IS NULL"):
            if (claim := json.loads(claim))["state"] in ("confirmed", "active") and claim["start"] < end:
                grants.append((claim["worker"], claim["grant"]))
        for worker, granted, pauses, spec, _ in self.checkers.rows(_RUNNING):
            kept_paused = json.loads(pauses or "{}").get("current", {}).get("held_by")
            if not (kept_paused or json.loads(spec).get("preemptible")):
                grants.append((worker, json.loads(granted)))
        taken = {(worker, name) for worker, grant in grants for name, _ in grant if name.startswith("gpu:")}
        return len(taken) == 2 * len(self.hosts)

    def _held(self):
        """Returns what the greedy members hold that cannot be preempted, and all that they hold."""
        firm, whole = Counter(), Counter()
        for _, granted, pauses, spec, claim in self.checkers.rows(_RUNNING):
            grant, spec = held_by(granted, pauses), json.loads(spec)
            if spec["user"] != "modest":
                self.checkers.expect(self.rule == "guarantee" or "mem" in grant, "a job has no memory limit")
                if spec.get("claim"):  # Its booking counts, even if the job's CPUs are not from there.
                    grant.pop("licence", None)
                whole.update({} if claim else grant)
                firm.update({} if claim or spec.get("preemptible") else grant)
        for (claim,) in self.checkers.rows("SELECT claim FROM claims WHERE closed_at IS NULL"):
            if (claim := json.loads(claim)).get("holds_room"):
                firm.update(dict(claim["grant"]))
                whole.update(dict(claim["grant"]))
        return firm, whole

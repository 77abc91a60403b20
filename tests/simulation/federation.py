"""Three sites that book at each other, with the production coordinator and lender, through seeded faults."""

from types import SimpleNamespace

from msgspec import json, msgpack
from msgspec.structs import replace

from dibs.config.settings import parse_settings
from dibs.core import events
from dibs.model.errors import DibsError, StoreError
from dibs.model.multi_site import MultiSiteBooking, PeerBooking, SiteBooking
from dibs.model.protocol.peer_messages import BookingRequest, Standings, Steps, Verb
from dibs.model.protocol.worker_messages import Report
from dibs.model.records import Claim, WorkerInfo
from dibs.model.resources import ONE_CPU
from dibs.model.states import LIVE_CLAIM, ClaimState, Kind
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.peers.inbound.bookings import PeerBookings, Rights
from dibs.server.peers.outbound.coordinator import Coordinator
from dibs.store.store import Store
from tests.simulation.world import START, Disk, World

SETTINGS = parse_settings({"worker_timeout": "100d"})
CPUS, SLOT_MS = 2, 20_000
FAULTS = ("crash", "crash_at_next_commit", "partition", "garble_link", "fail_commits")
_STORM_MS, _PEACE_MS = 70_000, 110_000
NO_WORKERS = SimpleNamespace(built_in=None, transmit=lambda worker, packet: None)


class Member:
    """A site. Only its disk outlives a crash."""

    def __init__(self, federation, name):
        self._federation, self._world, self.name = federation, federation.world, name
        self.disk = Disk(self._world, self._committed)
        self.site, self.doomed, self.down_until = None, False, 0
        self._keep_up()

    def now(self):
        return START + self._world.now

    def steady(self):
        return self._world.now

    def later(self, delay_ms, callback):
        store = self._store
        return self._world.later(delay_ms, lambda: self._store is store and callback())

    def _keep_up(self):
        if not self.site and self._world.now >= self.down_until:
            try:
                self._store = Store(self.disk)
                self.site = site = CommitLoop(self.name, self._store, SETTINGS, self, NO_WORKERS, self.crash)
                self.coordinator = Coordinator(site, self, lambda to, steps: self._send(site, to, steps))
            except StoreError:
                self.crash()
        if self.site and not any(worker.online for worker in self.site.view.workers.values()):
            joined = events.Joined(WorkerInfo("w", (("cpu", 1000 * CPUS),)), Report(0))
            self.post(lambda: self.site.apply(joined))
        self._world.later(700, self._keep_up)

    def crash(self):
        self.site = self._store = None

    def _committed(self):
        self._federation.check(self)
        if self.doomed and self.site:  # What it has committed, nobody hears of.
            self.doomed = False
            self.crash()

    def post(self, step, done=lambda answer: None):
        if site := self.site:
            site.post(
                step, lambda answer: self.site is site and not isinstance(answer, DibsError) and done(answer)
            )

    def _send(self, site, to, message):
        if self.site is site:
            self._federation.carry(self.name, to, message)

    def receive(self, sender, message):
        if site := self.site:
            if isinstance(message, Standings):
                self.coordinator.on_standings(sender, message.standings)
                return
            lender = PeerBookings(site, Rights(sender, "nobody"))
            self.post(
                lambda: Standings([lender.take(step) for step in message.steps]),
                lambda standings: self._send(site, sender, standings),
            )

    def rows(self, kind, table, where="true"):
        found = self.disk.execute(f"SELECT {table[:-1]} FROM {table} WHERE {where}")
        return [json.decode(row[0], type=kind) for row in found]

    def claims(self):
        return {claim.id: claim for claim in self.rows(Claim, "claims", "closed_at IS NULL")}


class Federation:
    def __init__(self, seed, faults=FAULTS):
        self.world = World(seed)
        self.rng, self.faults, self.stormy = self.world.rng, faults, True
        self.broken, self.members = [], {}
        self.meddled, self.cancelled, self.confirmed = set(), set(), set()
        for name in "abc":
            self.members[name] = Member(self, name)

    def carry(self, sender, to, message):
        world, data = self.world, msgpack.encode(message)
        if {sender, to} & world.cut_off or self.rng.random() < world.loss:
            return
        for _ in range(1 + (self.rng.random() < world.repeats)):
            delay_ms = self.rng.choice([200, 3000, 40_000] if self.rng.random() < world.delays else [1, 2, 5])
            world.later(
                delay_ms,
                lambda: self.members[to].receive(sender, msgpack.decode(data, type=Steps | Standings)),
            )

    def run(self):
        world = self.world
        world.later(1000, self._act)
        if self.faults:
            world.later(1500, self._strike)
        world.run(_STORM_MS, until=lambda: self.broken)
        self.stormy, world.loss, world.repeats, world.delays, world.failures = False, 0, 0, 0, 0
        world.run(_PEACE_MS, until=lambda: self.broken)
        if not self.broken:
            self._at_the_end()
        return self

    def _slot(self):
        """Mostly far off, and sometimes so near that it opens and ends during the run."""
        near = self.rng.random() < 0.2
        return START + (
            self.world.now + self.rng.randint(0, 9000)
            if near
            else 10**7 + self.rng.randint(0, 30) * SLOT_MS // 2
        )

    def _act(self):
        if self.stormy:
            member, action = self.rng.choice(list(self.members.values())), self.rng.choice(self._ACTIONS)
            member.post(lambda: action(self, member), lambda then: then and then())
            self.world.later(self.rng.choice([0, 3, 500, 4000]), self._act)

    def _book(self, member):
        start, name = self._slot(), f"j{self.rng.getrandbits(40)}"
        sites = self.rng.sample(sorted(self.members), self.rng.randint(2, 3))
        wish = BookingRequest(ONE_CPU, start, start + SLOT_MS)
        parts = [
            SiteBooking(f"{name}.{one}", None if one == member.name else one, one, wish) for one in sites
        ]
        member.coordinator.begin(MultiSiteBooking(name, "ada", parts, member.site.now))

    def _some_joint(self, member):
        live = member.site.view.claims
        joints = [
            joint
            for joint in member.site.store.peers.live_multi_site_bookings()
            if joint.live and all(part.claim in live for part in joint.live)
        ]
        return self.rng.choice(joints) if joints else None

    def _change(self, member):
        if (joint := self._some_joint(member)) and joint.at_rest:
            claims = [member.site.view.claims[part.claim] for part in joint.live]
            start, end = claims[0].start, claims[0].end + 5000
            if self.rng.random() < 0.7 and not any(claim.holds_capacity for claim in claims):
                start = max(member.site.now, self.rng.choice([self._slot(), start + 5000, start - 5000]))
                end = start + claims[0].end - claims[0].start
            member.coordinator.change(
                joint, {part.ref: BookingRequest(ONE_CPU, start, end) for part in joint.live}
            )

    def _cancel(self, member):
        if joint := self._some_joint(member):
            member.site.apply(events.EndClaims([part.claim for part in joint.live]))
            return lambda: self.cancelled.add(joint.id)
        return None

    def _rival(self, member):
        site, start = member.site, max(member.site.now, self._slot())
        wish = Claim(site.store.next_id(), Kind.BOOKING, "bob", ONE_CPU, ClaimState.CONFIRMED, site.now)
        if (
            booking := site.view.planner(site.now)
            .find(replace(wish, start=start, end=start + SLOT_MS))
            .booking
        ):
            site.apply(events.Book([booking]))

    def _meddle(self, member):
        """An owner's admin cancels something that was lent."""
        if loans := [
            loan for loan in member.rows(PeerBooking, "loans") if loan.token and (loan.hold or loan.booking)
        ]:
            loan = self.rng.choice(loans)
            self.meddled.add(loan.ref.partition(".")[0])
            member.site.apply(events.EndClaims([loan.hold or loan.booking]))

    _ACTIONS = (*[_book] * 6, *[_change] * 6, _cancel, _rival, _meddle)

    def _strike(self):
        if self.stormy:
            member, length_ms = (
                self.rng.choice(list(self.members.values())),
                self.rng.choice([10, 1500, 9000, 35_000]),
            )
            getattr(self, self.rng.choice(self.faults))(member, length_ms)
            self.world.later(self.rng.choice([100, 3000, 12_000, 20_000]), self._strike)

    def _for_a_while(self, length_ms, **values):
        vars(self.world).update(values)
        self.world.later(length_ms, lambda: vars(self.world).update(dict.fromkeys(values, 0)))

    def crash(self, member, length_ms):
        member.crash()
        member.down_until = self.world.now + length_ms

    def crash_at_next_commit(self, member, length_ms):
        """In the middle of a booking."""
        other = self.rng.choice(list(self.members.values()))
        other.post(lambda: self.rng.choice([self._book, self._change])(other))
        member.down_until = self.world.now + length_ms
        self.world.later(self.rng.randint(0, 25), lambda: setattr(member, "doomed", True))

    def partition(self, member, length_ms):
        self.world.cut_off.add(member.name)
        self.world.later(length_ms, lambda: self.world.cut_off.discard(member.name))

    def garble_link(self, member, length_ms):
        self._for_a_while(
            length_ms, **{kind: self.rng.choice([0.05, 0.4]) for kind in ("loss", "repeats", "delays")}
        )

    def fail_commits(self, member, length_ms):
        self._for_a_while(length_ms, failures=0.2)

    def _expect(self, truth, what):
        if not truth:
            self.broken.append(f"at {self.world.now} ms, {what}")

    def _lent(self, coordinator, part):
        """The live claims that the part has at its own site."""
        owner = self.members[part.site or coordinator.name]
        loan = owner.disk.execute("SELECT loan FROM loans WHERE ref = ?", (part.ref,)).fetchone()
        loan, claims = loan and json.decode(loan[0], type=PeerBooking), owner.claims()
        found = [claims[one] for one in (loan.booking, loan.hold) if one in claims] if loan else []
        return [claim for claim in found if claim.state in LIVE_CLAIM]

    def check(self, member):
        """After a commit. What it shows as confirmed is claimed for good at every site, and no room twice."""
        if (changes := member.disk.changes()) == vars(member).get("checked"):
            return
        member.checked, claims, now = changes, member.claims(), member.now()
        live = [claim for claim in claims.values() if claim.state in LIVE_CLAIM and claim.site is None]
        for moment in {max(claim.start, now) for claim in live}:
            held = sum(claim.start <= moment < claim.end for claim in live)
            self._expect(held <= CPUS, f"{member.name} has promised {held} CPUs")
        for joint in member.rows(MultiSiteBooking, "joints", "closed_at IS NULL"):
            for part in joint.live if joint.id not in self.meddled else ():
                claim = claims.get(part.claim)
                if (
                    claim
                    and claim.state is ClaimState.CONFIRMED
                    and (part.ref, claim.start, claim.end) not in self.confirmed
                ):
                    self.confirmed.add((part.ref, claim.start, claim.end))
                    for other in joint.parts:
                        reach = max(claim.start, now)
                        for lent in sorted(self._lent(member, other), key=lambda lent: lent.start):
                            firm = lent.state is not ClaimState.TENTATIVE or lent.expires_at > lent.end
                            reach = max(reach, lent.end) if firm and lent.start <= reach else reach
                        self._expect(reach >= claim.end, f"{part.ref} is confirmed, and {other.ref} is not")

    def _at_the_end(self):
        accounted = {name: set() for name in self.members}
        for member in self.members.values():
            claims = member.claims()
            for joint in member.rows(MultiSiteBooking, "joints"):
                self._expect(joint.at_rest, f"{joint.id} never came to rest")
                lent = [self._lent(member, part) for part in joint.parts]
                shown = [claims[part.claim] for part in joint.parts if part.claim in claims]
                shown = [claim for claim in shown if claim.state in LIVE_CLAIM]
                task_ranges = {
                    (claim.start, claim.end) for claim in (*shown, *(one for ones in lent for one in ones))
                }
                whole = (
                    len(shown) == len(lent) and all(len(ones) == 1 for ones in lent) and len(task_ranges) == 1
                )
                self._expect(
                    whole or not task_ranges, f"{joint.id} is neither all booked nor none: {shown} {lent}"
                )
                self._expect(
                    not (task_ranges and joint.id in self.cancelled), f"{joint.id} outlived its cancel"
                )
                self._expect(
                    bool(task_ranges) == bool(joint.live), f"{joint.id} is out of step with its claims"
                )
                for part, ones in zip(joint.parts, lent, strict=True):
                    accounted[part.site or member.name].update(one.id for one in ones)
        for name, member in self.members.items():
            for claim in [claim for claim in member.claims().values() if claim.state in LIVE_CLAIM]:
                self._expect(claim.state is not ClaimState.TENTATIVE, f"{claim} is tentative still")
                self._expect(
                    claim.user == "bob" or claim.site or claim.id in accounted[name], f"{claim} is nobody's"
                )

    def outcomes(self):
        joints = [
            joint for member in self.members.values() for joint in member.rows(MultiSiteBooking, "joints")
        ]
        return {(joint.change > 1, joint.verb is Verb.SETTLE) for joint in joints}

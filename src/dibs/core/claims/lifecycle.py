"""Moves claims through their life: waiting, opening, ending and giving their capacity back.

A claim is a lease, a booking or downtime. A lease that waits sits in a lane like any task, and a booking that
has not opened is on its worker's calendar.

An open claim holds its capacity as an attempt does, so earmarks, quotas and fair share need not know about
claims. To the tasks inside it, an open claim is a small worker with a queue of its own. When a claim ends,
those tasks are stopped, and its capacity is free only once they have gone.
"""

from collections import defaultdict
from heapq import heappop, heappush

from msgspec.structs import replace

from dibs.core.claims.expired_tasks import ExpiredTasks
from dibs.core.claims.offers import filled
from dibs.core.claims.timeline import Timeline
from dibs.core.due_times import DueTimes
from dibs.core.events import EventContext
from dibs.core.jobs.attempts import Attempts
from dibs.core.jobs.tasks import Tasks
from dibs.core.jobs.user_limits import UserLimits
from dibs.core.placement.earmarks import Earmarks
from dibs.core.queue.guarantees import Guarantees
from dibs.core.queue.queue import Lane, Queue
from dibs.core.queue.shares import Shares
from dibs.core.workers.active_attempt import ActiveAttempt
from dibs.core.workers.capacity import Capacity, exceeded, give, lacking, take
from dibs.core.workers.fleet import Fleet
from dibs.core.workers.worker import CLOSING, WorkerState
from dibs.model.policy import Policy
from dibs.model.records import SITE_POOLS, Attempt, Claim, SchedulingSpec, TaskRange, WorkerInfo
from dibs.model.resources import Amounts, Shape
from dibs.model.states import ENDED, LIVE_CLAIM, ClaimState, Kind, Reason, State
from dibs.model.text.escaping import listed
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import MINUTE

_SHORTEST_LEASE_MS = MINUTE
"""A gap before a booking that is shorter than this is leased only if the lease's ttl fits in it."""
_ENDED_BY_DIBS = {ClaimState.EXPIRED: "expire", ClaimState.DISPLACED: "displace"}


class Claims:
    """Holds the live leases, bookings and downtime, and opens and ends each at its time."""

    def __init__(
        self,
        context: EventContext,
        policy: Policy,
        queue: Queue,
        tasks: Tasks,
        fleet: Fleet,
        runs: Attempts,
        shares: Shares,
        earmarks: Earmarks,
        limits: UserLimits,
        guarantees: Guarantees,
    ) -> None:
        self._context = context
        self._policy = policy
        self._queue = queue
        self._tasks = tasks
        self._fleet = fleet
        self._runs = runs
        self._shares = shares
        self._earmarks = earmarks
        self._limits = limits
        self._guarantees = guarantees
        self.live: dict[int, Claim] = {}
        """The claims that have not ended, or that still hold capacity."""
        self.expired_tasks = ExpiredTasks(context, tasks, runs, self.live)
        self.open: dict[int, WorkerState] = {}
        """Maps each open claim to its inside, as a worker."""
        self.waiting: dict[int, TaskRange] = {}
        self._starts: list[tuple[int, int]] = []
        self._due: dict[int, None] = {}
        """The bookings whose time has come, but whose capacity is not free yet."""
        self._used_at: dict[int, int] = {}
        self.tentative: dict[int, None] = {}
        self.open_bookings: dict[int, None] = {}
        """The open claims that are not leases."""
        self._ending: dict[int, None] = {}
        """The claims that have ended, and wait for their tasks to go."""
        self._pools_version = 0
        """The version of the site's pools at which their deadlines were last set."""
        self._reviews = DueTimes[int]()
        """When each lease and tentative booking must next be looked at. Events do not visit thousands."""
        self.proxies: dict[str, WorkerState] = {}
        """The proxy workers, which stand for capacity that is claimed at other sites.

        They are not in the fleet, so a proxy gets only the tasks that were submitted to its claim.
        """

    def load(self, claim: Claim) -> None:
        self.live[claim.id] = claim
        if claim.kind is Kind.LEASE:
            # Nobody could renew while the server was down.
            claim.expires_at = self._context.now + claim.ttl_ms
        if claim.holds_capacity:
            self._occupy(claim, loading=True)
            if claim.state not in LIVE_CLAIM:
                self._ending[claim.id] = None
        elif claim.kind is Kind.LEASE:
            self.enqueue(claim)
        else:
            self.schedule(claim)
        if claim.kind is Kind.LEASE:
            self._reviews.set(claim.id, self._context.now)

    def touch(self, claim: Claim) -> None:
        """Marks a claim as changed, so that it is stored."""
        self._context.changes.claims[claim.id] = claim
        if claim.kind is Kind.LEASE:
            self.watch_lease(claim)

    def watch_lease(self, lease: Claim) -> None:
        """Notes when a lease expires. `touch` does this too."""
        self._reviews.set(lease.id, self._expires_at(lease))

    def notify_owner(self, claim: Claim, note: str) -> None:
        """Notes on a claim what has happened to it, and sends that note to its owner."""
        if note != claim.note:
            claim.note = note
            self._context.changes.notices.append((claim.user, f"{claim.kind} {claim.id}: {note}"))
            self._context.audit(f"{claim.kind}.change", claim.id, claim.user, note)
        self.touch(claim)

    def note_new_end(self, claim: Claim) -> None:
        """Has the tasks in an open claim take its changed end as their deadline."""
        self._runs.deadlines.moved_claims[claim.id] = None

    def worker_of(self, claim: Claim) -> WorkerState:
        name = claim.worker or ""
        if claim.site is None:
            return self._fleet.pools if name == SITE_POOLS else self._fleet.workers[name]
        if name not in self.proxies:
            labels = claim.labels if claim.worker_labels is None else claim.worker_labels
            proxy = self.proxies[name] = WorkerState(WorkerInfo(name, (), claim.devices, labels=labels))
            proxy.total, proxy.free, proxy.online = dict(claim.grant), dict(claim.grant), True
        return self.proxies[name]

    def places_of(self, claim: Claim) -> tuple[WorkerState, ...]:
        """Returns the places whose calendars list a booking: its worker, the site's pools, or both."""
        return self._fleet.places(self.worker_of(claim), claim.grant)

    def spec(self, claim: Claim) -> SchedulingSpec:
        lease = claim.kind is Kind.LEASE
        limit_ms = claim.end - claim.start if claim.worker else self._limits.lease_age(claim)[0]
        gap_ms = min(claim.ttl_ms, _SHORTEST_LEASE_MS)
        return SchedulingSpec(
            claim.user,
            claim.shape,
            0,
            0,
            limit_ms,
            claim.priority,
            least_gap_ms=gap_ms,
            lease=lease,
            group=claim.group,
        )

    def named(self, ids: list[int]) -> str:
        """Describes some ids of jobs and claims for a message, such as `job 3, booking 5`."""
        groups, live = defaultdict[str, list[int]](list), self.live
        for one in filter(None, dict.fromkeys(ids)):
            groups[live[one].kind if one in live else "job"].append(one)
        names = [listed(kind, its) for kind, its in groups.items()]
        return ", ".join(names + ["the end of an allocation"] * (CLOSING in ids)) or "nothing"

    def end_of(self, claim: Claim) -> int:
        """Returns when a claim must end. A lease may have to end early for a booking."""
        parent_claim = self.open[claim.id].parent_claim if claim.id in self.open else None
        return min(claim.end, parent_claim.deadline) if parent_claim else claim.end

    def enqueue(self, lease: Claim) -> None:
        self.live[lease.id] = lease
        task_range = self.waiting[lease.id] = TaskRange(
            lease.id, 0, 1, self.spec(lease), State.QUEUED, lease.created_at
        )
        self._queue.add(task_range)
        self.touch(lease)

    def grant_waiting(
        self, lane: Lane, worker: WorkerState, grant: Amounts, capacity: Capacity, yields: bool
    ) -> None:
        lease = self.live[lane.head.job]
        if lease.fill:
            grant = filled(grant, worker.free, capacity)
        self._queue.moved(lane)
        self._queue.remove(self.waiting.pop(lease.id))
        self.grant(lease, worker, grant, yields)

    def grant(self, lease: Claim, worker: WorkerState, grant: Amounts, yields: bool) -> None:
        """Opens a lease. It keeps an end that it already has, if that is before its longest age."""
        now = self._context.now
        lease.worker, lease.grant, lease.yields = worker.name, grant, yields
        lease.start, lease.end = now, min(now + self._limits.lease_age(lease)[0], lease.end or NEVER)
        lease.expires_at = now + lease.ttl_ms
        self.live[lease.id] = lease
        self.activate(lease)

    def schedule(self, booking: Claim) -> None:
        for place in self.places_of(booking):
            place.calendar.add(booking)
            self._fleet.touch(place)
        self._shares.add_booking(booking)
        if booking.state is ClaimState.TENTATIVE:
            self.tentative[booking.id] = None
            self._reviews.set(booking.id, self._expires_at(booking))
        else:
            heappush(self._starts, (booking.start, booking.id))

    def unschedule(self, booking: Claim) -> None:
        for place in self.places_of(booking):
            place.calendar.drop(booking)
            self._fleet.touch(place)
        self._shares.drop_booking(booking)
        self._due.pop(booking.id, None)
        if booking.id in self.tentative:
            del self.tentative[booking.id]
            self._reviews.set(booking.id, NEVER)
        self.proxies.pop(booking.worker or "", None)

    def apply_limits(self) -> None:
        """Updates each claim's group, and each waiting lease's longest age, after a change of limits."""
        for claim in self.live.values():
            if claim.counts and (group := self._shares.group_of(claim.user, claim.group)) != claim.group:
                claim.group = group
                self.touch(claim)
                if claim.id in self.open and (parent_claim := self.open[claim.id].parent_claim):
                    parent_claim.task_range.spec = replace(parent_claim.task_range.spec, group=group)
            if (task_range := self.waiting.get(claim.id)) and task_range.spec != self.spec(claim):
                self._queue.remove(task_range)
                self.enqueue(claim)

    def activate(self, claim: Claim) -> None:
        claim.state, claim.holds_capacity = ClaimState.ACTIVE, True
        self._occupy(claim)
        self.touch(claim)

    def _occupy(self, claim: Claim, loading: bool = False) -> None:
        worker = self.worker_of(claim)
        attempt = Attempt(claim.id, 0, 0, worker.name, claim.grant, claim.start, yields=claim.yields)
        parent_claim = ActiveAttempt(
            attempt, TaskRange(claim.id, 0, 1, self.spec(claim), State.RUNNING, claim.created_at), worker
        )
        self.open[claim.id], self._used_at[claim.id] = (
            worker.part(claim.grant, parent_claim),
            self._context.now,
        )
        if claim.kind is not Kind.LEASE:
            self.open_bookings[claim.id] = None
        self._fleet.claim(parent_claim)
        if worker is self._fleet.pools:
            self._fleet.pools.open[claim.id] = self.open[claim.id]
            if not loading:
                self._tasks.join_ordinary_queue(claim)
        if claim.counts:
            self._shares.hold(parent_claim, loading)
        if (claim.yields or self._fleet.pools.beyond_quota_at) and not loading:
            self._runs.deadlines.review_for(parent_claim)

    def regrant(self, claim: Claim, shape: Shape, grant: Amounts) -> None:
        """Gives an open booking another grant, in which the tasks that run there must fit."""
        claim.shape, inner, now = shape, self.open[claim.id], self._context.now
        if dict(grant) == dict(claim.grant) or not (parent_claim := inner.parent_claim):
            return
        self._fleet.release(parent_claim)
        self._shares.release(parent_claim)
        self._runs.charge(parent_claim, claim.start, now)
        claim.grant = parent_claim.grant = parent_claim.attempt.grant = grant
        # The new grant will be charged from the booking's start, so the time until now is refunded.
        self._runs.charge(parent_claim, now, claim.start)
        self._fleet.claim(parent_claim)
        self._shares.hold(parent_claim)
        inner.machine, inner.total, inner.free = (
            parent_claim.worker.part(grant).machine,
            dict(grant),
            dict(grant),
        )
        for run in inner.runs.values():
            take(inner.free, inner.taken_by(run))
        self._fleet.touch(inner)

    def release_finished_steps(self) -> None:
        """Releases each booking for a workflow step, or lease for a job, whose last task has just ended."""
        ended = (
            task_range.spec.claim
            for task_range in self._context.changes.task_ranges.values()
            if task_range.state in ENDED
        )
        for claim in filter(None, map(self.live.get, dict.fromkeys(filter(None, ended)))):
            if claim.step and not (claim.held_for or claim.id in self._tasks.by_claim):
                claim.note = "its job ended" if claim.kind is Kind.LEASE else "its step ended"
                self.end(claim, ClaimState.RELEASED)
        changed = self._context.changes.claims.values()
        if gone := {claim.id for claim in changed if claim.step and claim.id not in self.live}:
            for hold in [one for one in self.live.values() if not gone.isdisjoint(one.held_for)]:
                if hold.state in LIVE_CLAIM and self.live.keys().isdisjoint(hold.held_for):
                    hold.note = "its steps ended"
                    self.end(hold, ClaimState.RELEASED)

    def awaited(self, claim: int) -> bool:
        """Whether a task that was submitted to the claim has yet to start. A held task does not count."""
        return any(
            task_range.state is not State.RUNNING and not task_range.held
            for task_range in self._tasks.in_claim(claim)
        )

    def in_use(self, claim: int) -> None:
        self._used_at[claim] = NEVER

    def end(self, claim: Claim, state: ClaimState) -> None:
        """Ends a claim. The tasks inside are stopped, and the capacity is freed once they have gone."""
        if claim.state not in LIVE_CLAIM:
            return
        if task_range := self.waiting.pop(claim.id, None):
            self._queue.remove(task_range)
        elif claim.id not in self.open:
            self.unschedule(claim)
        if state in _ENDED_BY_DIBS and claim.state is not ClaimState.TENTATIVE:
            self._context.audit(f"{claim.kind}.{_ENDED_BY_DIBS[state]}", claim.id, claim.user, claim.note)
        claim.state, claim.ended_at = state, self._context.now
        self.touch(claim)
        self._tasks.leave_ordinary_queue(claim.id)
        self._clean_up(claim)

    def _clean_up(self, claim: Claim) -> None:
        inner = self.open.get(claim.id)
        runs = list(inner.runs.values()) if inner else []
        staying = [run for run in runs if self._may_stay(run)]
        for run in runs:
            if run.attempt.stop is None and run not in staying:
                self._evict(run)
        self.expired_tasks.fail(claim.id)
        if len(staying) < len(runs):
            self._ending[claim.id] = None
            return
        self._ending.pop(claim.id, None)
        if inner:
            self._vacate(claim, staying)
        del self.live[claim.id]
        self.expired_tasks.forget(claim.id)

    def _vacate(self, claim: Claim, staying: list[ActiveAttempt]) -> None:
        parent_claim = self.open.pop(claim.id).parent_claim
        assert parent_claim
        self.open_bookings.pop(claim.id, None)
        self._fleet.pools.open.pop(claim.id, None)
        self._fleet.release(parent_claim)
        for run in staying:
            self._runs.move_out_of_claim(run, parent_claim.worker)
        self.proxies.pop(parent_claim.worker.name, None)
        if claim.counts:
            self._shares.release(parent_claim)
            self._runs.charge(parent_claim, claim.start, max(claim.start, min(self._context.now, claim.end)))
        claim.holds_capacity = False
        del self._used_at[claim.id]
        self.touch(claim)

    def evacuate(self, worker: WorkerState) -> None:
        """Ends the leases of a lost worker, and makes its open bookings wait to open again.

        The worker's attempts must have been ended first.
        """
        for claim in [self.live[parent_claim.task_range.job] for parent_claim in worker.runs.values()]:
            if claim.state not in LIVE_CLAIM:
                self._clean_up(claim)
            elif claim.kind is Kind.LEASE:
                self.notify_owner(claim, f"its worker, {worker.name}, is gone")
                self.end(claim, ClaimState.EXPIRED)
            else:
                self._vacate(claim, [])
                claim.state, claim.start = ClaimState.CONFIRMED, min(self._context.now, claim.end)
                self.schedule(claim)

    def _may_stay(self, run: ActiveAttempt) -> bool:
        """Whether an attempt may go on after the booking that it runs in has ended.

        An attempt may if it was not submitted to the booking but only used spare capacity there, if no other
        user's earmark or next booking needs that capacity, and if quotas and guarantees allow it.
        """
        parent_claim = run.worker.parent_claim
        if not parent_claim or run.attempt.stop or run.pause or run.task_range.spec.claim is not None:
            return False
        waiting = [earmark.lane for earmark in self._earmarks.get(parent_claim.worker, ())]
        waiting += self._fleet.pools.first_lanes() if self._fleet.pools.pooled(run.grant) else []
        if any(lane.spec.user != run.task_range.spec.user for lane in waiting):
            return False
        filled: Capacity = {}
        for other in run.worker.runs.values():
            if other.task_range.spec.claim is None:
                give(filled, other.grant)
        # The booking's capacity would pass to its attempts, and each is judged as the longest of them.
        others = [
            one.task_range.spec for one in run.worker.runs.values() if one.task_range.spec.claim is None
        ]
        longest = max(others, key=lambda spec: (not spec.preemptible, spec.claim_ms))
        if not run.task_range.spec.preemptible and (
            exceeded(
                self._shares.quota_left(longest, self._context.now, {parent_claim}), tuple(filled.items())
            )
            or self._guarantees.concern(run.task_range.spec)
        ):
            return False
        end, grant = max(parent_claim.ends_at, self._context.now), tuple(filled.items())
        return all(
            Timeline(place).holds_until(grant, end) > end + run.task_range.spec.grace_ms
            for place in self._fleet.places(parent_claim.worker, grant)
        )

    def _evict(self, run: ActiveAttempt) -> None:
        spec = run.task_range.spec
        # An attempt that only draws from its booking may instead be in the way of a booking of its worker.
        displaced = run.drawn_from and run.worker_deadline < run.pool_deadline
        if spec.claim is not None and not (displaced and self.live[spec.claim].state in LIVE_CLAIM):
            self._runs.stop(run, Reason.EXPIRED)
            return
        out_of_time = run.deadline <= self._context.now + spec.grace_ms
        if out_of_time and spec.limit_ms is None and not (spec.preemptible or spec.service):
            gap_ms = run.deadline - (run.attempt.started_at or 0)
            self._tasks.amend(run.task_range, replace(spec, least_gap_ms=max(gap_ms, spec.least_gap_ms)))
        self._runs.stop(run, Reason.PREEMPTED)

    def _expires_at(self, claim: Claim) -> int:
        if claim.state is ClaimState.TENTATIVE:
            return min(claim.expires_at, claim.end)
        if claim.state is not ClaimState.ACTIVE:
            return claim.expires_at if claim.state is ClaimState.WAITING else NEVER
        if claim.kind is Kind.LEASE:
            return min(claim.expires_at, self.end_of(claim))
        if claim.kind is Kind.BOOKING and (unused_ms := self._policy.unused_booking_ms):
            return min(claim.end, self._used_at[claim.id] + unused_ms)
        return claim.end

    def open_and_expire(self) -> None:
        """Opens and ends the claims that are due, and stops the attempts that must make way for them."""
        now, deadlines = self._context.now, self._runs.deadlines
        while self._starts and self._starts[0][0] <= now:
            start, claim_id = heappop(self._starts)
            if (
                (claim := self.live.get(claim_id))
                and claim.state is ClaimState.CONFIRMED
                and claim.start == start
            ):
                self._due[claim_id] = None
        deadlines.review_changed()
        if self._pools_version != self._fleet.pools.version:
            self._pools_version = self._fleet.pools.version
            deadlines.review(self._fleet.pools)
        if self.live or deadlines.moved_claims or self._reviews:
            self._review_due()
        for run in deadlines.take_due():
            if not (self._may_stay(run) or self._runs.pauses.spare_for_booking(run)):
                self._evict(run)

    def _review_due(self) -> None:
        now, deadlines = self._context.now, self._runs.deadlines
        timed = dict.fromkeys(self._reviews.take_due(now)) | deadlines.moved_claims
        deadlines.moved_claims.clear()
        for claim_id in self.open_bookings | self._ending | timed:
            if claim := self.live.get(claim_id):
                self._review(claim)
        for claim in [self.live[claim_id] for claim_id in self._due]:
            if claim.end <= now:
                self.notify_owner(claim, "its time passed while the server or its worker was away")
                self.end(claim, ClaimState.ENDED)
            elif self._can_open(claim):
                self.unschedule(claim)
                self.activate(claim)

    def _can_open(self, claim: Claim) -> bool:
        worker, *pools = self.places_of(claim)
        blocked = worker.lost or lacking(worker.free, claim.grant)
        return not (blocked or any(exceeded(one.free, claim.grant) for one in pools))

    def _review(self, claim: Claim) -> None:
        now = self._context.now
        if (inner := self.open.get(claim.id)) and inner.parent_claim:
            # A claim whose last task has only just ended counts as used until now.
            awaited = claim.held_for or (self._policy.unused_booking_ms and self.awaited(claim.id))
            busy = bool(inner.runs or awaited)
            if busy or self._used_at[claim.id] == NEVER:
                self._used_at[claim.id] = NEVER if busy else now
            for run in inner.runs.values():
                if run.drawn_from or run.deadline != inner.parent_claim.ends_at:
                    self._runs.deadlines.follow_claim(run, inner.parent_claim.ends_at)
        if claim.state not in LIVE_CLAIM:
            self._clean_up(claim)
        elif self._expires_at(claim) > now:
            if claim.kind is Kind.LEASE:
                self.watch_lease(claim)
        elif claim.kind is Kind.LEASE or claim.state is ClaimState.TENTATIVE:
            self.end(claim, ClaimState.EXPIRED)
        elif claim.end <= now:
            self.end(claim, ClaimState.ENDED)
        else:
            claim.note = "it was left unused"
            self._context.audit(f"{claim.kind}.release", claim.id, claim.user, claim.note)
            self.end(claim, ClaimState.RELEASED)

    @property
    def next_start(self) -> int:
        return self._starts[0][0] if self._starts else NEVER

    @property
    def next_due(self) -> int:
        expiries = (self._expires_at(self.live[claim]) for claim in self.open_bookings)
        ends = (self.live[claim].end for claim in self._due)
        deadlines, reviews = self._runs.deadlines, self._reviews
        moved = (self._expires_at(self.live[claim]) for claim in deadlines.moved_claims if claim in self.live)
        return min(self.next_start, deadlines.next_due, reviews.earliest, *expiries, *moved, *ends)

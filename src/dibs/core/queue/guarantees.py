"""Keeps each group's guarantee, which is capacity that the group can always get back.

Two rules do that. Work within a guarantee goes before all other work, and may preempt. And *firm* work of
others, which can neither be preempted nor ends within `reclaim_within`, may start only if enough stays
*reclaimable*: idle, or held by work that is not firm.

For example, a site has 8 GPUs and a group is guaranteed 4. Others may run 8 one-hour jobs, but only 4 jobs of
a week. If the group's own week-long jobs hold 3 GPUs, just one more must stay reclaimable.

A GPU is reclaimable only while its worker has a reclaimable CPU to go with it. As far as the size of the
workers allows, a guarantee's GPUs are kept on one worker, so that one job can have them all.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from itertools import islice

from msgspec import Struct

from dibs.core.claims.timeline import free_throughout
from dibs.core.events import EventContext
from dibs.core.placement.earmarks import Earmarks
from dibs.core.queue.fair_share import least_left
from dibs.core.queue.queue import Lane, LaneGroup, Queue
from dibs.core.queue.ranking import STALLED_MS, Ranking
from dibs.core.queue.reclaimable import Due, Reclaimable
from dibs.core.queue.shape_index import ShapeSet
from dibs.core.queue.shares import SHORT_GRACE_MS, Shares
from dibs.core.workers.active_attempt import ActiveAttempt
from dibs.core.workers.capacity import Capacity, exceeded, give, take, tightest, with_freed, within
from dibs.core.workers.fleet import Fleet
from dibs.core.workers.worker import WorkerState
from dibs.model.policy import Policy
from dibs.model.records import Claim, SchedulingSpec
from dibs.model.resources import GPU, Amounts
from dibs.model.states import Kind
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import WHOLE

_MOST_LOOKED_AT = 64
"""A search of the queue for the lanes that go first gives up after this many."""


class _FirmWork(Struct):
    """What the firm work on one worker leaves, as of that worker's version."""

    version: int
    reclaimable: Capacity | None
    """None if the worker takes no work."""
    runs: list[ActiveAttempt]


class PlannedBookings:
    """The bookings that one request has planned so far. Nothing else may change while they are planned."""

    def __init__(self) -> None:
        self.bookings: list[Claim] = []
        self.forget_accounts()

    def forget_accounts(self) -> None:
        self.least: dict[tuple[WorkerState, str | None], tuple[int, Capacity]] = {}
        """What stays reclaimable from a group on a worker, and how many of the bookings that allows for."""
        self.accounts: dict[tuple[object, ...], Reclaimable] = {}
        """The steady accounts by group and capacity, since most occurrences of a series have the same."""
        self.unbooked: dict[tuple[int, int], int] = {}
        """The periods that had no booking on any worker, each with how much firm work lasts into it."""
        self.while_unbooked: dict[tuple[str | None, int, int], Reclaimable] = {}
        """The accounts for such periods, by group, that amount of firm work, and `count_distinct`."""
        self._distinct: set[object] = set()
        self._counted = 0

    def count_distinct(self) -> int:
        """Counts the bookings, without those that leave as much reclaimable as an earlier one does."""
        for one in self.bookings[self._counted :]:
            lasting = self.unbooked.get((one.start, one.end))
            self._distinct.add(one.id if lasting is None else (one.worker, one.grant, lasting))
        self._counted = len(self.bookings)
        return len(self._distinct)


class Guarantees:
    """Puts the lanes within a guarantee first, and limits the firm work of everyone else."""

    def __init__(
        self,
        context: EventContext,
        policy: Policy,
        queue: Queue,
        fleet: Fleet,
        shares: Shares,
        ranking: Ranking,
        earmarks: Earmarks,
    ) -> None:
        self._context = context
        self._policy = policy
        self._queue = queue
        self._fleet = fleet
        self._shares = shares
        self._ranking = ranking
        self._earmarks = earmarks
        self._version = -1
        self.promised: dict[str, Capacity] = {}
        """The guarantees, by group."""
        self._work: dict[WorkerState, _FirmWork] = {}
        self._booked = False
        self._cache: dict[tuple[object, ...], Reclaimable] = {}
        self._attainable: dict[SchedulingSpec, bool] = {}
        self.first: Lane | None = None
        """The first firm lane outside a guarantee. Its part is kept, so that small tasks cannot starve it."""
        self._restricted: dict[Lane, None] = {}
        """The lanes to try again when the firm work changes."""

    @property
    def enabled(self) -> bool:
        return bool(self.promised)

    def is_firm(self, spec: SchedulingSpec) -> bool:
        length_ms = (spec.limit_ms or NEVER) + max(0, spec.grace_ms - SHORT_GRACE_MS)
        return not spec.preemptible and length_ms > self._policy.reclaim_within_ms

    def refresh(self) -> None:
        """Catches up with changes to the groups and to what the workers hold."""
        if not self._shares.governed:
            return
        changed = self._booked
        if self._version != (version := self._fleet.capacity_version):
            shares = self._shares.group_shares.items()
            self._version, self._work, self._attainable, changed = version, {}, {}, True
            self.promised = {name: share.guarantee for name, share in shares if share.guarantee}
        self._booked = False
        for worker in self._fleet.workers.values() if self.promised else ():
            self._booked |= bool(worker.calendar)
            if (old := self._work.get(worker)) is None or old.version != worker.version:
                runs = [run for run in worker.runs.values() if self.is_firm(run.task_range.spec)]
                new = self._work[worker] = _FirmWork(worker.version, _without(worker, runs), runs)
                changed |= old is None or (old.reclaimable, old.runs) != (new.reclaimable, new.runs)
        if changed or self._booked:
            self._try_again()

    def _try_again(self) -> None:
        self._queue.untried_lanes.update((lane, None) for lane in self._restricted if lane.heap)
        self._restricted, self._cache = {}, {}

    def review(self) -> None:
        """Chooses the lanes that go first. Call this when the ranking or what anyone holds has changed."""
        self.refresh()
        if not (self.promised or self._ranking.guaranteed):
            return
        before, self._ranking.guaranteed = self._ranking.guaranteed, []
        for lane in before:
            lane.guaranteed = False
        chosen = [lane for group in self.promised for lane in self._within_guarantee(group)]
        self._ranking.guaranteed = sorted(chosen, key=lambda lane: -lane.spec.priority)
        for lane in chosen:
            lane.guaranteed = True
        changed = [lane for lane in (*before, *chosen) if lane.heap and (lane in before) != lane.guaranteed]
        self._queue.untried_lanes.update(dict.fromkeys(changed))
        firm = self._lanes(self.is_firm, {n for one in self.promised.values() for n in one})
        first = next((lane for lane in firm if not lane.guaranteed and self.attainable(lane.spec)), None)
        if first is not self.first:
            self.first = first
            self._try_again()

    def _lanes(self, wanted: Callable[[SchedulingSpec], bool], resources: Iterable[str]) -> Iterator[Lane]:
        """Yields, in order, the wanted lanes that need any of the resources and that nothing else bars."""
        shares, fleet, names = self._shares, self._fleet, set(resources)
        everything = self._queue.shapes.everything()

        def shape_filter(group: LaneGroup) -> ShapeSet | None:
            return everything if wanted(group.spec) else None

        def needs(lane: Lane) -> bool:
            return wanted(lane.spec) and any(name in names for name, _ in shares.least(lane.spec))

        for lane in islice(filter(needs, self._ranking.heads(shape_filter)), _MOST_LOOKED_AT if names else 0):
            if (
                fleet.least_grant(lane.spec.shape)
                and lane.unschedulable_at_version != fleet.capacity_version
                and not lane.beyond_quota
                and not exceeded(shares.quota_left(lane.spec, self._context.now), shares.least(lane.spec))
            ):
                yield lane

    def _within_guarantee(self, group: str) -> Iterator[Lane]:
        """Gives out what is unused of a guarantee, in the order of the group's lanes.

        A lane that does not fit still takes its part, so that the group's small tasks cannot starve it. A
        lane that is larger than the whole guarantee does so only once it has stalled.

        A task that another of the group's lanes has preempted does not go first until that lane has started.
        Otherwise the task would take the capacity back and be preempted again, without end.
        """
        shares, promised = self._shares, self.promised[group]
        left = self._unused(group)
        preempting = (
            e.lane for held in self._earmarks.values() for e in held if e.preempting and e.lane.heap
        )
        top = max((lane.spec.priority for lane in preempting if lane.user_group == group), default=-NEVER)

        def wanted(spec: SchedulingSpec) -> bool:
            yields = spec.preemptible and spec.priority < top
            return not yields and shares.group_of(spec.user, spec.group) == group

        lanes = self._lanes(wanted, promised)
        while max(left.values()) > 0 and (lane := next(lanes, None)):
            least = tuple(pair for pair in shares.least(lane.spec) if pair[0] in promised)
            if not exceeded(left, least):
                yield lane
            if not exceeded(promised, least) or lane.moved_at <= self._context.now - STALLED_MS:
                take(left, least)

    def _unused(self, group: str) -> Capacity:
        held = self._shares.group_shares[group].held
        return {name: amount - held.get(name, 0) for name, amount in self.promised[group].items()}

    def unused(self, lane: Lane) -> Capacity:
        """Returns what is left of the guarantee under which a lane goes first, if it does."""
        return self._unused(lane.user_group) if lane.guaranteed and lane.user_group else {}

    # Limits on queued tasks

    def restrict(self, lane: Lane) -> bool:
        """Whether guarantees limit where the lane's first task may start.

        A task within one guarantee must leave the others whole too, as it may also need what they keep.
        """
        return self.enabled and (self.concern if lane.guaranteed else self.is_firm)(lane.spec)

    def hold_back(self, lane: Lane) -> bool:
        """Whether the site as a whole has too little outside the guarantees. `caps` is the exact check."""
        return self.restrict(lane) and bool(self._for_lane(lane).lacks(self._shares.least(lane.spec)))

    def suitability(self, lane: Lane) -> Callable[[WorkerState], bool] | None:
        """Returns a test for the workers on which the guarantees let the lane start, if they limit it."""
        # A task whose size follows its worker's may earmark and preempt only where it fits its guarantee.
        shape, own = lane.spec.shape, self._unused_by_rank(lane)
        if not (self.restrict(lane) or (own and shape.varies)):
            return None
        return lambda w: bool(w.fit(shape, within(w.total, tightest((own, self.caps(lane, w))))))

    def _unused_by_rank(self, lane: Lane) -> Capacity:
        return {name: left // lane.spec.nodes for name, left in self.unused(lane).items()}

    def caps(self, lane: Lane, worker: WorkerState) -> Capacity:
        """Returns the most that the lane's first task may take on a worker."""
        spec = lane.spec
        caps = self._for_lane(lane).caps(worker, spec.nodes) if self.restrict(lane) else {}
        if lane.guaranteed and (spec.preemptible or (spec.shape.most and self.is_firm(spec))):
            # A range must not stretch beyond the guarantee that gave the task its turn.
            return tightest((caps, self._unused_by_rank(lane)))
        return caps

    def _for_lane(self, lane: Lane) -> Reclaimable:
        self._restricted[lane] = None
        competes = any(
            name in one for name, _ in self._shares.least(lane.spec) for one in self.promised.values()
        )
        behind_first = competes and not lane.guaranteed and lane is not self.first
        return self.for_spec(lane.spec, self._context.now, behind_first)

    def for_spec(self, spec: SchedulingSpec, now: int, behind_first: bool = False) -> Reclaimable:
        """Returns what would have to stay reclaimable if a firm task started now."""
        group = self._shares.group_of(spec.user, spec.group)
        key = (group, behind_first, self._booked and (now, spec.claim_ms))
        if key not in self._cache:
            kept = (
                self._shares.least(self.first.spec) if behind_first and self.first and self.first.heap else ()
            )
            self._cache[key] = self._during(group, now, min(NEVER, now + spec.claim_ms), kept)
        return self._cache[key]

    def caps_now(self, spec: SchedulingSpec, worker: WorkerState, now: int) -> Capacity:
        """Returns the most that a lease may take on a worker."""
        return self.for_spec(spec, now).caps(worker) if self.concern(spec) else {}

    def in_the_way_of(self, longer: dict[ActiveAttempt, SchedulingSpec]) -> str | None:
        """Names the groups whose guarantees would break if these attempts got these longer specs together."""
        self.refresh()
        by_group: dict[str | None, list[ActiveAttempt]] = defaultdict(list)
        for run, spec in longer.items():
            if self.concern(spec):
                by_group[self._shares.group_of(spec.user, spec.group)].append(run)
        for group, runs in by_group.items():
            # An attempt that is firm already may keep the time that it has.
            start = min(
                run.ends_at if self.is_firm(run.task_range.spec) else self._context.now for run in runs
            )
            reclaimable = self._during(
                group, start, max(run.own_end(longer[run]) for run in runs), (), {*runs}
            )
            held: dict[WorkerState, Capacity] = defaultdict(dict)
            for run in runs:
                give(held[run.worker], run.grant)
            if reclaimable.lacks(tuple(with_freed({}, (run.grant for run in runs)).items())) or any(
                exceeded(reclaimable.caps(worker), tuple(amounts.items())) for worker, amounts in held.items()
            ):
                return reclaimable.owed_to
        return None

    def concern(self, spec: SchedulingSpec) -> bool:
        """Whether a task is firm work on a site where another group has a guarantee."""
        group = self._shares.group_of(spec.user, spec.group)
        return self.is_firm(spec) and any(name != group for name in self.promised)

    def attainable(self, spec: SchedulingSpec) -> bool:
        """Whether the guarantees would allow a firm task once everything but the services had ended."""
        if spec not in self._attainable:
            group = self._shares.group_of(spec.user, spec.group)
            services = {w: [run for run in work.runs if run.never_ends] for w, work in self._work.items()}
            free = {w: left for w, runs in services.items() if (left := _without(w, runs)) is not None}
            best = Reclaimable(
                free, self._due([run for runs in services.values() for run in runs], []), group
            )
            fitting = (w for w in free if w.fit(spec.shape, within(free[w], best.caps(w, spec.nodes))))
            if len(self._attainable) > 10_000:
                self._attainable.clear()
            self._attainable[spec] = len(list(islice(fitting, spec.nodes))) == spec.nodes
        return self._attainable[spec]

    # Limits on bookings

    def for_booking(
        self, booking: Claim, now: int, planned: PlannedBookings | None = None
    ) -> Reclaimable | None:
        """Returns what must stay reclaimable during a booking, or None if guarantees do not limit it.

        A booking is firm however short it is, or a row of short ones could hold capacity for ever.
        """
        self.refresh()
        soon = booking.end <= now + self._policy.reclaim_within_ms
        if not self.promised or soon or not booking.counts:
            return None
        group = self._shares.group_of(booking.user, booking.group)
        start, end = max(booking.start, now), booking.end
        if not planned:
            return self._during(group, start, end, (), {booking.id})
        distinct = planned.count_distinct()
        if any(worker.calendar.during(start, end) for worker in self._work):
            planned.unbooked.pop((start, end), None)
            return self._during(group, start, end, (), {booking.id}, planned)
        ends = (run.own_end(run.task_range.spec) for work in self._work.values() for run in work.runs)
        lasting = planned.unbooked[start, end] = sum(run_end > start for run_end in ends)
        if (key := (group, lasting, distinct)) not in planned.while_unbooked:
            planned.while_unbooked[key] = self._during(group, start, end, (), {booking.id}, planned)
        return planned.while_unbooked[key]

    def next_end(self, after: int) -> int:
        """Returns the first time after this one at which firm work or a booking ends, or NEVER."""
        ends = [run.ends_at for work in self._work.values() for run in work.runs]
        ends += [booking.end for worker in self._work for booking in worker.calendar]
        return min((end for end in ends if end > after), default=NEVER)

    def _during(
        self,
        group: str | None,
        start: int,
        end: int,
        kept: Amounts,
        spared: Collection[object] = (),
        planned: PlannedBookings | None = None,
    ) -> Reclaimable:
        """Works out what is reclaimable throughout a period, and how much of that others are owed.

        `spared` holds the attempts, and the ids of the claims, that are to be left out.
        """
        free: dict[WorkerState, Capacity] = {}
        lasting: list[ActiveAttempt] = []
        theirs: list[Claim] = []
        for worker, work in self._work.items():
            if work.reclaimable is None:
                continue
            if not (worker.calendar or spared):
                free[worker] = work.reclaimable
                lasting += work.runs
                continue
            # A guaranteed group's booking is a use of its guarantee, so it counts as owed and not as taken.
            booked = worker.calendar.during(start, end)
            owned = [one for one in booked if self._other_promise(one, group)]
            skipped = {one for one in booked if one.kind is Kind.DOWNTIME or one.id in spared}
            firm = {
                run: run.own_end(run.task_range.spec)
                for run in work.runs
                if run not in spared and run.task_range.job not in spared
            }
            free[worker] = free_throughout(worker, firm, {*owned, *skipped}, start, end)
            theirs += [one for one in owned if one.start < end and start < one.end]
            lasting += [run for run, run_end in firm.items() if run_end > start]
        steady = self._steady(group, start, end, spared, planned)
        return Reclaimable(free, self._due(lasting, theirs), group, kept, steady)

    def _steady(
        self,
        group: str | None,
        start: int,
        end: int,
        spared: Collection[object],
        planned: PlannedBookings | None,
    ) -> Callable[[WorkerState], Reclaimable]:
        """Returns the account, for work on some worker over a period, that keeps guarantees in one place.

        A guarantee that is on one worker today, and on another once a booking has opened, is of no use to a
        job that runs for both days. So the other workers count only with what stays reclaimable from now on.
        The guaranteed groups' own work is left out, since its end must leave their guarantees whole.
        """

        def left_on(worker: WorkerState, since: int, until: int) -> Capacity:
            firm = {
                run: run.own_end(run.task_range.spec)
                for run in self._work[worker].runs
                if run.attempt.group == group or run.attempt.group not in self.promised
                if run not in spared and run.task_range.job not in spared
            }
            skipped = {
                one
                for one in worker.calendar.during(since, until)
                if one.kind is Kind.DOWNTIME or one.id in spared or self._other_promise(one, group)
            }
            return free_throughout(worker, firm, skipped, since, until)

        def least_on(worker: WorkerState) -> Capacity:
            now, key = self._context.now, (worker, group)
            if planned is None:
                return left_on(worker, now, NEVER)
            seen, least = planned.least.get(key) or (len(planned.bookings), left_on(worker, now, NEVER))
            for one in planned.bookings[seen:]:
                if one.worker == worker.name:
                    least = within(least, left_on(worker, max(now, one.start), one.end))
            planned.least[key] = len(planned.bookings), least
            return least

        def account_of(free: dict[WorkerState, Capacity]) -> Reclaimable:
            known = planned.accounts if planned else {}
            if (key := (group, *(tuple(one.values()) for one in free.values()))) not in known:
                own = [run for w in free for run in self._work[w].runs if run.attempt.group == group]
                known[key] = Reclaimable(free, self._due(own, []), group)
            return known[key]

        @cache
        def from_now_on() -> tuple[dict[WorkerState, Capacity], Reclaimable]:
            free = {w: least_on(w) for w, work in self._work.items() if work.reclaimable is not None}
            return free, account_of(free)

        @cache
        def account(worker: WorkerState) -> Reclaimable:
            free, general = from_now_on()
            during = left_on(worker, start, end)
            return general if during == free[worker] else account_of(free | {worker: during})

        return account

    def _other_promise(self, booking: Claim, group: str | None) -> bool:
        name = self._shares.group_of(booking.user, booking.group) if booking.counts else None
        return name != group and name in self.promised

    def _due(self, firm: list[ActiveAttempt], bookings: list[Claim]) -> dict[str, Due]:
        """Works out how much each group may yet take, under its guarantee or by its bookings."""
        due = {}
        for name, promised in self.promised.items():
            runs = [run for run in firm if run.attempt.group == name]
            held, gpus = with_freed({}, (run.grant for run in runs)), Counter[WorkerState]()
            for run in runs:
                gpus[run.worker] += dict(run.grant).get(GPU, 0) // WHOLE
            own = (one for one in bookings if self._shares.group_of(one.user, one.group) == name)
            unbooked = least_left(
                dict.fromkeys(promised, 0), ((one.start, one.end, one.grant) for one in own)
            )
            amounts = {r: max(amount - held.get(r, 0), -unbooked[r]) for r, amount in promised.items()}
            due[name] = Due(amounts, promised.get(GPU, 0) // WHOLE, gpus)
        return due


def _without(worker: WorkerState, runs: list[ActiveAttempt]) -> Capacity | None:
    if not worker.usable:
        return None
    left = dict(worker.total)
    for run in runs:
        take(left, run.grant)
    return left

"""Decides what starts.

After each decision, nothing that is queued could start. So the next one need only look at the workers
that opened and the lanes that are fresh, besides the few best heads, which hold the earmarks.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from msgspec import Struct

from dibs.core.claims.lifecycle import Claims
from dibs.core.claims.timeline import needed_ms, unbooked
from dibs.core.events import EventContext
from dibs.core.jobs.attempts import Attempts
from dibs.core.jobs.tasks import Tasks
from dibs.core.placement import multi_node, preemption
from dibs.core.placement.earmarks import Earmark, Earmarks, cut, nearness, plan
from dibs.core.placement.selector_scores import Selection
from dibs.core.queue.queue import Lane, LaneGroup, Queue
from dibs.core.queue.quotas import Quotas
from dibs.core.queue.ranking import Ranking, Sieve
from dibs.core.queue.shape_index import ShapeSet
from dibs.core.workers.capacity import Capacity, within
from dibs.core.workers.fleet import FEW, Fleet
from dibs.core.workers.worker import WorkerState
from dibs.model.policy import Policy
from dibs.model.resources import Amounts
from dibs.model.states import Reason
from dibs.model.text.timestamps import NEVER

_MOST_LAPSED = 10_000
_MOST_PASSED_OVER = 64
"""Blocked heads that get no earmark, because earlier ones have all their workers, before the walk ends."""


class _Spot(Struct):
    """Where a task could start now."""

    worker: WorkerState
    grant: Amounts
    room: Capacity
    lender: int | None
    yields: bool


class Placement:
    def __init__(
        self,
        turn: EventContext,
        policy: Policy,
        queue: Queue,
        tasks: Tasks,
        fleet: Fleet,
        runs: Attempts,
        ranking: Ranking,
        quotas: Quotas,
        claims: Claims,
        selection: Selection,
    ) -> None:
        self._turn = turn
        self._policy = policy
        self._queue = queue
        self._tasks = tasks
        self._fleet = fleet
        self._runs = runs
        self._ranking = ranking
        self._quotas = quotas
        self._claims = claims
        self._selection = selection
        self.earmarks: Earmarks = {}
        self._lapsed: dict[Lane, Earmark] = {}
        """Each lane's last earmark. Users take turns at the top, and a search of a large fleet is dear."""

    def decide(self) -> None:
        # Every start changes the ranking, so each is followed by a new look from the top.
        while self._queue.lanes:
            self._quotas.review()
            if not (self._serve_best_heads() or (self._policy.backfill and self._fill_gaps())):
                break
        else:
            self.earmarks, self._ranking.pinned = {}, {}
        self._fleet.opened.clear()

    def _serve_best_heads(self) -> bool:
        """Walks the heads in order until one starts, or else renews the earmarks. True if to look again."""
        fleet, earmarks = self._fleet, Earmarks()
        had = {earmark.lane: earmark for held in self.earmarks.values() for earmark in held}
        # Those that runs were preempted for must be reached, or the victims could take the room again.
        owed = {lane for lane, earmark in had.items() if earmark.preempting and lane.heap}
        nearby = [*(fleet.opened | self.earmarks)] if len(fleet.opened) <= FEW else None
        lowest = min(fleet.preemptible_priorities, default=None)
        left, passed_over = self._policy.earmarks, 0
        for lane in self._ranking.heads(self._quotas.narrow(None)):
            may_preempt = lane in owed or (lowest is not None and lowest <= lane.terms.priority)
            may_earmark = left > 0 and len(earmarks) < fleet.usable
            if not (may_earmark or may_preempt or owed) or passed_over > _MOST_PASSED_OVER:
                break
            owed.discard(lane)
            if lane.unschedulable_at_version == fleet.layout or self._quotas.exceeded_by(lane):
                continue
            if not (may_earmark or may_preempt):
                continue
            workers = fleet.with_room(lane.terms.shape, None if self._unsure(lane) else nearby)
            if self._try(lane, workers, earmarks) or (
                lane in had and had[lane].preempting and self._collect(lane, earmarks)
            ):
                return True
            made = self._preempt(lane, earmarks) if may_preempt else []
            if not made and may_earmark:
                made = self._earmark(lane, had.get(lane), earmarks)
            for earmark in made:
                earmarks.setdefault(earmark.worker, []).append(earmark)
            if made:
                left -= 1
                if not self._policy.backfill:
                    break
            elif lane.unschedulable_at_version != fleet.layout:
                passed_over += 1
            elif self._quotas.keeps_part(lane):
                return True
        self._adopt(earmarks)
        return False

    def _collect(self, lane: Lane, earmarks: Earmarks) -> bool:
        """Starts a head in the room that was preempted for it, beside earlier earmarks as they then stood.

        Worked out anew they may have moved to another GPU, and the victims would have died for nothing.
        """
        for worker, held in self.earmarks.items():
            for index, earmark in enumerate(held):
                if earmark.lane is lane and earmark.preempting and worker.usable:
                    same = [e.lane for e in held[:index]] == [e.lane for e in earmarks.get(worker, ())]
                    if same and self._try(lane, (worker,), {worker: held[:index]}):
                        return True
        return False

    def _unsure(self, lane: Lane) -> bool:
        """Whether it might fit on a worker that has not changed."""
        return (
            lane in self._queue.fresh or lane.terms.user in self._quotas.unsure or not self._policy.backfill
        )

    def _adopt(self, earmarks: Earmarks) -> None:
        for worker, held in self.earmarks.items():
            if earmarks.get(worker) != held:
                self._fleet.opened[worker] = None
        self.earmarks = earmarks
        pinned = {earmark.lane: None for held in earmarks.values() for earmark in held if earmark.pinned}
        if pinned != self._ranking.pinned:
            self._ranking.pinned = pinned
            self._quotas.review()

    def _earmark(self, lane: Lane, old: Earmark | None, earmarks: Earmarks) -> list[Earmark]:
        if lane.terms.nodes > 1:
            return self._earmark_gang(lane, earmarks)
        fleet, suits = self._fleet, self._suitability(lane)

        def open_to_it(worker: WorkerState) -> bool:
            return worker.usable and worker not in earmarks and (suits is None or suits(worker))

        options: list[Earmark | None] = []
        if old and open_to_it(old.worker):
            options.append(old if old.current else plan(lane, old.worker, self._turn.now))
            if len(fleet.workers) <= FEW:
                options += (
                    plan(lane, w, self._turn.now)
                    for w in fleet.opened
                    if w is not old.worker and open_to_it(w)
                )
        elif (last := self._lapsed.get(lane)) and last.current and open_to_it(last.worker):
            options = [last]
        if not options or not options[0]:
            for group in fleet.promising(lane.terms.shape, earmarks):
                if any(
                    options := [plan(lane, worker, self._turn.now) for worker in group if open_to_it(worker)]
                ):
                    break
        possible = [earmark for earmark in options if earmark]
        if not possible:
            if suits is None and not any(plan(lane, worker, self._turn.now) for worker in earmarks):
                lane.unschedulable_at_version = fleet.layout
            return []
        best = min(possible, key=nearness) if len(possible) > 1 else possible[0]
        best.pinned |= lane in self._ranking.pinned and old is not None and old.start == best.start
        if len(fleet.workers) > FEW:
            if len(self._lapsed) > _MOST_LAPSED:
                self._lapsed.clear()
            self._lapsed[lane] = best
        if best.start < NEVER:
            self._ranking.earmarked(lane)
        return [best]

    def _suitability(self, lane: Lane) -> Callable[[WorkerState], bool] | None:
        suits, selection = self._quotas.suitability(lane), self._selection
        if lane.terms.lease or not selection.enabled:
            return suits
        return lambda worker: (
            selection.score(lane.terms.shape, worker) is not None and (not suits or suits(worker))
        )

    def _earmark_gang(self, lane: Lane, earmarks: Earmarks) -> list[Earmark]:
        made = multi_node.earmark(
            lane, self._fleet, self.earmarks, earmarks, self._turn.now, self._suitability(lane)
        )
        if not made and not multi_node.possible(lane, self._fleet, self._turn.now):
            lane.unschedulable_at_version = self._fleet.layout
        if made and made[0].start < NEVER:
            self._ranking.earmarked(lane)
        return made

    def _preempt(self, lane: Lane, earmarks: Earmarks) -> list[Earmark]:
        bounded = lane.terms.max_running or self._quotas.caps(lane) is not None
        # Where room is already on its way comes first, so that no more is stopped than needed.
        workers = filter(self._suitability(lane), self.earmarks | self._fleet.preemptible)
        if lane.terms.nodes > 1:
            hosts = filter(self._suitability(lane), self._fleet.hosts(lane.terms.shape))
            victims, made = preemption.make_room_for_gang(lane, hosts, earmarks, self._turn.now)
        else:
            tasks = 1 if bounded else lane.tasks
            victims, made = preemption.make_room(lane, tasks, workers, earmarks, self._turn.now)
        for run in victims:
            self._runs.stop(run, Reason.PREEMPTED)
            self._ranking.reopen(run.span.terms)
        # Room that comes from a cancelled run is no one's in particular.
        stops = (run.attempt.stop for earmark in made for run in earmark.waits_for)
        return made if Reason.PREEMPTED in stops else []

    def _fill_gaps(self) -> bool:
        """Starts one task that is not among the best heads. False if none can start."""
        fleet, fresh = self._fleet, self._queue.fresh
        while fleet.opened:
            worker = next(iter(fleet.opened))
            if worker.usable and any(self._try(lane, (worker,), self.earmarks) for lane in self._for(worker)):
                return True
            del fleet.opened[worker]
        for user in list(self._quotas.unsure):
            roomy = self._queue.shapes.fitting(fleet.most_free()) if fleet.workers else None
            for lane in self._ranking.heads(self._quotas.narrow(_only(roomy)), user) if roomy else ():
                if self._try(lane, fleet.with_room(lane.terms.shape), self.earmarks):
                    return True
            del self._quotas.unsure[user]
        for lane in sorted(fresh, key=self._ranking.roughly):
            if self._try(lane, fleet.with_room(lane.terms.shape), self.earmarks):
                return True
            del fresh[lane]
        return False

    def _for(self, worker: WorkerState) -> Iterable[Lane]:
        """The lanes that may fit on a worker now, best first."""
        shapes, now = self._queue.shapes, self._turn.now
        fitting = shapes.fitting(worker.free)
        held = self.earmarks.get(worker)
        if fitting is None:
            return ()
        if not held:
            return self._ranking.heads(self._quotas.narrow(_only(fitting)))
        beside = shapes.fitting(within(worker.free, held[0].spare))

        def sieve(row: LaneGroup) -> ShapeSet | None:
            return fitting if held[0].allows_backfill(row.terms, now) else beside

        return self._ranking.for_backfill(self._quotas.narrow(sieve) or sieve)

    def _try(self, lane: Lane, workers: Iterable[WorkerState], earmarks: Earmarks) -> bool:
        """Starts the lane's head on the first of the workers that admits it. True if the queue changed."""
        terms = lane.terms
        if terms.max_running and self._tasks.capped(lane.head):
            self._tasks.park(lane)
            return True
        if self._quotas.exceeded_by(lane):
            return False
        caps = self._quotas.caps(lane)
        if terms.nodes > 1:
            workers = self._fleet.with_room(terms.shape)
            caps = caps and {name: most // terms.nodes for name, most in caps.items()}
        if not terms.lease:
            workers = self._selection.order(terms.shape, workers)
        spots = list(islice(self._spots(lane, workers, earmarks, caps), terms.nodes))
        if len(spots) < terms.nodes:
            return False
        self._ranking.starting(lane)
        ranks = [spot.worker.machine for spot in spots] if terms.nodes > 1 else []
        for spot in spots:
            if terms.lease:
                self._claims.grant_waiting(lane, spot.worker, spot.grant, spot.room, spot.yields)
            else:
                self._runs.dispatch(lane, spot.worker, spot.grant, spot.lender, None, spot.yields, ranks)
        return True

    def _spots(
        self, lane: Lane, workers: Iterable[WorkerState], earmarks: Earmarks, caps: Capacity | None
    ) -> Iterator[_Spot]:
        """Room that no booking will need comes first. Only then may a task enter a gap that it must leave."""
        booked = []
        for worker in workers:
            if spot := self._spot(lane, worker, earmarks.get(worker), caps, yields=False):
                yield spot
            elif worker.calendar and needed_ms(lane.terms) < lane.terms.claim_ms:
                booked.append(worker)
        for worker in booked:
            if spot := self._spot(lane, worker, earmarks.get(worker), caps, yields=True):
                yield spot

    def _spot(
        self, lane: Lane, worker: WorkerState, held: list[Earmark] | None, caps: Capacity | None, yields: bool
    ) -> _Spot | None:
        terms, now = lane.terms, self._turn.now
        free = unbooked(worker, needed_ms(terms) if yields else terms.claim_ms, now)
        free = within(free, caps) if caps else free
        if terms.nodes > 1 and held:
            held = [earmark for earmark in held if earmark.lane is not lane]
        for borrow in (False, True) if held and terms.preemptible else (False,):
            room = cut(free, held, terms, now, borrow)
            if grant := worker.fit(terms.shape, room):
                return _Spot(worker, grant, room, held[0].job if held and borrow else None, yields)
        return None


def _only(fitting: ShapeSet) -> Sieve:
    return lambda row: fitting

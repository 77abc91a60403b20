"""Decides what starts.

After each decision, nothing that is queued could start. So the next one need only look at the workers
that opened and the lanes that are fresh, besides the few best heads, which hold the earmarks.
"""

from collections.abc import Iterable

from dibs.core import preemption
from dibs.core.earmarks import Earmark, Earmarks, cut, nearness, plan
from dibs.core.events import Turn
from dibs.core.fleet import FEW, Fleet
from dibs.core.queue import Lane, Queue, Row
from dibs.core.quotas import Quotas
from dibs.core.ranking import Ranking
from dibs.core.room import Room, exceeded, within
from dibs.core.runs import Runs
from dibs.core.shapes import Fitting
from dibs.core.tasks import Tasks
from dibs.core.worker import Worker
from dibs.model.policy import Policy
from dibs.model.states import Reason

_MOST_LAPSED = 10_000
_MOST_PASSED_OVER = 64
"""Blocked heads that get no earmark, because earlier ones have all their workers, before the walk ends."""


class Placement:
    def __init__(
        self,
        turn: Turn,
        policy: Policy,
        queue: Queue,
        tasks: Tasks,
        fleet: Fleet,
        runs: Runs,
        ranking: Ranking,
        quotas: Quotas,
    ) -> None:
        self._turn = turn
        self._policy = policy
        self._queue = queue
        self._tasks = tasks
        self._fleet = fleet
        self._runs = runs
        self._ranking = ranking
        self._quotas = quotas
        self.earmarks: Earmarks = {}
        self._over_quota: dict[Lane, None] = {}
        self._lapsed: dict[Lane, Earmark] = {}
        """Each lane's last earmark. Users take turns at the top, and a search of a large fleet is dear."""

    def decide(self) -> None:
        # Every start changes the ranking, so each is followed by a new look from the top.
        while self._queue.lanes:
            self._quotas.forget()
            # Whatever has happened may have freed a quota, or changed which lane it is kept for.
            self._queue.fresh.update((lane, None) for lane in self._over_quota if lane.heap)
            self._over_quota.clear()
            if not (self._serve_best_heads() or (self._policy.backfill and self._fill_gaps())):
                break
        else:
            self.earmarks, self._ranking.pinned, self._over_quota = {}, {}, {}
        self._fleet.opened.clear()

    def _serve_best_heads(self) -> bool:
        """Walks the heads in order until one starts, or else renews the earmarks. True if to look again."""
        fleet, earmarks = self._fleet, Earmarks()
        had = {earmark.lane: earmark for held in self.earmarks.values() for earmark in held}
        nearby = [*(fleet.opened | self.earmarks)] if len(fleet.opened) <= FEW else None
        lowest = min(fleet.preemptible_priorities, default=None)
        left, passed_over = self._policy.earmarks, 0
        for lane in self._ranking.heads():
            may_preempt = lowest is not None and lowest <= lane.terms.priority
            may_earmark = left > 0 and len(earmarks) < fleet.usable
            if not (may_earmark or may_preempt) or passed_over > _MOST_PASSED_OVER:
                break
            if lane.hopeless_in == fleet.layout:
                continue
            unsure = lane in self._queue.fresh or not self._policy.backfill
            if self._try(lane, fleet.with_room(lane.terms.shape, None if unsure else nearby), earmarks):
                return True
            if lane in self._over_quota:
                continue
            made = self._preempt(lane, earmarks) if may_preempt else []
            if not made and may_earmark:
                made = self._earmark(lane, had.get(lane), earmarks)
            for earmark in made:
                earmarks.setdefault(earmark.worker, []).append(earmark)
            if made:
                left -= 1
                if not self._policy.backfill or (
                    lowest is None and not (left and len(earmarks) < fleet.usable)
                ):
                    break
            elif lane.hopeless_in != fleet.layout:
                passed_over += 1
        self._adopt(earmarks)
        return False

    def _adopt(self, earmarks: Earmarks) -> None:
        for worker, held in self.earmarks.items():
            if earmarks.get(worker) != held:
                self._fleet.opened[worker] = None
        self.earmarks = earmarks
        pinned = {earmark.lane: None for held in earmarks.values() for earmark in held if earmark.pinned}
        if pinned != self._ranking.pinned:
            self._quotas.forget()
        self._ranking.pinned = pinned

    def _earmark(self, lane: Lane, old: Earmark | None, earmarks: Earmarks) -> list[Earmark]:
        fleet = self._fleet
        options: list[Earmark | None] = []
        if old and old.worker.usable and old.worker not in earmarks:
            options.append(old if old.version == old.worker.version else plan(lane, old.worker))
            if len(fleet.workers) <= FEW:
                others = (w for w in fleet.opened if w.usable and w is not old.worker and w not in earmarks)
                options += (plan(lane, worker) for worker in others)
        elif (last := self._lapsed.get(lane)) and last.version == last.worker.version:
            options = [] if last.worker in earmarks else [last]
        if not options or not options[0]:
            for group in fleet.promising(lane.terms.shape, earmarks):
                options = [plan(lane, worker) for worker in group]
                if any(options):
                    break
        possible = [earmark for earmark in options if earmark]
        if not possible:
            if not any(plan(lane, worker) for worker in earmarks):
                lane.hopeless_in = fleet.layout
            return []
        best = min(possible, key=nearness) if len(possible) > 1 else possible[0]
        best.pinned |= lane in self._ranking.pinned and old is not None and old.start == best.start
        if len(fleet.workers) > FEW:
            if len(self._lapsed) > _MOST_LAPSED:
                self._lapsed.clear()
            self._lapsed[lane] = best
        return [best]

    def _preempt(self, lane: Lane, earmarks: Earmarks) -> list[Earmark]:
        bounded = lane.terms.max_running or self._quotas.caps(lane) is not None
        # Where room is already on its way comes first, so that no more is stopped than needed.
        workers = self.earmarks | self._fleet.preemptible
        victims, made = preemption.make_room(
            lane, 1 if bounded else lane.tasks, workers, earmarks, self._turn.now
        )
        for run in victims:
            self._runs.stop(run, Reason.PREEMPTED)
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
        for lane in self._ranking.heads() if len(fresh) > 1 else list(fresh):
            if lane in fresh:
                if self._try(lane, fleet.with_room(lane.terms.shape), self.earmarks):
                    return True
                del fresh[lane]
                if not fresh:
                    break
        return False

    def _for(self, worker: Worker) -> Iterable[Lane]:
        """The lanes that may fit on a worker now, best first."""
        shapes, now = self._queue.shapes, self._turn.now
        fitting = shapes.fitting(worker.free)
        held = self.earmarks.get(worker)
        if fitting is None:
            return ()
        if not held:
            return self._ranking.heads(lambda row: fitting)
        beside = shapes.fitting(within(worker.free, held[0].spare))

        def sieve(row: Row) -> Fitting | None:
            return fitting if held[0].lets_by(row.terms, now) else beside

        return self._ranking.for_backfill(sieve)

    def _try(self, lane: Lane, workers: Iterable[Worker], earmarks: Earmarks) -> bool:
        """Starts the lane's head on the first of the workers that admits it. True if the queue changed."""
        terms, now = lane.terms, self._turn.now
        if terms.max_running and self._tasks.capped(lane.head):
            self._tasks.park(lane)
            return True
        caps = self._quotas.caps(lane)
        if caps and exceeded(caps, terms.shape.least):
            self._over_quota[lane] = None
            return False
        for worker in workers:
            held = earmarks.get(worker)
            for borrow in (False, True) if held and terms.preemptible else (False,):
                room: Room = cut(worker.free, held, terms, now, borrow) if held else worker.free
                if grant := worker.fit(terms.shape, within(room, caps) if caps else room):
                    self._ranking.pinned.pop(lane, None)
                    self._runs.dispatch(lane, worker, grant, borrowed=borrow)
                    return True
                if caps and worker.fit(terms.shape, room):
                    self._over_quota[lane] = None
        return False

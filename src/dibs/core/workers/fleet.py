"""All workers, with one array per resource so that a search does not visit each of them."""

from collections.abc import Callable, Container, Iterable, Iterator
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from dibs.core.workers.capacity import Capacity, give, take
from dibs.core.workers.worker import ActiveAttempt, WorkerState
from dibs.model.policy import Policy, Strategy
from dibs.model.providers import Allocation
from dibs.model.records import AttemptKey, JobRecord, WorkerInfo
from dibs.model.resources import CPU, DEVICE, GPU, Amounts, Shape
from dibs.model.text.timestamps import NEVER

FEW = 16
"""Up to this many workers, a loop is quicker than the arrays."""

Column = NDArray[np.int64]
K = TypeVar("K")

_MOST_CACHED = 10_000
_SCORES: dict[Strategy, Callable[[WorkerState], float]] = {
    Strategy.SPREAD: lambda worker: worker.load,
    Strategy.PACK: lambda worker: -worker.load,
    Strategy.LEAST_RECENT: lambda worker: worker.used_at,
    Strategy.MOST_RECENT: lambda worker: -worker.used_at,
}
"""The smallest goes first."""


class Fleet:
    def __init__(self, policy: Policy) -> None:
        self.workers: dict[str, WorkerState] = {}
        self.allocations: dict[str, Allocation] = {}
        """By the name of the worker that each has, or is to have."""
        self.followers: dict[int, JobRecord] = {}
        """The services that gain a task for each worker that joins. Some may have ended."""
        self.stalled: dict[str, tuple[tuple[AttemptKey, str], ...]] = {}
        """By worker, the attempts whose output could not be stored when it last reported, and why not."""
        self.pools = policy.pools
        self._granted = policy.pools + policy.kind_caps
        self.pools_left: Capacity = dict(policy.pools)
        self.pools_lasting: Capacity = dict.fromkeys(self.pools_left, 0)
        """What services hold of the pools."""
        self.total: Capacity = dict(self._granted)
        self.usable = 0
        self.placement_dirty: dict[WorkerState, None] = {}
        """Workers on which something may have become able to start."""
        self.prepare_dirty: dict[WorkerState, None] = {}
        """Workers whose windows may need another look."""
        self.membership_version = 0
        """Rises when a worker joins or is removed."""
        self.preemptible: dict[WorkerState, int] = {}
        self.preemptible_priorities: dict[int, int] = {}
        self.capacity_version = 0
        """Rises when a worker or a service comes or goes: when what could ever fit may have changed."""
        self._slots: list[WorkerState] = []
        self._stale: dict[WorkerState, None] = {}
        self._free: dict[str, Column] = {}
        self._attainable: dict[str, Column] = {}
        self._last_end: Column = np.zeros(0, np.int64)
        self._load = np.zeros(0)
        self._scores = np.zeros(0)
        self.score = _SCORES[policy.strategy]
        self._starts = 0
        self._least_grants: dict[Shape, Amounts | None] = {}
        self._masks: dict[tuple[object, ...], NDArray[np.bool_]] = {}
        self._appeals: dict[tuple[str, ...], Column] = {}

    def join(self, machine: WorkerInfo) -> WorkerState:
        worker = self.workers.get(machine.name)
        if worker is None:
            worker = self.workers[machine.name] = WorkerState(len(self._slots), machine, self._granted)
            self._slots.append(worker)
        else:
            take(self.total, self._own(worker))
            worker.resize(machine)
        worker.lend(self.allocations.get(machine.name))
        give(self.total, self._own(worker))
        self._rearranged()
        self.touch(worker)
        return worker

    def remove(self, worker: WorkerState) -> None:
        """For one that is offline and holds nothing."""
        take(self.total, self._own(worker))
        del self.workers[worker.name], self._slots[worker.slot]
        self.placement_dirty.pop(worker, None)
        self.prepare_dirty.pop(worker, None)
        for slot, other in enumerate(self._slots):
            other.slot = slot
        self._load = np.zeros(0)
        self._stale.clear()
        self._rearranged()

    def _own(self, worker: WorkerState) -> Amounts:
        """What it adds to the site's total."""
        return tuple(pair for pair in worker.whole if not pair[0].startswith(DEVICE))

    def _rearranged(self) -> None:
        for cache in (self._least_grants, self._masks, self._appeals):
            cache.clear()
        self.membership_version += 1
        self.capacity_version += 1

    def review(self, worker: WorkerState) -> None:
        """Call after anything that may have changed the worker's `trouble`."""
        usable = worker.trouble is None
        self.usable += usable - worker.usable
        worker.usable = usable
        self.capacity_version += 1
        self.touch(worker)

    def touch(self, worker: WorkerState, placement_dirty: bool = True) -> None:
        worker.version += 1
        if worker.slot < 0:  # An annex.
            return
        self._stale[worker] = self.prepare_dirty[worker] = None
        if placement_dirty:
            self.placement_dirty[worker] = None

    def claim(self, run: ActiveAttempt) -> None:
        run.worker.runs[run.attempt.key] = run
        take(run.worker.free, run.grant)
        if host := run.worker.host:
            host.worker.claim_attempts[run.attempt.key] = run
        if run.worker.slot < 0:
            return
        self._starts += 1
        run.worker.used_at = self._starts
        self._count(run, 1)
        self.touch(run.worker, placement_dirty=False)

    def release(self, run: ActiveAttempt) -> None:
        del run.worker.runs[run.attempt.key]
        give(run.worker.free, run.grant)
        if host := run.worker.host:
            del host.worker.claim_attempts[run.attempt.key]
            if host.worker.slot >= 0:
                self.prepare_dirty[host.worker] = None
        if run.worker.slot < 0:
            return
        self._count(run, -1)
        self.touch(run.worker)

    def _count(self, run: ActiveAttempt, step: int) -> None:
        spec = run.task_range.spec
        for name, amount in run.grant if self.pools else ():
            if name in self.pools_left:
                self.pools_left[name] -= step * amount
                self.pools_lasting[name] += step * amount * spec.service
        if spec.service:
            self.capacity_version += 1
        if spec.preemptible:
            _tally(self.preemptible, run.worker, step)
            _tally(self.preemptible_priorities, spec.priority, step)

    def least_grant(self, shape: Shape) -> Amounts | None:
        """The least that any known worker, even one that is away, would grant. None if none could."""
        if shape not in self._least_grants:
            if len(self._least_grants) > _MOST_CACHED:
                self._least_grants.clear()
            grants = filter(
                None, (worker.fit(shape, worker.total, stretch=False) for worker in self._named(shape))
            )
            least = min(grants, key=_cpu_and_gpu, default=None) if shape.varies else next(grants, None)
            self._least_grants[shape] = least
        return self._least_grants[shape]

    def _named(self, shape: Shape) -> list[WorkerState]:
        if (name := shape.tied_to) is None:
            return self._slots
        return [self.workers[name]] if name in self.workers else []

    def hosts(self, shape: Shape) -> Iterator[WorkerState]:
        """The workers that could ever run it, though they may be away now."""
        return (worker for worker in self._named(shape) if worker.fit(shape, worker.total, stretch=False))

    def most_free(self) -> Capacity:
        """Of each resource, the most that any one worker has free."""
        self._refresh()
        return {name: int(column.max()) for name, column in self._free.items()}

    def with_capacity(
        self, shape: Shape, among: Iterable[WorkerState] | None = None
    ) -> Iterable[WorkerState]:
        """Workers that may have room for the shape now, best first. The check is coarse."""
        if shape.tied_to:
            among = self._named(shape)
        elif among is None and len(self._slots) > FEW:
            return self._search(shape)
        cpu, score = dict(shape.amounts)[CPU], self.score
        found = [w for w in (self._slots if among is None else among) if w.usable and w.free[CPU] >= cpu]
        if len(found) > 1:
            found.sort(
                key=lambda worker: (-worker.appeal(shape) if shape.prefer else 0, score(worker), worker.slot)
            )
        return found

    def _search(self, shape: Shape) -> Iterator[WorkerState]:
        self._refresh()
        slots = np.flatnonzero(self._covering(self._free, shape))
        if shape.prefer:
            for slot in slots[np.lexsort((self._scores[slots], -self._appeal(shape)[slots]))]:
                yield self._slots[slot]
        elif len(slots):
            scores = self._scores[slots]
            yield self._slots[slots[scores.argmin()]]
            for slot in slots[scores.argsort(kind="stable")[1:]]:
                yield self._slots[slot]

    def _appeal(self, shape: Shape) -> Column:
        if shape.prefer not in self._appeals:
            if len(self._appeals) > _MOST_CACHED:
                self._appeals.clear()
            self._appeals[shape.prefer] = np.array([worker.appeal(shape) for worker in self._slots], np.int64)
        return self._appeals[shape.prefer]

    def _matching(self, shape: Shape) -> NDArray[np.bool_]:
        key = (shape.require, shape.avoid, shape.user, shape.kind)
        if key not in self._masks:
            if len(self._masks) > _MOST_CACHED:
                self._masks.clear()
            mask = self._masks[key] = np.zeros(len(self._load), np.bool_)
            mask[: len(self._slots)] = [worker.matches(shape) for worker in self._slots]
        return self._masks[key]

    def promising(self, shape: Shape, taken: Container[WorkerState]) -> Iterator[list[WorkerState]]:
        """Groups of workers on which the shape may fit soonest. Go on only while a group is of no use."""
        if len(self._slots) <= FEW or shape.tied_to:
            yield [worker for worker in self._named(shape) if worker.usable and worker not in taken]
            return
        self._refresh()
        hosts = self._covering(self._attainable, shape)
        # A worker is certainly ready when its last run ends. Where none has an end, take the emptiest.
        ends = np.where(hosts, self._last_end, NEVER + 1)
        while ends[slot := int(ends.argmin())] <= NEVER:
            if ends[slot] == NEVER:
                slot = int(np.where(ends == NEVER, self._load, np.inf).argmin())
            ends[slot] = NEVER + 1
            if self._slots[slot] not in taken:
                yield [self._slots[slot]]

    def _covering(self, columns: dict[str, Column], shape: Shape) -> NDArray[np.bool_]:
        needs = dict(shape.least) | ({GPU: 1} if shape.gpu_mem_bytes else {})
        mask = (columns[CPU] >= needs.pop(CPU)) & self._matching(shape)
        for name, amount in needs.items():
            mask &= columns[name] >= amount if name in columns else False
        return mask

    def _refresh(self) -> None:
        if len(self._load) < len(self._slots) or not self.total.keys() <= self._free.keys():
            size = 2 * len(self._slots) if len(self._load) else len(self._slots)
            self._free = {name: np.zeros(size, np.int64) for name in self.total}
            self._attainable = {name: np.zeros(size, np.int64) for name in self.total}
            self._last_end, self._load = np.zeros(size, np.int64), np.zeros(size)
            self._scores = np.zeros(size)
            self._stale = dict.fromkeys(self._slots)
            self._masks.clear()
        for worker in self._stale:
            attainable, last_end = dict(worker.total), 0
            for run in worker.runs.values():
                if run.lasting and not run.task_range.spec.preemptible:
                    take(attainable, run.grant)
                elif run.ends_at > last_end:
                    last_end = run.ends_at
            for name, column in self._free.items():
                column[worker.slot] = worker.free.get(name, 0) * worker.usable
                self._attainable[name][worker.slot] = attainable.get(name, 0) * worker.usable
            self._last_end[worker.slot] = last_end
            self._load[worker.slot] = worker.load
            self._scores[worker.slot] = self.score(worker)
        self._stale.clear()


def _cpu_and_gpu(grant: Amounts) -> tuple[int, int]:
    return dict(grant)[CPU], dict(grant).get(GPU, 0)


def _tally(counts: dict[K, int], key: K, step: int) -> None:
    counts[key] = counts.get(key, 0) + step
    if not counts[key]:
        del counts[key]

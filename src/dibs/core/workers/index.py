"""Searches a large fleet without visiting each worker, by keeping one NumPy array for each resource."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from dibs.core.workers.capacity import Capacity, take
from dibs.core.workers.packing import Floats, GpuPacking, Slots
from dibs.core.workers.worker import WorkerState
from dibs.model.resources import CPU, GPU, Shape
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import WHOLE

Column = NDArray[np.int64]

_MOST_CACHED = 10_000


class WorkerIndex:
    """A worker's `slot` is its position in each array. Answers are coarse, so check them with `fit`.

    The arrays are brought up to date only when they are searched, and only for the workers in `stale`.
    """

    def __init__(
        self, total: Capacity, score: Callable[[WorkerState], float], packing: GpuPacking | None
    ) -> None:
        """`total` is the fleet's own sum of its resources, which names the arrays that are needed."""
        self._total = total
        self._score = score
        self._packing = packing
        self.workers: list[WorkerState] = []
        self.stale: dict[WorkerState, None] = {}
        self._free: dict[str, Column] = {}
        self._attainable: dict[str, Column] = {}
        """What each worker will have free once everything on it has ended, apart from services."""
        self._most_gpu: Column = np.zeros(0, np.int64)
        """The most GPU capacity that one task could get: all the idle GPUs, or else the largest share."""
        self._last_end: Column = np.zeros(0, np.int64)
        self._load = np.zeros(0)
        self._scores = np.zeros(0)
        self._masks: dict[tuple[object, ...], NDArray[np.bool_]] = {}
        self._preference_cache: dict[tuple[str, ...], Column] = {}

    def add(self, worker: WorkerState) -> None:
        worker.slot = len(self.workers)
        self.workers.append(worker)

    def remove(self, worker: WorkerState) -> None:
        del self.workers[worker.slot]
        for slot, other in enumerate(self.workers):
            other.slot = slot
        self._load = np.zeros(0)  # The next search builds every array again.
        self.stale.clear()

    def forget_matches(self) -> None:
        """Drops what is cached about labels and users. Call it when a worker joins or is removed."""
        self._masks.clear()
        self._preference_cache.clear()

    def most_free(self) -> Capacity:
        """Gives, for each resource, the most that any one worker has free."""
        self._refresh()
        return {name: int(column.max()) for name, column in self._free.items()}

    def with_capacity(self, shape: Shape) -> Iterator[WorkerState]:
        """Yields the workers that may have capacity for the shape now, best first."""
        self._refresh()
        mask = self._covering(self._free, shape)
        slots = np.flatnonzero(mask & (self._most_gpu >= shape.gpu) if shape.gpu else mask)
        if len(slots) < 2:
            yield from (self.workers[slot] for slot in slots)
        elif shape.prefer:
            preferred = self._preference_scores(shape)[slots]
            for level in np.unique(preferred)[::-1]:
                equals = slots[preferred == level]
                yield from (
                    self.workers[slot] for slot in equals[self.scores(shape, equals).argsort(kind="stable")]
                )
        else:
            # The best worker usually serves, so the others are sorted only if they are asked for.
            scores = self.scores(shape, slots)
            yield self.workers[slots[scores.argmin()]]
            for slot in slots[scores.argsort(kind="stable")[1:]]:
                yield self.workers[slot]

    def scores(self, shape: Shape, slots: Slots) -> Floats:
        """Scores workers that have capacity for the shape. The smallest score goes first."""
        self._refresh()
        if self._packing and self._total.get(GPU):
            return self._packing.scores(shape, slots) + 1e-9 * self._scores[slots]
        return self._scores[slots]

    def revise_packing(self) -> None:
        """Brings the weights for packing up to date if they are due. Only a decision may call this."""
        count = len(self.workers)
        if self._packing and self._total.get(GPU) and count > 1 and self._packing.due(count):
            self._refresh()
            self._packing.revise(self.workers)

    def ready_soonest(self, shape: Shape, taken: Iterable[WorkerState]) -> Iterator[WorkerState]:
        """Yields the workers that could hold the shape, in the order in which their last attempts end."""
        self._refresh()
        ends = np.where(self._covering(self._attainable, shape), self._last_end, NEVER + 1)
        for worker in taken:
            ends[worker.slot] = NEVER + 1
        while (end := ends.item(slot := int(ends.argmin()))) <= NEVER:
            if end == NEVER:  # None of those that are left has a known end, so take the emptiest.
                slot = int(np.where(ends == NEVER, self._load, np.inf).argmin())
            ends[slot] = NEVER + 1
            yield self.workers[slot]

    def _preference_scores(self, shape: Shape) -> Column:
        if shape.prefer not in self._preference_cache:
            if len(self._preference_cache) > _MOST_CACHED:
                self._preference_cache.clear()
            self._preference_cache[shape.prefer] = np.array(
                [worker.preference_score(shape) for worker in self.workers], np.int64
            )
        return self._preference_cache[shape.prefer]

    def _matching(self, shape: Shape) -> NDArray[np.bool_]:
        key = (shape.require, shape.avoid, shape.user, shape.kind)
        if key not in self._masks:
            if len(self._masks) > _MOST_CACHED:
                self._masks.clear()
            mask = self._masks[key] = np.zeros(len(self._load), np.bool_)
            mask[: len(self.workers)] = [worker.matches(shape) for worker in self.workers]
        return self._masks[key]

    def _covering(self, columns: dict[str, Column], shape: Shape) -> NDArray[np.bool_]:
        needs = ({GPU: 1} if shape.gpu_mem_bytes else {}) | dict(shape.least)
        mask = (columns[CPU] >= needs.pop(CPU)) & self._matching(shape)
        for name, amount in needs.items():
            mask &= columns[name] >= amount if name in columns else False
        return mask

    def _refresh(self) -> None:
        if len(self._load) < len(self.workers) or not self._total.keys() <= self._free.keys():
            size = 2 * len(self.workers) if len(self._load) else len(self.workers)
            self._free = {name: np.zeros(size, np.int64) for name in self._total}
            self._attainable = {name: np.zeros(size, np.int64) for name in self._total}
            self._last_end, self._load = np.zeros(size, np.int64), np.zeros(size)
            self._scores, self._most_gpu = np.zeros(size), np.zeros(size, np.int64)
            if self._packing:
                self._packing.resize(size)
            self.stale = dict.fromkeys(self.workers)
            self._masks.clear()
        for worker in self.stale:
            attainable, last_end = worker.total, 0
            for run in worker.runs.values():
                if run.ends_at == NEVER and run.never_ends and not run.task_range.spec.preemptible:
                    take(attainable := dict(attainable), run.grant)
                elif run.ends_at > last_end:
                    last_end = run.ends_at
            slot, usable, free = worker.slot, worker.usable, worker.free
            for name, column in self._free.items():
                column[slot] = free.get(name, 0) * usable
                self._attainable[name][slot] = attainable.get(name, 0) * usable
            self._last_end[slot], self._load[slot], self._scores[slot] = (
                last_end,
                worker.load,
                self._score(worker),
            )
            if GPU in self._total:
                shares = [worker.free_share(device) for device in worker.machine.devices]
                self._most_gpu[slot] = shares.count(WHOLE) * WHOLE or max(shares, default=0)
                if self._packing:
                    self._packing.update(worker)
        self.stale.clear()

"""Scores workers by how much GPU capacity a task would strand on each.

Free GPU capacity is *usable* by a size of task if such tasks could take it. It is stranded if it lies in
shares that are too small, on too few whole GPUs, or beside too few CPUs or too little memory. A worker's
score is the usable capacity that a task would take away, averaged over the sizes that `GpuDemand` expects.
This follows fragmentation gradient descent (Weng et al., USENIX ATC 2023). Unlike that method, it gives more
weight to a size for which the fleet has little capacity left, so a rare large task still finds a worker.

Workers with equal free amounts share one *state*, and one search scores a few hundred states.
"""

import numpy as np
from numpy.typing import NDArray

from dibs.core.workers.gpu_demand import GpuDemand, TaskSize, unseen_sizes
from dibs.core.workers.worker import WorkerState
from dibs.model.resources import CPU, MEM, Shape
from dibs.model.text.units import WHOLE

Floats = NDArray[np.float64]
Slots = NDArray[np.intp]

_CPU, _MEM, _CARD, _GPU, _IDLE, _SHARES = range(6)
"""A state's columns: CPU, memory, the largest GPU's memory, all free GPU capacity, the part of it that is in
idle GPUs, and then the largest free shares of the other GPUs."""
_MOST_SHARES = 8
_NO_GPUS = (0,) * (_SHARES + _MOST_SHARES)
_MOST_SCORED = 256
"""Of more states than this, only those with the least free GPU capacity are scored."""
_UNSCORED = 1e6
_SPARE_CAPACITY = 8 * WHOLE
"""Added to the fleet's usable capacity for each size, so that a size which has none gets a finite weight."""


class GpuPacking:
    """Scores change only with the workers and at `revise`, so a search never affects a later decision."""

    def __init__(self) -> None:
        self.demand = GpuDemand()
        self._unseen: dict[TaskSize, float] = {}
        self.joins_and_removals = 0
        """How often the fleet has changed since the weights were revised."""
        self._due_at = 0
        """The count of starts at which the weights are next revised."""
        self._expect([TaskSize(WHOLE, 0, 0, WHOLE)])
        self.resize(0)

    def resize(self, slots: int) -> None:
        """Sizes the arrays for this many workers. Each must then be passed to `update`."""
        self._states = np.zeros((slots + 2, len(_NO_GPUS)))
        self._state_of = np.zeros(slots, np.intp)
        self._ids: dict[tuple[int, ...], int] = {_NO_GPUS: 0}
        self._keys = {0: _NO_GPUS}
        self._workers_in = [slots + 1] + [0] * (slots + 1)  # One too many, so that state 0 is never dropped.
        self._unused_ids = list(range(1, slots + 2))

    def update(self, worker: WorkerState) -> None:
        key, old = _state(worker), self._state_of.item(worker.slot)
        if (new := self._ids.get(key)) is None:
            new = self._ids[key] = self._unused_ids.pop()
            self._states[new] = self._keys[new] = key
        self._state_of[worker.slot] = new
        self._workers_in[new] += 1
        self._workers_in[old] -= 1
        if not self._workers_in[old]:
            del self._ids[self._keys.pop(old)]
            self._unused_ids.append(old)

    def due(self, workers: int) -> bool:
        """Whether to `revise`. That visits the whole fleet, so a larger fleet does it less often."""
        return self.joins_and_removals > workers // 4 or self.demand.starts >= self._due_at

    def revise(self, workers: list[WorkerState]) -> None:
        """Weighs each size by how likely it is, divided by the capacity that the fleet has left for it."""
        if self.joins_and_removals:
            self._unseen, self.joins_and_removals = unseen_sizes(workers), 0
        forecast = self.demand.forecast(self._unseen)
        self._expect(list(forecast))
        # Sums of whole numbers are exact, so they do not depend on the order of the states.
        ids = list(self._keys)
        counts = np.array([self._workers_in[one] for one in ids])[:, None]
        left = (self._usable(self._states[ids]).round() * counts).sum(axis=0)
        weights = np.array(list(forecast.values())) / (left + _SPARE_CAPACITY)
        self._weights = weights / weights.sum()
        self._due_at = self.demand.starts + max(1, min(self.demand.starts, len(workers) // 4))

    def _expect(self, sizes: list[TaskSize]) -> None:
        cpu, mem, self._card, self._gpu = np.array(sizes, float).T
        self._cpu, self._mem = np.maximum(cpu, 1), np.maximum(mem, 1e-9)
        self._weights = np.ones(len(sizes))

    def scores(self, shape: Shape, slots: Slots) -> Floats:
        """Scores these workers. Where the loss is equal, less free GPU capacity gives a smaller score."""
        state_of, present = self._state_of[slots], np.zeros(len(self._states), np.bool_)
        present[state_of] = True
        ids, scores = np.flatnonzero(present), np.empty(len(present))
        if len(ids) == 1:
            return np.zeros(len(slots))
        scores[ids] = _UNSCORED + self._states[ids, _GPU]
        if len(ids) > _MOST_SCORED:
            size = scores[ids] + 1e-7 * self._states[ids, _CPU]
            ids = ids[size <= np.partition(size, _MOST_SCORED - 1)[_MOST_SCORED - 1]]
        before = self._states[ids]
        usable = self._usable(np.concatenate((before, _after(before, shape))))
        loss = ((usable[: len(ids)] - usable[len(ids) :]) * self._weights).sum(axis=1)
        scores[ids] = loss.round(3) + 1e-8 * before[:, _GPU]
        return scores[state_of]

    def _usable(self, states: Floats) -> Floats:
        """Returns the GPU capacity that each size (a column) could use in each state (a row).

        Capacity beyond what the CPUs and memory allow counts by half, since smaller tasks may still take it.
        """
        shares = states[:, _SHARES:]
        shares = shares[:, shares.any(axis=0), None]
        gpu = states[:, _IDLE, None] + (shares * (shares >= self._gpu)).sum(axis=1)
        tasks = np.minimum(states[:, _CPU, None] / self._cpu, (states[:, _MEM, None] + 0.5) / self._mem)
        fits = (tasks >= 1) & (gpu >= self._gpu) & (states[:, _CARD, None] >= self._card)
        usable: Floats = (gpu + np.minimum(gpu, tasks * self._gpu)) * fits / 2
        return usable


def _state(worker: WorkerState) -> tuple[int, ...]:
    closed, free = worker.gpus.closed, worker.free
    devices = [one for one in worker.machine.devices if free[one.resource] > 0 and one.id not in closed]
    if not (devices and worker.usable):
        return _NO_GPUS
    shares = sorted(map(worker.free_share, devices), reverse=True)
    idle, card_bytes = shares.count(WHOLE), max(one.nominal_bytes for one in devices)
    parts = (shares[idle:] + [0] * _MOST_SHARES)[:_MOST_SHARES]
    return free.get(CPU, 0), free.get(MEM, 0), card_bytes, sum(shares), idle * WHOLE, *parts


def _after(states: Floats, shape: Shape) -> Floats:
    """Returns the states once a task has started. A share goes on the fullest GPU, as it does in `fit`."""
    states, amounts = states.copy(), dict(shape.amounts)
    states[:, _CPU] = 0 if shape.all_cpu else states[:, _CPU] - amounts[CPU]
    states[:, _MEM] -= amounts.get(MEM, 0)
    if shape.gpu >= WHOLE:
        states[:, _IDLE] -= shape.gpu
    elif shape.needs_gpu:
        share = shape.gpu or np.ceil(shape.gpu_mem_bytes * WHOLE / np.maximum(1, states[:, _CARD]))
        enough = (share <= states[:, _SHARES:].T).sum(axis=0)
        # If no share is large enough, an idle GPU is split, and takes the place of the smallest share.
        rows, column = np.arange(len(states)), np.where(enough, _SHARES + enough - 1, -1)
        states[rows, column] = np.where(enough, states[rows, column], WHOLE) - share
        states[:, _IDLE] -= WHOLE * (enough == 0)
    return states

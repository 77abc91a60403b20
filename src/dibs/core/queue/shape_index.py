"""Finds the queued shapes that fit in some capacity, by keeping one NumPy array for each resource."""

import numpy as np
from numpy.typing import NDArray

from dibs.core.workers.capacity import Capacity
from dibs.model.resources import CPU, Amounts, Shape

_UNUSED = np.iinfo(np.int64).max
_MOST_REMEMBERED = 64


class ShapeSet:
    """A set of shapes by slot, kept as an array for looking many up and as bytes for looking one up."""

    __slots__ = ("flags", "mask")

    def __init__(self, mask: NDArray[np.bool_]) -> None:
        self.mask = mask
        self.flags = mask.tobytes()

    @property
    def empty(self) -> bool:
        return 1 not in self.flags


class Shapes:
    """Gives each shape in a queue a slot in the arrays. Shapes that need the same amounts share one."""

    def __init__(self) -> None:
        self._slots: dict[Amounts, int] = {}
        self._lanes: dict[int, int] = {}
        self._spare: list[int] = []
        self._needs = {CPU: np.full(64, _UNUSED)}
        self._largest: Capacity | None = None
        self._ample: Capacity = {CPU: 0}
        """Amounts that no shape has ever exceeded, with the same keys as `_needs`."""
        self._fitting: dict[tuple[int, ...], ShapeSet | None] = {}
        """What `fitting` has answered since the shapes last changed."""

    def acquire(self, shape: Shape) -> int:
        slot = self._slots.get(shape.least)
        if slot is None:
            slot = self._spare.pop() if self._spare else len(self._slots)
            self._slots[shape.least] = slot
            self._write(slot, dict(shape.least))
            self._largest, self._fitting = None, {}
        self._lanes[slot] = self._lanes.get(slot, 0) + 1
        return slot

    def release(self, shape: Shape) -> None:
        slot = self._slots[shape.least]
        self._lanes[slot] -= 1
        if not self._lanes[slot]:
            del self._slots[shape.least]
            self._spare.append(slot)
            self._needs[CPU][slot] = _UNUSED
            self._largest, self._fitting = None, {}

    def _write(self, slot: int, least: Capacity) -> None:
        size = len(self._needs[CPU])
        if slot == size:
            size += size // 2
            for name, column in self._needs.items():
                self._needs[name] = np.concatenate((column, np.full(size - slot, _UNUSED)))
        for name in least:
            if name not in self._needs:
                self._needs[name] = np.zeros(size, np.int64)
        for name, column in self._needs.items():
            column[slot] = least.get(name, 0)
            self._ample[name] = max(self._ample.get(name, 0), least.get(name, 0))

    def fitting(self, capacity: Capacity) -> ShapeSet | None:
        """Returns the shapes whose totals fit, or None. Single GPUs are left to `WorkerState.fit`."""
        if capacity[CPU] <= 0:
            return None
        # More than an ample amount makes no difference, so most workers ask the same few questions.
        key = tuple(
            [
                free if (free := capacity.get(name, 0)) < ample else ample
                for name, ample in self._ample.items()
            ]
        )
        if key not in self._fitting:
            if len(self._fitting) > _MOST_REMEMBERED:
                self._fitting.clear()
            fitting = ShapeSet(self.under(dict(zip(self._ample, key, strict=True))))
            self._fitting[key] = None if fitting.empty else fitting
        return self._fitting[key]

    def everything(self) -> ShapeSet:
        """Returns all the shapes in the queue."""
        return ShapeSet(self.under({}))

    def any_exceeds(self, caps: Capacity) -> bool:
        if self._largest is None:
            used = self._needs[CPU] < _UNUSED
            self._largest = {name: int(one.max(initial=0, where=used)) for name, one in self._needs.items()}
        return any(self._largest.get(name, 0) > max(0, most) for name, most in caps.items())

    def under(self, caps: Capacity) -> NDArray[np.bool_]:
        """Returns a mask of the shapes that exceed no cap. A resource with no cap is unlimited."""
        mask: NDArray[np.bool_] = self._needs[CPU] < _UNUSED
        for name, most in caps.items():
            if name in self._needs:
                mask &= self._needs[name] <= max(0, most)
        return mask

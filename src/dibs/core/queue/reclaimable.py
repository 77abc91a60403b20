"""Works out how much a task may take on one worker, and still leave other groups their guarantees."""

from collections.abc import Callable

from msgspec import Struct

from dibs.core.workers.capacity import Capacity, tightest
from dibs.core.workers.worker import WorkerState
from dibs.model.resources import CPU, GPU, Amounts
from dibs.model.text.units import WHOLE


class Due(Struct):
    """Where one group stands with its guarantee."""

    amounts: Capacity
    """How much more the group may take. Beyond its guarantee, that is 0 or less."""
    gpus: int
    """How many GPUs it is guaranteed in all."""
    own_gpus: dict[WorkerState, int]
    """The whole GPUs that its own firm work holds on each worker."""


class Reclaimable:
    """The capacity that firm work does not hold, and how much of it must stay so."""

    def __init__(
        self,
        free: dict[WorkerState, Capacity],
        due: dict[str, Due],
        taker: str | None,
        kept: Amounts = (),
        steady: "Callable[[WorkerState], Reclaimable] | None" = None,
    ) -> None:
        """`taker` is the group of the task that is to start. `kept` is what an earlier lane needs.

        `steady` gives a second account for a task on some worker, whose caps apply as well.
        """
        self._free = free
        self._steady = steady
        self._gpus = {worker: _usable_gpus(worker, capacity) for worker, capacity in free.items()}
        self.owed = {group: one.amounts for group, one in due.items() if group != taker}
        names = {name for one in due.values() for name in one.amounts}
        # The CPUs that go with one group's GPUs must not also be counted as another group's CPUs.
        amounts = {
            group: one.amounts | {CPU: max(one.amounts.get(CPU, 0), one.amounts.get(GPU, 0))}
            for group, one in due.items()
        }
        own = amounts.pop(taker, {}) if taker else {}
        self.spare: Capacity = {}
        """For each guaranteed resource, how much firm work may still take over the whole site."""
        for name in names:
            needs = [max(0, one.get(name, 0)) for one in (*amounts.values(), dict(kept))]
            if name == GPU:  # A GPU that firm work has any part of is of no use to a job that needs it whole.
                spare = WHOLE * (sum(self._gpus.values()) - sum(-(-need // WHOLE) for need in needs))
            else:
                spare = sum(capacity.get(name, 0) for capacity in free.values()) - sum(needs)
            if any(needs):  # The taker may have its own guarantee even on a site that has shrunk.
                self.spare[name] = max(spare, own[name]) if own.get(name, 0) > 0 else spare
        largest = max((len(worker.machine.devices) for worker in free), default=0)
        self._together: list[tuple[int, dict[WorkerState, int]]] = []
        """For each other group: the GPUs that one worker must keep, less those held on each that could."""
        for group, one in due.items() if own.get(GPU, 0) <= 0 else ():
            if group != taker and one.amounts.get(GPU, 0) > 0:
                size = min(one.gpus, largest)
                needs_on = {worker: size - one.own_gpus.get(worker, 0) for worker in free}
                self._together.append((size, {w: n for w, n in needs_on.items() if self._gpus[w] >= n}))

    @property
    def owed_to(self) -> str:
        """Names the groups that are due something, as in `group vision`."""
        names = [name for name, amounts in self.owed.items() if max(amounts.values()) > 0] or list(self.owed)
        return f"group{'s' * (len(names) > 1)} {', '.join(names)}"

    def lacks(self, needs: Amounts) -> list[str]:
        """Lists the resources of which the whole site has too little to spare."""
        # A part of a GPU may still fit on a device that firm work already uses.
        return [
            name
            for name, need in needs
            if self.spare.get(name, need) < need and (name != GPU or need >= WHOLE)
        ]

    def caps(self, worker: WorkerState, workers: int = 1) -> Capacity:
        """Returns the most that may be taken on this worker, if as much is taken on each of `workers`."""
        caps = self._own_caps(worker, workers)
        if self._steady and worker in self._free:
            return tightest((caps, self._steady(worker).caps(worker, workers)))
        return caps

    def _own_caps(self, worker: WorkerState, workers: int) -> Capacity:
        caps = {name: spare // workers for name, spare in self.spare.items() if name != GPU}
        if (
            GPU not in self.spare
            or worker not in self._free
            or (kept := self._gpus_to_keep(worker, workers)) <= 0
        ):
            return caps
        free, devices = self._free[worker], worker.machine.devices
        untouched = _untouched(worker, free)
        caps[CPU] = min(caps.get(CPU, free[CPU]), free[CPU] - kept * _cpu_per_gpu(worker))
        if len(untouched) > kept:
            return caps | {GPU: WHOLE * (len(untouched) - kept)}
        if self.spare[GPU] < 0:
            return caps | {GPU: 0} | {gpu.resource: 0 for gpu in devices}
        # Only the rest of the GPUs that firm work already uses is left.
        return caps | {gpu.resource: free[gpu.resource] for gpu in devices} | dict.fromkeys(untouched, 0)

    def _gpus_to_keep(self, worker: WorkerState, workers: int) -> int:
        """Returns how many of a worker's GPUs must stay reclaimable, each with a CPU.

        While too little is reclaimable, every worker keeps all that it can, until enough has come free.
        """
        devices, spare = len(worker.machine.devices), self.spare[GPU] // WHOLE
        kept = self._gpus[worker] - spare // workers
        for size, able in self._together:
            if not able and devices >= size:
                kept = max(kept, size)
            elif len(able) <= workers:
                kept = max(kept, able.get(worker, 0))
        return min(kept, devices)


def _cpu_per_gpu(worker: WorkerState) -> int:
    return max(1, min(WHOLE, worker.total[CPU] // len(worker.machine.devices)))


def _untouched(worker: WorkerState, free: Capacity) -> list[str]:
    """Lists the whole GPUs in some capacity. One that is set aside or used outside dibs keeps no promise."""
    whole = (gpu for gpu in worker.machine.devices if free[gpu.resource] >= gpu.units)
    return [gpu.resource for gpu in whole if gpu.id not in worker.gpus.closed]


def _usable_gpus(worker: WorkerState, free: Capacity) -> int:
    """Counts the whole GPUs in some capacity that have a CPU to go with them."""
    untouched = len(_untouched(worker, free))
    return untouched and max(0, min(untouched, free[CPU] // _cpu_per_gpu(worker)))

"""Works out how much memory a task with `--mem-up-to` gets after it has run out."""

from heapq import nlargest

from msgspec.structs import replace

from dibs.core.autoscale.providers import Providers
from dibs.core.queue.shares import Shares
from dibs.core.workers.fleet import Fleet
from dibs.core.workers.worker import WorkerState
from dibs.model.records import SchedulingSpec
from dibs.model.resources import MEM, PEAK


class MoreMemory:
    """Doubles a task's memory, or raises it to the most that the task could ever be granted."""

    def __init__(self, fleet: Fleet, shares: Shares, providers: Providers) -> None:
        self._fleet = fleet
        self._shares = shares
        self._providers = providers

    def grow(self, spec: SchedulingSpec, ran_on: WorkerState) -> SchedulingSpec | str:
        """Returns the spec with more memory, or else names the limit that the task has reached."""
        amounts = dict(spec.shape.amounts)
        if MEM not in amounts or MEM in dict(spec.shape.most):  # An update has changed its needs.
            return "--mem-up-to, which needs a plain --mem"
        mem_bytes, peak_bytes = amounts[MEM], amounts.get(PEAK, amounts[MEM])
        caps = [(spec.mem_up_to_bytes, spec.mem_up_to_bytes, "its --mem-up-to")]
        confined = self._fleet.confines(spec)
        for share in () if confined else self._shares.limiting(spec.user, spec.group):
            if MEM in share.most:
                caps.append((part := share.most[MEM] // spec.nodes, part, f"{share.name}'s quota"))

        def grown() -> SchedulingSpec:
            peak = max(peak_bytes, min(2 * peak_bytes, *(cap for _, cap, _ in caps)))
            mem = max(mem_bytes, min(2 * mem_bytes, peak, *(cap for cap, _, _ in caps)))
            needs = tuple(sorted((amounts | {MEM: mem, PEAK: peak}).items()))
            return replace(spec, shape=replace(spec.shape, amounts=needs))

        if confined:
            caps.append((*_sizes(ran_on), "all that its lease or booking has"))
        elif not self._providers.can_supply(grown()):
            workers = (worker for worker in self._fleet.eligible_workers(spec.shape) if not worker.lost)
            largest = nlargest(spec.nodes, map(_sizes, workers)) or [(0, 0)]
            caps.append((largest[-1][0], min(peak for _, peak in largest), "the most that a worker has"))
        if dict((larger := grown()).shape.amounts)[PEAK] > peak_bytes:
            return larger
        return min(caps, key=lambda cap: cap[1])[2]


def _sizes(worker: WorkerState) -> tuple[int, int]:
    return worker.total.get(MEM, 0), worker.total.get(PEAK, 0)

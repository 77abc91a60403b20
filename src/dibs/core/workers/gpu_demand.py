"""Remembers which sizes of GPU task a site has lately started, as a forecast of those that will come.

Nothing is stored. After a restart, the attempts that are still running are the first to be counted.
"""

from collections import Counter, deque
from collections.abc import Iterable
from math import log2
from typing import NamedTuple

from dibs.core.workers.active_attempt import ActiveAttempt
from dibs.core.workers.worker import WorkerState
from dibs.model.resources import CPU, GPU, MEM
from dibs.model.text.units import WHOLE

_REMEMBERED_STARTS = 4096
_MOST_SIZES, _MOST_WORKER_SIZES = 32, 8
_UNSEEN_WEIGHT = 0.02
"""The part of the forecast that is kept for sizes which the site may not have seen yet."""


class TaskSize(NamedTuple):
    """What a task needs, as far as packing looks at it."""

    cpu: int
    mem_bytes: int
    card_bytes: int
    """The least memory of each whole GPU."""
    gpu: int


class GpuDemand:
    """Counts the latest starts by size. Sizes within about 40% in CPUs and in memory count as one."""

    def __init__(self) -> None:
        self.starts = 0
        self._recent: deque[TaskSize] = deque()
        self._counts: Counter[TaskSize] = Counter()
        self._latest: dict[TaskSize, TaskSize] = {}
        """For each rounded size, the exact size of its last task, since a fit depends on exact amounts."""

    def note(self, run: ActiveAttempt) -> None:
        grant, shape = dict(run.grant), run.task_range.spec.shape
        if not grant.get(GPU):
            return
        size = TaskSize(grant.get(CPU, 0), grant.get(MEM, 0), shape.gpu and shape.gpu_mem_bytes, grant[GPU])
        rounded = size._replace(cpu=_step(size.cpu), mem_bytes=_step(size.mem_bytes))
        self.starts += 1
        self._recent.append(rounded)
        self._counts[rounded] += 1
        self._latest[rounded] = size
        if len(self._recent) > _REMEMBERED_STARTS:
            self._counts[oldest := self._recent.popleft()] -= 1
            if not self._counts[oldest]:
                del self._counts[oldest], self._latest[oldest]

    def forecast(self, unseen: dict[TaskSize, float]) -> dict[TaskSize, float]:
        """Returns the sizes that took the most GPUs and those of `unseen`, each with how likely it is."""
        counts = self._counts
        largest = sorted(counts, key=lambda size: -counts[size] * size.gpu)[:_MOST_SIZES]
        total = sum(counts[size] for size in largest)
        likely = {self._latest[size]: counts[size] / total for size in largest}
        return likely | {size: likely.get(size, 0) + _UNSEEN_WEIGHT * part for size, part in unseen.items()}


def unseen_sizes(workers: Iterable[WorkerState]) -> dict[TaskSize, float]:
    """Returns sizes that any site may get: a plain job with one GPU, and jobs that nearly fill a worker.

    Without the latter, small tasks would occupy every large worker before the first large task came.
    """
    gpus = Counter[TaskSize]()
    for total in (worker.total for worker in workers if worker.machine.devices):
        gpus[TaskSize(total.get(CPU, 0) * 9 // 10, total.get(MEM, 0) * 9 // 10, 0, total[GPU])] += total[GPU]
    counts = {size: count / size.gpu for size, count in gpus.most_common(_MOST_WORKER_SIZES)}
    parts = {size: count / sum(counts.values()) for size, count in counts.items()}
    return parts | {TaskSize(WHOLE, 0, 0, WHOLE): 1.0}


def _step(amount: int) -> int:
    return round(2 * log2(1 + amount))

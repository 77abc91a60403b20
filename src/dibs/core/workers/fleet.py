"""Holds the site's workers, their total capacity, and which of them have changed since the last decision."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TypeVar

import numpy as np

from dibs.core.workers.active_attempt import ActiveAttempt
from dibs.core.workers.capacity import Capacity, give, lacking, take
from dibs.core.workers.index import WorkerIndex
from dibs.core.workers.packing import GpuPacking
from dibs.core.workers.site_pools import SitePools
from dibs.core.workers.worker import WorkerState
from dibs.model.policy import Policy, Strategy
from dibs.model.providers import Allocation
from dibs.model.records import AttemptKey, JobRecord, SchedulingSpec, WorkerInfo
from dibs.model.resources import CPU, DEVICE, GPU, Amounts, Shape

FEW = 16
"""Up to this many workers, a loop is quicker than the arrays."""

K = TypeVar("K")

_MOST_CACHED = 10_000
_SCORES: dict[Strategy, Callable[[WorkerState], float]] = {
    Strategy.AUTO: lambda worker: worker.load,
    Strategy.SPREAD: lambda worker: worker.load,
    Strategy.PACK: lambda worker: -worker.load,
    Strategy.LEAST_RECENT: lambda worker: worker.used_at,
    Strategy.MOST_RECENT: lambda worker: -worker.used_at,
}
"""The score of a worker under each placement strategy. The smallest goes first.

Under `AUTO`, it only decides between the workers that `GpuPacking` finds equal.
"""


class Fleet:
    """Keeps each worker's free capacity up to date, and finds the workers that suit a shape."""

    def __init__(self, policy: Policy) -> None:
        self.workers: dict[str, WorkerState] = {}
        self.allocations: dict[str, Allocation] = {}
        """The allocations, by the name of the worker that each has or will have."""
        self.per_worker_services: dict[int, JobRecord] = {}
        """The services that gain a task for each worker that joins. Some may have ended."""
        self.stalled: dict[str, tuple[tuple[AttemptKey, str], ...]] = {}
        """By worker, the attempts whose output it could not store at its last report, and why."""
        self.pools = SitePools(policy.pools)
        self._granted = policy.pools + policy.kind_caps
        self.total: Capacity = dict(self._granted)
        self.usable = 0
        self.placement_dirty: dict[WorkerState, None] = {}
        """The workers on which some task may have become able to start."""
        self.prepare_dirty: dict[WorkerState, None] = {}
        """The workers whose staged tasks may need another look."""
        self.gpus_changed: dict[WorkerState, None] = {}
        """The workers whose GPUs have been closed or opened since their claims were last checked."""
        self.membership_version = 0
        """Rises when a worker joins or is removed."""
        self.preemptible: dict[WorkerState, int] = {}
        self.preemptible_priorities: dict[int, int] = {}
        """Counts the preemptible attempts by the lowest priority that may preempt each."""
        self.pausable: dict[WorkerState, int] = {}
        self.preemptible_services = 0
        self.capacity_version = 0
        """Rises when a worker or a service comes or goes: when what could ever fit may have changed."""
        self.score = _SCORES[policy.strategy]
        self._packing = GpuPacking() if policy.strategy is Strategy.AUTO else None
        self.index = WorkerIndex(self.total, self.score, self._packing)
        self._starts = 0
        self._least_grants: dict[Shape, Amounts | None] = {}

    @property
    def packs_gpus(self) -> bool:
        return bool(self._packing and self.total.get(GPU))

    def join(self, machine: WorkerInfo) -> WorkerState:
        worker = self.workers.get(machine.name)
        if worker is None:
            worker = self.workers[machine.name] = WorkerState(machine, self._granted, in_fleet=True)
            self.index.add(worker)
        else:
            take(self.total, self._own(worker))
            worker.resize(machine)
        worker.set_allocation(self.allocations.get(machine.name))
        give(self.total, self._own(worker))
        self._rearranged()
        self.touch(worker)
        return worker

    def remove(self, worker: WorkerState) -> None:
        """Removes a worker, which must be offline and hold nothing."""
        take(self.total, self._own(worker))
        del self.workers[worker.name]
        self.index.remove(worker)
        self.placement_dirty.pop(worker, None)
        self.prepare_dirty.pop(worker, None)
        self.gpus_changed.pop(worker, None)
        self._rearranged()

    def _own(self, worker: WorkerState) -> Amounts:
        """Returns what a worker adds to the site's total."""
        return tuple(pair for pair in worker.whole if not pair[0].startswith(DEVICE))

    def _rearranged(self) -> None:
        self._least_grants.clear()
        self.index.forget_matches()
        if self._packing:
            self._packing.joins_and_removals += 1
        self.membership_version += 1
        self.capacity_version += 1

    def review(self, worker: WorkerState) -> None:
        """Updates `usable`. Call it after anything that may have changed the worker's `unusable_reason`."""
        usable = worker.unusable_reason is None
        self.usable += usable - worker.usable
        worker.usable = usable
        self.capacity_version += 1
        self.touch(worker)

    def touch(self, worker: WorkerState, placement_dirty: bool = True) -> None:
        """Marks a worker as changed, so that the next decision looks at it."""
        worker.version += 1
        if not worker.in_fleet:
            return
        self.index.stale[worker] = self.prepare_dirty[worker] = None
        if placement_dirty:
            self.placement_dirty[worker] = None

    def claim(self, run: ActiveAttempt) -> None:
        """Takes an attempt's grant out of its worker's free capacity."""
        run.worker.runs[run.key] = run
        take(run.worker.free, run.grant)
        if parent_claim := run.worker.parent_claim:
            parent_claim.worker.claim_attempts[run.key] = run
        if not run.worker.in_fleet:
            run.worker.version += 1
            return
        self._starts += 1
        run.worker.used_at = self._starts
        self._count(run, run.task_range.spec, 1)
        if self._packing and run.worker.machine.devices:
            self._packing.demand.note(run)
        self.touch(run.worker, placement_dirty=False)

    def release(self, run: ActiveAttempt) -> None:
        del run.worker.runs[run.key]
        give(run.worker.free, run.grant)
        if parent_claim := run.worker.parent_claim:
            del parent_claim.worker.claim_attempts[run.key]
            if parent_claim.worker.in_fleet:
                self.prepare_dirty[parent_claim.worker] = None
        if not run.worker.in_fleet:
            run.worker.version += 1
            return
        self._count(run, run.task_range.spec, -1)
        self.touch(run.worker)

    def recount(self, run: ActiveAttempt, old: SchedulingSpec) -> None:
        """Notes that a running task has been given a new spec in place of `old`. Its grant stays."""
        if (parent_claim := run.worker.parent_claim) and parent_claim.worker.in_fleet:
            self.prepare_dirty[parent_claim.worker] = None
        if run.worker.in_fleet:
            self._count(run, old, -1)
            self._count(run, run.task_range.spec, 1)
            self.touch(run.worker)

    def _count(self, run: ActiveAttempt, spec: SchedulingSpec, step: int) -> None:
        if self.pools.total or run.drawn_from:
            self.pools.count(run, spec, step)
        if spec.service:
            self.capacity_version += 1
            self.preemptible_services += step * spec.preemptible
        if spec.preemptible:
            _tally(self.preemptible, run.worker, step)
            # A pausable attempt borrows no earmark, so only a quota can make it yield to its own priority.
            _tally(self.preemptible_priorities, spec.priority + (spec.pausable and spec.priority >= 0), step)
            if spec.pausable:
                _tally(self.pausable, run.worker, step)

    def places(self, worker: WorkerState, amounts: Amounts) -> tuple[WorkerState, ...]:
        """Returns the places from which a grant on this worker is taken: the worker, and maybe the pools."""
        return (worker, self.pools) if worker.in_fleet and self.pools.pooled(amounts) else (worker,)

    def confines(self, spec: SchedulingSpec) -> bool:
        """Whether a task must run inside its lease or booking. An open pool booking leaves it any worker."""
        return spec.claim is not None and spec.claim not in self.pools.open

    def least_grant(self, shape: Shape) -> Amounts | None:
        """Returns the least that any worker, even an offline one, would grant, or None if none could."""
        if shape not in self._least_grants:
            if len(self._least_grants) > _MOST_CACHED:
                self._least_grants.clear()
            places = [self.pools] if self.pools.total and not shape.needs_worker else self._named(shape)
            grants = filter(None, (worker.could_hold(shape) for worker in places))
            least = min(grants, key=_cpu_and_gpu, default=None) if shape.varies else next(grants, None)
            self._least_grants[shape] = least
        return self._least_grants[shape]

    def _named(self, shape: Shape) -> list[WorkerState]:
        if (name := shape.tied_to) is None:
            return self.index.workers
        return [self.workers[name]] if name in self.workers else []

    def eligible_workers(self, shape: Shape) -> Iterator[WorkerState]:
        """Yields the workers that could ever run the shape, even those that are offline or busy now."""
        return (worker for worker in self._named(shape) if worker.could_hold(shape))

    def with_capacity(
        self, shape: Shape, among: Iterable[WorkerState] | None = None
    ) -> Iterable[WorkerState]:
        """Returns the workers that may have capacity for the shape now, best first. Check each with `fit`."""
        if shape.tied_to:
            among = self._named(shape)
        elif among is None and len(self.workers) > FEW:
            return self.index.with_capacity(shape)
        cpu = dict(shape.amounts)[CPU]
        found = [
            w for w in (self.index.workers if among is None else among) if w.usable and w.free[CPU] >= cpu
        ]
        if len(found) > 1 and self.packs_gpus:
            found = [worker for worker in found if not lacking(worker.free, shape.least)]
        return self.best_first(shape, found)

    def best_first(self, shape: Shape, workers: list[WorkerState]) -> list[WorkerState]:
        """Orders workers that have capacity for the shape, by its preferences and the site's strategy."""
        if len(workers) < 2:
            return workers
        score = self.score
        if self.packs_gpus:
            scores = self.index.scores(shape, np.array([worker.slot for worker in workers]))
            score = dict(zip(workers, scores.tolist(), strict=True)).__getitem__
        return sorted(
            workers,
            key=lambda worker: (
                -worker.preference_score(shape) if shape.prefer else 0,
                score(worker),
                worker.slot,
            ),
        )

    def earmark_candidates(self, shape: Shape, taken: Collection[WorkerState]) -> Iterator[list[WorkerState]]:
        """Yields groups of workers on which the shape may fit soonest. Stop at the first useful group."""
        if len(self.workers) <= FEW or shape.tied_to:
            yield [worker for worker in self._named(shape) if worker.usable and worker not in taken]
        else:
            yield from ([worker] for worker in self.index.ready_soonest(shape, taken))


def _cpu_and_gpu(grant: Amounts) -> tuple[int, int]:
    return dict(grant)[CPU], dict(grant).get(GPU, 0)


def _tally(counts: dict[K, int], key: K, step: int) -> None:
    counts[key] = counts.get(key, 0) + step
    if not counts[key]:
        del counts[key]

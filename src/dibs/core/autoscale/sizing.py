"""Works out which allocations to ask providers for. Sizing changes nothing in the scheduler.

Queued tasks are packed, in queue order, into the allocations that are awaited, and then into new ones of the
largest size. Each new allocation is then cut down to what was packed into it. For example, ten 1-CPU tasks
and a provider of 8-CPU workers give one allocation of 8 CPUs and one of 2.
"""

from itertools import chain, islice

from msgspec import Struct, field

from dibs.core.autoscale.providers import untied
from dibs.core.claims.timeline import needed_ms, unbooked
from dibs.core.queue.queue import Lane
from dibs.core.scheduler import Scheduler
from dibs.core.workers.capacity import Capacity, exceeded, take, times, within
from dibs.core.workers.worker import WorkerState
from dibs.model.providers import Portion, Provider
from dibs.model.records import SchedulingSpec
from dibs.model.resources import CPU, MEM, PEAK, Shape
from dibs.model.text.units import WHOLE

_MOST_LANES, _MOST_RANGES = 500, 10_000


class Sizing(Struct):
    """The allocations to ask for, and what queued work needs of the providers."""

    wanted: list[tuple[Provider, Portion]] = field(default_factory=list)
    needed: set[str] = field(default_factory=set)
    """The allocations that queued work counts on: awaited ones, and those with capacity for a rank."""
    short: set[str] = field(default_factory=set)
    """The providers that work waits for, even if they are at their limit or backing off."""
    full: dict[str, str | None] = field(default_factory=dict)
    """The providers that work waits for because of `max_allocations`, each with any outgrown allocation."""


class _Vacancy:
    """A present or planned worker, and the capacity that packing has left on it."""

    def __init__(
        self, worker: WorkerState, capacity: Capacity, provider: Provider | None, name: str | None
    ) -> None:
        self.worker = worker
        self.capacity = dict(capacity)
        self.provider = provider
        self.name = name
        self.first: Lane | None = None
        self.unmeasured_cpu = 0
        """The CPU of tasks that ask for no memory. They get the largest allocation's memory per CPU."""

    def portion(self) -> Portion:
        total, capacity = self.worker.total, self.capacity
        mem_bytes = total[PEAK] - capacity[PEAK] + total[MEM] * self.unmeasured_cpu // total[CPU]
        gpus = sum(capacity[device.resource] < device.units for device in self.worker.machine.devices)
        mem_bytes = min(total[MEM], -(-mem_bytes >> 20) << 20)
        return Portion(-((capacity[CPU] - total[CPU]) // WHOLE), mem_bytes, gpus)


def size(core: Scheduler, now: int) -> Sizing:
    packing = _Packing(core, now)
    if core.providers:
        for lane in chain(
            *(islice(one.heads(), _MOST_LANES) for one in (core.ranking, core.prepare_placement.ranking))
        ):
            packing.add(lane)
    return packing.result()


class _Packing:
    """Packs lanes into present, awaited and new allocations."""

    def __init__(self, core: Scheduler, now: int) -> None:
        self._core = core
        self._now = now
        self._providers = providers = core.providers
        self._sizing = Sizing()
        self._places: list[_Vacancy] = []
        for one in filter(providers.awaited, core.fleet.allocations.values()):
            worker = providers.worker(one)
            self._places.append(
                _Vacancy(worker, providers.capacity(worker), providers[one.provider], one.name)
            )
        self._new_worker_capacity = {
            name: providers.capacity(worker) for name, worker in providers.largest.items()
        }
        self._present: dict[WorkerState, _Vacancy] = {}
        self._left = {
            name: one.max_allocations - len(providers.allocations(one)) for name, one in providers.items()
        }
        self._quotas: dict[tuple[str, str | None], Capacity] = {}
        self._pools = dict(core.fleet.pools.free)

    def result(self) -> Sizing:
        new = [place for place in self._places if place.name is None]
        self._sizing.wanted = [(place.provider, place.portion()) for place in new if place.provider]
        return self._sizing

    def add(self, lane: Lane) -> None:
        if not (able := self._providers.able(lane.spec)) or self._core.quotas.exceeded_by(lane):
            return
        if lane.spec.nodes == 1:
            self._add_tasks(lane, able)
        elif self._providers.can_supply(lane.spec):
            for _ in range(lane.tasks // lane.spec.nodes):
                if not self._add_ranks(lane, able):
                    break

    def _startable(self, lane: Lane) -> int:
        if (most := lane.spec.max_running) is None:
            return lane.tasks
        if lane.spec.executor:
            return max(0, min(lane.tasks, most - self._core.tasks.running_beside(lane.head)))
        queued: dict[int, int] = {}
        for task_range in islice(lane, _MOST_RANGES):
            queued[task_range.job] = queued.get(task_range.job, 0) + task_range.size
        jobs = self._core.tasks.jobs
        return sum(max(0, min(count, most - jobs[job].running)) for job, count in queued.items())

    def _add_tasks(self, lane: Lane, able: list[Provider]) -> None:
        count = self._startable(lane)
        for place in self._places:
            if count and place.provider in able:
                count -= self._fill(place, lane, count)
        for provider in able:
            while count and self._wants(lane, provider):
                if not self._left[provider.name] > 0:
                    if provider.name not in self._sizing.full:
                        self._sizing.full[provider.name] = self._outgrown(provider, lane, count)
                    break
                count -= self._fill(self._open(provider), lane, count)

    def _add_ranks(self, lane: Lane, able: list[Provider]) -> bool:
        """Packs all the ranks of one job, or none. Returns whether they were packed."""
        spec, shape = lane.spec, untied(lane.spec)
        if exceeded(self._caps(spec), times(shape.least, spec.nodes)):
            return False
        places = chain(
            (self._place_on(worker) for worker in self._core.fleet.with_capacity(shape)),
            (place for place in self._places if place.provider in able),
        )
        found = list(islice((place for place in places if self._holds_rank(place, spec)), spec.nodes))
        willing = [provider for provider in able if len(found) < spec.nodes and self._wants(lane, provider)]
        openings = [provider for provider in willing for _ in range(self._left[provider.name])]
        if len(found) + len(openings) < spec.nodes:
            if sum(provider.max_allocations for provider in able) >= spec.nodes:
                # Later lanes must not take each allocation as it comes free, or this one would starve.
                self._sizing.needed.update(place.name for place in found if place.name)
                for provider in willing:
                    self._left[provider.name] = 0
                    self._sizing.full.setdefault(provider.name, None)
            return False
        for place in [*found, *map(self._open, openings[: spec.nodes - len(found)])]:
            self._fill(place, lane, 1)
        return True

    def _place_on(self, worker: WorkerState) -> _Vacancy:
        if worker not in self._present:
            self._present[worker] = _Vacancy(worker, worker.free, None, worker.name)
        return self._present[worker]

    def _holds_rank(self, place: _Vacancy, spec: SchedulingSpec) -> bool:
        capacity = within(place.capacity, unbooked(place.worker, needed_ms(spec), self._now))
        return place.worker.fit(untied(spec), capacity) is not None

    def _caps(self, spec: SchedulingSpec) -> Capacity:
        quota = self._quota(spec)
        return quota | within(self._pools, quota)

    def _quota(self, spec: SchedulingSpec) -> Capacity:
        if spec.preemptible:
            return {}
        return self._quotas.setdefault((spec.user, spec.group), self._core.shares.quota_left(spec, self._now))

    def _wants(self, lane: Lane, provider: Provider) -> bool:
        """Whether a new allocation would start the lane's next task, and the time has come to ask."""
        largest, spec = self._providers.largest[provider.name], lane.spec
        if self._now < lane.head.queued_at + provider.borrow_after_ms:
            return False
        if not largest.fit(untied(spec), within(self._new_worker_capacity[provider.name], self._caps(spec))):
            return False
        self._sizing.short.add(provider.name)
        return not self._providers.backing_off(provider, self._now)

    def _open(self, provider: Provider) -> _Vacancy:
        largest = self._providers.largest[provider.name]
        self._left[provider.name] -= 1
        self._places.append(_Vacancy(largest, self._new_worker_capacity[provider.name], provider, None))
        return self._places[-1]

    def _fill(self, place: _Vacancy, lane: Lane, most: int) -> int:
        count, taken = _pack(
            place.worker, untied(lane.spec), within(place.capacity, self._caps(lane.spec)), most
        )
        if count:
            for capacity in (place.capacity, self._quota(lane.spec), self._pools):
                take(capacity, tuple(pair for pair in taken.items() if pair[0] in capacity))
            place.first = place.first or lane
            place.unmeasured_cpu += 0 if taken.get(MEM) else taken[CPU]
            if place.name:
                self._sizing.needed.add(place.name)
        return count

    def _outgrown(self, provider: Provider, lane: Lane, count: int) -> str | None:
        """Finds an allocation that holds at most half of the tasks that a new one in its place would."""
        shape, largest = untied(lane.spec), self._providers.largest[provider.name]
        could = _pack(
            largest, shape, within(self._new_worker_capacity[provider.name], self._caps(lane.spec)), count
        )[0]
        earlier = {p.name for p in (*self._places, *self._present.values()) if p.first not in (None, lane)}
        holds = {}
        for one in self._providers.allocations(provider):
            if one.name not in earlier:
                worker = self._core.fleet.workers.get(one.name) or self._providers.worker(one)
                holds[one.name] = _pack(worker, shape, self._providers.capacity(worker), could)[0]
        smallest = min(holds, key=holds.__getitem__, default=None)
        return smallest if smallest and 2 * holds[smallest] <= could else None


def _pack(worker: WorkerState, shape: Shape, capacity: Capacity, most: int) -> tuple[int, Capacity]:
    """Returns how many tasks fit in the capacity, and what they take of it."""
    count, left = 0, dict(capacity)
    while count < most and (grant := worker.fit(shape, left)):
        alike = min(most - count, *(left[name] // amount for name, amount in grant)) if shape.fixed else 1
        take(left, times(grant, alike))
        count += alike
    return count, {name: amount - left[name] for name, amount in capacity.items()}

"""Works out what each worker could lease out now, and orders these offers by how well they fit."""

from collections.abc import Callable

from msgspec import Struct

from dibs.core.claims.timeline import Timeline, beside_paused, needed_ms, unbooked
from dibs.core.placement.earmarks import Earmarks, usable_capacity
from dibs.core.workers.capacity import Capacity, within
from dibs.core.workers.fleet import Fleet
from dibs.core.workers.worker import WorkerState
from dibs.model.protocol.peer_messages import Rank
from dibs.model.records import SchedulingSpec
from dibs.model.resources import CPU, GPU, MEM, PEAK, Amounts, Shape
from dibs.model.text.units import WHOLE

_MEM_PER_CPU = 8 * 2**30
"""In the distance between an offer and the request, this much memory weighs as much as one CPU."""


class Offer(Struct):
    """What one worker could lease out now, and until when."""

    worker: WorkerState
    capacity: Capacity
    grant: Amounts
    until: int
    yields: bool
    """Whether a booking would end the lease before the longest lease age does."""
    rank: Rank


def offers(
    fleet: Fleet,
    earmarks: Earmarks,
    spec: SchedulingSpec,
    caps_on: Callable[[WorkerState], Capacity],
    now: int,
    fill: bool = False,
) -> list[Offer]:
    found, pools = [], fleet.pools
    pooled = {length_ms: unbooked(pools, length_ms, now) for length_ms in (spec.claim_ms, needed_ms(spec))}
    for worker in fleet.with_capacity(spec.shape):
        # An earmark of a lower priority would not hold a job back either.
        ahead = [earmark for earmark in earmarks.get(worker, ()) if earmark.goes_before(spec.priority)]
        caps = caps_on(worker)
        for length_ms, of_pools in pooled.items():
            capacity = within(usable_capacity(unbooked(worker, length_ms, now), ahead, spec, now), caps)
            capacity = within(capacity, of_pools) if of_pools else capacity
            if worker.paused:
                capacity = beside_paused(worker, capacity, spec.claim_ms, now)
            if grant := worker.fit(spec.shape, capacity):
                grant = filled(grant, worker.free, capacity) if fill else grant
                until = now + spec.claim_ms
                if yields := length_ms < spec.claim_ms:
                    places = fleet.places(worker, grant)
                    until = min(until, *(Timeline(place).holds_until(grant, now) for place in places))
                rank = _rank(worker, capacity, grant, yields, spec.shape)
                found.append(Offer(worker, capacity, grant, until, yields, rank))
                break
    return sorted(found, key=lambda offer: (offer.rank, offer.worker.slot))


def _rank(worker: WorkerState, capacity: Capacity, grant: Amounts, yields: bool, shape: Shape) -> Rank:
    """Ranks an offer by facts that mean the same at every site, so that sites' offers can be compared."""
    most = dict(shape.least) | dict(shape.most)
    if shape.all_cpu:
        most[CPU] = worker.total[CPU]
    covers = all(capacity[name] >= amount for name, amount in most.items())
    idle_gpus = covers and capacity.get(GPU, 0) > dict(grant).get(GPU, 0)
    distance = (
        abs(capacity[CPU] - most[CPU]) / WHOLE + abs(capacity.get(MEM, 0) - most.get(MEM, 0)) / _MEM_PER_CPU
    )
    return not covers, -worker.preference_score(shape), idle_gpus, distance, yields


def filled(grant: Amounts, free: Capacity, capacity: Capacity) -> Amounts:
    """Grows a grant that takes all of a worker's `free` CPU or memory, so that it takes both.

    Memory is of no use to others with no CPU left, nor CPU with no memory. `capacity` is the most that the
    lease may take, which a quota can make less than is free.
    """
    granted = dict(grant)
    if MEM in capacity and (granted[CPU] == free[CPU] or granted.get(MEM) == free[MEM]):
        granted |= {name: capacity[name] for name in (CPU, MEM) if capacity[name] > 0}
        if MEM in granted and PEAK in capacity:
            granted[MEM] = min(granted[MEM], capacity[PEAK])
            granted[PEAK] = max(granted[MEM], granted.get(PEAK, 0))
    return tuple(pair for pair in granted.items() if pair[1] > 0 or pair[0] == GPU)

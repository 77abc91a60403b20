"""What each worker could lease out now, best fit first."""

from msgspec import Struct

from dibs.core.claims.timeline import Timeline, needed_ms, unbooked
from dibs.core.placement.earmarks import Earmarks, cut
from dibs.core.workers.capacity import Capacity, within
from dibs.core.workers.fleet import Fleet
from dibs.core.workers.worker import WorkerState
from dibs.model.records import SchedulingSpec
from dibs.model.resources import CPU, GPU, MEM, PEAK, Amounts, Shape
from dibs.model.text.units import WHOLE

_MEM_PER_CPU = 8 * 2**30
"""In the distance between an offer and what was asked, this much memory weighs as much as a CPU."""


class Offer(Struct):
    worker: WorkerState
    room: Capacity
    grant: Amounts
    until: int
    yields: bool
    """A booking ends it before the longest lease age does."""


def offers(
    fleet: Fleet, earmarks: Earmarks, terms: SchedulingSpec, caps: Capacity, now: int, fill: bool = False
) -> list[Offer]:
    found = []
    for worker in fleet.with_room(terms.shape):
        # An earmark of a lower priority would not hold a job back either.
        ahead = [
            earmark for earmark in earmarks.get(worker, ()) if earmark.lane.terms.priority >= terms.priority
        ]
        for length_ms in (terms.claim_ms, needed_ms(terms)):
            room = within(cut(unbooked(worker, length_ms, now), ahead, terms, now), caps)
            if grant := worker.fit(terms.shape, room):
                grant = filled(grant, room) if fill else grant
                until = now + terms.claim_ms
                if yields := length_ms < terms.claim_ms:
                    until = min(until, Timeline(worker).holds_until(grant, now))
                found.append(Offer(worker, room, grant, until, yields))
                break
    return sorted(found, key=lambda offer: _rank(offer, terms.shape))


def _rank(offer: Offer, shape: Shape) -> tuple[bool, int, bool, float, bool, int]:
    room, most = offer.room, dict(shape.least) | dict(shape.most)
    if shape.all_cpu:
        most[CPU] = offer.worker.total[CPU]
    covers = all(room[name] >= amount for name, amount in most.items())
    idle_gpus = covers and room.get(GPU, 0) > dict(offer.grant).get(GPU, 0)
    distance = abs(room[CPU] - most[CPU]) / WHOLE + abs(room.get(MEM, 0) - most.get(MEM, 0)) / _MEM_PER_CPU
    return not covers, -offer.worker.appeal(shape), idle_gpus, distance, offer.yields, offer.worker.slot


def filled(grant: Amounts, room: Capacity) -> Amounts:
    """Memory is of no use to others with no CPU left, nor CPU with no memory."""
    granted = dict(grant)
    if MEM in room and (granted[CPU] == room[CPU] or granted.get(MEM) == room[MEM]):
        granted |= {name: room[name] for name in (CPU, MEM) if room[name] > 0}
        if MEM in granted and PEAK in room:
            granted[MEM] = min(granted[MEM], room[PEAK])
            granted[PEAK] = max(granted[MEM], granted.get(PEAK, 0))
    return tuple(pair for pair in granted.items() if pair[1] > 0 or pair[0] == GPU)

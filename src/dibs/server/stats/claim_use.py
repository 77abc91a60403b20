"""Works out what a lease or a booking uses, since a worker knows only its attempts and its GPUs.

A claim's CPU and memory are those of the attempts inside it. Its use of a whole GPU is all the use of that
GPU, because the holder of a lease may also work on it from outside dibs.
"""

from collections.abc import Iterable, Mapping
from typing import TypeVar

from dibs.core.view import Run, Worker
from dibs.model.protocol.samples import AttemptSample, CardSample, GpuSample
from dibs.model.records import AttemptKey

N = TypeVar("N", int, float)


def claim_sample(
    claim: Run, worker: Worker, attempts: Mapping[AttemptKey, AttemptSample], cards: Mapping[str, CardSample]
) -> AttemptSample:
    key, units = claim.attempt.key, dict(claim.grant)
    runs = [run for run in worker.claim_attempts.values() if run.attempt.claim == key[0]]
    inside = [attempts.get(run.attempt.key) or AttemptSample(run.attempt.key) for run in runs]
    gpus = []
    for device in worker.machine.devices:
        if device.resource in units and (card := cards.get(device.id)):
            sharers = [
                next((gpu for gpu in sample.gpus if gpu.id == device.id), GpuSample(device.id))
                for run, sample in zip(runs, inside, strict=True)
                if device.resource in dict(run.grant)
            ]
            gpus.append(card.total if units[device.resource] >= device.units else _share(card, sharers))
    cpu = _sum([one.cpu for one in inside])
    return AttemptSample(key, cpu and round(cpu, 3), _sum([one.mem_bytes for one in inside]), tuple(gpus))


def _share(card: CardSample, inside: list[GpuSample]) -> GpuSample:
    """Returns the use of a GPU by a claim that has a share of it, and these attempts on that share."""
    idle_times = [card.outside_idle_ms, *(one.idle_ms for one in inside)]
    utilisation = _sum([one.utilisation for one in inside])
    return GpuSample(
        card.total.id,
        None if utilisation is None or card.total.utilisation is None else min(1.0, utilisation),
        None if card.total.mem_bytes is None else _sum([one.mem_bytes for one in inside]),
        None if None in idle_times else min(_known(idle_times)),
    )


def _known(values: Iterable[N | None]) -> list[N]:
    return [value for value in values if value is not None]


def _sum(values: list[N | None]) -> N | None:
    """Adds up the known values. The sum is unknown if there are values, and none of them is known."""
    known = _known(values)
    return sum(known) if known or not values else None

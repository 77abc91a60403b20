"""Chooses, among a worker's GPUs that suit a task equally well, those that are best linked to each other."""

from functools import lru_cache

from dibs.model.resources import Device

_UNKNOWN_DISTANCE = 100


@lru_cache(maxsize=4096)
def closest(taken: tuple[Device, ...], others: tuple[Device, ...], count: int) -> tuple[Device, ...]:
    """Adds some of `others` to `taken`, up to `count` GPUs with short distances between them.

    Of sets that are equally close, it returns the one furthest from the rest, so that linked sets stay whole.
    Each of `others` starts one set, which grows by the nearest GPU, so the work is small even for 16 GPUs.
    """
    devices = taken + others
    known = [dict(device.distances) | {device.id: 0} for device in devices]
    distances = [[row.get(device.id, _UNKNOWN_DISTANCE) for device in devices] for row in known]
    places = range(len(devices))

    def grown(first: int) -> list[int]:
        chosen = [*range(len(taken)), first]
        while len(chosen) < count:
            left = (one for one in places if one not in chosen)
            chosen.append(min(left, key=lambda one: sum(distances[one][other] for other in chosen)))
        return sorted(chosen)

    def rank(chosen: list[int]) -> tuple[int, int]:
        inside = sum(distances[one][other] for one in chosen for other in chosen)
        return inside, -sum(sum(distances[one]) for one in chosen)

    return tuple(devices[one] for one in min(map(grown, places[len(taken) :]), key=rank))

"""Room is what is free of each resource on one worker. A grant is what one task takes out of it."""

from collections.abc import Iterable, Mapping

from dibs.model.resources import Amounts

Capacity = dict[str, int]


def take(room: Capacity, grant: Amounts) -> None:
    for name, amount in grant:
        room[name] = room.get(name, 0) - amount


def give(room: Capacity, grant: Amounts) -> None:
    for name, amount in grant:
        room[name] = room.get(name, 0) + amount


def times(grant: Amounts, count: int) -> Amounts:
    return grant if count == 1 else tuple((name, amount * count) for name, amount in grant)


def with_freed(room: Capacity, grants: Iterable[Amounts]) -> Capacity:
    room = dict(room)
    for grant in grants:
        give(room, grant)
    return room


def within(room: Capacity, caps: Mapping[str, int]) -> Capacity:
    """The room, cut down to each cap that is given."""
    return {name: min(amount, caps.get(name, amount)) for name, amount in room.items()}


def lacking(room: Mapping[str, int], amounts: Amounts) -> list[str]:
    return [name for name, amount in amounts if room.get(name, 0) < amount]


def exceeded(caps: Mapping[str, int], amounts: Amounts) -> list[str]:
    """Like `lacking`, where a resource with no cap is unbounded."""
    return [name for name, amount in amounts if caps.get(name, amount) < amount]

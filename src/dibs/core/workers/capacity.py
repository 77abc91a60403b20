"""Room is what is free of each resource on one worker. A grant is what one task takes out of it."""

from collections.abc import Iterable, Mapping

from dibs.model.resources import Amounts

Capacity = dict[str, int]


def take(capacity: Capacity, grant: Amounts) -> None:
    for name, amount in grant:
        capacity[name] = capacity.get(name, 0) - amount


def give(capacity: Capacity, grant: Amounts) -> None:
    for name, amount in grant:
        capacity[name] = capacity.get(name, 0) + amount


def times(grant: Amounts, count: int) -> Amounts:
    return grant if count == 1 else tuple((name, amount * count) for name, amount in grant)


def with_freed(capacity: Capacity, grants: Iterable[Amounts]) -> Capacity:
    capacity = dict(capacity)
    for grant in grants:
        give(capacity, grant)
    return capacity


def within(capacity: Capacity, caps: Mapping[str, int]) -> Capacity:
    """The room, cut down to each cap that is given."""
    return {name: min(amount, caps.get(name, amount)) for name, amount in capacity.items()}


def lacking(capacity: Mapping[str, int], amounts: Amounts) -> list[str]:
    return [name for name, amount in amounts if capacity.get(name, 0) < amount]


def exceeded(caps: Mapping[str, int], amounts: Amounts) -> list[str]:
    """Like `lacking`, where a resource with no cap is unbounded."""
    return [name for name, amount in amounts if caps.get(name, amount) < amount]

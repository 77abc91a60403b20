"""Does arithmetic on capacity and grants.

Capacity is an amount of each resource, such as what is free on one worker. A grant is what one attempt takes
out of it.
"""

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
    """Returns the capacity, cut down to each cap that is given."""
    return {name: min(amount, caps.get(name, amount)) for name, amount in capacity.items()}


def lacking(capacity: Mapping[str, int], amounts: Amounts) -> list[str]:
    """Names the resources of which there is too little. A resource that is not listed counts as zero."""
    return [name for name, amount in amounts if capacity.get(name, 0) < amount]


def exceeded(caps: Mapping[str, int], amounts: Amounts) -> list[str]:
    """Names the resources that are over their caps. A resource with no cap is unlimited."""
    return [name for name, amount in amounts if caps.get(name, amount) < amount]


def tightest(limits: Iterable[Mapping[str, int]]) -> Capacity:
    """Combines sets of caps. A resource has a cap if any of the sets gives it one."""
    caps: Capacity = {}
    for one in limits:
        caps |= {name: min(most, caps.get(name, most)) for name, most in one.items()}
    return caps

"""Gives a booking of GPUs their share of the worker's CPUs and memory, if its request has `share`."""

from collections.abc import Callable, Mapping

from msgspec.structs import replace

from dibs.core.view import SlotSearch, Worker
from dibs.model.records import Claim
from dibs.model.resources import CPU, GPU, MEM, Needs, Shape, describe, parse_shape, settled
from dibs.model.text.units import WHOLE

_STEPS = {CPU: (WHOLE, "m"), MEM: (2**20, "B")}
"""For each resource, the least amount of a share, and the unit in which `Needs` reads an amount."""


def with_share(
    wanted: Claim, needs: Needs, workers: Mapping[str, Worker], find: Callable[[Claim], SlotSearch]
) -> tuple[Claim, list[str]]:
    """Returns the booking with the share for what `needs` leaves out, and a note if less than that is free.

    The share never makes a booking unavailable or late. It shrinks to what is free when the GPUs are.
    """
    if not (bare := find(wanted).booking) or not (gpus := dict(bare.grant).get(GPU)):
        return wanted, []
    total, given = workers[bare.worker or ""].total, needs.given()
    share = {
        name: max(step, total[name] * gpus // total[GPU] // step * step)
        for name, (step, _) in _STEPS.items()
        if name not in given and name in total
    }
    for least in (share, {name: _STEPS[name][0] for name in share}):
        shape = _between(wanted.shape, least, share)
        found = find(replace(wanted, shape=shape, start=bare.start, end=bare.end)).booking
        if found and found.start == bare.start:
            return replace(wanted, shape=settled(shape, found.grant)), _shortfall(share, found)
    return wanted, _shortfall(share, bare)


def _between(shape: Shape, least: Mapping[str, int], most: Mapping[str, int]) -> Shape:
    text = {
        name: f"{least[name]}{unit}..{most[name]}{unit}" for name, (_, unit) in _STEPS.items() if name in most
    }
    return parse_shape(Needs(cpu=text.get(CPU), mem=text.get(MEM)), shape)


def _shortfall(share: Mapping[str, int], booking: Claim) -> list[str]:
    granted = dict(booking.grant)
    short = [describe(name, amount) for name, amount in share.items() if granted.get(name, 0) < amount]
    return [f"the share of these GPUs is {' and '.join(short)}, but less is available then"] if short else []

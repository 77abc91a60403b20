"""Reads what a request books of the site's resources: alone, or across the steps of a workflow."""

from collections.abc import Mapping

from msgspec.structs import replace

from dibs.config.settings import Settings
from dibs.model.errors import InvalidError
from dibs.model.records import Claim
from dibs.model.resources import Needs, Shape, describe, parse_shape
from dibs.model.text.escaping import quote_short
from dibs.server.jobs import validate
from dibs.server.jobs.validate import ValidatedJob

MOST_REPLANS = 8
"""How often a workflow is planned, in search of a time at which what it holds across its steps is free."""


def _only_pools(needs: Needs, settings: Settings) -> bool:
    return (
        needs == Needs(resource=needs.resource)
        and needs.resource.keys() <= dict(settings.policy.pools).keys()
    )


def alone(needs: Needs, user: str, settings: Settings) -> Shape | None:
    """Returns the shape of a booking with no worker, if the needs name site resources and nothing else."""
    if not _only_pools(needs, settings):
        return None
    validate.check_units(needs, settings)
    shape = parse_shape(needs, Shape((), user=user))
    return shape if shape.amounts else None


def resized(booking: Claim, needs: Needs, base: Shape, settings: Settings) -> Shape:
    """Returns a booking's shape with new needs. A booking that has no worker cannot gain one."""
    validate.check_units(needs, settings)
    shape = parse_shape(needs, base)
    if not base.needs_worker and not _only_pools(needs, settings):
        raise InvalidError(
            f"booking {booking.id} has no worker, so it can hold only the site's resources",
            "make another booking with dibs book add",
        )
    if not shape.amounts:
        raise InvalidError(
            f"booking {booking.id} would hold nothing", f"dibs book cancel {booking.id} ends it"
        )
    return shape


def spanning(like: Claim, slots: list[Claim]) -> Claim:
    """Returns a booking like this one, from the start of the first slot to the end of the last."""
    return replace(
        like,
        name=like.name or ", ".join(dict(like.shape.amounts)),
        step=True,
        start=min(one.start for one in slots),
        end=max(one.end for one in slots),
        held_for=tuple(one.id for one in slots),
    )


def share_among_steps(
    held: Shape, steps: Mapping[str, ValidatedJob]
) -> tuple[dict[str, ValidatedJob], list[str]]:
    """Takes what a workflow holds out of its steps' own needs, and names the steps that it is held for.

    Those are the steps that name a held resource, or all of them if none does.
    """
    amounts, users, shared = dict(held.amounts), [], dict(steps)
    for step, validated in steps.items():
        shape = validated.scheduling.shape
        for name, needed in shape.amounts:
            if needed > amounts.get(name, needed):
                raise InvalidError(
                    f"step {quote_short(step)} needs {describe(name, needed)}, "
                    f"and the workflow holds only {describe(name, amounts[name])}"
                )
        own, most = (
            tuple(pair for pair in one if pair[0] not in amounts) for one in (shape.amounts, shape.most)
        )
        if own != shape.amounts:
            users.append(step)
            scheduling = replace(validated.scheduling, shape=replace(shape, amounts=own, most=most))
            shared[step] = replace(validated, scheduling=scheduling)
    return shared, users or list(steps)

"""Works out how much capacity a step of a booked workflow needs, and for how long."""

from bisect import bisect_left
from collections.abc import Container

from msgspec.structs import replace

from dibs.core.view import (
    SchedulerView,
)
from dibs.model import limits
from dibs.model.errors import InvalidError
from dibs.model.resources import Needs, Shape
from dibs.model.text.escaping import quote_short
from dibs.model.text.units import WHOLE
from dibs.server.claims.schemas import BookingSpec
from dibs.server.jobs.validate import ValidatedJob

_MAX_PARALLEL = 1024


def check_spec(spec: BookingSpec, holds: bool = False) -> None:
    """With `holds`, the spec's needs are site resources that the workflow holds across its steps."""
    has_needs = spec.needs != Needs() and not holds
    if has_needs or spec.preempt or any((spec.length, spec.until, spec.cron, spec.downtime)):
        raise InvalidError(
            "a workflow's steps say what they need and for how long",
            "give only --at or --asap, and --resource for a resource of this site that the steps share",
        )


def check_step(step: str, validated: ValidatedJob, earlier: Container[str]) -> None:
    scheduling = validated.scheduling
    if (
        scheduling.limit_ms is None
        or scheduling.service
        or scheduling.cron
        or scheduling.claim
        or validated.spec.key
    ):
        raise InvalidError(f"step {quote_short(step)} needs a time limit, and no service, cron, key or claim")
    if scheduling.start_at:
        raise InvalidError(
            f"step {quote_short(step)} cannot have --at", "give the booking's own --at instead"
        )
    if scheduling.nodes > 1 or scheduling.each_worker:
        raise InvalidError(f"step {quote_short(step)} spans several workers, and a booking is on one")
    if outside := [name for _, name in validated.after if name not in earlier]:
        raise InvalidError(f"step {quote_short(step)} waits for job {outside[0]}, whose end is not known")


def size(
    step: str, validated: ValidatedJob, shape: Shape, view: SchedulerView, user: str
) -> tuple[Shape, int]:
    """Returns the shape and the length of a step's slot, at a site where one of its tasks has `shape`."""
    shape, at_once = _parallel_shape(validated, shape, view, user)
    if (length_ms := validated.scheduling.claim_ms * -(-validated.size // at_once)) > limits.DURATION_MS:
        raise InvalidError(f"step {quote_short(step)} could take more than 100 years")
    return shape, length_ms


def _parallel_shape(
    validated: ValidatedJob, shape: Shape, view: SchedulerView, user: str
) -> tuple[Shape, int]:
    """Returns a shape for as many tasks as one worker and the quota can run at once, and that number."""
    if shape.most or shape.varies or shape.gpu % WHOLE or shape.device:
        return shape, 1

    def times(count: int) -> Shape:
        return replace(shape, amounts=tuple((n, a * count) for n, a in shape.amounts), gpu=shape.gpu * count)

    def too_many(count: int) -> bool:
        return not (view.within_quota(user, several := times(count)) and view.could_hold(several))

    most = min(validated.size, validated.scheduling.max_running or validated.size, _MAX_PARALLEL)
    count = 1 + bisect_left(range(2, most + 1), True, key=too_many)
    return times(count) if count > 1 else shape, count

"""The needs of a prepare step, and the shapes that a task takes on because of them.

A task whose step has needs of its own is queued twice on the worker that has its inputs. It first has the
step's shape, while `SchedulingSpec.deferred` keeps the command's, and then the command's.
"""

from typing import Protocol

from msgspec.structs import replace

from dibs.model.records import SchedulingSpec
from dibs.model.resources import Needs, Shape
from dibs.model.text.units import Quantity


class HasStepNeeds(Protocol):
    """A job's spec, or a kind's table."""

    prepare_cpu: Quantity | None
    prepare_mem: Quantity | None
    prepare_resource: dict[str, Quantity]


def step_needs(given: HasStepNeeds) -> Needs | None:
    needs = Needs(cpu=given.prepare_cpu, mem=given.prepare_mem, resource=given.prepare_resource)
    return None if needs == Needs() else needs


def unstaged(spec: SchedulingSpec) -> SchedulingSpec:
    """Returns the spec as it was before its task prepared on a worker."""
    if not spec.shape.staged_on:
        return spec
    return replace(spec, shape=spec.deferred or replace(spec.shape, staged_on=None), deferred=None)


def staged(spec: SchedulingSpec, worker: str, for_step: bool) -> SchedulingSpec:
    """Ties a task to a worker, to wait there for the needs of its command, or `for_step` of its step."""
    if for_step:
        return replace(spec, shape=replace(step_shape(spec), staged_on=worker), deferred=spec.shape)
    return replace(spec, shape=replace(spec.shape, staged_on=worker))


def step_shape(spec: SchedulingSpec) -> Shape:
    """Returns the amounts of the task's prepare step, with the task's conditions on its worker."""
    own = spec.prepare_shape
    assert own
    return replace(
        spec.shape,
        amounts=own.amounts,
        most=own.most,
        all_cpu=own.all_cpu,
        gpu=0,
        gpu_mem_bytes=0,
        device=None,
    )


def covering(spec: SchedulingSpec) -> Shape:
    """Returns a shape that fits exactly where both the task's prepare step and its command could run."""
    if not (own := spec.prepare_shape):
        return spec.shape
    shape = spec.command_shape
    amounts = dict(shape.amounts)
    amounts |= {name: max(amount, amounts.get(name, 0)) for name, amount in own.amounts}
    return replace(
        shape, amounts=tuple(sorted(amounts.items())), most=(), all_cpu=shape.all_cpu or own.all_cpu
    )

"""Decides when to give allocations back, from the scheduler's state and the providers' listings.

An allocation is given back when its worker has been idle for the provider's `give_back_after_ms`, is lost, or
does not join in time. One that is still pending is given back when no queued work needs it. If work waits for
a provider that is at `max_allocations`, an idle or outgrown allocation is given back at once, so that a more
useful one can replace it.
"""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from dibs.core.autoscale.sizing import Sizing
from dibs.core.scheduler import Scheduler
from dibs.core.workers.worker import CLOSING, WorkerState
from dibs.model.providers import END_MS, Allocation, Listed, Provider
from dibs.model.states import State
from dibs.model.text.units import MINUTE, SECOND, format_duration

_JOIN_MS = 15 * MINUTE
_DRIFT_MS = 5 * SECOND
"""A smaller change of an allocation's end is ignored: providers answer slowly, and in whole seconds."""


def busy(worker: WorkerState) -> bool:
    """Whether a worker has work. A service that runs on every worker is no reason to keep one."""
    runs = [
        run
        for run in worker.runs.values()
        if not (run.task_range.spec.each_worker and run.task_range.spec.service)
    ]
    preparing = any(run.task_range.state is State.PREPARING for run in worker.staged.values())
    return bool(runs or preparing or worker.window or any(claim.id != CLOSING for claim in worker.calendar))


def updated_allocation(allocation: Allocation, listed: Listed, asked_at: int) -> Allocation:
    """Returns the allocation, updated from a listing that its provider was asked for at `asked_at`."""
    allocation = replace(allocation, id=listed.id, waits_for=listed.waits_for)
    if listed.left_ms is None:
        return allocation
    ends_at = asked_at + listed.left_ms - END_MS
    if allocation.ends_at is not None and abs(ends_at - allocation.ends_at) <= _DRIFT_MS:
        return allocation
    return replace(allocation, started_at=allocation.started_at or asked_at, ends_at=ends_at)


def unknown_allocations(core: Scheduler, listing: Sequence[Listed]) -> list[Listed]:
    """Returns the listed allocations that are not in the database, or are there under another id.

    A request that was repeated leaves such an allocation.
    """
    known = core.fleet.allocations
    return [one for one in listing if one.name not in known or known[one.name].id != one.id]


class AllocationReview:
    """Finds the allocations of one provider type to give back. A restart resets their idle times."""

    def __init__(self, kind: str) -> None:
        self._type = kind
        self._idle: dict[str, tuple[int, int]] = {}
        """Maps each idle worker to its `used_at`, and the time since which that has not changed."""

    def changes(self, core: Scheduler, sizing: Sizing, now: int) -> Iterator[Allocation]:
        """Yields the allocations that have changed. Apply them before any other event."""
        allocations = [one for one in core.fleet.allocations.values() if one.type == self._type]
        self._idle = {name: idle for name, idle in self._idle.items() if name in core.fleet.allocations}
        # A provider that is at its limit gives back one allocation at a time.
        making_way = {one.provider for one in allocations if one.returning}
        for old in (one for one in allocations if not one.returning):
            new, worker = old, core.fleet.workers.get(old.name)
            if worker and worker.used_at and not old.used:
                new = replace(new, used=True)
            provider = core.providers.get(old.provider)
            must_make_way = old.provider in sizing.full and old.provider not in making_way
            if provider is None or self._should_return(core, provider, new, sizing, must_make_way, now):
                new = replace(new, returning=True)
                making_way.add(old.provider)
            if new != old:
                yield new
        for name, outgrown in sizing.full.items():
            if outgrown and name not in making_way and core.providers[name].type == self._type:
                yield replace(core.fleet.allocations[outgrown], returning=True)

    def _should_return(
        self,
        core: Scheduler,
        provider: Provider,
        one: Allocation,
        sizing: Sizing,
        must_make_way: bool,
        now: int,
    ) -> bool:
        worker, needed = core.fleet.workers.get(one.name), one.name in sizing.needed
        if worker is None or one.ends_at is None:
            if worker is None and one.started_at is not None and now - one.started_at > _JOIN_MS:
                cause = f"the worker of allocation {one.id} did not join in {format_duration(_JOIN_MS)}"
                core.providers.fail(provider, cause, now)
                return True
            return not needed
        if worker.lost or now >= one.ends_at:
            return True
        if needed or busy(worker) or not worker.online:
            self._idle.pop(one.name, None)
            return False
        if self._idle.get(one.name, (-1, 0))[0] != worker.used_at:
            self._idle[one.name] = worker.used_at, now
        if not must_make_way and now - self._idle[one.name][1] < provider.give_back_after_ms:
            return False
        if not one.used and provider.name in sizing.short:
            core.providers.fail(provider, f"{one.name} could run none of the work that waits", now)
        return True

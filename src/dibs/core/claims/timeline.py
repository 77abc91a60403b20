"""Works out one worker's free capacity from now on, from the ends of its attempts and its bookings.

A task with a time limit starts only if it would end before a booking needs its capacity. A task with no
limit, a preemptible task and a lease may start in a shorter gap, and are stopped for the booking. A
pausable task is paused instead.
"""

from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np

from dibs.core.claims.calendar import changes_by
from dibs.core.workers.active_attempt import ActiveAttempt, shortest_gap_ms, time_to_pause_ms
from dibs.core.workers.capacity import Capacity, give, lacking, take, with_freed, within
from dibs.core.workers.gpu_access import Consider
from dibs.core.workers.worker import WorkerState
from dibs.model.jobs.pauses import while_paused
from dibs.model.records import Claim, SchedulingSpec
from dibs.model.resources import Amounts, Shape
from dibs.model.states import Kind
from dibs.model.text.timestamps import NEVER

_FEW_BOOKINGS = 8


class Timeline:
    """One worker's free capacity over time, as a sorted array of the moments at which it changes.

    Row i of `_free` holds from `_moments[i]` until the next moment. The first moment is 0.
    """

    def __init__(
        self,
        worker: WorkerState,
        end_of: Callable[[ActiveAttempt], int] | None = None,
        without: Collection[Claim] = (),
        during: tuple[int, int] = (0, NEVER),
    ) -> None:
        """The timeline is right only `during` a period. A short one is cheap even in a full calendar."""
        self._worker = worker
        self._names = names = tuple(worker.total)
        ends, groups = [0], [[worker.free[name] for name in names]]
        for run in worker.runs.values():
            if (end := end_of(run) if end_of else run.ends_at) < NEVER:
                ends.append(end)
                groups.append(self._row(run.grant))
        is_part = during[1] < NEVER or worker.calendar.nearly_over_by(during[0])
        claims = worker.calendar.during(*during) if is_part else worker.calendar
        if not claims and (len(ends) == 1 or max(ends) <= during[0]):  # Nothing changes in the period.
            self._moments, self._free = (
                np.zeros(1, np.int64),
                np.array([[*map(sum, zip(*groups, strict=True))]]),
            )
            return
        booked_at, booked = changes_by(claims, names) if is_part else worker.calendar.changes(names)
        if without:
            kept = np.array([claim not in without for claim in claims] * 2, bool)
            booked_at, booked = booked_at[kept], booked[kept]
        moments = np.concatenate((ends, booked_at))
        order = moments.argsort(kind="stable")
        moments = moments[order]
        free = np.concatenate((groups, booked))[order].cumsum(axis=0)
        last = np.append(moments[1:] != moments[:-1], True)
        self._moments, self._free = moments[last], free[last]

    def _row(self, amounts: Amounts) -> list[int]:
        given = dict(amounts)
        return [given.get(name, 0) for name in self._names]

    def _index(self, moment: int) -> int:
        return int(self._moments.searchsorted(moment, "right")) - 1

    def capacity(self, start: int, end: int) -> Capacity:
        """Returns what is free throughout [start, end)."""
        groups = self._free[self._index(start) : self._index(max(start, end - 1)) + 1]
        return dict(zip(self._names, groups.min(axis=0).tolist(), strict=True))

    def holds_until(self, grant: Amounts, start: int) -> int:
        """Returns the first moment from `start` at which the grant is not free, or NEVER."""
        first, group = self._index(start), np.array(self._row(grant))
        short = ((self._free[first:] < group) & (group > 0)).any(axis=1)
        return max(start, int(self._moments[first + short.argmax()])) if short.any() else NEVER

    def take(self, grant: Amounts, until: int) -> None:
        self._free[self._moments < until] -= np.array(self._row(grant))

    def reserve(self, grant: Amounts, start: int, end: int) -> None:
        """Takes a grant over [start, end)."""
        if not grant:
            return
        for moment in (start, end):
            if moment < NEVER and self._moments[index := self._index(moment)] != moment:
                self._moments = np.insert(self._moments, index + 1, moment)
                self._free = np.insert(self._free, index + 1, self._free[index], axis=0)
        self._free[(self._moments >= start) & (self._moments < end)] -= np.array(self._row(grant))

    def restrict(self, capacity: Capacity) -> None:
        """Limits what is free at every moment to this capacity."""
        self._free = np.minimum(self._free, self._row(tuple(capacity.items())))

    def limit_by(self, other: "Timeline") -> None:
        """Limits each resource at every moment to what another timeline has free of it."""
        moments = np.union1d(self._moments, other._moments)
        free, theirs = (one._free[one._moments.searchsorted(moments, "right") - 1] for one in (self, other))
        columns = [self._names.index(name) for name in other._names]
        free[:, columns] = np.minimum(free[:, columns], theirs)
        self._moments, self._free = moments, free

    def earliest(
        self, shape: Shape, length_ms: int, after: int, before: int = NEVER, gpus: Consider = Consider.OPEN
    ) -> tuple[int, Capacity] | None:
        """Finds the first start in [after, before) at which the shape fits that long, and what is free."""
        for start in [after] if before == after + 1 else self._candidates(shape, length_ms, after, before):
            capacity = self.capacity(start, start + length_ms)
            if not lacking(capacity, shape.least) and self._worker.fit(shape, capacity, False, gpus):
                return start, capacity
        return None

    def _candidates(self, shape: Shape, length_ms: int, after: int, before: int) -> Iterator[int]:
        """Yields the starts at which the totals are enough.

        The caller must check that the same GPUs stay free.
        """
        first = self._index(after)
        moments = np.maximum(self._moments[first:], after)
        enough = np.ones(len(moments), bool)
        for name, amount in shape.least:
            enough &= self._free[first:, self._names.index(name)] >= amount if name in self._names else False
        next_short = np.minimum.accumulate(np.where(enough, NEVER, moments)[::-1])[::-1]
        yield from map(int, moments[(next_short - moments >= length_ms) & (moments < before)])


def free_throughout(
    worker: WorkerState, ends: Mapping[ActiveAttempt, int], without: Collection[Claim], start: int, end: int
) -> Capacity:
    """Returns what is free throughout [start, end), if only the attempts in `ends` run, until those times.

    It gives what a `Timeline` would, and spares building one where few bookings fall in the period.
    """
    booked = worker.calendar.during(start, end)
    if len(booked) > _FEW_BOOKINGS:
        return Timeline(worker, lambda run: ends.get(run, 0), without, (start, end)).capacity(start, end)
    free = with_freed(worker.free, (run.grant for run in worker.runs.values() if ends.get(run, 0) <= start))
    changes = [(ends[run], 0, run.grant) for run in worker.runs.values() if start < ends.get(run, 0) < end]
    for claim in booked:
        if claim not in without:
            changes += [(claim.start, 1, claim.grant), (claim.end, 0, claim.grant)]
    least = {name: free[name] for name in worker.total}
    for _, begins, grant in sorted(changes):
        (take if begins else give)(free, grant)
        least = within(least, free) if begins else least
    return least


def needed_ms(spec: SchedulingSpec) -> int:
    """Returns how long capacity must stay free of bookings for a task to start in it."""
    if spec.pausable:
        gap_ms = shortest_gap_ms(time_to_pause_ms(spec, spec.shape.needs_gpu))
        return min(spec.claim_ms, max(spec.least_gap_ms, spec.grace_ms, gap_ms) + 1)
    if spec.limit_ms is None or spec.lease or spec.preemptible:
        return min(spec.claim_ms, max(spec.least_gap_ms, spec.grace_ms) + 1)
    return spec.claim_ms


def needed_of_pools(spec: SchedulingSpec) -> int:
    """Works like `needed_ms` for the site's pools, to which a pause gives nothing back."""
    return spec.claim_ms if spec.pausable and spec.limit_ms else needed_ms(spec)


def needed_on(worker: WorkerState, spec: SchedulingSpec, now: int) -> int:
    """Works like `needed_ms`, but gives a pausable task no gap that it would have to be stopped after."""
    if spec.pausable and spec.limit_ms and (booked := worker.calendar.during(now, now + spec.claim_ms)):
        grant = worker.could_hold(spec.shape) or ()
        if any(one.kind is Kind.DOWNTIME for one in booked) or not worker.can_pause(grant):
            return spec.claim_ms
        if lacking(unbooked(worker, spec.claim_ms, now), while_paused(grant, worker.gpu_bytes(grant))):
            return spec.claim_ms
    return needed_ms(spec)


def unbooked(worker: WorkerState, length_ms: int, now: int) -> Capacity:
    """Returns the capacity that is free now, and that no booking needs within `length_ms`."""
    if not worker.calendar.starts_before(now + length_ms):
        return worker.free
    timeline = Timeline(worker)
    for run in worker.runs.values():
        if run.deadline < NEVER and run.pauses_for_bookings and not run.is_paused and run.can_pause:
            timeline.reserve(run.kept, run.ends_at, NEVER)
    capacity = timeline.capacity(now, min(NEVER, now + length_ms))
    return {name: min(amount, worker.free[name]) for name, amount in capacity.items()}


def beside_paused(
    worker: WorkerState,
    capacity: Capacity,
    length_ms: int,
    now: int,
    yielding: Collection[ActiveAttempt] = (),
) -> Capacity:
    """Returns the part of `capacity` that a task may hold that long, and delay no paused attempt's way back.

    The attempts in `yielding` are paused for the task, or stay paused for it.
    """
    for run in worker.paused:
        if (back := run.resumes_by) is None or run in yielding or now + length_ms <= back < NEVER:
            continue
        moment = now if back == NEVER else back
        active = (one for one in yielding if one.resumes_by is not None or not one.is_paused)
        freed = (one.lent for one in active if (one.resumes_by or 0) <= moment < one.ends_at)
        capacity = within(capacity, with_freed(run.spare, freed))
    return capacity

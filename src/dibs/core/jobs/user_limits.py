"""Applies the limits that concern one request: its group, its lengths of time, and its memory.

A request that asks for more than a limit is refused. A request that asks for nothing would escape the limit,
so it is given a value. For example, under a `max_time` of 2 days, a job with no time limit gets that limit.
"""

from msgspec.structs import replace

from dibs.core.queue.shares import Shares
from dibs.core.workers.fleet import Fleet
from dibs.model.errors import InvalidError, NotAllowedError, nearest
from dibs.model.policy import MAX_BOOKING_AHEAD, MAX_BOOKING_LENGTH, MAX_GRACE, MAX_TIME, Policy
from dibs.model.records import Claim, SchedulingSpec
from dibs.model.resources import CPU, MEM, PEAK, Shape
from dibs.model.text.escaping import quote_short
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import SECOND, format_duration, format_size

_MIB = 2**20
_SHELL_SLACK_MS = 30 * SECOND
"""A lease outlasts its shell's time limit by this, so that the shell has time to start and to stop."""


class UserLimits:
    """Completes and checks requests against the site's settings and the quotas that override them."""

    def __init__(self, policy: Policy, fleet: Fleet, shares: Shares) -> None:
        self._policy = policy
        self._fleet = fleet
        self._shares = shares

    def choose_group(self, user: str, chosen: str | None) -> str | None:
        """Returns the group that a new request counts against. A member of several must choose."""
        names = self._shares.memberships.get(user, [])
        if chosen is None and len(names) > 1:
            raise InvalidError(
                f"{user} is in several groups: {', '.join(names)}",
                "choose one with --group, or set DIBS_GROUP",
            )
        if chosen is not None and chosen not in self._shares.groups:
            hint = nearest(chosen, self._shares.groups) or "dibs group ls lists the groups"
            raise InvalidError(f"--group: there is no group {quote_short(chosen)}", hint)
        if chosen is not None and chosen not in names:
            raise NotAllowedError(
                f"{user} is not in group {chosen}", "an admin can add them with dibs group set"
            )
        return self._shares.group_of(user, chosen)

    def complete(
        self, spec: SchedulingSpec, time_given: bool, grace_given: bool, inside: Claim | None
    ) -> tuple[SchedulingSpec, list[str]]:
        """Fits what the user did not ask for to their limits. Returns the spec, and notes for the user."""
        notes = []
        most_ms, words = self._shares.time_limit(MAX_TIME, spec.user, spec.group)
        if not time_given and most_ms < (spec.limit_ms or NEVER):
            spec = replace(spec, limit_ms=most_ms)
            effect = "is restarted every" if spec.service else "has a time limit of"
            notes.append(f"the job {effect} {format_duration(most_ms)}, which is {words}")
        if not grace_given and (grace_ms := self._max_grace(spec)[0]) < spec.grace_ms:
            spec = replace(spec, grace_ms=grace_ms)
        if (shape := self.with_memory(spec.shape, spec.user, spec.group, inside)) is not spec.shape:
            spec, size = replace(spec, shape=shape), format_size(dict(shape.amounts)[MEM])
            notes.append(
                f"the job gets {size} of memory, since a memory quota applies; choose the amount with --mem"
            )
        if spec.prepare_shape:
            spec = replace(
                spec, prepare_shape=self.with_memory(spec.prepare_shape, spec.user, spec.group, inside)
            )
        return spec, notes

    def with_memory(self, shape: Shape, user: str, group: str | None, inside: Claim | None = None) -> Shape:
        """Gives memory to a shape that asks for none, if a memory quota applies.

        The shape gets the memory that goes with its CPUs, in its claim or on the worker that has least.
        """
        quotas = [share.most[MEM] for share in self._shares.limiting(user, group) if MEM in share.most]
        if not quotas or MEM in (needs := dict(shape.amounts)) or not shape.needs_worker:
            return shape
        inside = inside if inside and inside.shape.needs_worker else None
        if inside:
            sizes = [dict(inside.grant or inside.shape.amounts)]
        else:
            sizes = [worker.total for worker in self._fleet.eligible_workers(replace(shape, user=None))]
        parts = [
            size[MEM] if shape.all_cpu else size[MEM] * needs[CPU] // size[CPU]
            for size in sizes
            if MEM in size
        ]
        if (inside or sizes) and not parts:
            return shape  # A claim that was made before the quota has no memory to give.
        mem_bytes = min(parts + quotas)
        mem_bytes = max(1, mem_bytes // _MIB * _MIB or mem_bytes)
        return replace(shape, amounts=tuple(sorted((needs | {MEM: mem_bytes, PEAK: mem_bytes}).items())))

    def _max_grace(self, spec: SchedulingSpec) -> tuple[int, str]:
        """Returns the limit on grace. With only `max_time` set, grace must not be a way around that."""
        found = self._shares.time_limit(MAX_GRACE, spec.user, spec.group)
        return found if found[1] != MAX_GRACE else self._shares.time_limit(MAX_TIME, spec.user, spec.group)

    def check_job(self, spec: SchedulingSpec) -> None:
        self.check_time(spec)
        _check("--grace", spec.grace_ms, *self._max_grace(spec))

    def check_time(self, spec: SchedulingSpec) -> None:
        _check("--time", spec.limit_ms or NEVER, *self._shares.time_limit(MAX_TIME, spec.user, spec.group))

    def lease_age(self, lease: Claim) -> tuple[int, str]:
        """Returns how long a lease may last, with the words for the limit that decides it.

        A peer may hold capacity in a lease for no longer than it could in a booking.
        """
        names = (MAX_TIME, MAX_BOOKING_LENGTH) if lease.lent else (MAX_TIME,)
        limits = (self._shares.time_limit(name, lease.user, lease.group) for name in names)
        shell = ((lease.limit_ms or NEVER) + _SHELL_SLACK_MS, "the time limit of its shell")
        return min(
            (self._policy.lease_age_ms, "the site's longest lease age"),
            *limits,
            shell,
            key=lambda one: one[0],
        )

    def booking_excess(self, booking: Claim, before: Claim | None, now: int) -> str | None:
        """Says which limit a booking would exceed. A changed booking may keep what it had `before`."""
        if not booking.counts:
            return None
        start = min(booking.start, before.start) if before and before.holds_capacity else booking.start
        most_ms, words = self._shares.time_limit(MAX_BOOKING_LENGTH, booking.user, booking.group)
        if booking.end - start > max(most_ms, before.end - before.start if before else 0):
            length = format_duration(booking.end - start)
            return f"it would last {length}, and {words} is {format_duration(most_ms)}"
        most_ms, words = self._shares.time_limit(MAX_BOOKING_AHEAD, booking.user, booking.group)
        if start > max(now + most_ms, before.start if before else 0):
            return (
                f"it would start in {format_duration(start - now)}, and {words} is {format_duration(most_ms)}"
            )
        return None


def _check(flag: str, asked_ms: int, most_ms: int, words: str) -> None:
    if asked_ms > most_ms and most_ms < NEVER:
        asked = "no limit" if asked_ms == NEVER else format_duration(asked_ms)
        most = format_duration(most_ms)
        raise NotAllowedError(f"{flag}: {asked} is more than {words} of {most}", f"use {flag} {most} or less")

"""Describes quotas and groups for the API."""

from collections.abc import Iterable

from msgspec import Struct, field

from dibs.core.view import SchedulerView, UserShare
from dibs.model.policy import TIME_LIMITS
from dibs.model.records import Quota
from dibs.model.resources import MEM, PEAK, amounts_to_json
from dibs.model.text.timestamps import NEVER
from dibs.server.admin.quota_changes import GroupChange, QuotaChange, as_change, version_of
from dibs.server.api.schemas import Amounts

EVERYONE = "*"


class QuotaView(Struct):
    """The limits that are in force for a user, including those that the user inherits."""

    user: str
    """The default quota has the user `*`."""
    limits: Amounts
    used: Amounts
    """What the user holds of each limited resource. Preemptible jobs, leases and open bookings count."""
    weight: float
    max_priority: int
    beyond: Amounts
    """How much of `used` is beyond the limits."""
    time_limits_s: dict[str, float]
    """`max_time`, `max_grace`, `max_booking_length` and `max_booking_ahead`, where they apply."""
    own: QuotaChange
    """What has been set for this user alone, as the body of the request that would set it."""
    version: str
    """Pass this as `if_version` to change the quota only if nobody else has done so."""
    notes: list[str] = field(default_factory=list)


class GroupView(Struct):
    name: str
    members: list[str]
    weight: float
    limits: Amounts
    guarantee: Amounts
    used: Amounts
    """All that the group holds."""
    beyond: Amounts
    max_priority: int | None
    time_limits_s: dict[str, float | None]
    """The time limits that the group overrides. Null lifts a limit."""
    own: GroupChange
    """What has been set apart from the members, as the body of the request that would set it."""
    version: str
    """Pass this as `if_version` to change the group only if nobody else has done so."""
    notes: list[str] = field(default_factory=list)


def quotas(view: SchedulerView) -> list[QuotaView]:
    has_default = view.quota(None) != Quota()
    users = [
        user
        for user in sorted(view.users)
        if view.quota(user) != Quota() or (has_default and any(view.share(user).held.values()))
    ]
    return [quota(view, None)] * has_default + [quota(view, user) for user in users]


def quota(view: SchedulerView, user: str | None) -> QuotaView:
    if user is None:
        default = view.quota(None)
        times = _seconds((name, view.time_limit(name, EVERYONE)) for name in TIME_LIMITS)
        return QuotaView(
            EVERYONE,
            amounts_to_json(default.most),
            {},
            default.weight or 1.0,
            default.max_priority or 0,
            {},
            times,
            as_change(default),
            version_of(default),
        )
    share = view.share(user)
    limits, held = _limits(share), _held(share)
    return QuotaView(
        user,
        amounts_to_json(limits.items()),
        amounts_to_json((name, held.get(name, 0)) for name in limits),
        share.weight,
        view.max_priority(user),
        _beyond(share),
        _seconds((name, view.time_limit(name, user)) for name in TIME_LIMITS),
        as_change(view.quota(user)),
        version_of(view.quota(user)),
    )


def group(view: SchedulerView, name: str) -> GroupView:
    record, share = view.groups[name], view.group_share(name)
    return GroupView(
        name,
        list(record.members),
        share.weight,
        amounts_to_json(_limits(share).items()),
        amounts_to_json(record.guarantee),
        amounts_to_json(pair for pair in _held(share).items() if pair[1]),
        _beyond(share),
        record.quota.max_priority,
        {name: None if ms == NEVER else ms / 1000 for name, ms in record.quota.time_limits},
        as_change(record.quota, record.guarantee),
        version_of(record),
    )


def _limits(share: UserShare) -> dict[str, int]:
    return {name: most for name, most in sorted(share.most.items()) if name != PEAK}


def _held(share: UserShare) -> dict[str, int]:
    """Returns what is held, with memory counted at its peak, as a quota counts it."""
    held = dict(share.held)
    return held | {MEM: max(held.pop(PEAK, 0), held.get(MEM, 0)), PEAK: 0}


def _beyond(share: UserShare) -> Amounts:
    held = _held(share)
    excess = ((name, held.get(name, 0) - most) for name, most in _limits(share).items())
    return amounts_to_json(pair for pair in excess if pair[1] > 0)


def _seconds(limits: Iterable[tuple[str, int]]) -> dict[str, float]:
    return {name: ms / 1000 for name, ms in limits if ms < NEVER}

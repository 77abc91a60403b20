"""Checks a change to a quota or a group, and applies it to the stored record."""

from collections.abc import Collection
from contextlib import suppress
from decimal import Decimal
from hashlib import sha256
from typing import Annotated, Any

from msgspec import Meta, Struct, field, json, to_builtins
from msgspec.structs import replace

from dibs.config.settings import check_name, parse_time_limit
from dibs.model import limits
from dibs.model.errors import ChangedError, InvalidError, error_context
from dibs.model.policy import TIME_LIMITS
from dibs.model.records import Group, Quota
from dibs.model.resources import CPU, DISK, GPU, MEM, Amounts, Needs, describe, is_named, parse_amounts
from dibs.model.text.escaping import quote_short
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import WHOLE, Quantity, exact_duration, exact_size, is_shown_as_size, parse_int

_NONE, _DEFAULT = "none", "default"
_Version = Annotated[str, Meta(max_length=limits.NAME_CHARS)]


class QuotaChange(Needs, kw_only=True):
    """Changes to a quota. A field that is left out stays as it is.

    The value `none` lifts a limit. The value `default` unsets a field, so that it is inherited again.
    """

    weight: Quantity | None = None
    max_priority: Quantity | None = None
    max_time: Quantity | None = None
    max_grace: Quantity | None = None
    max_booking_length: Quantity | None = None
    max_booking_ahead: Quantity | None = None
    if_version: _Version | None = None
    """Refuse the change unless this is still the `version`, which is `none` where nothing has been set."""


class GroupChange(QuotaChange, kw_only=True):
    """Changes to a group. `members` replaces the whole list. A guarantee of `none` or 0 is removed."""

    members: Annotated[list[str], Meta(max_length=limits.GROUP_MEMBERS)] | None = None
    guarantee: dict[str, Quantity] = field(default_factory=dict)


class CheckedRemoval(Struct, forbid_unknown_fields=True):
    if_version: _Version | None = None
    """Refuse the removal unless this is still the `version`."""


def _word(value: Quantity) -> str:
    return str(value).strip().lower()


def applied(quota: Quota, change: QuotaChange, inherited: Quota) -> Quota:
    """Returns the changed quota. `inherited` is the default quota, where that applies."""
    if change.require or change.prefer or change.device is not None:
        raise InvalidError("a quota is for the whole site, so it takes no require, prefer or device")
    if change.gpu_mem is not None or change.mem_peak is not None:
        raise InvalidError(
            "a quota takes no gpu_mem or mem_peak", "use gpu, which may be a fraction, and mem"
        )
    most = dict(quota.most)
    for name, value in change.given().items():
        if _word(value) == _NONE and name in dict(inherited.most):
            most[name] = NEVER
        elif _word(value) in (_NONE, _DEFAULT):
            most.pop(name, None)
        else:
            most |= parse_amounts({name: value})
    quota = replace(quota, most=tuple(sorted(most.items())), time_limits=_time_limits(quota, change))
    if change.weight is not None:
        quota = replace(quota, weight=_parse_weight(change.weight))
    if (priority := change.max_priority) is not None:
        with error_context("max_priority"):
            top = (
                None
                if _word(priority) == _DEFAULT
                else parse_int(priority, -limits.PRIORITY, limits.PRIORITY)
            )
        quota = replace(quota, max_priority=top)
    return quota


def _time_limits(quota: Quota, change: QuotaChange) -> tuple[tuple[str, int], ...]:
    found = dict(quota.time_limits)
    for name in TIME_LIMITS:
        if (value := getattr(change, name)) is None:
            continue
        if _word(value) == _DEFAULT:
            found.pop(name, None)
        else:
            found[name] = parse_time_limit(name, value)
    return tuple(sorted(found.items()))


def _parse_weight(value: Quantity) -> float | None:
    if _word(value) == _DEFAULT:
        return None
    with suppress(ValueError, OverflowError):
        if 0.001 <= (weight := float(value)) <= 1_000_000:
            return weight
    raise InvalidError(f"weight: {quote_short(value)} is not a number from 0.001 to 1,000,000")


def applied_to_group(group: Group, change: GroupChange, pools: Collection[str]) -> Group:
    for member in change.members or ():
        check_name("members", member)
    with error_context("guarantee"):
        guarantee = _guarantee(group, change, pools)
    group = replace(
        group,
        members=group.members if change.members is None else tuple(sorted(set(change.members))),
        quota=applied(group.quota, change, Quota()),
        guarantee=guarantee,
    )
    for name, amount in guarantee:
        if amount > (most := dict(group.quota.most).get(name, amount)):
            raise InvalidError(
                f"the group would be guaranteed {describe(name, amount)}, "
                f"but its quota is {describe(name, most)}",
                "raise the quota, or lower --guarantee",
            )
    return group


def _guarantee(group: Group, change: GroupChange, pools: Collection[str]) -> Amounts:
    given = {name: 0 if _word(value) == _NONE else value for name, value in change.guarantee.items()}
    Needs(resource={name: 0 for name in given if name not in (CPU, MEM, DISK, GPU)}).given()
    amounts = {
        name: amount for name, amount in (dict(group.guarantee) | parse_amounts(given)).items() if amount
    }
    if amounts.get(GPU, 0) % WHOLE:
        raise InvalidError("only whole GPUs can be guaranteed")
    for name in amounts:
        if name in pools:
            raise InvalidError(f"{name} is a site resource, and only what workers have can be guaranteed")
    return tuple(sorted(amounts.items()))


def version_of(record: Quota | Group | None) -> str:
    """Returns a text that differs whenever the quota or group does. It is `none` if nothing has been set."""
    return _NONE if record in (None, Quota()) else sha256(json.encode(record)).hexdigest()[:16]


def check_version(
    what: str, record: Quota | Group | None, request: QuotaChange | CheckedRemoval | None
) -> None:
    if request and request.if_version not in (None, version_of(record)):
        raise ChangedError(f"{what} has changed since it was read", "read it again, and repeat the change")


def as_change(quota: Quota, guarantee: Amounts = ()) -> GroupChange:
    """Returns the change that sets exactly this quota and guarantee, where nothing has been set."""
    named = {name: _written(name, amount) for name, amount in quota.most}
    fields: dict[str, Any] = {name: named.pop(name, None) for name in (CPU, MEM, DISK, GPU)}
    fields |= {name: _NONE if ms == NEVER else exact_duration(ms) for name, ms in quota.time_limits}
    return GroupChange(
        **fields,
        resource=named,
        weight=quota.weight,
        max_priority=quota.max_priority,
        guarantee={name: _written(name, amount) for name, amount in guarantee},
    )


def _written(name: str, amount: int) -> Quantity:
    if amount == NEVER:
        return _NONE
    if name in (MEM, DISK) or (is_named(name) and is_shown_as_size(amount)):
        return exact_size(amount)
    return str(Decimal(amount) / WHOLE if name in (CPU, GPU) else amount)


def summary(change: QuotaChange) -> str:
    """Describes a change in one line for the event log, as in `gpu=2 weight=2`."""
    words = []
    for key, value in to_builtins(replace(change, if_version=None)).items():
        if isinstance(value, dict):
            value = [f"{name}={amount}" for name, amount in value.items()]
        words.append(f"{key}={','.join(value) if isinstance(value, list) else value}")
    return " ".join(words)

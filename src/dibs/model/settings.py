"""A site's settings: the keys of `config.toml`, and the flags of `dibs server start`."""

import re
from collections.abc import Mapping
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from dibs.model.errors import InvalidError, at
from dibs.model.policy import Bound, Policy, policy_named
from dibs.model.resources import CPU, Needs, parse_amounts
from dibs.model.shaping import convert
from dibs.model.text import brief
from dibs.model.units import Quantity, parse_duration, parse_int, parse_size


class Size(Struct, frozen=True):
    """What a worker is told that it has, in place of what it would detect."""

    amounts: dict[str, int] = field(default_factory=dict)
    gpu_ids: list[str] | None = None
    gpu_mem_bytes: int | None = None


class Settings(Struct, frozen=True):
    name: str | None = None
    size: Size = field(default_factory=Size)
    no_worker: bool = False
    policy_name: str = "default"
    policy: Policy = field(default_factory=Policy)
    bound: Bound = field(default_factory=Bound)
    default_limit_ms: int | None = None
    require_time: bool = False
    default_mem_bytes: int | None = None


class _Written(Struct, kw_only=True, forbid_unknown_fields=True):
    name: str | None = None
    cpu: Quantity | None = None
    mem: Quantity | None = None
    disk: Quantity | None = None
    gpu_ids: Quantity | list[str | int] | None = None
    gpu_mem: Quantity | None = None
    resource: dict[str, Quantity] = field(default_factory=dict)
    no_worker: bool = False
    policy: str = "default"
    earmarks: Quantity | None = None
    max_queued: Quantity = Bound().tasks
    max_queued_needs: Needs = field(default_factory=Needs)
    default_time: Quantity | None = None
    require_time: bool = False
    default_mem: Quantity | None = None
    max_lease_age: Quantity = "12h"
    release_unused_after: Quantity | None = None


def parse_settings(given: Mapping[str, Any]) -> Settings:
    written = convert(given, _Written)
    policy = policy_named(written.policy)
    if written.earmarks is not None:
        with at("earmarks"):
            policy = replace(policy, earmarks=parse_int(written.earmarks, 1, 10_000))
    with at("max_lease_age"):
        policy = replace(policy, lease_age_ms=parse_duration(written.max_lease_age))
    with at("release_unused_after"):
        policy = replace(policy, unused_booking_ms=parse_duration(written.release_unused_after or 0) or None)
    with at("max_queued"):
        tasks = parse_int(written.max_queued)
    with at("max_queued_needs"):
        bound = Bound(tasks, tuple(parse_amounts(written.max_queued_needs.given()).items()))
    with at("default_time"):
        limit_ms = parse_duration(written.default_time or 0)
    with at("default_mem"):
        mem_bytes = parse_size(written.default_mem or 0)
    if written.name is not None:
        check_name("name", written.name)
    return Settings(
        *(written.name, _size(written), written.no_worker, written.policy, policy, bound),
        *(limit_ms or None, written.require_time, mem_bytes or None),
    )


def check_name(what: str, name: str) -> None:
    if not re.fullmatch(r"\w[\w.@:/$-]{0,63}", name):
        raise InvalidError(f"{what}: {brief(name)} cannot be used", "use up to 64 letters, digits, _ . and -")


def _size(written: _Written) -> Size:
    amounts = parse_amounts(
        Needs(cpu=written.cpu, mem=written.mem, disk=written.disk, resource=written.resource).given()
    )
    if amounts.get(CPU) == 0:
        raise InvalidError(
            "cpu: must be more than 0", "use --no-worker for a server that runs nothing itself"
        )
    ids = None
    if written.gpu_ids is not None:
        listed = written.gpu_ids if isinstance(written.gpu_ids, list) else str(written.gpu_ids).split(",")
        ids = [text for one in listed if (text := str(one).strip())]
        for one in ids:
            check_name("gpu_ids", one)
        if len(set(ids)) < len(ids):
            raise InvalidError("gpu_ids: a GPU is named twice")
    with at("gpu_mem"):
        return Size(amounts, ids, parse_size(written.gpu_mem or 0) or None)

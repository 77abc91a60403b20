"""Reads the `providers` of `config.toml`: what each lends, and how a worker is started there."""

import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from dibs.config.settings import ProviderSettings, Settings, parse_setup
from dibs.model.errors import InvalidError, error_context
from dibs.model.providers import END_MS, OWN_MEM_BYTES, PROVIDER, START_MS, Provider
from dibs.model.resources import CPU, MEM, Device
from dibs.model.text.escaping import quote_short
from dibs.model.text.units import (
    MINUTE,
    WHOLE,
    Quantity,
    format_duration,
    format_size,
    parse_duration,
    parse_int,
    parse_size,
)
from dibs.model.text.validation import convert
from dibs.system.home import account_name

_TYPES = ("slurm",)
_FOR_THE_WORKER = (
    *("disk", "gpu_mem", "resource", "label", "shared", "no_isolation"),
    *("accept", "prepare_slots", "cache_size"),
)
_OWN_OPTIONS = {
    "cpu": ("cpus-per-task", "cpus-per-gpu", "ntasks", "ntasks-per-node", "nodes"),
    "mem": ("mem", "mem-per-cpu", "mem-per-gpu"),
    "gpu": ("gres", "gpus", "gpus-per-node", "gpus-per-task"),
    "time": ("time",),
    "": ("array", "clusters", "export", "export-file", "job-name", "requeue", "test-only", "wait", "wrap"),
}
"""Options of sbatch that dibs sets or depends on, by the key that stands for them."""


class _WrittenProvider(Struct, kw_only=True, forbid_unknown_fields=True):
    type: str
    cpu: Quantity
    mem: Quantity
    time: Quantity
    max_allocations: Quantity
    gpu: Quantity = 0
    gpu_model: str | None = None
    borrow_after: Quantity = "10s"
    give_back_after: Quantity = "5m"
    give_up_after: Quantity = "10m"
    poll: Quantity = "30s"
    options: list[str] = field(default_factory=list)
    before: str = ""
    python: str = sys.executable
    disk: Any = None
    gpu_mem: Any = None
    resource: Any = None
    label: Any = None
    shared: Any = None
    no_isolation: Any = None
    accept: Any = None
    prepare_slots: Any = None
    cache_size: Any = None


def with_providers(settings: Settings, tables: object) -> Settings:
    if not (isinstance(tables, dict) and all(isinstance(table, dict) for table in tables.values())):
        raise InvalidError("providers: each must be a table with a name", "begin it with [providers.NAME]")
    parsed = {name: _parse(name, table) for name, table in tables.items()}
    if parsed and not settings.fleet:
        raise InvalidError("providers: borrowed workers need a fleet to join", "add listen and fleet = true")
    policy = replace(settings.policy, providers=tuple(provider for provider, _ in parsed.values()))
    return replace(settings, policy=policy, recipes={name: recipe for name, (_, recipe) in parsed.items()})


def _parse(name: str, table: Mapping[str, Any]) -> tuple[Provider, ProviderSettings]:
    if not re.fullmatch(r"\w[\w.-]{0,31}", name, re.ASCII):
        raise InvalidError(
            f"providers: {quote_short(name)} cannot be used", "use up to 32 letters, digits, _ . and -"
        )
    with error_context(f"providers.{name}"):
        table = {key.replace("-", "_"): value for key, value in table.items()}
        written = convert(table, _WrittenProvider)
        if written.type not in _TYPES:
            raise InvalidError(
                f"type: there is no {quote_short(written.type)}", f"the types are: {', '.join(_TYPES)}"
            )
        recipe = _recipe(name, written, {key: table[key] for key in _FOR_THE_WORKER if key in table})
        return _provider(name, written, recipe), recipe


def _recipe(name: str, written: _WrittenProvider, for_worker: Mapping[str, Any]) -> ProviderSettings:
    setup, labels = parse_setup(for_worker), {"os": "linux"}
    if written.gpu_model is not None:
        if not re.fullmatch(r"[\w.+-]{1,64}", written.gpu_model, re.ASCII):
            raise InvalidError(f"gpu_model: {quote_short(written.gpu_model)} cannot be a type of GPU")
        labels["gpu_model"] = written.gpu_model
    if setup.size.gpu_mem_bytes:
        labels["gpu_mem"] = f"{-(-setup.size.gpu_mem_bytes // 2**30)}GiB"
    with error_context("options"):
        for option in written.options:
            _check_option(option)
    if "\0" in written.before + written.python:
        raise InvalidError("before and python cannot hold a null character")
    return ProviderSettings(
        replace(setup, labels=labels | setup.labels | {PROVIDER: name}),
        written.python,
        written.before.replace("\r\n", "\n"),
        tuple(written.options),
        written.gpu_model,
        _duration("give_up_after", written.give_up_after, 1000),
    )


def _check_option(option: str) -> None:
    if not (match := re.fullmatch(r"--([a-z][a-z-]*)(=[^\0]*)?", option)):
        raise InvalidError(f"{quote_short(option)} is not one long option", "write each as --partition=gpu")
    for key, names in _OWN_OPTIONS.items():
        if match[1] in names:
            raise InvalidError(f"--{match[1]} is for dibs to decide", f"use the key {key}" if key else None)


def _provider(name: str, written: _WrittenProvider, recipe: ProviderSettings) -> Provider:
    setup = recipe.setup
    with error_context("cpu"):
        cpus = parse_int(written.cpu, 1, 65_535)
    with error_context("mem"):
        if (mem_bytes := parse_size(written.mem) >> 20 << 20) < 2 * OWN_MEM_BYTES:
            raise InvalidError(f"must be at least {format_size(2 * OWN_MEM_BYTES)}")
    with error_context("gpu"):
        gpus = parse_int(written.gpu, 0, 256)
    if not gpus and (written.gpu_model or setup.size.gpu_mem_bytes):
        raise InvalidError("gpu_model and gpu_mem go with gpu")
    with error_context("max_allocations"):
        max_allocations = parse_int(written.max_allocations, 1, 1000)
    return Provider(
        name,
        written.type,
        most=tuple((setup.size.amounts | {CPU: cpus * WHOLE, MEM: mem_bytes - OWN_MEM_BYTES}).items()),
        time_ms=_duration("time", written.time, START_MS + END_MS + MINUTE // 2),
        max_allocations=max_allocations,
        devices=tuple(Device(str(index), setup.size.gpu_mem_bytes) for index in range(gpus)),
        labels=tuple(setup.labels.items()),
        # Its workers run under the server's account, and nobody can attach to them.
        users=None if setup.shared or not os.getuid() else (account_name(),),
        kinds=setup.kinds,
        borrow_after_ms=_duration("borrow_after", written.borrow_after, 0),
        give_back_after_ms=_duration("give_back_after", written.give_back_after, 0),
        poll_ms=_duration("poll", written.poll, 100),
    )


def _duration(key: str, value: Quantity, least_ms: int) -> int:
    with error_context(key):
        if (duration_ms := parse_duration(value)) < least_ms:
            raise InvalidError(f"must be at least {format_duration(least_ms)}")
    return duration_ms

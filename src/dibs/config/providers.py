"""Reads the `providers` tables of `config.toml`: what each provider lends, and how to start a worker
there.
"""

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
_WORKER_KEYS = (
    *("disk", "gpu_mem", "resource", "label", "shared", "no_isolation"),
    *("accept", "prepare_slots", "cache_size"),
)
_RESERVED_OPTIONS = {
    "cpu": ("cpus-per-task", "cpus-per-gpu", "ntasks", "ntasks-per-node", "nodes"),
    "mem": ("mem", "mem-per-cpu", "mem-per-gpu"),
    "gpu": ("gres", "gpus", "gpus-per-node", "gpus-per-task"),
    "time": ("time",),
    "": ("array", "clusters", "export", "export-file", "job-name", "requeue", "test-only", "wait", "wrap"),
}
"""The sbatch options that dibs sets or depends on, grouped by the provider key to use in their place."""


class _RawProvider(Struct, kw_only=True, forbid_unknown_fields=True):
    """A `[providers.NAME]` table as written, before its values are parsed."""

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
    return replace(settings, policy=policy, recipes={name: launch for name, (_, launch) in parsed.items()})


def _parse(name: str, table: Mapping[str, Any]) -> tuple[Provider, ProviderSettings]:
    if not re.fullmatch(r"\w[\w.-]{0,31}", name, re.ASCII):
        raise InvalidError(
            f"providers: {quote_short(name)} cannot be used", "use up to 32 letters, digits, _ . and -"
        )
    with error_context(f"providers.{name}"):
        table = {key.replace("-", "_"): value for key, value in table.items()}
        raw = convert(table, _RawProvider)
        if raw.type not in _TYPES:
            raise InvalidError(
                f"type: there is no {quote_short(raw.type)}", f"the types are: {', '.join(_TYPES)}"
            )
        launch = _provider_settings(name, raw, {key: table[key] for key in _WORKER_KEYS if key in table})
        return _provider(name, raw, launch), launch


def _provider_settings(name: str, raw: _RawProvider, worker_table: Mapping[str, Any]) -> ProviderSettings:
    worker, labels = parse_setup(worker_table), {"os": "linux"}
    if raw.gpu_model is not None:
        if not re.fullmatch(r"[\w.+-]{1,64}", raw.gpu_model, re.ASCII):
            raise InvalidError(f"gpu_model: {quote_short(raw.gpu_model)} cannot be a type of GPU")
        labels["gpu_model"] = raw.gpu_model
    if worker.size.gpu_mem_bytes:
        labels["gpu_mem"] = f"{-(-worker.size.gpu_mem_bytes // 2**30)}GiB"
    with error_context("options"):
        for option in raw.options:
            _check_option(option)
    if "\0" in raw.before + raw.python:
        raise InvalidError("before and python cannot hold a null character")
    return ProviderSettings(
        replace(worker, labels=labels | worker.labels | {PROVIDER: name}),
        raw.python,
        raw.before.replace("\r\n", "\n"),
        tuple(raw.options),
        raw.gpu_model,
        _parse_duration_at_least("give_up_after", raw.give_up_after, 1000),
    )


def _check_option(option: str) -> None:
    if not (match := re.fullmatch(r"--([a-z][a-z-]*)(=[^\0]*)?", option)):
        raise InvalidError(f"{quote_short(option)} is not one long option", "write each as --partition=gpu")
    for key, names in _RESERVED_OPTIONS.items():
        if match[1] in names:
            raise InvalidError(f"--{match[1]} is for dibs to decide", f"use the key {key}" if key else None)


def _provider(name: str, raw: _RawProvider, launch: ProviderSettings) -> Provider:
    worker = launch.setup
    with error_context("cpu"):
        cpus = parse_int(raw.cpu, 1, 65_535)
    with error_context("mem"):
        if (mem_bytes := parse_size(raw.mem) >> 20 << 20) < 2 * OWN_MEM_BYTES:
            raise InvalidError(f"must be at least {format_size(2 * OWN_MEM_BYTES)}")
    with error_context("gpu"):
        gpus = parse_int(raw.gpu, 0, 256)
    if not gpus and (raw.gpu_model or worker.size.gpu_mem_bytes):
        raise InvalidError("gpu_model and gpu_mem go with gpu", "add gpu = N, or leave them out")
    with error_context("max_allocations"):
        max_allocations = parse_int(raw.max_allocations, 1, 1000)
    return Provider(
        name,
        raw.type,
        most=tuple((worker.size.amounts | {CPU: cpus * WHOLE, MEM: mem_bytes - OWN_MEM_BYTES}).items()),
        time_ms=_parse_duration_at_least("time", raw.time, START_MS + END_MS + MINUTE // 2),
        max_allocations=max_allocations,
        devices=tuple(Device(str(index), worker.size.gpu_mem_bytes) for index in range(gpus)),
        labels=tuple(worker.labels.items()),
        # A borrowed worker runs under the server's account, and no other user can attach to it.
        users=None if worker.shared or not os.getuid() else (account_name(),),
        kinds=worker.kinds,
        borrow_after_ms=_parse_duration_at_least("borrow_after", raw.borrow_after, 0),
        give_back_after_ms=_parse_duration_at_least("give_back_after", raw.give_back_after, 0),
        poll_ms=_parse_duration_at_least("poll", raw.poll, 100),
    )


def _parse_duration_at_least(key: str, value: Quantity, least_ms: int) -> int:
    with error_context(key):
        if (duration_ms := parse_duration(value)) < least_ms:
            raise InvalidError(f"must be at least {format_duration(least_ms)}")
    return duration_ms

"""The settings of a site and of a worker: the keys of `config.toml`, and the flags of `start`."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from dibs.config.smtp import SmtpSettings, parse_smtp
from dibs.model import limits
from dibs.model.access.tokens import split_address
from dibs.model.errors import InvalidError, error_context
from dibs.model.jobs.prepare_needs import step_needs
from dibs.model.labels import check_labels
from dibs.model.partitions import Partitions, parse_partitions
from dibs.model.policy import MAX_GRACE, TIME_LIMITS, Policy, QueueLimits, Strategy, policy_named
from dibs.model.resources import CPU, KIND, Amounts, Needs, parse_amounts, parse_shape
from dibs.model.text.escaping import quote_short
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import (
    DAY,
    MINUTE,
    SECOND,
    Quantity,
    has_size_unit,
    parse_duration,
    parse_int,
    parse_size,
)
from dibs.model.text.validation import convert

CONTAINER_ENGINES = ("podman", "docker")


class Size(Struct, frozen=True):
    """The resources that a worker is configured to offer, in place of those that it would detect."""

    amounts: dict[str, int] = field(default_factory=dict)
    gpu_ids: list[str] | None = None
    gpu_mem_bytes: int | None = None
    swap_bytes: int | None = None


class WorkerSettings(Struct, frozen=True):
    """A worker's whole configuration."""

    size: Size = field(default_factory=Size)
    labels: dict[str, str] = field(default_factory=dict)
    shared: bool = False
    isolation: bool = True
    address: str | None = None
    prepare_slots: int = 4
    kinds: tuple[str, ...] | None = None
    cache_bytes: int = 20 * 2**30
    name: str = ""
    owner: str = ""
    """The user whose jobs run as the worker's own account."""
    token: str | None = None
    """The worker's own credential. A server's built-in worker has none, and uses the socket in its home."""
    attachable: bool = False
    """Whether the site is open to other users, as opposed to being a personal server."""
    visible_devices: str | None = None
    """The saved CUDA_VISIBLE_DEVICES, so that the GPUs do not depend on what restarts the worker."""
    container_engine: str | None = None
    enforce: bool = False
    pause_gpus: bool = False


class ProviderSettings(Struct, frozen=True):
    """How to start a worker in a provider's allocation."""

    setup: WorkerSettings
    python: str
    before: str
    options: tuple[str, ...]
    gpu_model: str | None
    give_up_after_ms: int


class AllocationSettings(Struct, frozen=True):
    """A borrowed worker's configuration. It holds a credential, so it is passed in the variable
    `VARIABLE`.
    """

    VARIABLE: ClassVar[str] = "DIBS_BORROWED"

    setup: WorkerSettings
    give_up_after_ms: int


class JobKind(Struct, frozen=True):
    """The defaults that a `[kinds.NAME]` table gives to jobs of that kind."""

    needs: Needs
    priority: int | None
    capped: bool
    prepare_needs: Needs | None
    selector: str | None


class Settings(Struct, frozen=True):
    """A server's whole configuration, parsed and checked."""

    name: str | None = None
    worker: WorkerSettings = field(default_factory=WorkerSettings)
    no_worker: bool = False
    policy_name: str = "default"
    policy: Policy = field(default_factory=Policy)
    bound: QueueLimits = field(default_factory=QueueLimits)
    default_limit_ms: int | None = None
    require_time: bool = False
    default_mem_bytes: int | None = None
    sized_pools: frozenset[str] = frozenset()
    """The site resources that were declared as sizes, so that a request for one needs a unit."""
    listen: tuple[str, int] | None = None
    remote_execution: tuple[str, int] | None = None
    advertise: str | None = None
    fleet: bool = False
    local_users: bool = False
    store: str | None = None
    worker_timeout_ms: int = MINUTE
    client_timeout_ms: int = MINUTE
    keep_events_ms: int = 400 * DAY
    kinds: dict[str, JobKind] = field(default_factory=dict)
    partitions: Partitions = field(default_factory=Partitions)
    file_store: str | None = None
    file_store_bytes: int = 100 * 2**30
    max_log_bytes: int | None = None
    keep_logs_ms: int | None = None
    keep_jobs_ms: int | None = None
    keep_actions_ms: int | None = DAY
    share_cache: bool = False
    submit_from_jobs: str = "own-account"
    recipes: dict[str, ProviderSettings] = field(default_factory=dict)
    webhook_hosts: tuple[str, ...] = ()
    introduce: tuple[str, ...] = ()
    introduce_as: str | None = None
    smtp: SmtpSettings | None = None
    otlp_endpoint: str | None = None


class _RawKind(Needs, kw_only=True):
    priority: Quantity | None = None
    max_per_worker: Quantity | None = None
    prepare_cpu: Quantity | None = None
    prepare_mem: Quantity | None = None
    prepare_resource: dict[str, Quantity] = field(default_factory=dict)
    selector: str | None = None


class _RawWorkerSettings(Struct, kw_only=True, forbid_unknown_fields=True):
    """A worker's keys and flags as written, before their values are parsed."""

    name: str | None = None
    cpu: Quantity | None = None
    mem: Quantity | None = None
    disk: Quantity | None = None
    gpu_ids: Quantity | list[str | int] | None = None
    gpu_mem: Quantity | None = None
    resource: dict[str, Quantity] = field(default_factory=dict)
    label: dict[str, Quantity | bool] = field(default_factory=dict)
    shared: bool = False
    no_isolation: bool = False
    enforce: bool = False
    pause_gpus: bool = False
    address: str | None = None
    swap: Quantity | None = None
    prepare_slots: Quantity = WorkerSettings().prepare_slots
    accept: str | list[str] | None = None
    cache_size: Quantity = "20GiB"
    container_engine: str | None = None


class _RawSettings(_RawWorkerSettings, kw_only=True):
    """A server's keys and flags as written. They include those of its built-in worker."""

    listen: str | None = None
    remote_execution: str | None = None
    advertise: str | None = None
    fleet: bool = False
    local_users: bool = False
    submit_from_jobs: str = "own-account"
    store: str | None = None
    worker_timeout: Quantity = "60s"
    client_timeout: Quantity = "60s"
    keep_events: Quantity = "400d"
    placement: str = Strategy.AUTO.value
    site_resource: dict[str, Quantity] = field(default_factory=dict)
    kinds: dict[str, dict[str, Any]] = field(default_factory=dict)
    partitions: dict[str, str | list[str]] = field(default_factory=dict)
    default_partition: str | None = None
    gpu_types: dict[str, str | list[str]] = field(default_factory=dict)
    providers: Any = None
    """The provider tables, which `dibs.config.providers` parses."""
    selector: str | None = None
    file_store: str | None = None
    file_store_size: Quantity = "100GiB"
    max_log_size: Quantity | None = None
    keep_logs: Quantity | None = None
    keep_jobs: Quantity | None = None
    keep_actions: Quantity | None = "1d"
    share_cache: bool = False
    no_worker: bool = False
    policy: str = "default"
    earmarks: Quantity | None = None
    max_queued: Quantity = QueueLimits().tasks
    max_queued_needs: Needs = field(default_factory=Needs)
    default_time: Quantity | None = None
    require_time: bool = False
    default_mem: Quantity | None = None
    max_lease_age: Quantity = "12h"
    max_time: Quantity | None = None
    max_grace: Quantity | None = None
    max_booking_length: Quantity | None = None
    max_booking_ahead: Quantity | None = None
    reclaim_within: Quantity = "1h"
    pause_for: Quantity = "1h"
    pausable_charge: float = 0.5
    use_busy_gpus: bool = False
    release_unused_after: Quantity | None = None
    idle_gpu_after: Quantity | None = None
    webhook_hosts: str | list[str] | None = None
    introduce: str | list[str] | None = None
    introduce_as: str | None = None
    smtp_server: str | None = None
    smtp_from: str | None = None
    smtp_security: str | None = None
    smtp_user: str | None = None
    smtp_password: str | None = None
    smtp_ca_file: str | None = None
    otlp_endpoint: str | None = None


WORKER_KEYS = _RawWorkerSettings.__struct_fields__
DEFAULTS = asdict(_RawSettings())
"""Every key of `config.toml`, with its default as it would be written there."""


def parse_settings(given: Mapping[str, Any]) -> Settings:
    raw = convert(given, _RawSettings)
    policy = policy_named(raw.policy)
    if raw.earmarks is not None:
        with error_context("earmarks"):
            policy = replace(policy, earmarks=parse_int(raw.earmarks, 1, 10_000))
    with error_context("max_lease_age"):
        policy = replace(policy, lease_age_ms=parse_duration(raw.max_lease_age))
    with error_context("reclaim_within"):
        policy = replace(policy, reclaim_within_ms=parse_duration(raw.reclaim_within))
    with error_context("pause_for"):
        policy = replace(policy, pause_for_ms=parse_duration(raw.pause_for))
    if not 0 < raw.pausable_charge <= 1:
        raise InvalidError("pausable_charge: must be more than 0 and at most 1", "0.5 charges half")
    policy = replace(policy, pausable_charge=raw.pausable_charge)
    policy = replace(policy, time_limits=_time_limits(raw), use_busy_gpus=raw.use_busy_gpus)
    with error_context("release_unused_after"):
        policy = replace(policy, unused_booking_ms=parse_duration(raw.release_unused_after or 0) or None)
    with error_context("idle_gpu_after"):
        policy = replace(policy, idle_gpu_ms=parse_duration(raw.idle_gpu_after or 0) or None)
    with error_context("max_queued"):
        tasks = parse_int(raw.max_queued)
    with error_context("max_queued_needs"):
        queue_limits = QueueLimits(tasks, tuple(parse_amounts(raw.max_queued_needs.given()).items()))
    with error_context("default_time"):
        limit_ms = parse_duration(raw.default_time or 0)
    with error_context("default_mem"):
        mem_bytes = parse_size(raw.default_mem or 0)
    if raw.placement not in tuple(Strategy):
        hint = f"the strategies are {', '.join(Strategy)}"
        raise InvalidError(f"placement: there is no strategy {quote_short(raw.placement)}", hint)
    if raw.submit_from_jobs not in ("own-account", "always", "never"):
        raise InvalidError(
            f"submit_from_jobs: {quote_short(raw.submit_from_jobs)} is not own-account, always or never"
        )
    with error_context("site_resource"):
        pools = tuple(sorted(parse_amounts(Needs(resource=raw.site_resource).given()).items()))
    with error_context("listen"):
        listen = None if raw.listen is None else split_address(raw.listen)
    with error_context("remote_execution"):
        builds = None if raw.remote_execution is None else split_address(raw.remote_execution)
        if builds and listen and builds[1] == listen[1] != 0:
            raise InvalidError(f"--listen has the port {listen[1]}", "give builds a port of their own")
    if not listen and (raw.fleet or (raw.advertise and not builds)):
        raise InvalidError("--fleet and --advertise need an address to listen on", "add --listen HOST:PORT")
    if raw.store is not None and not is_postgresql(raw.store):
        raise InvalidError(
            "store: it must begin with postgresql://", "leave it out to use SQLite in the home"
        )
    if raw.file_store is not None and not raw.file_store.startswith(("/", "s3://")):
        raise InvalidError("file_store: it must be an absolute path, or s3://BUCKET/PREFIX")
    with error_context("file_store_size"):
        file_store_bytes = parse_size(raw.file_store_size)
    if raw.otlp_endpoint is not None and not re.fullmatch(r"https?://[^\s/]+\S*", raw.otlp_endpoint):
        raise InvalidError("otlp_endpoint: it must be an http or https URL", "write http://HOST:4318")
    kinds, caps = _parse_kinds(raw.kinds)
    selectors = tuple((name, kind.selector) for name, kind in kinds.items() if kind.selector)
    policy = replace(policy, kind_caps=caps, selector=raw.selector, kind_selectors=selectors)
    return Settings(
        kinds=kinds,
        partitions=parse_partitions(raw.partitions, raw.default_partition, raw.gpu_types),
        file_store=raw.file_store,
        file_store_bytes=file_store_bytes,
        max_log_bytes=_parse_log_size(raw.max_log_size),
        keep_logs_ms=_parse_retention("keep_logs", raw.keep_logs),
        keep_jobs_ms=_parse_retention("keep_jobs", raw.keep_jobs),
        keep_actions_ms=_parse_retention("keep_actions", raw.keep_actions),
        share_cache=raw.share_cache,
        submit_from_jobs=raw.submit_from_jobs,
        name=raw.name,
        worker=_worker_settings(raw),
        no_worker=raw.no_worker,
        policy_name=raw.policy,
        policy=replace(policy, strategy=Strategy(raw.placement), pools=pools),
        bound=queue_limits,
        default_limit_ms=limit_ms or None,
        require_time=raw.require_time,
        default_mem_bytes=mem_bytes or None,
        sized_pools=frozenset(name for name, size in raw.site_resource.items() if has_size_unit(size)),
        listen=listen,
        remote_execution=builds,
        advertise=_checked_host("advertise", raw.advertise),
        fleet=raw.fleet,
        local_users=raw.local_users,
        store=raw.store,
        worker_timeout_ms=_parse_timeout("worker_timeout", raw.worker_timeout),
        client_timeout_ms=_parse_timeout("client_timeout", raw.client_timeout),
        keep_events_ms=_parse_timeout("keep_events", raw.keep_events),
        webhook_hosts=_webhook_hosts(raw.webhook_hosts) if raw.webhook_hosts else (),
        introduce=_peer_names(raw.introduce or []),
        introduce_as=_contact(raw.introduce_as) if raw.introduce_as else None,
        smtp=parse_smtp(
            raw.smtp_server,
            raw.smtp_from,
            raw.smtp_security,
            raw.smtp_user,
            raw.smtp_password,
            raw.smtp_ca_file,
        ),
        otlp_endpoint=raw.otlp_endpoint,
    )


def _time_limits(raw: _RawSettings) -> tuple[tuple[str, int], ...]:
    found = {
        name: parse_time_limit(name, value)
        for name in TIME_LIMITS
        if (value := getattr(raw, name)) is not None
    }
    return tuple(pair for pair in found.items() if pair[1] < NEVER)


def _is_none(value: Quantity) -> bool:
    return str(value).strip().lower() in ("none", "unlimited")


def parse_time_limit(name: str, value: Quantity) -> int:
    """Parses the value of one of `TIME_LIMITS`. The word `none` gives NEVER."""
    with error_context(name):
        limit_ms = NEVER if _is_none(value) else parse_duration(value)
        if not limit_ms and name != MAX_GRACE:
            raise InvalidError("must be more than 0", "write none for no limit")
    return limit_ms


def _webhook_hosts(given: str | list[str]) -> tuple[str, ...]:
    from dibs.model.monitoring import webhook_urls

    with error_context("webhook_hosts"):
        return webhook_urls.parse_hosts(given)


def _peer_names(given: str | list[str]) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(map(str.strip, given.split(",") if isinstance(given, str) else given)))
    if len(names) > limits.INTRODUCTIONS:
        raise InvalidError(f"introduce: more than {limits.INTRODUCTIONS} peers")
    for name in names:
        check_name("introduce", name)
    return names


def _contact(text: str) -> str:
    if len(text) > limits.NAME_CHARS or not text.isprintable():
        raise InvalidError(f"introduce_as: it must be one line of up to {limits.NAME_CHARS} characters")
    return text


def _parse_log_size(value: Quantity | None) -> int | None:
    with error_context("max_log_size"):
        size_bytes = 0 if value is None or _is_none(value) else parse_size(value or 0)
        if 0 < size_bytes < limits.LEAST_LOG_BYTES:
            raise InvalidError("must be at least 1KiB", "write none for no limit")
    return size_bytes or None


def _parse_retention(setting: str, value: Quantity | None) -> int | None:
    """Parses how long to keep something. Zero is refused, since it could mean no time or no limit."""
    return None if value is None or _is_none(value) else _parse_timeout(setting, value)


def _parse_kinds(tables: Mapping[str, Mapping[str, Any]]) -> tuple[dict[str, JobKind], Amounts]:
    kinds, caps = {}, []
    for name, table in tables.items():
        check_name("kinds", name)
        with error_context(f"kinds.{name}"):
            table = {key.replace("-", "_"): value for key, value in table.items()}
            table |= {key: [table[key]] for key in ("require", "prefer") if isinstance(table.get(key), str)}
            raw = convert(table, _RawKind)
            parse_shape(raw)
            parse_shape((of_step := step_needs(raw)) or Needs(), flag_prefix="--prepare-")
            with error_context("priority"):
                most = limits.PRIORITY
                priority = None if raw.priority is None else parse_int(raw.priority, -most, most)
            if raw.max_per_worker is not None:
                with error_context("max_per_worker"):
                    caps.append((KIND + name, parse_int(raw.max_per_worker, 1)))
        kinds[name] = JobKind(raw, priority, raw.max_per_worker is not None, of_step, raw.selector)
    return kinds, tuple(caps)


def parse_setup(given: Mapping[str, Any]) -> WorkerSettings:
    raw = convert(given, _RawWorkerSettings)
    return replace(_worker_settings(raw), name=raw.name or "")


def _worker_settings(raw: _RawWorkerSettings) -> WorkerSettings:
    if raw.name is not None:
        check_name("name", raw.name)
    labels = {
        key: str(value).lower() if isinstance(value, bool) else str(value) for key, value in raw.label.items()
    }
    with error_context("label"):
        check_labels(labels)
    if raw.no_isolation and not raw.shared:
        raise InvalidError("--no-isolation works only with --shared")
    with error_context("prepare_slots"):
        slots = parse_int(raw.prepare_slots, 1, 1024)
    with error_context("cache_size"):
        cache_bytes = parse_size(raw.cache_size)
    accept = raw.accept.split(",") if isinstance(raw.accept, str) else raw.accept
    kinds = None if accept is None else tuple(kind.strip() for kind in accept)
    for kind in kinds or ():
        check_name("accept", kind)
    address = _checked_host("address", raw.address)
    if (engine := raw.container_engine) not in (None, *CONTAINER_ENGINES):
        raise InvalidError(f"container_engine: {quote_short(engine)} is neither podman nor docker")
    isolation = not raw.no_isolation
    return WorkerSettings(
        _worker_size(raw),
        labels,
        raw.shared,
        isolation,
        address,
        slots,
        kinds,
        cache_bytes,
        container_engine=engine,
        enforce=raw.enforce,
        pause_gpus=raw.pause_gpus,
    )


def _checked_host(setting: str, host: str | None) -> str | None:
    if host is not None and not re.fullmatch(
        r"[\w.-]{1,253}|[0-9A-Fa-f.]*(:[0-9A-Fa-f.]*){2,7}", host, re.ASCII
    ):
        raise InvalidError(
            f"{setting}: {quote_short(host)} is not a host's name or IP address", "leave out any port"
        )
    return host


def _parse_timeout(setting: str, value: Quantity) -> int:
    with error_context(setting):
        if (timeout_ms := parse_duration(value)) < SECOND:
            raise InvalidError("must be at least 1s")
    return timeout_ms


def is_postgresql(location: str) -> bool:
    return location.startswith(("postgresql://", "postgres://"))


def check_name(setting: str, name: str) -> None:
    """Checks the form of a name. Only a GPU's id may have a slash, since the others appear in URL paths."""
    if not re.fullmatch(r"\w[\w.@:/$-]{0,63}", name) or ("/" in name and setting != "gpu_ids"):
        raise InvalidError(
            f"{setting}: {quote_short(name)} cannot be used", "use up to 64 letters, digits, _ . and -"
        )


def _worker_size(raw: _RawWorkerSettings) -> Size:
    amounts = parse_amounts(Needs(cpu=raw.cpu, mem=raw.mem, disk=raw.disk, resource=raw.resource).given())
    if amounts.get(CPU) == 0:
        raise InvalidError(
            "cpu: must be more than 0", "use --no-worker for a server that runs nothing itself"
        )
    ids = None
    if raw.gpu_ids is not None:
        listed = raw.gpu_ids if isinstance(raw.gpu_ids, list) else str(raw.gpu_ids).split(",")
        ids = [text for one in listed if (text := str(one).strip())]
        for one in ids:
            check_name("gpu_ids", one)
        if len(set(ids)) < len(ids):
            raise InvalidError("gpu_ids: a GPU is named twice")
    with error_context("swap"):
        swap_bytes = None if raw.swap is None else parse_size(raw.swap)
    with error_context("gpu_mem"):
        return Size(amounts, ids, parse_size(raw.gpu_mem or 0) or None, swap_bytes)

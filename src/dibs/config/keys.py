"""Classifies the keys of `config.toml`: which need a restart, which are secret, and where each value is from.

A key is *reloadable* unless `NEEDS_RESTART` lists it: `dibs server reload` applies it to a running server.
The code that uses a reloadable setting must read it from `commit_loop.settings` each time, and keep no copy.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from msgspec import Struct, to_builtins

from dibs.config.settings import DEFAULTS, WORKER_KEYS
from dibs.model.policy import POLICIES

Table = dict[str, Any]
Source = Literal["flag", "file", "default"]

NEEDS_RESTART = frozenset(
    (
        *WORKER_KEYS,
        *("no_worker", "listen", "advertise", "fleet", "local_users", "store", "worker_timeout"),
        *("providers", "file_store", "otlp_endpoint", "remote_execution"),
    )
)
"""The keys that a server reads only when it starts."""
MERGED_TABLES = ("resource", "site_resource", "label")
"""The tables whose entries flags override one by one. A flag replaces any other key's whole value."""

_HIDDEN = "***"
_SECRET_KEY = re.compile(r"(?!label\.|resource\.|site_resource\.).*(password|secret|token)")
_SECRET_IN_QUERY = re.compile(r"([?&]\w*(?:password|secret|token|key)=)[^&]*", re.I)
_SECRET_BEFORE_HOST = re.compile(r"(://[^:/@]*:).*(?=@)", re.S)


class SettingView(Struct):
    """One setting's value and its source. An entry of a table has a dotted key, such as `label.rack`."""

    key: str
    value: Any
    source: Source
    needs_restart: bool
    file_value: Any
    """The value that `config.toml` has at present, if any."""
    pending: bool
    """Whether the next reload, or the next restart if the key needs one, will change the value."""


def merged(config: Table, flags: Table) -> Table:
    """Returns the keys of the file, overridden by the flags."""
    return config | flags | {key: config.get(key, {}) | flags.get(key, {}) for key in MERGED_TABLES}


def reloaded(running: Table, config: Table) -> Table:
    """Returns the keys that apply after a reload: those of `config`, except any that need a restart."""
    kept = {key: value for key, value in running.items() if key in NEEDS_RESTART}
    return {key: value for key, value in config.items() if key not in NEEDS_RESTART} | kept


def needs_restart(dotted_key: str) -> bool:
    return dotted_key.partition(".")[0] in NEEDS_RESTART


def describe(flags: Table, running: Table, config: Table) -> list[SettingView]:
    """Lists every setting. `running` has the file's keys that are in use, and `config` those on the disk."""
    now, later = _values(running, flags), _values(config, flags)
    from_flags, in_use, on_disk = (dict(_flatten(table)) for table in (flags, running, config))
    order = {key: position for position, key in enumerate(DEFAULTS)}
    tables_with_entries = {key.partition(".")[0] for key in now | later if "." in key}
    return [
        SettingView(
            key,
            without_secrets(key, now.get(key)),
            "flag" if key in from_flags else "file" if key in in_use else "default",
            needs_restart(key),
            without_secrets(key, on_disk.get(key)),
            now.get(key) != later.get(key),
        )
        for key in sorted(now | later, key=lambda key: order[key.partition(".")[0]])
        if key not in tables_with_entries
    ]


def changed(flags: Table, before: Table, after: Table) -> Table:
    """Returns the dotted keys whose values differ between two versions of the file, with the new values."""
    return {one.key: one.value for one in describe(flags, after, before) if one.pending}


def without_secrets(key: str, value: Any) -> Any:
    """Returns a value with any password replaced by asterisks."""
    if value is not None and _SECRET_KEY.fullmatch(key):
        return _HIDDEN
    if isinstance(value, str) and "://" in value:
        return _SECRET_BEFORE_HOST.sub(rf"\1{_HIDDEN}", _SECRET_IN_QUERY.sub(rf"\1{_HIDDEN}", value))
    return value


def _values(config: Table, flags: Table) -> Table:
    given = dict(_flatten(merged(config, flags)))
    defaults = {key: None if isinstance(one, dict | Struct) else one for key, one in DEFAULTS.items()}
    defaults["earmarks"] = POLICIES[given.get("policy", DEFAULTS["policy"])].earmarks
    values: Table = to_builtins(defaults | given)
    return values


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict) and (value or not prefix):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value

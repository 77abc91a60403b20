"""Reads `config.toml`, and overrides its keys with the flags of the last `dibs server start`."""

import os
import tomllib
from typing import Any

from msgspec import DecodeError, Struct, field, json

from dibs.config.providers import with_providers
from dibs.config.settings import Settings, parse_settings
from dibs.model import limits
from dibs.model.errors import InvalidError, error_context
from dibs.system.home import Home, save
from dibs.system.text_files import read_bytes, read_text

TABLES = ("resource", "site_resource", "label")
_PREREQUISITE_FLAGS = ("listen", "shared")
"""Flags that keys of the file may depend on: `fleet` needs `listen`, and `no_isolation` needs `shared`."""


class LastStart(Struct):
    """What the last `dibs server start` was given, saved so that a restart uses the same."""

    flags: dict[str, Any] = field(default_factory=dict)
    visible_devices: str | None = None
    """The saved CUDA_VISIBLE_DEVICES, so that the GPUs do not depend on which shell restarts the server."""


def last_start(home: Home) -> LastStart | None:
    if not os.path.exists(home.flags):
        return None
    try:
        return json.decode(read_bytes(home.flags, limits.JOB_FILE_BYTES), type=LastStart)
    except DecodeError as error:
        raise InvalidError(f"{home.flags} is damaged: {error}", "dibs server start writes it anew") from None


def remember(home: Home, start: LastStart) -> None:
    save(home.flags, json.encode(start))


def last_settings(home: Home) -> Settings:
    return settings(home, (last_start(home) or LastStart()).flags)


def settings(home: Home, flags: dict[str, Any]) -> Settings:
    config: dict[str, Any] = {}
    if os.path.exists(home.config):
        text = read_text(home.config, limits.JOB_FILE_BYTES, has_flag=False)
        with error_context(home.config):
            try:
                config = {key.replace("-", "_"): value for key, value in tomllib.loads(text).items()}
            except (ValueError, RecursionError) as error:
                raise InvalidError(f"not valid TOML: {error}") from None
            parse_settings({key: flags[key] for key in _PREREQUISITE_FLAGS if key in flags} | config)
    tables = {key: config.get(key, {}) | flags.get(key, {}) for key in TABLES}
    parsed = parse_settings(config | flags | tables)
    with error_context(home.config):
        return with_providers(parsed, config.get("providers", {}))

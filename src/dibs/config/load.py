"""Reads `config.toml`, and overrides its keys with the flags of the last `dibs server start`."""

import logging
import os
import tomllib
from contextlib import suppress
from datetime import time
from typing import Any

from msgspec import DecodeError, Struct, field, json

from dibs.config.keys import Table, merged, without_secrets
from dibs.config.providers import with_providers
from dibs.config.settings import Settings, parse_settings
from dibs.model import limits
from dibs.model.access.tokens import join_address
from dibs.model.errors import InvalidError, error_context
from dibs.model.text.validation import syntax_hint
from dibs.system.home import Home, read_saved, save
from dibs.system.text_files import read_bytes, read_text

log = logging.getLogger(__name__)

_PREREQUISITE_FLAGS = ("listen", "shared")
"""Flags that keys of the file may depend on: `fleet` needs `listen`, and `no_isolation` needs `shared`."""


class LastStart(Struct):
    """What the last `dibs server start` was given, saved so that a restart uses the same."""

    flags: dict[str, Any] = field(default_factory=dict)
    visible_devices: str | None = None
    """The saved CUDA_VISIBLE_DEVICES, so that the GPUs do not depend on which shell restarts the server."""
    config: dict[str, Any] | None = None
    """The keys of `config.toml` that the server last used, which were valid. dibs 0.1.0 did not save them."""


def last_start(home: Home) -> LastStart | None:
    if not os.path.exists(home.flags):
        return None
    try:
        return json.decode(read_bytes(home.flags, limits.JOB_FILE_BYTES), type=LastStart)
    except DecodeError as error:
        raise InvalidError(f"{home.flags} is damaged: {error}", "dibs server start writes it anew") from None


def remember(home: Home, start: LastStart) -> None:
    if read_saved(home.flags) != (encoded := json.encode(start)):
        save(home.flags, encoded)


def last_settings(home: Home) -> Settings:
    return settings(home, (last_start(home) or LastStart()).flags)


def settings(home: Home, flags: Table) -> Settings:
    return from_config(read_config(home.config), flags, home.config)


def for_start(home: Home, start: LastStart, unattended: bool) -> tuple[Table, Settings]:
    """Returns the file's keys and the settings for a server that is starting, and logs what it loses.

    If the file has an error, an `unattended` start uses the keys that the server last used, so that a typo
    does not keep a site down after a reboot.
    """
    try:
        new = from_config(config := read_config(home.config), start.flags, home.config)
    except InvalidError as error:
        if not unattended or start.config is None:
            raise
        new = from_config(config := start.config, start.flags)
        log.error("starting with the last settings that worked, because of an error in %s", error)
    with suppress(InvalidError):
        if (last := last_start(home)) and last.config is not None:
            for loss in site_losses(from_config(last.config, last.flags), new):
                log.warning("this start %s", loss)
    return config, new


def read_config_text(path: str) -> str:
    return read_text(path, limits.JOB_FILE_BYTES, has_flag=False) if os.path.exists(path) else ""


def read_config(path: str) -> Table:
    """Returns the keys of a file, unchecked. A file that does not exist has none."""
    text = read_config_text(path)
    with error_context(path):
        return parse_config(text)


def parse_config(text: str) -> Table:
    try:
        return {key.replace("-", "_"): _clocks_as_text(value) for key, value in tomllib.loads(text).items()}
    except (ValueError, RecursionError) as error:
        raise InvalidError(f"not valid TOML: {error}", syntax_hint(text, str(error))) from None


def _clocks_as_text(value: Any) -> Any:
    """To TOML, a duration such as `01:30:00` that has no quotes is a time of day."""
    if isinstance(value, dict):
        return {key: _clocks_as_text(inner) for key, inner in value.items()}
    return value.isoformat() if isinstance(value, time) else value


def from_config(config: Table, flags: Table, path: str = "") -> Settings:
    """Checks a file's keys, even those that flags override, and returns the settings. Errors name `path`."""
    if config:
        with error_context(path):
            parse_settings({key: flags[key] for key in _PREREQUISITE_FLAGS if key in flags} | config)
    parsed = parse_settings(merged(config, flags))
    with error_context(path):
        return with_providers(parsed, config.get("providers", {}))


def site_losses(old: Settings, new: Settings) -> list[str]:
    """Describes what a site loses if its server changes from `old` to `new`, as in "this start ..."."""
    losses = []
    if old.fleet and not new.fleet:
        losses.append("takes the fleet offline: without --fleet, no other machine's worker can connect")
    if old.listen and not new.listen:
        losses.append("shuts out everyone who uses a token: without --listen, nothing listens on TCP")
    elif old.listen and new.listen and _moves(old.listen, new.listen):
        losses.append(
            f"moves the server from {join_address(*old.listen)} to {join_address(*new.listen)}, "
            "where the workers and users that have its old address may not find it"
        )
    if old.remote_execution and not new.remote_execution:
        losses.append("stops serving builds: without --remote-execution, Bazel cannot connect")
    if old.local_users and not new.local_users:
        losses.append("shuts out this machine's other accounts: without --local-users, they need a token")
    if without_secrets("store", old.store) != without_secrets("store", new.store):
        losses.append(
            "uses another database, which may lack the site's jobs and tokens"
            + ("" if old.store else "; dibs server move copies them to PostgreSQL")
        )
    if old.file_store != new.file_store:
        losses.append("uses another file store, which may lack the inputs and outputs of the site's jobs")
    return losses


def _moves(old: tuple[str, int], new: tuple[str, int]) -> bool:
    """Whether clients of the old address may be cut off. Port 0 keeps the port that the server last had."""
    return new[0] not in (old[0], "0.0.0.0", "::") or new[1] not in (old[1], 0)

"""Changes one key of `config.toml`, and keeps the file's comments and layout."""

import fcntl
import os
import re
import shutil
import tomllib
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import InlineTable

from dibs.config import keys, load
from dibs.config.keys import Table
from dibs.config.settings import DEFAULTS
from dibs.model import limits
from dibs.model.errors import InvalidError, check_keys, error_context
from dibs.model.text.escaping import quote_short
from dibs.system.home import Home, open_private, read_saved, save

_READ_AS_TOML = re.compile(r"true|false|0|-?[1-9][0-9]{0,17}|[\[{\"'].*", re.S)
"""Any other value stays text, so that `1.10` is not stored as `1.1`, nor `010` refused."""


def parse_key(text: str) -> list[str]:
    """Splits a dotted key. As in the file, dashes may stand for underscores, except in a user's own names."""
    if len(text) > limits.NAME_CHARS or not text.isprintable():
        raise InvalidError(f"{quote_short(text)} cannot be a key", "dibs config show lists the keys")
    first, dot, rest = text.partition(".")
    first = first.replace("-", "_")
    path = [first, *([rest] if first in keys.MERGED_TABLES else rest.split("."))] if dot else [first]
    if not all(path):
        raise InvalidError(f"{quote_short(text)} cannot be a key", "write it as in kinds.seal.mem")
    return [name.replace("-", "_") if depth == 2 else name for depth, name in enumerate(path)]


def change(home: Home, path: list[str], value: str | None, check: Callable[[Table], object]) -> None:
    """Sets a key, or removes it if `value` is None. The file changes only if `check` accepts the result."""
    if value is not None:
        check_keys(path[:1], DEFAULTS)
        if len(value) > limits.SETTING_CHARS:
            raise InvalidError(f"the value is longer than {limits.SETTING_CHARS:,} characters")
        if re.search("[\0\ud800-\udfff]", value):
            raise InvalidError("the value holds a NUL character, or bytes that are not UTF-8")
    home.create()
    with open(f"{home.config}.lock", "w", opener=open_private) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        before = load.read_config_text(home.config)
        with error_context(home.config):
            config = load.parse_config(before)
        errors = []
        for reading in [None] if value is None else _readings(value):
            try:
                check(load.parse_config(after := _edited(before, path, reading)))
            except InvalidError as error:
                errors.append(error)
            else:
                if after != before:
                    _replace(home.config, after)
                return
        try:
            check(config)
        except InvalidError as error:
            if error.message == errors[0].message:  # The error was in the file already.
                raise InvalidError(f"{home.config}: {error.message}", error.hint) from None
        raise errors[0]


def _readings(value: str) -> list[Any]:
    """Returns what a typed value may mean. `8` is a number for `cpu`, but text for `name`."""
    if _READ_AS_TOML.fullmatch(value):
        with suppress(ValueError, RecursionError):
            if len(tomllib.loads(f"value = {value}")) == 1:
                as_toml = tomlkit.parse(f"value = {value}\n").item("value")
                return [as_toml] if value[0] in "[{\"'" else [as_toml, value]
    return [value]


def _edited(text: str, path: list[str], value: Any) -> str:
    try:
        # After a last line with a dotted key and no line break, tomlkit would continue that line.
        document = tomlkit.parse(text + "\n" * (not text.endswith("\n") and bool(text)))
        _put(document, path, 0, value)
    except (TOMLKitError, ValueError) as error:
        raise InvalidError(f"{'.'.join(path)} cannot be changed: {error}", "edit the file by hand") from None
    return tomlkit.dumps(document)


def _put(table: MutableMapping[str, Any], path: list[str], depth: int, value: Any) -> None:
    """Sets or removes the key `path[depth:]` in a table, under the spelling that the file already has."""
    name = path[depth]
    spellings = [key for key in table if (key if depth == 1 else key.replace("-", "_")) == name]
    name = spellings[-1] if spellings else name
    if value is None and not spellings:
        check_keys(path[:1], DEFAULTS)
    elif depth < len(path) - 1:
        if not spellings:
            inline = isinstance(table, InlineTable)
            table[name] = tomlkit.inline_table() if inline else tomlkit.table(depth < len(path) - 2)
        if not isinstance(table[name], MutableMapping):
            raise InvalidError(f"{'.'.join(path[: depth + 1])} is not a table, so it has no keys")
        _put(table[name], path, depth + 1, value)
    elif value is None:
        for spelling in spellings:
            del table[spelling]
    else:
        table[name] = value


def _replace(path: str, text: str) -> None:
    """Saves the file atomically. A symbolic link, the permissions and Windows line endings are kept."""
    target, old = os.path.realpath(path), read_saved(path)
    content = (text.replace("\n", "\r\n") if old and b"\r\n" in old else text).encode()
    if len(content) > limits.JOB_FILE_BYTES:
        raise InvalidError(f"{path} would be larger than {limits.JOB_FILE_BYTES >> 20} MiB")
    try:
        save(draft := f"{target}.draft", content)
        if old is not None:
            shutil.copymode(target, draft)
        os.replace(draft, target)
    except OSError as error:
        raise InvalidError(f"cannot write {target}: {error.strerror}") from None

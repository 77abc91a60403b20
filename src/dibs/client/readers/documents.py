"""Reads a TOML, YAML or JSON file into plain tables, within limits."""

import json
import os
import re
import tomllib
from collections.abc import Callable, Iterable
from typing import Any

import yaml

from dibs.model import limits
from dibs.model.errors import InvalidError, error_context
from dibs.model.text.escaping import quote_short
from dibs.system.text_files import read_text

_TOO_DEEP = f"it is nested more than {limits.NESTING} deep"


def read(path: str) -> Any:
    parse = _PARSERS.get(os.path.splitext(path)[1].lower())
    if parse is None:
        raise InvalidError(
            f"cannot tell the format of {path}", "its name must end in .toml, .yaml, .yml or .json"
        )
    text = read_text(path, limits.JOB_FILE_BYTES)
    with error_context(path):
        try:
            document = parse(text.replace("\r\n", "\n").replace("\r", "\n"))
        except RecursionError:
            raise InvalidError(_TOO_DEEP) from None
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise InvalidError(f"line {line}: {error.problem}") from None
        except (ValueError, yaml.YAMLError) as error:
            raise InvalidError(str(error)[:300]) from None
        _check_depth(document)
    return document


def _check_depth(value: Any, depth: int = 0) -> None:
    if depth > limits.NESTING:
        raise InvalidError(_TOO_DEEP)
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check_depth(inner, depth + 1)


def _table(entries: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in entries:
        if key in table:
            raise InvalidError(f"the key {quote_short(key)} appears twice")
        table[key] = value
    return table


def _toml(text: str) -> Any:
    # tomllib takes time by the square of a dotted key's length.
    if re.search(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:\\.|[^"\n])*+"|'[^'\n]*+')[ \t]*+){100}""", text):
        raise InvalidError(_TOO_DEEP)
    return tomllib.loads(text)


class _Yaml:
    """Builds tables from the parser's events, and keeps each scalar as the text that was written.

    YAML's own types would turn `01:30:00` into 5400, `no` into false and `1.10` into 1.1.
    """

    def __init__(self, text: str) -> None:
        self._events = yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._weight = 0
        """Values so far, as if every alias were written out. A long text counts for more."""

    def document(self) -> Any:
        documents = [
            self._value(next(self._events), 0)
            for event in self._events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
        if len(documents := [document for document in documents if document is not None]) > 1:
            raise InvalidError("it holds more than one YAML document")
        return documents[0] if documents else None

    def _value(self, event: Any, depth: int) -> Any:
        line, before = event.start_mark.line + 1, self._weight
        value: Any
        if depth > limits.NESTING:
            raise InvalidError(f"line {line}: {_TOO_DEEP}")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise InvalidError(f"line {line}: the alias *{event.anchor} names nothing that is complete")
            value, weight = self._anchors[event.anchor]
            self._add(weight, line)
            return value
        if isinstance(event, yaml.ScalarEvent):
            self._add(1 + len(event.value) // 100, line)
            value = None if not event.style and event.value in ("", "~", "null") else event.value
        else:
            self._add(1, line)
            inner = []
            while not isinstance(following := next(self._events), yaml.CollectionEndEvent):
                inner.append(self._value(following, depth + 1))
            with error_context(f"line {line}"):
                value = self._mapping(inner) if isinstance(event, yaml.MappingStartEvent) else inner
        if event.anchor:
            self._anchors[event.anchor] = (value, self._weight - before)
        return value

    def _add(self, weight: int, line: int) -> None:
        self._weight += weight
        if self._weight > limits.YAML_VALUES:
            raise InvalidError(
                f"line {line}: with its aliases written out it has over {limits.YAML_VALUES:,} values"
            )

    def _mapping(self, inner: list[Any]) -> dict[str, Any]:
        if not all(isinstance(key, str) for key in inner[::2]):
            raise InvalidError("a key is not text", "put quotes around a value that begins with a brace")
        table = _table(zip(inner[::2], inner[1::2], strict=True))
        bases = table.pop("<<", [])
        for base in bases if isinstance(bases, list) else [bases]:
            if not isinstance(base, dict):
                raise InvalidError("<< can merge only tables")
            table = base | table
        return table


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".toml": _toml,
    ".json": lambda text: json.loads(text, object_pairs_hook=_table, parse_constant=str),
    ".yaml": lambda text: _Yaml(text).document(),
    ".yml": lambda text: _Yaml(text).document(),
}

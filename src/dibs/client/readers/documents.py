"""Reads a TOML, YAML or JSON file into plain tables, and refuses one that is too large or too deep.

Numbers, dates and times keep their spelling, since they may be the arguments of a command.
"""

import json
import os
import re
import tomllib
from collections.abc import Callable, Iterable
from typing import Any

import yaml
from yaml.composer import Composer

from dibs.client.options import WrittenNumber
from dibs.model import limits
from dibs.model.errors import InvalidError, error_context
from dibs.model.text.escaping import quote_short
from dibs.model.text.validation import syntax_hint
from dibs.system.text_files import read_text

_TOO_DEEP = f"the file is nested more than {limits.NESTING} deep"
_RESPELT_BY_TOMLLIB = re.compile(r"[=,\[\n][ \t]*+(?:\+[0-9]|0[xob]|-?[0-9]++_|[0-9]{4}-[0-9]{2}-|[0-9]{2}:)")
"""Finds what may be a date, a time, or an integer such as `1_000` or `0o755`."""


def read(path: str, encoding: str | None = None) -> Any:
    """Parses the file in the format that its extension names."""
    parse = _PARSERS.get(os.path.splitext(path)[1].lower())
    if parse is None:
        raise InvalidError(
            f"cannot tell the format of {path}", "its name must end in .toml, .yaml, .yml or .json"
        )
    text = read_text(path, limits.JOB_FILE_BYTES, encoding)
    with error_context(path):
        if not text.strip():
            raise InvalidError("the file is empty")
        try:
            document = parse(text)
        except RecursionError:
            raise InvalidError(_TOO_DEEP) from None
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            message = f"line {line}: {error.problem}"
            raise InvalidError(message, syntax_hint(text, message)) from None
        except (ValueError, yaml.YAMLError) as error:
            raise InvalidError(str(error)[:300], syntax_hint(text, str(error))) from None
        _check_depth(document)
    return document


def _check_depth(value: Any, depth: int = 0) -> None:
    if depth > limits.NESTING:
        raise InvalidError(_TOO_DEEP)
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check_depth(inner, depth + 1)


def unique_table(entries: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in entries:
        if key in table:
            raise InvalidError(f"the key {quote_short(key)} appears twice")
        table[key] = value
    return table


def _toml(text: str) -> Any:
    # The time that tomllib takes grows with the square of a dotted key's length.
    if re.search(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:\\.|[^"\n])*+"|'[^'\n]*+')[ \t]*+){100}""", text):
        raise InvalidError(_TOO_DEEP)
    document = tomllib.loads(text, parse_float=_written)
    if not _RESPELT_BY_TOMLLIB.search(text):
        return document
    import tomlkit  # It keeps every spelling, but is many times as slow.

    return _as_written(tomlkit.parse(text))


def _written(spelling: str, number: float | None = None) -> WrittenNumber:
    written = WrittenNumber(spelling)
    written.number = float(spelling) if number is None else number
    return written


def _as_written(item: Any) -> Any:
    """Turns tomlkit's items into plain values, with each date and time as text."""
    if isinstance(item, dict):
        return {str(key): _as_written(inner) for key, inner in item.items()}
    if isinstance(item, list):
        return [_as_written(inner) for inner in item]
    if isinstance(value := item if isinstance(item, bool) else item.unwrap(), str | bool):
        return value
    return _written(item.as_string(), value) if isinstance(value, int | float) else item.as_string()


# libyaml's parser is many times as fast as PyYAML's own, and takes tabs between words. Its composer would
# overflow the C stack on a deeply nested file, where PyYAML's own raises RecursionError.
_LOADER_BASES: Any = (Composer, yaml.CBaseLoader) if yaml.__with_libyaml__ else (yaml.BaseLoader,)


class _YamlLoader(*_LOADER_BASES):  # type: ignore[misc]
    """A `BaseLoader` that lets an anchor be defined again, as the YAML specification does."""

    def __init__(self, text: str) -> None:
        _LOADER_BASES[-1].__init__(self, text)
        self.anchors: dict[str, yaml.Node] = {}

    def compose_node(self, parent: yaml.Node | None, index: object) -> Any:
        if not isinstance(event := self.peek_event(), yaml.AliasEvent):
            self.anchors.pop(event.anchor, None)
        return super().compose_node(parent, index)


class _YamlTables:
    """Builds tables from YAML's nodes, and keeps each scalar as the text that was written.

    YAML's own types would turn `01:30:00` into 5400, `no` into false and `1.10` into 1.1.
    """

    def __init__(self) -> None:
        self._built: dict[yaml.Node, tuple[Any, int] | None] = {}
        """Each node's value and size, or None while it is being built. An alias is its anchor's node."""
        self._size = 0
        """The number of values so far, as if every alias were written out. A long text counts for more."""

    def build(self, node: yaml.Node, depth: int = 0) -> Any:
        line, before = node.start_mark.line + 1, self._size
        if depth > limits.NESTING:
            raise InvalidError(f"line {line}: {_TOO_DEEP}")
        if node in self._built:
            if (built := self._built[node]) is None:
                raise InvalidError(f"line {line}: this anchor's value holds an alias to itself")
            self._count(built[1], line)
            return built[0]
        self._built[node] = None
        self._count(1 + (len(node.value) // 100 if isinstance(node, yaml.ScalarNode) else 0), line)
        value: Any
        if isinstance(node, yaml.ScalarNode):
            value = None if not node.style and node.value in ("", "~", "null") else node.value
        elif isinstance(node, yaml.SequenceNode):
            value = [self.build(inner, depth + 1) for inner in node.value]
        else:
            entries = [(self.build(key, depth + 1), self.build(one, depth + 1)) for key, one in node.value]
            with error_context(f"line {line}"):
                value = _merged_table(entries)
        self._built[node] = (value, self._size - before)
        return value

    def _count(self, size: int, line: int) -> None:
        self._size += size
        if self._size > limits.YAML_VALUES:
            raise InvalidError(
                f"line {line}: with its aliases written out, the file has over {limits.YAML_VALUES:,} values"
            )


def _merged_table(entries: list[tuple[Any, Any]]) -> dict[str, Any]:
    """Builds a YAML table, laid over the tables that its `<<` key names."""
    if not all(isinstance(key, str) for key, _ in entries):
        raise InvalidError("a key is not text", "put quotes around a value that begins with a brace")
    table = unique_table(entries)
    bases = table.pop("<<", [])
    for base in bases if isinstance(bases, list) else [bases]:
        if not isinstance(base, dict):
            raise InvalidError("<< can merge only tables")
        table = base | table
    return table


def _yaml(text: str) -> Any:
    # A stray `---` at either end of a file makes an empty document, which does no harm.
    tables = _YamlTables()
    documents = [tables.build(node) for node in yaml.compose_all(text, _YamlLoader)]
    if len(documents := [document for document in documents if document is not None]) > 1:
        raise InvalidError("the file holds more than one YAML document")
    return documents[0] if documents else None


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".toml": _toml,
    ".json": lambda text: json.loads(
        text, object_pairs_hook=unique_table, parse_constant=str, parse_float=_written
    ),
    ".yaml": _yaml,
    ".yml": _yaml,
}

"""Converts a table that a user wrote into a struct, with errors in plain words."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from dibs.model.errors import InvalidError, check_keys

S = TypeVar("S", bound=msgspec.Struct)

_PLAIN_WORDS = {
    "str": "text",
    "int": "a number",
    "float": "a number",
    "bool": "true or false",
    "array": "a list",
    "object": "a table",
    "null": "nothing",
}


def convert(table: Mapping[str, Any], kind: type[S]) -> S:
    check_keys(table, kind.__struct_fields__)
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        raise InvalidError(in_plain_words(str(error))) from None


def in_plain_words(message: str) -> str:
    """Rewords a validation error of msgspec, to give for example `mem: expected text, not a list`."""
    message, _, place = message.partition(" - at `$")
    if match := re.fullmatch(r"Expected `(.*)`, got `(.*)`", message):
        wanted = dict.fromkeys(
            _PLAIN_WORDS.get(kind, kind) for kind in match[1].split(" | ") if kind != "null"
        )
        message = f"expected {' or '.join(wanted)}, not {_PLAIN_WORDS.get(match[2], f'a {match[2]}')}"
    message = re.sub("^Object missing required field `(.*)`", r"\1 is missing", message)
    message = re.sub("^Object contains unknown field `(.{,100}).*`", r"unknown key '\1'", message)
    place = place.strip(".`").replace("[...]", "")
    return f"{place}: {message}" if place else message


def syntax_hint(text: str, message: str) -> str | None:
    """Names the likely cause of a parser's error, from the line that its message names.

    These causes are invisible in an editor, or come from pasting, and the parsers do not name them.
    """
    found, lines = re.search(r"line ([0-9]+)", message), text.split("\n")
    if not found or not 0 < int(found[1]) <= len(lines):
        return None
    line, before = lines[int(found[1]) - 1], "\n".join(lines[: int(found[1]) - 1]).rstrip()
    causes = (
        (line.startswith("```"), "remove the lines of ``` around the text"),
        ("\N{NO-BREAK SPACE}" in line, "that line has a no-break space; type an ordinary one"),
        (re.search("[\u2018\u2019\u201c\u201d]", line), "that line has curly quotes; type straight ones"),
        (line.startswith("\t") and "token" in message, "indent YAML with spaces, not tabs"),
        (line.lstrip().startswith(("//", "/*", "#")), "JSON has no comments, and in TOML they begin with #"),
        (
            (re.match(r"\s*[]}]", line) and before.endswith(",")) or re.search(r",\s*}", line),
            "remove the comma before the closing bracket",
        ),
    )
    return next((hint for applies, hint in causes if applies), None)

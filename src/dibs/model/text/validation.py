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

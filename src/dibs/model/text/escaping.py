"""Keeps users' text intact on its way to a job, and harmless on its way to a terminal."""

import re

from dibs.model.errors import InvalidError

# JSON cannot hold the bytes of a file name that is not UTF-8. No argument can hold NUL, so
# such a byte travels as NUL and two hex digits.
_RAW_BYTE = re.compile("[\udc80-\udcff]")
_ESCAPED_BYTE = re.compile("\0([89a-f][0-9a-f])")
_BARE_NUL = re.compile("\0(?![89a-f][0-9a-f])")
_NO_NUL = "holds a NUL character, which no command can be given"


def pack(text: str) -> str:
    if "\0" in text:
        raise InvalidError(f"{quote_short(text)} {_NO_NUL}")
    return text if text.isascii() else _RAW_BYTE.sub(lambda m: f"\0{ord(m[0]) - 0xDC00:x}", text)


def unpack(text: str) -> str:
    return _ESCAPED_BYTE.sub(lambda m: chr(0xDC00 + int(m[1], 16)), text) if "\0" in text else text


def check_packed(text: str) -> None:
    if "\0" in text and _BARE_NUL.search(text):
        raise InvalidError(f"a value {_NO_NUL}")


def printable(text: str) -> str:
    """Returns the text on one line, with control characters written as escapes."""
    if text.isprintable():
        return text
    text = _RAW_BYTE.sub(lambda m: f"\\x{ord(m[0]) - 0xDC00:x}", unpack(text))
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def chat_safe(text: str) -> str:
    """Returns text in which a chat service finds no mention or disguised link.

    Slack's markup is in angle brackets. Mattermost also acts on a plain `@all` and on `[text](URL)`, which a
    zero-width space breaks up.
    """
    escaped = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return escaped.replace("@", "@\u200b").replace("](", "]\u200b(")


def quote_short(value: object) -> str:
    """Quotes a value for an error message, and cuts it short if it is long."""
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def listed(noun: str, ids: list[int]) -> str:
    """Lists ids as in `jobs 1, 2 and 3`, naming at most five of them."""
    if len(ids) == 1:
        return f"{noun} {ids[0]}"
    shown = [*map(str, ids[:5]), *([f"{len(ids) - 5:,} more"] if len(ids) > 5 else [])]
    return f"{noun}s {', '.join(shown[:-1])} and {shown[-1]}"


def setting_text(value: object) -> str:
    """Formats a setting's value as it would be typed, such as `12h` or `true`."""
    import json

    return value if isinstance(value, str) else "unset" if value is None else json.dumps(value)

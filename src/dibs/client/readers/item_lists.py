"""Reads the list of `--each-line`."""

import os
import re
from itertools import islice

from dibs.model import limits
from dibs.model.errors import InvalidError
from dibs.model.text.escaping import pack
from dibs.system.text_files import BYTES, decode, read_bytes, with_unix_lines

_SAMPLE_LINES = 200


def read_lines(path: str, encoding: str | None = None) -> list[str]:
    """Returns each line that is not blank, without any spaces at its end, or each name from -print0."""
    content = read_bytes(path, limits.LIST_BYTES)
    if encoding in (None, BYTES) and _is_from_print0(content):
        names = content[:-1].split(b"\0")
        if encoding is None and len(names) > 1 and all(len(name) == 1 for name in names):
            raise InvalidError(
                f"{path} could be names of one letter from find -print0, or one line of UTF-16",
                f"give --encoding {BYTES} or --encoding utf-16-le",
            )
        return [pack(name.decode(errors="surrogateescape")) for name in names]
    text = pack(with_unix_lines(decode(content, path, encoding, keep_bytes=_names_files(content))))
    lines = [line.rstrip(" ") for line in text.split("\n") if line.strip()]
    if not lines:
        raise InvalidError(f"{path} has no lines")
    return lines


def _is_from_print0(content: bytes) -> bool:
    """Whether each item ends with a NUL. In UTF-16 and UTF-32, a NUL also follows a line's end or a NUL."""
    return content.endswith(b"\0") and not re.search(rb"\A(?:\0|\xff\xfe|\xfe\xff)|[\r\n\0]\0", content)


def _names_files(content: bytes) -> bool:
    """Whether a line that is not ASCII is, byte for byte, the name of a file, as in the output of `find`.

    A file's name is bytes in no particular encoding. Once converted to UTF-8, it would name no file.
    """
    lines = () if content.isascii() else (line for line in content.splitlines() if not line.isascii())
    return any(map(os.path.lexists, islice(lines, _SAMPLE_LINES)))

"""Reads text files as people really save them."""

import codecs
import re
import sys

from dibs.model.errors import InvalidError, error_context

_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_bytes(path: str, most_bytes: int) -> bytes:
    """The file's content. `-` is standard input."""
    try:
        if path == "-":
            content = sys.stdin.buffer.read(most_bytes + 1)
        else:
            with open(path, "rb") as file:
                content = file.read(most_bytes + 1)
    except (OSError, ValueError) as error:
        raise InvalidError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if len(content) > most_bytes:
        raise InvalidError(f"{path} is larger than {most_bytes >> 20} MiB, the most that dibs reads")
    return content


def decode(content: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32 where the bytes say so, and otherwise Windows-1252."""
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InvalidError("this is a workbook or an archive, not text", "save it as CSV or plain text")
    encoding = next((name for mark, name in _MARKS if content.startswith(mark)), None) or _guess(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InvalidError(f"line {line} is not valid {encoding} text", "save the file as UTF-8") from None
    if "\0" in text:
        raise InvalidError("it holds NUL characters, so it is not text", "save the file as UTF-8")
    # Joined files have marks in the middle, and old DOS programs end a file with Ctrl-Z.
    return text.replace("\ufeff", "").removesuffix("\x1a")


def _guess(content: bytes) -> str:
    sample = content[:4096]
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if max(even, odd) > len(sample) // 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    try:
        content.decode()
    except UnicodeDecodeError:
        # Where some of it is sound UTF-8, the rest is damage and not another encoding.
        return "cp1252" if content.decode(errors="ignore").isascii() else "utf-8"
    return "utf-8"


def read_text(path: str, most_bytes: int) -> str:
    content = read_bytes(path, most_bytes)
    with error_context(path):
        return decode(content)


def split_lines(text: str) -> list[str]:
    return re.split(r"\r\n|\r|\n", text) if "\r" in text else text.split("\n")

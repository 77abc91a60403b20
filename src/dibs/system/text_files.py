"""Turns the bytes of a file that a person wrote into text.

Item lists, sheets, job files, `config.toml`, batch scripts and traces are all decoded here, so they all take
the same encodings and line endings. A file that is not UTF-8 raises a `UnicodeWarning` that names the
encoding in which it was read. The command line prints that warning as a note.
"""

import sys
import warnings

from dibs.model.errors import InvalidError, error_context
from dibs.model.text.escaping import quote_short

BYTES = "bytes"
"""In place of an encoding: bytes that are not UTF-8 reach the job unchanged, as a file's name must."""

_NAMES = {
    "utf_8": "UTF-8",
    "utf_16": "UTF-16",
    "utf_32": "UTF-32",
    "cp1252": "Windows-1252",
    "utf_16_le": "UTF-16-LE",
    "utf_16_be": "UTF-16-BE",
}
_SAVE_AS_UTF8 = "save the file as UTF-8"


def read_bytes(path: str, most_bytes: int) -> bytes:
    """Returns the file's content. The path `-` means standard input."""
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


def read_text(path: str, most_bytes: int, encoding: str | None = None, *, has_flag: bool = True) -> str:
    """Returns the file's text, with Unix line endings. `decode` explains the other arguments."""
    return with_unix_lines(decode(read_bytes(path, most_bytes), path, encoding, has_flag=has_flag))


def with_unix_lines(text: str) -> str:
    """Ends each line with LF, and drops the byte order marks that joining files leaves in the middle."""
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "")


def decode(
    content: bytes, path: str, encoding: str | None = None, *, keep_bytes: bool = False, has_flag: bool = True
) -> str:
    """Decodes a file's content, in `encoding` if the user gave one and otherwise in the one that is detected.

    With `keep_bytes`, only UTF-16 and UTF-32 are converted, and any other content is read as `BYTES`.
    `has_flag` says whether `--encoding` applies to this file, and so whether messages may suggest it.
    """
    way_out = f"{_SAVE_AS_UTF8}, or name its encoding with --encoding" if has_flag else _SAVE_AS_UTF8
    place = "standard input" if path == "-" else path
    with error_context(place):
        if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise InvalidError("this is a workbook or an archive, not text", "save it as CSV or plain text")
        taken = encoding or _detect(content)
        if not encoding and keep_bytes and taken in (None, "cp1252"):
            taken = BYTES
        taken = taken or "utf_8"  # If no encoding fits, decoding as UTF-8 fails and names the line.
        text = _decode_as(content, taken, way_out)
        if not encoding and taken == "cp1252":
            _refuse_if_partly_utf8(content, way_out)
        if "\0" in text:
            raise InvalidError("the file holds NUL characters, so it is not text", way_out)
    if not encoding and taken != "utf_8":
        how = "its bytes are passed on unchanged" if taken == BYTES else f"was read as {_NAMES[taken]}"
        warnings.warn(f"{place} is not UTF-8, and {how}; if that is wrong, {way_out}", UnicodeWarning, 1)
    # Old DOS programs end a file with Ctrl-Z.
    return text.lstrip("\ufeff").removesuffix("\x1a")


def _detect(content: bytes) -> str | None:
    """Asks charset-normalizer for the encoding, and returns None if none of those in `_NAMES` fits.

    The library scores samples of each reading by how much they look like prose. Short lists do not, so with
    its defaults it takes `García` in Windows-1252, and even some ASCII, for Chinese in UTF-16. Given empty
    samples it goes by the byte order mark, and then takes UTF-8 if that fits and Windows-1252 if not.
    """
    if content.isascii() and b"\0" not in content:
        return "utf_8"  # The library would agree, but importing it for `config.toml` would slow a command.
    from charset_normalizer import from_bytes

    best = from_bytes(
        content,
        cp_isolation=["utf_16", "utf_32", *_unmarked_candidates(content[:4096])],
        steps=1,
        chunk_size=0,
        preemptive_behaviour=False,  # A comment such as `coding: latin-1` often outlives a conversion.
    ).best()
    return None if best is None else best.encoding


def _unmarked_candidates(start: bytes) -> list[str]:
    """Returns the encodings that a file may have if it has no byte order mark.

    Almost any bytes are valid UTF-16 in both byte orders, and no setting of the library tells a short file's
    true reading from the others. So UTF-16 is offered only if NULs fill the high bytes, as in Latin text.
    The chardet library has such a rule built in, but skips it for a file of under five characters, and takes
    a short Windows-1252 file that ends with Ctrl-Z for binary data.
    """
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) // 4:
        return ["utf_16_le" if odd > even else "utf_16_be"]
    return ["utf_8", "cp1252"]


def _refuse_if_partly_utf8(content: bytes, way_out: str) -> None:
    """Raises if reading the content as Windows-1252 has garbled part of it, as `é` into `Ã©`."""
    if not content.decode(errors="ignore").isascii():
        _decode_as(content, "utf_8", way_out)  # This fails, and names the first line that is not UTF-8.


def _decode_as(content: bytes, encoding: str, way_out: str) -> str:
    try:
        return content.decode(errors="surrogateescape") if encoding == BYTES else content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InvalidError(f"line {line} is not valid {encoding.replace('_', '-')} text", way_out) from None
    except (LookupError, ValueError):
        raise InvalidError(
            f"--encoding {quote_short(encoding)} is not a text encoding",
            f"give one such as utf-8, utf-16, cp1252, cp1251 or shift-jis, or {BYTES}",
        ) from None

"""Encodes and decodes tokens: single strings that hold a site's addresses, its fingerprint and a secret."""

import re
from binascii import a2b_base64, b2a_base64, crc32
from typing import NamedTuple

from dibs.model.errors import InvalidError
from dibs.model.text.escaping import quote_short

_PREFIX = "dibs1_"
_FINGERPRINT_BYTES, SECRET_BYTES = 32, 24
JOB_TOKEN_VARIABLE = "DIBS_JOB_TOKEN"
UNIX = "unix:"
"""In a job's token, this begins the address of a Unix socket: its quoted path, or @ and an abstract name."""
SITE_NAME = "site.dibs.invalid"
"""The TLS server name for which a server presents the site's own certificate, which the fingerprint pins."""


class ParsedToken(NamedTuple):
    """The contents of a token."""

    fingerprint: bytes
    secret: bytes
    addresses: tuple[str, ...]

    def token(self) -> str:
        body = self.fingerprint + self.secret + ",".join(self.addresses).encode()
        text = b2a_base64(crc32(body).to_bytes(4) + body, newline=False).decode()
        return _PREFIX + text.rstrip("=").replace("+", "-").replace("/", "_")


def parse_token(token: str) -> ParsedToken:
    """Decodes a token, ignoring spaces, line breaks and quotes from a paste. No error repeats the token."""
    text = "".join(token.split()).strip("'\"\ufeff")
    if not text.startswith(_PREFIX):
        raise InvalidError(f"that is not a token: one begins with {_PREFIX}", "dibs token create makes one")
    try:
        data = a2b_base64(text.removeprefix(_PREFIX).replace("-", "+").replace("_", "/") + "==")
    except ValueError:
        data = b""
    body, split = data[4:], _FINGERPRINT_BYTES + SECRET_BYTES
    if len(body) <= split or crc32(body) != int.from_bytes(data[:4]):
        raise InvalidError("that token is damaged or cut short", "copy all of it again")
    addresses = tuple(body[split:].decode(errors="replace").split(","))
    return ParsedToken(body[:_FINGERPRINT_BYTES], body[_FINGERPRINT_BYTES:split], addresses)


def digest(secret: bytes) -> bytes:
    from hashlib import sha256

    return sha256(secret).digest()


def token_id(secret: bytes) -> str:
    return digest(secret)[:6].hex()


def split_address(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9_.-]{0,253})):([0-9]{1,5})", address.strip())
    if not match or int(match[3]) > 65535:
        raise InvalidError(f"{quote_short(address)} is not HOST:PORT", "write 0.0.0.0:7420 or [::1]:7420")
    return match[1] or match[2] or "0.0.0.0", int(match[3])


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

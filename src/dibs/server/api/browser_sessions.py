"""Signs browsers in and out. The server and the relay of `dibs ui` both use this module.

Signing in splits a secret in two: an HttpOnly cookie, and a key that the page keeps and sends in a header. A
browser sends cookies to every port of a host, and with forged requests. Scripts can read the key. So neither
half is accepted alone. The server stores nothing, so a restart signs nobody out.
"""

import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from hashlib import shake_256
from typing import Any

from msgspec import DecodeError, Struct, json

from dibs.model.errors import DibsError, InvalidError, NotAllowedError, to_json

SESSION = "/ui/session"
KEY_HEADER = "dibs-key"
SAFE_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
}
_SIGN_IN_BYTES = 8192
_COOKIE_S = 14 * 86_400


class _SignIn(Struct):
    secret: str


def encoded(headers: Mapping[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode("latin-1")) for name, value in headers.items()]


async def answer(send: Any, status: int, headers: Mapping[str, str], body: bytes = b"") -> None:
    headers = {**SAFE_HEADERS, "cache-control": "no-store", "content-length": str(len(body)), **headers}
    await send({"type": "http.response.start", "status": status, "headers": encoded(headers)})
    await send({"type": "http.response.body", "body": body})


async def send_error(send: Any, error: DibsError, status: int | None = None) -> None:
    """Answers with an error, and closes the connection because the request's body has not been read."""
    headers = {"content-type": "application/json", "connection": "close"}
    if status == 401:
        headers["www-authenticate"] = "Bearer"
    await answer(send, status or error.http_status, headers, json.encode(to_json(error)))


async def read_body(receive: Any, most_bytes: int) -> bytes:
    body = bytearray()
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise InvalidError("the request was cut short")
        body += message.get("body", b"")
        if len(body) > most_bytes:
            raise InvalidError("the request is too large")
        if not message.get("more_body"):
            return bytes(body)


class Visit:
    """The headers of one request that may come from a browser, with the checks for its session."""

    def __init__(self, scope: Any) -> None:
        self.headers: dict[str, str] = {
            name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]
        }
        self.host = self.headers.get("host", "")
        self._method = scope["method"]
        self._secure = scope["scheme"] == "https"
        self._origin = f"{scope['scheme']}://{self.host}"
        self._cookie = f"{'__Host-' * self._secure}dibs-{shake_256(self.host.encode()).hexdigest(4)}"

    def check_origin(self) -> None:
        usual = self._origin if self._method in ("GET", "HEAD") else None
        site = self.headers.get("sec-fetch-site", "same-origin")
        if self.headers.get("origin", usual) != self._origin or site != "same-origin":
            raise NotAllowedError("this request does not come from the site's own pages")

    def _masked(self, data: bytes, key: str) -> bytes:
        """Masks or unmasks a secret with the page's key.

        The mask also depends on the origin, so a session works only under the host name at which it began.
        """
        mask = shake_256(f"{key} {self._origin}".encode()).digest(len(data))
        return bytes(one ^ other for one, other in zip(data, mask, strict=True))

    def secret(self) -> str:
        """Returns the secret that the browser signed in with. Without both halves it is empty or noise."""
        self.check_origin()
        for cookie in self.headers.get("cookie", "").split(";"):
            name, _, value = cookie.strip().partition("=")
            if name == self._cookie:
                with suppress(ValueError):
                    return self._masked(bytes.fromhex(value), self.headers.get(KEY_HEADER, "")).decode()
        return ""

    async def sign(self, receive: Any, send: Any, admit: Callable[[str], str]) -> None:
        """Signs a browser in on POST, or out on DELETE.

        `admit` takes what the browser sent and returns the secret to keep in the session, or raises an error.
        """
        self.check_origin()
        key, half, age_s = secrets.token_urlsafe(32), "", 0
        if self._method == "POST":
            try:
                given = json.decode(await read_body(receive, _SIGN_IN_BYTES), type=_SignIn).secret
            except (DecodeError, UnicodeError):
                raise InvalidError('send {"secret": ...}') from None
            half, age_s = self._masked(admit(given).encode(), key).hex(), _COOKIE_S
        elif self._method != "DELETE":
            raise InvalidError("sign in with POST, and out with DELETE")
        cookie = f"{self._cookie}={half}; Path=/; Max-Age={age_s}; HttpOnly; SameSite=Strict"
        headers = {"content-type": "application/json", "set-cookie": cookie + "; Secure" * self._secure}
        await answer(send, 200, headers, json.encode({"key": key}))

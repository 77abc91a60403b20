"""Decides what follows a failed request or a broken stream: an error, or another try.

This module does no I/O, so the blocking connection and the asyncio connection share it.
"""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from dibs.client.http.requests import SILENCE_S, ApiRequest, Json
from dibs.model import errors
from dibs.model.errors import DibsError, UnreachableError, WaitTimeoutError
from dibs.system.home import Home

if TYPE_CHECKING:
    from dibs.client.http.leader_discovery import Remote
    from dibs.client.http.local_site import LocalSite

T = TypeVar("T")
R = TypeVar("R")

LEADER_CHECK_S = 2.0
"""After waiting this long for one of several servers, a client asks the others whether they lead."""
_TRIES = 4
_OUTAGE_S = 60.0
"""How long a client keeps trying to reach a server that has stopped."""
_PAUSE_S = 0.1


class StandbyError(UnreachableError):
    """The request had no effect, because it did not reach the leader."""


def refusal(status: int, content: bytes, role: str | None) -> DibsError:
    """Turns an HTTP error response into the error that the server meant."""
    try:
        if status == StandbyError.http_status and role == "standby":
            return StandbyError(json.loads(content)["message"], json.loads(content)["hint"])
        error = errors.from_json(json.loads(content))
        if status == 405 or error.message == "there is no such route":
            return type(error)(
                "the server does not know this request", "it may run an older dibs; upgrade it"
            )
        return error
    except (ValueError, AttributeError, KeyError):
        return UnreachableError(f"the server answered with HTTP status {status}")


def no_server(home: Home) -> UnreachableError:
    return UnreachableError(f"no server is running in {home.path}", "start one with dibs server start")


def broken(request: ApiRequest[Any]) -> UnreachableError:
    """Returns the error for a connection that failed after the request may have been sent."""
    hint = None if request.method == "GET" else "the request may or may not have taken effect"
    return UnreachableError("the server stopped answering", hint)


def has_standbys(remote: "Remote | LocalSite | None") -> bool:
    return remote is not None and remote.has_standbys


class Failover(Generic[T]):
    """Decides whether one request is sent again after its server could not be reached.

    Only a site with standbys gets another try, because there another server may have become the leader.
    """

    def __init__(self, request: ApiRequest[T], remote: "Remote | LocalSite | None") -> None:
        self.request = request.made_repeatable() if has_standbys(remote) else request
        self._remote = remote
        self._tries_left = _TRIES

    def should_retry(self, error: UnreachableError) -> bool:
        self._tries_left -= 1
        if self.request.upload:  # Its blocks can be read only once.
            return False
        harmless = self.request.repeatable or isinstance(error, StandbyError)
        # A failed try may itself have named the standbys, so the site is asked about them each time.
        return harmless and self._tries_left > 0 and has_standbys(self._remote)


class Outage:
    """Limits how long a client keeps trying a server that does not answer. It begins at the first pause."""

    def __init__(self) -> None:
        self._began: float | None = None

    def end(self) -> None:
        self._began = None

    def pause_s(self) -> float:
        """Returns how long to pause before the next try, or raises if the outage has lasted too long."""
        self._began = self._began or time.monotonic()
        if time.monotonic() - self._began > _OUTAGE_S:
            raise UnreachableError(
                f"the server has not answered for {_OUTAGE_S:.0f} seconds",
                "running jobs keep running, and you can follow them again once the server has started",
            )
        return _PAUSE_S


class ResumableStream(Generic[T]):
    """Keeps the position in a stream across broken connections, and decides when to give up."""

    def __init__(self, timeout_s: float | None, remote: "Remote | LocalSite | None") -> None:
        # At a site with standbys a silent server may have been replaced, so it is given less time.
        self._silence_s = SILENCE_S / 4 if has_standbys(remote) else SILENCE_S
        self.ended = False
        self._cursor: str | None = None
        self._timeout_s = timeout_s
        self._deadline = None if timeout_s is None else time.monotonic() + timeout_s
        self._outage = Outage()
        self._had_first_try = False

    def resumed(self, request: ApiRequest[R]) -> ApiRequest[R]:
        """Returns the request that opens the stream after the last line that was read."""
        return request.with_cursor(self._cursor).with_timeout(self.left_s())

    def left_s(self) -> float:
        """Returns how long the next line may take. However short the timeout, the server may answer once."""
        if self._deadline is None:
            return self._silence_s
        left_s = self._deadline - time.monotonic()
        if left_s <= 0 and self._had_first_try:
            from dibs.model.text.units import format_duration

            waited = format_duration(1000 * (self._timeout_s or 0))
            raise WaitTimeoutError(f"timed out after waiting {waited}", "no job has been cancelled")
        return min(self._silence_s, left_s if self._had_first_try else max(left_s, 1.0))

    def read(self, line: bytes) -> T | None:
        """Decodes a line. Returns None for a blank line, a partial line and the line that ends the stream."""
        self._outage.end()
        if not line.endswith(b"\n") or line == b"\n":
            return None
        fields: Json = json.loads(line)
        if "error" in fields:
            raise errors.from_json(fields["error"])
        if self._deadline is not None and not self._had_first_try:
            self._deadline = max(self._deadline, time.monotonic() + _PAUSE_S)
        self.ended, self._had_first_try = fields.get("end") is True, True
        self._cursor = fields.get("cursor") or self._cursor
        return None if self.ended else cast(T, fields)

    def lost(self) -> float:
        """Notes that the stream broke off, and returns how long to pause before opening it again."""
        self._had_first_try = True
        self.left_s()
        return self._outage.pause_s()


def retry_through_outage(action: Callable[[], T]) -> T:
    """Repeats an action while the server cannot be reached, for as long as `Outage` allows."""
    outage = Outage()
    while True:
        with suppress(UnreachableError):
            return action()
        time.sleep(outage.pause_s())

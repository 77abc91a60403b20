"""Blocking HTTP to the server, on the standard library so that commands start quickly."""

import http.client
import json
import os
import select
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from dibs.client.http import autostart, requests
from dibs.client.http.requests import ApiRequest, Json, ResumableStream, StandbyError
from dibs.model.errors import UnreachableError, WaitTimeoutError
from dibs.system.home import Home

if TYPE_CHECKING:
    from dibs.client.http.leader_discovery import Remote

_TRIES = 4


class _Link(http.client.HTTPConnection):
    auto_open = 0
    address: str | None = None


class Connection:
    """Safe to share between threads. Only its first connection may start a server."""

    def __init__(self, home: Home, may_start: bool = True, remote: "Remote | None" = None) -> None:
        self.home = home
        self.remote = remote
        self.on_notices: Callable[[], None] | None = None
        """Called after an answer, if the site has something to tell this user."""
        self._may_start = may_start and remote is None
        self._idle: list[_Link] = []
        self._pid = os.getpid()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _take(self) -> _Link:
        if self._pid != os.getpid():
            self._idle, self._pid = [], os.getpid()
        with suppress(IndexError):
            while link := self._idle.pop():
                # An idle connection that has something to read has been closed by the server.
                if not _readable(link.sock, 0):
                    return link
                link.close()
        link = _Link("dibs")
        if self.remote:
            link.sock, link.address = self.remote.connect(), self.remote.addresses[0]
            return link
        if self._may_start:
            autostart.upgrade_server(self.home)
        sock = autostart.connect(self.home)
        if sock is None and self._may_start:
            autostart.ensure_server(self.home)
            sock = autostart.connect(self.home)
        self._may_start = False
        if sock is None:
            raise requests.no_server(self.home)
        link.sock = sock
        return link

    @contextmanager
    def _exchange(self, call: ApiRequest) -> Iterator[tuple[http.client.HTTPResponse, socket.socket]]:
        content, link, remote = call.content(), self._take(), self.remote
        sock, reusable = link.sock, False
        headers = requests.HEADERS | {"authorization": remote.authorization} if remote else requests.HEADERS
        try:
            sock.settimeout(call.timeout_s)
            if call.upload:
                headers = headers | {
                    "content-type": "application/octet-stream",
                    "content-length": str(call.upload[0]),
                }
            link.request(call.method, call.url(), call.upload[1] if call.upload else content, headers)
            self._await_answer(link, call)
            with link.getresponse() as response:
                if remote and (servers := response.getheader("dibs-servers")):
                    remote.learn(servers.split(","))
                if response.status >= 400:
                    raise requests.refusal(response.status, response.read(), response.getheader("dibs-role"))
                yield response, sock
                reusable = response.isclosed() and not response.will_close
        except (OSError, http.client.HTTPException) as error:
            if isinstance(error, WaitTimeoutError):
                raise
            raise requests.broken(call) from None
        finally:
            if reusable:
                self._idle.append(link)
            else:
                link.close()

    def _await_answer(self, link: _Link, call: ApiRequest) -> None:
        """A leader that is frozen keeps its connections open, and never answers."""
        began, remote = time.monotonic(), self.remote
        while remote and remote.has_standbys and not _readable(link.sock, requests.DOUBT_S):
            if remote.superseded(link.address or "") or time.monotonic() - began > (call.timeout_s or 1e9):
                self.close()
                raise TimeoutError

    def call(self, call: ApiRequest) -> Any:
        if self.remote and self.remote.has_standbys:
            call = call.made_repeatable()
        for tries_left in reversed(range(_TRIES)):
            try:
                with self._exchange(call) as (response, _):
                    answer = json.loads(response.read())
                break
            except UnreachableError as error:
                harmless = not call.upload and (call.repeatable or isinstance(error, StandbyError))
                if not (tries_left and harmless and self.remote and self.remote.has_standbys):
                    raise
                self.close()
        if self.on_notices and response.getheader("dibs-notices"):
            self.on_notices()
        return answer

    def pages(self, call: ApiRequest, field: str = "jobs") -> Iterator[Json]:
        while True:
            page = self.call(call)
            yield from page[field]
            if page["next"] is None:
                return
            call = call.with_cursor(page["next"])

    def download(self, call: ApiRequest) -> Iterator[bytes]:
        with self._exchange(call) as (response, _):
            while block := response.read(2**20):
                yield block
            if response.length:
                raise requests.broken(call)

    def follow(self, call: ApiRequest, timeout_s: float | None = None) -> Iterator[Json]:
        """The lines of a stream, going on where it broke off if the server restarts."""
        if not self._idle and (self._may_start or self.remote):
            self._idle.append(self._take())
        following = ResumableStream(call, timeout_s, hasty=bool(self.remote and self.remote.has_standbys))
        while True:
            with (
                suppress(UnreachableError),
                self._exchange(following.call._replace(timeout_s=following.left_s())) as (response, sock),
            ):
                while line := response.readline():
                    if fields := following.read(line):
                        yield fields
                    if not following.ended:
                        sock.settimeout(following.left_s())
            if following.ended:
                return
            self.close()
            time.sleep(following.lost())


def _readable(sock: socket.socket, wait_s: float) -> bool:
    poll = select.poll()
    poll.register(sock, select.POLLIN)
    return bool(poll.poll(1000 * wait_s))

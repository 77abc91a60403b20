"""Blocking HTTP over the server's socket, on the standard library so that commands start quickly."""

import http.client
import json
import os
import select
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from dibs.client import calls, starting
from dibs.client.calls import Call, Following, Json
from dibs.model.errors import UnreachableError, WaitTimeoutError
from dibs.model.home import Home


class Connection:
    """Safe to share between threads. Only its first connection may start a server."""

    def __init__(self, home: Home, may_start: bool = True) -> None:
        self.home = home
        self._may_start = may_start
        self._idle: list[http.client.HTTPConnection] = []
        self._pid = os.getpid()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _take(self) -> http.client.HTTPConnection:
        if self._pid != os.getpid():
            self._idle, self._pid = [], os.getpid()
        with suppress(IndexError):
            while link := self._idle.pop():
                # An idle connection that has something to read has been closed by the server.
                poll = select.poll()
                poll.register(link.sock, select.POLLIN)
                if not poll.poll(0):
                    return link
                link.close()
        sock = starting.connect(self.home)
        if sock is None and self._may_start:
            starting.ensure_server(self.home)
            sock = starting.connect(self.home)
        self._may_start = False
        if sock is None:
            raise calls.no_server(self.home)
        link = http.client.HTTPConnection("dibs")
        link.sock, link.auto_open = sock, 0
        return link

    @contextmanager
    def _exchange(self, call: Call) -> Iterator[tuple[http.client.HTTPResponse, socket.socket]]:
        content, link = call.content(), self._take()
        sock, reusable = link.sock, False
        try:
            sock.settimeout(call.timeout_s)
            link.request(call.method, call.url(), content, calls.HEADERS)
            with link.getresponse() as response:
                if response.status >= 400:
                    raise calls.refusal(response.status, response.read())
                yield response, sock
                reusable = response.isclosed() and not response.will_close
        except (ConnectionError, TimeoutError, http.client.HTTPException) as error:
            if isinstance(error, WaitTimeoutError):
                raise
            raise calls.broken(call) from None
        finally:
            if reusable:
                self._idle.append(link)
            else:
                link.close()

    def call(self, call: Call) -> Any:
        with self._exchange(call) as (response, _):
            return json.loads(response.read())

    def pages(self, call: Call, field: str = "jobs") -> Iterator[Json]:
        while True:
            page = self.call(call)
            yield from page[field]
            if page["next"] is None:
                return
            call = call.with_cursor(page["next"])

    def download(self, call: Call) -> Iterator[bytes]:
        with self._exchange(call) as (response, _):
            while block := response.read(2**20):
                yield block
            if response.length:
                raise calls.broken(call)

    def follow(self, call: Call, timeout_s: float | None = None) -> Iterator[Json]:
        """The lines of a stream, going on where it broke off if the server restarts."""
        if self._may_start:
            self._idle.append(self._take())
        following = Following(call, timeout_s)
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
            time.sleep(following.lost())

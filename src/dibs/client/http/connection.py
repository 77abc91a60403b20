"""Sends blocking HTTP requests to the server. It uses the standard library, so commands start quickly."""

from __future__ import annotations

import http.client
import json
import os
import select
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

import dibs
from dibs.client.http import autostart, recovery, requests
from dibs.client.http.local_site import LocalSite
from dibs.client.http.recovery import Failover, ResumableStream
from dibs.client.http.requests import ApiRequest
from dibs.model.errors import UnreachableError, WaitTimeoutError
from dibs.system.home import Home

if TYPE_CHECKING:
    from dibs.client.http.answers import JobJson, JobPageJson, PageJson
    from dibs.client.http.leader_discovery import Remote

T = TypeVar("T")
Page = TypeVar("Page", bound="PageJson")


class _Link(http.client.HTTPConnection):
    """One HTTP connection, over a socket that is opened for it."""

    auto_open = 0
    address: str | None = None


class Connection:
    """Sends requests to one site, over the Unix socket in its home or else to a `remote` site.

    Threads may share a Connection, which keeps a pool of idle sockets. It may start a personal server only
    when it first connects, so a server that someone stops later stays stopped.
    """

    def __init__(self, home: Home, may_start: bool = True, remote: Remote | LocalSite | None = None) -> None:
        self.home = home
        self.remote = remote
        self.on_notices: Callable[[], None] | None = None
        """This function is called after an answer whose headers report notices for the user."""
        self._may_start = may_start and remote is None
        self._idle: list[_Link] = []
        self._pid = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        from dibs.client.http.pickling import reduce_connection

        # A local client stays local, even if it is loaded where DIBS_TOKEN names another site.
        state: dict[str, object] = {} if self.remote else {"remote": None, "_may_start": self._may_start}
        return reduce_connection(dibs.Client, self.home, self.remote, state)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _take_link(self) -> _Link:
        """Takes an idle connection from the pool or opens a new one. A forked child gets its own pool."""
        if self._pid != os.getpid():
            self._idle, self._pid = [], os.getpid()
        with suppress(IndexError):
            while link := self._idle.pop():
                # An idle connection that has something to read has been closed by the server.
                if not _readable(link.sock, 0):
                    return link
                link.close()
        link = _Link("dibs")
        link.sock, link.address = self.new_socket(), self.remote.addresses[0] if self.remote else None
        return link

    def new_socket(self) -> socket.socket:
        """Connects to the server, which this may start."""
        if self.remote:
            return self.remote.connect()
        if self._may_start:
            autostart.upgrade_server(self.home)
        sock = autostart.connect(self.home)
        if sock is None and self._may_start:
            autostart.ensure_server(self.home)
            sock = autostart.connect(self.home)
        self._may_start = False
        if sock is None:
            raise recovery.no_server(self.home)
        return sock

    @contextmanager
    def _exchange(self, request: ApiRequest[Any]) -> Iterator[tuple[http.client.HTTPResponse, socket.socket]]:
        """Sends a request once, and yields the response with its socket. An error response is raised."""
        content, link, remote = request.content(), self._take_link(), self.remote
        sock, reusable = link.sock, False
        headers = requests.HEADERS | remote.headers if remote else requests.HEADERS
        try:
            sock.settimeout(request.timeout_s)
            if request.upload:
                headers = headers | {
                    "content-type": "application/octet-stream",
                    "content-length": str(request.upload[0]),
                }
            link.request(
                request.method, request.url(), request.upload[1] if request.upload else content, headers
            )
            self._await_answer(link, request)
            with link.getresponse() as response:
                if remote and (servers := response.getheader("dibs-servers")):
                    remote.learn(servers.split(","))
                if response.status >= 400:
                    raise recovery.refusal(response.status, response.read(), response.getheader("dibs-role"))
                yield response, sock
                reusable = response.isclosed() and not response.will_close
        except (OSError, http.client.HTTPException) as error:
            if isinstance(error, WaitTimeoutError):
                raise
            raise recovery.broken(request) from None
        finally:
            if reusable:
                self._idle.append(link)
            else:
                link.close()

    def _await_answer(self, link: _Link, request: ApiRequest[Any]) -> None:
        """Waits for the answer to begin, and gives up if another server has become the leader.

        A frozen leader keeps its connections open and never answers, so no socket error would end the wait.
        """
        began, remote = time.monotonic(), self.remote
        while remote and remote.has_standbys and not _readable(link.sock, recovery.LEADER_CHECK_S):
            if remote.superseded(link.address or "") or time.monotonic() - began > (request.timeout_s or 1e9):
                self.close()
                raise TimeoutError

    def call(self, request: ApiRequest[T]) -> T:
        """Sends a request and returns its answer. At a site with standbys it may try another server."""
        failover = Failover(request, self.remote)
        while True:
            try:
                with self._exchange(failover.request) as (response, _):
                    answer: T = json.loads(response.read())
                break
            except UnreachableError as error:
                if not failover.should_retry(error):
                    raise
                self.close()
        if self.on_notices and response.getheader("dibs-notices"):
            self.on_notices()
        return request.expand(answer) if request.expand else answer

    def pages(self, request: ApiRequest[Page]) -> Iterator[Page]:
        """Yields every page of a list. A page is fetched only when the one before it has been used."""
        yield (page := self.call(request))
        while page["next"] is not None:
            yield (page := self.call(request.with_cursor(page["next"])))

    def list_jobs(self, request: ApiRequest[JobPageJson]) -> Iterator[JobJson]:
        return (job for page in self.pages(request) for job in page["jobs"])

    def download(self, request: ApiRequest[bytes]) -> Iterator[bytes]:
        with self._exchange(request) as (response, _):
            while block := response.read(2**20):
                yield block
            if response.length:
                raise recovery.broken(request)

    def follow(self, request: ApiRequest[Iterator[T]], timeout_s: float | None = None) -> Iterator[T]:
        """Yields the lines of a stream. If the server restarts, the stream resumes where it broke off."""
        if not self._idle and (self._may_start or self.remote):
            self._idle.append(self._take_link())
        stream: ResumableStream[T] = ResumableStream(timeout_s, self.remote)
        while True:
            with suppress(UnreachableError), self._exchange(stream.resumed(request)) as (response, sock):
                while line := response.readline():
                    if fields := stream.read(line):
                        yield fields
                    if not stream.ended:
                        sock.settimeout(stream.left_s())
            if stream.ended:
                return
            self.close()
            time.sleep(stream.lost())


def _readable(sock: socket.socket, wait_s: float) -> bool:
    poll = select.poll()
    poll.register(sock, select.POLLIN)
    return bool(poll.poll(1000 * wait_s))

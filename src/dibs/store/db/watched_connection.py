"""A connection to PostgreSQL that stops waiting for a server that is frozen.

The server waits for its queries on the event loop. TCP's timeouts do not end that wait, because the kernel
goes on answering for a frozen process. A time limit on queries would also end those that are merely long. So
when an answer is late, a second connection finds out whether PostgreSQL reacts at all.
"""

import os
import select
import socket
from contextlib import closing, suppress
from typing import Any, TypeVar

import psycopg
from psycopg import pq
from psycopg.abc import PQGen
from psycopg.conninfo import make_conninfo

T = TypeVar("T")

_TICK_MS = 100
"""How often psycopg wakes a query that waits. Ticks are counted, so that our own freeze is not blamed."""
_LATE_TICKS, _GREETING_TICKS = 5, 10


class WatchedConnection(psycopg.Connection[Any]):
    """Breaks itself off if PostgreSQL answers neither a query nor a new connection."""

    frozen = False

    def wait(self, gen: PQGen[T], *args: Any, **options: Any) -> T:
        return super().wait(self._watched(gen), *args, **options)

    def _watched(self, query: PQGen[T]) -> PQGen[T]:
        silent_ticks = 0
        try:
            wanted = next(query)
            while True:
                ready = yield wanted
                silent_ticks = 0 if ready else silent_ticks + 1
                if silent_ticks == _LATE_TICKS:
                    silent_ticks = 0
                    if not self._server_reacts():
                        self._break_off()
                wanted = query.send(ready)
        except StopIteration as done:
            result: T = done.value
            return result

    def _server_reacts(self) -> bool:
        """Whether the server answers the query meanwhile, or accepts or refuses a new connection."""
        info, ticks = self.info, 0
        # The URL may list several hosts, and only the one that has the query matters.
        address = make_conninfo(
            info.dsn, host=info.host, hostaddr=info.hostaddr, port=info.port, password=info.password
        )
        with closing(psycopg.Connection(pq.PGconn.connect_start(address.encode()))) as second:
            status: int = pq.PollingStatus.WRITING
            while second.pgconn.status not in (pq.ConnStatus.OK, pq.ConnStatus.BAD):
                sockets, writing = select.poll(), status == pq.PollingStatus.WRITING
                sockets.register(self.fileno(), select.POLLIN)
                sockets.register(second.fileno(), select.POLLOUT if writing else select.POLLIN)
                if self.fileno() in (ready := dict(sockets.poll(_TICK_MS))):
                    break
                if ready:
                    status = second.pgconn.connect_poll()
                elif (ticks := ticks + 1) == _GREETING_TICKS:
                    return False
        return True

    def _break_off(self) -> None:
        """Shuts the socket down, so that psycopg fails the query as on any lost connection."""
        self.frozen = True
        with suppress(OSError), socket.socket(fileno=os.dup(self.fileno())) as own:
            own.shutdown(socket.SHUT_RDWR)

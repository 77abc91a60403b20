"""The server's side of its sessions with workers. It takes packets, and returns events and packets.

This module does no I/O. `dibs.model.protocol.packets` describes the protocol. All times are on the monotonic
clock.
"""

from collections.abc import Iterable

from dibs.core.events import Joined, Left, Lost, Reported
from dibs.model.access.roles import Server
from dibs.model.protocol.packets import Connect, Down, Refuse, Reset, SessionId, Up, Welcome, mismatch
from dibs.model.protocol.worker_messages import Goodbye, Hello, Report, ToServer, ToWorker
from dibs.model.resources import Limits
from dibs.model.text.units import SECOND

WorkerEvent = Joined | Reported | Left | Lost
Outgoing = Welcome | Refuse | Down | Reset

_MAX_HEARTBEAT_MS = 5 * SECOND
_HEARTBEATS_PER_TIMEOUT = 6
_MISSED_HEARTBEATS = 3
"""A worker that misses this many heartbeats gets no new tasks. Its attempts are lost only at the timeout."""


class Session:
    """One worker's open session, with the numbers of the last packets that were received and sent."""

    def __init__(self, session_id: SessionId, hello: Hello) -> None:
        self.id = session_id
        self.pid = hello.pid
        self.incarnation = hello.machine.incarnation
        self.door = hello.door
        self.version = hello.version
        self.enforcement = hello.enforcement
        self.gpu_pause_trouble = hello.gpu_pause_trouble
        self.received = 1
        self.sent = 0


class Sessions:
    """Opens and closes the sessions of all workers, checks the order of packets, and tracks timeouts."""

    def __init__(self, epoch: int, timeout_ms: int, workers: Iterable[str], now: int) -> None:
        self.beat_ms = min(_MAX_HEARTBEAT_MS, timeout_ms // _HEARTBEATS_PER_TIMEOUT)
        self.open: dict[str, Session] = {}
        self.servers: list[Server] = []
        self.ceilings: dict[str, Limits] = {}
        """The hard process limits that each worker reported in its last Hello, if it has any."""
        self.mismatched: dict[str, str] = {}
        """The workers that cannot join until they or the server are upgraded, each with the reason."""
        self._epoch = epoch
        self._timeout_ms = timeout_ms
        self._count = 0
        self._started_at = now
        self._welcomed: dict[str, tuple[int, SessionId]] = {}
        self._last_seen_at = dict.fromkeys(workers, now)
        """When each worker that is not lost last sent a packet. The longest silent worker comes first."""
        self._answered_at: dict[str, int] = {}
        self._outbox: list[tuple[str, Outgoing]] = []

    def receive(self, worker: str, packet: Connect | Up, now: int) -> list[WorkerEvent]:
        """Returns the events in a packet. `worker` comes from the authenticated link, not from the packet."""
        if isinstance(packet, Connect):
            self._on_connect(worker, packet, now)
            return []
        session, welcomed = self.open.get(worker), self._welcomed.get(worker)
        if welcomed and welcomed[1] == packet.session and packet.number == 1 and packet.messages:
            return self._on_hello(worker, packet, now)
        if session is None or session.id != packet.session:
            self._outbox.append((worker, Reset(packet.session)))
            return []
        if packet.number <= session.received:
            return []
        if packet.number > session.received + 1:
            return self.close(worker)
        session.received = packet.number
        self._mark_seen(worker, now)
        if not packet.messages or now - self._answered_at[worker] >= self.beat_ms:
            self.send(worker, [], now)
        return [event for message in packet.messages for event in self._events(worker, message)]

    def await_upgrade(self, worker: str, reason: str, now: int) -> None:
        """Notes that a known worker speaks another version of the protocol.

        The worker is alive and still has its attempts, so it is not declared lost while it keeps trying to
        connect.
        """
        self.mismatched[worker] = reason
        if self.knows(worker):
            self._mark_seen(worker, now)

    def _on_connect(self, worker: str, connect: Connect, now: int) -> None:
        if reason := mismatch(connect.protocol):
            self._outbox.append((worker, Refuse(connect.nonce, reason)))
            return
        session = self.open.get(worker)
        if (
            session
            and connect.incarnation not in ("", session.incarnation)
            and now - self._last_seen_at[worker] < 2 * self.beat_ms
        ):
            # Two machines have the same credential, as after a disk was cloned. If both were accepted they
            # would replace each other in turn, and each turn would lose the running attempts.
            self._outbox.append(
                (worker, Refuse(connect.nonce, f"another machine is running as {worker}", final=False))
            )
            return
        if worker not in self._welcomed or self._welcomed[worker][0] != connect.nonce:
            self._count += 1
            self._welcomed[worker] = connect.nonce, (self._epoch, self._count)
        self._outbox.append(
            (worker, Welcome(*self._welcomed[worker], self.beat_ms, self.servers, takes_samples=True))
        )

    def _on_hello(self, worker: str, packet: Up, now: int) -> list[WorkerEvent]:
        hello = packet.messages[0]
        if not isinstance(hello, Hello) or hello.machine.name != worker:
            return []
        for table in (self._welcomed, self.mismatched, self.ceilings):
            table.pop(worker, None)
        if hello.ceilings:
            self.ceilings[worker] = hello.ceilings
        self.open[worker], self._answered_at[worker] = Session(packet.session, hello), now
        self._mark_seen(worker, now)
        return [Joined(hello.machine, _decoded(hello.report))]

    def _events(self, worker: str, message: ToServer) -> list[WorkerEvent]:
        if isinstance(message, Goodbye):
            return [Left(worker, stopping=True) for _ in self.close(worker)]
        if isinstance(message, Report) and worker in self.open:
            return [Reported(worker, _decoded(message))]
        return []

    def _mark_seen(self, worker: str, now: int) -> None:
        self._last_seen_at.pop(worker, None)
        self._last_seen_at[worker] = now

    def send(self, worker: str, messages: list[ToWorker], now: int) -> None:
        """Queues messages for a worker, or drops them if it has no session.

        Dropping is safe, because the worker's next Hello reports all that it holds, and the scheduler then
        sends what is missing.
        """
        if session := self.open.get(worker):
            session.sent, self._answered_at[worker] = session.sent + 1, now
            self._outbox.append((worker, Down(session.id, session.sent, messages)))

    def close(self, worker: str) -> list[WorkerEvent]:
        if (session := self.open.pop(worker, None)) is None:
            return []
        self._outbox.append((worker, Reset(session.id)))
        return [Left(worker)]

    def knows(self, worker: str) -> bool:
        return worker in self._last_seen_at

    def settling(self, now: int) -> bool:
        """Returns True while this leader is so new that workers may not have found it yet."""
        return now - self._started_at < _MAX_HEARTBEAT_MS

    def forget(self, worker: str) -> None:
        self.close(worker)
        for table in (self._welcomed, self._last_seen_at, self._answered_at, self.mismatched, self.ceilings):
            table.pop(worker, None)

    def restart(self, workers: Iterable[str], now: int) -> None:
        """Closes every session after the scheduler was reloaded, so each worker reports what it holds."""
        for worker in list(self.open):
            self.close(worker)
        self._last_seen_at = dict.fromkeys(workers, now)

    def reset_timeouts(self, now: int) -> None:
        """Starts every worker's timeout again, after a time in which the server could not receive."""
        self._last_seen_at = dict.fromkeys(self._last_seen_at, now)

    def expire(self, now: int, may_lose: bool) -> list[WorkerEvent]:
        """Closes the sessions of silent workers. If `may_lose`, workers past the timeout are lost."""
        events: list[WorkerEvent] = []
        lost = []
        for worker, last_seen_at in self._last_seen_at.items():
            if now - last_seen_at < _MISSED_HEARTBEATS * self.beat_ms:
                break
            events += self.close(worker)
            if may_lose and now - last_seen_at >= self._timeout_ms:
                lost.append(worker)
        for worker in lost:
            del self._last_seen_at[worker]
        return events + [Lost(worker) for worker in lost]

    def take_packets(self) -> list[tuple[str, Outgoing]]:
        packets, self._outbox = self._outbox, []
        return packets


def _decoded(report: Report) -> Report:
    report.results = [result.decoded() for result in report.results]
    return report

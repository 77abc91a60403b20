"""The server's side of its sessions with workers. No I/O: packets in, events and packets out.

`dibs.model.protocol.packets` describes the protocol. The times here never jump.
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

_LONGEST_BEAT_MS = 5 * SECOND
_BEATS_IN_TIMEOUT = 6
_MISSED_BEATS = 3
"""After so many, a worker is given nothing new. Its attempts are lost only at the timeout."""


class Session:
    def __init__(self, session_id: SessionId, hello: Hello) -> None:
        self.id = session_id
        self.pid = hello.pid
        self.incarnation = hello.machine.incarnation
        self.door = hello.door
        self.version = hello.version
        self.received = 1
        self.sent = 0


class Sessions:
    def __init__(self, epoch: int, timeout_ms: int, workers: Iterable[str], now: int) -> None:
        self.beat_ms = min(_LONGEST_BEAT_MS, timeout_ms // _BEATS_IN_TIMEOUT)
        self.open: dict[str, Session] = {}
        self.servers: list[Server] = []
        self.ceilings: dict[str, Limits] = {}
        """Of the workers that have any, as of their last Hello."""
        self.mismatched: dict[str, str] = {}
        """The workers that cannot join until they or the server are upgraded, each with the reason."""
        self._epoch = epoch
        self._timeout_ms = timeout_ms
        self._count = 0
        self._began = now
        self._offers: dict[str, tuple[int, SessionId]] = {}
        self._heard_at = dict.fromkeys(workers, now)
        """For each worker that is not lost, with the one that has been silent longest first."""
        self._answered_at: dict[str, int] = {}
        self._outbox: list[tuple[str, Outgoing]] = []

    def receive(self, worker: str, packet: Connect | Up, now: int) -> list[WorkerEvent]:
        """The link vouches for the worker's name."""
        if isinstance(packet, Connect):
            self._knock(worker, packet, now)
            return []
        session, offer = self.open.get(worker), self._offers.get(worker)
        if offer and offer[1] == packet.session and packet.number == 1 and packet.messages:
            return self._begin(worker, packet, now)
        if session is None or session.id != packet.session:
            self._outbox.append((worker, Reset(packet.session)))
            return []
        if packet.number <= session.received:
            return []
        if packet.number > session.received + 1:
            return self.close(worker)
        session.received = packet.number
        self._heard(worker, now)
        if not packet.messages or now - self._answered_at[worker] >= self.beat_ms:
            self.send(worker, [], now)
        return [event for message in packet.messages for event in self._events(worker, message)]

    def await_upgrade(self, worker: str, reason: str, now: int) -> None:
        """A worker of another protocol is alive and has its attempts, so it is not lost while it knocks."""
        self.mismatched[worker] = reason
        if self.knows(worker):
            self._heard(worker, now)

    def _knock(self, worker: str, knock: Connect, now: int) -> None:
        if reason := mismatch(knock.protocol):
            self._outbox.append((worker, Refuse(knock.nonce, reason)))
            return
        session = self.open.get(worker)
        if (
            session
            and knock.incarnation not in ("", session.incarnation)
            and now - self._heard_at[worker] < 2 * self.beat_ms
        ):
            # As from a cloned disk. The two would take turns, and each turn would lose the attempts.
            self._outbox.append(
                (worker, Refuse(knock.nonce, f"another machine is running as {worker}", final=False))
            )
            return
        if worker not in self._offers or self._offers[worker][0] != knock.nonce:
            self._count += 1
            self._offers[worker] = knock.nonce, (self._epoch, self._count)
        self._outbox.append((worker, Welcome(*self._offers[worker], self.beat_ms, self.servers)))

    def _begin(self, worker: str, packet: Up, now: int) -> list[WorkerEvent]:
        hello = packet.messages[0]
        if not isinstance(hello, Hello) or hello.machine.name != worker:
            return []
        for table in (self._offers, self.mismatched, self.ceilings):
            table.pop(worker, None)
        if hello.ceilings:
            self.ceilings[worker] = hello.ceilings
        self.open[worker], self._answered_at[worker] = Session(packet.session, hello), now
        self._heard(worker, now)
        return [Joined(hello.machine, hello.report)]

    def _events(self, worker: str, message: ToServer) -> list[WorkerEvent]:
        if isinstance(message, Goodbye):
            return [Left(worker, stopping=True) for _ in self.close(worker)]
        return [Reported(worker, message)] if isinstance(message, Report) and worker in self.open else []

    def _heard(self, worker: str, now: int) -> None:
        self._heard_at.pop(worker, None)
        self._heard_at[worker] = now

    def send(self, worker: str, messages: list[ToWorker], now: int) -> None:
        """What is meant for a worker that is away is dropped. Its next Hello puts that right."""
        if session := self.open.get(worker):
            session.sent, self._answered_at[worker] = session.sent + 1, now
            self._outbox.append((worker, Down(session.id, session.sent, messages)))

    def close(self, worker: str) -> list[WorkerEvent]:
        if (session := self.open.pop(worker, None)) is None:
            return []
        self._outbox.append((worker, Reset(session.id)))
        return [Left(worker)]

    def knows(self, worker: str) -> bool:
        return worker in self._heard_at

    def settling(self, now: int) -> bool:
        """Whether workers may not have had time to find this leader."""
        return now - self._began < _LONGEST_BEAT_MS

    def forget(self, worker: str) -> None:
        self.close(worker)
        for table in (self._offers, self._heard_at, self._answered_at, self.mismatched, self.ceilings):
            table.pop(worker, None)

    def restart(self, workers: Iterable[str], now: int) -> None:
        """After a reload every worker must say again what it holds."""
        for worker in list(self.open):
            self.close(worker)
        self._heard_at = dict.fromkeys(workers, now)

    def reset_timeouts(self, now: int) -> None:
        """The server could not hear, so every timeout starts again in full."""
        self._heard_at = dict.fromkeys(self._heard_at, now)

    def expire(self, now: int, may_lose: bool) -> list[WorkerEvent]:
        events: list[WorkerEvent] = []
        lost = []
        for worker, heard_at in self._heard_at.items():
            if now - heard_at < _MISSED_BEATS * self.beat_ms:
                break
            events += self.close(worker)
            if may_lose and now - heard_at >= self._timeout_ms:
                lost.append(worker)
        for worker in lost:
            del self._heard_at[worker]
        return events + [Lost(worker) for worker in lost]

    def take_packets(self) -> list[tuple[str, Outgoing]]:
        packets, self._outbox = self._outbox, []
        return packets

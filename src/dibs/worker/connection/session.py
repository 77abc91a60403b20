"""The worker's side of its session with the server. This module does no I/O: packets in, packets out."""

from collections.abc import Callable

from dibs.model.protocol.packets import PROTOCOL, Connect, Down, Lead, Refuse, Reset, SessionId, Up, Welcome
from dibs.model.protocol.worker_messages import Hello, ToServer, ToWorker

_FIRST_RETRY_MS, _LONGEST_RETRY_MS = 250, 4000
_MISSED_HEARTBEATS = 3


class WorkerSession:
    """Opens sessions, numbers their packets and sends heartbeats, as `dibs.model.protocol.packets` says."""

    def __init__(self, nonce: int, hello: Callable[[], Hello], on_close: Callable[[], None]) -> None:
        """`nonce` must be far from any that an earlier process of this worker used.

        The times that the methods are given must come from a monotonic clock.
        """
        self._nonce = nonce
        self._hello = hello
        self._on_close = on_close
        self.session: SessionId | None = None
        self.incarnation = ""
        self.confirmed = False
        """Whether the server has answered within this session."""
        self.takes_samples = False
        self.refusal: Refuse | None = None
        self.beat_ms = _LONGEST_RETRY_MS
        self._epoch = 0
        self._sent = self._received = 0
        self._sent_at = self._received_at = self._connect_at = 0
        self._pause_ms = _FIRST_RETRY_MS
        self._outbox: list[Connect | Up] = []

    def restart(self, now: int) -> None:
        """Abandons any session, and arranges to send a `Connect` at `now`."""
        self.session, self.confirmed = None, False
        self._nonce += 1
        self._connect_at, self._pause_ms = now, _FIRST_RETRY_MS
        self._on_close()

    def receive(self, packet: Welcome | Refuse | Down | Reset | Lead, now: int) -> list[ToWorker]:
        """Handles a packet from the server, and returns the orders in it that are to be carried out."""
        if isinstance(packet, Down):
            return self._on_down(packet, now)
        if isinstance(packet, Lead):
            if packet.epoch > self._epoch:
                self._epoch = packet.epoch
                self.restart(now)
        elif isinstance(packet, Reset):
            if packet.session == self.session:
                # A server that keeps failing must not be flooded with attempts to connect.
                pause_ms = 0 if self.confirmed else _FIRST_RETRY_MS
                self.restart(now + pause_ms)
        elif packet.nonce != self._nonce or self.session:
            pass
        elif isinstance(packet, Refuse):
            self.refusal = packet
        elif packet.session[0] >= self._epoch:
            self.session, self._epoch, self.beat_ms = packet.session, packet.session[0], packet.beat_ms
            self._sent, self._received, self._received_at, self.refusal = 0, 0, now, None
            self.takes_samples = packet.takes_samples
            self.send([self._hello()], now)
        return []

    def _on_down(self, packet: Down, now: int) -> list[ToWorker]:
        if packet.session != self.session or packet.number <= self._received:
            return []
        if packet.number > self._received + 1:
            self.restart(now)
            return []
        self._received, self._received_at, self.confirmed = packet.number, now, True
        return packet.messages

    def send(self, messages: list[ToServer], now: int) -> None:
        if self.session:
            self._sent, self._sent_at = self._sent + 1, now
            self._outbox.append(Up(self.session, self._sent, messages))

    @property
    def next_due(self) -> int:
        if self.session is None:
            return self._connect_at
        return min(self._sent_at + self.beat_ms, self._received_at + _MISSED_HEARTBEATS * self.beat_ms)

    def take_packets(self, now: int) -> list[Connect | Up]:
        """Returns the packets that are to be sent, including any `Connect` or heartbeat that is due."""
        if self.session and now >= self._received_at + _MISSED_HEARTBEATS * self.beat_ms:
            self.restart(now)
        if self.session is None and now >= self._connect_at:
            self._outbox.append(Connect(PROTOCOL, self._nonce, self.incarnation))
            self._connect_at = now + self._pause_ms
            self._pause_ms = min(2 * self._pause_ms, _LONGEST_RETRY_MS, max(self.beat_ms, _FIRST_RETRY_MS))
        elif self.session and now >= self._sent_at + self.beat_ms:
            self.send([], now)
        packets, self._outbox = self._outbox, []
        return packets

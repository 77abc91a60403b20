"""Carries packets over NATS. Each worker or peer may use only the subjects named for its credential."""

import asyncio
import logging
import secrets
import ssl
import struct
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any, Generic

import nkeys
from msgspec import DecodeError, msgpack
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.errors import Error as NatsError

from dibs.link.frames import M
from dibs.model.text.escaping import printable

log = logging.getLogger(__name__)

EVERYONE = "dibs.all"
UP, DOWN = "dibs.up.", "dibs.down."
PEER_UP, PEER_DOWN = "dibs.peer.up.", "dibs.peer.down."

_PIECE = struct.Struct("!QHH")
"""The header of a piece: its packet's id, its number, and the count of pieces. NATS takes 1 MB at a time."""
_PIECE_BYTES = 512 * 1024
_MOST_BYTES = 128 * 2**20
_CONNECT_S, _PING_S = 3, 2


def _seed(secret: bytes) -> bytes:
    return bytes(nkeys.encode_seed(sha256(b"nats" + secret).digest(), nkeys.PREFIX_BYTE_USER))


def public_key(secret: bytes) -> str:
    """Returns a credential's public key, which is all that the NATS server is told about it."""
    return str(nkeys.from_seed(bytearray(_seed(secret))).public_key.decode())


class Bus(Generic[M]):
    """One connection to a NATS server. Packets are dropped while it is down, as the protocol allows."""

    def __init__(
        self, kinds: Any, on_packet: Callable[[str, M], None], most_bytes: int = _MOST_BYTES
    ) -> None:
        self._most_bytes = most_bytes
        self._decode = msgpack.Decoder(kinds).decode
        self._encode = msgpack.Encoder().encode
        self._on_packet = on_packet
        self._client: Client | None = None
        self._outbox: deque[tuple[str, bytes]] = deque()
        self._wake = asyncio.Event()
        self._partial: dict[str, tuple[int, list[bytes]]] = {}
        self._packet_id = secrets.randbits(62)

    async def run(
        self,
        address: str,
        secret: bytes,
        tls: ssl.SSLContext,
        subjects: Sequence[str],
        on_up: Callable[[], None],
    ) -> None:
        """Connects, and returns when the connection is lost. Raises ConnectionError if it cannot be made."""
        client, made = Client(), False

        async def closed() -> None:
            self._wake.set()

        try:
            await client.connect(
                f"tls://{address}",
                tls=tls,
                nkeys_seed_str=_seed(secret).decode(),
                allow_reconnect=False,
                # By default the client still retries its first connection for two minutes. 0 means for ever.
                max_reconnect_attempts=1,
                reconnect_time_wait=0,
                connect_timeout=_CONNECT_S,
                ping_interval=_PING_S,
                max_outstanding_pings=2,
                error_cb=_log_error,
                closed_cb=closed,
                disconnected_cb=closed,
            )
            for subject in subjects:
                await client.subscribe(subject, cb=self._receive)
            await client.flush(_CONNECT_S)
            self._client, made = client, True
            on_up()
            await self._send_until_closed(client)
        except (NatsError, OSError) as error:
            if not made:
                raise ConnectionError(str(error) or "it did not answer") from None
        finally:
            self._client = None
            self._outbox.clear()
            with suppress(Exception):
                await asyncio.wait_for(client.close(), 1)

    async def _send_until_closed(self, client: Client) -> None:
        while client.is_connected and self._client is client:
            while self._outbox:
                await client.publish(*self._outbox.popleft())
            self._wake.clear()
            if client.is_connected and self._client is client:
                await self._wake.wait()

    def hang_up(self) -> None:
        self._client = None
        self._wake.set()

    async def flush(self) -> None:
        """Waits up to a second for the published packets to be sent."""
        with suppress(NatsError, OSError):
            async with asyncio.timeout(1):
                while self._outbox:
                    await asyncio.sleep(0.001)
                if self._client:
                    await self._client.flush(1)

    def broadcast(self, packet: object) -> None:
        self.publish(EVERYONE, packet)

    def send_to_worker(self, credential: str, packet: object) -> None:
        self.publish(DOWN + credential, packet)

    def publish(self, subject: str, packet: object) -> None:
        if self._client:
            data = self._encode(packet)
            count, self._packet_id = -(-len(data) // _PIECE_BYTES), self._packet_id + 1
            for number in range(count):
                piece = data[number * _PIECE_BYTES : (number + 1) * _PIECE_BYTES]
                self._outbox.append((subject, _PIECE.pack(self._packet_id, number, count) + piece))
            self._wake.set()

    async def _receive(self, message: Msg) -> None:
        try:
            if (data := self._assemble(message.subject, message.data)) is None:
                return
            packet = self._decode(data)
        except (DecodeError, struct.error, RecursionError, UnicodeError) as error:
            log.warning("refused a malformed packet on %s: %s", message.subject, printable(str(error)[:200]))
            return
        self._on_packet(message.subject, packet)

    def _assemble(self, subject: str, data: bytes) -> bytes | None:
        """Adds a piece to its packet, and returns the packet once it is complete."""
        packet_id, number, count = _PIECE.unpack_from(data)
        if count == 1:
            return data[_PIECE.size :]
        known, pieces = self._partial.pop(subject, (packet_id, []))
        if count * _PIECE_BYTES > self._most_bytes or len(data) > _PIECE.size + _PIECE_BYTES:
            if not number:
                log.warning("refused a packet of more than %d MiB on %s", self._most_bytes >> 20, subject)
            return None
        pieces = pieces if number else []
        if (number and known != packet_id) or number != len(pieces) or number >= count:
            return None
        pieces.append(data[_PIECE.size :])
        if len(pieces) == count:
            return b"".join(pieces)
        self._partial[subject] = packet_id, pieces
        return None


async def _log_error(error: Exception) -> None:
    # A connection's errors are logged at debug level, because the code that made it reports them once.
    log.log(logging.DEBUG if isinstance(error, NatsError | OSError) else logging.ERROR, "NATS: %r", error)

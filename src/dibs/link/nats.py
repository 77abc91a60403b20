"""A link over NATS. Each worker or peer may use only the subjects that are named for its credential."""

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
"""A packet's mark, and the number and count of its pieces. NATS takes a megabyte at a time."""
_PIECE_BYTES = 512 * 1024
_MOST_BYTES = 128 * 2**20
_CONNECT_S, _PING_S = 3, 2


def _seed(secret: bytes) -> bytes:
    return bytes(nkeys.encode_seed(sha256(b"nats" + secret).digest(), nkeys.PREFIX_BYTE_USER))


def public_key(secret: bytes) -> str:
    """All that NATS is told of a credential."""
    return str(nkeys.from_seed(bytearray(_seed(secret))).public_key.decode())


class Bus(Generic[M]):
    """One connection. Packets are dropped while it is down, as the protocol allows."""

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
        self._mark = secrets.randbits(62)

    async def run(
        self,
        address: str,
        secret: bytes,
        tls: ssl.SSLContext,
        subjects: Sequence[str],
        on_up: Callable[[], None],
    ) -> None:
        """Returns when the connection has been lost. Raises ConnectionError if it cannot be made."""
        client, made = Client(), False

        async def closed() -> None:
            self._wake.set()

        try:
            await client.connect(
                f"tls://{address}",
                tls=tls,
                nkeys_seed_str=_seed(secret).decode(),
                allow_reconnect=False,
                # Even so, it would try its first connection for two minutes. 0 would mean for ever.
                max_reconnect_attempts=1,
                reconnect_time_wait=0,
                connect_timeout=_CONNECT_S,
                ping_interval=_PING_S,
                max_outstanding_pings=2,
                error_cb=_note_error,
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
        """Gives what has been published a moment to leave."""
        with suppress(NatsError, OSError):
            async with asyncio.timeout(1):
                while self._outbox:
                    await asyncio.sleep(0.001)
                if self._client:
                    await self._client.flush(1)

    def broadcast(self, packet: object) -> None:
        self.publish(EVERYONE, packet)

    def tell(self, credential: str, packet: object) -> None:
        self.publish(DOWN + credential, packet)

    def publish(self, subject: str, packet: object) -> None:
        if self._client:
            data = self._encode(packet)
            count, self._mark = -(-len(data) // _PIECE_BYTES), self._mark + 1
            for number in range(count):
                piece = data[number * _PIECE_BYTES : (number + 1) * _PIECE_BYTES]
                self._outbox.append((subject, _PIECE.pack(self._mark, number, count) + piece))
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
        mark, number, count = _PIECE.unpack_from(data)
        if count == 1:
            return data[_PIECE.size :]
        known, pieces = self._partial.pop(subject, (mark, []))
        if count * _PIECE_BYTES > self._most_bytes or len(data) > _PIECE.size + _PIECE_BYTES:
            if not number:
                log.warning("refused a packet of more than %d MiB on %s", self._most_bytes >> 20, subject)
            return None
        pieces = pieces if number else []
        if (number and known != mark) or number != len(pieces) or number >= count:
            return None
        pieces.append(data[_PIECE.size :])
        if len(pieces) == count:
            return b"".join(pieces)
        self._partial[subject] = mark, pieces
        return None


async def _note_error(error: Exception) -> None:
    # What goes wrong with a connection is reported once, by whoever made it.
    log.log(logging.DEBUG if isinstance(error, NatsError | OSError) else logging.ERROR, "NATS: %r", error)

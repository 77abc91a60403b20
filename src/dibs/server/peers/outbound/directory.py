"""Finds the connection to a peer, by the peer's name or by a booking that is held there."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dibs.model.errors import DibsError, NotFoundError
from dibs.model.protocol.packets import Answer, ReadLog
from dibs.model.protocol.peer_messages import OutputChunk, ReadOutput
from dibs.server.peers.outbound.calendar_cache import CalendarCache
from dibs.store.store import Store
from dibs.system.home import TIMES

if TYPE_CHECKING:
    from dibs.server.peers.outbound.connection import PeerConnection


@dataclass(frozen=True)
class Contact:
    """The connection to one peer, the task that keeps it open, and the copy of the peer's calendar."""

    connection: "PeerConnection"
    copy: CalendarCache
    task: asyncio.Task[None]

    @property
    def fingerprint(self) -> str:
        return self.connection.remote.ticket.fingerprint.hex()

    def close(self) -> None:
        self.copy.close()
        self.task.cancel()


class PeerDirectory:
    """The peers that this site is connected to. `Peers` adds and removes them."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.contacts: dict[str, Contact] = {}

    def locate(self, claim_id: int | None) -> tuple["PeerConnection", str]:
        """Returns the connection to the peer that has a claim's capacity, and the claim's ref there."""
        claim = self._store.queries.claim(claim_id or 0)
        multi_site = self._store.peers.multi_site_booking(claim.joint) if claim and claim.joint else None
        for part in multi_site.parts if multi_site else ():
            if part.claim == claim_id and (contact := self.contacts.get(part.site or "")):
                return contact.connection, part.ref
        raise NotFoundError("the site of this booking or lease has been removed as a peer")

    async def read_log(self, asked: ReadLog) -> Answer | None:
        """Reads the output of an attempt that ran at a peer. Returns None if the peer does not answer."""
        with suppress(DibsError):
            if attempt := self._store.queries.attempt(asked.key):
                connection, ref = self.locate(attempt.claim)
                stderr, times = asked.stream == "stderr", asked.stream == TIMES
                question = ReadOutput(ref, asked.key, stderr, asked.offset, can_skip=True, times=times)
                if (output := await connection.ask(question, OutputChunk)).times == times:
                    return Answer(0, output.data, output.size, skipped=output.skipped)
        return None

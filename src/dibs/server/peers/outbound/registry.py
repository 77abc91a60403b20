"""Manages this site's peers, with a connection to each and a copy of its calendar."""

import asyncio
import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from dibs.model.access.audit import AuditEntry
from dibs.model.errors import BusyError, InvalidError, NotFoundError, nearest
from dibs.model.multi_site import Peer
from dibs.model.protocol.peer_messages import PeerCalendar, Ping, Pong, Refusal, Standings, Steps, Told
from dibs.model.text.escaping import plural, printable, quote_short
from dibs.server.engine.commit_loop import CommitLoop, Timers
from dibs.server.engine.watchers import TIMELINE
from dibs.server.files.store import FileStore
from dibs.server.logs.replication import LogReplicator
from dibs.server.peers.outbound.calendar_cache import CalendarCache
from dibs.server.peers.outbound.coordinator import Coordinator
from dibs.server.peers.outbound.directory import Contact, PeerDirectory
from dibs.system import background
from dibs.system.home import Home

if TYPE_CHECKING:
    from dibs.server.peers.outbound.connection import PeerConnection
    from dibs.server.peers.outbound.remote_runner import RemoteRunner

log = logging.getLogger(__name__)

_JOIN_S = 10.0


@dataclass(frozen=True)
class _PeerEvents:
    """Passes a peer's unsolicited messages to the coordinator or to the copy of the peer's calendar."""

    name: str
    copy: CalendarCache
    commit_loop: CommitLoop
    coordinator: Coordinator

    def on_message(self, message: Told) -> None:
        if isinstance(message, Standings):
            self.coordinator.on_standings(self.name, message.standings)
        elif isinstance(message, PeerCalendar) and self.copy.watchers:
            self.copy.apply_update(message)
        elif isinstance(message, Refusal):
            log.warning("the peer %s refused a message: %s", self.name, printable(message.message))

    def on_revoked(self) -> None:
        note = f"{self.name} has revoked this site's token"
        self.commit_loop.post(partial(self.coordinator.abandon_peer, self.name, note))


class Peers:
    """Adds, removes and looks up peers, and owns the coordinator and the runner of remote jobs."""

    def __init__(
        self,
        home: Home,
        commit_loop: CommitLoop,
        timers: Timers,
        files: FileStore,
        replicator: LogReplicator,
        directory: PeerDirectory,
    ) -> None:
        self._home = home
        self._commit_loop = commit_loop
        self._stores = files, replicator
        self._remote_runner: RemoteRunner | None = None
        self._directory = directory
        self.contacts = directory.contacts
        self.coordinator = Coordinator(commit_loop, timers, self._send)
        for peer in commit_loop.store.peers.peers():
            self.contacts[peer.name] = self._connect(self._new_connection(peer))
        if commit_loop.view.proxies:
            self._ensure_remote_runner()

    def close(self) -> None:
        for contact in self.contacts.values():
            contact.close()
        if self._remote_runner:
            self._remote_runner.close()

    def _ensure_remote_runner(self) -> None:
        """Starts the `RemoteRunner`. Its import loads NATS and the client, which only peering needs."""
        from dibs.server.peers.outbound.remote_runner import RemoteRunner

        self._remote_runner = self._remote_runner or RemoteRunner(
            self._commit_loop, *self._stores, self._directory
        )

    def _new_connection(self, peer: Peer) -> "PeerConnection":
        from dibs.server.peers.outbound.connection import PeerConnection

        return PeerConnection(self._home, peer)

    def _connect(self, connection: "PeerConnection") -> Contact:
        self._ensure_remote_runner()
        copy = CalendarCache(connection, partial(self._commit_loop.watchers.notify, [TIMELINE]))
        run = partial(connection.run, _PeerEvents(connection.name, copy, self._commit_loop, self.coordinator))
        return Contact(connection, copy, background.keep_running("the link to a peer", run))

    def _send(self, name: str, steps: Steps) -> None:
        if contact := self.contacts.get(name):
            contact.connection.tell(steps)

    def named(self, name: str, also: Iterable[str] = ()) -> Contact:
        if name not in self.contacts:
            hint = nearest(name, [*self.contacts, *also]) or "see dibs peer ls"
            raise NotFoundError(f"there is no site {quote_short(name)}", hint)
        return self.contacts[name]

    async def add(self, peer: Peer, actor: str) -> None:
        """Connects to a new peer, and stores it only once it has answered."""
        connection, peer_table = self._new_connection(peer), self._commit_loop.store.peers
        await connection.check_role()
        await connection.find_servers()
        contact = self._connect(connection)

        def step() -> None:
            for name, other in self.contacts.items():
                if other.connection.remote.ticket.fingerprint == connection.remote.ticket.fingerprint:
                    raise InvalidError(
                        f"that site is already the peer {name}", f"dibs peer remove {name} removes it"
                    )
            if any(known.name == peer.name for known in peer_table.peers()):
                raise InvalidError(f"there is already a peer {peer.name}")
            peer_table.put_peer(peer)
            self._audit(actor, "peer.add", peer.name, f"at {connection.remote.addresses[0]}")

        try:
            await connection.ask(Ping(), Pong, _JOIN_S)
            await self._commit_loop.transact(step)
        except BaseException:
            contact.close()
            raise
        self.contacts[peer.name] = contact

    async def remove(self, name: str, force: bool, actor: str) -> int:
        """Removes a peer, and returns the number of this site's bookings there that ended as a result."""
        contact, peer_table = self.named(name), self._commit_loop.store.peers

        def step() -> int:
            parts = [
                part
                for multi_site in peer_table.live_multi_site_bookings()
                for part in multi_site.parts
                if part.site == name
            ]
            if (held := sum(not (part.over and part.answered) for part in parts)) and not force:
                raise BusyError(
                    f"this site has {plural(held, 'booking')} at {name}", "cancel them, or use --force"
                )
            self.coordinator.abandon_peer(name, f"{name} has been removed as a peer")
            peer_table.delete_peer(name)
            self._audit(actor, "peer.remove", name, f"{plural(held, 'booking')} ended" if held else "")
            return held

        held = await self._commit_loop.transact(step)
        self.contacts.pop(name, None)
        await contact.connection.flush()
        contact.close()
        return held

    def _audit(self, actor: str, action: str, name: str, detail: str) -> None:
        self._commit_loop.audit(AuditEntry(self._commit_loop.now, actor, action, name, None, detail))

    async def refresh(self, names: Iterable[str]) -> None:
        await asyncio.gather(*[self.named(name).copy.refresh() for name in names])

    @contextmanager
    def watched(self, names: Iterable[str]) -> Iterator[None]:
        with ExitStack() as stack:
            for name in names:
                stack.enter_context(self.named(name).copy.watched())
            yield

"""Manages this site's peers, with a connection to each and a copy of its calendar."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from dibs.model.access.audit import AuditEntry
from dibs.model.access.tokens import parse_token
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


async def _greet(contact: Contact, must_invite: bool) -> Pong:
    pong = await contact.connection.ask(Ping(), Pong, _JOIN_S)
    if must_invite and not pong.invited:
        raise InvalidError(
            f"that token is not an invitation, so {contact.connection.name} would take no token in return",
            "leave out --lend, or ask for a token from dibs peer invite, which version 0.1.0 lacks",
        )
    return pong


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

    def stored(self, name: str) -> Peer | None:
        return next((peer for peer in self._commit_loop.store.peers.peers() if peer.name == name), None)

    async def add(
        self, peer: Peer, actor: str, must_invite: bool = False, check: Callable[[], None] = lambda: None
    ) -> Pong:
        """Connects to a new peer, and stores it only once it has answered. A repeat changes nothing.

        A peer that answers the same invitation again may replace its token. `check` can refuse in the step.
        """
        if (known := self.stored(peer.name)) and known.token == peer.token:
            return await _greet(self.named(peer.name), must_invite)
        connection = self._new_connection(peer)
        await connection.check_role()
        await connection.find_servers()
        contact = self._connect(connection)

        def step() -> None:
            check()
            known = self.stored(peer.name)
            renewed = known and peer.lent and known.lent == peer.lent
            for other in self._commit_loop.store.peers.peers():
                same_site = parse_token(other.token).fingerprint.hex() == contact.fingerprint
                if same_site and not (renewed and other == known):
                    raise InvalidError(
                        f"that site is already the peer {other.name}",
                        f"dibs peer remove {other.name} removes it",
                    )
                if other == known and not same_site:
                    raise InvalidError(f"there is already a peer {peer.name}")
            if renewed:
                self.coordinator.abandon_peer(peer.name, f"{peer.name} has replaced this site's token")
            self._commit_loop.store.peers.put_peer(peer)
            self._audit(actor, "peer.add", peer.name, f"at {connection.remote.addresses[0]}")

        try:
            pong = await _greet(contact, must_invite)
            await self._commit_loop.transact(step)
        except BaseException:
            contact.close()
            raise
        if replaced := self.contacts.get(peer.name):
            replaced.close()
        self.contacts[peer.name] = contact
        return pong

    def forget(self, name: str, force: bool, actor: str) -> int:
        """Removes a peer, and counts this site's bookings and leases there that end as a result.

        Call it inside a step, and `disconnect` after the commit.
        """
        kinds = Counter(
            "lease" if multi_site.is_lease else "booking"
            for multi_site in self._commit_loop.store.peers.live_multi_site_bookings()
            for part in multi_site.parts
            if part.site == name and not (part.over and part.answered)
        )
        held = " and ".join(plural(count, kind) for kind, count in kinds.items())
        if held and not force:
            raise BusyError(f"this site has {held} at {name}", "cancel or release them, or use --force")
        self.coordinator.abandon_peer(name, f"{name} has been removed as a peer")
        self._commit_loop.store.peers.delete_peer(name)
        self._audit(actor, "peer.remove", name, held and f"{held} ended")
        return kinds.total()

    async def disconnect(self, name: str) -> "PeerConnection | None":
        if (contact := self.contacts.pop(name, None)) is None:
            return None
        await contact.connection.flush()
        contact.close()
        return contact.connection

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

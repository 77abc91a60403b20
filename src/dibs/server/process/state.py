"""What the routes work with."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from dibs.config.settings import Settings
from dibs.model.access.roles import Server, Token
from dibs.model.access.tokens import Ticket
from dibs.model.errors import NotAllowedError, UnreachableError
from dibs.server.api.token_cache import Keyring
from dibs.server.engine.commit_loop import Caller, Site
from dibs.server.engine.selector import Selector
from dibs.server.engine.worker_links import Links
from dibs.server.files.store import FileStore
from dibs.server.logs.replication import Copies
from dibs.server.peers.outbound.registry import Peers
from dibs.system import clock
from dibs.system.home import Home, account_name


@dataclass(frozen=True)
class Term:
    """One spell of leading the site."""

    site: Site
    links: Links
    copies: Copies
    files: FileStore
    selector: Selector | None
    peers: Peers
    valid: Callable[[], bool]


@dataclass
class Node:
    """This server process."""

    home: Home
    settings: Settings
    id: str = ""
    worker: str = ""
    """The name of its built-in worker."""
    owner: str = field(default_factory=account_name)
    started_at: int = field(default_factory=clock.now)
    stopping: asyncio.Event = field(default_factory=asyncio.Event)
    keyring: Keyring = field(default_factory=Keyring)
    record: Server | None = None
    """Its addresses, if it listens on TCP."""
    servers: list[Server] = field(default_factory=list)
    fingerprint: bytes = b""
    term: Term | None = None
    tracing_trouble: str | None = None

    @property
    def leading(self) -> Term | None:
        return self.term if self.term and self.term.valid() else None

    @property
    def name(self) -> str:
        """The site's."""
        return self.settings.name or self.worker

    @property
    def location(self) -> str:
        return self.settings.store or self.home.store

    def token(self, secret: bytes) -> str:
        servers = sorted(self.servers, key=lambda server: server.id != self.id)
        return Ticket(self.fingerprint, secret, tuple(server.api for server in servers)).token()


@dataclass(frozen=True)
class Context:
    """One request's."""

    node: Node
    caller: Caller
    token: Token | None
    """None for the home's owner, on its socket."""

    @property
    def term(self) -> Term:
        if term := self.node.leading:
            return term
        raise UnreachableError("this server stands by", "ask the leader, or wait until there is one")

    @property
    def site(self) -> Site:
        return self.term.site

    def may_see(self, user: str) -> bool:
        return self.caller.admin or self.caller.user == user

    def check_own(self, what: str, user: str) -> None:
        if not self.may_see(user):
            raise NotAllowedError(f"{what} belongs to {user}")

"""The state that routes work with: the server process, the leader's services and a request's context."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from dibs.config.keys import Table
from dibs.config.load import LastStart
from dibs.config.settings import Settings
from dibs.model.access.audit import AuditEntry
from dibs.model.access.roles import Server, Token
from dibs.model.access.tokens import ParsedToken
from dibs.model.errors import NotAllowedError, StoreAwayError, UnreachableError
from dibs.server.api.principal import Principal
from dibs.server.api.token_cache import TokenCache
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.engine.worker_links import WorkerQuestions
from dibs.server.engine.worker_listener import WorkerListener
from dibs.server.files.store import FileStore
from dibs.server.logs.replication import LogReplicator
from dibs.server.notify.notifier import Notifier
from dibs.server.peers.outbound.registry import Peers
from dibs.server.stats.recorder import UseRecorder
from dibs.server.stats.used import UsedViews
from dibs.server.tunnels.relay import TunnelRelay
from dibs.system import clock
from dibs.system.home import Home, account_name


@dataclass(frozen=True)
class LeaderServices:
    """The services that exist only while this server is the leader."""

    commit_loop: CommitLoop
    listener: WorkerListener
    questions: WorkerQuestions
    replicator: LogReplicator
    files: FileStore
    peers: Peers
    notifier: Notifier
    recorder: UseRecorder
    used_views: UsedViews
    valid: Callable[[], bool]


@dataclass(frozen=True)
class BuildEndpoint:
    """Where, and with which keys, a server serves the Remote Execution API while it leads."""

    bound: str
    public: str
    """The `HOST:PORT` by which clients reach the address `bound`."""
    key: bytes
    """The server's private key and its certificate, in PEM."""
    site_certificate: str
    token_key: bytes


@dataclass
class ServerProcess:
    """The state of this server process, whether it is the leader or a standby."""

    home: Home
    settings: Settings
    start: LastStart = field(default_factory=LastStart)
    """The flags and the keys of `config.toml` from which `settings` was parsed."""
    id: str = ""
    worker: str = ""
    """The name of the server's built-in worker."""
    owner: str = field(default_factory=account_name)
    started_at: int = field(default_factory=clock.now)
    stopping: asyncio.Event = field(default_factory=asyncio.Event)
    token_cache: TokenCache = field(default_factory=TokenCache)
    tunnels: TunnelRelay = field(default_factory=TunnelRelay)
    record: Server | None = None
    """The server's addresses, if it listens on TCP."""
    servers: list[Server] = field(default_factory=list)
    fingerprint: bytes = b""
    build_endpoint: BuildEndpoint | None = None
    job_token_key: bytes = field(default_factory=secrets.token_bytes)
    """The key that signs jobs' tokens. `bootstrap.prepare` replaces it with the one in the database."""
    leader: LeaderServices | None = None
    store_outage: StoreAwayError | None = None
    """Why the election cannot reach the database, for as long as it cannot."""
    tracing_trouble: str | None = None
    reconfiguring: asyncio.Lock = field(default_factory=asyncio.Lock)
    """This lock is held during a reload, so that reloads and a change of role take turns."""
    next_flags: Table | None = None
    """The flags that the server starts again with once it has stopped, if it is restarting."""

    def stop(self, next_flags: Table | None = None) -> None:
        """Stops the server, or restarts it with `next_flags`. A stop wins over a restart in progress."""
        if next_flags is None or not self.stopping.is_set():
            self.next_flags = next_flags
        self.stopping.set()

    @property
    def leading(self) -> LeaderServices | None:
        return self.leader if self.leader and self.leader.valid() else None

    def check_store(self) -> None:
        """Raises StoreAwayError if the loss of the database is what keeps this server from serving."""
        leader = self.leading
        if outage := leader.commit_loop.outage if leader else self.store_outage:
            raise outage.repeated()

    @property
    def name(self) -> str:
        """The name of the site."""
        return self.settings.name or self.worker

    @property
    def location(self) -> str:
        return self.settings.store or self.home.store

    def token(self, secret: bytes) -> str:
        servers = sorted(self.servers, key=lambda server: server.id != self.id)
        return ParsedToken(self.fingerprint, secret, tuple(server.api for server in servers)).token()


@dataclass(frozen=True)
class RequestContext:
    """The caller of one request, and the server that handles it."""

    process: ServerProcess
    caller: Principal
    token: Token | None
    """The caller's token. None for the home's owner on the Unix socket, who needs none."""

    @property
    def leader(self) -> LeaderServices:
        self.process.check_store()
        if leader := self.process.leading:
            return leader
        raise UnreachableError("this server is a standby", "ask the leader, or wait until there is one")

    @property
    def commit_loop(self) -> CommitLoop:
        return self.leader.commit_loop

    def audit(
        self,
        action: str,
        subject: int | str = "",
        detail: str = "",
        owner: str | None = None,
        reason: str | None = None,
    ) -> None:
        """Records in the audit log that the caller made a change. Call it inside the step that makes it."""
        commit_loop = self.commit_loop
        commit_loop.audit(
            AuditEntry(commit_loop.now, self.caller.user, action, str(subject), owner, detail, reason)
        )

    def may_see(self, user: str) -> bool:
        return self.caller.admin or self.caller.user == user

    def check_own(self, what: str, user: str) -> None:
        if not self.may_see(user):
            raise NotAllowedError(f"{what} belongs to {user}")

"""The roles and tokens of a site's callers, and the addresses of its servers."""

from enum import StrEnum

from msgspec import Struct


class Role(StrEnum):
    USER = "user"
    ADMIN = "admin"
    WORKER = "worker"
    PEER = "peer"
    BUILD = "build"
    """A user's build tool, which may use the Remote Execution API and nothing else."""
    JOB = "job"
    """A running attempt. Only a batch script may do more than requeue itself. It is never stored."""


class Token(Struct, frozen=True, omit_defaults=True):
    """A token as the database stores it. The secret itself is never stored, only its digest."""

    id: str
    role: Role
    digest: bytes
    created_at: int
    user: str | None = None
    expires_at: int | None = None
    worker: str | None = None
    """The worker whose own credential this is. A worker token with no `worker` lets new machines join."""
    nats_key: str | None = None
    parent: str | None = None
    """The token with which that worker joined."""
    server: str | None = None
    """The server that made this token for its own use."""
    require: tuple[str, ...] = ()
    """For a peer's token, conditions on the labels of the workers that the peer may use."""
    priority: int = 0
    """For a peer's token, the priority of the peer's bookings."""
    invited: str | None = None
    """For a peer's token that is an invitation, the name under which its holder may become a peer here."""
    attempt: tuple[int, int, int] | None = None
    """For a job's token, the key of its attempt."""
    lends: tuple[tuple[str, int], ...] = ()
    """For a peer's token, the most of each site resource that the peer may hold. It gets no others."""


class Server(Struct, frozen=True, omit_defaults=True):
    """A leader or standby server. Each address is `HOST:PORT`."""

    id: str
    api: str
    nats: str | None = None
    route: str | None = None
    """The address at which the other servers' NATS servers connect to this one's."""

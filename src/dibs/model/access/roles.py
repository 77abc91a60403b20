"""Who may speak to a site, and where it can be reached."""

from enum import StrEnum

from msgspec import Struct


class Role(StrEnum):
    USER = "user"
    ADMIN = "admin"
    WORKER = "worker"
    PEER = "peer"


class Token(Struct, frozen=True, omit_defaults=True):
    """What the site keeps of a token. The secret itself is never stored."""

    id: str
    role: Role
    digest: bytes
    created_at: int
    user: str | None = None
    expires_at: int | None = None
    worker: str | None = None
    """The worker whose own credential this is. Without it, a worker token lets machines join."""
    nats_key: str | None = None
    parent: str | None = None
    """The token with which that worker joined."""
    server: str | None = None
    """The server that made it for its own use."""
    require: tuple[str, ...] = ()
    """For a peer: conditions on the labels of the workers that it may use."""
    priority: int = 0
    """That of a peer's bookings."""


class Server(Struct, frozen=True, omit_defaults=True):
    """A leader or standby. Each address is `HOST:PORT`."""

    id: str
    api: str
    nats: str | None = None
    route: str | None = None
    """Where its NATS server meets the others."""

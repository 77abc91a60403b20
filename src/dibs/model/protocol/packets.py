"""What travels on a link, which may drop, repeat, delay and reorder it.

    worker                               server
    Knock(nonce)                  -->
                                  <--    Welcome(nonce, session)
    Up(session, 1, [Hello])       -->
                                  <--    Down(session, 1, [...])

A Hello says what the worker does *not* hold, so an old one must never be believed. Hence the server names
each session, and a worker takes no order from an earlier one once it has knocked. A session's packets are
numbered. Whoever sees a gap gives the session up, and the next Hello puts everything right. An empty packet
is a heartbeat. Questions and their answers stand outside sessions, and are simply asked again.
"""

from msgspec import field

from dibs.model.access.roles import Server
from dibs.model.protocol.worker_messages import Message, ToServer, ToWorker
from dibs.model.records import AttemptKey

PROTOCOL = 1

SessionId = tuple[int, int]
"""The leader's epoch, and a number that it uses once."""


class Connect(Message, tag="Knock"):
    """This and `Refuse` must keep their form in every protocol, so that a mismatch can be told."""

    protocol: int
    nonce: int
    incarnation: str = ""


class Refuse(Message, tag="Refuse"):
    nonce: int
    reason: str
    final: bool = True


class Welcome(Message, tag="Welcome"):
    nonce: int
    session: SessionId
    beat_ms: int
    servers: list[Server] = field(default_factory=list)


class Up(Message, tag="Up"):
    session: SessionId
    number: int
    messages: list[ToServer] = field(default_factory=list)


class Down(Message, tag="Down"):
    session: SessionId
    number: int
    messages: list[ToWorker] = field(default_factory=list)


class Reset(Message, tag="Reset"):
    """The server no longer has this session."""

    session: SessionId


class Lead(Message, tag="Lead"):
    """To every worker, when a server begins to lead or the site's servers change."""

    epoch: int
    servers: list[Server]


class ReadLog(Message, tag="ReadLog"):
    key: AttemptKey
    user: str
    stream: str
    offset: int


class ListKept(Message, tag="ListKept"):
    """Asks for the jobs past this id whose logs the worker keeps, and the leases whose workspaces it does."""

    after: int


class Forget(Message, tag="Forget"):
    jobs: list[int] = field(default_factory=list)
    attempts: list[AttemptKey] = field(default_factory=list)
    leases: list[int] = field(default_factory=list)


class Probe(Message, tag="Probe"):
    """Asks for the worker's clock and version."""


class Question(Message, tag="Question"):
    id: int
    about: ReadLog | ListKept | Forget | Probe


class Answer(Message, tag="Answer"):
    id: int
    data: bytes = b""
    size: int = 0
    """Of the whole log."""
    jobs: list[int] = field(default_factory=list)
    leases: list[int] = field(default_factory=list)
    now: int = 0
    version: str = ""


class LogsGrew(Message, tag="Grew"):
    """These attempts have written more output."""

    keys: list[AttemptKey]


FromWorker = Connect | Up | Answer | LogsGrew
FromServer = Welcome | Refuse | Down | Reset | Lead | Question


def mismatch(protocol: int) -> str | None:
    if protocol == PROTOCOL:
        return None
    older = "worker" if protocol < PROTOCOL else "server"
    return f"this worker speaks protocol {protocol}, and the server {PROTOCOL}: upgrade dibs on the {older}"

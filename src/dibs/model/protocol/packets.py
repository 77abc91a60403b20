"""The packets between a worker and the server. The link may drop, repeat, delay and reorder them.

    worker                               server
    Connect(nonce)                -->
                                  <--    Welcome(nonce, session)
    Up(session, 1, [Hello])       -->
                                  <--    Down(session, 1, [...])

The server concludes from a Hello that the worker does not hold the attempts that it leaves out, so a delayed
old Hello must never be believed. The server therefore gives each session an id, and once a worker has sent
`Connect` it accepts no order from an earlier session.

A session's packets are numbered. The side that sees a gap abandons the session, and the next Hello brings the
server up to date. An empty packet is a heartbeat. Questions and answers are not part of a session: a question
that gets no answer is simply asked again.
"""

from msgspec import field

from dibs.model.access.roles import Server
from dibs.model.protocol.samples import Samples
from dibs.model.protocol.worker_messages import InputTaken, Message, ToServer, ToWorker, WriteInput
from dibs.model.records import AttemptKey

PROTOCOL = 1
ATTEMPT_ENDED = "it has ended"
"""The refusal of a tunnel into an attempt that the worker no longer runs."""

SessionId = tuple[int, int]
"""The leader's epoch, and a number that the leader uses only once."""


class Connect(Message, tag="Knock"):
    """Asks for a new session.

    This and `Refuse` must keep their form in every protocol, so that a mismatch of protocols can be reported.
    """

    protocol: int
    nonce: int
    incarnation: str = ""


class Refuse(Message, tag="Refuse"):
    """Refuses a `Connect`. If the refusal is not `final`, a later one may succeed."""

    nonce: int
    reason: str
    final: bool = True


class Welcome(Message, tag="Welcome"):
    """Accepts a `Connect`, and gives the session's id and the time between heartbeats."""

    nonce: int
    session: SessionId
    beat_ms: int
    servers: list[Server] = field(default_factory=list)
    takes_samples: bool = False
    """Whether the server knows `Samples`, which a server of 0.1.0 would take for a broken link."""


class Up(Message, tag="Up"):
    """Carries a worker's messages to the server."""

    session: SessionId
    number: int
    messages: list[ToServer] = field(default_factory=list)


class Down(Message, tag="Down"):
    """Carries the server's messages to a worker."""

    session: SessionId
    number: int
    messages: list[ToWorker] = field(default_factory=list)


class Reset(Message, tag="Reset"):
    """Tells a worker that the server does not have this session."""

    session: SessionId


class Lead(Message, tag="Lead"):
    """Announces to every worker that a server has become the leader, or that the site's servers changed."""

    epoch: int
    servers: list[Server]


class ReadLog(Message, tag="ReadLog"):
    """Asks for part of an attempt's log."""

    key: AttemptKey
    user: str
    stream: str
    offset: int


class ListKept(Message, tag="ListKept"):
    """Asks which jobs with ids above `after` have logs on the worker, and which leases have workspaces."""

    after: int


class Forget(Message, tag="Forget"):
    """Asks the worker to delete the logs and folders of these jobs, attempts and leases."""

    jobs: list[int] = field(default_factory=list)
    attempts: list[AttemptKey] = field(default_factory=list)
    leases: list[int] = field(default_factory=list)
    logs: list[tuple[AttemptKey, list[int]]] = field(default_factory=list)
    """Attempts that lose only their logs, each with the sizes of the server's copies of its `LOG_FILES`.

    The worker keeps an attempt's logs if one is larger than the server's copy. Expired logs have no sizes.
    """
    finished: list[int] = field(default_factory=list)
    """Ended jobs whose log folders are to be deleted if they are empty."""


class Probe(Message, tag="Probe"):
    """Asks for the worker's clock and version."""

    measure: bool = False
    """Whether also to give its free disk, its load, and which of `digests` its cache has."""
    digests: list[str] = field(default_factory=list)


class OpenTunnel(Message, tag="OpenTunnel"):
    """Asks the worker to join a tunnel to an attempt. `tunnel_frames` describes tunnels."""

    key: AttemptKey
    ticket: str


class Question(Message, tag="Question"):
    id: int
    about: ReadLog | ListKept | Forget | Probe | WriteInput | OpenTunnel


class Answer(Message, tag="Answer"):
    id: int
    data: bytes = b""
    size: int = 0
    """The size of the whole log."""
    jobs: list[int] = field(default_factory=list)
    leases: list[int] = field(default_factory=list)
    now: int = 0
    version: str = ""
    skipped: int = 0
    """How many bytes have been cut from the log between the offset that was asked for and `data`."""
    input: InputTaken | None = None
    refusal: str | None = None
    """Why a tunnel cannot be opened."""
    free_disk_bytes: int | None = None
    load: float | None = None
    held: list[bool] | None = None


class LogsGrew(Message, tag="Grew"):
    """Reports that these attempts have written more output."""

    keys: list[AttemptKey]


FromWorker = Connect | Up | Answer | LogsGrew | Samples
FromServer = Welcome | Refuse | Down | Reset | Lead | Question


def mismatch(protocol: int) -> str | None:
    """Returns the reason to refuse a worker that has this protocol, if there is one."""
    if protocol == PROTOCOL:
        return None
    older = "worker" if protocol < PROTOCOL else "server"
    return f"this worker speaks protocol {protocol}, and the server {PROTOCOL}: upgrade dibs on the {older}"

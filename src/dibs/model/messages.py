"""What the server and a worker say to each other. Times are on the sender's clock."""

from msgspec import Struct, field

from dibs.model.records import AttemptKey, Machine, Outcome
from dibs.model.resources import Amounts

PROTOCOL = 1


class Message(Struct, tag=True, omit_defaults=True):
    pass


class Start(Message):
    """Run an attempt. Its text is packed, as `dibs.model.text` describes."""

    key: AttemptKey
    grant: Amounts
    argv: list[str]
    cwd: str
    environment: bytes
    """The submitter's, as JSON. It passes through unparsed, and `variables` are laid over it."""
    variables: dict[str, str]
    umask: int
    grace_ms: int
    limit_ms: int | None = None
    stdin: str | None = None
    warning: tuple[str, int] | None = None
    """A signal, and how many milliseconds before the limit to send it."""
    workspace: int | None = None
    """The lease whose workspace it shares."""
    window_ms: int | None = None
    """If set: start only in place of a finished attempt with an equal grant, and only this soon."""


class Stop(Message):
    """TERM, the grace, then KILL."""

    key: AttemptKey
    grace_ms: int | None = None
    """A shorter one than the attempt's own."""


class Limit(Message):
    key: AttemptKey
    limit_ms: int | None


class Recall(Message):
    """Return everything in the window."""


class Ack(Message):
    """These results are in the record."""

    keys: list[AttemptKey]


class Refuse(Message):
    reason: str


class Result(Message):
    """Every process of the attempt has gone. The reason is `cancelled` if a Stop ended it."""

    key: AttemptKey
    started_at: int
    outcome: Outcome


class Status(Struct, frozen=True, omit_defaults=True):
    paused: str | None = None
    """Why the worker can take nothing now."""
    foreign_devices: tuple[str, ...] = ()
    """GPUs that are in use outside dibs."""


class Report(Message):
    sent_at: int
    started: list[tuple[AttemptKey, int]] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    returned: list[AttemptKey] = field(default_factory=list)
    """Attempts that never started and never will."""
    status: Status | None = None


class Hello(Message):
    """Opens a session. The report has every attempt that is running or whose result is unacknowledged."""

    protocol: int
    machine: Machine
    pid: int
    report: Report


ToWorker = Start | Stop | Limit | Recall | Ack | Refuse
ToServer = Hello | Report

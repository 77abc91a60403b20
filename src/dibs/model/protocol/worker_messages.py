"""What the server and a worker say to each other. Times are on the sender's clock."""

from collections.abc import Sequence

from msgspec import Struct, field

from dibs.model.records import AttemptKey, Outcome, WorkerInfo
from dibs.model.resources import Amounts, Limits

INLINE_BYTES = 32 * 2**10
"""A larger pickle goes through the file store."""
IMAGE_FILE = ".sif"
"""An image whose name ends so is a file, which Apptainer runs."""


class Message(Struct, omit_defaults=True):
    """Each message spells out its `tag`, which is its name on the wire and on disk, and never changes.

    A message may gain fields that have defaults, which an older reader passes over.
    """


class Files(Struct, frozen=True, omit_defaults=True):
    """What a task has before it runs, and what is kept of it. Paths are relative, and trees are digests."""

    private: bool = False
    subfolder: str = ""
    """Where the job runs, inside the private folder."""
    snapshot: str | None = None
    inputs: str | None = None
    input_paths: Sequence[str] = ()
    """The parts of `inputs` that this task has."""
    passed: Sequence[str] = ()
    """The outputs of the jobs that it waited for."""
    replaced: Sequence[str] = ()
    """Where those jobs were to leave outputs. The snapshot and the inputs count for nothing there."""
    prepare: str | None = None
    outputs: Sequence[str] = ()
    image: str | None = None
    image_id: str | None = None
    entrypoint: str | None = None
    """In place of the image's own. If it is empty, the command runs by itself."""


class Pickled(Struct, frozen=True, omit_defaults=True):
    """A pickle, or its digest in the file store."""

    data: bytes = b""
    digest: str = ""


class FunctionCall(Struct, frozen=True):
    """A function to call in a host. `dibs.model.jobs.function_calls` describes the fields."""

    executor: str
    python: str
    path: list[str]
    function: Pickled
    arguments: Pickled
    needs_folder: bool
    """If not, it may run in its account's home on a worker that lacks its folder."""


class Start(Message, tag="Start"):
    """Run an attempt. Its text is packed, as `dibs.model.text.escaping` describes."""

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
    user: str = ""
    admin: bool = False
    localised: tuple[str, ...] = ()
    """Variables that the submitter's machine set and this one replaces, or for PATH adds to."""
    same_folder: bool = True
    """Every task of the job has this `cwd`."""
    terminal: tuple[int, int] | None = None
    """Run it on a terminal with this many rows and columns."""
    files: Files | None = None
    prepare_only: bool = False
    """Prepare, say so, and wait for another Start."""
    call: FunctionCall | None = None
    """With this, `argv` is the interpreter."""
    limits: str = ""
    """The submitter's niceness and soft limits, as text, which costs each task least."""
    shell: bool = False
    """It was dibs that put /bin/sh in `argv`, so another shell may stand in for it."""
    prepared_ms: int = 0
    """How long it has held its room already, while it prepared."""


class StopAttempt(Message, tag="Stop"):
    """TERM, the grace, then KILL."""

    key: AttemptKey
    grace_ms: int | None = None
    """A shorter one than the attempt's own."""


class Limit(Message, tag="Limit"):
    key: AttemptKey
    limit_ms: int | None


class Discard(Message, tag="Discard"):
    """Forget an attempt that was sent to prepare. Unlike Stop, this has no answer."""

    key: AttemptKey


class Keys(Message, tag="Keys"):
    """Input for an attempt that has a terminal."""

    key: AttemptKey
    data: bytes = b""
    size: tuple[int, int] | None = None


class Recall(Message, tag="Recall"):
    """Return everything in the window."""


class Ack(Message, tag="Ack"):
    """These results are in the record."""

    keys: list[AttemptKey]


class UnknownAttempts(Message, tag="Disown"):
    """The record does not have these attempts on this worker, so their results changed nothing."""

    keys: list[AttemptKey]


class Result(Message, tag="Result"):
    """Every process of the attempt has gone, but for a host. The reason is `cancelled` if a Stop ended it."""

    key: AttemptKey
    started_at: int
    outcome: Outcome
    reply: Pickled | None = None
    """What a call returned or raised. A keeper leaves it empty if it is in a file."""
    ran_ms: int | None = None
    """How long it held its room, by a clock that is never set."""


class CannotRunHere(Message, tag="Unfit"):
    """The attempt did not start, because this worker lacks what another may have."""

    key: AttemptKey
    detail: str
    whole_job: bool = False
    """The same would go for all the tasks of its job."""
    full: bool = False
    """What it lacks is the space for the task's inputs."""


class Status(Struct, frozen=True, omit_defaults=True):
    paused: str | None = None
    """Why the worker can take nothing now."""
    foreign_devices: tuple[str, ...] = ()
    """GPUs that are in use outside dibs."""
    stalled: tuple[tuple[AttemptKey, str], ...] = ()
    """The attempts that wait because their output cannot be stored, each with the cause."""


class Report(Message, tag="Report"):
    sent_at: int
    started: list[tuple[AttemptKey, int]] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    returned: list[AttemptKey] = field(default_factory=list)
    """Attempts that never started and never will."""
    status: Status | None = None
    refused: list[AttemptKey] = field(default_factory=list)
    """Returned for lack of room."""
    unfit: list[CannotRunHere] = field(default_factory=list)
    cancelled: list[AttemptKey] = field(default_factory=list)
    """Attempts whose tasks are to be cancelled, at the word of whoever runs the worker."""
    preparing: list[AttemptKey] = field(default_factory=list)
    """In a Hello."""
    prepared: list[AttemptKey] = field(default_factory=list)
    lined_up: list[AttemptKey] = field(default_factory=list)
    """In a Hello: what is left of a window. Keepers have these, and may yet start them."""
    holds: list[int] = field(default_factory=list)
    """In a Hello: the marks of the largest files in its cache."""


class Hello(Message, tag="Hello"):
    """Opens a session. The report has every attempt that is running or whose result is unacknowledged."""

    machine: WorkerInfo
    pid: int
    report: Report
    door: tuple[str, int] | None = None
    """The socket at which people attach to it, and the id of the account that listens there."""
    ceilings: Limits = ()
    """The niceness and hard limits that it was started under, and cannot free its jobs of."""
    version: str = "0.1.0"


class Goodbye(Message, tag="Goodbye"):
    """The worker is stopping."""


ToWorker = Start | StopAttempt | Limit | Keys | Discard | Recall | Ack | UnknownAttempts
ToServer = Hello | Report | Goodbye

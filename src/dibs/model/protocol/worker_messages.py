"""The messages that the server and a worker exchange. Times are on the sender's clock."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from dibs.model.jobs.spec import ProcessOptions
from dibs.model.records import AttemptKey, Outcome, WorkerInfo
from dibs.model.resources import Amounts, Limits
from dibs.model.states import decode_reason, encode_reason

INLINE_BYTES = 32 * 2**10
"""A pickle that is larger than this goes through the file store."""
IMAGE_FILE = ".sif"
"""An image whose name has this suffix is a file, which Apptainer runs."""
THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "BLIS_NUM_THREADS"),
    *("NUMEXPR_NUM_THREADS", "NUMBA_NUM_THREADS", "RAYON_NUM_THREADS"),
)
"""The variables that a worker which pins a job sets to the number of its CPUs."""


class Message(Struct, omit_defaults=True):
    """The base class of all messages. Each spells out its `tag`: its name on the wire and on disk.

    A tag never changes. A message may gain fields that have defaults, which an older reader ignores.
    """


class Files(Struct, frozen=True, omit_defaults=True):
    """The files and image that a task needs, and the outputs to store.

    Paths are relative; trees are digests.
    """

    private: bool = False
    """Whether the task runs in a private folder that the worker makes for it."""
    subfolder: str = ""
    """The folder in which the job runs, relative to the private folder."""
    snapshot: str | None = None
    inputs: str | None = None
    input_paths: Sequence[str] = ()
    """The parts of `inputs` that this task gets."""
    passed: Sequence[str] = ()
    """The outputs of the jobs that the task waited for."""
    replaced: Sequence[str] = ()
    """The paths at which those jobs were to leave outputs. The snapshot and the inputs are ignored there."""
    prepare: str | None = None
    outputs: Sequence[str] = ()
    image: str | None = None
    image_id: str | None = None
    entrypoint: str | None = None
    """Replaces the image's own entrypoint. If it is empty, the command runs by itself."""
    requeue_on: tuple[str, ...] = ()
    """The ends that are no failure, so that the private folder need not be kept."""
    action: bool = False
    """Whether the task is a build's action, which runs by the rules of the Remote Execution API.

    Its environment is exact, and the parents of its outputs are made beforehand. An output may be missing, a
    link among the outputs is never followed, and the private folder is not kept after a failure.
    """


class Pickled(Struct, frozen=True, omit_defaults=True):
    """A pickle, or its digest in the file store."""

    data: bytes = b""
    digest: str = ""


class FunctionCall(Struct, frozen=True, omit_defaults=True):
    """A function to call in an interpreter. `dibs.model.jobs.function_calls` describes the fields."""

    executor: str
    python: str
    path: list[str]
    function: Pickled
    arguments: Pickled
    needs_folder: bool
    """If false, the call may run in its account's home on a worker that lacks its folder."""
    initializer: Pickled | None = None


class Start(Message, ProcessOptions, tag="Start"):
    """Tells a worker to run an attempt. Its text is packed, as `dibs.model.text.escaping` describes."""

    key: AttemptKey
    grant: Amounts
    argv: list[str]
    cwd: str
    environment: bytes
    """The submitter's environment, as JSON. It is passed on unparsed, and `variables` override it."""
    variables: dict[str, str]
    umask: int
    grace_ms: int
    limit_ms: int | None = None
    stdin: str | None = None
    warning: tuple[str, int] | None = None
    """A signal, and how many milliseconds before the limit to send it."""
    workspace: int | None = None
    """The lease whose workspace the attempt shares."""
    window_ms: int | None = None
    """If set, the task is for the prefetch window.

    It may start only in place of a finished attempt with an equal grant, and only within this time.
    """
    user: str = ""
    admin: bool = False
    localised: tuple[str, ...] = ()
    """Variables from the submitter's machine that the worker replaces with its own, or for PATH extends."""
    same_folder: bool = True
    """Whether every task of the job has this `cwd`."""
    terminal: tuple[int, int] | None = None
    """If set, the attempt runs on a terminal with this many rows and columns."""
    files: Files | None = None
    prepare_only: bool = False
    """If true, the worker prepares the attempt, reports that it is ready, and waits for another Start."""
    defers_step: bool = False
    """With `prepare_only`: the prepare command has needs of its own, and is left for a later Start."""
    runs_step: bool = False
    """With `prepare_only`: this is that Start, and `grant` is held until the prepare command has ended."""
    call: FunctionCall | None = None
    """The function call to run. If this is set, `argv` starts the interpreter."""
    limits: str = ""
    """The submitter's niceness and soft limits. They are text, because that costs each task the least."""
    shell: bool = False
    """Whether dibs put /bin/sh in `argv`, so that another shell may stand in for it."""
    prepared_ms: int = 0
    """How long the attempt has held its capacity already, while it was being prepared."""
    max_log_bytes: int | None = None
    """The most that is kept of each stream of output. See `dibs.system.capped_logs`."""
    own_threads: tuple[str, ...] = ()
    """Those of `THREAD_VARIABLES` that the submitter set on purpose."""


class StopAttempt(Message, tag="Stop"):
    """Tells a worker to stop an attempt: with TERM, and after the grace period with KILL."""

    key: AttemptKey
    grace_ms: int | None = None
    """A grace period to use if it is shorter than the attempt's own."""


class Limit(Message, tag="Limit"):
    """Changes the time limit of an attempt."""

    key: AttemptKey
    limit_ms: int | None


class Discard(Message, tag="Discard"):
    """Tells a worker to forget an attempt that was sent to prepare. Unlike StopAttempt, it has no answer."""

    key: AttemptKey


class Keys(Message, tag="Keys"):
    """Carries input, or a new size, to an attempt's terminal."""

    key: AttemptKey
    data: bytes = b""
    size: tuple[int, int] | None = None


class Notice(Message, tag="Notice"):
    """Shows a line from dibs on an attempt's terminal, or else in its stderr.

    It is sent only about attempts that the worker has sampled, so a worker of 0.1.0 never gets it.
    """

    key: AttemptKey
    text: str


class SendSignal(Message, tag="Signal"):
    """Sends a user's signal to a running attempt. A worker of 0.1.0 must not be sent this."""

    key: AttemptKey
    name: str
    """The signal's name, such as SIGUSR1."""
    to: str
    """`first` for the command or script, `all` for every process, or `tasks` for those that do the work."""


class SetPaused(Message, tag="SetPaused"):
    """Tells a worker to pause or resume an attempt. It is safe to repeat, and is then answered again.

    It is sent only to a worker whose `WorkerInfo` says that it pauses.
    """

    key: AttemptKey
    number: int
    """Counts the attempt's orders from 1. Only the latest order is answered."""
    paused: bool
    spare_bytes: int = 0
    """The RAM that is set aside for the GPUs' memory. The pause fails if more is needed."""


class PauseState(Message, tag="PauseState"):
    """Answers a `SetPaused` that has been carried out. An attempt that cannot resume gets a `Result`."""

    key: AttemptKey
    number: int
    paused: bool
    """True once every process has stopped and has left the GPUs."""
    gpu_bytes: Annotated[int, Meta(ge=0)] = 0
    """How much of the GPUs' memory is in RAM."""
    paused_ms: Annotated[int, Meta(ge=0, le=2**53)] = 0
    """For how long in all the clock of the attempt's time limit has stood still."""
    failure: str | None = None
    """Why the attempt could not be paused. It is running as before."""


class WriteInput(Message, tag="WriteInput"):
    """Carries a block of an attempt's standard input. It is a question, so it may be lost or repeated."""

    key: AttemptKey
    offset: int
    data: bytes = b""
    end: bool = False


class InputTaken(Message, tag="InputTaken"):
    """Answers `WriteInput`, once the keeper could take another block, with all that it has taken."""

    key: AttemptKey
    taken: int
    crc32: int
    closed: bool = False


class Recall(Message, tag="Recall"):
    """Tells a worker to return every task in its prefetch window."""


class Ack(Message, tag="Ack"):
    """Confirms that these results are in the database, so the worker may forget them."""

    keys: list[AttemptKey]


class UnknownAttempts(Message, tag="Disown"):
    """Reports that the database does not have these attempts on this worker, so their results are void."""

    keys: list[AttemptKey]


class Result(Message, tag="Result"):
    """Reports how an attempt ended. The reason is `cancelled` if a StopAttempt ended it.

    Every process of the attempt has gone, apart from an interpreter that stays for the next function call.
    """

    key: AttemptKey
    started_at: int
    outcome: Outcome
    reply: Pickled | None = None
    """The value or exception of a function call. A keeper leaves it empty if the reply is in a file."""
    ran_ms: int | None = None
    """How long the attempt held its capacity, by the monotonic clock."""
    machine_fault: bool = False
    """Whether the attempt failed to start because of the machine, and not because of the job."""
    exact_reason: str | None = None
    """On the way to the server, the reason if the outcome has only the nearest one that 0.1.0 knows."""

    def encoded(self) -> "Result":
        """Returns the result in a form that every server can decode."""
        nearest, exact = encode_reason(self.outcome.reason)
        if exact is None:
            return self
        return replace(self, outcome=replace(self.outcome, reason=nearest), exact_reason=exact)

    def decoded(self) -> "Result":
        if self.exact_reason is None:
            return self
        reason = decode_reason(self.outcome.reason, self.exact_reason)
        return replace(self, outcome=replace(self.outcome, reason=reason), exact_reason=None)


class CannotRunHere(Message, tag="Unfit"):
    """Reports that an attempt did not start, because this worker lacks something that another may have."""

    key: AttemptKey
    detail: str
    whole_job: bool = False
    """Whether the same would happen to every task of the job."""
    full: bool = False
    """Whether what the worker lacks is disk space for the task's inputs."""
    machine_fault: bool = False
    """Whether the machine is broken, and does not merely lack something that this job needs."""


class Outsider(Struct, frozen=True, omit_defaults=True):
    """A process on a GPU that dibs has not granted to it. Only its pid is known if it is hidden."""

    pid: int
    program: str | None = None
    account: str | None = None
    user: str | None = None
    """The site's name for the person who runs the process."""
    attempt: AttemptKey | None = None
    """The attempt that the process belongs to, if it is one of dibs's own that has strayed."""


class GpuStatus(Struct, frozen=True, omit_defaults=True):
    """What is wrong with one GPU, and who uses it outside dibs."""

    id: str
    fault: str | None = None
    """Why the GPU cannot be used, as words that follow its name, such as "is lost"."""
    ends_work: bool = False
    """Whether the fault also ruins the attempts that are on the GPU."""
    outsiders: tuple[Outsider, ...] = ()
    unlisted_use: bool = False
    """Whether much of its memory is taken by processes that the driver does not list."""


class Status(Struct, frozen=True, omit_defaults=True):
    """The conditions on a worker that affect which tasks it can take."""

    paused: str | None = None
    """Why the worker can take no tasks at present."""
    foreign_devices: tuple[str, ...] = ()
    """GPUs that are in use outside dibs."""
    stalled: tuple[tuple[AttemptKey, str], ...] = ()
    """The attempts that wait because their output cannot be stored, each with the cause."""
    gpus: tuple[GpuStatus, ...] = ()
    """The GPUs that have a fault, or that are in use outside dibs."""


class Report(Message, tag="Report"):
    """Tells the server what has changed on a worker since its last report."""

    sent_at: int
    started: list[tuple[AttemptKey, int]] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    returned: list[AttemptKey] = field(default_factory=list)
    """Attempts that never started and never will."""
    status: Status | None = None
    refused: list[AttemptKey] = field(default_factory=list)
    """Attempts that were returned for lack of capacity."""
    unfit: list[CannotRunHere] = field(default_factory=list)
    cancelled: list[AttemptKey] = field(default_factory=list)
    """Attempts whose tasks are to be cancelled, at the request of whoever runs the worker."""
    preparing: list[AttemptKey] = field(default_factory=list)
    """The attempts that are still being prepared. Only the report in a Hello has these."""
    prepared: list[AttemptKey] = field(default_factory=list)
    steps_done: list[AttemptKey] = field(default_factory=list)
    """Those of `prepared` whose Start with `runs_step` has been carried out."""
    lined_up: list[AttemptKey] = field(default_factory=list)
    """The attempts in keepers' prefetch queues, which may yet start. Only the report in a Hello has these."""
    holds: list[int] = field(default_factory=list)
    """Short hashes of the largest files in the worker's cache. Only the report in a Hello has these."""
    pauses: list[PauseState] = field(default_factory=list)


class Hello(Message, tag="Hello"):
    """Opens a session. The report has every attempt that is running or whose result is unacknowledged."""

    machine: WorkerInfo
    pid: int
    report: Report
    door: tuple[str, int] | None = None
    """The name of the socket at which users attach to the worker, and the id of the account that listens."""
    ceilings: Limits = ()
    """The niceness and hard limits that the worker was started under, and cannot lift for its jobs."""
    version: str = "0.1.0"
    enforcement: dict[str, str | None] = field(default_factory=dict)
    """With `--enforce`, each kind of enforcement: None if the worker applies it, and otherwise why not."""
    gpu_pause_trouble: str | None = None
    """With `--pause-gpus`, why the worker cannot pause jobs on GPUs."""


class Goodbye(Message, tag="Goodbye"):
    """Tells the server that the worker is stopping."""


ToWorker = (
    Start
    | StopAttempt
    | Limit
    | Keys
    | Notice
    | SendSignal
    | SetPaused
    | Discard
    | Recall
    | Ack
    | UnknownAttempts
)
ToServer = Hello | Report | Goodbye

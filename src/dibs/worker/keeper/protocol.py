"""The messages that a worker and its keepers exchange.

A keeper outlives an upgrade, and a worker that has not been restarted starts keepers of the new version. Both
sides therefore skip messages that they do not know, and no tag or field name here may change.
"""

from msgspec import Struct, field

from dibs.model.protocol.samples import Cores, Count
from dibs.model.protocol.worker_messages import (
    CannotRunHere,
    InputTaken,
    Keys,
    Limit,
    Message,
    Notice,
    PauseState,
    Recall,
    Result,
    SendSignal,
    SetPaused,
    Start,
    StopAttempt,
    WriteInput,
)
from dibs.model.records import AttemptKey


class Sandbox(Struct, frozen=True):
    """The path of bubblewrap, and the folders that it hides or makes read-only for other users' jobs."""

    program: str
    hidden: list[str]
    read_only: list[str]
    hidden_files: tuple[str, ...] = ()


class Confinement(Struct, frozen=True):
    """How a worker with `--enforce` holds an attempt to its grant, apart from choosing its CPUs."""

    hidden_files: tuple[str, ...]
    """The device files of the GPUs that are not the attempt's own."""
    variables: dict[str, str]
    """The variables that name the attempt's GPUs once the others are hidden."""
    cgroup: bool


class Launch(Message, tag="Launch"):
    """Tells a keeper to run an attempt, and how this worker has chosen to run it."""

    start: Start
    workspaces: str
    account: str | None = None
    """The account to run the attempt as, if that is not the keeper's own."""
    sandbox: Sandbox | None = None
    folder: str | None = None
    """The attempt's private folder."""
    engine: str | None = None
    """The path of the container engine that runs the attempt's image."""
    last_call: bool = False
    """Whether the interpreter must be stopped before this function call's result is sent."""
    gpu_uuids: dict[str, str] = field(default_factory=dict)
    """The UUID of each GPU, by the id that the site knows, for the container engine."""
    gpu_files: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The device files of each GPU, likewise."""
    gpu_vendor: str | None = None
    """Who made the worker's GPUs, if a driver knows them."""
    hears_stalls: bool = False
    """Whether the worker knows `Stalled`. A worker of 0.1.0 would take a keeper that sent it for dead."""
    confinement: Confinement | None = None
    cpus: tuple[int, ...] = ()
    """The CPUs to which a confined attempt is pinned."""


class PrefetchTasks(Message, tag="LineUp"):
    """Adds tasks to the keeper's prefetch queue, which `dibs.worker.keeper.prefetch` describes."""

    behind: AttemptKey
    """The attempt that the worker believes to be last in the queue, or running if the queue is empty."""
    latest: int
    """The latest time at which these tasks may start."""
    launches: list[Launch]


class OverGpuMemory(Message, tag="OverGpuMemory"):
    """Tells a keeper to kill its attempt, which has taken more than its share of a GPU's memory."""

    key: AttemptKey
    detail: str


class ChangePause(Message, tag="ChangePause"):
    """Passes on a `SetPaused`, with what the keeper needs in order to carry it out."""

    order: SetPaused
    gpu_uuids: tuple[str, ...] = ()
    """The GPUs that the attempt must leave."""
    cpus: tuple[int, ...] = ()
    """The CPUs to which a confined attempt is pinned from now on."""
    refusal: str | None = None
    """Why a pause must fail, unless the attempt is paused already, which only its keeper knows."""

    @property
    def key(self) -> AttemptKey:
        return self.order.key


class Dropped(Message, tag="Dropped"):
    """Reports that the keeper has emptied its prefetch queue, so none of those attempts will begin."""


class Ready(Message, tag="Ready"):
    """Greets a worker. The keeper has handled all that earlier workers sent, so its journal is up to date."""

    unwritten: list[Result]
    """The results that a full disk has kept out of the journal."""
    idle: bool = False
    """Whether the keeper has no attempt. A worker that cannot read the whole journal may think it has."""
    pid: int = 0
    """The keeper's process id. A keeper of 0.1.0 gives it only in its journal."""
    has_tunnels: bool = False
    """Whether the keeper knows `Enter`."""
    can_pause: bool = False
    """Whether the keeper knows `ChangePause`."""
    last_change: ChangePause | None = None
    """The last order to pause or resume the running attempt."""
    pause_state: PauseState | None = None
    """The answer to that order, if the order has been carried out."""


class Stalled(Message, tag="Stalled"):
    """Reports the errno that keeps the attempt's output from being stored, or None once it can be."""

    error: int | None


class Declined(Message, tag="Declined"):
    """Reports that an attempt could not begin because of a fault of the machine, such as a full disk."""

    key: AttemptKey
    reason: str


class Measure(Message, tag="Measure"):
    """Asks a keeper what its attempt is using. A keeper of 0.1.0 must not be sent this."""

    key: AttemptKey


class Measured(Message, tag="Measured"):
    """Answers `Measure`. None means unknown."""

    key: AttemptKey
    cpu: Cores | None = None
    mem_bytes: Count | None = None
    container_pid: Count | None = None
    """The first process of the attempt's Docker container."""


class Retire(Message, tag="Retire"):
    """Tells a keeper to exit. Every result has been acknowledged, and no more work will come."""


class StopInterpreter(Message, tag="Cool"):
    """Tells a keeper to stop its idle interpreter. The keeper sends it back once its processes have gone."""


class Enter(Message, tag="Enter"):
    """Tells a keeper to serve a tunnel into its attempt. The tunnel's socket comes with the message."""

    key: AttemptKey


class NeedPickle(Message, tag="Want"):
    """Asks for a pickle from the file store. The keeper asks each new worker until one answers."""

    key: AttemptKey
    digest: str


class Fetched(Message, tag="Fetched"):
    """Answers `NeedPickle`: the pickle is in its file, unless `trouble` says why not."""

    key: AttemptKey
    trouble: str | None = None


AttemptOrder = StopAttempt | OverGpuMemory | Limit | Keys | Notice | SendSignal | WriteInput | ChangePause
"""The orders for a running attempt."""
ToKeeper = (
    Launch | PrefetchTasks | Recall | AttemptOrder | Measure | Retire | StopInterpreter | Fetched | Enter
)
FromKeeper = (
    Ready
    | Result
    | Declined
    | CannotRunHere
    | Dropped
    | StopInterpreter
    | NeedPickle
    | Stalled
    | InputTaken
    | Measured
    | PauseState
)


def pickle_file_name(key: AttemptKey, kind: str) -> str:
    """Returns the name of the file that holds a large pickle, in the keeper's log folder."""
    return f"{key[0]}.{key[1]}.{key[2]}.{kind}"

"""The messages that a worker and its keepers exchange.

A keeper outlives an upgrade, and a worker that has not been restarted starts keepers of the new version. Both
sides therefore skip messages that they do not know, and no tag or field name here may change.
"""

from msgspec import Struct, field

from dibs.model.protocol.worker_messages import (
    CannotRunHere,
    Keys,
    Limit,
    Message,
    Recall,
    Result,
    Start,
    StopAttempt,
)
from dibs.model.records import AttemptKey


class Sandbox(Struct, frozen=True):
    program: str
    hidden: list[str]
    read_only: list[str]


class Launch(Message, tag="Launch"):
    """An attempt, and how this worker has chosen to run it."""

    start: Start
    workspaces: str
    account: str | None = None
    """The account to run it as, where that is not the keeper's own."""
    sandbox: Sandbox | None = None
    folder: str | None = None
    """Its private one."""
    engine: str | None = None
    """What runs its image."""
    last_call: bool = False
    """Its host must have gone before its result is given."""
    gpu_uuids: dict[str, str] = field(default_factory=dict)
    """For its image, by the ids that the site knows."""
    hears_stalls: bool = False
    """The worker knows `Stalled`. A worker of 0.1.0 would take the keeper that sent it for dead."""


class PrefetchTasks(Message, tag="LineUp"):
    """More for the lineup, which `dibs.worker.keeper.prefetch` describes."""

    behind: AttemptKey
    latest: int
    launches: list[Launch]


class Dropped(Message, tag="Dropped"):
    """Nothing that is lined up behind the present attempt will begin."""


class Ready(Message, tag="Ready"):
    """Greets a worker. All that an earlier worker sent has been acted on, so the journal can be believed."""

    unwritten: list[Result]
    idle: bool = False
    """It has no attempt, whatever a worker that cannot read all of its journal may think."""


class Stalled(Message, tag="Stalled"):
    """The attempt's output cannot be stored, for the reason with this number. With None it can again."""

    error: int | None


class Declined(Message, tag="Declined"):
    key: AttemptKey
    reason: str


class Retire(Message, tag="Retire"):
    """Every result has been acknowledged, and no more work will come."""


class StopInterpreter(Message, tag="Cool"):
    """End the idle host. The keeper says it back once all its processes have gone."""


class NeedPickle(Message, tag="Want"):
    """A call needs a pickle from the file store. It is asked of each new worker until one answers."""

    key: AttemptKey
    digest: str


class Fetched(Message, tag="Fetched"):
    key: AttemptKey
    trouble: str | None = None


ToKeeper = Launch | PrefetchTasks | Recall | StopAttempt | Limit | Keys | Retire | StopInterpreter | Fetched
FromKeeper = Ready | Result | Declined | CannotRunHere | Dropped | StopInterpreter | NeedPickle | Stalled


def spool_name(key: AttemptKey, kind: str) -> str:
    """Of a file for a large pickle, in the folder of a keeper's logs."""
    return f"{key[0]}.{key[1]}.{key[2]}.{kind}"

"""A keeper's file of what it began and how that ended, and what a keeper and its worker say to each other.

A keeper writes `Begun` before it spawns, so an attempt that no journal has was never started. The file is not
synced: after a reboot the worker has a new incarnation, and the server counts what is missing as lost.

A keeper outlives an upgrade, and a worker that has yet to be restarted starts keepers of the new version. So
each side passes over messages that it does not know, and every kind of record has its attempt's `key`.
"""

import os
from contextlib import suppress

from msgspec import DecodeError, Struct, ValidationError, convert, field

from dibs.link.frames import Reader, frame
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
from dibs.model.records import AttemptKey, Outcome
from dibs.model.resources import Amounts
from dibs.model.states import Reason
from dibs.system import clock


class Sandbox(Struct, frozen=True):
    program: str
    hidden: list[str]
    read_only: list[str]


class Begun(Message, tag="Begun"):
    key: AttemptKey
    at: int
    grant: Amounts
    keeper_pid: int
    container: tuple[str, str, str | None] | None = None
    """The engine, the container's name and the account, which is all that it takes to remove it."""
    container_home: str | None = None
    """The folder that stands for the account's home in the container."""
    grace_ms: int = 0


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


def host_kind(launch: Launch) -> tuple[object, ...] | None:
    """Calls may share a host if this is equal."""
    if (call := (start := launch.start).call) is None:
        return None
    return (
        *(start.user, start.admin, launch.account, launch.sandbox, start.grant, start.workspace),
        *(start.argv, start.cwd, start.environment, start.localised, start.umask, start.limits),
        *(call.python, call.path, call.needs_folder),
    )


def spool_name(key: AttemptKey, kind: str) -> str:
    """Of a file for a large pickle, in the folder of a keeper's logs."""
    return f"{key[0]}.{key[1]}.{key[2]}.{kind}"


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


class Journal:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._size = 0

    def append(self, record: Begun | Result) -> None:
        data, written = frame(record), 0
        try:
            while written < len(data):
                written += os.pwrite(self._fd, data[written:], self._size + written)
        except OSError:
            os.ftruncate(self._fd, self._size)  # A full disk has cut the record short.
            raise
        self._size += written


class Contents(Struct):
    results: dict[AttemptKey, Result] = field(default_factory=dict)
    unfinished: Begun | None = None
    whole: bool = True
    """If not, the keeper may have begun attempts that are missing here."""

    def has(self, key: AttemptKey) -> bool:
        return key in self.results or (self.unfinished is not None and self.unfinished.key == key)

    def add(self, record: Begun | Result) -> None:
        if self.unfinished and self.unfinished.key != record.key:
            self.give_up(self.unfinished)
        self.unfinished = record if isinstance(record, Begun) else None
        if isinstance(record, Result):
            self.results[record.key] = record

    def add_unknown(self, fields: object) -> None:
        """Whatever else a record means, the attempt that it names has begun."""
        try:
            key = convert(fields, _AnyRecord).key
        except ValidationError:
            self.whole = False
            return
        if not self.has(key):
            self.add(Begun(key, clock.now(), (), 0))

    def give_up(self, begun: Begun) -> None:
        """The attempt is over, but no record that can be read says how it ended."""
        detail = "its keeper's journal has a record that this version of dibs cannot read"
        self.results[begun.key] = Result(
            begun.key, begun.at, Outcome(clock.now(), Reason.LOST, detail=detail)
        )
        self.unfinished = None


class _AnyRecord(Struct):
    key: AttemptKey


def read(path: str) -> Contents:
    """What the journal holds, less any last record that a crash has cut short."""
    contents = Contents()
    try:
        with suppress(FileNotFoundError), open(path, "rb") as file:
            for record in Reader[Begun | Result](Begun | Result, contents.add_unknown).feed(file.read()):
                contents.add(record)
    except DecodeError:
        contents.whole = False
    return contents

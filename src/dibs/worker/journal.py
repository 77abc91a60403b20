"""A keeper's file of what it began and how that ended, and what a keeper and its worker say to each other.

A keeper writes `Begun` before it spawns, so an attempt that no journal has was never started. The file is not
synced: after a reboot the worker has a new incarnation, and the server counts what is missing as lost.
"""

import os
from contextlib import suppress

from msgspec import DecodeError, Struct, field

from dibs.link.frames import Reader, frame
from dibs.model.messages import Keys, Limit, Message, Recall, Result, Start, Stop, Unfit
from dibs.model.records import AttemptKey
from dibs.model.resources import Amounts


class Sandbox(Struct, frozen=True):
    program: str
    hidden: list[str]
    read_only: list[str]


class Begun(Message):
    key: AttemptKey
    at: int
    grant: Amounts
    keeper_pid: int
    container: tuple[str, str, str | None] | None = None
    """The engine, the container's name and the account, which is all that it takes to remove it."""


class Launch(Message):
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


class LineUp(Message):
    """More for the lineup, which `dibs.worker.lineup` describes."""

    behind: AttemptKey
    latest: int
    launches: list[Launch]


class Dropped(Message):
    """Nothing that is lined up behind the present attempt will begin."""


def host_kind(launch: Launch) -> tuple[object, ...] | None:
    """Calls may share a host if this is equal."""
    if (call := (start := launch.start).call) is None:
        return None
    return (
        *(start.user, start.admin, launch.account, launch.sandbox, start.grant, start.workspace),
        *(start.argv, start.cwd, start.environment, start.localised, start.umask),
        *(call.python, call.path, call.needs_folder),
    )


def spool_name(key: AttemptKey, kind: str) -> str:
    """Of a file for a large pickle, in the folder of a keeper's logs."""
    return f"{key[0]}.{key[1]}.{key[2]}.{kind}"


class Ready(Message):
    """Greets a worker. All that an earlier worker sent has been acted on, so the journal can be believed."""

    unwritten: list[Result]


class Declined(Message):
    key: AttemptKey
    reason: str


class Retire(Message):
    """Every result has been acknowledged, and no more work will come."""


class Cool(Message):
    """End the idle host. The keeper says it back once all its processes have gone."""


class Want(Message):
    """A call needs a pickle from the file store. It is asked of each new worker until one answers."""

    key: AttemptKey
    digest: str


class Fetched(Message):
    key: AttemptKey
    trouble: str | None = None


ToKeeper = Launch | LineUp | Recall | Stop | Limit | Keys | Retire | Cool | Fetched
FromKeeper = Ready | Result | Declined | Unfit | Dropped | Cool | Want


class Journal:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._size = 0

    def append(self, record: Begun | Result) -> None:
        """A record that a full disk cuts short is overwritten by the next."""
        data, written = frame(record), 0
        while written < len(data):
            written += os.pwrite(self._fd, data[written:], self._size + written)
        self._size += written


class Contents(Struct):
    results: dict[AttemptKey, Result] = field(default_factory=dict)
    unfinished: Begun | None = None

    def has(self, key: AttemptKey) -> bool:
        return key in self.results or (self.unfinished is not None and self.unfinished.key == key)


def read(path: str) -> Contents:
    """What the journal holds, up to any record that a crash has torn."""
    contents = Contents()
    with suppress(FileNotFoundError, DecodeError), open(path, "rb") as file:
        for record in Reader[Begun | Result](Begun | Result).feed(file.read()):
            contents.unfinished = record if isinstance(record, Begun) else None
            if isinstance(record, Result):
                contents.results[record.key] = record
    return contents

"""Defines how an executor sends function calls to the server, and how it receives their results.

Only the executor and the interpreters that run its calls ever unpickle anything.
"""

from typing import Annotated

from msgspec import Meta, Struct

from dibs.model import limits
from dibs.model.jobs.spec import JobSpec
from dibs.model.protocol.worker_messages import Pickled
from dibs.model.states import Reason, State

BATCH_CALLS = 1000

ExecutorId = Annotated[str, Meta(pattern="^[0-9a-f]{8,64}$")]
Number = Annotated[int, Meta(ge=0, le=2**62)]


class Batch(Struct, frozen=True, forbid_unknown_fields=True):
    """The function calls that are the tasks of one job."""

    executor: ExecutorId
    number: Number
    """An executor counts its batches from 0, and skips none. A batch that is sent twice is queued once."""
    python: Annotated[str, Meta(max_length=100)]
    """The implementation and version that made the pickles, such as `cpython 3.12`."""
    path: list[str]
    """Folders to import from, besides the interpreter's own."""
    functions: Annotated[list[Pickled], Meta(max_length=BATCH_CALLS)]
    calls: Annotated[list[tuple[Number, Pickled]], Meta(min_length=1, max_length=BATCH_CALLS)]
    """For each call, the function's index in `functions`, and a pickled pair of arguments and keywords."""
    max_workers: Annotated[int, Meta(ge=1, le=limits.ARRAY_TASKS)] | None = None
    """The most calls of all the executor's batches that may run at once."""
    initializer: Pickled | None = None
    """A pickled pair of a function and its arguments, which each interpreter calls before its first call."""

    def pickles(self) -> list[Pickled]:
        return [
            *self.functions,
            *(arguments for _, arguments in self.calls),
            *filter(None, [self.initializer]),
        ]


class Calls(Struct, forbid_unknown_fields=True):
    job: JobSpec
    """The job's command is the interpreter. Its `input_tree` lists the pickles that were sent as files."""
    batch: Batch


class Taken(Struct):
    id: str
    keepalive_s: float | None


class Awaited(Struct, forbid_unknown_fields=True):
    executor: ExecutorId
    batches: list[Number]
    onward: Number
    """The executor also awaits the batch with this number and all later ones, as they are submitted."""


class Ending(Struct, omit_defaults=True):
    position: int
    state: State
    reason: Reason | None = None
    detail: str | None = None
    reply: Pickled | None = None


class News(Struct):
    """The calls of one batch that have started or ended. A call is named by its position, from 0."""

    batch: int
    id: str
    running: list[int]
    ended: list[Ending]

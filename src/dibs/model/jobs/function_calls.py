"""Calls of Python functions, as an executor sends them and hears of them. Only it and its hosts unpickle."""

from typing import Annotated

from msgspec import Meta, Struct

from dibs.model.jobs.spec import JobSpec
from dibs.model.protocol.worker_messages import Pickled
from dibs.model.states import Reason, State

BATCH_CALLS = 1000

ExecutorId = Annotated[str, Meta(pattern="^[0-9a-f]{8,64}$")]
Number = Annotated[int, Meta(ge=0, le=2**62)]


class Batch(Struct, frozen=True, forbid_unknown_fields=True):
    """The calls that are the tasks of one job."""

    executor: ExecutorId
    number: Number
    """An executor counts its batches from 0, and skips none. One that is sent again is taken once."""
    python: Annotated[str, Meta(max_length=100)]
    """The implementation and version that made the pickles, such as `cpython 3.12`."""
    path: list[str]
    """Folders to import from, besides the interpreter's own."""
    functions: Annotated[list[Pickled], Meta(max_length=BATCH_CALLS)]
    calls: Annotated[list[tuple[Number, Pickled]], Meta(min_length=1, max_length=BATCH_CALLS)]
    """Which of the functions, and a pair of its arguments and keywords."""

    def pickles(self) -> list[Pickled]:
        return [*self.functions, *(arguments for _, arguments in self.calls)]


class Calls(Struct, forbid_unknown_fields=True):
    job: JobSpec
    """Its command is the interpreter, and its `input_tree` lists the pickles that were sent as files."""
    batch: Batch


class Taken(Struct):
    id: str
    keepalive_s: float | None


class Awaited(Struct, forbid_unknown_fields=True):
    executor: ExecutorId
    batches: list[Number]
    onward: Number
    """This batch and all later ones are wanted too, as they come."""


class Ending(Struct, omit_defaults=True):
    position: int
    state: State
    reason: Reason | None = None
    detail: str | None = None
    reply: Pickled | None = None


class News(Struct):
    """Of one batch. Its calls go by their positions, from 0."""

    batch: int
    id: str
    running: list[int]
    ended: list[Ending]

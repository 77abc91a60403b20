"""The routes that type into a job's terminal, feed its input, signal it, and let it outlive its client."""

from typing import Annotated, Literal

from litestar import post
from msgspec import Meta, Struct

from dibs.core import events
from dibs.core.events import Target
from dibs.model import limits
from dibs.model.errors import InvalidError
from dibs.model.protocol.worker_messages import Keys, SendSignal, WriteInput
from dibs.model.records import Attempt, display_name, is_proxy
from dibs.model.states import State
from dibs.server.api import auth, ids
from dibs.server.api.schemas import Changed, Count, Typed
from dibs.server.engine.pacing import paced
from dibs.server.jobs import validate
from dibs.server.jobs.access import record_entry, resolve_own
from dibs.server.jobs.control import JobControl
from dibs.server.process.state import RequestContext

_START_WAIT_S = 2.0
_NOTES = 20


class InputBlock(Struct, forbid_unknown_fields=True):
    offset: Annotated[int, Meta(ge=0, le=2**62)] = 0
    """How many bytes of the input come before this block."""
    data: Annotated[bytes, Meta(max_length=limits.INPUT_BLOCK_BYTES)] = b""
    end: bool = False
    """Whether the input ends after this block."""


class InputReceipt(Struct):
    taken: int | None = None
    """How many bytes the job's worker has taken in all, or null if it has not said."""
    crc32: int = 0
    """The checksum of all those bytes."""
    closed: bool = False
    """Whether the job takes no more: the input has ended, or the job has closed it or has itself ended."""


class Detaching(Struct, forbid_unknown_fields=True):
    lease: str | None = None
    """The job's lease, if that is to need no more renewals, and to end with the jobs in it."""


class Signalling(Struct, forbid_unknown_fields=True):
    ids: Annotated[list[str], Meta(max_length=limits.PAGE)]
    signal: str
    """A name or a number, such as `USR1`."""
    to: Literal["tasks", "first", "all"] = "tasks"
    """`tasks` means those of a batch script's `srun`, and in another job the topmost processes that handle
    the signal. `first` means the script or the command alone."""


def _running_attempt(context: RequestContext, target: Target) -> Attempt | None:
    """Returns the attempt of the first task that has not ended, if it runs on a worker that is connected."""
    view = context.commit_loop.view
    for task_range in view.task_ranges(target)[:1]:
        run = view.run_of(task_range) if task_range.state is State.RUNNING else None
        if run and run.attempt.worker in context.commit_loop.gateway.sessions.open:
            return run.attempt
    return None


@post("/jobs/{id:str}/keys", status_code=200)
async def keys(context: RequestContext, id: str, data: Typed) -> Count:
    """Send keystrokes to a job's terminal, or resize the terminal.

    The count is 0 unless the job is running.
    """
    commit_loop, (target,) = context.commit_loop, resolve_own(context, [id])
    if not (attempt := _running_attempt(context, target)):
        return Count(0)
    await record_entry(context, attempt, "used its terminal", repeats=True)
    commit_loop.gateway.send(attempt.worker, Keys(attempt.key, data.data, data.size))
    commit_loop.watchers.notify([target.job])
    return Count(1)


@post("/jobs/{id:str}/stdin", status_code=200)
async def stdin(context: RequestContext, id: str, data: InputBlock) -> InputReceipt:
    """Write a block to the standard input of a job that has `stdin_pipe`.

    Send a block again until `taken` is past its end, or `closed` is true. No byte is taken twice. The answer
    is slow while the job has not started or does not read.
    """
    commit_loop, (target,) = context.commit_loop, resolve_own(context, [id])
    if not commit_loop.store.programs.get(target.job).program.stdin_pipe:
        raise InvalidError(
            f"the standard input of job {target.job} is not a pipe",
            "start the job with dibs run --stdin -, or in Python with stdin=subprocess.PIPE",
        )
    with commit_loop.watchers.watch([target.job]) as watch:
        attempt = _running_attempt(context, target)
        # A worker of 0.1.0 is never sent such a job, but it has the attempt until that is given back.
        if attempt and commit_loop.gateway.sessions.open[attempt.worker].version != "0.1.0":
            await record_entry(context, attempt, "wrote to its standard input", repeats=True)
            block = WriteInput(attempt.key, data.offset, data.data, data.end)
            if (answer := await context.leader.questions.ask(attempt.worker, block)) and answer.input:
                return InputReceipt(answer.input.taken, answer.input.crc32, answer.input.closed)
        elif commit_loop.view.task_ranges(target):
            await watch.changes(_START_WAIT_S)
    return InputReceipt(closed=not commit_loop.view.task_ranges(target))


@post("/jobs/{id:str}/detach", status_code=200)
async def detach(context: RequestContext, id: str, data: Detaching) -> Count:
    """Let a job go on without keepalives from its client.

    The count is 0 if the job has ended.
    """
    commit_loop = context.commit_loop

    def step() -> Count:
        job = Target(resolve_own(context, [id])[0].job)
        lease = None if data.lease is None else ids.claim(commit_loop.store, data.lease, lease=True)
        if not (task_ranges := commit_loop.view.task_ranges(job)):
            return Count(0)
        if lease:
            context.check_own(f"lease {lease.id}", lease.user)
            if task_ranges[0].spec.claim != lease.id:
                raise InvalidError(f"job {job.job} is not in lease {lease.id}")
        commit_loop.apply(events.Detach(job.job, lease.id if lease else None))
        context.audit("job.detach", job.job, owner=task_ranges[0].spec.user)
        return Count(1)

    return await commit_loop.transact(step)


@post("/jobs/signal", status_code=200)
async def send_signal(context: RequestContext, data: Signalling) -> Changed:
    """Send a signal to the running tasks of up to 500 jobs.

    The count is the number of tasks that were sent it. A note names each worker that could not be told.
    """
    commit_loop, name = context.commit_loop, validate.signal_name(data.signal)

    def step() -> list[Attempt]:
        targets, view = resolve_own(context, data.ids), commit_loop.view
        JobControl(commit_loop, context.caller).record_signal(targets, name)
        running = {one: None for target in set(targets) for one in view.task_ranges(target)}
        return [run.attempt for one in running if one.state is State.RUNNING and (run := view.run_of(one))]

    changed = Changed(0)
    async for attempt in paced(await commit_loop.transact(step)):
        session = commit_loop.gateway.sessions.open.get(attempt.worker)
        if session and session.version != "0.1.0":
            commit_loop.gateway.send(attempt.worker, SendSignal(attempt.key, name, data.to))
            changed.count += 1
        else:
            cause = (
                "is at a peer" if is_proxy(attempt.worker) else "runs dibs 0.1.0" if session else "is offline"
            )
            changed.notes.append(
                f"job {attempt.job} got no signal on {display_name(attempt.worker)}, which {cause}"
            )
    changed.notes = list(dict.fromkeys(changed.notes))[:_NOTES]
    return changed


routers = [
    auth.routes("jobs", auth.USERS_AND_ADMINS, [keys, stdin, detach]),
    auth.routes("jobs", auth.ALSO_JOBS, [send_signal], any_account=True),
]

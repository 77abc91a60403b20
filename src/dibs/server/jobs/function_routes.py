"""Serves the routes under /v1 for function calls. The server never unpickles what passes through."""

from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack
from itertools import groupby

from litestar import get, post
from litestar.response import Stream
from msgspec import json
from msgspec.structs import replace

from dibs.model.errors import BusyError, InvalidError, NotAllowedError, NotFoundError
from dibs.model.jobs import options
from dibs.model.jobs.function_calls import Awaited, Batch, Calls, Ending, News, Taken
from dibs.model.jobs.spec import JobSpec, Workflow
from dibs.model.protocol.worker_messages import INLINE_BYTES
from dibs.model.states import ENDED, State
from dibs.server.api import auth, streams
from dibs.server.api.ids import resolve
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.engine.watchers import Watch
from dibs.server.files.submitted_trees import read_trees
from dibs.server.jobs import submit as submit_job
from dibs.server.jobs.submit import Submission
from dibs.server.process import disk_reserve
from dibs.server.process.state import RequestContext

_NOT_FOR_FUNCTIONS = [option for option in options.IN_SPEC if not option.rules.for_functions]
_CALLS_IN_A_LINE = 250


def _key(executor: str, number: int) -> str:
    return f"calls-{executor}-{number}"


def _topic(executor: str) -> int:
    """Returns a number that is watched like a job's id, and is notified when the executor adds a batch."""
    return -1 - int(executor, 16)


def _check(spec: JobSpec, batch: Batch) -> None:
    options.refuse(spec, _NOT_FOR_FUNCTIONS, "cannot be used with function calls")
    if any(function >= len(batch.functions) for function, _ in batch.calls):
        raise InvalidError("a call names a function that its batch lacks")
    if any(len(one.data) > INLINE_BYTES or bool(one.data) == bool(one.digest) for one in batch.pickles()):
        raise InvalidError(f"a pickle has either a digest, or data of at most {INLINE_BYTES:,} bytes")
    if len(json.encode(batch.path)) > INLINE_BYTES:
        raise InvalidError("sys.path is too long")


@post("/calls")
async def submit(context: RequestContext, data: Calls) -> Taken:
    """Queues a batch of function calls as one job, which is stored before the answer is sent."""
    commit_loop, batch = context.commit_loop, data.batch
    _check(data.job, batch)
    disk_reserve.check(context.process)
    spec = replace(data.job, array=f"1-{len(batch.calls)}", key=_key(batch.executor, batch.number))
    validated_jobs = submit_job.validated_jobs(commit_loop, context.caller, Workflow({"": spec}))
    validated, scheduling = validated_jobs[""], validated_jobs[""].scheduling
    if (claim := commit_loop.view.claims.get(scheduling.claim or 0)) and claim.site:
        raise InvalidError(f"calls cannot run in {claim.kind} {claim.id}, which is at another site")
    digests = await read_trees(commit_loop, context.leader.files, context.caller.user, [validated])
    if batch.max_workers:
        executor = f"{context.caller.user}/{batch.executor}"
        scheduling = replace(scheduling, max_running=batch.max_workers, executor=executor)
    # Marks of input files in the scheduling spec would put an executor's batches into different lanes.
    validated.scheduling, validated.program = scheduling, replace(validated.program, literal=True, calls=True)

    def step() -> int:
        if not {one.digest for one in batch.pickles() if one.digest} <= set(digests):
            raise InvalidError("some of the batch's pickles are not in its input_tree")
        fresh = commit_loop.store.next_id()
        # An executor may send thousands of batches, so only its first goes into the audit log.
        submission = Submission(commit_loop, context.caller, validated_jobs)
        if (job := submission.commit(audited=batch.number == 0)[""]) == fresh:
            commit_loop.store.calls.add(job, batch)
        return job

    try:
        job = await commit_loop.transact(step)
    finally:
        context.leader.files.unpin(digests)
    commit_loop.watchers.notify([_topic(batch.executor)])
    return Taken(str(job), scheduling.keepalive_ms and scheduling.keepalive_ms / 1000)


@post("/calls/watch", status_code=200, media_type=streams.LINES)
async def watch(context: RequestContext, data: Awaited) -> Stream:
    """Streams lines of `{batch, id, running, ended}`, without end, as function calls start and finish."""
    return streams.respond(_CallProgressStream(context.commit_loop, context.caller.user, data).lines())


@get("/calls/{id:str}/result")
async def result(context: RequestContext, id: str) -> Ending:
    """Get how a function call ended, with its pickled result or exception.

    Only the call's own user may ask, since unpickling runs code that the call chose.
    """
    store = context.commit_loop.store
    target = resolve(store, id)
    stored, position = store.programs.get(target.job), target.position or 0
    task_range = store.queries.task_range(target.job, position)
    if (user := task_range.spec.user) != context.caller.user:
        raise NotAllowedError(
            f"call {id} belongs to {user}",
            "even an admin may not load its result, which could run their code",
        )
    if not stored.program.calls:
        raise InvalidError(
            f"job {target.job} is no function call, so it has no result", "read its logs instead"
        )
    if target.position is None and len(stored.indices) > 1:
        raise InvalidError(f"job {target.job} has many calls", f"name one of them, such as {target.job}.1")
    if task_range.state not in ENDED:
        raise BusyError(f"call {id} has not ended")
    return store.calls.endings(target.job, position, position + 1)[0]


class _UnreportedCalls:
    """The function calls of one batch whose ends have not yet been sent to the executor."""

    def __init__(self, number: int, size: int) -> None:
        self.number = number
        self.positions = set(range(size))
        self.running: set[int] = set()
        self.watching = ExitStack()


class _CallProgressStream:
    """Streams the starts and ends of one executor's function calls, batch by batch."""

    def __init__(self, commit_loop: CommitLoop, user: str, awaited: Awaited) -> None:
        self._commit_loop = commit_loop
        self._user = user
        self._awaited = awaited
        self._unreported: dict[int, _UnreportedCalls] = {}

    async def lines(self) -> AsyncIterator[bytes]:
        watchers, topic, onward = (
            self._commit_loop.watchers,
            _topic(self._awaited.executor),
            self._awaited.onward,
        )
        with watchers.watch([topic]) as watch:
            try:
                for number in self._awaited.batches:
                    if not self._watch_batch(number, watch):
                        raise NotFoundError("some calls were pruned before their results had been read")
                watch.wake([topic])
                while not watchers.closing:
                    changed = await watch.changes()
                    while topic in changed and self._watch_batch(onward, watch):
                        onward += 1
                    for job in sorted(changed & self._unreported.keys()):
                        for news in self._changes(job):
                            yield json.encode(news) + b"\n"
            finally:
                for unreported in self._unreported.values():
                    unreported.watching.close()

    def _watch_batch(self, number: int, watch: Watch) -> bool:
        store = self._commit_loop.store
        known = store.queries.keyed(self._user, _key(self._awaited.executor, number))
        if known and (job := known[0]) not in self._unreported:
            unreported = self._unreported[job] = _UnreportedCalls(
                number, len(store.programs.get(job).indices)
            )
            unreported.watching.enter_context(self._commit_loop.watchers.watch([job], watch))
            watch.wake([job])
        return known is not None

    def _changes(self, job: int) -> Iterator[News]:
        """Yields what has changed in a batch. Results are read lazily, so a slow client costs no memory."""
        unreported = self._unreported[job]
        while unreported.positions:
            task_ranges = live.task_ranges if (live := self._commit_loop.view.jobs.get(job)) else []
            ended = sorted(
                unreported.positions.difference(
                    *(range(task_range.first, task_range.end) for task_range in task_ranges)
                )
            )
            running = {
                task_range.first for task_range in task_ranges if task_range.state is State.RUNNING
            } - unreported.running
            if not (ended or running):
                return
            news = News(unreported.number, str(job), sorted(running), [])
            for _, pairs in groupby(enumerate(ended[:_CALLS_IN_A_LINE]), lambda pair: pair[1] - pair[0]):
                neighbours = [position for _, position in pairs]
                news.ended += self._commit_loop.store.calls.endings(job, neighbours[0], neighbours[-1] + 1)
            unreported.positions.difference_update(ended[:_CALLS_IN_A_LINE])
            unreported.running |= running
            yield news
            if len(ended) <= _CALLS_IN_A_LINE and unreported.positions:
                return
        self._unreported.pop(job).watching.close()


routers = [auth.routes("calls", auth.USERS_AND_ADMINS, [submit, watch, result])]

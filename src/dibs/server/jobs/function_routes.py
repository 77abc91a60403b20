"""The routes under /v1 for calls of Python functions. Their pickles pass through here unread."""

from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack
from itertools import groupby

from litestar import post
from litestar.response import Stream
from msgspec import json
from msgspec.structs import replace

from dibs.model.errors import InvalidError, NotFoundError
from dibs.model.jobs import options
from dibs.model.jobs.function_calls import Awaited, Batch, Calls, News, Taken
from dibs.model.jobs.spec import JobSpec, Workflow
from dibs.model.protocol.worker_messages import INLINE_BYTES
from dibs.model.states import State
from dibs.server.api import auth, streams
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
    """Watched like an id, it changes when the executor has a new batch."""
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
    """Queues a batch of calls as one job. It is on the disk when the answer comes."""
    commit_loop, batch = context.commit_loop, data.batch
    _check(data.job, batch)
    disk_reserve.check(context.process)
    spec = replace(data.job, array=f"1-{len(batch.calls)}", key=_key(batch.executor, batch.number))
    validated_jobs = submit_job.validated_jobs(commit_loop, context.caller, Workflow({"": spec}))
    validated, scheduling = validated_jobs[""], validated_jobs[""].scheduling
    if (claim := commit_loop.view.claims.get(scheduling.claim or 0)) and claim.site:
        raise InvalidError(f"calls cannot run in booking {claim.id}, which is at another site")
    digests = await read_trees(commit_loop, context.leader.files, context.caller.user, [validated])
    # With marks of its files in their terms, an executor's calls would not share a lane.
    validated.scheduling, validated.program = scheduling, replace(validated.program, literal=True, calls=True)

    def step() -> int:
        if not {one.digest for one in batch.pickles() if one.digest} <= set(digests):
            raise InvalidError("some of its pickles are not in its input_tree")
        fresh = commit_loop.store.next_id()
        if (job := Submission(commit_loop, context.caller, validated_jobs).commit()[""]) == fresh:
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
    """Lines of `{batch, id, running, ended}` as an executor's calls start and end. The stream has no end."""
    return streams.respond(_Listener(context.commit_loop, context.caller.user, data).lines())


class _UnreportedCalls:
    """What a listener has yet to hear of one batch."""

    def __init__(self, number: int, size: int) -> None:
        self.number = number
        self.positions = set(range(size))
        self.running: set[int] = set()
        self.watching = ExitStack()


class _Listener:
    def __init__(self, commit_loop: CommitLoop, user: str, awaited: Awaited) -> None:
        self._commit_loop = commit_loop
        self._user = user
        self._awaited = awaited
        self._owed: dict[int, _UnreportedCalls] = {}

    async def lines(self) -> AsyncIterator[bytes]:
        watchers, topic, onward = (
            self._commit_loop.watchers,
            _topic(self._awaited.executor),
            self._awaited.onward,
        )
        with watchers.watch([topic]) as watch:
            try:
                for number in self._awaited.batches:
                    if not self._follow(number, watch):
                        raise NotFoundError("some calls were pruned before their results had been read")
                watch.wake([topic])
                while not watchers.closing:
                    changed = await watch.changes()
                    while topic in changed and self._follow(onward, watch):
                        onward += 1
                    for job in sorted(changed & self._owed.keys()):
                        for news in self._news(job):
                            yield json.encode(news) + b"\n"
            finally:
                for owed in self._owed.values():
                    owed.watching.close()

    def _follow(self, number: int, watch: Watch) -> bool:
        store = self._commit_loop.store
        known = store.queries.keyed(self._user, _key(self._awaited.executor, number))
        if known and (job := known[0]) not in self._owed:
            owed = self._owed[job] = _UnreportedCalls(number, len(store.programs.get(job).indices))
            owed.watching.enter_context(self._commit_loop.watchers.watch([job], watch))
            watch.wake([job])
        return known is not None

    def _news(self, job: int) -> Iterator[News]:
        """Each is read as it is asked for, so that a slow listener costs no memory."""
        owed = self._owed[job]
        while owed.positions:
            task_ranges = live.task_ranges if (live := self._commit_loop.view.jobs.get(job)) else []
            ended = sorted(
                owed.positions.difference(
                    *(range(task_range.first, task_range.end) for task_range in task_ranges)
                )
            )
            running = {
                task_range.first for task_range in task_ranges if task_range.state is State.RUNNING
            } - owed.running
            if not (ended or running):
                return
            news = News(owed.number, str(job), sorted(running), [])
            for _, pairs in groupby(enumerate(ended[:_CALLS_IN_A_LINE]), lambda pair: pair[1] - pair[0]):
                neighbours = [position for _, position in pairs]
                news.ended += self._commit_loop.store.calls.endings(job, neighbours[0], neighbours[-1] + 1)
            owed.positions.difference_update(ended[:_CALLS_IN_A_LINE])
            owed.running |= running
            yield news
            if len(ended) <= _CALLS_IN_A_LINE and owed.positions:
                return
        self._owed.pop(job).watching.close()


routers = [auth.routes("calls", auth.PEOPLE, [submit, watch])]

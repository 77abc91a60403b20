"""Serves Execute and WaitExecution.

Each call to Execute submits one job, and the operation's name is that job's id. Nothing else is stored, so
WaitExecution works after a restart. The server sends the job's keepalives for as long as a client listens.
"""

import asyncio
import re
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

from dibs.core.events import Found, Identified, KeepAlive, Target
from dibs.model import limits
from dibs.model.access.audit import AuditEntry
from dibs.model.errors import InvalidError, NotFoundError
from dibs.model.jobs.program import BuildAction
from dibs.model.states import Reason
from dibs.model.text.escaping import printable, quote_short
from dibs.model.text.units import SECOND
from dibs.server.files.result_cache import action_identity
from dibs.server.jobs.submit import Submission
from dibs.server.jobs.validate import ValidatedJob
from dibs.server.process import disk_reserve
from dibs.server.process.state import LeaderServices
from dibs.server.remote_execution.action_cache import ActionCache
from dibs.server.remote_execution.blob_store import BlobStore, decoded, missing_blobs
from dibs.server.remote_execution.calls import Handlers, RpcCall
from dibs.server.remote_execution.execution.action_job import job_of
from dibs.server.remote_execution.execution.input_tree import InputTree, store_input_tree
from dibs.server.remote_execution.execution.response import ResponseBuilder
from dibs.server.remote_execution.protocol import methods
from dibs.server.remote_execution.protocol.google_messages import Operation, packed
from dibs.server.remote_execution.protocol.messages import (
    Action,
    ActionCommand,
    BlobDigest,
    ExecuteOperationMetadata,
    ExecuteRequest,
    ExecuteResponse,
    ExecutionStage,
    WaitExecutionRequest,
)

_OPERATION = re.compile("jobs/([0-9]{1,18})/([0-9a-f]{64})")
_UPDATE_S = 30
"""A stream repeats its operation this often, since a client may take a silent server for dead."""
_NEW_STAGE_S = 0.1
"""A new stage is reported only once it has lasted this long, which spares a short action a message."""
_TREES_AT_A_TIME = 8
_FLAGS_OF_JOBS = re.compile("([;,] or )?use --(wait-for-worker|preemptible|nodes).*")
"""The part of a hint that an action cannot follow."""


class Execution:
    """The handlers of the Execution service."""

    def __init__(self, leader: LeaderServices, blobs: BlobStore, cache: ActionCache) -> None:
        self._leader, self._blobs, self._cache = leader, blobs, cache
        self._commit_loop = leader.commit_loop
        self._listeners = Counter[int]()
        """The number of open streams for each job."""
        self._reading_inputs = asyncio.Semaphore(_TREES_AT_A_TIME)

    def handlers(self) -> Handlers:
        return {methods.EXECUTE: self._execute, methods.WAIT_EXECUTION: self._wait_execution}

    async def keep_jobs_alive(self) -> None:
        """Sends a keepalive for each job that a client listens to, until cancelled."""
        while True:
            timeout_ms = min(self._commit_loop.settings.client_timeout_ms, limits.ACTION_RETURN_MS)
            await asyncio.sleep(timeout_ms / 4 / SECOND)
            if self._listeners:
                self._keep_alive(list(self._listeners))

    def _keep_alive(self, jobs: list[int]) -> None:
        self._commit_loop.post(lambda: self._commit_loop.apply(KeepAlive(list(map(Target, jobs)))))

    async def _execute(self, call: RpcCall, request: ExecuteRequest) -> AsyncIterator[Operation]:
        digest = request.action_digest
        if not request.skip_cache_lookup and (result := await self._cache.get(call.user, digest)):
            response = ExecuteResponse(result=result, cached_result=True)
            yield _operation(f"cached/{digest.hash}", digest, ExecutionStage.COMPLETED, response)
            return
        job = await self._submit(call, job_of(call, request, *await self._read(call.user, digest)))
        async with aclosing(self._follow(job, digest)) as operations:
            async for operation in operations:
                yield operation

    async def _wait_execution(self, call: RpcCall, request: WaitExecutionRequest) -> AsyncIterator[Operation]:
        store, found = self._commit_loop.store, _OPERATION.fullmatch(request.name)
        entry = store.queries.job(int(found[1])) if found else None
        action = store.programs.get(entry.job.id).program.action if entry else None
        if not (found and entry and action) or (entry.user, action.digest) != (call.user, found[2]):
            raise NotFoundError(f"you have no operation {quote_short(request.name)}")
        self._keep_alive([entry.job.id])
        async with aclosing(self._follow(entry.job.id, _digest(action))) as operations:
            async for operation in operations:
                yield operation

    async def _read(self, user: str, digest: BlobDigest) -> tuple[Action, ActionCommand, InputTree]:
        """Reads an action, or tells the client which blobs to upload."""
        if (encoded := (await self._blobs.read_many(user, [digest])).get(digest.hash)) is None:
            raise missing_blobs([digest])
        command = (action := await decoded(digest, encoded, Action)).command_digest
        found = await self._blobs.read_many(user, [command])
        async with self._reading_inputs:
            inputs = await store_input_tree(
                self._blobs, user, action.input_root_digest, [command] * (not found)
            )
        return action, await decoded(command, found[command.hash], ActionCommand), inputs

    async def _submit(self, call: RpcCall, validated: ValidatedJob) -> int:
        commit_loop, user, action = self._commit_loop, call.user, validated.program.action
        build = printable(call.metadata().tool_invocation_id)[: limits.BUILD_CHARS] or "unnamed"
        assert action
        disk_reserve.check(call.context.process)

        def step() -> int:
            job = Submission(commit_loop, call.context.caller, {"": validated}).commit(audited=False)[""]
            if not commit_loop.store.builds.has(user, build):
                detail = f"{validated.name}, the first action of build {build}"
                commit_loop.audit(AuditEntry(commit_loop.now, user, "job.submit", str(job), user, detail))
            commit_loop.store.builds.add_action(build, job)
            if validated.scheduling.cache:
                commit_loop.apply(Identified([Found(job, 0, action_identity(commit_loop, user, action))]))
            return job

        try:
            return await commit_loop.transact(step)
        except InvalidError as error:
            raise InvalidError(error.message, _FLAGS_OF_JOBS.sub("", error.hint or "")) from None

    async def _follow(self, job: int, digest: BlobDigest) -> AsyncGenerator[Operation, None]:
        """Yields the operation whenever its stage changes, and finally with its response."""
        commit_loop, name, sent = self._commit_loop, f"jobs/{job}/{digest.hash}", None
        self._listeners[job] += 1
        try:
            with commit_loop.watchers.watch([job]) as watch:
                while live := commit_loop.view.jobs.get(job):
                    if commit_loop.watchers.closing:
                        raise commit_loop.why_closed()
                    stage = ExecutionStage.EXECUTING if live.running else ExecutionStage.QUEUED
                    if sent is None:
                        yield _operation(name, digest, sent := stage)
                    elif not await watch.changes(_UPDATE_S if stage is sent else _NEW_STAGE_S):
                        sent = None
        finally:
            self._listeners[job] -= 1
            if not self._listeners[job]:
                del self._listeners[job]
        yield _operation(name, digest, ExecutionStage.COMPLETED, await self._respond(job, digest))

    async def _respond(self, job: int, digest: BlobDigest) -> ExecuteResponse:
        if (entry := self._commit_loop.store.queries.job(job)) is None:
            raise NotFoundError(f"job {job} has been pruned")
        builder = ResponseBuilder(self._leader, self._blobs, self._cache, entry)
        if builder.task.outcome and builder.task.outcome.reason is Reason.PREPARE:
            await self._read(entry.user, digest)  # The store may have dropped an input that was damaged.
        response = await builder.build()
        if builder.task.spec.cache and not (response.status.code or response.result.exit_code):
            await self._cache.put(entry.user, digest, response.result, shared=True)
        return response


def _digest(action: BuildAction) -> BlobDigest:
    return BlobDigest(hash=action.digest, size_bytes=action.size)


def _operation(
    name: str, action: BlobDigest, stage: ExecutionStage, response: ExecuteResponse | None = None
) -> Operation:
    metadata = packed(ExecuteOperationMetadata(stage=stage, action_digest=action))
    if response is None:
        return Operation(name=name, metadata=metadata)
    return Operation(name=name, metadata=metadata, done=True, response=packed(response))

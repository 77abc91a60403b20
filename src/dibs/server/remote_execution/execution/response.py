"""Builds the answer for an action whose job has ended, from the database, the file store and the logs."""

import asyncio
from collections.abc import AsyncIterator
from hashlib import sha256

from dibs.model import file_trees
from dibs.model.errors import NotFoundError
from dibs.model.file_trees import FileTroubleError
from dibs.model.jobs.marks import MarkKind
from dibs.model.records import Attempt, Outcome, TaskRange, display_name
from dibs.model.states import Reason, State
from dibs.model.text.units import SECOND, format_size
from dibs.server.process.state import LeaderServices
from dibs.server.remote_execution.action_cache import ActionCache
from dibs.server.remote_execution.blob_store import BlobStore
from dibs.server.remote_execution.execution.output_messages import describe_outputs
from dibs.server.remote_execution.protocol.google_messages import Code, RpcStatus, Timestamp
from dibs.server.remote_execution.protocol.messages import (
    ActionResult,
    BlobDigest,
    ExecutedActionMetadata,
    ExecuteResponse,
)
from dibs.store.tables.jobs import JobEntry

_RESULTS = (None, Reason.EXIT, Reason.SIGNAL, Reason.SPAWN, Reason.MEMORY, Reason.GPU_MEMORY)
"""The ends that are the action's own doing. They are results with an exit code, and not errors."""
_CODES: dict[Reason | None, Code] = {Reason.TIMEOUT: Code.DEADLINE_EXCEEDED, Reason.LOST: Code.UNAVAILABLE}
_SMALL_TREE_BYTES = 2**14
"""A tree of this size is described in less time than it takes to hand it to a thread."""


class ResponseBuilder:
    """Describes how one action's job ended, and stores the blobs that the description names."""

    def __init__(self, leader: LeaderServices, blobs: BlobStore, cache: ActionCache, entry: JobEntry) -> None:
        self._leader, self._blobs, self._cache, self._entry = leader, blobs, cache, entry
        self._store = store = leader.commit_loop.store
        self._job, self._user = entry.job.id, entry.user
        self._program = store.programs.get(self._job).program
        self.task = task = store.queries.task_range(self._job, 0)
        self._outcome = task.outcome or Outcome(0)
        # A task that shared the run of an identical one has that task's attempts and logs.
        queries = store.queries
        attempts = queries.shared_attempts(task, 1) if task.source else queries.attempts(self._job, 0, 1)
        self._attempt = attempts[0] if attempts and attempts[0].outcome else None
        self._ran_as = queries.task_range(*task.source).spec.user if task.source else self._user

    async def build(self) -> ExecuteResponse:
        status, outcome = self._status(self.task), self._outcome
        try:
            result = await self._outputs(outcome.outputs) if outcome.outputs else ActionResult()
        except FileTroubleError as error:
            result = ActionResult()
            status = status or RpcStatus(code=Code.FAILED_PRECONDITION, message=error.message)
        # A process may exit with 0 when it is stopped, or may never have started.
        result.exit_code = outcome.exit_code or int(self.task.state is not State.SUCCEEDED)
        if attempt := self._attempt:
            result.execution_metadata.CopyFrom(self._metadata(attempt))
            for stream, digest in (("stdout", result.stdout_digest), ("stderr", result.stderr_digest)):
                if getattr(attempt.outcome, f"{stream}_bytes"):
                    digest.CopyFrom(await self._store_log(attempt, stream))
        response = ExecuteResponse(result=result, message=self._account() if outcome.reason else "")
        if status:
            response.status.CopyFrom(status)
        return response

    def _account(self) -> str:
        """Says where a failed action ran and why it failed, for the client to show beside its output."""
        where = f" on {display_name(self._attempt.worker)}" if self._attempt else ""
        return f"dibs job {self._job}{where}: {self._outcome.detail or f'exit {self._outcome.exit_code}'}"

    def _status(self, task: TaskRange) -> RpcStatus | None:
        if task.state is State.CANCELLED:
            # Bazel would send an action again after CANCELLED, which a person who cancels it does not want.
            for *_, mark in self._store.marks.overlapping(self._job, MarkKind.CANCEL, 0, 1):
                return RpcStatus(code=Code.FAILED_PRECONDITION, message=f"dibs job {self._job} was {mark}")
            return RpcStatus(code=Code.CANCELLED, message=f"dibs job {self._job}: {self._outcome.detail}")
        if (reason := self._outcome.reason) in _RESULTS:
            return None
        return RpcStatus(code=_CODES.get(reason, Code.FAILED_PRECONDITION), message=self._account())

    async def _outputs(self, tree: str) -> ActionResult:
        action, files = self._program.action, self._program.files
        assert action and files

        gone = NotFoundError(f"the outputs of job {self._job} are no longer in the file store")
        if (encoded := (await self._leader.files.read_all([tree])).get(tree)) is None:
            raise gone

        def describe() -> tuple[ActionResult, list[bytes]]:
            return describe_outputs(action, files.outputs, file_trees.decode(encoded))

        result, contents = (
            describe() if len(encoded) < _SMALL_TREE_BYTES else await asyncio.to_thread(describe)
        )
        await self._blobs.write(self._ran_as, *contents)
        if self._ran_as != self._user and not await self._cache.share(result, self._ran_as, self._user):
            raise gone
        return result

    async def _store_log(self, attempt: Attempt, stream: str) -> BlobDigest:
        """Stores a log as a blob. The log is read twice, since a file is stored under its digest."""
        hasher, size = sha256(), 0
        async for block in self._read_log(attempt, stream):
            hasher.update(block)
            size += len(block)
        digest = BlobDigest(hash=hasher.hexdigest(), size_bytes=size)
        if await self._blobs.missing(self._user, [digest]):
            await self._leader.files.put(
                self._user, digest.hash, size, self._read_log(attempt, stream), for_builds=True
            )
        return digest

    async def _read_log(self, attempt: Attempt, stream: str) -> AsyncIterator[bytes]:
        end = 0
        async for offset, block in self._leader.replicator.read(attempt, self._ran_as, stream, 0):
            if offset > end:
                yield f"\ndibs: max_log_size has cut {format_size(offset - end)} here\n".encode()
            yield block
            end = offset + len(block)
            await asyncio.sleep(0)

    def _metadata(self, attempt: Attempt) -> ExecutedActionMetadata:
        assert attempt.started_at and attempt.outcome
        staged, started, ended = (
            attempt.staged_at or attempt.started_at,
            attempt.started_at,
            attempt.outcome.ended_at,
        )
        done = max(ended, self._entry.job.ended_at or 0)
        return ExecutedActionMetadata(
            worker=display_name(attempt.worker),
            queued_timestamp=_timestamp(min(staged, self._entry.submitted_at)),
            worker_start_timestamp=_timestamp(staged),
            input_fetch_start_timestamp=_timestamp(staged),
            input_fetch_completed_timestamp=_timestamp(started),
            execution_start_timestamp=_timestamp(started),
            execution_completed_timestamp=_timestamp(ended),
            output_upload_start_timestamp=_timestamp(ended),
            output_upload_completed_timestamp=_timestamp(done),
            worker_completed_timestamp=_timestamp(done),
        )


def _timestamp(time: int) -> Timestamp:
    return Timestamp(seconds=time // SECOND, nanos=time % SECOND * 10**6)

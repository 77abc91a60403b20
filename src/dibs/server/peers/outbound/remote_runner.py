"""Acts as the worker for proxy workers: each attempt that starts on one is run by the peer.

The runner stores nothing. After a restart it finds the attempts in the scheduler, and asks the peers for
their progress.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec import json
from msgspec.structs import asdict, replace

from dibs.core.events import Dispatch, Reported
from dibs.core.view import (
    Run,
)
from dibs.model import file_trees
from dibs.model.errors import DibsError, StoreError, UnreachableError, unexpected
from dibs.model.file_trees import StoppedError
from dibs.model.jobs import batch_runtime
from dibs.model.jobs.options import PROCESS_OPTIONS_FOR_PEERS
from dibs.model.protocol import peer_messages
from dibs.model.protocol.peer_messages import AttemptProgress, RemoteAttempt, RemoteOutcome
from dibs.model.protocol.worker_messages import Files, Report, Result
from dibs.model.records import AttemptKey, Outcome
from dibs.model.resources import settled, written
from dibs.model.states import Reason
from dibs.model.text.escaping import printable
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.engine.start_message import launch
from dibs.server.files.store import FileStore
from dibs.server.logs.replication import LogReplicator
from dibs.server.peers.inbound.jobs import THEIRS
from dibs.server.peers.outbound import file_transfer
from dibs.server.peers.outbound.connection import PeerConnection
from dibs.server.peers.outbound.directory import PeerDirectory
from dibs.system import background, clock
from dibs.system.home import STREAMS

log = logging.getLogger(__name__)

_MIN_POLL_S, _MAX_POLL_S = 0.02, 0.5
_START_TIMEOUT_S = 10.0
_TRANSFERS = 4


class RemoteRunner:
    """Follows each attempt on a proxy worker from its own task, and reports the result to the scheduler."""

    def __init__(
        self,
        commit_loop: CommitLoop,
        files: FileStore,
        replicator: LogReplicator,
        directory: PeerDirectory,
    ) -> None:
        self._commit_loop = commit_loop
        self._files = files
        self._replicator = replicator
        self._directory = directory
        self._tasks: dict[AttemptKey, asyncio.Task[None]] = {}
        self._transfers = asyncio.Semaphore(_TRANSFERS)
        self._unsubscribe = commit_loop.subscribe(lambda _: self._follow_new_attempts())
        self._follow_new_attempts()

    def close(self) -> None:
        self._unsubscribe()
        for task in self._tasks.values():
            task.cancel()

    def _follow_new_attempts(self) -> None:
        for proxy in self._commit_loop.view.proxies.values():
            for key in [key for key in proxy.claim_attempts if key not in self._tasks]:
                self._tasks[key] = background.start(
                    "running a job at a peer", self._follow_attempt(proxy.name, key)
                )

    def _run(self, proxy: str, key: AttemptKey) -> Run | None:
        worker = self._commit_loop.view.proxies.get(proxy)
        return worker.claim_attempts.get(key) if worker else None

    async def _follow_attempt(self, proxy: str, key: AttemptKey) -> None:
        commit_loop, pause_s, answered_at = self._commit_loop, _MIN_POLL_S, clock.steady()
        try:
            while run := self._run(proxy, key):
                claim = commit_loop.view.claims[run.attempt.claim or 0]
                try:
                    ending, answered_at = (
                        await self._poll(run, partial(self._wanted, proxy, key)),
                        clock.steady(),
                    )
                except (UnreachableError, StoreError) as error:
                    # While its booking lasts, the attempt may well be running, so it is not declared lost and
                    # retried.
                    silent_ms = min(clock.steady() - answered_at, clock.now() - (claim.ended_at or claim.end))
                    lost = silent_ms > commit_loop.settings.worker_timeout_ms
                    ending = RemoteOutcome(Reason.LOST, detail=error.message) if lost else None
                except DibsError as error:
                    ending = RemoteOutcome(Reason.LOST, detail=error.message)
                except Exception as error:
                    log.exception("cannot follow job %d at its peer", key[0], extra={"job": key[0]})
                    ending = RemoteOutcome(Reason.LOST, detail=unexpected(error))
                if ending:
                    with suppress(DibsError):
                        await self._report(proxy, key, ending)
                if self._run(proxy, key):
                    await asyncio.sleep(pause_s := min(1.5 * pause_s, _MAX_POLL_S))
        finally:
            del self._tasks[key]

    def _wanted(self, proxy: str, key: AttemptKey) -> bool:
        return (run := self._run(proxy, key)) is not None and run.attempt.stop is None

    async def _poll(self, run: Run, wanted: Callable[[], bool]) -> RemoteOutcome | None:
        (connection, ref), attempt = self._directory.locate(run.attempt.claim), run.attempt
        force = attempt.grace_ms is not None and (attempt.stop_at or 0) + attempt.grace_ms <= clock.now()
        request = peer_messages.RunAttempt(
            ref, attempt.key, None, run.task_range.spec.limit_ms, not wanted(), force
        )
        progress = await connection.ask(request, AttemptProgress)
        if not (progress.begun or progress.ending):
            return await self._start_at_peer(connection, run, request, wanted)
        if not (ending := progress.ending):
            self._replicator.want(attempt.worker, [attempt.key])
            return None
        for stream in [stream for stream in STREAMS if getattr(ending, f"{stream}_bytes")]:
            await self._replicator.catch_up(attempt, run.task_range.spec.user, stream)
        if ending.reason is Reason.CANCELLED and wanted():
            ending = replace(ending, reason=Reason.SIGNAL, detail=f"it was cancelled at {connection.name}")
        return await self._with_outputs(connection, run.task_range.spec.user, ending)

    async def _start_at_peer(
        self,
        connection: PeerConnection,
        run: Run,
        request: peer_messages.RunAttempt,
        wanted: Callable[[], bool],
    ) -> RemoteOutcome | None:
        reason, spec = Reason.PREPARE, run.task_range.spec
        try:
            start = launch(Dispatch(run.attempt, spec), self._commit_loop.store, here=False)
            files = start.files or Files()
            program = self._commit_loop.store.programs.get(run.attempt.job).program
            task_env = (batch_runtime.SERIAL, batch_runtime.LIMIT) if program.launcher else program.task_env
            entries = await asyncio.to_thread(file_trees.compose, files, self._files.tree)
            async with self._transfers:
                tree = await file_transfer.send(connection, self._files, entries, wanted)
            remote_attempt = RemoteAttempt(
                start.argv,
                json.decode(start.environment) | {name: start.variables[name] for name in task_env},
                {name: start.variables[name] for name in THEIRS},
                replace(written(settled(spec.shape, run.grant)), require=[], prefer=[]),
                replace(files, snapshot=tree, inputs=None, input_paths=(), passed=(), replaced=()),
                grace_ms=start.grace_ms,
                stdin=start.stdin,
                warning=start.warning,
                **{option.field: getattr(start, option.field) for option in PROCESS_OPTIONS_FOR_PEERS},
            )
            reason = Reason.SPAWN
            if wanted():
                await connection.ask(
                    replace(request, errand=remote_attempt), AttemptProgress, _START_TIMEOUT_S
                )
        except StoppedError:
            return None
        except UnreachableError:
            raise
        except DibsError as error:
            # A copy of the request may still be in transit. Send a stop, so that it cannot start an attempt
            # that is recorded here as failed.
            if not (await connection.ask(replace(request, stop=True), AttemptProgress)).begun:
                return RemoteOutcome(reason, detail=error.message)
        return None

    async def _with_outputs(
        self, connection: PeerConnection, user: str, ending: RemoteOutcome
    ) -> RemoteOutcome:
        try:
            if ending.outputs:
                async with self._transfers:
                    await file_transfer.fetch(connection, self._files, user, ending.outputs)
        except UnreachableError:
            raise
        except DibsError as error:
            detail = (
                ending.detail or f"its outputs could not be fetched from {connection.name}: {error.message}"
            )
            return replace(ending, reason=ending.reason or Reason.OUTPUT, detail=detail, outputs=None)
        return ending

    async def _report(self, proxy: str, key: AttemptKey, ending: RemoteOutcome) -> None:
        commit_loop, now = self._commit_loop, clock.now()
        fields = asdict(replace(ending, detail=ending.detail and printable(ending.detail)))
        exact_reason = fields.pop("exact_reason")
        result = Result(key, now, Outcome(now, **fields), exact_reason=exact_reason).decoded()
        event = Reported(proxy, Report(now, results=[result]))
        await commit_loop.transact(lambda: commit_loop.apply(event) if self._run(proxy, key) else None)
        self._files.note_recorded(event.report)

"""Copies jobs' output from the workers to the server, so that the output outlives the workers."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import suppress

from dibs.core.events import Joined, Reported
from dibs.model.errors import DibsError
from dibs.model.protocol.packets import Answer, ReadLog
from dibs.model.records import Attempt, AttemptKey, display_name, is_proxy
from dibs.server.engine.commit_loop import Commit, CommitLoop
from dibs.server.engine.worker_links import WorkerQuestions
from dibs.server.peers.outbound.directory import PeerDirectory
from dibs.system import background
from dibs.system.home import LOG_FILES, Home, is_nearly_full, log_path, open_private

_CHUNK_BYTES = 256 * 1024
_MAX_COPY_TASKS = 8


class OutOfReachError(DibsError):
    """Some output is known to exist, but only on a worker that does not answer."""


class LogReplicator:
    """Reads attempts' logs from the server's disk or from their workers, and keeps a copy of each."""

    def __init__(
        self, home: Home, commit_loop: CommitLoop, questions: WorkerQuestions, peers: PeerDirectory
    ) -> None:
        self._home = home
        self._commit_loop = commit_loop
        self._questions = questions
        self._peers = peers
        self._wanted: dict[AttemptKey, str] = {}
        self._copying: set[asyncio.Task[None]] = set()
        commit_loop.subscribe(self._on_commit)

    async def read(self, attempt: Attempt, user: str, stream: str, offset: int) -> AsyncIterator[bytes]:
        """Yields a log from `offset` to its present end, and copies whatever comes from the worker.

        Stopping at the present end keeps a busy stream from hiding the attempt's other stream.
        """
        whole = getattr(attempt.outcome, f"{stream}_bytes", None)
        path = log_path(self._home.logs, attempt.key, stream)
        # A log file is created only once there is output. The log of a user who has attached an agent is not
        # in the server's folder, so it must be read through the worker.
        here = attempt.worker == self._commit_loop.gateway.built_in
        if not (
            original := here and (os.path.exists(path) or not os.path.isdir(f"{self._home.people}/{user}"))
        ):
            path = log_path(self._home.copies, attempt.key, stream)
        with suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
            size, _ = file.seek(0, os.SEEK_END), file.seek(offset)
            while offset < size and (data := file.read(_CHUNK_BYTES)):
                offset += len(data)
                yield data
        end = whole
        while not original and (end is None or offset < end):
            answer = await self._read_remote(attempt.worker, ReadLog(attempt.key, user, stream, offset))
            if answer is None and whole is not None:
                raise OutOfReachError(
                    f"the rest of the output is on {display_name(attempt.worker)}, which does not answer",
                    "see dibs worker ls",
                )
            if answer is None or not answer.data:
                return
            if attempt.started_at is not None:  # An attempt that is only preparing may still be recalled.
                _append_to_copy(self._home, path, offset, answer.data)
            offset, end = offset + len(answer.data), answer.size if end is None else end
            yield answer.data

    async def size(self, attempt: Attempt, user: str, stream: str) -> int:
        """Returns the present size of a log, without copying it."""
        if (whole := getattr(attempt.outcome, f"{stream}_bytes", None)) is not None:
            return int(whole)
        if attempt.worker == self._commit_loop.gateway.built_in:
            return _size(log_path(self._home.logs, attempt.key, stream))
        answer = await self._read_remote(attempt.worker, ReadLog(attempt.key, user, stream, 2**40))
        return answer.size if answer else _size(log_path(self._home.copies, attempt.key, stream))

    async def _read_remote(self, worker: str, request: ReadLog) -> Answer | None:
        return await (
            self._peers.read_log(request) if is_proxy(worker) else self._questions.ask(worker, request)
        )

    def _on_commit(self, commit: Commit) -> None:
        for event in commit.worker_events:
            if isinstance(event, Joined | Reported) and (results := event.report.results):
                name = event.machine.name if isinstance(event, Joined) else event.worker
                self.want(
                    name, [one.key for one in results if one.outcome.stdout_bytes or one.outcome.stderr_bytes]
                )

    def want(self, worker: str, keys: list[AttemptKey]) -> None:
        """Queues the logs of these attempts for copying in the background."""
        if keys and worker != self._commit_loop.gateway.built_in:
            self._wanted.update(dict.fromkeys(keys, worker))
            self._commit_loop.watchers.notify({key[0] for key in keys})
            if len(self._copying) < _MAX_COPY_TASKS:
                self._copying.add(task := background.start("copying logs", self._copy_wanted()))
                task.add_done_callback(self._copying.discard)

    async def _copy_wanted(self) -> None:
        """Copies the queued logs. A log that fails to copy here is copied when someone reads it."""
        queries = self._commit_loop.store.queries
        while self._wanted:
            key, worker = self._wanted.popitem()
            with suppress(DibsError):
                attempt, entry = queries.attempt(key), queries.job(key[0])
                for stream in (
                    LOG_FILES if attempt and entry and attempt.started_at and attempt.worker == worker else ()
                ):
                    assert attempt and entry
                    await self.catch_up(attempt, entry.user, stream)

    async def catch_up(self, attempt: Attempt, user: str, stream: str) -> int:
        """Copies the missing part of a log, and returns the log's size."""
        folder = (
            self._home.logs if attempt.worker == self._commit_loop.gateway.built_in else self._home.copies
        )
        offset = _size(log_path(folder, attempt.key, stream))
        async for data in self.read(attempt, user, stream, offset):
            offset += len(data)
        return offset

    def close(self) -> None:
        for task in self._copying:
            task.cancel()


def _size(path: str) -> int:
    with suppress(OSError):
        return os.path.getsize(path)
    return 0


def _append_to_copy(home: Home, path: str, offset: int, data: bytes) -> None:
    """Appends data to a copy, if it follows directly on the copy's end, so that no copy has a hole.

    On a nearly full disk the copy stays short, and readers are served from the worker.
    """
    with suppress(OSError):
        if offset == _size(path) and not is_nearly_full(home.path):
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
            with open(path, "ab", opener=open_private) as file:
                file.write(data)

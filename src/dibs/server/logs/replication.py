"""Copies jobs' output from the workers to the server, so that the output outlives the workers."""

import asyncio
import os
from collections.abc import AsyncGenerator
from contextlib import closing, suppress

from dibs.core.events import Joined, Reported
from dibs.model.errors import DibsError
from dibs.model.protocol.packets import Answer, ReadLog
from dibs.model.records import Attempt, AttemptKey, display_name, is_proxy
from dibs.server.engine.commit_loop import Commit, CommitLoop
from dibs.server.engine.worker_links import WorkerQuestions
from dibs.server.logs.worker_copies import WorkerCopies
from dibs.server.peers.outbound.directory import PeerDirectory
from dibs.system import background
from dibs.system.capped_logs import LogReader, LogWriter, log_size
from dibs.system.home import LOG_FILES, Home, is_nearly_full, log_path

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
        self.worker_copies = WorkerCopies(home, commit_loop, questions)
        commit_loop.subscribe(self._on_commit)

    async def read(
        self, attempt: Attempt, user: str, stream: str, offset: int
    ) -> AsyncGenerator[tuple[int, bytes]]:
        """Yields a log from `offset` to its present end, and copies whatever comes from the worker.

        Each piece comes with its offset, which jumps where `max_log_size` has cut the log. Stopping at the
        present end keeps a busy stream from hiding the attempt's other stream.
        """
        whole = getattr(attempt.outcome, f"{stream}_bytes", None)
        path, original = self._local_path(attempt, user, stream)
        end, checked_again = whole, False
        while True:
            with LogReader(path) as log:
                while (piece := log.read(offset, _CHUNK_BYTES))[1]:
                    offset = piece[0] + len(piece[1])
                    yield piece
            while not (original or checked_again) and (end is None or offset < end):
                answer = await self._read_remote(attempt.worker, ReadLog(attempt.key, user, stream, offset))
                if answer is None and whole is not None:
                    raise OutOfReachError(
                        f"the rest of the output is on {display_name(attempt.worker)}, which does not answer",
                        "see dibs worker ls",
                    )
                if answer is None or not answer.data:
                    break
                # An attempt that is only preparing may still be recalled. On a nearly full disk the copy
                # stays short, and readers are served from the worker.
                if attempt.started_at is not None and not is_nearly_full(self._home.path):
                    _append_to_copy(path, stream, offset, answer, self._commit_loop.settings.max_log_bytes)
                start = offset + answer.skipped
                offset, end = start + len(answer.data), answer.size if end is None else end
                yield start, answer.data
            else:
                return
            # The copy may have been completed meanwhile, and the worker may then have deleted its own.
            checked_again = True

    async def size(self, attempt: Attempt, user: str, stream: str) -> int:
        """Returns the present size of a log, without copying it."""
        path, original = self._local_path(attempt, user, stream)
        whole = getattr(attempt.outcome, f"{stream}_bytes", None)
        if whole is None and not original:
            answer = await self._read_remote(attempt.worker, ReadLog(attempt.key, user, stream, 2**50))
            whole = answer.size if answer else None
        return max(whole or 0, log_size(path))

    def _local_path(self, attempt: Attempt, user: str, stream: str) -> tuple[str, bool]:
        """Returns the path of a log on the server's disk, and whether that is the original or a copy.

        A log file is created only once there is output. The log of a user who has attached an agent is not in
        the server's folder, so it must be read through the worker.
        """
        path = log_path(self._home.logs, attempt.key, stream)
        if attempt.worker == self._commit_loop.gateway.built_in and (
            os.path.exists(path) or not os.path.isdir(f"{self._home.user_folders}/{user}")
        ):
            return path, True
        return log_path(self._home.copies, attempt.key, stream), False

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
                if attempt and entry and attempt.started_at and attempt.worker == worker:
                    for stream in LOG_FILES:
                        await self.catch_up(attempt, entry.user, stream)
                    self.worker_copies.note_copied(attempt)

    async def catch_up(self, attempt: Attempt, user: str, stream: str) -> int:
        """Copies the missing part of a log, and returns the log's size."""
        folder = (
            self._home.logs if attempt.worker == self._commit_loop.gateway.built_in else self._home.copies
        )
        offset = log_size(log_path(folder, attempt.key, stream))
        async for start, data in self.read(attempt, user, stream, offset):
            offset = start + len(data)
        return offset

    def close(self) -> None:
        for task in self._copying:
            task.cancel()


def _append_to_copy(path: str, stream: str, offset: int, answer: Answer, most_bytes: int | None) -> None:
    """Appends an answer to a copy, if it was asked for from the copy's end, so that no copy loses a part.

    The copy has its own limit, since a worker of 0.1.0 or a peer may keep more than `max_log_size`.
    """
    with suppress(OSError), closing(LogWriter(path, stream, most_bytes).resume()) as copy:
        if offset == copy.size:
            copy.skip_to(offset + answer.skipped)
            data = answer.data
            while data:
                data = data[copy.write(data) :]

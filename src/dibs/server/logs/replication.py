"""Jobs' output. It is written on their workers, and copied here so that it outlives them."""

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
_AT_A_TIME = 8


class OutOfReachError(DibsError):
    """Some output is known to exist, but only on a worker that does not answer."""


class LogReplicator:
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
        """What the log holds now, from an offset. Stopping there keeps one stream from hiding the other."""
        whole = getattr(attempt.outcome, f"{stream}_bytes", None)
        path = log_path(self._home.logs, attempt.key, stream)
        # A log is made only once there is output. That of someone who has attached is the worker's to read.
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
            if attempt.started_at is not None:  # One that is only preparing may yet be recalled.
                _extend(self._home, path, offset, answer.data)
            offset, end = offset + len(answer.data), answer.size if end is None else end
            yield answer.data

    async def size(self, attempt: Attempt, user: str, stream: str) -> int:
        """Of the log as it is now, without copying it."""
        if (whole := getattr(attempt.outcome, f"{stream}_bytes", None)) is not None:
            return int(whole)
        if attempt.worker == self._commit_loop.gateway.built_in:
            return _size(log_path(self._home.logs, attempt.key, stream))
        answer = await self._read_remote(attempt.worker, ReadLog(attempt.key, user, stream, 2**40))
        return answer.size if answer else _size(log_path(self._home.copies, attempt.key, stream))

    async def _read_remote(self, worker: str, asked: ReadLog) -> Answer | None:
        return await (self._peers.read_log(asked) if is_proxy(worker) else self._questions.ask(worker, asked))

    def _on_commit(self, commit: Commit) -> None:
        for event in commit.worker_events:
            if isinstance(event, Joined | Reported) and (results := event.report.results):
                name = event.machine.name if isinstance(event, Joined) else event.worker
                self.want(
                    name, [one.key for one in results if one.outcome.stdout_bytes or one.outcome.stderr_bytes]
                )

    def want(self, worker: str, keys: list[AttemptKey]) -> None:
        if keys and worker != self._commit_loop.gateway.built_in:
            self._wanted.update(dict.fromkeys(keys, worker))
            self._commit_loop.watchers.notify({key[0] for key in keys})
            if len(self._copying) < _AT_A_TIME:
                self._copying.add(task := background.start("copying logs", self._copy_wanted()))
                task.add_done_callback(self._copying.discard)

    async def _copy_wanted(self) -> None:
        """What is missed here is copied when someone reads it."""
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
        """Copies what is missing, and gives the size of the log."""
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


def _extend(home: Home, path: str, offset: int, data: bytes) -> None:
    """A copy never has a hole. On a full disk it stays short, and readers are served from the worker."""
    with suppress(OSError):
        if offset == _size(path) and not is_nearly_full(home.path):
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
            with open(path, "ab", opener=open_private) as file:
                file.write(data)

"""Has workers delete their copies of logs, once the server's copies are whole and safely on its disk."""

import asyncio
import os
from collections import defaultdict
from contextlib import suppress

from dibs.model.protocol.packets import Forget
from dibs.model.records import Attempt, AttemptKey
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.engine.worker_links import WorkerQuestions
from dibs.system.capped_logs import LogReader
from dibs.system.home import LOG_FILES, STREAMS, Home, log_path

_PAUSE_S = 1.0
_ATTEMPTS_AT_A_TIME = 500


class WorkerCopies:
    """Collects the ended attempts whose logs have been copied, and releases workers' copies in batches."""

    def __init__(self, home: Home, commit_loop: CommitLoop, questions: WorkerQuestions) -> None:
        self._home = home
        self._commit_loop = commit_loop
        self._questions = questions
        self._copied: dict[str, dict[AttemptKey, Attempt]] = defaultdict(dict)
        self._waiting = asyncio.Event()

    def are_spare(self, worker: str) -> bool:
        """Whether a worker need not keep a log that the server has.

        A site on PostgreSQL may get a new leader, which has none of this server's copies and reads the logs
        from the workers. The built-in worker has the only copy, and a worker of 0.1.0 ignores the order.
        A borrowed worker's logs go with its allocation, after `final_copy` has checked the server's copies.
        """
        gateway = self._commit_loop.gateway
        session = gateway.sessions.open.get(worker)
        known = self._commit_loop.view.workers.get(worker)
        can_drop = bool(session and session.version != "0.1.0" and known and not known.allocation)
        return can_drop and worker != gateway.built_in and not self._commit_loop.settings.store

    def note_copied(self, attempt: Attempt) -> None:
        if attempt.outcome and self.are_spare(attempt.worker):
            self._copied[attempt.worker][attempt.key] = attempt
            self._waiting.set()

    async def run(self) -> None:
        """Releases copies until cancelled. The hourly sweep of each worker finds any that were missed."""
        while await self._waiting.wait():
            await asyncio.sleep(_PAUSE_S)
            self._waiting.clear()
            copied, self._copied = self._copied, defaultdict(dict)
            for worker, by_key in copied.items():
                attempts = list(by_key.values())
                for first in range(0, len(attempts), _ATTEMPTS_AT_A_TIME):
                    await self.release(worker, attempts[first : first + _ATTEMPTS_AT_A_TIME])

    async def release(self, worker: str, attempts: list[Attempt]) -> None:
        """Has the worker delete the logs of these ended attempts, unless the server lacks a part."""
        if whole := await asyncio.to_thread(self._sync_whole, attempts):
            finished = sorted(
                job for job in {key[0] for key, _ in whole} if job not in self._commit_loop.view.jobs
            )
            await self._questions.ask(worker, Forget(logs=whole, finished=finished))

    def _sync_whole(self, attempts: list[Attempt]) -> list[tuple[AttemptKey, list[int]]]:
        """Syncs the copies that are whole to the disk, and returns the sizes of each attempt's files."""
        whole = []
        for attempt in attempts:
            with suppress(OSError):
                sizes = [_sync_log(log_path(self._home.copies, attempt.key, name)) for name in LOG_FILES]
                if sizes[: len(STREAMS)] == [getattr(attempt.outcome, f"{one}_bytes") for one in STREAMS]:
                    whole.append((attempt.key, sizes))
        try:
            for folder in {f"{self._home.copies}/{key[0]}" for key, _ in whole} | {self._home.copies}:
                _sync_folder(folder)
        except OSError:
            return []
        return whole


def _sync_log(path: str) -> int:
    with LogReader(path) as log:
        for _, _, fd, _ in log.parts:
            os.fsync(fd)
        return log.size


def _sync_folder(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)

"""Answers the server's questions about the logs and workspaces that a worker retains."""

import asyncio
import os
import shutil
import stat
from contextlib import suppress

import dibs
from dibs.blobs.folder import Folder
from dibs.model.protocol.packets import Answer, Forget, ListKept, Probe, Question, ReadLog
from dibs.model.records import AttemptKey
from dibs.system import clock
from dibs.system.capped_logs import NEWEST, LogReader, remove_attempts
from dibs.system.home import LOG_FILES, STREAMS, Home, log_path, numbered
from dibs.worker.users import accounts
from dibs.worker.users.run_as import RunAs

_READ_BYTES = 256 * 1024
_JOBS_AT_A_TIME = 20_000


class Retention:
    """Reads, lists and deletes the logs and workspaces on this worker, at the server's request."""

    def __init__(self, home: Home, run_as: RunAs) -> None:
        self._home = home
        self._run_as = run_as
        self._sizes: dict[AttemptKey, int] = {}

    async def answer(self, question: Question) -> Answer:
        about = question.about
        if isinstance(about, ReadLog):
            return self._read(question.id, about)
        if isinstance(about, Probe):
            answer = Answer(question.id, now=clock.now(), version=dibs.__version__)
            if about.measure:
                await asyncio.to_thread(self._measure, answer, about.digests)
            return answer
        if isinstance(about, ListKept):
            return await asyncio.to_thread(self._list, question.id, about.after)
        if isinstance(about, Forget):
            await asyncio.to_thread(self._forget, about)
        return Answer(question.id)

    def _measure(self, answer: Answer, digests: list[str]) -> None:
        answer.held = list(map(os.path.exists, map(Folder(self._home.cache).path, digests)))
        with suppress(OSError):
            answer.load = os.getloadavg()[0]
            answer.free_disk_bytes = shutil.disk_usage(self._home.path).free

    def _read(self, question: int, asked: ReadLog) -> Answer:
        if asked.stream in LOG_FILES:
            with suppress(OSError), self._open(asked) as log:
                start, data = log.read(asked.offset, _READ_BYTES)
                return Answer(question, data, log.size, skipped=start - asked.offset)
        return Answer(question)

    def _open(self, asked: ReadLog) -> LogReader:
        if os.path.lexists(path := log_path(self._home.logs, asked.key, asked.stream)):
            return LogReader(path, _open_plain)
        # An attached user can put links in their folder, to files that only the worker's account may read.
        if (account := accounts.named(asked.user)) is None:
            raise FileNotFoundError
        folder, name = os.path.split(log_path(self._run_as.logs(asked.user), asked.key, asked.stream))
        folder_fd = _open_plain(folder)

        def open_own(name: str) -> int:
            status = os.fstat(fd := _open_plain(name, folder_fd))
            if not stat.S_ISREG(status.st_mode) or status.st_uid != account.uid:
                os.close(fd)
                raise PermissionError
            return fd

        try:
            return LogReader(name, open_own)
        finally:
            os.close(folder_fd)

    def _folders(self) -> list[str]:
        return [
            self._home.logs,
            *(self._run_as.logs(n) for n in os.listdir(self._home.user_folders) if n[0] != "."),
        ]

    def _list(self, question: int, after: int) -> Answer:
        jobs = sorted(
            {job for folder in (*self._folders(), self._home.work) for job in numbered(folder) if job > after}
        )
        return Answer(question, jobs=jobs[:_JOBS_AT_A_TIME], leases=numbered(self._home.workspaces))

    def _forget(self, forget: Forget) -> None:
        for folder in self._folders():
            for job in forget.jobs:
                shutil.rmtree(f"{folder}/{job}", ignore_errors=True)
            spare = [key for key, sizes in forget.logs if _is_copied(folder, key, sizes)]
            remove_attempts(folder, [*forget.attempts, *spare], forget.finished)
        self._run_as.delete_folders(forget.leases, forget.jobs, forget.attempts)

    def grown(self, running: dict[AttemptKey, str | None]) -> list[AttemptKey]:
        """Lists the attempts whose logs have grown since the last call.

        `running` maps each attempt to its user if that user has attached, and otherwise to None.
        """
        before, self._sizes = self._sizes, dict.fromkeys(running, 0)
        for key, user in running.items():
            folder = self._run_as.logs(user) if user else self._home.logs
            for stream in STREAMS:
                with suppress(OSError):
                    self._sizes[key] += os.lstat(path := log_path(folder, key, stream)).st_size
                    newest = os.lstat(path + NEWEST)  # Its size alone may repeat, since it is often replaced.
                    self._sizes[key] += newest.st_size + newest.st_mtime_ns
        return [key for key, size in self._sizes.items() if size != before.get(key, 0)]


def _open_plain(path: str, folder: int | None = None) -> int:
    """Opens a file to read, without following a link or waiting for a pipe."""
    return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)


def _is_copied(folder: str, key: AttemptKey, copied_sizes: list[int]) -> bool:
    for name, size in zip(LOG_FILES, copied_sizes, strict=False):
        with suppress(OSError), LogReader(log_path(folder, key, name), _open_plain) as log:
            if log.size <= size:
                continue
        return False
    return True

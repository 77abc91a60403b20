"""Answers the server's questions about the logs and workspaces that a worker retains."""

import asyncio
import os
import shutil
import stat
from contextlib import ExitStack, suppress

import dibs
from dibs.model.protocol.packets import Answer, Forget, ListKept, Probe, Question, ReadLog
from dibs.model.records import AttemptKey
from dibs.system import clock
from dibs.system.home import LOG_FILES, STREAMS, Home, log_path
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
            return Answer(question.id, *self._read(about))
        if isinstance(about, Probe):
            return Answer(question.id, now=clock.now(), version=dibs.__version__)
        if isinstance(about, ListKept):
            return await asyncio.to_thread(self._list, question.id, about.after)
        await asyncio.to_thread(self._forget, about)
        return Answer(question.id)

    def _read(self, asked: ReadLog) -> tuple[bytes, int]:
        if asked.stream in LOG_FILES:
            with suppress(OSError), ExitStack() as stack:
                fd = self._open(asked, stack)
                return os.pread(fd, _READ_BYTES, asked.offset), os.fstat(fd).st_size
        return b"", 0

    def _open(self, asked: ReadLog, stack: ExitStack) -> int:
        def opened(path: str, folder: int | None = None) -> int:
            fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
            stack.callback(os.close, fd)
            return fd

        with suppress(FileNotFoundError):
            return opened(log_path(self._home.logs, asked.key, asked.stream))
        # An attached user can put links in their folder, to files that only the worker's account may read.
        if (account := accounts.named(asked.user)) is None:
            raise FileNotFoundError
        folder, name = os.path.split(log_path(self._run_as.logs(asked.user), asked.key, asked.stream))
        status = os.fstat(fd := opened(name, opened(folder)))
        if not stat.S_ISREG(status.st_mode) or status.st_uid != account.uid:
            raise PermissionError
        return fd

    def _folders(self) -> list[str]:
        return [
            self._home.logs,
            *(self._run_as.logs(n) for n in os.listdir(self._home.people) if n[0] != "."),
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
            for key in forget.attempts:
                for stream in LOG_FILES if not os.path.islink(f"{folder}/{key[0]}") else ():
                    with suppress(OSError):
                        os.unlink(log_path(folder, key, stream))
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
                    self._sizes[key] += os.lstat(log_path(folder, key, stream)).st_size
        return [key for key, size in self._sizes.items() if size != before.get(key, 0)]


def numbered(folder: str) -> list[int]:
    """Lists the job or lease ids that name entries of a folder."""
    with suppress(OSError):
        return [int(name) for name in os.listdir(folder) if name.isdecimal() and len(name) < 18]
    return []

"""Runs a worker's slow work on files in the background, so that it never holds up the event loop."""

import asyncio
import logging
import os
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

from dibs.config.settings import WorkerSettings
from dibs.model.errors import DibsError, unexpected
from dibs.model.records import AttemptKey
from dibs.model.text.escaping import printable
from dibs.system import background
from dibs.system.home import Home
from dibs.worker.users.run_as import RunAs

if TYPE_CHECKING:
    from dibs.worker.files.transfer import FileTransfer

log = logging.getLogger(__name__)

T = TypeVar("T")


class FileWork:
    """The background tasks, threads and `FileTransfer` that inputs, outputs and large pickles share."""

    def __init__(
        self, home: Home, settings: WorkerSettings, run_as: RunAs, on_done: Callable[[], None]
    ) -> None:
        """`on_done` is called whenever work that was given to `enqueue` has ended."""
        self._home = home
        self._settings = settings
        self._run_as = run_as
        self._on_done = on_done
        self._transfer: FileTransfer | None = None
        self._threads = ThreadPoolExecutor(settings.prepare_slots + 16)
        self._last_tasks: dict[AttemptKey, asyncio.Task[None]] = {}

    @property
    def transfer(self) -> "FileTransfer":
        """The `FileTransfer`. It loads the HTTP client, so it is made only when it is first needed."""
        if self._transfer is None:
            from dibs.worker.files.transfer import FileTransfer

            self._transfer = FileTransfer(self._home, self._settings, self._run_as)
        return self._transfer

    def cache_marks(self) -> list[int]:
        """Returns short hashes of the largest cached files, by which the server places tasks near inputs."""
        return self.transfer.cache.marks() if os.path.isdir(self._home.cache) else []

    def enqueue(
        self, key: AttemptKey, work: Coroutine[Any, Any, None], on_error: Callable[[str], None]
    ) -> None:
        """Does an attempt's work in the background, after any earlier work for the same attempt.

        The order matters because a recalled attempt may arrive again before its old files have been removed.
        After an unexpected error, `on_error` is called with the cause, and must make sure the attempt ends.
        """

        async def run_after(previous: asyncio.Task[None] | None) -> None:
            if previous:
                await asyncio.wait([previous])
            try:
                await work
            except Exception as error:
                log.exception("a task of job %d failed", key[0], extra={"job": key[0]})
                on_error(unexpected(error))
            finally:
                if self._last_tasks[key] is task:
                    del self._last_tasks[key]
            self._on_done()

        task = background.start("ending a task that failed", run_after(self._last_tasks.get(key)))
        self._last_tasks[key] = task

    async def in_thread(self, action: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, action, *arguments)


def error_text(error: DibsError | OSError) -> str:
    """Describes an error for an attempt's detail, in printable text of at most 1,000 characters."""
    return printable(error.message if isinstance(error, DibsError) else f"{error.strerror or error}")[:1000]

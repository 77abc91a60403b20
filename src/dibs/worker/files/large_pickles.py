"""Moves large pickles between the file store and keepers, through files beside the keepers' logs."""

import os
import stat
import threading
from collections.abc import Container
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from dibs.model import file_trees
from dibs.model.errors import DibsError
from dibs.model.file_trees import Entry, StoppedError
from dibs.model.protocol.worker_messages import Pickled, Result
from dibs.model.records import AttemptKey
from dibs.model.states import Reason
from dibs.system.home import Home
from dibs.worker.files.file_work import FileWork, error_text
from dibs.worker.keeper.protocol import Fetched, NeedPickle, pickle_file_name
from dibs.worker.pool.pool import Pool
from dibs.worker.users import accounts
from dibs.worker.users.run_as import RunAs

if TYPE_CHECKING:
    from dibs.worker.files.transfer import FileTransfer

_KINDS = ("call", "reply")


class LargePickles:
    """Fetches the large arguments of function calls, and stores their large replies.

    A `user` argument names an attached user, or is None. That user can write to their own folder, so nothing
    in it is trusted.
    """

    def __init__(self, home: Home, run_as: RunAs, files: FileWork, pool: Pool) -> None:
        self._home = home
        self._run_as = run_as
        self._files = files
        self._pool = pool
        self._held: dict[AttemptKey, tuple[str | None, threading.Event]] = {}
        """The attempts that may have files here, each with its user and an event that stops its transfers."""

    def _folder(self, user: str | None) -> str:
        return self._run_as.logs(user) if user else self._home.logs

    def _path(self, key: AttemptKey, user: str | None, kind: str) -> str:
        return f"{self._folder(user)}/{pickle_file_name(key, kind)}"

    def _track(self, key: AttemptKey, user: str | None) -> threading.Event:
        return self._held.setdefault(key, (user, threading.Event()))[1]

    def find_leftovers(self) -> None:
        """Notes the files that an earlier worker left, so that `tidy` deletes those that are not needed."""
        for user in (None, *(name for name in os.listdir(self._home.user_folders) if name[0] != ".")):
            for name in os.listdir(self._folder(user)):
                with suppress(ValueError):
                    job, position, number, _ = name.split(".")
                    self._track((int(job), int(position), int(number)), user)

    def tidy(self, *needed: Container[AttemptKey]) -> None:
        """Stops the transfers and deletes the files of attempts that are in none of `needed`."""
        for key in [key for key in self._held if not any(key in keys for keys in needed)]:
            user, stop = self._held.pop(key)
            stop.set()
            for kind in _KINDS:
                with suppress(OSError):
                    os.unlink(self._path(key, user, kind))

    def stop(self) -> None:
        for _, stop in self._held.values():
            stop.set()

    def fetch_for_keeper(self, request: NeedPickle, user: str | None) -> None:
        """Fetches a pickle in the background, and then tells the keeper that asked for it."""
        key = request.key

        def answer(error: str | None) -> None:
            self._pool.send([Fetched(key, error)])

        async def fetch() -> None:
            try:
                await self._files.in_thread(
                    self._fetch, self._files.transfer, request, user, self._track(key, user)
                )
            except StoppedError:
                pass
            except (DibsError, OSError) as error:
                answer(f"its pickles cannot be fetched: {error_text(error)}")
            else:
                answer(None)

        self._files.enqueue(key, fetch(), answer)

    def _fetch(
        self, transfer: "FileTransfer", request: NeedPickle, user: str | None, stop: threading.Event
    ) -> None:
        file_trees.check_digest(request.digest)
        if user:
            transfer.check_owned(request.digest, request.key[0], stop)
        with suppress(FileNotFoundError):
            os.unlink(path := self._path(request.key, user, "call"))
        with open(path, "xb") as file:
            os.fchmod(file.fileno(), 0o644)  # The folder above is private.
            transfer.cache.copy(Entry("a pickle", 0, request.digest), file, stop)

    def drop_reply(self, key: AttemptKey, user: str | None) -> None:
        """Deletes the reply file of a function call that failed, which may have written part of one."""
        with suppress(OSError):
            os.unlink(self._path(key, user, "reply"))

    def has_reply(self, key: AttemptKey, user: str | None) -> bool:
        return os.path.lexists(self._path(key, user, "reply"))

    async def store(self, result: Result, user: str | None) -> Result | None:
        """Stores a reply, and returns the result with the reply's digest. None if the worker is stopping."""
        try:
            stop = self._track(result.key, user)
            digest, tree = await self._files.in_thread(
                self._store, self._files.transfer, result.key, user, stop
            )
        except StoppedError:
            return None
        except (DibsError, OSError) as error:
            return without_reply(result, error_text(error))
        return replace(result, outcome=replace(result.outcome, outputs=tree), reply=Pickled(digest=digest))

    def _store(
        self, transfer: "FileTransfer", key: AttemptKey, user: str | None, stop: threading.Event
    ) -> tuple[str, str]:
        fd = os.open(self._path(key, user, "reply"), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        with open(fd, "rb") as file, transfer.cache.using() as hold:
            status, account = os.fstat(fd), user and accounts.named(user)
            if not stat.S_ISREG(status.st_mode) or (user and not (account and account.uid == status.st_uid)):
                raise PermissionError(0, "it is not a regular file that its user owns")
            digest, size = transfer.cache.add(file, hold)
            return digest, transfer.send([Entry("result.pickle", 0o600, digest, size)], key[0], hold, stop)


def without_reply(result: Result, why: str) -> Result:
    outcome = replace(result.outcome, reason=Reason.OUTPUT, detail=f"its result cannot be stored: {why}")
    return replace(result, outcome=outcome, reply=None)

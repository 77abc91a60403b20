"""Stores the outputs of attempts that have ended.

If the worker stops first, the next one finishes the work.
"""

import os
import threading
from collections.abc import Container, Iterable
from contextlib import suppress

from msgspec import DecodeError, Struct, msgpack
from msgspec.structs import replace

from dibs.model.errors import DibsError
from dibs.model.file_trees import StoppedError
from dibs.model.jobs import requeue_on
from dibs.model.protocol.worker_messages import Result, Start
from dibs.model.records import AttemptKey
from dibs.model.states import Reason
from dibs.model.text.escaping import printable
from dibs.system.home import Home, open_private, read_saved
from dibs.worker.files.file_work import FileWork, error_text
from dibs.worker.keeper.protocol import Launch
from dibs.worker.users.run_as import RunAs

_CANNOT_STORE = "its outputs cannot be stored"


class _PendingOutputs(Struct):
    """An attempt whose outputs are to be stored.

    It is kept in a file from the start of the attempt until its result is acknowledged, for the next worker.
    """

    launch: Launch
    result: Result | None = None
    """The final result, once the outputs have been collected."""


class Collector:
    """Collects the outputs of attempts, and removes their private folders afterwards."""

    def __init__(self, home: Home, run_as: RunAs, files: FileWork) -> None:
        self._home = home
        self._run_as = run_as
        self._files = files
        self._stopping = threading.Event()
        self.pending = dict(self._read())
        self._hurry_events: dict[AttemptKey, threading.Event] = {}

    def stop(self) -> None:
        """Stops collecting. The next worker collects whatever could not be sent."""
        self._stopping.set()

    def expect(self, launch: Launch, start: Start) -> None:
        """Notes, just before an attempt starts, that its outputs must be collected when it ends."""
        bare = replace(start, environment=b"", argv=[], variables={})  # The environment stays off the disk.
        self._write(start.key, _PendingOutputs(replace(launch, start=bare)))

    def hurry(self, key: AttemptKey) -> None:
        """Makes an attempt that is being stopped give up early on a file store that keeps failing."""
        if key in self.pending:
            self._hurry_events.setdefault(key, threading.Event()).set()

    async def store(
        self, launch: Launch, stop: threading.Event, hurry: threading.Event
    ) -> tuple[str | None, str | None]:
        """Stores an attempt's outputs. Returns the digest of their tree, and any problem with them."""
        if not (launch.start.files and launch.start.files.outputs):
            return None, None
        try:
            tree, trouble = await self._files.in_thread(self._files.transfer.collect, launch, stop, hurry)
        except (DibsError, OSError) as error:
            return None, f"{_CANNOT_STORE}: {error_text(error)}"
        return tree, trouble

    async def collect(self, result: Result) -> Result | None:
        """Returns the result with its outputs added, or None if the worker is stopping."""
        pending, outcome = self.pending[result.key], result.outcome
        launch, hurry = pending.launch, self._hurry_events.setdefault(result.key, threading.Event())
        try:
            tree, trouble = await self.store(launch, self._stopping, hurry)
        except StoppedError:
            return None
        if trouble and not outcome.reason:
            outcome = replace(outcome, reason=Reason.OUTPUT, detail=trouble)
        files = launch.start.files
        continues = files and tree and requeue_on.matches(files.requeue_on, outcome)
        failed = outcome.reason not in (None, Reason.CANCELLED) and not continues
        failed |= (trouble or "").startswith(_CANNOT_STORE)
        kept = kept_folder(launch) if failed else None
        pending.result = replace(result, outcome=replace(outcome, outputs=tree, folder=kept))
        self._write(result.key, pending)
        if launch.folder and not kept:
            removal = self._files.in_thread(self._run_as.delete_folders, (), (), [result.key])
            if (
                files and files.action
            ):  # The removal can take longer than the action, so the build does not wait.
                self._files.enqueue(result.key, removal, lambda cause: None)
            else:
                await removal
        return pending.result

    def _write(self, key: AttemptKey, pending: _PendingOutputs) -> None:
        self.pending[key], path = pending, marker_path(self._home, key, "owed")
        with suppress(OSError):
            with open(f"{path}-new", "wb", opener=open_private) as file:
                file.write(msgpack.encode(pending))
            os.replace(f"{path}-new", path)

    def _read(self) -> Iterable[tuple[AttemptKey, _PendingOutputs]]:
        for name in os.listdir(self._home.keepers):
            with suppress(DecodeError):
                if name.endswith(".owed"):
                    data = read_saved(f"{self._home.keepers}/{name}") or b""
                    pending = msgpack.decode(data, type=_PendingOutputs)
                    yield pending.launch.start.key, pending

    def tidy(self, running: Container[AttemptKey], unacknowledged: Container[AttemptKey]) -> None:
        """Forgets the attempts whose results the server has acknowledged."""
        acknowledged = [key for key in self.pending if key not in running and key not in unacknowledged]
        for key in () if self._stopping.is_set() else acknowledged:
            del self.pending[key]
            self._hurry_events.pop(key, None)
            with suppress(FileNotFoundError):
                os.unlink(marker_path(self._home, key, "owed"))


def marker_path(home: Home, key: AttemptKey, kind: str) -> str:
    """Returns the path of a file that tells the next worker about unfinished work on an attempt's files."""
    return f"{home.keepers}/{key[0]}-{key[1]}-{key[2]}.{kind}"


def kept_folder(launch: Launch | None) -> str | None:
    """Returns the private folder to keep after a failure. A build's failures are too many to keep any."""
    if not (launch and launch.folder) or (launch.start.files and launch.start.files.action):
        return None
    return printable(launch.folder)

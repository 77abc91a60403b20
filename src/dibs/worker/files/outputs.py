"""Stores the outputs of attempts that have ended. What it owes outlasts the worker."""

import os
import threading
from collections.abc import Container, Iterable
from contextlib import suppress

from msgspec import DecodeError, Struct, msgpack
from msgspec.structs import replace

from dibs.model.errors import DibsError
from dibs.model.file_trees import StoppedError
from dibs.model.protocol.worker_messages import Result, Start
from dibs.model.records import AttemptKey
from dibs.model.states import Reason
from dibs.model.text.escaping import printable
from dibs.system.home import Home, open_private, read_saved
from dibs.worker.files.file_work import FileWork, error_text
from dibs.worker.keeper.protocol import Launch
from dibs.worker.users.run_as import RunAs

_UNSTORED = "its outputs cannot be stored"


class _Owed(Struct):
    """Kept in a file from the start of a run until its result is acknowledged, for the next worker."""

    launch: Launch
    result: Result | None = None
    """Once its outputs have been collected."""


class Collector:
    def __init__(self, home: Home, people: RunAs, files: FileWork) -> None:
        self._home = home
        self._people = people
        self._files = files
        self._leaving = threading.Event()
        self.owed = dict(self._read())
        self._hurries: dict[AttemptKey, threading.Event] = {}

    def leave(self) -> None:
        """What could not be sent is collected again by the next worker."""
        self._leaving.set()

    def expect(self, launch: Launch, start: Start) -> None:
        bare = replace(start, environment=b"", argv=[], variables={})  # The environment stays off the disk.
        self._write(start.key, _Owed(replace(launch, start=bare)))

    def hurry(self, key: AttemptKey) -> None:
        """For an attempt that is wanted gone, so that it does not wait for a store that fails."""
        if key in self.owed:
            self._hurries.setdefault(key, threading.Event()).set()

    async def store(
        self, launch: Launch, stop: threading.Event, hurry: threading.Event
    ) -> tuple[str | None, str | None]:
        """The digest of the tree, and any trouble."""
        if not (launch.start.files and launch.start.files.outputs):
            return None, None
        try:
            tree, trouble = await self._files.in_thread(self._files.transfer.collect, launch, stop, hurry)
        except (DibsError, OSError) as error:
            return None, f"{_UNSTORED}: {error_text(error)}"
        return tree, trouble

    async def collect(self, result: Result) -> Result | None:
        """The result with its outputs, or None if the worker is leaving."""
        owed, outcome = self.owed[result.key], result.outcome
        launch, hurry = owed.launch, self._hurries.setdefault(result.key, threading.Event())
        try:
            tree, trouble = await self.store(launch, self._leaving, hurry)
        except StoppedError:
            return None
        if trouble and not outcome.reason:
            outcome = replace(outcome, reason=Reason.OUTPUT, detail=trouble)
        failed = outcome.reason not in (None, Reason.CANCELLED) or (trouble or "").startswith(_UNSTORED)
        kept = kept_folder(launch) if failed else None
        owed.result = replace(result, outcome=replace(outcome, outputs=tree, folder=kept))
        self._write(result.key, owed)
        if launch.folder and not kept:
            await self._files.in_thread(self._people.discard, (), (), [result.key])
        return owed.result

    def _write(self, key: AttemptKey, owed: _Owed) -> None:
        self.owed[key], path = owed, note_path(self._home, key, "owed")
        with suppress(OSError):
            with open(f"{path}-new", "wb", opener=open_private) as file:
                file.write(msgpack.encode(owed))
            os.replace(f"{path}-new", path)

    def _read(self) -> Iterable[tuple[AttemptKey, _Owed]]:
        for name in os.listdir(self._home.keepers):
            with suppress(DecodeError):
                if name.endswith(".owed"):
                    owed = msgpack.decode(read_saved(f"{self._home.keepers}/{name}") or b"", type=_Owed)
                    yield owed.launch.start.key, owed

    def tidy(self, running: Container[AttemptKey], unacknowledged: Container[AttemptKey]) -> None:
        settled = [key for key in self.owed if key not in running and key not in unacknowledged]
        for key in () if self._leaving.is_set() else settled:
            del self.owed[key]
            self._hurries.pop(key, None)
            with suppress(FileNotFoundError):
                os.unlink(note_path(self._home, key, "owed"))


def note_path(home: Home, key: AttemptKey, kind: str) -> str:
    return f"{home.keepers}/{key[0]}-{key[1]}-{key[2]}.{kind}"


def kept_folder(launch: Launch | None) -> str | None:
    return printable(launch.folder) if launch and launch.folder else None

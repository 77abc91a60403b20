"""Moves a task's files into its folder and out of it. Every method blocks, so call it in a thread."""

import os
import threading
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

from dibs.client.files import transfers
from dibs.client.http import requests
from dibs.config.settings import WorkerSettings
from dibs.model import file_trees, limits
from dibs.model.errors import StoreError, UnreachableError
from dibs.model.file_trees import Entry, FileTroubleError
from dibs.model.text.escaping import unpack
from dibs.system import tree_io
from dibs.system.home import Home
from dibs.worker.connection.api import connect_to_api
from dibs.worker.files.cache import Cache, retry
from dibs.worker.keeper import sandbox
from dibs.worker.keeper.protocol import Launch
from dibs.worker.users import accounts, file_relay
from dibs.worker.users.run_as import RunAs


def _are_small(entries: list[Entry]) -> bool:
    return (
        len(entries) < limits.SMALL_FILES
        and len(file_trees.encode(entries)) + sum(entry.size for entry in entries) <= limits.SMALL_FILES_BYTES
    )


class FileTransfer:
    """Copies files between the file store and tasks' folders, through the worker's cache."""

    def __init__(self, home: Home, settings: WorkerSettings, run_as: RunAs) -> None:
        self._home = home
        self._run_as = run_as
        self._connection = connect_to_api(home, settings)
        self.cache = Cache(home.cache, settings.cache_bytes, self._connection)

    def lay_out(self, launch: Launch, stop: threading.Event) -> None:
        """Makes an attempt's private folder, and fills it with the snapshot and the inputs."""
        start, folder, files = launch.start, launch.folder, launch.start.files
        assert files and folder
        # Pruning finds the job's private folders by this one.
        os.makedirs(f"{self._home.work}/{start.key[0]}", 0o700, exist_ok=True)
        entries = file_trees.compose(files, partial(self.cache.tree, stop=stop))
        self.cache.fetch_small(entries, stop)
        source = partial(self.cache.copy, stop=stop)
        if self._run_as.is_attached(start.user):
            with self._run_as.open_file_relay(start.user, folder, None) as connection:
                file_relay.send_inputs(connection, entries, files.subfolder, source)
            return
        tree_io.create(folder, files.subfolder)
        tree_io.lay_out(folder, entries, source)
        if account := accounts.named(launch.account or ""):
            for above in (os.path.dirname(folder), os.path.dirname(os.path.dirname(folder))):
                os.chmod(above, 0o711)
            # The top folder comes last. Until then, the account cannot enter it to put links in the way.
            for parent, subfolders, names in os.walk(folder, topdown=False):
                for name in (*subfolders, *names):
                    os.chown(f"{parent}/{name}", account.uid, account.gid, follow_symlinks=False)
            os.chown(folder, account.uid, account.gid)

    def collect(
        self, launch: Launch, stop: threading.Event, hurry: threading.Event
    ) -> tuple[str | None, str | None]:
        """Stores the outputs that exist. Returns the digest of their tree, and the first problem found."""
        with self.cache.using() as hold:
            entries, trouble = self._read(launch, lambda file, path: self.cache.add(file, hold))
            if not entries:
                return None, trouble
            job, files = launch.start.key[0], launch.start.files
            if files and files.action and _are_small(entries):
                return self._send_small(entries, job, stop, hurry), trouble
            return self.send(entries, job, hold, stop, hurry), trouble

    def _send_small(
        self, entries: list[Entry], job: int, stop: threading.Event, hurry: threading.Event
    ) -> str:
        """Sends files and their tree in one request, which costs less than asking which are missing."""
        contents = [Path(self.cache.path(entry.digest)).read_bytes() for entry in entries if entry.digest]
        request = requests.upload_small_files([tree := file_trees.encode(entries), *contents], job)
        retry(lambda: self._connection.call(request), stop, hurry)
        return sha256(tree).hexdigest()

    def send(
        self,
        entries: list[Entry],
        job: int,
        hold: Callable[[str], None],
        stop: threading.Event,
        hurry: threading.Event | None = None,
    ) -> str:
        """Sends files that are held in the cache to the file store, and returns the digest of their tree."""
        tree, size = self.cache.add(BytesIO(file_trees.encode(entries)), hold)
        sizes = {entry.digest: entry.size for entry in entries if entry.digest} | {tree: size}
        files = {digest: (size, self.cache.path(digest)) for digest, size in sizes.items()}
        retry(lambda: self._send(files, job), stop, hurry)
        return tree

    def check_owned(self, digest: str, job: int, stop: threading.Event) -> None:
        """Raises FileTroubleError unless the job's user owns the stored file.

        A worker may read any stored file, and must not do so for a user who merely knows its digest.
        """
        request = requests.missing_files({digest: 0}, job)
        if retry(lambda: self._connection.call(request), stop):
            raise FileTroubleError("the file store does not have it")

    def _send(self, files: dict[str, tuple[int, str]], job: int) -> None:
        answered = threading.Event()
        try:
            transfers.send(self._connection, files, job, lambda moved, coming: answered.set())
        except UnreachableError:
            # A server that cannot write a file closes the connection early, so its reason may not arrive.
            if answered.is_set():
                raise StoreError(
                    "the file store did not accept the files; the server's log says why"
                ) from None
            raise

    def _read(self, launch: Launch, sink: tree_io.Sink) -> tuple[list[Entry], str | None]:
        start, files = launch.start, launch.start.files
        assert files
        root = launch.folder or unpack(start.cwd)
        folder = f"{root}/{unpack(files.subfolder)}" if launch.folder else root
        if self._run_as.is_attached(start.user):
            with self._run_as.open_file_relay(
                start.user, folder, list(files.outputs), files.action
            ) as connection:
                return file_relay.receive_outputs(connection, sink)
        # The job could have replaced its folder with a link to a place that only this worker may read.
        own = [launch.folder] if launch.folder else []

        def guarded(file: BinaryIO, path: str) -> tuple[str, int]:
            if launch.sandbox and sandbox.hides(
                launch.sandbox, os.readlink(f"/proc/self/fd/{file.fileno()}"), own
            ):
                raise FileTroubleError("an output lies in a folder that is hidden from other users' jobs")
            return sink(file, path)

        account = accounts.named(launch.account or "")
        owner, within = account.uid if account else None, root if files.action else "/"
        return tree_io.collect(folder, files.outputs, guarded, owner, files.action, within)

"""Reads a job's inputs and its snapshot, and uploads them before the job is submitted."""

import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from hashlib import sha256
from typing import BinaryIO

from dibs.client.files import snapshots, transfers
from dibs.client.files.transfers import Content, Progress
from dibs.client.http.connection import Connection
from dibs.client.http.requests import Json
from dibs.model import file_trees
from dibs.model.errors import InvalidError, error_context
from dibs.model.file_trees import Entry, FileTroubleError
from dibs.model.jobs import grids, placeholders
from dibs.model.jobs.ids import Indices, parse_array
from dibs.model.jobs.options import MAKE_TASKS
from dibs.model.jobs.program import Program
from dibs.model.protocol.worker_messages import IMAGE_FILE
from dibs.model.states import After
from dibs.model.text.escaping import pack, quote_short, unpack
from dibs.system.tree_io import Walker, inside


class Sender:
    """Collects and uploads the files of one submission. A file that several jobs name is hashed once."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._files: dict[str, tuple[int, Content]] = {}
        self._digests: dict[str, tuple[str, int]] = {}
        self._snapshot: Json | None = None

    def send(self, connection: Connection, specs: list[Json], progress: Progress) -> None:
        """Uploads the files of the specs, and adds the digests of its file trees to each spec."""
        for spec in specs:
            try:
                spec |= self._file_fields(spec)
            except FileTroubleError as error:
                raise InvalidError(error.message, error.hint) from None
        if self._files:
            transfers.send(connection, self._files, progress=progress)

    def _add_file(self, file: BinaryIO, path: str) -> tuple[str, int]:
        if path not in self._digests:
            digest, size = self._digests[path] = transfers.digest_of(file)
            self._files[digest] = size, path
        return self._digests[path]

    def _add_tree(self, entries: list[Entry]) -> str:
        digest = sha256(data := file_trees.encode(entries)).hexdigest()
        self._files[digest] = len(data), data
        return digest

    def _file_fields(self, spec: Json) -> Json:
        """Reads one spec's files, and returns the fields that name them to the server.

        A copy of a job may name the original's trees already, and those are not read again.
        """
        added: Json = {}
        if spec.get("snapshot") and "snapshot_tree" not in spec:
            if self._snapshot is None:
                entries, subfolder = snapshots.take(unpack(spec["folder"]), self._add_file, self._note)
                self._snapshot = {"snapshot_tree": self._add_tree(entries), "subfolder": pack(subfolder)}
            added |= self._snapshot
        private = spec.get("input") or spec.get("snapshot") or spec.get("cache")
        paths = [*spec.get("input", ()), *([spec["stdin"]] if private and spec.get("stdin") else [])]
        with error_context("input"):
            if "input_tree" not in spec and (entries := self._input_entries(spec, paths)):
                added["input_tree"] = self._add_tree(entries)
        if spec.get("cache") and spec.get("image") and "@sha256:" not in str(spec["image"]):
            added["image_id"] = _image_id(str(spec["image"]), spec["folder"])
        return added

    def _input_entries(self, spec: Json, paths: list[str]) -> list[Entry]:
        folder, entries, sources = spec["folder"], list[Entry](), dict[str, str]()
        # A symbolic link may point into any input that every task gets, which is one without a placeholder.
        common = [unpack(file_trees.place(path, folder)) for path in paths if "{" not in path]
        for path in dict.fromkeys(_expand_placeholders(spec, paths)):
            name, full = (
                file_trees.place(path, folder),
                os.path.normpath(os.path.join(unpack(folder), unpack(path))),
            )
            if sources.setdefault(name, full) != full:
                raise InvalidError(
                    f"{sources[name]} and {full} would both be {unpack(name)} in the job's folder"
                )
            # A path outside the job's folder was named on purpose, so the links on the way are followed.
            root = (
                unpack(folder)
                if inside(full, unpack(folder))
                else os.path.dirname(full := os.path.realpath(full))
            )
            walker = Walker(root, self._add_file, named=common if root == unpack(folder) else ())
            try:
                walker.add(os.path.relpath(full, root), unpack(name))
            except FileNotFoundError:
                if not any(spec.get(kind) for kind in After):
                    raise InvalidError(f"there is no file or folder {quote_short(unpack(path))}") from None
            entries += walker.entries
        return entries


def _expand_placeholders(spec: Json, paths: list[str]) -> Iterator[str]:
    """Yields the paths. A path with a placeholder, such as `in/{}.txt`, is yielded once for each task."""
    varying = [path for path in paths if "{" in path]
    if not varying or not any(spec.get(kind) not in (None, {}) for kind in MAKE_TASKS):
        yield from paths
        return
    columns, *rows = spec.get("each_row") or [[]]
    items = rows or spec.get("each_line") or []
    grid = spec.get("grid") or {}
    listed = grids.size(grid) if grid else len(items)
    indices = Indices([(1, listed + 1, 1)] if listed else parse_array(str(spec.get("array"))))
    program = Program([], "", 0, array=[], columns=columns, grid=grid)
    yield from (path for path in paths if path not in varying)
    for position in range(len(indices)):
        values = program.values(indices[position], items[position] if items else None) or {}
        yield from (placeholders.fill(path, values) for path in varying)


def _image_id(image: str, folder: str) -> str | None:
    """Returns the digest of an image for the key of `--cache`, or None if this machine lacks the image."""
    if image.endswith(IMAGE_FILE):
        try:
            with open(os.path.join(unpack(folder), unpack(image)), "rb") as file:
                return transfers.digest_of(file)[0]
        except OSError as error:
            raise InvalidError(f"image: cannot read {unpack(image)}: {error.strerror}") from None
    for engine in filter(None, map(shutil.which, ("podman", "docker"))) if not image.startswith("-") else ():
        done = subprocess.run(
            [engine, "image", "inspect", "--format", "{{.Id}}", image], capture_output=True, text=True
        )
        if done.returncode == 0:
            return done.stdout.strip().removeprefix("sha256:")
    return None

"""Reads a folder into a file tree, and writes a tree into a folder. Neither follows a link to the outside."""

import errno
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO

from dibs.model.file_trees import Entry, FileTroubleError
from dibs.model.jobs.log_file import looks_like_log
from dibs.model.text.escaping import pack, printable, unpack

BLOCK_BYTES = 2**20
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)

Sink = Callable[[BinaryIO, str], tuple[str, int]]
"""A function that takes an open file and its real path, and returns the file's digest and size."""
Source = Callable[[Entry, BinaryIO], None]
"""A function that writes an entry's content to an open file."""


def blocks(file: BinaryIO) -> Iterator[bytes]:
    return iter(lambda: file.read(BLOCK_BYTES), b"")


def inside(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


class Walker:
    """Walks paths in a folder, passes each file to a `Sink`, and gathers the tree's `entries`."""

    def __init__(self, folder: str, sink: Sink, owner: int | None = None, named: Sequence[str] = ()) -> None:
        """Prepares to read `folder`. If `owner` is given, nothing that belongs to another account is read.

        `named` lists the paths that will lie side by side, and so may have links to each other.
        """
        self.folder = os.path.realpath(folder)
        self._sink = sink
        self._owner = owner
        self._named = named
        self._errors: list[FileTroubleError] = []
        self.entries: list[Entry] = []

    def add(self, path: str, name: str | None = None, root: str | None = None) -> None:
        """Adds the file or folder at `path`, under `name`. Links that stay inside `root` are kept as
        links.

        Raises FileNotFoundError if nothing is there. Raises FileTroubleError for the first thing that
        cannot be added, after adding all the rest.
        """
        full = os.path.join(self.folder, path)
        real = (
            os.path.join(os.path.realpath(os.path.dirname(full)), os.path.basename(full))
            if root
            else os.path.realpath(full)
        )
        self._errors = []
        with self._collect_errors(path), self._open_parent(real, path) as parent:
            self._visit(parent, os.path.basename(real) or ".", real, name or path, root or real)
        if self._errors:
            raise self._errors[0]

    @contextmanager
    def _collect_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except FileTroubleError as error:
            self._errors.append(error)
        except RecursionError:
            self._errors.append(FileTroubleError(f"{printable(name)[:200]} is nested too deeply"))
        except OSError as error:
            # A full disk is an error of the sink, not of this file.
            if error.errno in (errno.ENOENT, *DISK_FULL):
                raise
            self._errors.append(FileTroubleError(f"cannot read {printable(name)}: {error.strerror}"))

    @contextmanager
    def _open_parent(self, real: str, shown: str) -> Iterator[int]:
        """Opens a path's parent part by part, so that a link that appears meanwhile cannot lead elsewhere."""
        if not inside(real, self.folder):
            raise FileTroubleError(
                f"{printable(shown)} is a link that leads outside the folder",
                f"it leads to {printable(real)}",
            )
        fd = os.open("/", os.O_PATH)
        try:
            for part in filter(None, os.path.dirname(real).split("/")):
                fd, above = os.open(part, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd), fd
                os.close(above)
            yield fd
        finally:
            os.close(fd)

    def _visit(self, parent: int, base: str, real: str, name: str, root: str) -> None:
        kind = os.stat(base, dir_fd=parent, follow_symlinks=False).st_mode
        if stat.S_ISLNK(kind):
            self._visit_link(os.readlink(base, dir_fd=parent), real, name, root)
            return
        if not (stat.S_ISREG(kind) or stat.S_ISDIR(kind)):
            raise FileTroubleError(f"{printable(name)} is not a file, a folder or a link")
        with ExitStack() as stack:
            fd = os.open(base, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=parent)
            stack.callback(os.close, fd)
            status = os.fstat(fd)
            if self._owner not in (None, status.st_uid):
                raise FileTroubleError(f"{printable(name)} belongs to another account")
            if stat.S_ISREG(status.st_mode):
                file = stack.enter_context(open(fd, "rb", closefd=False))
                self.entries.append(Entry(pack(name), status.st_mode & 0o777, *self._sink(file, real)))
                return
            if name != ".":
                self.entries.append(Entry(pack(name), status.st_mode & 0o777))
            for child in sorted(os.listdir(fd)):
                # A child that has been deleted since the folder was listed is skipped.
                with (
                    suppress(FileNotFoundError),
                    self._collect_errors(inner := os.path.normpath(f"{name}/{child}")),
                ):
                    self._visit(fd, child, f"{real}/{child}", inner, root)

    def _visit_link(self, target: str, real: str, name: str, root: str) -> None:
        resolved = os.path.realpath(real)
        plain = os.path.normpath(os.path.join(os.path.dirname(real), target))
        roots = [root]
        if os.path.isdir(resolved) and real == os.path.join(self.folder, name):
            roots += (os.path.normpath(os.path.join(self.folder, path)) for path in self._named)
        if all(any(inside(path, one) for one in roots) for path in (resolved, plain)):
            target = os.path.relpath(plain, os.path.dirname(real))
            self.entries.append(Entry(pack(name), 0o777, target=pack(target)))
        elif inside(resolved, self.folder) and os.path.isdir(resolved):
            raise FileTroubleError(f"{printable(name)} is a link to a folder outside what was named")
        elif inside(resolved, self.folder) and not os.path.exists(resolved):
            raise FileTroubleError(f"{printable(name)} is a broken link", f"it leads to {printable(target)}")
        else:
            with self._open_parent(resolved, name) as parent:
                self._visit(parent, os.path.basename(resolved), resolved, name, root)


class _ActionWalker(Walker):
    """Keeps every link as it is written, wherever it leads."""

    def _visit_link(self, target: str, real: str, name: str, root: str) -> None:
        self.entries.append(Entry(pack(name), 0o777, target=pack(target)))


def create(folder: str, subfolder: str) -> None:
    """Creates a private folder, in place of any that an earlier try left."""
    remove(folder)
    os.makedirs(folder, 0o700)
    os.makedirs(f"{folder}/{unpack(subfolder)}", exist_ok=True)


def lay_out(folder: str, entries: Sequence[Entry], source: Source) -> None:
    """Writes entries into a folder, replacing files that are there. Each appears whole or not at all."""
    folder = os.path.realpath(folder)
    links = [entry for entry in entries if entry.target is not None]
    for entry in [*(entry for entry in entries if entry.target is None), *links]:
        with _report_write_errors(entry):
            _write(folder, entry, source)
    for entry in links:  # One link can lead outside by way of another, so links are checked once all exist.
        if not inside(os.path.realpath(path := f"{folder}/{unpack(entry.path)}"), folder):
            os.unlink(path)
            raise FileTroubleError(f"{printable(entry.path)} is a link that leads outside the folder")


@contextmanager
def _report_write_errors(entry: Entry) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileTroubleError(f"cannot write {printable(entry.path)}: {error.strerror}") from None


def _write(folder: str, entry: Entry, source: Source) -> None:
    path = f"{folder}/{unpack(entry.path)}"
    parent = path if entry.is_folder else os.path.dirname(path)
    if not inside(os.path.realpath(parent), folder):
        raise FileTroubleError(f"{printable(entry.path)} lies behind a link that leads outside the folder")
    new = not os.path.isdir(parent)
    os.makedirs(parent, exist_ok=True)
    if entry.is_folder:
        if new:
            os.chmod(path, entry.mode & 0o777 | 0o700)
        return
    partial = f"{parent}/.dibs-{os.urandom(6).hex()}"
    try:
        if entry.target is not None:
            os.symlink(unpack(entry.target), partial)
        else:
            with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                source(entry, file)
                os.fchmod(file.fileno(), entry.mode & 0o777)
        os.replace(partial, path)
    except BaseException:
        with suppress(FileNotFoundError):
            os.unlink(partial)
        raise


def collect(
    folder: str,
    paths: Sequence[str],
    sink: Sink,
    owner: int | None = None,
    action: bool = False,
    within: str = "/",
) -> tuple[list[Entry], str | None]:
    """Returns the entries of a task's outputs that exist, and the first problem with them, if any.

    The outputs of an `action` may be missing, and its links are never followed. Nothing is read if
    `folder` has become a link that leads out of `within`.
    """
    walker, problems = (
        (_ActionWalker if action else Walker)(folder, sink, owner, list(map(unpack, paths))),
        [],
    )
    above, name = os.path.split(within)
    if not inside(walker.folder, os.path.join(os.path.realpath(above), name)):
        return [], "its working directory has become a link that leads outside its folder"
    for path in paths:
        try:
            walker.add(unpack(path), root=folder if action else None)
        except FileNotFoundError:
            advice = "; to save what a job prints, use --log-file" * looks_like_log(path)
            problems += [] if action else [f"it did not make {printable(path)}{advice}"]
        except FileTroubleError as error:
            problems.append(error.message)
    return walker.entries, next(iter(problems), None)


def remove(folder: str) -> None:
    """Deletes a folder, even if a job has left folders in it that are not writable."""
    import shutil

    shutil.rmtree(folder, ignore_errors=True)
    if os.path.lexists(folder) and not os.path.islink(folder) and os.getuid():
        with suppress(OSError):
            os.chmod(folder, 0o700)
            for parent, children, _ in os.walk(folder):
                for path in (path for child in children if not os.path.islink(path := f"{parent}/{child}")):
                    os.chmod(path, 0o700)
        shutil.rmtree(folder, ignore_errors=True)

"""File trees: lists of files by path, mode and digest. A tree is itself stored by digest, as JSON."""

import posixpath
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from operator import attrgetter

from msgspec import DecodeError, Struct, json
from msgspec.structs import replace

from dibs.model.errors import DibsError, InvalidError
from dibs.model.protocol.worker_messages import Files
from dibs.model.text.escaping import check_packed, printable, quote_short

_path = attrgetter("path")
_MAX_LINKS = 40


class Entry(Struct, frozen=True, omit_defaults=True):
    """One path in a tree. A file has a digest, a link has a target, and a folder has neither.

    The path and the target are encoded with `escaping.pack`.
    """

    path: str
    mode: int
    digest: str | None = None
    size: int = 0
    target: str | None = None

    @property
    def is_folder(self) -> bool:
        return self.digest is None and self.target is None


class FileTroubleError(DibsError):
    """A task's input or output file is missing, damaged or outside its folder."""


class StoppedError(Exception):
    """A transfer was stopped because its task is not wanted any more."""


def check_digest(digest: str) -> None:
    if not re.fullmatch("[0-9a-f]{64}", digest):
        raise InvalidError(f"{quote_short(digest)} is not a digest")


def mark(digest: str) -> int:
    """Shortens a digest to a positive integer, which is enough to guess which worker has the file."""
    return int(digest[:14], 16) + 1


def encode(entries: Iterable[Entry]) -> bytes:
    return json.encode(sorted({entry.path: entry for entry in entries}.values(), key=_path))


def decode(data: bytes) -> list[Entry]:
    """Decodes a tree, sorted by path. A tree with a path that leads outside is refused, whoever made it."""
    try:
        entries = json.decode(data, type=list[Entry])
    except (DecodeError, RecursionError, UnicodeError):
        raise InvalidError("that is not a tree of files") from None
    for entry in entries:
        if relative(entry.path) != entry.path or entry.path == "." or entry.size < 0:
            raise InvalidError(f"{quote_short(entry.path)} is not a plain path")
        check_packed(entry.path + "/" + (entry.target or ""))
        if entry.digest is not None:
            check_digest(entry.digest)
    return sorted(entries, key=_path)


def relative(path: str) -> str:
    """Normalises a relative path, and refuses one that could lead out of the folder in which it starts."""
    if not path or path.startswith("/") or ".." in path.split("/"):
        raise InvalidError(
            f"{quote_short(path)} leads outside the job's folder", "give a path inside it, without .."
        )
    return posixpath.normpath(path)


def place(path: str, folder: str) -> str:
    """Returns where an input goes in the job's folder.

    An absolute path outside the submitter's folder keeps just its last part: `/data/a.csv` becomes
    `a.csv`.
    """
    if not path.startswith("/") or ".." in path.split("/"):
        return relative(path)
    path, inside = posixpath.normpath(path), folder.rstrip("/") + "/"
    return relative(
        (path + "/").removeprefix(inside) or "."
        if (path + "/").startswith(inside)
        else posixpath.basename(path)
    )


def place_output(path: str, folder: str) -> str:
    """Returns an output's path in the job's folder. An absolute path must be inside the submitter's
    folder.
    """
    return place(path, folder) if f"{path}/".startswith(folder.rstrip("/") + "/") else relative(path)


def under(entries: Sequence[Entry], path: str) -> list[Entry]:
    """Returns the entry at a path and the entries below it. `entries` must be sorted by path."""
    if path == ".":
        return list(entries)
    first, below, end = (bisect_left(entries, text, key=_path) for text in (path, f"{path}/", f"{path}0"))
    return [*(entry for entry in entries[first : first + 1] if entry.path == path), *entries[below:end]]


def _parents(path: str) -> Iterator[str]:
    """Yields the folders that lead to a path, from the top: `a` and `a/b` for `a/b/c`."""
    return accumulate(path.split("/")[:-1], "{}/{}".format)


def compose(files: Files, load: Callable[[str], Sequence[Entry]]) -> list[Entry]:
    """Lists all that a task's folder starts with.

    The snapshot comes first, the inputs are laid over it, and the files passed from earlier jobs over
    those. An action also gets the folders that lead to its outputs.
    """
    merged = {entry.path: entry for entry in (load(files.snapshot) if files.snapshot else ())}

    def located(path: str) -> str:
        return _follow_links(merged, posixpath.join(files.subfolder, path))

    def lay_over(entries: Iterable[Entry]) -> None:
        for entry in entries:
            path = located(entry.path)
            merged[path] = replace(entry, path=path)
            for folder in _parents(path):
                if folder in merged and not merged[folder].is_folder:
                    merged[folder] = Entry(folder, 0o755)

    for path in files.input_paths if files.inputs else ():
        lay_over(under(load(files.inputs or ""), path))
    passed = [entry for tree in files.passed for entry in load(tree)]
    made = {entry.path for entry in passed}
    tops = {located(path) for path in {*made, *files.replaced} if posixpath.dirname(path) not in made}
    for path in [path for path in merged if tops and not tops.isdisjoint((path, *_parents(path)))]:
        del merged[path]
    lay_over(passed)
    for path in files.outputs if files.action else ():
        for folder in _parents(located(path)):
            merged.setdefault(folder, Entry(folder, 0o755))
    leaves = {path for path, entry in merged.items() if not entry.is_folder}
    entries = sorted((one for one in merged.values() if leaves.isdisjoint(_parents(one.path))), key=_path)
    for path in files.input_paths:
        if path != "." and not under(entries, located(path)):
            raise FileTroubleError(
                f"the input {printable(path)} is missing, and no job that it waited for made it"
            )
    return entries


def _follow_links(entries: Mapping[str, Entry], path: str) -> str:
    """Resolves the links among a path's parent folders, as far as they stay inside the tree."""
    for _ in range(_MAX_LINKS):
        link = next((one for one in map(entries.get, _parents(path)) if one and one.target), None)
        if link is None:
            break
        folder = posixpath.join(posixpath.dirname(link.path), link.target or "")
        beyond = posixpath.normpath(folder + path[len(link.path) :])
        if beyond == "." or beyond.split("/")[0] in ("", ".."):
            break
        path = beyond
    return path

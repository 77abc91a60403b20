"""A tree lists files by path, mode and digest. It is itself stored by digest, as JSON."""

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
    """A file has a digest, a link has a target, and a folder has neither. Text is packed."""

    path: str
    mode: int
    digest: str | None = None
    size: int = 0
    target: str | None = None

    @property
    def is_folder(self) -> bool:
        return self.digest is None and self.target is None


class FileTroubleError(DibsError):
    """A file that a task needs or makes is missing, damaged or out of bounds."""


class StoppedError(Exception):
    """The task that a transfer was for is no longer wanted."""


def check_digest(digest: str) -> None:
    if not re.fullmatch("[0-9a-f]{64}", digest):
        raise InvalidError(f"{quote_short(digest)} is not a digest")


def mark(digest: str) -> int:
    """Enough of a digest to guess by where a file is."""
    return int(digest[:14], 16) + 1


def encode(entries: Iterable[Entry]) -> bytes:
    return json.encode(sorted({entry.path: entry for entry in entries}.values(), key=_path))


def decode(data: bytes) -> list[Entry]:
    """In order of path. Whoever made it, no path in it leads outside."""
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
    """Tidied, or refused if it could lead out of the folder that it starts in."""
    if not path or path.startswith("/") or ".." in path.split("/"):
        raise InvalidError(
            f"{quote_short(path)} leads outside the job's folder", "give a path inside it, without .."
        )
    return posixpath.normpath(path)


def place(path: str, folder: str) -> str:
    """Where an input goes. An absolute path outside the submitter's folder keeps just its last part."""
    if not path.startswith("/") or ".." in path.split("/"):
        return relative(path)
    path, inside = posixpath.normpath(path), folder.rstrip("/") + "/"
    return relative(
        (path + "/").removeprefix(inside) or "."
        if (path + "/").startswith(inside)
        else posixpath.basename(path)
    )


def place_output(path: str, folder: str) -> str:
    """An absolute path must be inside the folder."""
    return place(path, folder) if f"{path}/".startswith(folder.rstrip("/") + "/") else relative(path)


def under(entries: Sequence[Entry], path: str) -> list[Entry]:
    """Of entries in order, the one at a path and those below it."""
    if path == ".":
        return list(entries)
    first, below, end = (bisect_left(entries, text, key=_path) for text in (path, f"{path}/", f"{path}0"))
    return [*(entry for entry in entries[first : first + 1] if entry.path == path), *entries[below:end]]


def _parents(path: str) -> Iterator[str]:
    """The folders that lead to a path, from the top."""
    return accumulate(path.split("/")[:-1], "{}/{}".format)


def compose(files: Files, load: Callable[[str], Sequence[Entry]]) -> list[Entry]:
    """All that a task's folder holds: its snapshot, then its inputs, then what it was passed."""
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
    leaves = {path for path, entry in merged.items() if not entry.is_folder}
    entries = sorted((one for one in merged.values() if leaves.isdisjoint(_parents(one.path))), key=_path)
    for path in files.input_paths:
        if path != "." and not under(entries, located(path)):
            raise FileTroubleError(
                f"the input {printable(path)} is missing, and no job that it waited for made it"
            )
    return entries


def _follow_links(entries: Mapping[str, Entry], path: str) -> str:
    """Where a path lies once the links on the way to it are followed, as far as they stay inside."""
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

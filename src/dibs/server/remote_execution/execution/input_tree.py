"""Turns an action's input root, which is a blob for each folder, into one tree of the file store."""

import asyncio
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from dibs.model import file_trees, limits
from dibs.model.errors import InvalidError
from dibs.model.file_trees import Entry
from dibs.model.text.escaping import quote_short
from dibs.server.engine.pacing import paced
from dibs.server.remote_execution.blob_store import BlobStore, digest_of, missing_blobs
from dibs.server.remote_execution.protocol.messages import BlobDigest, Directory

_NAME_BYTES = 255
_FEW_ENTRIES = 1000
"""A tree of this many entries is encoded in less time than it takes to start a thread."""


class InputTree(NamedTuple):
    """The digest of a stored tree, and the size of each of its files by digest."""

    digest: str
    sizes: dict[str, int]


async def store_input_tree(
    blobs: BlobStore, user: str, root: BlobDigest, also_lacking: Sequence[BlobDigest]
) -> InputTree:
    """Stores the tree of an input root, or names in one error its missing blobs and those `also_lacking`."""
    folders, lacking = await _read_folders(blobs, user, root)
    lacking += also_lacking
    entries, files = list[Entry](), set[tuple[str, int]]()
    async for entry in paced(_entries(folders, root.hash)):
        entries.append(entry)
        if entry.digest is not None:
            files.add((entry.digest, entry.size))
    lacking += await blobs.missing(user, (BlobDigest(hash=name, size_bytes=size) for name, size in files))
    if lacking:
        raise missing_blobs(lacking)
    few = len(entries) <= _FEW_ENTRIES
    encoded, digest = _encode(entries) if few else await asyncio.to_thread(_encode, entries)
    if await blobs.missing(user, [digest]):
        await blobs.write(user, encoded)
    return InputTree(digest.hash, dict(files))


def _encode(entries: list[Entry]) -> tuple[bytes, BlobDigest]:
    if len(encoded := file_trees.encode(entries)) > limits.TREE_BYTES:
        raise _too_large()
    return encoded, digest_of(encoded)


def _too_large() -> InvalidError:
    return InvalidError(
        f"the inputs are more than {limits.ACTION_INPUTS:,} files, folders and links, "
        f"or their list is larger than {limits.TREE_BYTES >> 20} MiB",
        "pack them into an archive",
    )


async def _read_folders(
    blobs: BlobStore, user: str, root: BlobDigest
) -> tuple[dict[str, Directory], list[BlobDigest]]:
    """Returns each distinct folder by its hash, and the folders that are missing."""
    folders, lacking, read_bytes = dict[str, Directory](), list[BlobDigest](), 0
    async for digest, folder in blobs.walk(user, root):
        if folder is None:
            lacking.append(digest)
        else:
            folders[digest.hash] = folder
            read_bytes += digest.size_bytes
        if read_bytes > limits.TREE_BYTES or len(folders) + len(lacking) > limits.ACTION_INPUTS:
            raise _too_large()
    return folders, lacking


def _entries(folders: Mapping[str, Directory], root: str) -> Iterator[Entry]:
    """Yields all that lies below the root. A folder may appear at many paths, so the limits apply here."""
    waiting, count, chars = [("", root)], 0, 0
    while waiting:
        prefix, key = waiting.pop()
        names = set[str]()
        for name, entry, folder in _children(folders[key], prefix) if key in folders else ():
            if name in ("", ".", "..") or "/" in name or "\0" in name or len(name.encode()) > _NAME_BYTES:
                raise InvalidError(f"{quote_short(name)} cannot name an input file or folder")
            if name in names:
                raise InvalidError(f"two inputs have the path {quote_short(entry.path)}")
            names.add(name)
            count, chars = count + 1, chars + len(entry.path) + len(entry.target or "")
            if count > limits.ACTION_INPUTS or chars > limits.TREE_BYTES:
                raise _too_large()
            check_depth(entry.path)
            if entry.target is not None:
                _check_link(entry.path, entry.target)
            if folder:
                waiting.append((f"{entry.path}/", folder))
            yield entry


def _children(folder: Directory, prefix: str) -> Iterator[tuple[str, Entry, str | None]]:
    """Yields the name and the entry of each thing in a folder, with its hash if it is a folder too."""
    for file in folder.files:
        mode = 0o755 if file.is_executable else 0o644
        yield file.name, Entry(prefix + file.name, mode, file.digest.hash, file.digest.size_bytes), None
    for link in folder.symlinks:
        yield link.name, Entry(prefix + link.name, 0o777, target=link.target), None
    for node in folder.directories:
        yield node.name, Entry(prefix + node.name, 0o755), node.digest.hash


def check_depth(path: str) -> None:
    if len(path) > limits.PATH_CHARS or path.count("/") >= limits.ACTION_DEPTH:
        raise InvalidError(
            f"the path {quote_short(path)} has more than {limits.ACTION_DEPTH} parts "
            f"or {limits.PATH_CHARS:,} characters"
        )


def _check_link(path: str, target: str) -> None:
    """Refuses a link that plainly leads outside. The worker refuses one that does so by way of another."""
    if not 0 < len(target) <= limits.PATH_CHARS or "\0" in target:
        raise InvalidError(
            f"the input {quote_short(path)} is a link to {quote_short(target)}, which is no path"
        )
    if posixpath.normpath(posixpath.join(posixpath.dirname(path), target)).split("/")[0] in ("", ".."):
        raise InvalidError(
            f"the input {quote_short(path)} is a link to {quote_short(target)}, outside the action's folder"
        )

"""Describes an action's outputs in the messages of the Remote Execution API. It has no I/O."""

import posixpath
from collections.abc import Sequence

from dibs.model import file_trees
from dibs.model.file_trees import Entry, FileTroubleError
from dibs.model.jobs.program import BuildAction
from dibs.model.text.escaping import printable, quote_short
from dibs.server.remote_execution.blob_store import digest_of
from dibs.server.remote_execution.protocol.messages import (
    ActionResult,
    BlobDigest,
    Directory,
    DirectoryNode,
    FileNode,
    OutputDirectory,
    OutputFile,
    OutputSymlink,
    SymlinkNode,
    Tree,
)


def describe_outputs(
    action: BuildAction, paths: Sequence[str], entries: Sequence[Entry]
) -> tuple[ActionResult, list[bytes]]:
    """Returns a result with the outputs that exist, and the new blobs that the result names.

    Raises FileTroubleError for an output that the API cannot describe, or that is of the wrong kind.
    """
    result, blobs, folders = ActionResult(), list[bytes](), set(action.folders or ())
    for entry in entries:
        _check(entry)
    for path in sorted(paths):
        found = [Entry(".", 0), *entries] if path == "." else file_trees.under(entries, path)
        if not found or (top := found[0]).path != path:
            continue
        if top.target is not None:
            older = result.output_directory_symlinks if path in folders else result.output_file_symlinks
            links = result.output_symlinks if action.folders is None else older
            links.append(OutputSymlink(path=path, target=top.target))
        elif action.folders is not None and top.is_folder != (path in folders):
            made, wanted = ("folder", "file") if top.is_folder else ("file", "folder")
            raise FileTroubleError(f"the output {quote_short(path)} is a {made}, and was to be a {wanted}")
        elif top.is_folder:
            result.output_directories.append(_folder(action, found, blobs))
        else:
            result.output_files.append(OutputFile(path=path, digest=_digest(top), is_executable=_runs(top)))
    return result, blobs


def _check(entry: Entry) -> None:
    if "\0" in entry.path or "\0" in (entry.target or ""):
        raise FileTroubleError(f"the output {printable(entry.path)} has a name or target that is not UTF-8")
    if entry.target and entry.target.startswith("/"):
        raise FileTroubleError(
            f"the output {quote_short(entry.path)} is a link to the absolute path {quote_short(entry.target)}"
        )


def _digest(file: Entry) -> BlobDigest:
    return BlobDigest(hash=file.digest or "", size_bytes=file.size)


def _runs(file: Entry) -> bool:
    return bool(file.mode & 0o100)


def _folder(action: BuildAction, entries: Sequence[Entry], blobs: list[bytes]) -> OutputDirectory:
    """Describes the folder that is the first of the entries. The rest lie below it, sorted by path."""
    children: dict[str, list[Entry]] = {}
    for entry in entries[1:]:
        children.setdefault(posixpath.dirname(entry.path) or ".", []).append(entry)
    digests, distinct = dict[str, BlobDigest](), dict[bytes, Directory]()
    for path in [entry.path for entry in reversed(entries) if entry.is_folder]:  # Each before its parent.
        folder = Directory()
        for entry in children.get(path, ()):
            name = posixpath.basename(entry.path)
            if entry.is_folder:
                folder.directories.append(DirectoryNode(name=name, digest=digests[entry.path]))
            elif entry.target is None:
                folder.files.append(FileNode(name=name, digest=_digest(entry), is_executable=_runs(entry)))
            else:
                folder.symlinks.append(SymlinkNode(name=name, target=entry.target))
        distinct.setdefault(encoded := folder.SerializeToString(), folder)
        digests[path] = digest_of(encoded)
    root, *below = reversed(distinct.values())
    blobs.append(tree := Tree(root=root, children=below).SerializeToString())
    top = entries[0].path
    described = OutputDirectory(path="" if top == "." else top, tree_digest=digest_of(tree))
    if action.folder_blobs:
        blobs += distinct
        described.root_directory_digest.CopyFrom(digests[top])
    return described

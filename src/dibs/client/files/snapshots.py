"""Reads the working tree, less what git ignores."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable

from dibs.model.errors import InvalidError
from dibs.model.file_trees import Entry, FileTroubleError
from dibs.system.tree_io import Sink, Walker

_NAMED = 8


def take(folder: str, sink: Sink, note: Callable[[str], None]) -> tuple[list[Entry], str]:
    """The entries, and where the folder lies among them. Outside a repository the folder is the tree."""
    if shutil.which("git") is None:
        raise InvalidError(
            "snapshot needs git, to know what is ignored", "install it, or name the files with --input"
        )
    folder, found = os.path.realpath(folder), _git(folder, "rev-parse", "--show-toplevel", check=False)
    root = found.removesuffix("\n") or folder
    with tempfile.TemporaryDirectory() as empty:
        borrowed = () if found else ("--git-dir", empty, "--work-tree", folder)
        if borrowed:
            _git(empty, "init", "-q", "--bare")
        paths, ignored = _list(root, borrowed)
    walker, unusable = Walker(root, sink), []
    for path in paths:
        try:
            walker.add(path, root=root)
        except FileNotFoundError:
            continue  # It is tracked, but has been deleted.
        except FileTroubleError as error:
            unusable.append(error.message)
    if ignored:
        note(f"the snapshot skips what git ignores: {_some(ignored, ', ')}")
    if unusable:
        note(f"the snapshot skips what it cannot hold: {_some(unusable, '; ')}")
    return walker.entries, os.path.relpath(folder, root)


def _list(root: str, options: tuple[str, ...] = ()) -> tuple[list[str], list[str]]:
    """What is to be taken and what is ignored, in submodules and nested repositories too."""

    def listed(*flags: str) -> list[str]:
        return _git(root, *options, "ls-files", "-z", "--exclude-standard", *flags).split("\0")[:-1]

    paths, ignored = list[str](), listed("--others", "--ignored", "--directory")
    for path in dict.fromkeys(path.rstrip("/") for path in listed("--cached", "--others")):
        if os.path.lexists(f"{root}/{path}/.git") and not os.path.islink(f"{root}/{path}"):
            inner, theirs = _list(f"{root}/{path}")
            paths += (f"{path}/{one}" for one in inner)
            ignored += (f"{path}/{one}" for one in theirs)
        else:
            paths.append(path)
    return paths, ignored


def _git(folder: str, *arguments: str, check: bool = True) -> str:
    done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True)
    if done.returncode and check:
        raise InvalidError(f"snapshot: git failed: {os.fsdecode(done.stderr).strip()}")
    return "" if done.returncode else os.fsdecode(done.stdout)


def _some(texts: list[str], between: str) -> str:
    return between.join(texts[:_NAMED]) + (
        f", and {len(texts) - _NAMED:,} more" if len(texts) > _NAMED else ""
    )

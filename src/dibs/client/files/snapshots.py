"""Reads the working tree for `--snapshot`, leaving out the files that git ignores."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable

from dibs.model.errors import InvalidError
from dibs.model.file_trees import Entry, FileTroubleError
from dibs.system.tree_io import Sink, Walker

_NAMES_SHOWN = 8


def take(folder: str, sink: Sink, note: Callable[[str], None]) -> tuple[list[Entry], str]:
    """Returns the entries of the working tree, and the path of `folder` within that tree.

    Outside a git repository, `folder` itself is the tree.
    """
    if shutil.which("git") is None:
        raise InvalidError(
            "--snapshot needs git, to find out which files are ignored",
            "install git, or name the files with --input",
        )
    folder, found = os.path.realpath(folder), _git(folder, "rev-parse", "--show-toplevel", check=False)
    root = found.removesuffix("\n") or folder
    with tempfile.TemporaryDirectory() as empty:
        git_options = () if found else ("--git-dir", empty, "--work-tree", folder)
        if git_options:
            _git(empty, "init", "-q", "--bare")
        paths, ignored = _list(root, git_options)
    walker, unusable = Walker(root, sink), []
    for path in paths:
        try:
            walker.add(path, root=root)
        except FileNotFoundError:
            continue  # git tracks the file, but it has been deleted.
        except FileTroubleError as error:
            unusable.append(error.message)
    if ignored:
        note(f"the snapshot skips what git ignores: {_first_few(ignored, ', ')}")
    if unusable:
        note(f"the snapshot skips what it cannot hold: {_first_few(unusable, '; ')}")
    return walker.entries, os.path.relpath(folder, root)


def _list(root: str, options: tuple[str, ...] = ()) -> tuple[list[str], list[str]]:
    """Returns the paths to include and the ignored paths, also from submodules and nested repositories."""

    def listed(*flags: str) -> list[str]:
        return _git(root, *options, "ls-files", "-z", "--exclude-standard", *flags).split("\0")[:-1]

    paths, ignored = list[str](), listed("--others", "--ignored", "--directory")
    for path in dict.fromkeys(path.rstrip("/") for path in listed("--cached", "--others")):
        if os.path.lexists(f"{root}/{path}/.git") and not os.path.islink(f"{root}/{path}"):
            inner, inner_ignored = _list(f"{root}/{path}")
            paths += (f"{path}/{one}" for one in inner)
            ignored += (f"{path}/{one}" for one in inner_ignored)
        else:
            paths.append(path)
    return paths, ignored


def _git(folder: str, *arguments: str, check: bool = True) -> str:
    done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True)
    if done.returncode and check:
        raise InvalidError(f"--snapshot: git failed: {os.fsdecode(done.stderr).strip()}")
    return "" if done.returncode else os.fsdecode(done.stdout)


def _first_few(texts: list[str], between: str) -> str:
    return between.join(texts[:_NAMES_SHOWN]) + (
        f", and {len(texts) - _NAMES_SHOWN:,} more" if len(texts) > _NAMES_SHOWN else ""
    )

"""Keeps a thread, and every process that it starts, from opening some files. Landlock needs no root for this.

Landlock can only allow. The rules therefore allow everything beside the folders that lead to the hidden
files, such as each entry of `/` and of `/dev`. What appears in those folders later has no rule.
"""

import ctypes
import errno
import os
import struct
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import PurePath

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38
_OPEN = 1 << 1 | 1 << 2
"""The rights to write and to read a file. A MIG slice is used by merely reading its files."""
_REFER = 1 << 13
"""The right to move a file to another folder. Any ruleset denies it, unless a rule allows it."""
_VERSION_WITH_REFER = 2

_libc = ctypes.CDLL(None, use_errno=True)


def trouble() -> str | None:
    """Returns why Landlock cannot be used on this machine, if it cannot."""
    try:
        version = _call(_CREATE_RULESET, 0, 0, _ASK_VERSION)
    except OSError as error:
        if error.errno == errno.EOPNOTSUPP:
            return "Landlock is missing from the kernel's boot option lsm="
        return f"the kernel does not offer Landlock ({error.strerror})"
    if version < _VERSION_WITH_REFER:
        return "before Linux 5.19, Landlock would keep jobs from moving files between folders"
    return None


def hide(files: Collection[str]) -> None:
    """Hides files from this thread for good. It can then neither mount, nor gain privileges as by sudo."""
    handled = struct.pack("=Q", _OPEN | _REFER)
    ruleset = _call(_CREATE_RULESET, handled, len(handled), 0)
    try:
        for entry in _beside(set(map(os.path.realpath, files))):
            with suppress(OSError):  # It has gone, or is a mount that this account cannot use anyway.
                _allow(ruleset, entry)
        if _libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))):
            raise _error()
        _call(_RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _beside(files: set[str]) -> Iterator[os.DirEntry[str]]:
    """Lists the entries of the folders above the files, apart from the files and those folders."""
    above = {str(folder) for file in files for folder in PurePath(file).parents}
    for folder in filter(os.path.isdir, above):
        with os.scandir(folder) as entries:
            for entry in entries:
                if not (entry.path in files or entry.path in above or entry.is_symlink()):
                    yield entry


def _allow(ruleset: int, entry: os.DirEntry[str]) -> None:
    # O_DIRECTORY mounts what is mounted on demand. A rule would not reach what is later mounted over it.
    flags, rights = (os.O_DIRECTORY, _OPEN | _REFER) if entry.is_dir() else (0, _OPEN)
    fd = os.open(entry, os.O_PATH | os.O_NOFOLLOW | flags)
    try:
        _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, fd), 0)
    finally:
        os.close(fd)


def _call(*arguments: int | bytes) -> int:
    answer: int = _libc.syscall(*(ctypes.c_long(one) if isinstance(one, int) else one for one in arguments))
    if answer < 0:
        raise _error()
    return answer


def _error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

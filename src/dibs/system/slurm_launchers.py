"""Writes the small scripts that run dibs under the names of Slurm's commands, and tells them from Slurm's."""

import os
import shlex
import sys
from collections.abc import Iterable

from dibs.model.jobs.batch_runtime import without_script_folders

# With -p, bash reads no start-up file, and passes on exported functions such as `module`, which sh drops.
_HEADER = b"#!/bin/bash -p\n# Written by dibs slurm install.\n"


def write(folder: str, names: Iterable[str]) -> None:
    """Writes a launcher for each name, which runs the command in this Python."""
    for name in names:
        line = f'exec {shlex.quote(sys.executable)} -P -m dibs.integrations.slurm {name} "$@"\n'
        partial = os.path.join(folder, f".{name}.{os.urandom(6).hex()}")
        with open(partial, "xb", opener=lambda path, flags: os.open(path, flags, 0o777)) as file:
            file.write(_HEADER + os.fsencode(line))
        os.replace(partial, os.path.join(folder, name))


def is_launcher(path: str) -> bool:
    try:
        with open(path, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)) as file:
            return file.read(len(_HEADER)) == _HEADER
    except OSError:
        return False


def find_real(name: str) -> str | None:
    """Returns the first program on PATH that has this name and does not belong to dibs."""
    for folder in without_script_folders(os.environ.get("PATH", os.defpath)).split(os.pathsep):
        path = os.path.join(folder, name)
        if os.path.isfile(path) and os.access(path, os.X_OK) and not is_launcher(path):
            return path
    return None

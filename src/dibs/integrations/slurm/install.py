"""Puts the launchers of Slurm's commands in a folder."""

import os
import shlex
import shutil

from dibs.integrations.slurm.main import COMMANDS
from dibs.model.errors import DibsError, InvalidError
from dibs.system import slurm_launchers


def install(folder: str) -> list[str]:
    """Writes or renews the launchers, and returns notes for the user. Any other file is left as it is."""
    if not folder or os.pathsep in (folder := os.path.abspath(folder)):
        raise InvalidError(f"{folder!r} cannot be on PATH", "name a folder with no colon in its path")
    paths = [os.path.join(folder, name) for name in COMMANDS]
    if foreign := [one for one in paths if os.path.lexists(one) and not slurm_launchers.is_launcher(one)]:
        raise InvalidError(
            f"{foreign[0]} exists, and dibs did not write it",
            "name a folder that has none of Slurm's commands",
        )
    try:
        os.makedirs(folder, exist_ok=True)
        slurm_launchers.write(folder, COMMANDS)
    except OSError as error:
        raise DibsError(f"cannot write to {folder}: {error.strerror}") from None
    return _path_notes(folder)


def _path_notes(folder: str) -> list[str]:
    notes = []
    if real := next(filter(None, map(slurm_launchers.find_real, COMMANDS)), None):
        notes.append(f"a real Slurm is in {os.path.dirname(real)}; the folder that is first on PATH is used")
    found = shutil.which(COMMANDS[0])
    if not (found and os.path.samefile(os.path.dirname(found) or ".", folder)):
        notes.append(f'to use the commands, run: export PATH={shlex.quote(folder)}:"$PATH"')
    return notes

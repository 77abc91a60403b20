"""Packs a script with the shell code that runs it, so that a job needs nothing of dibs on its worker.

The script and the code are passed in the job's environment, because other accounts can read a command line
but not an environment.
"""

import shlex
from collections.abc import Mapping
from importlib import resources

from dibs.integrations.sbatch import values
from dibs.model.jobs import batch_runtime

CARRIER = "USR1"
"""The signal with which dibs warns the launcher, which then sends the signal that the script asked for."""
_PART_CHARS = 30_000
"""The size of each piece of the script, since Linux takes at most 128 KiB in one variable."""
_MEETING_S = 120
"""How long the nodes of a job wait for each other: twice as long as NFS may hide a new file."""

Setting = str | int | list[int]


def variables(script: str, settings: Mapping[str, Setting], planned_cpus: int, login: str) -> dict[str, str]:
    parts = [script[at : at + _PART_CHARS] for at in range(0, len(script), _PART_CHARS)]
    # The settings before `indices` count towards --key and --cache, as `batch_runtime` describes.
    known = {**settings, "parts": len(parts), "indices": values.INDICES, "meeting_s": _MEETING_S}
    known |= {"planned_cpus": planned_cpus, "login": login}
    assignments = "".join(f"_{name}={_word(value)}\n" for name, value in known.items())
    return {
        batch_runtime.LAUNCHER: assignments + shell_code("common", "launch"),
        batch_runtime.SRUN: shell_code("srun_options", "srun_resources", "srun"),
        batch_runtime.SCONTROL: shell_code("scontrol"),
        **{f"DIBS_SBATCH_SCRIPT_{number}": part for number, part in enumerate(parts)},
    }


def _word(value: Setting) -> str:
    if isinstance(value, list):
        return f"({' '.join(map(str, value))})"
    return shlex.quote(value) if isinstance(value, str) else str(int(value))


def shell_code(*names: str) -> str:
    folder = resources.files(__package__) / "shell"
    return "".join((folder / f"{name}.sh").read_text() for name in names)

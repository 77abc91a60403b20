"""Separates the shell code that dibs sends with a batch script from what the submitter asked for.

That code changes from release to release, so it is left out of the digests of `--key` and `--cache`.
"""

import json
import re
import shlex
from collections.abc import Mapping, Sequence

from dibs.model.limits import NAME_CHARS, PATH_CHARS

LAUNCHER, SRUN, SCONTROL = "DIBS_SBATCH", "DIBS_SBATCH_SRUN", "DIBS_SBATCH_SCONTROL"
PYTHON = "DIBS_PYTHON"
"""The variable in which a keeper names its own Python to a batch script, which may be unable to run it."""
FOLDER = "DIBS_SBATCH_FOLDER"
"""The variable that names the temporary folder of a running script, which holds its srun."""
SERIAL, LIMIT = "DIBS_SBATCH_SERIAL", "DIBS_SBATCH_LIMIT_S"
"""The variables in which the server tells each attempt its task's serial number and its time limit."""
FIRST_SERIAL = 1_000_005_000
"""Each task of a script's array has a *serial number* for its SLURM_JOB_ID, counted up from here.

Serial numbers lie above jobs' ids, and far below 2**31. Programs make a port of the last four digits,
so those begin far from the digits of a new site's ids.
"""
# With -p, bash reads no start-up file and defines no inherited function, but passes both on.
COMMAND = ["/bin/bash", "-p", "-c", f'eval "${LAUNCHER}"', "sbatch"]
_BORDER = "\n_indices="
"""In the launcher's variable, the job's settings come before this, and constants and code after it."""
_COMMAND_FOLDER = re.compile(r"/dibs-sbatch\.\w+/bin$")
_SUMMARISED = {
    "partition": "SLURM_JOB_PARTITION",
    "qos": "SLURM_JOB_QOS",
    "tasks": "SLURM_NTASKS",
    "cpus_per_task": "SLURM_CPUS_PER_TASK",
}
PRIVATE = ("output", "error", "input")
"""The parts of a script's summary that other users may not see. Each is a setting of the launcher."""


def summary(environment: bytes) -> dict[str, str]:
    """Reads what a script asked for from its job's stored environment."""
    variables = json.loads(environment)
    found = {key: variables[name][:NAME_CHARS] for key, name in _SUMMARISED.items() if name in variables}
    settings = "\n" + variables.get(LAUNCHER, "").rpartition(_BORDER)[0]
    for key in PRIVATE:
        rest = settings.partition(f"\n_{key}=")[2][:PATH_CHARS]
        if word := re.match(r"""(?:'[^']*+'|"'"|[^\s'"\\])++""", rest):
            found[key] = shlex.split(word[0])[0]
    return found


def is_script(argv: list[str]) -> bool:
    """Whether an attempt's command is that of a batch script."""
    return argv[: len(COMMAND)] == COMMAND


def without_script_folders(path: str) -> str:
    """Returns a value of PATH without the temporary folders that hold the commands of running scripts.

    Those commands act as their script's job. Once that job has ended, any account can make such a folder.
    """
    return ":".join(one for one in path.split(":") if not _COMMAND_FOLDER.search(one))


def removed(variables: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables without dibs's own shell code."""
    kept = {name: value for name, value in variables.items() if name not in (SRUN, SCONTROL)}
    if _BORDER in kept.get(LAUNCHER, ""):
        kept[LAUNCHER] = kept[LAUNCHER].rpartition(_BORDER)[0]
    return kept


def replaced(variables: Mapping[str, str], other: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables with their shell code replaced by the code in `other`, another job's."""
    _, border, code = other.get(LAUNCHER, "").rpartition(_BORDER)
    kept = removed(variables)
    if not border or LAUNCHER not in kept:
        return dict(variables)
    return kept | {LAUNCHER: kept[LAUNCHER] + border + code} | {n: other.get(n, "") for n in (SRUN, SCONTROL)}


def array_variables(ranges: Sequence[range]) -> dict[str, int]:
    """Returns the variables that describe a script's whole array."""
    return {
        "SLURM_ARRAY_TASK_COUNT": sum(map(len, ranges)),
        "SLURM_ARRAY_TASK_MIN": ranges[0][0],
        "SLURM_ARRAY_TASK_MAX": ranges[-1][-1],
        "SLURM_ARRAY_TASK_STEP": ranges[0].step if len(ranges) == 1 else 1,
    }

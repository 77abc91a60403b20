"""Works out the variables that a script's job is given, apart from those that describe its resources."""

import os
import re
import socket
from collections.abc import Mapping
from typing import NamedTuple

from dibs.client import options
from dibs.integrations.sbatch import directives
from dibs.integrations.sbatch.request import BatchRequest
from dibs.model.errors import error_context
from dibs.model.jobs.batch_runtime import without_script_folders
from dibs.system.text_files import read_bytes

_PARENT_JOB_VARIABLE = re.compile(
    r"DIBS_SBATCH.*|SLURMD_NODENAME|SLURM_(ARRAY_|JOB|STEP|N[A-Z]|CPUS_|MEM_PER|GPU|TASK|RESTART|EXPORT).*"
)
"""The variables that a script must not inherit when it is submitted from inside another job."""
_SITE_VARIABLES = {"account": "SLURM_JOB_ACCOUNT", "qos": "SLURM_JOB_QOS"}


class Exports(NamedTuple):
    """What `--export` and its relatives ask for."""

    variables: dict[str, object]
    clean: bool
    """Whether the submitter's other variables are dropped."""
    login: str
    """Whether the launcher adds a login shell's variables: `all`, `keep_path` for all but PATH, or empty."""


def inherited() -> dict[str, str]:
    return without_parent_job(options.environment())


def without_parent_job(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in variables.items() if not _PARENT_JOB_VARIABLE.match(name)}


def exports(request: BatchRequest) -> Exports:
    text = request.text("export") or ("NIL" if "export-file" in request else "ALL")
    entries = [
        re.sub(r"""(["'])(.*?)\1""", r"\2", one) for one in re.findall(r"""(?:".*?"|'.*?'|[^,])+""", text)
    ]
    words, own = {entry.upper() for entry in entries}, without_parent_job(os.environ)
    if "PATH" in own:
        own["PATH"] = without_script_folders(own["PATH"])
    clean = "ALL" not in words
    found: dict[str, object] = {name: own[name] for name in own if clean and name.startswith("SLURM_")}
    for entry in [*(request.get("export-file", _entries_in) or ()), *entries]:
        name, valued, value = entry.partition("=")
        if valued or name in own:
            found[name] = value if valued else own[name]
    if "get-user-env" not in request and words & {"ALL", "NIL"}:
        return Exports(found, clean, "")
    with error_context("env"):
        has_path = not clean or "PATH" in found or "PATH" in options.pairs(request.flags.get("env", ()))
    return Exports(found, clean, "keep_path" if has_path else "all")


def _entries_in(path: str) -> list[str]:
    content = read_bytes(f"/dev/fd/{path}" if path.isdecimal() else path, directives.SCRIPT_BYTES)
    return os.fsdecode(content).split("\0")


def about_job(request: BatchRequest, name: str, partition: str) -> dict[str, object]:
    """Returns the SLURM_ variables that say what the job is called, and where it comes from."""
    return {
        "SLURM_JOB_NAME": name,
        "SLURM_SUBMIT_DIR": options.folder(),
        "SLURM_SUBMIT_HOST": socket.gethostname(),
        "SLURM_CLUSTER_NAME": "dibs",
        "SLURM_JOB_PARTITION": partition,
        **dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_GTIDS"), 0),
        **{
            variable: request.text(option).partition(",")[0]
            for option, variable in _SITE_VARIABLES.items()
            if option in request
        },
        **({"SLURM_DISTRIBUTION": request.text("distribution")} if "distribution" in request else {}),
    }

"""Says what dibs has understood of a script, and what would fail if its job ran on this machine."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from itertools import islice
from typing import TYPE_CHECKING

from dibs.integrations.sbatch import launcher, script_body
from dibs.model.text.escaping import plural, unpack
from dibs.model.text.units import SECOND, format_amounts, format_duration

if TYPE_CHECKING:
    from dibs.client.http.answers import PreviewJson
    from dibs.integrations.sbatch.job import BatchSubmission

_CHECK_S = 10
_MOST_PROGRAMS = 10
_MOST_SRUNS = 20
_SRUN_CHECK = """
[[ ${given[mpi]} != pmix* ]] || fail "dibs does not support --mpi=${given[mpi]} for several tasks; use mpirun"
"""
_SETS_PATH = re.compile(
    r"PATH=|^[ \t]*(?:\.|source|module|ml|eval|spack|conda|mamba|micromamba)\s", re.MULTILINE
)
"""What may let the lines after it find other programs."""
_FUNCTION = re.compile(r"^[ \t]*(?:function\s+([\w.-]+)|([\w.-]+)\s*\(\s*\))", re.MULTILINE)


def report(batch: BatchSubmission, preview: PreviewJson) -> list[str]:
    return [*_summary(batch, preview), *(f"warning: {one}" for one in _warnings(batch))]


def _summary(batch: BatchSubmission, preview: PreviewJson) -> list[str]:
    """Returns lines that describe the job, with the needs and the limit that the server would give it."""
    spec, limit_s = batch.spec, preview.get("time_s")
    needs = format_amounts(preview.get("needs", {}), preview.get("needs_up_to"))
    at_once = f", at most {spec['max_running']} at once" if "max_running" in spec else ""
    fields = {
        "name": preview["name"],
        "array": "array" in spec and plural(preview["tasks"], "task") + at_once,
        "nodes": f"{len(batch.tasks)}, for {plural(sum(batch.tasks), 'Slurm task')}",
        "needs": needs and needs + " on each node" * (len(batch.tasks) > 1),
        "require": " ".join(spec.get("require", ())),
        "time limit": "time_s" in preview and (format_duration(limit_s * SECOND) if limit_s else "none"),
        "not before": _local(preview.get("at")),
        "deadline": _local(preview.get("deadline")),
        "group": preview.get("group"),
        **{name.replace("_", " "): " ".join(spec[name]) for name in spec if name.startswith("after")},
        "notify": " to ".join(spec[name] for name in ("notify", "notify_email") if name in spec),
        "folder": "a private one" if _is_private(batch) else _folder(batch),
        **batch.files,
    }
    return [f"{name + ':':<15}{value}" for name, value in fields.items() if value]


def _local(moment: str | None) -> str | None:
    return moment and f"{datetime.fromisoformat(moment).astimezone():%Y-%m-%d %H:%M:%S}"


def _folder(batch: BatchSubmission) -> str:
    return os.path.normpath(os.path.join(unpack(batch.spec["folder"]), unpack(batch.spec.get("cwd", ""))))


def _is_private(batch: BatchSubmission) -> bool:
    return any(map(batch.spec.get, ("input", "snapshot", "cache")))


def _warnings(batch: BatchSubmission) -> list[str]:
    """Returns what would fail. An image or a private folder has files that cannot be seen from here."""
    found = [*_syntax(batch.script), *_srun_options(batch.script)]
    if "image" not in batch.spec:
        found += _programs(batch.script)
    if not ("image" in batch.spec or _is_private(batch)):
        found += _files(batch)
    return found


def _bash(*arguments: str, script: str = "") -> subprocess.CompletedProcess[bytes]:
    command = ["/bin/bash", "-p", *arguments]
    return subprocess.run(
        command, input=os.fsencode(script), capture_output=True, timeout=_CHECK_S, check=False
    )


def _syntax(script: str) -> Iterator[str]:
    if script_body.is_shell(script) and script_body.interpreter(script)[0].endswith("bash"):
        checked = _bash("-O", "extglob", "-n", script=script)
        if checked.returncode:
            yield os.fsdecode(checked.stderr).partition("\n")[0].removeprefix("/bin/bash: ")


def _srun_options(script: str) -> Iterator[str]:
    """Gives the options of each srun to the code that would read them in the job. Nothing is started."""
    code, lines = launcher.shell_code("common", "srun_options") + _SRUN_CHECK, script.split("\n")
    numbers = (line for line, name in script_body.commands(script) if name == "srun")
    for number in islice(numbers, _MOST_SRUNS):
        rest = "\n".join(lines[number - 1 : number + 100]).replace("\\\n", " ").partition("\n")[0]
        words = []
        with suppress(ValueError):  # A quotation may go on in the next line.
            words = shlex.split(rest.partition("srun ")[2], comments=True)
        # What a variable names cannot be known before the job runs.
        if words and not any(re.match(r"-+[\w-]*[$`]", word) for word in words):
            checked = _bash("-c", code, "srun", *words, "COMMAND")
            if checked.returncode:
                yield f"line {number}: {os.fsdecode(checked.stderr).strip().replace(': error: ', ': ', 1)}"


def _programs(script: str) -> Iterator[str]:
    interpreter = script_body.interpreter(script)
    if interpreter and not shutil.which(interpreter[0]):
        yield f"its interpreter {interpreter[0]} is not on this machine"
    known = {"module", *script_body.SLURM_COMMANDS, *os.fsdecode(_bash("-c", "compgen -bk").stdout).split()}
    known.update(name for names in _FUNCTION.findall(script) for name in names)
    change = _SETS_PATH.search(script)
    last_line = script.count("\n", 0, change.end() if change else None) + 1
    missing = []
    for line, name in script_body.commands(script):
        if line < last_line and name not in known and "/" not in name:
            known.add(name)
            if not (shutil.which(name) or f"BASH_FUNC_{name}%%" in os.environ):
                missing.append(f"line {line} runs {name}, which is not on this machine's PATH")
    yield from missing[:_MOST_PROGRAMS]


def _files(batch: BatchSubmission) -> Iterator[str]:
    if not os.path.isdir(folder := _folder(batch)):
        yield f"its folder {folder} is not on this machine"
        return
    for stream, pattern in batch.files.items():
        path = os.path.join(folder, pattern)
        if stream == "input":
            if pattern and "%" not in pattern and not os.access(path, os.R_OK):
                yield f"its input {pattern} cannot be read"
        elif pattern and not _could_write(path):
            yield f"its {stream} cannot be written to {pattern}"


def _could_write(path: str) -> bool:
    """Whether a file could be written, after any missing folders have been made."""
    if os.path.exists(path):
        return not os.path.isdir(path) and os.access(path, os.W_OK)
    while not os.path.exists(path := os.path.dirname(path)):
        pass
    return os.path.isdir(path) and os.access(path, os.W_OK | os.X_OK)

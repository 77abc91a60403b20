"""Turns a Slurm batch script into a dibs job."""

import os
import re
import shutil
import socket
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from dibs.client import options
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.client.http.requests import Json
from dibs.integrations.sbatch import directives, launcher, values
from dibs.integrations.sbatch.node_needs import NodeNeeds
from dibs.integrations.sbatch.request import BatchRequest
from dibs.model import limits
from dibs.model.errors import InvalidError, error_context
from dibs.model.jobs import batch_runtime
from dibs.model.text.escaping import printable, quote_short
from dibs.model.text.units import SECOND, parse_duration
from dibs.system.text_files import read_bytes

_CONFLICTING_FLAGS = ("each_line", "each_row", "grid", "each_worker", "shell")
_PARENT_JOB_VARIABLE = re.compile(
    r"DIBS_SBATCH.*|SLURMD_NODENAME|SLURM_(ARRAY_|JOB|STEP|N[A-Z]|CPUS_|MEM_PER|GPU|TASK|RESTART|EXPORT).*"
)
"""The variables that a script must not inherit when it is submitted from inside another job."""
_MISSING_COMMAND = re.compile(
    r"^[^#\n]*?\b(sbatch|scancel|squeue|sacct|scontrol +(?!show|requeue\b|-)\w+) ", re.MULTILINE
)
_SITE_VARIABLES = {"partition": "SLURM_JOB_PARTITION", "account": "SLURM_JOB_ACCOUNT", "qos": "SLURM_JOB_QOS"}
_COMPARED_TASKS = 500


class BatchSubmission(NamedTuple):
    workflow: Json
    notes: list[str]
    test_only: bool


def submission(
    path: str, arguments: Sequence[str], flags: Mapping[str, Any], connection: Connection
) -> BatchSubmission:
    """Builds the request that submits a script. `flags` are dibs's own options, which override the
    script's.
    """
    for flag in (flag for flag in _CONFLICTING_FLAGS if flag in flags):
        raise InvalidError(f"--sbatch and --{flag.replace('_', '-')} cannot be used together")
    if path != "-" and not os.path.exists(path):
        path = shutil.which(path, os.R_OK) or path
    script = directives.read_script(path, flags.get("encoding"))
    with error_context(path):
        request = BatchRequest(path, directives.parse(script, os.environ), flags)
        _check_compatibility(request, script)
    allocation = NodeNeeds(
        request, connection.call(requests.workers()), connection.call(requests.providers())
    )
    if allocation.nodes > 1 and {"snapshot", "input"} & flags.keys():
        raise InvalidError("a script on many nodes needs a folder that they share, and not a private one")

    name = (
        flags.get("name") or request.text("job-name") or ("sbatch" if path == "-" else os.path.basename(path))
    )
    with error_context("array"):
        array = values.array(flags["array"]) if "array" in flags else None
    array = array or request.get("array", values.array)
    job: dict[str, Any] = _policy(request) | {"name": printable(name)[: limits.NAME_CHARS]}
    if array:
        job |= {"array": str(array), "max_running": array.max_running}
    warned = _warning(request, job)
    exported, job["clean_env"] = _exported(request)
    login = _login(request, exported)
    job |= allocation.options()
    job |= _dependencies(request, job["name"], array, connection)

    output = request.text("output") or ("slurm-%A_%a.out" if array else "slurm-%j.out")
    settings: dict[str, launcher.Setting] = {
        "output": _file(output),
        "error": _file(request.text("error") or output),
        "input": _file(request.text("input")),
        "append": request.get("open-mode", _appends) or False,
        "tasks": allocation.tasks,
        "share_cpus": allocation.shares_cpus,
        "fill_cpus": allocation.fills_cpus,
        **warned,
    }
    variables = exported | _variables(request, name) | allocation.variables()
    variables |= batch_runtime.array_variables(array.ranges) if array else {}
    if flags.keys() & {"input", "snapshot", "cache"}:
        variables["SLURM_SUBMIT_DIR"] = ""  # The launcher then uses the job's private folder.
    job["env"] = variables | launcher.variables(script, settings, allocation.planned_cpus, login)
    for flag, value in flags.items():
        if flag in ("env", "resource"):
            with error_context(flag):
                job[flag] |= options.pairs(value)
        elif flag not in ("array", "nodes", "signal", "encoding"):
            job[flag] = value

    command = [path, *arguments]
    if array:
        command = [word.replace("{}", "{{}}") for word in command]
    spec = options.spec(command, job) | {"launcher": launcher.COMMAND}
    inherited = {
        name: text for name, text in options.environment().items() if not _PARENT_JOB_VARIABLE.match(name)
    }
    workflow = {"steps": {"": spec}, "environment": inherited}
    return BatchSubmission(workflow, request.notes, "test-only" in request)


def _check_compatibility(request: BatchRequest, script: str) -> None:
    """Refuses, or adds a note about, anything in the script that would behave differently than on Slurm."""
    lines = [line for _, line in directives.header(script)]
    foreign = next((line.split()[0] for line in lines if re.match(r"#(PBS|BSUB)\s", line)), None)
    if foreign and "ignore-pbs" not in request:
        if not any(line.startswith("#SBATCH") for line in lines):
            raise InvalidError(
                f"dibs does not support {foreign} lines", "set SBATCH_IGNORE_PBS=1 to ignore them"
            )
        request.notes.append(f"its {foreign} lines are ignored")
    if ignored := [f"--{name}" for name in request.directives if name in directives.SITE_ONLY]:
        request.notes.append(f"ignored, as only a Slurm site acts on them: {', '.join(ignored)}")
    mail_type = (request.text("mail-type") or "").upper()
    if mail_type != "NONE" and (mail_type or "mail-user" in request):
        request.notes.append("to get mail when your jobs end or fail, run dibs notify set --email ADDRESS")
    if "requeue" in request:
        request.notes.append("--requeue makes the job preemptible, so other work may stop and requeue it")
    if missing := sorted({" ".join(found.split()) for found in _MISSING_COMMAND.findall(script)}):
        request.notes.append(f"the script mentions {', '.join(missing)}, which dibs does not provide")


def _policy(request: BatchRequest) -> dict[str, Any]:
    request.get("begin", _only_now)
    limit = request.get("time", values.minutes)
    nice = request.get("nice", lambda text: values.integer(text or "100"))
    priority = request.get("priority", values.integer)
    if priority is None and nice is not None:
        priority = max(-limits.PRIORITY, -nice)
    return {
        "time": limit and f"{limit}m",
        "priority": priority,
        "hold": "hold" in request,
        "preemptible": "requeue" in request,
        "lost_retries": 0 if "no-requeue" in request else None,
        "cwd": request.text("chdir") or None,
    }


def _only_now(text: str) -> None:
    if not re.fullmatch(r"now(\+0+[a-z]*)?", text.lower()):
        raise InvalidError("dibs does not support this directive's times", "give the time with --at")


def _appends(text: str) -> bool:
    if not text.lower().startswith(("a", "t")):
        raise InvalidError(f"{quote_short(text)} is neither append nor truncate")
    return text.lower().startswith("a")


def _file(pattern: str) -> str:
    # Without expansion, a folder named ~ would be created.
    return os.devnull if pattern.lower() == "none" else os.path.expanduser(pattern)


def _warning(request: BatchRequest, job: dict[str, Any]) -> dict[str, launcher.Setting]:
    """Sets the job's warning signal, and returns the settings for passing that signal on in the launcher."""
    asked, flag = request.get("signal", values.warning), request.flags.get("signal")
    warned = "either" if asked is None else "script" if asked.to_script else "steps"
    if flag:
        name, _, lead = flag.partition("@")
        job["signal"] = f"{launcher.CARRIER}@{lead}" if lead else flag
        with error_context("signal"):
            return {"signal": values.signal_number(name), "warned": warned}
    limit = request.flags.get("time") or job["time"]
    if asked and limit:
        with error_context("time"):
            lead_ms = max(0, min(asked.lead_s * SECOND, parse_duration(limit) - SECOND))
        job["signal"] = f"{launcher.CARRIER}@{lead_ms}ms"
        return {"signal": asked.number, "warned": warned}
    if asked:
        request.notes.append("--signal is ignored, since the job has no --time")
    return {"signal": ""}


def _exported(request: BatchRequest) -> tuple[dict[str, object], bool]:
    """Returns the variables that `--export` names, and whether all the others are dropped."""
    text = request.text("export") or ("" if "export-file" in request else "ALL")
    entries = [
        re.sub(r"""(["'])(.*?)\1""", r"\2", one) for one in re.findall(r"""(?:".*?"|'.*?'|[^,])+""", text)
    ]
    clean = not any(entry.upper() == "ALL" for entry in entries)
    own = {name: value for name, value in os.environ.items() if not _PARENT_JOB_VARIABLE.match(name)}
    found: dict[str, object] = {name: own[name] for name in own if clean and name.startswith("SLURM_")}
    for entry in [*(request.get("export-file", _entries_in) or ()), *entries]:
        name, valued, value = entry.partition("=")
        if valued or name in own:
            found[name] = value if valued else own[name]
    return found, clean


def _login(request: BatchRequest, exported: Mapping[str, object]) -> str:
    """Says whether the launcher adds a login shell's variables, and whether that shell's PATH is one of them."""
    words = (request.text("export") or "ALL").upper().split(",")
    if "NIL" in words or ("ALL" in words and "get-user-env" not in request):
        return ""
    with error_context("env"):
        given = {*exported, *options.pairs(request.flags.get("env", ()))}
    return "keep_path" if "ALL" in words or "PATH" in given else "all"


def _entries_in(path: str) -> list[str]:
    content = read_bytes(f"/dev/fd/{path}" if path.isdecimal() else path, directives.SCRIPT_BYTES)
    return os.fsdecode(content).split("\0")


def _variables(request: BatchRequest, name: str) -> dict[str, object]:
    return {
        "SLURM_JOB_NAME": name,
        "SLURM_SUBMIT_DIR": options.folder(),
        "SLURM_SUBMIT_HOST": socket.gethostname(),
        "SLURM_CLUSTER_NAME": "dibs",
        "SLURM_JOB_PARTITION": "dibs",
        **dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_GTIDS"), 0),
        **{
            variable: request.text(option).partition(",")[0]
            for option, variable in _SITE_VARIABLES.items()
            if option in request
        },
        **({"SLURM_DISTRIBUTION": request.text("distribution")} if "distribution" in request else {}),
    }


def _dependencies(
    request: BatchRequest, name: str, array: values.Array | None, connection: Connection
) -> dict[str, list[str]]:
    def read(text: str) -> dict[str, list[str]]:
        found = values.dependencies(text)
        for upstream in found.get("after_each", ()):
            # Slurm pairs tasks by their indices, and dibs by their positions.
            theirs = islice(connection.list_jobs(requests.tasks(upstream, None)), _COMPARED_TASKS)
            own = (index for part in (array.ranges if array else ()) for index in part)
            if any(task["index"] != index for task, index in zip(theirs, own, strict=False)):
                raise InvalidError(f"dibs does not support aftercorr on job {upstream}, whose indices differ")
        if found.pop("singleton", None) is not None:
            user = connection.call(requests.whoami())["user"]
            live = connection.list_jobs(requests.jobs(False, None, user, None))
            found.setdefault("after_any", []).extend(job["id"] for job in live if job["name"] == name)
        return found

    return request.get("dependency", read) or {}

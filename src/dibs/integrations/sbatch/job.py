"""Turns a Slurm batch script into a dibs job."""

import os
import re
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from dibs.client import options
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.client.http.requests import Json
from dibs.integrations.sbatch import (
    constraints,
    directives,
    environment,
    launcher,
    policy,
    script_body,
    values,
)
from dibs.integrations.sbatch.node_needs import NodeNeeds
from dibs.integrations.sbatch.request import BatchRequest
from dibs.model.errors import InvalidError, NotFoundError, error_context
from dibs.model.jobs import batch_runtime
from dibs.model.text.escaping import quote_short
from dibs.model.text.units import SECOND, parse_duration

if TYPE_CHECKING:
    from dibs.client.http.answers import PartitionsJson

_CONFLICTING_FLAGS = ("each_line", "each_row", "grid", "each_worker", "shell")
_FIRST_CHECK_MS = 30 * SECOND
"""Slurm looks for warnings that are due this often, so a program has time to set up its handler."""


class BatchSubmission(NamedTuple):
    workflow: Json
    notes: list[str]
    directives: directives.Directives
    """The options that apply. The command acts on some itself, such as `test-only` and `wait`."""
    script: str
    tasks: list[int]
    """The number of Slurm tasks on each node."""
    files: dict[str, str]
    """The patterns of the script's output, error and input."""

    @property
    def spec(self) -> Json:
        spec: Json = self.workflow["steps"][""]
        return spec


def submission(
    path: str,
    arguments: Sequence[str],
    flags: Mapping[str, Any],
    connection: Connection,
    command_line: Iterable[tuple[str, str]] = (),
    script: str | None = None,
    defaults: Mapping[str, str] = os.environ,
) -> BatchSubmission:
    """Builds the request that submits the script at `path`, or else `script` under that name.

    `flags` are dibs's own options, and `command_line` are sbatch's. Both override the script's, and so
    do the SBATCH_ variables in `defaults`.
    """
    for flag in (flag for flag in _CONFLICTING_FLAGS if flag in flags):
        raise InvalidError(f"--sbatch and --{flag.replace('_', '-')} cannot be used together")
    if script is None:
        if path != "-" and not os.path.exists(path):
            path = shutil.which(path, os.R_OK) or path
        script = directives.read_script(path, flags.get("encoding"))
    with error_context(path):
        given = directives.parse(script, defaults, command_line)
    request = BatchRequest(path, given, flags)
    with error_context(path):
        _check_other_schedulers(request, script)
    request.notes += script_body.notes(script)
    try:
        site = connection.call(requests.partitions())
    except NotFoundError:  # A server of 0.1.0 has no partitions, groups or notifications.
        site, job = constraints.NO_PARTITIONS, {}
        request.ignored += ("account", "mail-type", "mail-user")
    else:
        job = policy.account_and_mail(request, connection)
    allocation = NodeNeeds(
        request, connection.call(requests.workers()), connection.call(requests.providers()), site
    )
    if allocation.nodes > 1 and {"snapshot", "input"} & flags.keys():
        raise InvalidError("a script on many nodes needs a folder that they share, and not a private one")

    name = (
        flags.get("name") or request.text("job-name") or ("sbatch" if path == "-" else os.path.basename(path))
    )
    with error_context("array"):
        array = values.array(flags["array"]) if "array" in flags else None
    array = array or request.get("array", values.array)
    exports = environment.exports(request)
    job |= policy.options(request) | allocation.options()
    job |= {"name": values.job_name(name), "cwd": request.text("chdir") or None}
    job |= {"clean_env": exports.clean, **policy.dependencies(request, job["name"], array, connection)}
    if array:
        job |= {"array": str(array), "max_running": array.max_running}

    output = request.text("output") or ("slurm-%A_%a.out" if array else "slurm-%j.out")
    files = {
        "output": _file(output),
        "error": _file(request.text("error") or output),
        "input": _file(request.text("input")),
    }
    settings: dict[str, launcher.Setting] = {
        **files,
        "append": request.get("open-mode", _appends) or False,
        "tasks": allocation.tasks,
        "share_cpus": allocation.shares_cpus,
        "fill_cpus": allocation.fills_cpus,
        **_warning(request, job),
    }
    variables = exports.variables | environment.about_job(request, name, _partition(request, site))
    variables |= allocation.variables() | (batch_runtime.array_variables(array.ranges) if array else {})
    if flags.keys() & {"input", "snapshot", "cache"}:
        variables["SLURM_SUBMIT_DIR"] = ""  # The launcher then uses the job's private folder.
    job["env"] = variables | launcher.variables(script, settings, allocation.planned_cpus, exports.login)
    for flag, value in flags.items():
        if flag in ("env", "resource"):
            with error_context(flag):
                job[flag] |= options.pairs(value)
        elif flag not in ("array", "nodes", "signal", "encoding"):
            job[flag] = value

    command = [path, *arguments]
    if array:
        command = [word.replace("{}", "{{}}") for word in command]
    spec = options.spec(command, job) | {"launcher": batch_runtime.COMMAND}
    if ignored := [f"--{name}" for name in request.directives if name in request.ignored]:
        request.notes.insert(0, f"ignored, as only a Slurm site acts on them: {', '.join(ignored)}")
    workflow = {"steps": {"": spec}, "environment": environment.inherited()}
    return BatchSubmission(workflow, request.notes, request.directives, script, allocation.tasks, files)


def _partition(request: BatchRequest, site: "PartitionsJson") -> str:
    """Returns the partition that the job is said to be in. A site that has none takes any name."""
    if site["partitions"]:
        return next(iter(constraints.partitions(request, site)), constraints.EVERY_WORKER)
    if request.text("partition") != constraints.EVERY_WORKER:
        request.ignored.append("partition")
    return request.text("partition").partition(",")[0] or constraints.EVERY_WORKER


def _check_other_schedulers(request: BatchRequest, script: str) -> None:
    """Refuses a script that has only the directives of PBS or LSF, which Slurm would translate."""
    lines = [line for _, line in directives.header(script)]
    foreign = next((line.split()[0] for line in lines if re.match(r"#(PBS|BSUB)\s", line)), None)
    if foreign and "ignore-pbs" not in request:
        if not any(line.startswith("#SBATCH") for line in lines):
            raise InvalidError(
                f"dibs does not support {foreign} lines", "set SBATCH_IGNORE_PBS=1 to ignore them"
            )
        request.notes.append(f"its {foreign} lines are ignored")


def wait(connection: Connection, job_id: str) -> int:
    """Waits for a job to end, and returns the status of `sbatch --wait`.

    That is the highest exit code of the job's tasks. A task that ended in any other way counts as 1.
    """
    sys.stdout.flush()  # The job's id may be read meanwhile.
    for _ in connection.follow(requests.watch([job_id])):
        pass
    job = connection.call(requests.show(job_id))
    codes = [one["exit_code"] or 0 for one in job["failures"] if one["reason"] == "exit"]
    return max([int(job["state"] != "succeeded"), *codes])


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
            limit_ms, lead_ms = parse_duration(limit), asked.lead_s * SECOND
        if lead_ms >= limit_ms:
            lead_ms = limit_ms - min(_FIRST_CHECK_MS, limit_ms // 2)
        job["signal"] = f"{launcher.CARRIER}@{lead_ms}ms"
        return {"signal": asked.number, "warned": warned}
    if asked:
        request.notes.append("--signal is ignored, since the job has no --time")
    return {"signal": ""}

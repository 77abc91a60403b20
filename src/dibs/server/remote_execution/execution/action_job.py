"""Turns an action into a job, which then passes the same checks as any other."""

from typing import Any

from msgspec import json
from msgspec.structs import replace

from dibs.model import file_trees, limits
from dibs.model.errors import InvalidError, error_context
from dibs.model.jobs.program import BuildAction
from dibs.model.jobs.spec import JobSpec, Workflow
from dibs.model.text.escaping import pack, printable, quote_short
from dibs.model.text.units import SECOND
from dibs.server.files.submitted_trees import largest_inputs
from dibs.server.jobs.submit import validated_jobs
from dibs.server.jobs.validate import ValidatedJob
from dibs.server.remote_execution.calls import RpcCall
from dibs.server.remote_execution.execution import platform
from dibs.server.remote_execution.execution.input_tree import InputTree, check_depth
from dibs.server.remote_execution.protocol.messages import (
    Action,
    ActionCommand,
    ExecuteRequest,
    OutputDirectoryFormat,
    RequestMetadata,
)

_LARGE_INPUT_BYTES = 2**20
"""A smaller input does not draw an action to a worker, so that small actions share one lane."""


def job_of(
    call: RpcCall, request: ExecuteRequest, action: Action, command: ActionCommand, inputs: InputTree
) -> ValidatedJob:
    if command.output_node_properties:
        raise InvalidError("dibs records no node properties of outputs, such as their times or modes")
    _check_counts(command)
    environment = {pack(one.name): pack(one.value) for one in command.environment_variables}
    outputs, folders = _outputs(command)
    with error_context("the working directory"):
        subfolder = _path(command.working_directory)
    spec = JobSpec(
        command=list(map(pack, command.arguments)),
        name=_name(call.metadata()),
        env=environment,
        snapshot=True,
        snapshot_tree=inputs.digest,
        subfolder=subfolder,
        output=outputs,
        priority=-request.execution_policy.priority or None,
        keepalive=True,
        # Since version 2.2 of the API, the platform is a part of the action, and not of its command.
        **platform.job_options(action.platform if action.platform.properties else command.platform)
        | _time_limit(action),
    )
    job = validated_jobs(call.context.commit_loop, call.context.caller, Workflow({"": spec}))[""]
    assert job.program.files
    job.environment, job.digests = json.encode(environment, order="sorted"), [inputs.digest]
    job.program = replace(
        job.program,
        files=replace(job.program.files, action=True),
        action=BuildAction(
            *(request.action_digest.hash, request.action_digest.size_bytes, folders),
            folder_blobs=command.output_directory_format != OutputDirectoryFormat.TREE_ONLY,
        ),
    )
    job.scheduling = replace(
        job.scheduling,
        action=True,
        cache=not action.do_not_cache,
        keepalive_ms=min(job.scheduling.keepalive_ms or 0, limits.ACTION_RETURN_MS),
        inputs=largest_inputs(
            {one: size for one, size in inputs.sizes.items() if size >= _LARGE_INPUT_BYTES}
        ),
    )
    return job


def _check_counts(command: ActionCommand) -> None:
    """Refuses a list so long that merely reading it would hold up the event loop."""
    outputs = len(command.output_paths) or len(command.output_files) + len(command.output_directories)
    for what, count, most, hint in (
        ("arguments", len(command.arguments), limits.ACTION_ARGUMENTS, "pass them in a file"),
        ("variables", len(command.environment_variables), limits.ACTION_VARIABLES, None),
        ("outputs", outputs, limits.PATHS, "name a folder instead"),
    ):
        if count > most:
            raise InvalidError(f"the action has more than {most:,} {what}", hint)


def _name(metadata: RequestMetadata) -> str | None:
    """Names an action as in `CppCompile //lib:parser`, if its client says what the action is for."""
    words = (word[: limits.NAME_CHARS] for word in (metadata.action_mnemonic, metadata.target_id))
    return printable(" ".join(words).strip())[: limits.NAME_CHARS] or None


def _time_limit(action: Action) -> dict[str, Any]:
    if (timeout_ns := action.timeout.seconds * 10**9 + action.timeout.nanos) < 0:
        raise InvalidError("the action's timeout is negative")
    return {"time": f"{-(-timeout_ns // 10**6) / SECOND:.3f}s"} if timeout_ns else {}


def _outputs(command: ActionCommand) -> tuple[list[str], list[str] | None]:
    """Returns all the outputs and, if the command has the older two lists, those that must be folders."""
    paths = command.output_paths or [*command.output_files, *command.output_directories]
    with error_context("an output"):
        outputs = list(dict.fromkeys(map(_path, paths)))
        return outputs, None if command.output_paths else list(map(_path, command.output_directories))


def _path(text: str) -> str:
    """Checks a path that must have one spelling. The empty path, which is the folder itself, becomes `.`."""
    if text and (file_trees.relative(pack(text)) != text or text == "."):
        raise InvalidError(f"{quote_short(text)} is not a plain path")
    check_depth(text)
    return text or "."

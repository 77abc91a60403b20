"""Decides whether a new job is given the outputs of the jobs that it waits for."""

from typing import NamedTuple

from msgspec.structs import replace

from dibs.model import file_trees
from dibs.model.jobs.program import Program
from dibs.model.protocol.worker_messages import Files
from dibs.model.text.escaping import quote_short
from dibs.server.files import validate
from dibs.server.jobs.validate import ValidatedJob
from dibs.system.tree_io import inside

_GUESSED_OUTPUT_BYTES = 2**24


class UpstreamJob(NamedTuple):
    """A job that the new job depends on, which has outputs and belongs to the same user."""

    job: int
    each: bool
    program: Program
    step: str | None
    """The name of the upstream job's step, if both jobs are in the same job file."""

    @property
    def outputs(self) -> list[str]:
        """The paths of the job's outputs, with their placeholders not filled in."""
        return list((self.program.task_files(None, ()) or Files()).outputs)


def arrange(
    validated: ValidatedJob, name: str, upstreams: list[UpstreamJob]
) -> tuple[ValidatedJob, str | None]:
    """Returns the job, changed to receive the outputs if it should, and any note for its submitter."""
    files, note = validated.program.files or Files(), None
    outputs = [path for upstream in upstreams for path in upstream.outputs]
    if not files.private:
        private = [
            upstream for upstream in upstreams if upstream.program.files and upstream.program.files.private
        ]
        if not private:
            return validated, None
        cause = next((upstream for upstream in private if files.outputs or upstream.step is not None), None)
        if cause is None or validated.spec.cwd:
            upstream = private[0]
            return (
                validated,
                f"{name} is not given the outputs of job {upstream.job}; dibs fetch {upstream.job} has them",
            )
        whose = f"job {cause.job}" if cause.step is None else f"step {quote_short(cause.step)}"
        note = f"{name} runs in a private folder, with the outputs of {whose}; only its own outputs are kept"
        stdin = validated.program.stdin
        paths = [stdin] if stdin and _is_among(stdin, validated.program.folder, outputs) else []
        files = replace(files, private=True, input_paths=paths)
    # Paths with placeholders differ for each task, so they are left out here. The trees that are passed show
    # which of those files were made.
    files = replace(files, replaced=sorted({path for path in outputs if path != "." and "{" not in path}))
    program = replace(
        validated.program, files=files, passed_from=[(upstream.job, upstream.each) for upstream in upstreams]
    )
    validate.check_paths(program, validated.items)
    inputs = (
        *validated.scheduling.inputs,
        *((-upstream.job, _GUESSED_OUTPUT_BYTES) for upstream in upstreams[:8]),
    )
    scheduling = replace(validated.scheduling, prepares=validated.scheduling.nodes == 1, inputs=inputs)
    return replace(validated, program=program, scheduling=scheduling), note


def _is_among(path: str, folder: str, outputs: list[str]) -> bool:
    if ".." in path.split("/") or (path.startswith("/") and not inside(path, folder)):
        return False
    path = file_trees.place(path, folder)
    return any(
        output == "." or inside(path, output) or ("{" in output and path.startswith(output.partition("{")[0]))
        for output in outputs
    )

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
    """A job of the same user that is waited for, and that has outputs."""

    job: int
    each: bool
    program: Program
    step: str | None
    """Its name, if it is in the same job file."""

    @property
    def outputs(self) -> list[str]:
        """With their placeholders unfilled."""
        return list((self.program.task_files(None, ()) or Files()).outputs)


def arrange(draft: ValidatedJob, name: str, makers: list[UpstreamJob]) -> tuple[ValidatedJob, str | None]:
    """The job as it is to run, and what its submitter might not expect."""
    files, note = draft.program.files or Files(), None
    if not makers:
        return draft, None
    outputs = [path for maker in makers for path in maker.outputs]
    if not files.private:
        private = [maker for maker in makers if maker.program.files and maker.program.files.private]
        if not private:
            return draft, None
        cause = next((maker for maker in private if files.outputs or maker.step is not None), None)
        if cause is None or draft.spec.cwd:
            maker = private[0]
            return (
                draft,
                f"{name} is not given the outputs of job {maker.job}; dibs fetch {maker.job} has them",
            )
        whose = f"job {cause.job}" if cause.step is None else f"step {quote_short(cause.step)}"
        note = f"{name} runs in a private folder, with the outputs of {whose}; only its own outputs are kept"
        stdin = draft.program.stdin
        paths = [stdin] if stdin and _is_among(stdin, draft.program.folder, outputs) else []
        files = replace(files, private=True, input_paths=paths)
    # Where each task has a path of its own, the trees that are passed say which were made.
    files = replace(files, replaced=sorted({path for path in outputs if path != "." and "{" not in path}))
    program = replace(draft.program, files=files, passed_from=[(maker.job, maker.each) for maker in makers])
    validate.check_paths(program, draft.items)
    inputs = (*draft.terms.inputs, *((-maker.job, _GUESSED_OUTPUT_BYTES) for maker in makers[:8]))
    terms = replace(draft.terms, prepares=draft.terms.nodes == 1, inputs=inputs)
    return replace(draft, program=program, terms=terms), note


def _is_among(path: str, folder: str, outputs: list[str]) -> bool:
    if ".." in path.split("/") or (path.startswith("/") and not inside(path, folder)):
        return False
    path = file_trees.place(path, folder)
    return any(
        output == "." or inside(path, output) or ("{" in output and path.startswith(output.partition("{")[0]))
        for output in outputs
    )

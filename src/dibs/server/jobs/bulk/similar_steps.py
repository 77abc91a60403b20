"""Spares a large job file the checking of the same options again and again.

The steps of such a file mostly differ only in their command, name, key and dependencies. The first of each
kind is checked in full, and is the model for the rest.
"""

from msgspec import json
from msgspec.structs import replace

from dibs.model.jobs.spec import JobSpec
from dibs.server.jobs import validate
from dibs.server.jobs.validate import ValidatedJob


def kind_of(spec: JobSpec) -> bytes | None:
    """Returns a value that similar steps have in common, or None for a step that must be checked in full."""
    if spec.each_line or spec.each_row or spec.copy_of is not None:
        return None
    return json.encode(
        replace(
            spec, command=[], name=None, key=None, after=[], after_any=[], after_each=[], after_failure=[]
        )
    )


def can_be_model(job: ValidatedJob) -> bool:
    """Arrays and files have placeholders and notes that depend on the command. A trace is one job's own."""
    return not (job.program.array or job.program.files or job.program.trace)


def modelled_on(model: ValidatedJob, spec: JobSpec, step: str) -> ValidatedJob:
    """Checks what is the step's own, and takes the rest from a job of the same kind."""
    validate.check_own_words(spec)
    name, after = validate.name_of(spec, step), validate.dependencies(spec)
    if after or model.after:
        options = validate.options_for_a_copy(spec, step)
    else:
        options = (model.program.options or {}) | {"name": name}
    program = replace(model.program, command=spec.command, options=options)
    return replace(model, spec=spec, name=name, program=program, after=after)

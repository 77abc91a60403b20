"""Finds the options of a new job that are allowed but may not do what the submitter expects."""

import re
from collections.abc import Mapping

from dibs.model.jobs import log_file
from dibs.model.jobs.options import flag
from dibs.model.jobs.spec import JobSpec
from dibs.model.text import cron
from dibs.model.text.escaping import quote_short

_SEVERAL_NUMBERS = re.compile(
    r"[0-9]+-[0-9]+|\{?[0-9]+\.\.[0-9]+\}?|[0-9][0-9.e-]*(?:[ ;\n]+[0-9][0-9.e-]*)+"
)
"""A range or a list, as `--array` would read it."""


def surprises(spec: JobSpec, inherited: Mapping[str, str]) -> list[str]:
    notes = cron.check(spec.cron) if spec.cron else []
    private = next((name for name in ("snapshot", "input", "cache") if getattr(spec, name)), None)
    if private and not spec.output:
        notes.append(
            f"with {flag(private)} the job runs in a private folder, which is then deleted; "
            "name the files to keep with --output"
        )
    notes += [
        f"--output {path} keeps a file that the job must make itself; "
        f"to save what the job prints, use --log-file {path}"
        for path in spec.output[:10]
        if log_file.looks_like_log(path) and not any(path.rpartition("/")[2] in word for word in spec.command)
    ]
    notes += log_file.notes(spec.log_file, [*(spec.each_row or [[]])[0], *spec.grid])
    notes += [
        f"--grid {name} has the one value {quote_short(values[0])}; list several with commas between them"
        for name, values in spec.grid.items()
        if len(values) == 1 and _SEVERAL_NUMBERS.fullmatch(values[0])
    ]
    if spec.cache and (active := _dropped_python_environment(spec, inherited)):
        notes.append(
            f"with --cache the job does not inherit the active environment {quote_short(active)}; "
            'to use it, add --env PATH="$PATH"'
        )
    return notes


def _dropped_python_environment(spec: JobSpec, inherited: Mapping[str, str]) -> str | None:
    """Returns the submitter's virtual or conda environment, if the job would look for its program there."""
    names_its_program = not spec.shell and spec.command[0].startswith("/")
    if spec.image or spec.clean_env or "PATH" in spec.env or names_its_program:
        return None
    return inherited.get("VIRTUAL_ENV") or inherited.get("CONDA_PREFIX")

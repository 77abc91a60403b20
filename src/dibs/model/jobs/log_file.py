"""The path of `--log-file`, whose placeholders are an array's own and a few that every job has."""

import re
from collections.abc import Sequence

from dibs.model import limits
from dibs.model.errors import InvalidError, nearest
from dibs.model.jobs import placeholders
from dibs.model.text.escaping import check_packed

NAMES = ("job", "task", "attempt", "name", "worker")
_OF_SLURM = {"%j": "{job}", "%A": "{job}", "%a": "{task}", "%x": "{name}", "%N": "{worker}"}


def parse(path: str) -> str:
    check_packed(path)
    if not 0 < len(path) <= limits.PATH_CHARS:
        raise InvalidError(f"the path must have 1 to {limits.PATH_CHARS:,} characters")
    if path == "-" or path.endswith("/"):
        raise InvalidError("give the path of a file", "write, for example, logs/{job}.{task}.log")
    return path


def fill(
    path: str, values: placeholders.Values | None, job: int, task: int, attempt: int, name: str, worker: str
) -> str:
    """Fills one attempt's path. A column wins over one of `NAMES`, and with no item `{}` is the index."""
    own = (str(job), str(task), str(attempt), name.replace("/", "_"), worker)
    return placeholders.fill(path, {"": str(task), **dict(zip(NAMES, own, strict=True)), **(values or {})})


def notes(path: str | None, columns: Sequence[str]) -> list[str]:
    """Returns a note for each part of the path that looks like a placeholder and is none."""
    known = [*columns, *NAMES]
    unknown = {name for name in placeholders.names(path or "") if name not in known}
    return [
        f"the {{{name}}} in --log-file is left as it is; "
        + (nearest(name, known) or f"the names are {', '.join(known[-15:])}")
        for name in sorted(unknown)[:10]
    ] + [
        f"the {theirs} in --log-file is left as it is; write {ours}"
        for theirs, ours in _OF_SLURM.items()
        if theirs in (path or "")
    ]


def looks_like_log(output: str) -> bool:
    """Whether an `--output` may have been meant as Slurm's, which names a file for what the job prints."""
    return bool(re.search(r"\.(log|out|err)$|%[jAaxN]", output))

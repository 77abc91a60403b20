"""Finds the placeholders of a new job that will not be filled, so that its submitter can be told.

Braces are also ordinary text, as in JSON or an awk program. So they are never refused, and where they are
likely to be meant as text they get no note either.
"""

import posixpath
import re

from dibs.model.errors import nearest
from dibs.model.jobs import placeholders
from dibs.model.jobs.program import Program
from dibs.model.jobs.spec import JobSpec

_MOST_NOTES = 20
_USE_BRACES = frozenset(("awk", "gawk", "mawk", "jq", "find", "fd", "xargs", "parallel"))
"""Programs in whose arguments braces have a meaning of their own."""
_NAME = re.compile(r"[^\W\d][\w.-]*")
_PLAIN_WORD = re.compile(r"[\w./=:,@+{}-]+")


def unfilled(spec: JobSpec, program: Program) -> list[str]:
    """Returns a note for each placeholder that stays as it is, and for each name of a grid that is unused."""
    if program.launcher:
        return []
    own = [spec.name or "", spec.cwd or "", spec.stdin or "", *spec.input, *spec.output, *spec.env.values()]
    commands = [*spec.command, spec.prepare or ""]
    if not (program.grid or "{" in "".join(own + commands)):
        return []
    words = {posixpath.basename(word) for text in commands for word in text.split()}
    suspects = own + commands * words.isdisjoint(_USE_BRACES)
    if program.array is None or program.literal:
        return _without_values(suspects)[:_MOST_NOTES]
    columns, texts = [*program.columns, *program.grid], own + commands
    notes = _unknown_names(texts, suspects, columns) + _shell_variables(spec, texts, columns)
    notes += [
        f"the {{}} in --env {name} is inside brackets, as in JSON, and is left as it is"
        for name, text in spec.env.items()
        if placeholders.fill_variable(text, {"": ""}) != placeholders.fill(text, {"": ""})
    ]
    if not any("{}" in text or "DIBS_ITEM" in text for text in texts):
        used = {name for text in texts for name in placeholders.names(text)}
        notes += [
            f"--grid {name} is not used; write {{{name}}} where its value goes"
            for name in program.grid
            if name not in used
        ]
    return notes[:_MOST_NOTES]


def _without_values(texts: list[str]) -> list[str]:
    """Finds the placeholders of a job that is no array. A word of a script, such as `f"{x}"`, is none."""
    words = [word for text in texts for word in text.split() if _PLAIN_WORD.fullmatch(word)]
    names = {name for word in words for name in placeholders.names(word) if _NAME.fullmatch(name)}
    names |= {"" for word in words if "{}" in word}
    return [
        f"{{{name}}} is left as it is, since the job has no "
        + ("--grid or --each-row" if name else "--array or --each-line")
        for name in sorted(names)
    ]


def _unknown_names(texts: list[str], suspects: list[str], columns: list[str]) -> list[str]:
    likely = {name for text in suspects for name in placeholders.names(text) if _NAME.fullmatch(name)}
    names = {name for text in texts for name in placeholders.names(text) if re.fullmatch(r"[\w .-]+", name)}
    notes = []
    for name in sorted(names.difference(columns))[:_MOST_NOTES]:
        if (hint := nearest(name, columns)) or name in likely:
            hint = hint or (
                f"the names are {', '.join(columns[:10])}" if columns else "write {} for the item"
            )
            notes.append(f"{{{name}}} names no column and is left as it is; {hint}")
    return notes


def _shell_variables(spec: JobSpec, texts: list[str], columns: list[str]) -> list[str]:
    """Finds each `${column}` whose variable the job does not set itself."""
    text = "\n".join(texts)
    named = set(re.findall(r"(?<![\\$])\$\{([^{}]+)\}", text))
    assigned = {*spec.env, *re.findall(r"(?<![\w-])(\w+)=", text)}
    return [
        f"${{{name}}} is a shell's variable and is left as it is; write {{{name}}} for the task's value"
        for name in columns
        if name in named and name not in assigned
    ]

"""Finds what in the body of a script would not work as its author expects.

The script is scanned, and not parsed, so the findings are only ever notes.
"""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from dibs.integrations.sbatch import directives
from dibs.integrations.slurm.main import COMMANDS

SLURM_COMMANDS = frozenset(
    (
        *(
            "sacct",
            "sacctmgr",
            "salloc",
            "sattach",
            "sbatch",
            "sbcast",
            "scancel",
            "scontrol",
            "sdiag",
            "seff",
        ),
        *("sgather", "sinfo", "sprio", "squeue", "sreport", "srun", "sshare", "sstat", "strigger"),
    )
)
_HERE_DOCUMENT = re.compile(r"""(?<!<)<<(?!<)-?[ \t]*\\?["']?([A-Za-z_][\w-]*)""")
_NO_COMMANDS = re.compile(
    r"""\\(?s:.) | '[^']*+' | "(?:\\(?s:.)|[^"\\])*+" | (?<!\S)\#.* | \$\{[^{}\n]*+\}
    | \(\([^\n]{0,300}?\)\) | \[\[[^\n]{0,300}?\]\] | =\([^()]*+\) | [<>]&""",
    re.VERBOSE,
)
"""Escapes, quotations, comments, variables, arithmetic, tests, arrays and redirections."""
_SUBSTITUTION = re.compile(r"(?<!\\)\$\((?!\()[^()\"'\n]*+")
_COMMAND = re.compile(
    r"""(?:^|[;&|(`])[ \t]*+
    (?:(?:[{!]|then|do|else|if|elif|while|until|time|exec|nohup|\w+=[^\s;&|(`]*+)[ \t]++)*+
    ([\w./+-]++)(?=[\s;&|<>`)]|$)""",
    re.VERBOSE | re.MULTILINE,
)
_CASE_PATTERN = re.compile(r"^[^()\n]*+\)", re.MULTILINE)


class ScriptCommand(NamedTuple):
    line: int
    name: str


def interpreter(script: str) -> list[str]:
    """Returns the words of the script's first line, without any `env` in front."""
    words = script.partition("\n")[0][2:].split()
    return [word for word in words[1:] if word != "-S"] if words and words[0].endswith("/env") else words


def is_shell(script: str) -> bool:
    return bool(re.fullmatch(r"(ba|da|k|z)?sh", os.path.basename(next(iter(interpreter(script)), ""))))


def _own_lines(script: str) -> Iterator[str]:
    """Yields every line, with those of here-documents left blank."""
    closing = None
    for line in script.split("\n"):
        yield "" if closing else line
        if closing:
            closing = None if line.strip() == closing else closing
        elif "<<" in line and not line.lstrip().startswith("#") and (found := _HERE_DOCUMENT.search(line)):
            closing = found[1]


def _blanked(match: re.Match[str]) -> str:
    """Replaces text that is no command. A quotation keeps the commands that are substituted in it."""
    text = match[0]
    kept = "".join(f"{one})" for one in _SUBSTITUTION.findall(text)) if text[0] == '"' else ""
    # \f counts as a line, but unlike \n begins no command.
    mark = "" if text[0] == "#" or text == "\\\n" else "=" if text[0] == "=" else "$"
    return mark + kept + "\f" * text.count("\n")


def commands(script: str) -> Iterator[ScriptCommand]:
    """Yields the commands that a shell script names literally, in order."""
    if not is_shell(script):
        return
    code = _NO_COMMANDS.sub(_blanked, "\n".join(_own_lines(script.replace("\f", " "))))
    code = _CASE_PATTERN.sub(lambda match: "\f" * match[0].count("\f") + ";", code)
    line, counted = 1, 0
    for match in _COMMAND.finditer(code):
        line += sum(code.count(end, counted, match.start(1)) for end in "\n\f")
        counted = match.start(1)
        yield ScriptCommand(line, match[1])


def notes(script: str) -> list[str]:
    return [*_unread_directives(script), *_missing_commands(script)]


def _unread_directives(script: str) -> Iterator[str]:
    header_lines = sum(1 for _ in directives.header(script))
    numbered = [
        (number, line) for number, line in enumerate(_own_lines(script), 1) if re.match(r"\s*#SBATCH\s", line)
    ]
    if indented := [number for number, line in numbered if number <= header_lines and line[0] != "#"]:
        yield f"{_lines(indented)} ignored, as in Slurm, because #SBATCH must begin its line"
    if late := [number for number, _ in numbered if number > header_lines]:
        yield (
            f"{_lines(late)} ignored, as in Slurm, because #SBATCH lines must come before "
            f"the first command, which is on line {header_lines + 1}"
        )


def _lines(numbers: list[int]) -> str:
    return (
        f"line {numbers[0]} is" if len(numbers) == 1 else f"line {numbers[0]} and {len(numbers) - 1} more are"
    )


def _missing_commands(script: str) -> Iterator[str]:
    lacking = SLURM_COMMANDS.difference(COMMANDS)
    has_module = "BASH_FUNC_module%%" in os.environ or "MODULEPATH" in os.environ
    suspects = lacking | (set() if has_module or re.search(r"module *\(\)", script) else {"module"})
    if not any(name in script for name in suspects):
        return
    first_lines = {name: line for line, name in reversed(list(commands(script))) if name in suspects}
    for name, line in reversed(first_lines.items()):
        if name == "module":
            yield f"line {line} runs module, which fails unless the worker has Lmod or Environment Modules"
        else:
            yield f"line {line} runs {name}, which dibs does not provide"

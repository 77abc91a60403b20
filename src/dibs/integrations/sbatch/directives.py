"""Reads a batch script, and the options in its #SBATCH lines and in SBATCH_* variables."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from dibs.model.errors import InvalidError, error_context, nearest
from dibs.model.text.escaping import quote_short
from dibs.system.text_files import decode, read_bytes

SCRIPT_BYTES = 2**20

# In these tables of sbatch's options, the short letter follows a slash. An entry ends in = if the option
# takes a value, and in ? if the value is optional.
_SUPPORTED = """
    array/a= chdir/D= constraint/C= cpus-per-gpu= cpus-per-task/c= dependency/d= error/e= exclude/x=
    exclusive? export= export-file= gpu-bind= gpus/G= gpus-per-node= gpus-per-task= gres= hold/H ignore-pbs
    input/i= job-name/J= licenses/L= mem= mem-per-cpu= mem-per-gpu= mincpus= nice? no-requeue nodefile/F=
    nodelist/w= nodes/N= ntasks/n= ntasks-per-gpu= ntasks-per-node= open-mode= output/o= overcommit/O prefer=
    priority= requeue signal= test-only time/t= tmp= begin/b= distribution/m=
    get-user-env? kill-on-invalid-dep= parsable quiet/Q use-min-nodes verbose/v wait-all-nodes=
"""
_IGNORED = """
    account/A= acctg-freq= cluster-constraint= clusters/M= comment= contiguous core-spec/S= cores-per-socket=
    cpu-freq= delay-boot= extra-node-info/B= gpu-freq= gres-flags= hint= mail-type= mail-user= mcs-label=
    mem-bind= network= no-kill/k? ntasks-per-core= ntasks-per-socket= oversubscribe/s partition/p= power=
    profile= propagate? qos/q= reboot reservation= sockets-per-node= spread-job switches= thread-spec=
    threads-per-core= time-min= wckey= extra= segment= stepmgr
"""
_REFUSED = {
    "batch=": "use --constraint for all the nodes",
    "bb=": "use dibs submit --prepare",
    "bbf=": "use dibs submit --prepare",
    "container=": "use dibs submit --image",
    "container-image=": "use dibs submit --image",
    "deadline=": "use dibs submit --queue-timeout",
    "gid=": None,
    "gpus-per-socket=": "use --gpus-per-node",
    "uid=": None,
    "wait/W": "follow dibs submit with dibs wait",
    "wrap=": "use dibs submit --shell",
}
_ALIASES = {"tasks-per-node": "ntasks-per-node", "workdir": "chdir", "cluster": "clusters"}
_VARIABLES = """
    account acctg-freq ARRAY_INX:array batch clusters constraint container core-spec cpus-per-gpu delay-boot
    distribution error exclusive export gpu-bind gpu-freq gpus gpus-per-node gpus-per-task gres gres-flags
    hint ignore-pbs input job-name mem-bind mem-per-cpu mem-per-gpu MEM_PER_NODE:mem network no-kill
    no-requeue open-mode output overcommit partition power profile qos requeue reservation signal spread-job
    thread-spec threads-per-core TIMELIMIT:time wait wckey
"""
_MUTUALLY_EXCLUSIVE = (("mem", "mem-per-cpu", "mem-per-gpu"), ("cpus-per-task", "cpus-per-gpu"))
_PIECE = re.compile(r"""\\(\S?)|"((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'|([^\s"'\\#]+)|(\s+)|(#.*)|(.)""")


class _Argument(NamedTuple):
    name: str
    letter: str
    takes: str


def _kinds(table: str) -> list[_Argument]:
    return [_Argument(*found) for found in re.findall(r"([a-z-]+)(?:/(\w))?([=?]?)", table)]


_KINDS = {kind.name: kind for kind in _kinds(" ".join((_SUPPORTED, _IGNORED, *_REFUSED)))}
_LETTERS = {kind.letter: kind for kind in _KINDS.values() if kind.letter}
_HINTS = {_kinds(text)[0].name: hint for text, hint in _REFUSED.items()}
SITE_ONLY = frozenset(kind.name for kind in _kinds(_IGNORED))


class Directive(NamedTuple):
    """The value of one sbatch option."""

    value: str
    place: str
    """The line or variable in which the option was written, for errors."""


Directives = dict[str, Directive]
"""A script's directives, by each option's full name."""


def read_script(path: str, encoding: str | None = None) -> str:
    """Returns the script with Unix line endings and no byte order mark.

    A shell reads bytes, so a script is converted only from UTF-16, UTF-32 or the `encoding` that is given.
    """
    decoded = decode(read_bytes(path, SCRIPT_BYTES), path, encoding, keep_bytes=True)
    text = os.fsdecode(decoded.encode(errors="surrogateescape"))
    with error_context(path):
        if not text.startswith("#!"):
            raise InvalidError("its first line does not name an interpreter", "begin it with #!/bin/bash")
    # In a file with Unix line endings, a carriage return inside a line is deliberate.
    return re.sub(r"\r+\n", "\n", text) if "\n" in text else text.replace("\r", "\n")


def header(script: str) -> Iterator[tuple[int, str]]:
    """Yields the numbered lines that come before the script's first command."""
    for number, line in enumerate(script.split("\n"), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            return
        yield number, line


def parse(script: str, environment: Mapping[str, str]) -> Directives:
    """Reads the options. The last mention of an option wins, and a variable wins over the script."""
    words: list[Directive] = []
    for number, line in header(script):
        if line.startswith("#SBATCH"):
            with error_context(place := f"line {number}"):
                words += (Directive(word, place) for word in split(line.removeprefix("#SBATCH")))
    found: Directives = {}
    for layer in (_options(words[::-1]), _from_variables(environment)):
        given: Directives = {}
        for name, directive in layer:
            given[name] = directive
            if name.endswith("requeue"):
                other = "requeue" if name == "no-requeue" else "no-requeue"
                given.pop(other, None)
                found.pop(other, None)
        for exclusive in _MUTUALLY_EXCLUSIVE:
            if len(both := [name for name in exclusive if name in given]) > 1:
                place = given[both[1]].place
                raise InvalidError(f"{place}: --{both[0]} and --{both[1]} cannot be used together")
            for name in exclusive if both else ():
                found.pop(name, None)
        found |= given
    for name, directive in found.items():
        if name in _HINTS:
            raise InvalidError(f"{directive.place}: dibs does not support --{name}", _HINTS[name])
    return found


def split(line: str) -> list[str]:
    """Splits a line as sbatch does: quotes and backslashes protect, and # begins a comment even in a word."""
    words: list[str] = []
    inside = False
    for piece in _PIECE.finditer(line):
        if piece[7]:
            raise InvalidError(f"a {piece[7]} is never closed")
        text = next((group for group in piece.groups()[:4] if group is not None), None)
        if text is not None:
            text = text if piece[1] else re.sub(r"\\(.)", r"\1", text)
            words.append(words.pop() + text if inside else text)
        inside = text is not None
    return words


def _options(words: list[Directive]) -> Iterator[tuple[str, Directive]]:
    """Yields the options as getopt_long would read them. `words` is in reverse order, and is used up."""
    while words:
        word, place = words.pop()
        with error_context(place):
            if word.startswith("--") and word != "--":
                name, attached, value = word[2:].partition("=")
                kind = _named(name)
                if attached and not kind.takes:
                    raise InvalidError(f"--{kind.name} takes no value")
            else:
                kind, attached, value = _lettered(word), word[2:], word[2:]
                if value and not kind.takes:
                    words.append(Directive(f"-{value}", place))
                    value = ""
            if kind.takes == "=" and not attached:
                if not words:
                    raise InvalidError(f"--{kind.name} needs a value")
                value = words.pop().value
        yield kind.name, Directive(value, place)


def _named(name: str) -> _Argument:
    """Finds a long option by its name, or by any prefix that fits only one option."""
    known = {one: one for one in _KINDS} | _ALIASES
    fitting = (
        {known[name]} if name in known else {full for one, full in known.items() if one.startswith(name)}
    )
    if not fitting:
        raise InvalidError(f"dibs knows no option {quote_short('--' + name)}", nearest(name, _KINDS))
    if len(fitting) > 1:
        raise InvalidError(f"--{name} could be --{' or --'.join(sorted(fitting)[:5])}")
    return _KINDS[fitting.pop()]


def _lettered(word: str) -> _Argument:
    if word.lower() in ("hetjob", "packjob", ":"):
        raise InvalidError(f"dibs does not support heterogeneous jobs ({word})", "submit each part as a job")
    if not word.startswith("-"):
        raise InvalidError(
            f"{quote_short(word)} is not an option", "put # before a comment, and no spaces around ="
        )
    if word[1:2] not in _LETTERS:
        raise InvalidError(f"dibs knows no option {quote_short(word[:2])}")
    return _LETTERS[word[1]]


def _from_variables(environment: Mapping[str, str]) -> Iterator[tuple[str, Directive]]:
    for entry in _VARIABLES.split():
        suffix, _, name = entry.rpartition(":")
        variable = "SBATCH_" + (suffix or name.upper().replace("-", "_"))
        value = environment.get(variable)
        if value is not None and (_KINDS[name].takes or re.fullmatch(r"|yes|0*[1-9][0-9]*", value, re.I)):
            yield name, Directive(value, variable)

"""Reads a batch script, and the options in its #SBATCH lines and in SBATCH_* variables."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from dibs.integrations.sbatch import values
from dibs.integrations.slurm.options import OptionTable
from dibs.model.errors import InvalidError, error_context
from dibs.model.text.escaping import quote_short
from dibs.system.text_files import decode, read_bytes

SCRIPT_BYTES = 2**20

# These tables have the form that `OptionTable` describes.
_SUPPORTED = """
    account/A= array/a= begin/b= chdir/D= constraint/C= cpus-per-gpu= cpus-per-task/c= deadline= dependency/d=
    distribution/m= error/e= exclude/x= exclusive? export= export-file= get-user-env? gpu-bind= gpus/G=
    gpus-per-node= gpus-per-task= gres= hold/H ignore-pbs input/i= job-name/J= kill-on-invalid-dep=
    licenses/L= mail-type= mail-user= mem= mem-per-cpu= mem-per-gpu= mincpus= nice? no-requeue nodefile/F=
    nodelist/w= nodes/N= ntasks/n= ntasks-per-gpu= ntasks-per-node= open-mode= output/o= overcommit/O
    parsable partition/p= prefer= priority= quiet/Q requeue signal= test-only time/t= tmp= tres-bind=
    tres-per-task= use-min-nodes verbose/v wait/W wait-all-nodes= wrap= help/h
"""
_IGNORED = """
    acctg-freq= cluster-constraint= clusters/M= comment= contiguous core-spec/S= cores-per-socket= cpu-freq=
    delay-boot= extra= extra-node-info/B= gpu-freq= gres-flags= hint= mcs-label= mem-bind= network= no-kill/k?
    ntasks-per-core= ntasks-per-socket= oom-kill-step? oversubscribe/s power= profile= propagate? qos/q=
    reboot reservation= segment= sockets-per-node= spread-job stepmgr switches= thread-spec= threads-per-core=
    time-min= wckey=
"""
_REFUSED = {
    "batch": "use --constraint for all the nodes",
    "bb": "use dibs submit --prepare",
    "bbf": "use dibs submit --prepare",
    "container": "use dibs submit --image",
    "container-image": "use dibs submit --image",
    "gid": None,
    "gpus-per-socket": "use --gpus-per-node",
    "uid": None,
}
_ONLY_ON_COMMAND_LINE = ("wrap", "help", "usage", "version")
ALIASES = {"tasks-per-node": "ntasks-per-node", "workdir": "chdir", "cluster": "clusters"}
_VARIABLES = """
    account acctg-freq ARRAY_INX:array batch clusters constraint container core-spec cpus-per-gpu delay-boot
    distribution error exclusive export gpu-bind gpu-freq gpus gpus-per-node gpus-per-task gres gres-flags
    hint ignore-pbs input job-name mem-bind mem-per-cpu mem-per-gpu MEM_PER_NODE:mem network no-kill
    no-requeue open-mode output overcommit partition power profile qos requeue reservation signal spread-job
    thread-spec threads-per-core TIMELIMIT:time tres-bind tres-per-task wait wckey
"""
_MUTUALLY_EXCLUSIVE = (("mem", "mem-per-cpu", "mem-per-gpu"), ("cpus-per-task", "cpus-per-gpu"))
_PIECE = re.compile(r"""\\(\S?)|"((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'|([^\s"'\\#]+)|(\s+)|(#.*)|(.)""")

ENTRIES = " ".join((_SUPPORTED, _IGNORED, *(f"{name}=" for name in _REFUSED)))
OPTIONS = OptionTable(ENTRIES, aliases=ALIASES)
SITE_ONLY = frozenset(re.findall(r"(?<!\S)[a-z-]+", _IGNORED))
COMMAND_LINE = "the command line"


class Directive(NamedTuple):
    """The value of one sbatch option."""

    value: str
    place: str
    """The line, variable or command line in which the option was written, for errors."""


Directives = dict[str, Directive]
"""A script's directives, by each option's full name."""


def read_script(path: str, encoding: str | None = None) -> str:
    """Returns the script with Unix line endings and no byte order mark.

    A shell reads bytes, so a script is converted only from UTF-16, UTF-32 or the `encoding` that is given.
    """
    decoded = decode(read_bytes(path, SCRIPT_BYTES), path, encoding, keep_bytes=True)
    text = os.fsdecode(decoded.encode(errors="surrogateescape"))
    with error_context(path):
        if not text:
            raise InvalidError("the script is empty")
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


def parse(
    script: str, environment: Mapping[str, str], command_line: Iterable[tuple[str, str]] = ()
) -> Directives:
    """Reads the options. The command line wins over a variable, and a variable wins over the script.

    Within each of the three, the last mention of an option wins.
    """
    typed = ((name, Directive(value, COMMAND_LINE)) for name, value in command_line)
    found: Directives = {}
    for layer in (_in_header(script), _from_variables(environment), typed):
        given: Directives = {}
        for name, directive in layer:
            given |= _spelt_out(name, directive)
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
        if name in _REFUSED:
            raise InvalidError(f"{directive.place}: dibs does not support --{name}", _REFUSED[name])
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


def _in_header(script: str) -> Iterator[tuple[str, Directive]]:
    """Yields the options of the #SBATCH lines, which are read as one command line."""
    words: list[str] = []
    places: list[str] = []
    for number, line in header(script):
        if line.startswith("#SBATCH"):
            with error_context(place := f"line {number}"):
                words += split(line.removeprefix("#SBATCH"))
            places += [place] * (len(words) - len(places))
    words.reverse()
    while words:
        place, word = places[-len(words)], words.pop()
        with error_context(place):
            refuse_heterogeneous(word)
            if not word.startswith("-") or word in ("-", "--"):
                raise InvalidError(
                    f"{quote_short(word)} is not an option", "put # before a comment, and no spaces around ="
                )
            for name, value in OPTIONS.read(word, words):
                if name in _ONLY_ON_COMMAND_LINE:
                    raise InvalidError(f"--{name} works only on the command line of sbatch")
                yield name, Directive(value, place)


def refuse_heterogeneous(word: str) -> None:
    if word.lower() in ("hetjob", "packjob", ":"):
        raise InvalidError(f"dibs does not support heterogeneous jobs ({word})", "submit each part as a job")


def _spelt_out(name: str, directive: Directive) -> dict[str, Directive]:
    """Rewrites an option on trackable resources as the older options that say the same."""
    if name not in ("tres-per-task", "tres-bind"):
        return {name: directive}
    with error_context(f"{directive.place}: --{name}"):
        read = values.tres_per_task if name == "tres-per-task" else values.tres_bind
        return {one: directive._replace(value=value) for one, value in read(directive.value).items()}


def _from_variables(environment: Mapping[str, str]) -> Iterator[tuple[str, Directive]]:
    for entry in _VARIABLES.split():
        suffix, _, name = entry.rpartition(":")
        variable = "SBATCH_" + (suffix or name.upper().replace("-", "_"))
        value = environment.get(variable)
        if value is not None and (
            OPTIONS.takes_value(name) or re.fullmatch(r"|yes|0*[1-9][0-9]*", value, re.I)
        ):
            yield name, Directive(value, variable)

"""Parses a command line as Slurm's commands do, with the rules of getopt_long."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from dibs.model.errors import InvalidError, nearest
from dibs.model.text.escaping import quote_short

SLURM_VERSION = "22.05.8"
"""The release whose output the commands follow. Some tools choose their options by this number."""
_HELP = "help usage version/V"


class HelpRequestedError(Exception):
    """The command line has --help, --usage or --version, which the entry point answers."""

    def __init__(self, option: str) -> None:
        self.option = option


class _SlurmOption(NamedTuple):
    name: str
    letter: str
    takes: str


class Arguments(NamedTuple):
    """A parsed command line."""

    options: dict[str, str]
    """The last value of each option that was given, by its full name. A flag's value is empty."""
    operands: list[str]
    in_order: list[tuple[str, str]]
    """Every option with its value, for the options that may be repeated."""


def _entries(text: str) -> list[_SlurmOption]:
    return [_SlurmOption(*found) for found in re.findall(r"([\w-]+)(?:/(\w))?([=?]?)", text)]


def option_name(entry: str) -> str:
    return _entries(entry)[0].name


class OptionTable:
    """The options of one command.

    An entry such as `jobs/j=` has the long name, and then any letter after a slash. It ends in = if the
    option takes a value, and in ? if it takes one only when the value is attached. `refused` maps the entries
    for what dibs cannot do to a hint or None. `aliases` maps other long names to an entry's. `variables` maps
    the environment variables that give defaults to an entry's name.
    """

    def __init__(
        self,
        accepted: str,
        refused: Mapping[str, str | None] | None = None,
        aliases: Mapping[str, str] | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        self._hints = {one.name: hint for text, hint in (refused or {}).items() for one in _entries(text)}
        options = _entries(" ".join((_HELP, accepted, *(refused or ()))))
        self._named = {one.name: one for one in options}
        self._named |= {alias: self._named[name] for alias, name in (aliases or {}).items()}
        self._lettered = {one.letter: one for one in options if one.letter}
        self._variables = variables or {}

    def parse(self, argv: Iterable[str], options_first: bool = False) -> Arguments:
        """With `options_first`, the first operand ends the options, as the script does for sbatch."""
        found = [(name, os.environ[key]) for key, name in self._variables.items() if key in os.environ]
        words, operands = list(argv)[::-1], list[str]()
        while words and (word := words.pop()) != "--":
            if word.startswith("-") and word != "-":
                found += self.read(word, words)
                continue
            operands.append(word)
            if options_first:
                break
        for name, _ in found:
            if name in ("help", "usage", "version"):
                raise HelpRequestedError(name)
            if name in self._hints:
                raise InvalidError(f"dibs does not support --{name}", self._hints[name])
        return Arguments(dict(found), operands + words[::-1], found)

    def read(self, word: str, words: list[str]) -> list[tuple[str, str]]:
        """Reads the options in one word. `words` follow it in reverse order, and may give up a value."""
        return self._long(word[2:], words) if word.startswith("--") else self._short(word[1:], words)

    def __contains__(self, name: str) -> bool:
        return name in self._named

    def takes_value(self, name: str) -> bool:
        return bool(self._named[name].takes)

    def _long(self, word: str, words: list[str]) -> list[tuple[str, str]]:
        """Reads a long option, whose name may be cut to any prefix that fits only one option."""
        name, attached, value = word.partition("=")
        exact = self._named.get(name)
        fitting = {exact} if exact else {one for key, one in self._named.items() if key.startswith(name)}
        if not fitting:
            raise InvalidError(f"dibs knows no option {quote_short('--' + name)}", nearest(name, self._named))
        if len(fitting) > 1:
            raise InvalidError(
                f"--{name} could be --{' or --'.join(sorted(one.name for one in fitting)[:5])}"
            )
        option = fitting.pop()
        if attached and not option.takes:
            raise InvalidError(f"--{option.name} takes no value")
        return [(option.name, value if attached else _next_value(option, words))]

    def _short(self, letters: str, words: list[str]) -> list[tuple[str, str]]:
        found: list[tuple[str, str]] = []
        for place, letter in enumerate(letters, 1):
            if not (option := self._lettered.get(letter)):
                raise InvalidError(f"dibs knows no option {quote_short('-' + letter)}")
            if option.takes:
                return [*found, (option.name, letters[place:] or _next_value(option, words))]
            found.append((option.name, ""))
        return found


def _next_value(option: _SlurmOption, words: list[str]) -> str:
    if option.takes != "=":
        return ""
    if not words:
        raise InvalidError(f"--{option.name} needs a value")
    return words.pop()


def comma_list(text: str) -> list[str]:
    """Splits a value at its commas, except at those in brackets, as in `18_[1,3],19`."""
    return re.findall(r"(?:[^,\[\s]|\[[^\]]*\]?)+", text)

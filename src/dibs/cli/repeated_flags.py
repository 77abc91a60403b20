"""Tells the user when a flag that takes one value is given again, since only the last value counts."""

from collections import Counter
from contextlib import suppress

import click

from dibs.cli.render import output

_TABLES = ("K=V", "NAME=N")
"""The metavars of the flags that can be repeated, but take one value for each name."""


def note_repeats(command: click.Command, arguments: list[str]) -> None:
    """Prints a note for each such flag of the command, and of any subcommand that the arguments name.

    A repeat is no error, because a script may give its defaults first and then override them.
    """
    context = click.Context(command, **command.context_settings)
    with suppress(click.UsageError):  # The command's own parsing reports that.
        values, rest, given = command.make_parser(context).parse_args(list(arguments))
        counts: Counter[str] = Counter()
        for option, count in Counter(given).items():
            flag = max(option.opts, key=len)
            if option.metavar in _TABLES and option.multiple:
                counts.update(f"{flag} {pair.partition('=')[0]}" for pair in values[option.name or ""])
            elif isinstance(option, click.Option) and not (option.multiple or option.is_flag):
                counts[flag] = count
        for words, count in counts.items():
            if count > 1:
                output.note(f"note: {words} is given {count} times; only the last counts")
        if rest and isinstance(command, click.Group) and (inner := command.get_command(context, rest[0])):
            note_repeats(inner, rest[1:])

import click
import pytest

from dibs.cli.main import cli
from dibs.model.text import foreign_names


def command(words):
    found = cli
    for word in words:
        found = found.get_command(click.Context(found), word)
    return found


def flags(*words):
    return [flag[2:] for option in command(words).params for flag in option.opts if flag.startswith("--")]


@pytest.mark.parametrize(
    ("words", "typed", "meant"),
    [
        ("submit", "walltime", "time"),
        ("submit", "cpus-per-task", "cpu"),
        ("submit", "J", "name"),
        ("submit", "j", "max-running"),
        ("submit", "dependency", "after"),
        ("submit", "retrys", "retries"),
        ("submit", "prio", "priority"),
        ("submit", "mail-user", "notify-email"),
        ("submit", "switches", None),
        ("book add", "time", "for"),
    ],
)
def test_an_unknown_flag_is_answered_by_its_meaning(words, typed, meant):
    assert foreign_names.option_meant(typed, flags(*words.split())) == meant


def test_the_tables_name_only_what_dibs_has():
    known = {flag for words in ("submit", "run", "ls", "logs", "book add") for flag in flags(*words.split())}
    assert set(foreign_names._OPTIONS) <= known
    for line, names in foreign_names._COMMANDS.items():
        assert command(word for word in line.split() if word.islower() and word[0] != "-")
        assert not set(names.split()) & set(cli.list_commands(None))

"""Help and docstrings use the words that a Slurm or Kubernetes user would search for."""

import ast
import re
from pathlib import Path

import click
import pytest

import dibs
from dibs.cli.main import cli

SOURCE = Path(dibs.__file__).parent
FOLDERS = sorted(path.parent.name for path in SOURCE.glob("*/__init__.py"))
PLAIN_WORDS = {
    "room": "capacity",
    "the record": "the database",
    "annex": "proxy worker",
    "attendant": "user agent",
    "stager": "preparer",
    "porter": "file transfer",
    "lineup": "prefetch queue",
    "swell": "grow",
}
# A word inside a name, such as `dibs.worker.attendant`, is not prose.
RETIRED = re.compile(rf"(?<![\w.`])({'|'.join(PLAIN_WORDS)})(?![\w`])")


def advice(text):
    return [f"{word} -> {PLAIN_WORDS[word]}" for word in RETIRED.findall(" ".join(text.lower().split()))]


def commands(command=cli, path="dibs"):
    yield path, command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from commands(command.get_command(context, name), f"{path} {name}")


def test_every_command_has_an_example_and_a_summary_that_fits_in_a_list():
    for path, command in commands():
        assert path in command.help.partition("Example")[2], path
        assert not command.get_short_help_str(70).endswith("..."), path


def test_every_option_has_help_in_plain_sentences():
    for path, command in commands():
        for option in (one for one in command.params if isinstance(one, click.Option)):
            assert (option.help or "").partition("  [default: ")[0].endswith("."), (path, option.name)
            assert advice(option.help) == [], (path, option.name)


@pytest.mark.parametrize("folder", FOLDERS)
def test_docstrings_use_plain_words(folder):
    found = [
        (f"{path.relative_to(SOURCE)}:{node.lineno}", words)
        for path in (SOURCE / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if (words := advice(str(node.value.value)))
    ]
    assert found == []

"""Writes a command's results to stdout and its messages to stderr, with control characters escaped."""

import sys

from dibs.client.command_line import write_line
from dibs.model.errors import DibsError

command = "slurm"
"""The name of the command that is running, with which each message begins."""


def say(text: str) -> None:
    write_line(sys.stdout, text)


def note(text: str) -> None:
    write_line(sys.stderr, f"{command}: {text}")


def error(problem: DibsError) -> None:
    note(f"error: {problem.message}")
    if problem.hint:
        note(f"hint: {problem.hint}")

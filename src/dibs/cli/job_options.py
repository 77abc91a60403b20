"""Builds the flags of `dibs submit`, some of which other commands share, from the table of job options."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from dibs.model.jobs.options import GIVEN_BY_USERS, NEEDS, Form, Option

F = TypeVar("F", bound=Callable[..., Any])

FILE = click.Path(readable=False)
"""Completes as a path, and leaves it to the code that opens the file to report what is wrong with it."""

_REPEATABLE = (
    Form.VALUES,
    Form.NAMES,
    Form.PATHS,
    Form.JOB_PATHS,
    Form.IDS,
    Form.AMOUNTS,
    Form.VARIABLES,
    Form.GRID,
)
_FILES = (Form.PATH, Form.PATHS, Form.JOB_PATHS, Form.LIST_FILE, Form.SHEET_FILE)


def needs_options(command: F) -> F:
    """Adds the flags that ask for resources, such as `--cpu`."""
    return _with_flags(command, NEEDS)


def job_options(command: F) -> F:
    """Adds the flag of every job option."""
    return _with_flags(command, GIVEN_BY_USERS)


def _with_flags(command: F, options: Sequence[Option]) -> F:
    for option in reversed(options):
        command = click.option(
            option.flag,
            help=option.help,
            metavar=option.metavar or None,
            is_flag=option.form is Form.SWITCH or None,
            multiple=option.form in _REPEATABLE,
            type=FILE if option.form in _FILES else None,
        )(command)
    return command

"""Adapts the hints of the checks on a new job to the commands that change an existing one."""

from collections.abc import Iterator
from contextlib import contextmanager

from dibs.model.errors import InvalidError


@contextmanager
def only_with_rerun(*flags: str) -> Iterator[None]:
    """Points to `dibs rerun` where a hint suggests one of these flags, which the command lacks."""
    try:
        yield
    except InvalidError as error:
        hint = error.hint
        for flag in flags:
            hint = hint and hint.replace(f"use {flag}", f"use dibs rerun with {flag}")
        raise type(error)(error.message, hint) from None

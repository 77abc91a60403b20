"""Work that takes a while, written as a generator, so that the keeper can store output between its steps."""

from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")

Steps = Generator[int, None, T]
"""Yields the milliseconds after which to take the next step, and returns the result."""


class PauseError(Exception):
    """A step of pausing or resuming has failed. The message says why, and calls the job "it"."""

"""Parses `--requeue-on`, and tells whether an attempt ended in one of the ways that it lists."""

import re
from typing import TYPE_CHECKING

from dibs.model.errors import InvalidError
from dibs.model.states import Reason
from dibs.model.text.escaping import quote_short

if TYPE_CHECKING:
    from dibs.model.records import Outcome

_WITH_STATUS = (Reason.EXIT, Reason.SIGNAL, Reason.TIMEOUT)
"""The reasons whose exit status counts. A job may well exit with its status on the TERM of its time limit."""


def parse(value: str | int) -> tuple[str, ...]:
    """Turns a text such as `timeout,75` into its sorted words."""
    words = {re.sub("^0+(?=[0-9])", "", word.strip().lower()) for word in str(value).split(",")}
    for word in words - {Reason.TIMEOUT.value}:
        if not (re.fullmatch("[0-9]{1,3}", word) and 0 < int(word) < 256):
            raise InvalidError(
                f"{quote_short(word)} is neither timeout nor an exit status from 1 to 255",
                "use --mem-up-to for a job that runs out of memory"
                if word == "memory"
                else "write timeout,75",
            )
    return tuple(sorted(words))


def matches(requeue_on: tuple[str, ...], outcome: "Outcome") -> bool:
    if not requeue_on or outcome.reason not in _WITH_STATUS:
        return False
    return outcome.reason in requeue_on or str(outcome.exit_code) in requeue_on

"""The three tiers of tests. `make check` and `make soak` name theirs in DIBS_TIER."""

import dis
import inspect
import os
from functools import cache

import pytest

from tests.support.live_site import LiveSite
from tests.support.requirements import lacking

TIER = os.environ.get("DIBS_TIER", "test")
LEFT_OUT = {"check": ("slow", "soak"), "test": ("soak",), "soak": ()}
"""The markers of the tests that each tier does not run."""


def by_tier(*, test, soak, check=None):
    """A size or a count for the tier that is running. Unless it has its own, `check` takes that of `test`."""
    return {"check": test if check is None else check, "test": test, "soak": soak}[TIER]


def soak_only(*values):
    """Values for `parametrize` that only the soak runs."""
    return [
        pytest.param(*one if isinstance(one, tuple) else (one,), marks=pytest.mark.soak) for one in values
    ]


@cache
def is_heavy(function):
    """Whether a test or fixture leads, through the helpers that it names, to a site, a program or root."""
    seen, pending = set(), [function]
    while pending:
        one = inspect.unwrap(pending.pop())
        if one in (LiveSite, lacking):
            return True
        if one not in seen:
            seen.add(one)
            pending += _helpers(one)
    return False


def is_ours(value):
    return (inspect.isfunction(value) or inspect.isclass(value)) and (value.__module__ or "").startswith(
        "tests."
    )


@cache
def _helpers(one):
    if inspect.isclass(one):
        return list(filter(is_ours, [*vars(one).values(), *one.__bases__]))
    return list(filter(is_ours, map(one.__globals__.get, _global_names(one.__code__))))


def _global_names(code):
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _global_names(inner)

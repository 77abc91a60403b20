"""Reads the values of `--grid`, and finds the combination that belongs to each task."""

import re
from collections.abc import Mapping, Sequence
from math import prod

from dibs.model import limits
from dibs.model.errors import InvalidError
from dibs.model.text.escaping import check_packed, quote_short

Grid = Mapping[str, Sequence[str]]
"""The values of each name. The last name varies fastest, as in nested loops."""


def split(text: str) -> list[str]:
    r"""Splits at commas, except at those inside brackets, as in `[64,64]`, and those written as `\,`."""
    values, depth = [""], 0
    for piece in re.split(r"(\\,|[][(){},])", text):
        if piece == "," and not depth:
            values.append("")
            continue
        depth = max(0, depth + (piece in ("[", "(", "{")) - (piece in ("]", ")", "}")))
        values[-1] += "," if piece == "\\," else piece
    if depth and "," in values[-1]:
        raise InvalidError(f"{quote_short(text)} opens a bracket and does not close it")
    if not all(values := [value.strip() for value in values]):
        raise InvalidError(f"{quote_short(text)} has an empty value", "write NAME=A,B, as in lr=1e-3,1e-4")
    opened = {value[0] for value in values if value[0] in "'\"" and value.count(value[0]) == 1}
    if any(value[-1] in opened and value[0] != value[-1] for value in values):
        raise InvalidError(
            f"{quote_short(text)} has a comma inside quotes, where it would still separate values",
            r"write \, for a comma that is part of a value",
        )
    return values


def size(grid: Grid) -> int:
    """Checks a grid, and returns the number of its combinations."""
    if len(grid) > limits.GRID_NAMES:
        raise InvalidError(f"more than {limits.GRID_NAMES} names")
    for name, values in grid.items():
        if not re.fullmatch(r"[^\W\d][\w.-]{0,63}", name):
            raise InvalidError(f"{quote_short(name)} cannot be a name", "use letters, digits, _ . and -")
        if not values:
            raise InvalidError(f"{name} has no values, so there is nothing to run")
    text = "\n".join(value for values in grid.values() for value in values)
    if len(text) > limits.COMMAND_BYTES:
        raise InvalidError(f"the values are larger than {limits.COMMAND_BYTES >> 20} MiB")
    check_packed(text)
    if (tasks := prod(map(len, grid.values()))) > limits.GRID_TASKS:
        raise InvalidError(
            f"{tasks:,} combinations are more than the {limits.GRID_TASKS:,} that a grid may have",
            "put them in a sheet for --each-row",
        )
    return tasks


def combination(grid: Grid, index: int) -> dict[str, str]:
    """Returns the values of the task that has this index, counted from 1."""
    chosen, rest = {}, index - 1
    for name in reversed(list(grid)):
        rest, at = divmod(rest, len(grid[name]))
        chosen[name] = grid[name][at]
    return {name: chosen[name] for name in grid}

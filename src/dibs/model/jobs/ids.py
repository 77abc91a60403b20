"""Parses the ids of jobs and tasks, and the indices of an array."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

from dibs.model import limits
from dibs.model.errors import InvalidError
from dibs.model.text.escaping import quote_short

Ranges = Sequence[tuple[int, int, int]]
"""Start, stop and step, as for `range`, in rising order."""


def parse_id(text: str) -> tuple[int, int | None]:
    """Returns the job's number and, for `JOB.INDEX`, the task's index."""
    match = re.fullmatch(r"([0-9]{1,18})(?:\.([0-9]{1,18}))?", text.strip())
    if not text.strip():
        raise InvalidError("the id is empty", "the command that was to print the id may have failed")
    if not match:
        raise InvalidError(
            f"{quote_short(text)} is not an id", "a job's id looks like 12, and a task's like 12.3"
        )
    return int(match[1]), None if match[2] is None else int(match[2])


def parse_id_range(text: str) -> tuple[int | None, int, int] | None:
    """Parses `10-20`, a range of jobs, or `12.3-9` or `12.3-12.9`, a range of one job's tasks.

    Returns the tasks' job or None, and the first and the last number. Returns None for text with no dash.
    """
    if "-" not in text:
        return None
    number = "([0-9]{1,18})"
    match = re.fullmatch(rf"(?:{number}\.)?{number}-(?:\1\.)?{number}", text.strip())
    if not match:
        raise InvalidError(
            f"{quote_short(text)} is not an id or a range of ids", "write 10-20 for jobs, or 12.3-9 for tasks"
        )
    if int(match[2]) > int(match[3]):
        raise InvalidError(f"the range {text.strip()} runs backwards")
    return None if match[1] is None else int(match[1]), int(match[2]), int(match[3])


def parse_array(text: str) -> Ranges:
    """Parses `1-100`, `0-90:10`, or several such ranges and single indices, between commas or spaces."""
    parts = []
    for part in _array_parts(text):
        match = re.fullmatch(r"([0-9]{1,15})(?:(?:-|\.\.)([0-9]{1,15})(?::([1-9][0-9]{0,14}))?)?", part)
        if not match:
            hint = "use --max-running for a cap" if "%" in part else "write 1-100, 0-90:10 or 1,5,7"
            raise InvalidError(f"{quote_short(part)} is not a range of indices", hint)
        parts.append(range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1)))
        if not parts[-1]:
            raise InvalidError(f"the range {part} runs backwards")
    parts.sort(key=lambda part: part.start)
    for before, after in pairwise(parts):
        if after.start in before:
            raise InvalidError(f"two ranges overlap at {after.start}")
        if after.start < before[-1]:
            raise InvalidError(
                f"{after.start} lies between the steps of {before.start}-{before[-1]}:{before.step}",
                "list the indices one by one",
            )
    check_size(sum(map(len, parts)))
    return [(part.start, part.stop, part.step) for part in parts]


def _array_parts(text: str) -> list[str]:
    text = " ".join(text.replace("\N{EN DASH}", "-").split())
    if text[:1] + text[-1:] in ("[]", "{}"):
        text = text[1:-1].strip()
    text = re.sub(r" ?(-|\.\.|:|,) ?", r"\1", text).removesuffix(",")
    if thousands := re.search(r"(?:-|\.\.)([1-9][0-9]{0,2}[, ]0[0-9]{2})(?![0-9])", text):
        raise InvalidError(
            f"{quote_short(thousands[1])} is ambiguous: it could be one number or two",
            "write a number without a separator of thousands",
        )
    if len(parts := re.split("[, ]", text, maxsplit=limits.ARRAY_PARTS)) > limits.ARRAY_PARTS:
        raise InvalidError(f"more than {limits.ARRAY_PARTS:,} parts", "use --each-line for a long list")
    return parts


def check_size(tasks: int) -> None:
    if tasks > limits.ARRAY_TASKS:
        raise InvalidError(f"{tasks:,} tasks are more than the {limits.ARRAY_TASKS:,} that an array may have")


class Indices:
    """Converts a task's position in its array, counted from 0, to the index that users see, and back."""

    def __init__(self, ranges: Ranges) -> None:
        self._ranges = [range(*bounds) for bounds in ranges]
        self._offsets = [0, *accumulate(map(len, self._ranges))]

    def __len__(self) -> int:
        return self._offsets[-1]

    def __getitem__(self, position: int) -> int:
        part = bisect_right(self._offsets, position) - 1
        return self._ranges[part][position - self._offsets[part]]

    def between(self, first: int, end: int) -> list[list[int]]:
        """Returns the start, stop and step of each range of the indices at the positions [first, end)."""
        found = []
        while first < end:
            part = bisect_right(self._offsets, first) - 1
            indices = self._ranges[part][first - self._offsets[part] : end - self._offsets[part]]
            found.append([indices.start, indices.stop, indices.step])
            first += len(indices)
        return found

    def position(self, index: int) -> int | None:
        part = bisect_right(self._ranges, index, key=lambda indices: indices.start) - 1
        if part < 0 or index not in self._ranges[part]:
            return None
        return self._offsets[part] + self._ranges[part].index(index)


def abbreviate(indices: Iterable[int]) -> str:
    """Writes indices as ranges: `1-3,7` for 1, 2, 3, 7."""
    runs: list[list[int]] = []
    for index in indices:
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)

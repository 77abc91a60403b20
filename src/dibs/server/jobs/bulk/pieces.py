"""Divides a change into pieces that one commit each can take.

The work of a change grows with the task ranges that it touches. A job with more of those than fit in a piece
is therefore changed a window at a time.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import TypeVar

from dibs.core.events import Target
from dibs.core.view import SchedulerView
from dibs.model.text.timestamps import NEVER

T = TypeVar("T")

PIECE = 500
"""The most ids, or task ranges, that are changed in one commit."""


def size_of(view: SchedulerView, target: Target) -> int:
    job = view.jobs.get(target.job)
    return len(job.task_ranges) if job and target.position is None else 1


def fit_in_one(view: SchedulerView, targets: Iterable[Target]) -> bool:
    return sum(size_of(view, target) for target in targets) <= PIECE


def windows(view: SchedulerView, target: Target, most: int) -> list[Target]:
    """Returns windows that cover a job of more than `most` task ranges, or else the target itself."""
    if size_of(view, target) <= most or (task_ranges := view.task_ranges(target))[0].spec.nodes > 1:
        return [target]
    borders = [0, *(one.first for one in task_ranges[most::most]), NEVER]
    return [Target(target.job, first, end) for first, end in pairwise(borders)]


def packed(items: Iterable[tuple[T, int]]) -> Iterator[list[T]]:
    """Puts items, each with its size, into pieces in their order. A piece has at least one item."""
    piece, filled = list[T](), 0
    for item, size in items:
        if piece and filled + size > PIECE:
            yield piece
            piece, filled = [], 0
        piece.append(item)
        filled += size
    if piece:
        yield piece

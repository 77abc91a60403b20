"""The table of marks, which say who cancelled, held or limited tasks."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from operator import itemgetter

from msgspec import json

from dibs.model.jobs.marks import Mark, MarkKind, Positions
from dibs.store.db.database import Database

_MOST_SHOWN = 20


class MarkTable:
    """The queries on marks. A task has at most one mark of each kind."""

    def __init__(self, database: Database) -> None:
        self._execute, self._many = database.execute, database.executemany

    def overlapping(self, job: int, kind: MarkKind, first: int, end: int) -> list[tuple[int, int, Mark]]:
        """Returns the marks on any of the tasks [first, end), in order, each with its own first and end."""
        # Only a bound on `stop` ends the search of the index.
        found = self._execute(
            """SELECT first, stop, mark FROM marks WHERE job = ? AND kind = ? AND stop > ? AND first < ?
            AND stop <= coalesce((SELECT min(stop) FROM marks WHERE job = ? AND kind = ? AND stop >= ?), ?)
            ORDER BY stop""",
            (job, kind.value, first, end, job, kind.value, end, end),
        )
        return [(start, stop, json.decode(mark, type=Mark)) for start, stop, mark in found]

    def summary(self, job: int, first: int, end: int) -> list[tuple[Mark, int]]:
        """Returns the marks on the tasks [first, end), oldest first, each with its number of those tasks."""
        found = self._execute(
            """SELECT mark, CAST(sum(
                CASE WHEN stop < ? THEN stop ELSE ? END - CASE WHEN first > ? THEN first ELSE ? END
            ) AS BIGINT) AS tasks
            FROM marks WHERE job = ? AND stop > ? AND first < ? GROUP BY mark ORDER BY tasks DESC LIMIT ?""",
            (end, end, first, first, job, first, end, _MOST_SHOWN),
        )
        marks = [(json.decode(mark, type=Mark), tasks) for mark, tasks in found]
        return sorted(marks, key=lambda pair: (pair[0].at, pair[0].kind))

    def put(
        self, job: int, kind: MarkKind, tasks: Iterable[Positions], mark: Mark | None, admin: bool
    ) -> None:
        """Gives tasks a mark, or with None removes theirs. Only an admin replaces a binding mark."""
        if not (wanted := _merged(tasks)):
            return
        old = self.overlapping(job, kind, wanted[0][0], wanted[-1][1])
        kept = [] if admin else [(first, end) for first, end, one in old if one.binding]
        wanted = [piece for positions in wanted for piece in _without(positions, kept)]
        rows = [(piece, one) for first, end, one in old for piece in _without((first, end), wanted)]
        rows += [(piece, mark) for piece in wanted] if mark else []
        if old:
            query = "DELETE FROM marks WHERE job = ? AND kind = ? AND stop BETWEEN ? AND ?"
            self._execute(query, (job, kind.value, old[0][1], old[-1][1]))
        self._many(
            "INSERT INTO marks VALUES (?, ?, ?, ?, ?)",
            [(job, kind.value, end, first, json.encode(one)) for (first, end), one in rows],
        )


def _merged(tasks: Iterable[Positions]) -> list[Positions]:
    merged: list[Positions] = []
    for first, end in sorted(tasks):
        if merged and first <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((first, end))
    return merged


def _without(positions: Positions, holes: list[Positions]) -> Iterator[Positions]:
    """Yields the pieces of `positions` that lie outside the holes, which are sorted and do not overlap."""
    first, end = positions
    index = bisect_right(holes, first, key=itemgetter(1))
    while index < len(holes) and holes[index][0] < end:
        if first < holes[index][0]:
            yield first, holes[index][0]
        first, index = holes[index][1], index + 1
    if first < end:
        yield first, end

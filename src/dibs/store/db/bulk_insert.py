"""Rewrites an INSERT of many rows for SQLite, so that a value which they share is bound only once.

Binding values from Python costs more than storing them, and the rows of one change differ in few columns.
`INSERT INTO t VALUES (?, ?, ?)` with rows that differ only in their second column thus becomes
`INSERT INTO t SELECT ?, column1, ? FROM (VALUES (?), (?), ...)`.
"""

import re
import sqlite3
from collections.abc import Sequence
from itertools import chain

from dibs.store.db.database import Row

ROWS_AT_A_TIME = 100
_VALUES = re.compile(r"VALUES \([?, ]+\)")


def insert(connection: sqlite3.Connection, sql: str, rows: Sequence[Row]) -> None:
    """Does what `connection.executemany(sql, rows)` does."""
    whole = len(rows) - len(rows) % ROWS_AT_A_TIME
    for first in range(0, whole, ROWS_AT_A_TIME):
        before, after = _VALUES.split(sql)
        selected, shared, varying = list[str](), list[object](), list[Row]()
        for column in zip(*rows[first : first + ROWS_AT_A_TIME], strict=True):
            # The first column always counts as varying, since VALUES needs one.
            if selected and column.count(column[0]) == ROWS_AT_A_TIME:
                shared.append(column[0])
                selected.append("?")
            else:
                varying.append(column)
                selected.append(f"column{len(varying)}")
        values = ", ".join([f"({', '.join('?' * len(varying))})"] * ROWS_AT_A_TIME)
        # Without a WHERE, SQLite would take an ON CONFLICT for the condition of a join.
        connection.execute(
            f"{before}SELECT {', '.join(selected)} FROM (VALUES {values}) WHERE true{after}",
            [*shared, *chain.from_iterable(zip(*varying, strict=True))],
        )
    connection.executemany(sql, rows[whole:])

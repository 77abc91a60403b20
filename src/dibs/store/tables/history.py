"""Questions that pages ask of history. The cost of each is bounded, however much history there is."""

from typing import NamedTuple

from msgspec import json

from dibs.model.records import Claim
from dibs.store.db.database import Database, batches

_DIGITS = "length(CAST(ended_at - started_at AS TEXT))"
"""As in the index. It keeps a million short runs out of the way of the long ones."""
MOST_DIGITS = 13
_MAX_SAMPLED = 10_000
_COLUMNS = "started_at, ended_at, job, position, granted, reason, claim"
_ENDED_BETWEEN = f"FROM attempts WHERE worker = ? AND {_DIGITS} = ? AND ended_at > {{}} AND ended_at < ?"
_RUNS = f"SELECT {_COLUMNS} {_ENDED_BETWEEN.format('?')} ORDER BY ended_at LIMIT ?"
_ENDS = f"""
    WITH RECURSIVE ends (moment) AS (
        SELECT (SELECT min(ended_at) {_ENDED_BETWEEN.format("?")})
        UNION ALL
        SELECT (SELECT min(ended_at) {_ENDED_BETWEEN.format("moment + ?")}) FROM ends WHERE moment IS NOT NULL
    )
    SELECT moment FROM ends WHERE moment IS NOT NULL"""


class PastRun(NamedTuple):
    started_at: int
    ended_at: int
    job: int
    position: int
    granted: bytes
    reason: str | None
    claim: int | None


class HistoryQueries:
    def __init__(self, database: Database) -> None:
        self._execute = database.execute

    def runs(self, worker: str, digits: int, start: int, end: int, most: int) -> list[PastRun] | None:
        """Those in a stretch whose length in milliseconds has so many digits. None if there are too many."""
        found = self._execute(_RUNS, (worker, digits, start, end + 10**digits, most + 1)).fetchall()
        return None if len(found) > most else [PastRun(*row) for row in found if row[0] < end]

    def sample(self, worker: str, digits: int, start: int, end: int, step_ms: int) -> list[PastRun]:
        """Like `runs`, but after each it skips those that ended within the step."""
        group, last = (worker, digits), end + 10**digits
        ends = [moment for (moment,) in self._execute(_ENDS, (*group, start, last, *group, step_ms, last))]
        # Joined to the first query, this has PostgreSQL read the whole table for each row.
        where = f"worker = ? AND {_DIGITS} = ? AND ended_at IN ({', '.join('?' * len(ends)) or 'NULL'})"
        found = self._execute(
            f"SELECT {_COLUMNS} FROM attempts WHERE {where} LIMIT ?", (*group, *ends, _MAX_SAMPLED)
        )
        return [PastRun(*row) for row in found if row[0] < end]

    def closed_claims(self, since: int, most: int) -> list[Claim]:
        query = "SELECT claim FROM claims WHERE closed_at > ? ORDER BY closed_at LIMIT ?"
        return [json.decode(claim, type=Claim) for (claim,) in self._execute(query, (since, most))]

    def titles(self, jobs: set[int]) -> dict[int, tuple[str, str]]:
        """The user and name of each."""
        titles = {}
        for placeholders, batch in batches(sorted(jobs)):
            query = f"SELECT id, owner, name FROM jobs WHERE id IN ({placeholders})"
            titles.update({job: (user, name) for job, user, name in self._execute(query, batch)})
        return titles

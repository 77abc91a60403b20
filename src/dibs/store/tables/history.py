"""The queries that the web pages make on history. Their cost is limited, however much history there is."""

from typing import NamedTuple

from msgspec import json

from dibs.model.records import Claim
from dibs.store.db.database import Database, Row, batches

_DIGITS = "length(CAST(ended_at - started_at AS TEXT))"
"""The number of digits in a run's length in milliseconds, written exactly as in the index.

Grouping by it lets a query find the long runs without reading a million short ones.
"""
MOST_DIGITS = 13
_MAX_SAMPLED = 10_000
_COLUMNS = "started_at, ended_at, job, position, granted, reason, claim, pauses"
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
    pauses: bytes | None


class HistoryQueries:
    """The queries on ended attempts and claims, for the timeline."""

    def __init__(self, database: Database) -> None:
        self._execute = database.execute

    def runs(self, worker: str, digits: int, start: int, end: int, most: int) -> list[PastRun] | None:
        """Returns a worker's runs between two times whose length in milliseconds has `digits` digits.

        Returns None if there are more than `most`.
        """
        found = self._execute(_RUNS, (worker, digits, start, end + 10**digits, most + 1)).fetchall()
        return None if len(found) > most else self._begun_by(found, end)

    def sample(self, worker: str, digits: int, start: int, end: int, step_ms: int) -> list[PastRun]:
        """Samples what `runs` would return: after each run, it skips those that ended within `step_ms`."""
        group, last = (worker, digits), end + 10**digits
        ends = [moment for (moment,) in self._execute(_ENDS, (*group, start, last, *group, step_ms, last))]
        # This is a second query because, joined to the first, it makes PostgreSQL read the whole table for
        # each row.
        where = f"worker = ? AND {_DIGITS} = ? AND ended_at IN ({', '.join('?' * len(ends)) or 'NULL'})"
        found = self._execute(
            f"SELECT {_COLUMNS} FROM attempts WHERE {where} LIMIT ?", (*group, *ends, _MAX_SAMPLED)
        )
        return self._begun_by(found.fetchall(), end)

    def _begun_by(self, found: list[Row], end: int) -> list[PastRun]:
        """Also leaves out the runs of pruned jobs. A condition in the query would make it read past them."""
        pruned = {job for (job,) in self._execute("SELECT job FROM pruned_jobs")} if found else ()
        return [PastRun(*row) for row in found if row[0] < end and row[2] not in pruned]

    def closed_claims(self, since: int, most: int) -> list[Claim]:
        query = "SELECT claim FROM claims WHERE closed_at > ? ORDER BY closed_at LIMIT ?"
        return [json.decode(claim, type=Claim) for (claim,) in self._execute(query, (since, most))]

    def titles(self, jobs: set[int]) -> dict[int, tuple[str, str]]:
        """Returns the user and the name of each job."""
        titles = {}
        for placeholders, batch in batches(sorted(jobs)):
            query = f"SELECT id, owner, name FROM jobs WHERE id IN ({placeholders})"
            titles.update({job: (user, name) for job, user, name in self._execute(query, batch)})
        return titles

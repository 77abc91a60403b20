"""The tables of pickled function calls and replies. A large pickle is stored here only by its digest."""

from collections.abc import Sequence
from functools import lru_cache

from msgspec import msgpack

from dibs.model.jobs.function_calls import Batch, Ending
from dibs.model.protocol.worker_messages import Pickled, Result
from dibs.model.states import Reason
from dibs.store.db.database import Database, upsert
from dibs.store.rows import STATES

_PUT_REPLY = upsert("replies", "job, position, attempt, pickle, digest", 2)


class FunctionCallTable:
    """The queries on function calls and their replies."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.batch = lru_cache(64)(self._batch)

    def forget(self) -> None:
        self.batch.cache_clear()

    def add(self, job: int, batch: Batch) -> None:
        self._database.execute("INSERT INTO batches VALUES (?, ?)", (job, msgpack.encode(batch)))

    def _batch(self, job: int) -> Batch:
        (encoded,) = self._database.execute("SELECT batch FROM batches WHERE job = ?", (job,)).fetchone()
        return msgpack.decode(encoded, type=Batch)

    def keep(self, results: Sequence[Result]) -> None:
        if rows := [(*one.key, one.reply.data, one.reply.digest) for one in results if one.reply]:
            self._database.insert_many(_PUT_REPLY, rows)

    def endings(self, job: int, first: int, end: int) -> list[Ending]:
        """Returns how each task in [first, end) ended; all must have. Only a last attempt's reply counts."""
        found = self._database.execute(
            """SELECT first, stop, state, reason, detail, pickle, digest FROM spans s
            LEFT JOIN replies r ON r.job = s.job AND r.position = s.first AND r.attempt = s.attempts
            WHERE s.job = ? AND stop > ? ORDER BY stop LIMIT ?""",
            (job, first, end - first),
        )
        return [
            Ending(
                position,
                STATES[state],
                reason and Reason(reason),
                detail,
                None if data is None else Pickled(data, digest),
            )
            for start, stop, state, reason, detail, data, digest in found.fetchall()
            for position in range(max(first, start), min(end, stop))
        ]

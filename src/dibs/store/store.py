"""Writes the record, and reads back what a restart needs."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec import json
from msgspec.structs import replace

from dibs.model.errors import StoreError
from dibs.model.records import Account, Changes, Machine, Snapshot
from dibs.model.states import After, job_state
from dibs.store import database, rows
from dibs.store.programs import Programs
from dibs.store.pruning import Pruning
from dibs.store.queries import Queries

_PUT_SPAN = f"INSERT OR REPLACE INTO spans ({rows.SPAN}) VALUES ({', '.join('?' * 16)})"
_PUT_ATTEMPT = f"INSERT OR REPLACE INTO attempts ({rows.ATTEMPT}) VALUES ({', '.join('?' * 17)})"
_PUT_JOB = """
    UPDATE jobs SET state = ?, started_at = ?, ended_at = ?,
        waiting = ?, queued = ?, running = ?, succeeded = ?, failed = ?, cancelled = ?
    WHERE id = ?"""


class Store:
    def __init__(self, path: str) -> None:
        """Opens the store and takes it over: a server that opened it earlier can commit nothing more."""
        self.path = path
        self._connection = connection = database.connect(path)
        self._terms = rows.TermsTable(connection)
        self.queries = Queries(connection, self._terms)
        self.programs = Programs(connection)
        self.pruning = Pruning(connection, self._terms, self.programs)
        with database.store_errors(f"cannot open the store {path}"):
            connection.execute("UPDATE site SET epoch = epoch + 1")
            self._epoch = self._site("epoch")

    def close(self) -> None:
        self._connection.close()

    def _site(self, column: str) -> int:
        return int(self._connection.execute(f"SELECT {column} FROM site").fetchone()[0])

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """All that is written inside is on the disk when this returns."""
        try:
            with database.store_errors("cannot write to the store"):
                self._connection.execute("BEGIN IMMEDIATE")
                if self._site("epoch") != self._epoch:
                    raise StoreError("another server has taken this store over")
                yield
                self._connection.execute("COMMIT")
        except BaseException:
            with suppress(sqlite3.Error):
                self._connection.rollback()
            self._terms.forget()
            self.programs.forget()
            raise

    def next_id(self) -> int:
        return self._site("last_id") + 1

    def add_job(self, job: int, user: str, name: str, now: int, after: tuple[tuple[After, int], ...]) -> None:
        execute = self._connection.execute
        execute("UPDATE site SET last_id = max(last_id, ?)", (job,))
        execute(
            "INSERT INTO jobs (id, owner, name, state, submitted_at) VALUES (?, ?, ?, 'waiting', ?)",
            (job, user, name, now),
        )
        self._connection.executemany(
            "INSERT INTO dependencies VALUES (?, ?, ?, ?)",
            [(job, bit, kind.value, upstream) for bit, (kind, upstream) in enumerate(after)],
        )

    def add_key(self, job: int, user: str, key: str, digest: bytes) -> None:
        self._connection.execute("INSERT INTO keys VALUES (?, ?, ?, ?)", (user, key, digest, job))

    def write(self, changes: Changes) -> None:
        execute, many = self._connection.execute, self._connection.executemany
        for job in changes.jobs.values():
            state = job_state(job.counts, job.started_at is not None).value
            counts = (job.waiting, job.queued, job.running, job.succeeded, job.failed, job.cancelled)
            execute(_PUT_JOB, (state, job.started_at, job.ended_at, *counts, job.id))
        many(_PUT_SPAN, [rows.from_span(span, self._terms) for span in changes.spans.values()])
        for key, attempt in changes.attempts.items():
            if attempt:
                execute(_PUT_ATTEMPT, rows.from_attempt(attempt))
            else:
                execute("DELETE FROM attempts WHERE job = ? AND position = ? AND number = ?", key)
        for machine in changes.machines.values():
            execute(
                """INSERT INTO workers VALUES (?, ?, ?)
                ON CONFLICT (name) DO UPDATE
                SET incarnation = excluded.incarnation, machine = excluded.machine""",
                (machine.name, machine.incarnation, json.encode(replace(machine, incarnation=""))),
            )
        for claim in changes.claims.values():
            closed_at = None if claim.holds_room else claim.ended_at
            row = (claim.id, claim.kind.value, closed_at, json.encode(claim))
            execute("INSERT OR REPLACE INTO claims VALUES (?, ?, ?, ?)", row)
            execute("UPDATE site SET last_id = max(last_id, ?)", (claim.id,))
        for account in changes.accounts.values():
            execute("INSERT OR REPLACE INTO accounts VALUES (?, ?)", (account.user, json.encode(account)))

    def load(self) -> Snapshot:
        with database.store_errors(f"cannot read the store {self.path}"):
            return self._load()

    def _load(self) -> Snapshot:
        execute = self._connection.execute
        live = "WHERE ended_at IS NULL"
        jobs = {
            row[0]: rows.to_job(row) for row in execute(f"SELECT {rows.JOB} FROM jobs {live} ORDER BY id")
        }
        for row in execute(f"SELECT {rows.SPAN} FROM spans INDEXED BY live_spans {live} ORDER BY job, stop"):
            job = jobs[row[0]]
            job.spans.append(span := rows.to_span(row, self._terms))
            span.job = job.id  # One integer object for both.
        for (job_id,) in execute(
            f"SELECT id FROM jobs CROSS JOIN dependencies ON job = id AND bit = 0 {live}"
        ):
            jobs[job_id].after = self.queries.after(job_id)
        attempts = execute(f"SELECT {rows.ATTEMPT} FROM attempts INDEXED BY live_attempts {live}")
        return Snapshot(
            list(jobs.values()),
            [rows.to_attempt(row) for row in attempts],
            [
                replace(json.decode(machine, type=Machine), incarnation=incarnation)
                for incarnation, machine in execute("SELECT incarnation, machine FROM workers ORDER BY rowid")
            ],
            [json.decode(account, type=Account) for (account,) in execute("SELECT account FROM accounts")],
            self.queries.claims(live=True),
        )

"""The entry point to the database: opens transactions, and writes what the scheduling core has changed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import filterfalse

from msgspec import json
from msgspec.structs import replace

from dibs.model.errors import StoreError
from dibs.model.records import GROUP_ACCOUNT, Changes, JobRecord, Snapshot
from dibs.store import loading, rows
from dibs.store.db.database import Database, Row, next_id_sql, update_many, upsert
from dibs.store.pruning import Pruning
from dibs.store.tables.access import AccessTable
from dibs.store.tables.audit import AuditTable
from dibs.store.tables.builds import BuildTable
from dibs.store.tables.files import FileTable
from dibs.store.tables.function_calls import FunctionCallTable
from dibs.store.tables.history import HistoryQueries
from dibs.store.tables.jobs import Queries
from dibs.store.tables.marks import MarkTable
from dibs.store.tables.outbox import Outbox
from dibs.store.tables.peers import PeerTable
from dibs.store.tables.pending_changes import PendingChanges
from dibs.store.tables.programs import Programs
from dibs.store.tables.usage import UsageLedger
from dibs.store.tables.use_histories import UseHistories
from dibs.system import clock

_PUT_RANGE = upsert("spans", rows.TASK_RANGE, 2)
_PUT_ATTEMPT = upsert("attempts", rows.ATTEMPT, 3)
_PUT_CLAIM = upsert("claims", "id, kind, closed_at, claim", 1)
_PUT_USAGE = upsert("accounts", "owner, account", 1)
_PUT_GROUP = upsert("user_groups", "name, definition", 1)
_PUT_ALLOCATION = upsert("allocations", "name, asked_at, allocation", 1)
_ADD_JOB = """
    INSERT INTO jobs (
        name, owner, submitted_at, state, started_at, ended_at,
        waiting, queued, running, succeeded, failed, cancelled, preparing, id
    ) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"""
_PUT_JOBS = """
    UPDATE jobs SET state = ?, started_at = ?, ended_at = ?,
        waiting = ?, queued = ?, running = ?, succeeded = ?, failed = ?, cancelled = ?, preparing = ?
    WHERE id IN ({keys})"""
_AMEND_RANGES = "UPDATE spans SET terms = ?, queued_at = ? WHERE job = ? AND stop IN ({keys})"
_PUT_WORKER = f"""
    INSERT INTO workers VALUES (?, {next_id_sql("workers", "seniority")}, ?, ?)
    ON CONFLICT (name) DO UPDATE SET incarnation = excluded.incarnation, machine = excluded.machine"""
_RAISE_LAST_ID = "UPDATE site SET last_id = ? WHERE last_id < ?"


class DeposedError(StoreError):
    """Another server has taken the database over."""


class Store:
    """One server's handle on the database, with an attribute for the queries of each group of tables."""

    def __init__(self, database: Database, epoch: int = 0, elected: bool = False) -> None:
        """Takes the database over, so that a server that opened it earlier can commit nothing more.

        The epoch becomes at least `epoch`. If that came from an election (`elected`), it must be newer
        than the stored epoch.
        """
        self._database = database
        self._specs = rows.SpecTable(database)
        self._added: dict[Row, str] = {}
        """The rows and names of the jobs that were just added, which the next `write` need not repeat."""
        self.queries = Queries(database, self._specs)
        self.history = HistoryQueries(database)
        self.programs = Programs(database)
        self.pruning = Pruning(database, self._specs, self.programs)
        self.files = FileTable(database)
        self.usage = UsageLedger(database)
        self.histories = UseHistories(database)
        self.calls = FunctionCallTable(database)
        self.builds = BuildTable(database)
        self.probe = database.probe
        self.access = AccessTable(database)
        self.peers = PeerTable(database)
        self.outbox = Outbox(database)
        self.audit = AuditTable(database)
        self.marks = MarkTable(database)
        self.pending_changes = PendingChanges(database)
        with self._transaction(f"cannot open the store {database.name}") as last:
            if elected and last >= epoch:
                raise DeposedError("another server has taken this store over")
            self.epoch = max(epoch, last + 1)
            database.execute("UPDATE site SET epoch = ?", (self.epoch,))
            self.usage.count_old_runs(clock.now())

    def close(self) -> None:
        self._database.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Runs the block in a transaction. All that it wrote is on the disk when the block has ended."""
        with self._transaction("cannot write to the store") as epoch:
            if epoch != self.epoch:
                raise DeposedError("another server has taken this store over")
            yield

    @contextmanager
    def _transaction(self, doing: str) -> Iterator[int]:
        try:
            with self._database.errors(doing):
                yield self._database.begin()
                self._database.commit()
        except BaseException:
            self._database.rollback()
            self._added = {}
            self._specs.forget()
            self.programs.forget()
            self.calls.forget()
            raise

    def raise_if_own(self, error: Exception) -> None:
        """Raises StoreError if an error that was met outside a transaction came from the database."""
        try:
            with self._database.errors("cannot read the store"):
                raise error
        except StoreError:
            raise
        except Exception:
            return

    def move_submissions(self, by_ms: int) -> None:
        self._database.execute(
            "UPDATE jobs SET submitted_at = submitted_at + ? WHERE ended_at IS NULL", (by_ms,)
        )

    def next_id(self) -> int:
        return int(self._database.execute("SELECT last_id + 1 FROM site").fetchone()[0])

    def reserve_ids(self, count: int) -> range:
        ids = range(first := self.next_id(), first + count)
        self._database.execute(_RAISE_LAST_ID, (ids[-1],) * 2)
        return ids

    def release_ids(self, ids: range) -> None:
        """Gives back the last of some reserved ids, unless a later id has been taken since."""
        self._database.execute("UPDATE site SET last_id = ? WHERE last_id = ?", (ids.start - 1, ids.stop - 1))

    def add_jobs(self, user: str, now: int, jobs: Sequence[tuple[JobRecord, str]]) -> None:
        """Adds jobs, each with its name, in the order of their ids. `write` stores their task ranges."""
        many = self._database.insert_many
        self._database.execute(_RAISE_LAST_ID, (jobs[-1][0].id,) * 2)
        self._added = {rows.from_job(job): name for job, name in jobs}
        many(_ADD_JOB, [(name, user, now, *row) for row, name in self._added.items()])
        many(
            "INSERT INTO dependencies VALUES (?, ?, ?, ?, ?)",
            [
                (job.id, bit, kind.value, upstream, position)
                for job, _ in jobs
                for bit, (kind, upstream, position) in enumerate(job.after)
            ],
        )

    def add_key(self, job: int, user: str, key: str, digest: bytes) -> None:
        """A key stays with its first job. A stored piece could meet its key again, and must not fail."""
        self._database.execute(
            "INSERT INTO keys VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", (user, key, digest, job)
        )

    def write(self, changes: Changes) -> None:
        execute, many = self._database.execute, self._database.executemany
        jobs, added, self._added = map(rows.from_job, changes.jobs.values()), self._added, {}
        update_many(self._database, _PUT_JOBS, filterfalse(added.__contains__, jobs))
        self._database.insert_many(
            _PUT_RANGE,
            [rows.from_task_range(task_range, self._specs) for task_range in changes.task_ranges.values()],
        )
        if changes.amended:
            amended = ((self._specs.id(one.spec), one.queued_at, one.job, one.end) for one in changes.amended)
            update_many(self._database, _AMEND_RANGES, amended)
        attempts = filter(None, changes.attempts.values())
        self._database.insert_many(_PUT_ATTEMPT, list(map(rows.from_attempt, attempts)))
        if deleted := [key for key, attempt in changes.attempts.items() if attempt is None]:
            many("DELETE FROM attempts WHERE job = ? AND position = ? AND number = ?", deleted)
        for name, worker in changes.machines.items():
            if worker:
                execute(_PUT_WORKER, (name, worker.incarnation, json.encode(replace(worker, incarnation=""))))
            else:
                execute("DELETE FROM workers WHERE name = ?", (name,))
        if changes.claims:
            many(_PUT_CLAIM, map(rows.from_claim, changes.claims.values()))
            execute(_RAISE_LAST_ID, (max(changes.claims),) * 2)
        if changes.charges:
            self.usage.add(changes.charges)
        for usage in changes.accounts.values():
            execute(_PUT_USAGE, (usage.user, json.encode(usage)))
        for name, allocation in changes.allocations.items():
            if allocation:
                execute(_PUT_ALLOCATION, (name, allocation.asked_at, json.encode(allocation)))
            else:
                execute("DELETE FROM allocations WHERE name = ?", (name,))
        for name, group in changes.groups.items():
            if group:
                execute(_PUT_GROUP, (name, json.encode(group)))
            else:
                execute("DELETE FROM user_groups WHERE name = ?", (name,))
                execute("DELETE FROM accounts WHERE owner = ?", (GROUP_ACCOUNT + name,))
        if changes.default_quota is not None:
            execute("DELETE FROM default_quota")
            execute("INSERT INTO default_quota VALUES (?)", (json.encode(changes.default_quota),))
        for notice in changes.notices:
            execute(f"INSERT INTO notices VALUES ({next_id_sql('notices')}, ?, ?)", notice)

    def take_notices(self, user: str) -> list[str]:
        execute = self._database.execute
        found = execute("SELECT notice FROM notices WHERE owner = ? ORDER BY id", (user,)).fetchall()
        execute("DELETE FROM notices WHERE owner = ?", (user,))
        return [notice for (notice,) in found]

    def load(self, with_jobs: bool = True) -> Snapshot:
        with self._database.errors(f"cannot read the store {self._database.name}"):
            return loading.snapshot(self._database, self._specs, self.queries, with_jobs)

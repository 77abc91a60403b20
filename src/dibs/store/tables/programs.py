"""The tables of commands, environments and array items, which are written once and read when a task
starts.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from hashlib import sha256

from msgspec import Struct, json
from msgspec.structs import replace

from dibs.model.jobs.batch_runtime import FIRST_SERIAL
from dibs.model.jobs.ids import Indices
from dibs.model.jobs.program import Item, Program
from dibs.store.db.database import Database, next_id_sql

_ITEMS_PER_BLOCK = 1000


class Stored(Struct, frozen=True):
    program: Program
    indices: Indices
    environment: int


class Programs:
    """The cached queries on what jobs run. Equal environments are stored once."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.get = lru_cache(256)(self._get)
        self.environment = lru_cache(32)(self._environment)
        self._block = lru_cache(32)(self._read_block)

    def forget(self) -> None:
        for cached in (self.get, self.environment, self._block):
            cached.cache_clear()

    def add(self, jobs: Sequence[tuple[int, Program, bytes]]) -> None:
        """Stores the program and the environment of each job."""
        environment_id = cache(self._environment_id)
        self._database.insert_many(
            "INSERT INTO programs VALUES (?, ?, ?)",
            [
                (job, environment_id(environment), json.encode(self._with_serials(job, program)))
                for job, program, environment in jobs
            ],
        )

    def add_items(self, job: int, items: Sequence[Item], first: int = 0) -> None:
        """Stores a job's items from the position `first`, which must be the start of a block."""
        starts = range(0, len(items), _ITEMS_PER_BLOCK)
        blocks = ((job, first + at, json.encode(items[at : at + _ITEMS_PER_BLOCK])) for at in starts)
        self._database.executemany("INSERT INTO items VALUES (?, ?, ?)", blocks)

    def drop_unowned_items(self, ids: range) -> None:
        """Deletes the items that were written ahead for jobs with these ids, if the jobs never came."""
        self._database.execute(
            "DELETE FROM items WHERE job >= ? AND job < ? AND NOT EXISTS (SELECT 1 FROM jobs WHERE id = job)",
            (ids.start, ids.stop),
        )

    def _with_serials(self, job: int, program: Program) -> Program:
        """Gives a batch script's array a serial number for each task. A number is never given twice."""
        if not (program.launcher and program.array) or program.literal:
            return program
        execute = self._database.execute
        first = FIRST_SERIAL + execute("SELECT serials_used FROM site").fetchone()[0]
        # An odd count keeps the next array's last four digits apart from this one's, even after 10,000 tasks.
        execute("UPDATE site SET serials_used = serials_used + ?", (len(Indices(program.array)) | 1,))
        execute("INSERT INTO serials VALUES (?, ?)", (first, job))
        return replace(program, first_serial=first)

    def task_with_serial(self, serial: int) -> tuple[int, int] | None:
        """Returns the job and the position of the task that has this serial number."""
        query = "SELECT job, first FROM serials WHERE first <= ? ORDER BY first DESC LIMIT 1"
        for job, first in self._database.execute(query, (serial,)).fetchall():
            if serial - first < len(self.get(job).indices):
                return job, serial - first
        return None

    def _environment_id(self, environment: bytes) -> int:
        execute, digest = self._database.execute, sha256(environment).digest()
        while not (row := execute("SELECT id FROM environments WHERE digest = ?", (digest,)).fetchone()):
            execute(
                f"INSERT INTO environments VALUES ({next_id_sql('environments')}, ?, ?)",
                (digest, environment),
            )
        return int(row[0])

    def item(self, job: int, position: int) -> Item | None:
        if not self.get(job).program.has_items:
            return None
        return self._block(job, position - position % _ITEMS_PER_BLOCK)[position % _ITEMS_PER_BLOCK]

    def items(self, job: int) -> list[Item]:
        firsts = range(0, len(self.get(job).indices), _ITEMS_PER_BLOCK)
        return [item for first in firsts for item in self._read_block(job, first)]

    def _get(self, job: int) -> Stored:
        query = "SELECT program, environment FROM programs WHERE job = ?"
        encoded, environment = self._database.execute(query, (job,)).fetchone()
        program = json.decode(encoded, type=Program)
        return Stored(program, Indices(program.array or [(0, 1, 1)]), environment)

    def _environment(self, environment: int) -> bytes:
        query = "SELECT variables FROM environments WHERE id = ?"
        return bytes(self._database.execute(query, (environment,)).fetchone()[0])

    def _read_block(self, job: int, first: int) -> list[Item]:
        query = "SELECT block FROM items WHERE job = ? AND first = ?"
        return json.decode(self._database.execute(query, (job, first)).fetchone()[0], type=list[Item])

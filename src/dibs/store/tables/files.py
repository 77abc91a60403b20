"""The tables that list what the file store holds, who owns each file, and which files live jobs need."""

from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from typing import NamedTuple

from msgspec import json

from dibs.store.db.database import Database, batches, upsert
from dibs.store.rows import OUTPUTS

_STORED_FILE = "used_at, digest, size, for_builds"
_PAGE_ROWS = 1000


class StoredFile(NamedTuple):
    used_at: int
    digest: str
    size: int
    for_builds: int


class FileTable:
    """The queries on stored files, on the file trees of jobs, and on builds' cached results."""

    def __init__(self, database: Database) -> None:
        self._execute, self._many = database.execute, database.executemany

    def sizes(self, digests: Sequence[str], owner: str | None = None) -> dict[str, int]:
        """Returns the size of each of these files that is stored and, if `owner` is given, belongs to
        them.
        """
        found: dict[str, int] = {}
        owned = (
            "AND EXISTS (SELECT 1 FROM blob_owners o WHERE o.digest = blobs.digest AND owner = ?)"
            if owner
            else ""
        )
        for placeholders, batch in batches(digests):
            query = f"SELECT digest, size FROM blobs WHERE digest IN ({placeholders}) {owned}"
            found.update(self._execute(query, [*batch, *([owner] if owner else [])]).fetchall())
        return found

    def total_bytes(self) -> int:
        return int(self._execute("SELECT coalesce(sum(size), 0) FROM blobs").fetchone()[0])

    def add(self, digest: str, size: int, now: int) -> None:
        self._execute(upsert("blobs", "digest, size, used_at", 1), (digest, size, now))

    def use(self, digests: Sequence[str], owner: str, now: int) -> None:
        """Adds an owner to these files, and marks them as just used, so that they are evicted last."""
        self._many("UPDATE blobs SET used_at = ? WHERE digest = ?", [(now, digest) for digest in digests])
        self._many(
            "INSERT INTO blob_owners VALUES (?, ?) ON CONFLICT DO NOTHING",
            [(digest, owner) for digest in digests],
        )

    def owned(self, digests: Sequence[str], owner: str) -> Iterator[StoredFile]:
        """Yields those of the files that the owner has. Other queries may run between any two of them."""
        for placeholders, batch in batches(digests):
            query = f"""SELECT {_STORED_FILE} FROM blobs JOIN blob_owners USING (digest)
                WHERE digest IN ({placeholders}) AND owner = ?"""
            yield from map(StoredFile._make, self._execute(query, [*batch, owner]).fetchall())

    def use_for_builds(self, digests: Sequence[str], now: int) -> None:
        rows = [(now, digest) for digest in digests]
        self._many("UPDATE blobs SET used_at = ?, for_builds = 1 WHERE digest = ?", rows)

    def remove(self, digests: Sequence[str]) -> None:
        """Removes files, and the cached results of the actions that those files describe."""
        for table in ("blobs", "blob_owners", "action_results"):
            self._many(f"DELETE FROM {table} WHERE digest = ?", [(digest,) for digest in digests])

    def oldest_first(self, for_builds: bool) -> Iterator[StoredFile]:
        """Yields the files that builds have used, or the others. Other queries may run between any two."""
        query = f"""SELECT {_STORED_FILE} FROM blobs WHERE for_builds = ? AND (used_at, digest) > (?, ?)
            ORDER BY used_at, digest LIMIT {_PAGE_ROWS}"""
        after: tuple[int, str] = (-1, "")
        while page := self._execute(query, (int(for_builds), *after)).fetchall():
            yield from map(StoredFile._make, page)
            after = page[-1][:2]

    def put_result(self, action: str, owner: str, shared: bool, result: bytes) -> None:
        if self.sizes([action]):
            row = action, owner, int(shared), result
            self._execute(upsert("action_results", "digest, owner, shared, result", 2), row)

    def results(self, action: str, user: str, also_shared: bool) -> list[tuple[str, bytes]]:
        """Returns the owner and the encoded result of each run that may serve a user, their own first."""
        query = f"""SELECT owner, result FROM action_results
            WHERE digest = ? AND (owner = ? {"OR shared = 1" * also_shared}) ORDER BY owner != ?"""
        return [(owner, bytes(result)) for owner, result in self._execute(query, (action, user, user))]

    def add_trees(self, job: int, trees: Iterable[str]) -> None:
        rows = [(job, tree) for tree in dict.fromkeys(trees)]
        self._many("INSERT INTO job_trees VALUES (?, ?) ON CONFLICT DO NOTHING", rows)

    def fix_passed(self, job: int, position: int, trees: Sequence[str]) -> None:
        """Pins the trees that a task is passed, whatever later becomes of the jobs that made them."""
        name = sha256(encoded := json.encode(trees)).hexdigest()
        if not self._execute("SELECT 1 FROM passed_lists WHERE job = ? AND list = ?", (job, name)).fetchone():
            self._execute("INSERT INTO passed_lists VALUES (?, ?, ?)", (job, name, encoded))
            self.add_trees(job, trees)
        self._execute(upsert("passings", "job, position, list", 2), (job, position, name))

    def passed(self, job: int, position: int) -> list[str] | None:
        query = (
            "SELECT trees FROM passings JOIN passed_lists USING (job, list) WHERE job = ? AND position = ?"
        )
        row = self._execute(query, (job, position)).fetchone()
        return json.decode(row[0], type=list[str]) if row else None

    def trees(self, live: bool, actions_since: int = 0) -> set[str]:
        """Returns the input and output trees of all jobs or, with `live`, of live jobs and their
        dependencies. The actions of builds that ended before `actions_since` are left out.
        """
        ended = f" OR build IS NULL OR ended_at >= {actions_since:d}"
        jobs = "SELECT id FROM jobs WHERE ended_at IS NULL" + ended * (not live)
        found = self._execute(
            f"""SELECT tree FROM job_trees WHERE job IN ({jobs})
            UNION SELECT {OUTPUTS} FROM spans
                WHERE job IN ({jobs} UNION SELECT upstream FROM dependencies WHERE job IN ({jobs}))"""
        )
        return {tree for (tree,) in found if tree}

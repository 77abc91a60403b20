"""The outbox: webhook calls, notifications and traces that have yet to be sent. Each is written in the commit
that causes it.
"""

from collections.abc import Iterable, Sequence

from msgspec import json

from dibs.model.monitoring.notifications import Delivery, JobEnd
from dibs.model.records import AttemptKey
from dibs.model.subscriptions import Subscriber
from dibs.store.db.database import Database, batches, upsert

WHOLE_JOB = -1
"""The position that stands for a whole job. The key's number then counts endings, and not attempts."""


class Outbox:
    """The queries on webhooks, job endings, the users of `dibs notify` and unexported traces."""

    def __init__(self, database: Database) -> None:
        self._execute, self._many = database.execute, database.executemany

    def add_webhook(self, job: int, url: str) -> None:
        self._execute("INSERT INTO webhooks VALUES (?, ?)", (job, url))

    def has_webhooks(self) -> bool:
        return self._execute("SELECT 1 FROM webhooks LIMIT 1").fetchone() is not None

    def webhooks(self, jobs: Sequence[int]) -> dict[int, str]:
        """Returns the webhook URL of each of these jobs that has one."""
        found: dict[int, str] = {}
        for placeholders, batch in batches(jobs):
            query = f"SELECT job, url FROM webhooks WHERE job IN ({placeholders})"
            found.update(self._execute(query, batch).fetchall())
        return found

    def add_ending(self, job: int, ending: JobEnd) -> int:
        """Stores how a job ended, and returns the number of this ending, from 1."""
        query = "SELECT coalesce(max(number), 0) + 1 FROM endings WHERE job = ?"
        number = int(self._execute(query, (job,)).fetchone()[0])
        self._execute("INSERT INTO endings VALUES (?, ?, ?, NULL, NULL)", (job, number, json.encode(ending)))
        return number

    def ending(self, job: int, number: int) -> JobEnd | None:
        query = "SELECT ending FROM endings WHERE job = ? AND number = ?"
        row = self._execute(query, (job, number)).fetchone()
        return json.decode(row[0], type=JobEnd) if row else None

    def put_delivery(self, job: int, number: int, delivery: Delivery) -> None:
        self._execute(
            "UPDATE endings SET due_at = ?, delivery = ? WHERE job = ? AND number = ?",
            (delivery.due_at, json.encode(delivery), job, number),
        )

    def delivery(self, job: int, number: int = 2**31) -> Delivery | None:
        """Returns the state of the webhook's delivery for one ending, by default the last."""
        query = "SELECT delivery FROM endings WHERE job = ? AND number <= ? ORDER BY number DESC LIMIT 1"
        row = self._execute(query, (job, number)).fetchone()
        return json.decode(row[0], type=Delivery) if row and row[0] else None

    def pending(self) -> list[tuple[int, int]]:
        """Returns the job and number of each ending whose webhook has yet to be called."""
        return self._execute(
            "SELECT job, number FROM endings WHERE due_at IS NOT NULL ORDER BY due_at"
        ).fetchall()

    def subscribers(self) -> dict[str, Subscriber]:
        found = self._execute("SELECT owner, subscriber FROM subscribers")
        return {user: json.decode(subscriber, type=Subscriber) for user, subscriber in found}

    def subscriber(self, user: str) -> Subscriber:
        """Returns a user's row, or the defaults if the user has never set anything."""
        row = self._execute("SELECT subscriber FROM subscribers WHERE owner = ?", (user,)).fetchone()
        return json.decode(row[0], type=Subscriber) if row else Subscriber()

    def put_subscriber(self, user: str, subscriber: Subscriber) -> None:
        self._execute(upsert("subscribers", "owner, subscriber", 1), (user, json.encode(subscriber)))

    def add_unexported(self, keys: Iterable[AttemptKey]) -> None:
        self._many("INSERT INTO unexported VALUES (?, ?, ?) ON CONFLICT DO NOTHING", keys)

    def unexported(self, most: int) -> list[AttemptKey]:
        query = "SELECT job, position, number FROM unexported ORDER BY job, position, number LIMIT ?"
        return self._execute(query, (most,)).fetchall()

    def drop_unexported(self, keys: Iterable[AttemptKey]) -> None:
        self._many("DELETE FROM unexported WHERE job = ? AND position = ? AND number = ?", keys)

"""Elects the leader among servers that share PostgreSQL, with a timed lease on the database's own clock.

An advisory lock would not do, since a frozen holder keeps it. Safety does not rest on the lease either. It
rests on the epoch that comes with the lease, which each transaction checks.
"""

from dibs.store.db.database import Database

LEASE_MS = 5000

_NOW = "(extract(epoch FROM clock_timestamp()) * 1000)::bigint"
_LEADER_PREFIX = "dibs leader "


def acquire(database: Database, server: str) -> int | None:
    """Takes the lease if it has run out or is this server's own. Returns the new epoch, or None.

    A lease that ends impossibly far ahead counts as run out: it was last renewed before the database's
    clock was set back.
    """
    won = database.execute(
        f"""UPDATE leadership SET server = ?, ends_at = {_NOW} + ?,
            epoch = greatest(epoch + 1, (SELECT epoch + 1 FROM site), {_NOW} / 1000)
        WHERE ends_at NOT BETWEEN {_NOW} AND {_NOW} + {2 * LEASE_MS} OR server = ? RETURNING epoch""",
        (server, LEASE_MS, server),
    ).fetchone()
    return int(won[0]) if won else None


def renew(database: Database, epoch: int) -> bool:
    query = f"UPDATE leadership SET ends_at = {_NOW} + ? WHERE epoch = ? RETURNING 1"
    return database.execute(query, (LEASE_MS, epoch)).fetchone() is not None


def resign(database: Database, epoch: int) -> None:
    database.execute("UPDATE leadership SET ends_at = 0 WHERE epoch = ?", (epoch,))


def fence(database: Database, epoch: int) -> None:
    """Marks this connection as the leader's, and closes earlier leaders' connections to free their locks."""
    database.execute("SELECT set_config('application_name', ?, false)", (f"{_LEADER_PREFIX}{epoch}",))
    others = database.execute(
        """SELECT pid, application_name FROM pg_stat_activity
        WHERE datname = current_database() AND starts_with(application_name, ?)""",
        (_LEADER_PREFIX,),
    )
    for pid, name in others.fetchall():
        if (their_epoch := name.removeprefix(_LEADER_PREFIX)).isdecimal() and int(their_epoch) < epoch:
            database.execute("SELECT pg_terminate_backend(?::int)", (pid,))

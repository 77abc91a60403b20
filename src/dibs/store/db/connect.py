"""Opens a SQLite file or a PostgreSQL database, importing only the driver that is needed."""

from dibs.config.settings import is_postgresql
from dibs.model.errors import InvalidError
from dibs.store.db.database import Database


def open_database(location: str, migrate: bool = True) -> Database:
    """Opens a SQLite file or a PostgreSQL URL, and migrates its schema. Only PostgreSQL heeds `migrate`."""
    if not is_postgresql(location):
        from dibs.store.db.sqlite import Sqlite

        return Sqlite(location)
    try:
        from dibs.store.db.postgres import Postgres
    except ImportError:
        raise InvalidError(
            "PostgreSQL needs the postgresql extra", "install dibs with it: pip install '.[postgresql]'"
        ) from None
    return Postgres(location, migrate)

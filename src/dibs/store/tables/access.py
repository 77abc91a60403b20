"""The tables of the site's servers, tokens and keys. A standby server reads and adds to these too."""

from collections.abc import Callable, Iterable

from msgspec import json

from dibs.model.access.roles import Server, Token
from dibs.store.db.database import Database, upsert


class AccessTable:
    """The queries on servers, tokens and secrets."""

    def __init__(self, database: Database) -> None:
        self._execute, self._many = database.execute, database.executemany

    def secret(self, name: str, make: Callable[[], bytes]) -> bytes:
        """Returns the secret of this name. The first server to ask creates it with `make`."""
        while not (row := self._execute("SELECT secret FROM secrets WHERE name = ?", (name,)).fetchone()):
            self._execute("INSERT INTO secrets VALUES (?, ?) ON CONFLICT DO NOTHING", (name, make()))
        return bytes(row[0])

    def servers(self) -> list[Server]:
        return [
            json.decode(row[0], type=Server)
            for row in self._execute("SELECT server FROM servers ORDER BY id")
        ]

    def put_server(self, server: Server) -> None:
        """Stores a server, in place of any other that had the same address."""
        stale = [(old.id,) for old in self.servers() if old.api == server.api]
        self._many("DELETE FROM servers WHERE id = ?", stale)
        self._execute(upsert("servers", "id, server", 1), (server.id, json.encode(server)))

    def keep_only(self, server_id: str) -> None:
        self._execute("DELETE FROM servers WHERE id != ?", (server_id,))

    def tokens(self) -> list[Token]:
        found = self._execute("SELECT token FROM tokens ORDER BY created_at, id")
        return [json.decode(row[0], type=Token) for row in found]

    def tokens_mark(self) -> tuple[object, ...]:
        """Returns a cheap value that changes whenever the tokens do."""
        return tuple(self._execute("SELECT count(*), sum(created_at) FROM tokens").fetchone())

    def add_token(self, token: Token) -> None:
        self._execute("INSERT INTO tokens VALUES (?, ?, ?)", (token.id, token.created_at, json.encode(token)))

    def delete_tokens(self, ids: Iterable[str]) -> None:
        self._many("DELETE FROM tokens WHERE id = ?", [(one,) for one in ids])

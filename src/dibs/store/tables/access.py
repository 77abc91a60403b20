"""The tables of the site's servers, users, tokens and keys. A standby reads and adds to these too."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from msgspec import json

from dibs.model.access.roles import Role, Server, Token
from dibs.model.records import Claim, UserUsage
from dibs.store.db.database import Database, upsert


class UserRow(NamedTuple):
    name: str
    local_since: int | None = None
    revoked_at: int | None = None
    revoked_by: str | None = None


class AccessTable:
    """The queries on servers, users, tokens and secrets."""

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

    def users(self) -> dict[str, UserRow]:
        """Returns the users who have connected as local users, or who have ever been revoked."""
        found = self._execute("SELECT name, local_since, revoked_at, revoked_by FROM users")
        return {row[0]: UserRow(*row) for row in found}

    def note_local_user(self, name: str, now: int) -> None:
        self._execute(upsert("users", "name, local_since", 1), (name, now))

    def set_revoked(self, name: str, at: int | None, by: str | None) -> None:
        self._execute(upsert("users", "name, revoked_at, revoked_by", 1), (name, at, by))

    def known_users(self) -> Iterator[str]:
        """Yields everyone who has a token, recorded use, a job or a claim, or has connected as a local user.

        A name may come more than once. The cheap sources come first, so a search can stop early. A quota
        alone does not make a name known, since the name may have been mistyped.
        """
        yield from self.users()
        yield from (token.user for token in self.tokens() if token.user and token.role is not Role.WORKER)
        for (account,) in self._execute("SELECT account FROM accounts").fetchall():
            usage = json.decode(account, type=UserUsage)
            if (usage.usage_ms or usage.cpu_s or usage.gpu_s) and not usage.user.startswith("@"):
                yield usage.user
        yield from (owner for (owner,) in self._execute("SELECT DISTINCT owner FROM jobs").fetchall())
        for (claim,) in self._execute("SELECT claim FROM claims").fetchall():
            yield json.decode(claim, type=Claim).user

    def strangers(self, names: Iterable[str]) -> set[str]:
        """Returns the names that are not known. It searches once, however many they are."""
        unknown, known = set(names), self.known_users()
        while unknown and (user := next(known, None)) is not None:
            unknown.discard(user)
        return unknown

    def knows_user(self, name: str) -> bool:
        return name in self.known_users()

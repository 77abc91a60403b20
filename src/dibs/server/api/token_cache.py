"""An in-memory copy of the site's tokens, so that checking a request needs no query."""

import hmac
import secrets
from collections.abc import Callable, Collection, Iterable

from msgspec.structs import replace

from dibs.model.access.roles import Role, Token
from dibs.model.access.tokens import SECRET_BYTES, digest, parse_token, token_id
from dibs.model.errors import InvalidError
from dibs.store.tables.access import UserRow
from dibs.system import clock

_LOCAL_ID = "local"


class TokenCache:
    """The tokens by id. The functions in `on_change` are called whenever the set of tokens changes."""

    def __init__(self) -> None:
        self.tokens: dict[str, Token] = {}
        self.workers: dict[str, Token] = {}
        """Each worker's own credential, by its name."""
        self.local_users: set[str] = set()
        """The users whom the database records as having connected as local users."""
        self.revoked_users: set[str] = set()
        self.on_change: list[Callable[[], None]] = []
        self._found: dict[bytes, Token] = {}
        """What `find` has answered since the tokens last changed, by the digest of the text."""

    def replace(self, tokens: Iterable[Token]) -> None:
        self.tokens, self.workers = {}, {}
        self.add(*tokens)

    def replace_users(self, users: Collection[UserRow]) -> None:
        self.local_users = {user.name for user in users if user.local_since}
        self.revoked_users = {user.name for user in users if user.revoked_at}

    def add(self, *tokens: Token) -> None:
        self.tokens.update((token.id, token) for token in tokens)
        self.workers.update((token.worker, token) for token in tokens if token.worker)
        self._changed()

    def remove(self, tokens: Iterable[Token]) -> None:
        for token in tokens:
            self.tokens.pop(token.id, None)
            if self.workers.get(token.worker or "") == token:
                del self.workers[token.worker or ""]
        self._changed()

    def _changed(self) -> None:
        self._found.clear()
        for callback in self.on_change:
            callback()

    def find(self, text: str) -> Token | None:
        if (key := digest(text.encode(errors="surrogatepass"))) in self._found:
            return self._found[key]
        try:
            secret = parse_token(text).secret
        except InvalidError:
            return None
        token = self.tokens.get(token_id(secret))
        if not (token and hmac.compare_digest(token.digest, digest(secret))):
            return None
        if len(self._found) > len(self.tokens):  # A token has many spellings.
            self._found.clear()
        self._found[key] = token
        return token

    def holds(self, token: Token) -> bool:
        """Returns True if the token has neither been revoked nor expired."""
        if is_local(token):
            return token.user not in self.revoked_users
        return token.role is Role.JOB or (token.id in self.tokens and not expired(token))


def for_local_user(user: str) -> Token:
    """Returns a token that has no secret and is never stored, so that a local user is checked like others."""
    return Token(_LOCAL_ID, Role.USER, b"", 0, user)


def is_local(token: Token) -> bool:
    return token.id == _LOCAL_ID


def expired(token: Token) -> bool:
    return token.expires_at is not None and token.expires_at <= clock.now()


def mint(
    role: Role, user: str | None = None, worker: str | None = None, secret: bytes | None = None
) -> tuple[Token, bytes]:
    """Creates a token with a random or a given secret. Returns the token to store and the secret."""
    secret = secret or secrets.token_bytes(SECRET_BYTES)
    token = Token(token_id(secret), role, digest(secret), clock.now(), user)
    if worker or role is Role.PEER:
        from dibs.link import nats

        token = replace(token, worker=worker, nats_key=nats.public_key(secret))
    return token, secret

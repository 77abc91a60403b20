"""Makes and checks the token that each attempt finds in DIBS_JOB_TOKEN.

Its secret is the attempt's key and a MAC of that key, so nothing is stored. The token has the role `job`, and
a route that lists that role must call `running_task`: the token is worth nothing once its attempt has ended.
"""

import hmac
from hashlib import blake2b
from urllib.parse import quote

from dibs.core.events import Target
from dibs.model.access.roles import Role, Token
from dibs.model.access.tokens import UNIX, ParsedToken, parse_token
from dibs.model.errors import InvalidError, NotAllowedError
from dibs.model.records import AttemptKey
from dibs.server.process.state import RequestContext, ServerProcess
from dibs.system import site_sockets

_KEY_BYTES = 12


def _secret(process: ServerProcess, key: bytes) -> bytes:
    return key + blake2b(key, key=process.job_token_key, digest_size=_KEY_BYTES).digest()


class JobTokenMaker:
    """Makes tokens whose addresses the attempt can reach, whichever account it runs under."""

    def __init__(self, process: ServerProcess) -> None:
        self._process = process
        self._owners = (UNIX + quote(process.home.api_socket, errors="surrogateescape"),)
        name = site_sockets.name_of(site_sockets.API, process.home)
        self._others = (f"{UNIX}@{name}",) if process.settings.local_users else ()

    def __call__(self, key: AttemptKey, user: str, here: bool) -> str:
        process = self._process
        local = () if not here else self._owners if user == process.owner else self._others
        secret = _secret(process, (key[0] << 56 | key[1] << 32 | key[2]).to_bytes(_KEY_BYTES))
        return ParsedToken(
            process.fingerprint or bytes(32), secret, (*local, *(s.api for s in process.servers))
        ).token()


def find(process: ServerProcess, text: str) -> Token | None:
    try:
        secret = parse_token(text).secret
    except InvalidError:
        return None
    if not hmac.compare_digest(secret, _secret(process, secret[:_KEY_BYTES])):
        return None
    key = int.from_bytes(secret[:5]), int.from_bytes(secret[5:8]), int.from_bytes(secret[8:_KEY_BYTES])
    return Token("job", Role.JOB, b"", 0, attempt=key)


def running_task(context: RequestContext) -> tuple[Target, str]:
    """Returns the task that the caller's attempt runs for, and its user. Call it inside a step."""
    assert context.token and context.token.attempt
    view, key = context.commit_loop.view, context.token.attempt
    attempt = context.commit_loop.store.queries.attempt(key)
    target = Target(*(attempt and attempt.heir) or key[:2])
    for run in map(view.run_of, view.task_ranges(target)):
        if run and run.attempt.key == key:
            return target, run.task_range.spec.user
    raise NotAllowedError(f"this token was for attempt {key[2]} of job {key[0]}, which has ended")

"""Makes any change safe to send again: a request with a `request_key` is carried out at most once.

A repeat gets the answer to the first request, and waits for that answer if need be. Answers are kept in
memory, so a repeat also names the `epoch` in which it was first sent. A later leader cannot know what became
of that request, and says so. Both values are in the query, because `dibs ui` forwards only known headers.
"""

import asyncio
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any
from urllib.parse import parse_qsl

from litestar.types import ASGIApp

from dibs.model import limits
from dibs.model.errors import DibsError, InvalidError, UnreachableError
from dibs.server.api import browser_sessions, job_tokens
from dibs.server.process.state import RequestContext

_KEY, _EPOCH = "request_key", "epoch"


class OutcomeUnknownError(DibsError):
    """A request was sent again, and the server cannot give the answer to the first."""

    code = "outcome-unknown"
    http_status = 409


@dataclass
class _KeptAnswer:
    """The response to one request, as far as it has been sent."""

    request: bytes
    """A hash of the request."""
    complete: asyncio.Event = field(default_factory=asyncio.Event)
    status: int = UnreachableError.http_status
    body: bytes = b""

    def note(self, message: Any) -> None:
        self.status = message.get("status", self.status)
        if len(self.body) <= limits.KEYED_BYTES:
            self.body += message.get("body", b"")[: limits.KEYED_BYTES + 1]

    @property
    def changed_nothing(self) -> bool:
        """Whether the request was refused. After an internal error, that is not certain."""
        return self.status >= 400 and self.status != DibsError.http_status


def _sender(context: RequestContext) -> tuple[str, str | None]:
    """Returns the user and the id of the token. A job's token names no user, so the job's owner stands in."""
    token = context.token
    user = job_tokens.running_task(context)[1] if token and token.attempt else context.caller.user
    return user, token.id if token else None


class RequestKeys:
    """Wraps the application, and keeps the answers to each sender's latest requests that had keys.

    A repeat is answered before any route checks its role, so only the token that asked may get the answer.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._answers: dict[object, dict[object, _KeptAnswer]] = {}

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        given = scope["method"] != "GET" and scope["query_string"]
        query = dict(parse_qsl(given.decode("latin-1"), keep_blank_values=True)) if given else {}
        if _KEY not in query:
            return await self._app(scope, receive, send)
        try:
            await self._once(scope, query, receive, send)
        except DibsError as error:
            await browser_sessions.send_error(send, error)

    async def _once(self, scope: Any, query: dict[str, str], receive: Any, send: Any) -> None:
        name, first_epoch = query.pop(_KEY), query.pop(_EPOCH, None)
        if not 0 < len(name) <= limits.NAME_CHARS:
            raise InvalidError(f"{_KEY} must have 1 to {limits.NAME_CHARS} characters")
        context: RequestContext = scope["state"]["context"]
        body = await browser_sessions.read_body(receive, limits.KEYED_BYTES)
        request = sha256(ascii((scope["method"], scope["path"], query)).encode() + body).digest()
        answers = self._answers.setdefault(_sender(context), {})
        key = name, context.token and context.token.attempt
        while earlier := answers.get(key):
            await earlier.complete.wait()
            if not earlier.changed_nothing:
                return await _repeat(earlier, request, send)
        if first_epoch not in (None, str(context.commit_loop.store.epoch)):
            raise OutcomeUnknownError("the server has restarted, and cannot tell whether this was done")
        answer = answers[key] = _KeptAnswer(request)
        if len(answers) > limits.REQUEST_KEYS:
            del answers[next(iter(answers))]
        unread = [{"type": "http.request", "body": body}]

        async def receive_again() -> Any:
            return unread.pop() if unread else await receive()

        async def send_and_note(message: Any) -> None:
            answer.note(message)
            await send(message)

        try:
            await self._app(scope, receive_again, send_and_note)
        finally:
            answer.complete.set()
            if answer.changed_nothing and answers.get(key) is answer:
                del answers[key]


async def _repeat(earlier: _KeptAnswer, request: bytes, send: Any) -> None:
    if earlier.request != request:
        raise InvalidError("an earlier form of this request has been carried out, so this one was not")
    if len(earlier.body) > limits.KEYED_BYTES:
        raise OutcomeUnknownError("this has been carried out, but its answer was too large to keep")
    await browser_sessions.answer(send, earlier.status, {"content-type": "application/json"}, earlier.body)

"""Authenticates each gRPC call, runs its handler, and turns the handler's errors into status codes."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from functools import partial
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError, Message

from dibs.model.access.roles import Role
from dibs.model.errors import DibsError, InvalidError, NotAllowedError
from dibs.server.api import auth, job_tokens
from dibs.server.api.principal import Principal
from dibs.server.process.state import LeaderServices, RequestContext, ServerProcess
from dibs.server.remote_execution.calls import Handlers, RpcCall, RpcError, status_of
from dibs.server.remote_execution.protocol import decoding
from dibs.server.remote_execution.protocol.google_messages import Code
from dibs.server.remote_execution.protocol.messages import DigestFunction
from dibs.server.remote_execution.protocol.methods import Method

log = logging.getLogger(__name__)
# gRPC logs a traceback when a client goes while its answer is sent, as it does when a build is interrupted.
logging.getLogger("grpc._cython.cygrpc").addFilter(
    lambda record: not record.getMessage().startswith("ExecuteBatchError")
)

_STATUS_CODES = {code.value[0]: code for code in grpc.StatusCode}
_MESSAGE_CHARS = 1000
_TOKEN_CHECK_S = 1.0
_INVALID_TOKEN = (
    "this token is not valid here; it may have expired or been revoked, so run dibs bazelrc again"
)


class Dispatcher(grpc.GenericRpcHandler):
    """Serves the methods in `handlers` to the roles in `auth.BUILDERS`, and to nobody else."""

    def __init__(self, process: ServerProcess, leader: LeaderServices, handlers: Handlers) -> None:
        self._process = process
        self._leader = leader
        self._handlers = {method.path: (method, handler) for method, handler in handlers.items()}
        self._streams: dict[asyncio.Timeout, RequestContext] = {}
        """The calls that stream, each with a timeout through which it can be ended."""

    def service(self, details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any] | None":
        """Checks a call's headers. The body of a call that is refused here is never read."""
        if details.method not in self._handlers:
            return None
        method, handler = self._handlers[details.method]
        headers = dict(details.invocation_metadata)
        try:
            call = RpcCall(self._authenticate(str(headers.get("authorization", ""))), headers)
        except DibsError as error:
            return grpc.stream_stream_rpc_method_handler(partial(_refuse, error))
        answer = partial(self._answer, method, partial(handler, call), call.context)
        if method.streams_requests:
            return grpc.stream_unary_rpc_method_handler(answer)
        if method.streams_responses:
            return grpc.unary_stream_rpc_method_handler(answer)
        return grpc.unary_unary_rpc_method_handler(answer)

    def _authenticate(self, header: str) -> RequestContext:
        process = self._process
        kind, _, text = header.partition(" ")
        if kind.lower() != "bearer":
            raise RpcError(
                Code.UNAUTHENTICATED, "this needs a token; dibs bazelrc prints the line that sends one"
            )
        token = process.token_cache.find(text) or job_tokens.find(process, text)
        if not (token and process.token_cache.holds(token)):
            raise RpcError(Code.UNAUTHENTICATED, _INVALID_TOKEN)
        if token.role not in auth.BUILDERS:
            raise NotAllowedError(
                f"this needs the role {' or '.join(auth.BUILDERS)}, and yours is {token.role}"
            )
        admin = token.role is Role.ADMIN or (token.role is Role.BUILD and token.user == process.owner)
        context = RequestContext(process, Principal(token.user or "", admin), token)
        context.leader  # noqa: B018  It raises if this server no longer leads.
        return context

    async def _answer(
        self, method: Method, handler: Callable[[Any], Any], context: RequestContext, body: Any, stream: Any
    ) -> bytes | None:
        try:
            if not (method.streams_requests or method.streams_responses):
                return _encoded(await handler(await _decoded(method, body)))
            return await self._answer_stream(method, handler, context, body, stream)
        except grpc.aio.BaseError:
            return None  # The client has gone, or the server is stopping.
        except Exception as error:
            await _refuse(self._for_clients(method, error), body, stream)

    async def _answer_stream(
        self, method: Method, handler: Callable[[Any], Any], context: RequestContext, body: Any, stream: Any
    ) -> bytes | None:
        try:
            async with asyncio.timeout(None) as ending:
                self._streams[ending] = context
                if method.streams_requests:
                    return _encoded(await handler(_each_decoded(method, body)))
                async with aclosing(handler(await _decoded(method, body))) as responses:
                    async for response in responses:
                        await stream.write(_encoded(response))
                return None
        except TimeoutError:
            if ending.expired():
                raise RpcError(Code.UNAUTHENTICATED, _INVALID_TOKEN) from None
            raise
        finally:
            del self._streams[ending]

    def _for_clients(self, method: Method, error: Exception) -> DibsError:
        if isinstance(error, DibsError):
            return error
        try:
            self._leader.commit_loop.store.raise_if_own(error)
        except DibsError as from_store:
            return from_store
        log.error("%s failed", method.path, exc_info=error)
        return DibsError("internal error", "see server.log")

    async def keep_checking_tokens(self) -> None:
        """Ends the streams whose tokens have expired or been revoked since they began."""
        while True:
            await asyncio.sleep(_TOKEN_CHECK_S)
            for ending, context in self._streams.items():
                if (
                    context.token
                    and not self._process.token_cache.holds(context.token)
                    and not ending.expired()
                ):
                    ending.reschedule(0)


async def _decoded(method: Method, body: bytes | None) -> Message:
    try:
        request = await decoding.decode(method.request, body or b"")
    except DecodeError:
        raise InvalidError(f"the request is not a valid {method.request.__name__}") from None
    if getattr(request, "digest_function", 0) not in (DigestFunction.UNKNOWN, DigestFunction.SHA256):
        raise InvalidError("the only digest function of this site is SHA-256")
    return request


async def _each_decoded(method: Method, bodies: AsyncIterator[bytes]) -> AsyncIterator[Message]:
    async for body in bodies:
        yield await _decoded(method, body)


def _encoded(response: Message) -> bytes:
    return response.SerializeToString()


async def _refuse(error: DibsError, _: object, stream: "grpc.aio.ServicerContext[Any, Any]") -> NoReturn:
    status = status_of(error)
    status.message = status.message[:_MESSAGE_CHARS]
    trailers = (("grpc-status-details-bin", status.SerializeToString()),) if status.details else ()
    await stream.abort(_STATUS_CODES[status.code], status.message, trailers)

"""What the handler of a gRPC method is given, and how it fails."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import DecodeError, Message

from dibs.model.errors import (
    BusyError,
    DibsError,
    DiskFullError,
    InvalidError,
    NotAllowedError,
    NotFoundError,
    UnreachableError,
)
from dibs.server.process.state import RequestContext
from dibs.server.remote_execution.protocol.google_messages import Code, RpcStatus, packed
from dibs.server.remote_execution.protocol.messages import RequestMetadata
from dibs.server.remote_execution.protocol.methods import REQUEST_METADATA_HEADER, Method

Handlers = Mapping[Method, Callable[["RpcCall", Any], Any]]
"""A handler takes the call and its request, or an async iterator of requests. It is a coroutine that returns
the response, or an async generator of responses.
"""

_CODES: dict[type[DibsError], Code] = {
    NotFoundError: Code.NOT_FOUND,
    InvalidError: Code.INVALID_ARGUMENT,
    NotAllowedError: Code.PERMISSION_DENIED,
    BusyError: Code.RESOURCE_EXHAUSTED,
    DiskFullError: Code.RESOURCE_EXHAUSTED,
    UnreachableError: Code.UNAVAILABLE,
}


@dataclass(frozen=True)
class RpcCall:
    """One call of a method, whose token and role have been checked."""

    context: RequestContext
    headers: Mapping[str, str | bytes]

    @property
    def user(self) -> str:
        return self.context.caller.user

    def metadata(self) -> RequestMetadata:
        """Returns what the client says of the call, which is empty if the client says nothing."""
        encoded = self.headers.get(REQUEST_METADATA_HEADER, b"")
        assert isinstance(encoded, bytes)
        try:
            return RequestMetadata.FromString(encoded)
        except DecodeError:
            raise InvalidError("the header that holds the RequestMetadata cannot be decoded") from None


class RpcError(DibsError):
    """A failure for which the protocol prescribes a status code, and perhaps details."""

    def __init__(self, status_code: Code, message: str, details: Iterable[Message] = ()) -> None:
        super().__init__(message)
        self.status_code = status_code
        self.details = list(details)


def status_of(error: DibsError) -> RpcStatus:
    """Returns the status with which gRPC reports an error."""
    if isinstance(error, RpcError):
        return RpcStatus(code=error.status_code, message=str(error), details=list(map(packed, error.details)))
    code = next((_CODES[kind] for kind in type(error).__mro__ if kind in _CODES), Code.INTERNAL)
    return RpcStatus(code=code, message=str(error))

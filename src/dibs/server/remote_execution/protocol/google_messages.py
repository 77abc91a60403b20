"""The messages of Google's general APIs on which the Remote Execution API builds."""

from collections.abc import MutableSequence
from enum import IntEnum

from google.protobuf.message import Message

from dibs.server.remote_execution.protocol.declare import Int32, Int64, UInt32, field, message

BYTESTREAM = "google.bytestream"


class Code(IntEnum):
    """The status codes of gRPC."""

    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


@message("google.protobuf")
class Timestamp(Message):
    seconds: Int64 = field(1)
    nanos: Int32 = field(2)


@message("google.protobuf")
class Duration(Message):
    seconds: Int64 = field(1)
    nanos: Int32 = field(2)


@message("google.protobuf")
class UInt32Value(Message):
    value: UInt32 = field(1)


@message("google.protobuf")
class Any(Message):
    """An encoded message of any type. `packed` makes one."""

    type_url: str = field(1)
    value: bytes = field(2)


def packed(content: Message) -> Any:
    return Any(
        type_url=f"type.googleapis.com/{content.DESCRIPTOR.full_name}", value=content.SerializeToString()
    )


@message("google.rpc")
class RpcStatus(Message):
    code: Int32 = field(1)
    message: str = field(2)
    details: MutableSequence[Any] = field(3)


@message("google.rpc")
class Violation(Message):
    type: str = field(1)
    subject: str = field(2)
    description: str = field(3)


@message("google.rpc")
class PreconditionFailure(Message):
    violations: MutableSequence[Violation] = field(1)


@message("google.longrunning")
class Operation(Message):
    """Work that takes a while. Once it is `done`, it has either an `error` or a `response`."""

    name: str = field(1)
    metadata: Any = field(2)
    done: bool = field(3)
    error: RpcStatus = field(4)
    response: Any = field(5)


@message(BYTESTREAM)
class ReadRequest(Message):
    resource_name: str = field(1)
    read_offset: Int64 = field(2)
    read_limit: Int64 = field(3)


@message(BYTESTREAM)
class ReadResponse(Message):
    data: bytes = field(10)


@message(BYTESTREAM)
class WriteRequest(Message):
    resource_name: str = field(1)
    write_offset: Int64 = field(2)
    finish_write: bool = field(3)
    data: bytes = field(10)


@message(BYTESTREAM)
class WriteResponse(Message):
    committed_size: Int64 = field(1)


@message(BYTESTREAM)
class QueryWriteStatusRequest(Message):
    resource_name: str = field(1)


@message(BYTESTREAM)
class QueryWriteStatusResponse(Message):
    committed_size: Int64 = field(1)
    complete: bool = field(2)

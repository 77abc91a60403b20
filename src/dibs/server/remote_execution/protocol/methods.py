"""The gRPC methods of the Remote Execution API."""

from typing import NamedTuple

from google.protobuf.message import Message

from dibs.server.remote_execution.protocol import google_messages as google
from dibs.server.remote_execution.protocol import messages


class Method(NamedTuple):
    service: str
    name: str
    request: type[Message]
    response: type[Message]
    streams_requests: bool = False
    streams_responses: bool = False

    @property
    def path(self) -> str:
        return f"/{self.service}/{self.name}"


REQUEST_METADATA_HEADER = f"{messages.PACKAGE}.requestmetadata-bin"

_EXECUTION = f"{messages.PACKAGE}.Execution"
_ACTION_CACHE = f"{messages.PACKAGE}.ActionCache"
_STORAGE = f"{messages.PACKAGE}.ContentAddressableStorage"
_CAPABILITIES = f"{messages.PACKAGE}.Capabilities"
_BYTE_STREAM = f"{google.BYTESTREAM}.ByteStream"

EXECUTE = Method(_EXECUTION, "Execute", messages.ExecuteRequest, google.Operation, streams_responses=True)
WAIT_EXECUTION = Method(
    _EXECUTION, "WaitExecution", messages.WaitExecutionRequest, google.Operation, streams_responses=True
)
GET_ACTION_RESULT = Method(
    _ACTION_CACHE, "GetActionResult", messages.GetActionResultRequest, messages.ActionResult
)
UPDATE_ACTION_RESULT = Method(
    _ACTION_CACHE, "UpdateActionResult", messages.UpdateActionResultRequest, messages.ActionResult
)
FIND_MISSING_BLOBS = Method(
    _STORAGE, "FindMissingBlobs", messages.FindMissingBlobsRequest, messages.FindMissingBlobsResponse
)
BATCH_UPDATE_BLOBS = Method(
    _STORAGE, "BatchUpdateBlobs", messages.BatchUpdateBlobsRequest, messages.BatchUpdateBlobsResponse
)
BATCH_READ_BLOBS = Method(
    _STORAGE, "BatchReadBlobs", messages.BatchReadBlobsRequest, messages.BatchReadBlobsResponse
)
GET_TREE = Method(
    _STORAGE, "GetTree", messages.GetTreeRequest, messages.GetTreeResponse, streams_responses=True
)
GET_CAPABILITIES = Method(
    _CAPABILITIES, "GetCapabilities", messages.GetCapabilitiesRequest, messages.ServerCapabilities
)
READ = Method(_BYTE_STREAM, "Read", google.ReadRequest, google.ReadResponse, streams_responses=True)
WRITE = Method(_BYTE_STREAM, "Write", google.WriteRequest, google.WriteResponse, streams_requests=True)
QUERY_WRITE_STATUS = Method(
    _BYTE_STREAM, "QueryWriteStatus", google.QueryWriteStatusRequest, google.QueryWriteStatusResponse
)

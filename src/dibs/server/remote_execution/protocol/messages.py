"""The messages of the Remote Execution API, as its specification numbers them.

The specification is `remote_execution.proto` in https://github.com/bazelbuild/remote-apis. A message that is
nested there has a name of its own here, as have `Digest`, `Command` and `Status`, since those words mean
other things in dibs. A field that dibs has no use for may be left out.
"""

from collections.abc import MutableSequence
from enum import IntEnum

from google.protobuf.message import Message

from dibs.server.remote_execution.protocol.declare import Int32, Int64, field, message
from dibs.server.remote_execution.protocol.google_messages import Duration, RpcStatus, Timestamp, UInt32Value

PACKAGE = "build.bazel.remote.execution.v2"


class DigestFunction(IntEnum):
    """A request that names no function has `UNKNOWN`, and the length of its hashes decides."""

    UNKNOWN = 0
    SHA256 = 1


class Compressor(IntEnum):
    IDENTITY = 0


class ExecutionStage(IntEnum):
    UNKNOWN = 0
    CACHE_CHECK = 1
    QUEUED = 2
    EXECUTING = 3
    COMPLETED = 4


class OutputDirectoryFormat(IntEnum):
    TREE_ONLY = 0
    DIRECTORY_ONLY = 1
    TREE_AND_DIRECTORY = 2


class SymlinkAbsolutePathStrategy(IntEnum):
    UNKNOWN = 0
    DISALLOWED = 1
    ALLOWED = 2


# Files and folders


@message(PACKAGE)
class BlobDigest(Message):
    """The name of a blob, which is any stored string of bytes."""

    hash: str = field(1)
    size_bytes: Int64 = field(2)


@message(PACKAGE)
class NodeProperty(Message):
    name: str = field(1)
    value: str = field(2)


@message(PACKAGE)
class NodeProperties(Message):
    properties: MutableSequence[NodeProperty] = field(1)
    mtime: Timestamp = field(2)
    unix_mode: UInt32Value = field(3)


@message(PACKAGE)
class FileNode(Message):
    name: str = field(1)
    digest: BlobDigest = field(2)
    is_executable: bool = field(4)
    node_properties: NodeProperties = field(6)


@message(PACKAGE)
class DirectoryNode(Message):
    name: str = field(1)
    digest: BlobDigest = field(2)


@message(PACKAGE)
class SymlinkNode(Message):
    name: str = field(1)
    target: str = field(2)
    node_properties: NodeProperties = field(4)


@message(PACKAGE)
class Directory(Message):
    files: MutableSequence[FileNode] = field(1)
    directories: MutableSequence[DirectoryNode] = field(2)
    symlinks: MutableSequence[SymlinkNode] = field(3)
    node_properties: NodeProperties = field(5)


@message(PACKAGE)
class Tree(Message):
    """A folder and all the folders below it, in one message."""

    root: Directory = field(1)
    children: MutableSequence[Directory] = field(2)


# Actions and their results


@message(PACKAGE)
class PlatformProperty(Message):
    name: str = field(1)
    value: str = field(2)


@message(PACKAGE)
class Platform(Message):
    properties: MutableSequence[PlatformProperty] = field(1)


@message(PACKAGE)
class EnvironmentVariable(Message):
    name: str = field(1)
    value: str = field(2)


@message(PACKAGE)
class ActionCommand(Message):
    """What an action runs. Since version 2.1, `output_paths` replaces the two older lists of outputs."""

    arguments: MutableSequence[str] = field(1)
    environment_variables: MutableSequence[EnvironmentVariable] = field(2)
    output_files: MutableSequence[str] = field(3)
    output_directories: MutableSequence[str] = field(4)
    platform: Platform = field(5)
    working_directory: str = field(6)
    output_paths: MutableSequence[str] = field(7)
    output_node_properties: MutableSequence[str] = field(8)
    output_directory_format: OutputDirectoryFormat = field(9)


@message(PACKAGE)
class Action(Message):
    command_digest: BlobDigest = field(1)
    input_root_digest: BlobDigest = field(2)
    timeout: Duration = field(6)
    do_not_cache: bool = field(7)
    salt: bytes = field(9)
    platform: Platform = field(10)


@message(PACKAGE)
class OutputFile(Message):
    path: str = field(1)
    digest: BlobDigest = field(2)
    is_executable: bool = field(4)
    contents: bytes = field(5)


@message(PACKAGE)
class OutputDirectory(Message):
    path: str = field(1)
    tree_digest: BlobDigest = field(3)
    is_topologically_sorted: bool = field(4)
    root_directory_digest: BlobDigest = field(5)


@message(PACKAGE)
class OutputSymlink(Message):
    path: str = field(1)
    target: str = field(2)


@message(PACKAGE)
class ExecutedActionMetadata(Message):
    worker: str = field(1)
    queued_timestamp: Timestamp = field(2)
    worker_start_timestamp: Timestamp = field(3)
    worker_completed_timestamp: Timestamp = field(4)
    input_fetch_start_timestamp: Timestamp = field(5)
    input_fetch_completed_timestamp: Timestamp = field(6)
    execution_start_timestamp: Timestamp = field(7)
    execution_completed_timestamp: Timestamp = field(8)
    output_upload_start_timestamp: Timestamp = field(9)
    output_upload_completed_timestamp: Timestamp = field(10)


@message(PACKAGE)
class ActionResult(Message):
    output_files: MutableSequence[OutputFile] = field(2)
    output_directories: MutableSequence[OutputDirectory] = field(3)
    exit_code: Int32 = field(4)
    stdout_raw: bytes = field(5)
    stdout_digest: BlobDigest = field(6)
    stderr_raw: bytes = field(7)
    stderr_digest: BlobDigest = field(8)
    execution_metadata: ExecutedActionMetadata = field(9)
    output_file_symlinks: MutableSequence[OutputSymlink] = field(10)
    output_directory_symlinks: MutableSequence[OutputSymlink] = field(11)
    output_symlinks: MutableSequence[OutputSymlink] = field(12)


# The Execution service


@message(PACKAGE)
class ExecutionPolicy(Message):
    priority: Int32 = field(1)


@message(PACKAGE)
class ExecuteRequest(Message):
    instance_name: str = field(1)
    skip_cache_lookup: bool = field(3)
    action_digest: BlobDigest = field(6)
    execution_policy: ExecutionPolicy = field(7)
    digest_function: DigestFunction = field(9)


@message(PACKAGE)
class WaitExecutionRequest(Message):
    name: str = field(1)


@message(PACKAGE)
class ExecuteOperationMetadata(Message):
    stage: ExecutionStage = field(1)
    action_digest: BlobDigest = field(2)


@message(PACKAGE)
class ExecuteResponse(Message):
    result: ActionResult = field(1)
    cached_result: bool = field(2)
    status: RpcStatus = field(3)
    message: str = field(5)


@message(PACKAGE)
class ToolDetails(Message):
    tool_name: str = field(1)
    tool_version: str = field(2)


@message(PACKAGE)
class RequestMetadata(Message):
    """What a client says of a call in a header: which build, target and kind of action the call is for."""

    tool_details: ToolDetails = field(1)
    action_id: str = field(2)
    tool_invocation_id: str = field(3)
    correlated_invocations_id: str = field(4)
    action_mnemonic: str = field(5)
    target_id: str = field(6)
    configuration_id: str = field(7)


# The ActionCache service


@message(PACKAGE)
class GetActionResultRequest(Message):
    instance_name: str = field(1)
    action_digest: BlobDigest = field(2)
    digest_function: DigestFunction = field(6)


@message(PACKAGE)
class UpdateActionResultRequest(Message):
    instance_name: str = field(1)
    action_digest: BlobDigest = field(2)
    action_result: ActionResult = field(3)
    digest_function: DigestFunction = field(5)


# The ContentAddressableStorage service


@message(PACKAGE)
class FindMissingBlobsRequest(Message):
    instance_name: str = field(1)
    blob_digests: MutableSequence[BlobDigest] = field(2)
    digest_function: DigestFunction = field(3)


@message(PACKAGE)
class FindMissingBlobsResponse(Message):
    missing_blob_digests: MutableSequence[BlobDigest] = field(2)


@message(PACKAGE)
class BlobUpdate(Message):
    digest: BlobDigest = field(1)
    data: bytes = field(2)
    compressor: Compressor = field(3)


@message(PACKAGE)
class BatchUpdateBlobsRequest(Message):
    instance_name: str = field(1)
    requests: MutableSequence[BlobUpdate] = field(2)
    digest_function: DigestFunction = field(5)


@message(PACKAGE)
class BlobUpdateResponse(Message):
    digest: BlobDigest = field(1)
    status: RpcStatus = field(2)


@message(PACKAGE)
class BatchUpdateBlobsResponse(Message):
    responses: MutableSequence[BlobUpdateResponse] = field(1)


@message(PACKAGE)
class BatchReadBlobsRequest(Message):
    instance_name: str = field(1)
    digests: MutableSequence[BlobDigest] = field(2)
    digest_function: DigestFunction = field(4)


@message(PACKAGE)
class BlobReadResponse(Message):
    digest: BlobDigest = field(1)
    data: bytes = field(2)
    status: RpcStatus = field(3)


@message(PACKAGE)
class BatchReadBlobsResponse(Message):
    responses: MutableSequence[BlobReadResponse] = field(1)


@message(PACKAGE)
class GetTreeRequest(Message):
    instance_name: str = field(1)
    root_digest: BlobDigest = field(2)
    page_size: Int32 = field(3)
    page_token: str = field(4)
    digest_function: DigestFunction = field(5)


@message(PACKAGE)
class GetTreeResponse(Message):
    directories: MutableSequence[Directory] = field(1)
    next_page_token: str = field(2)


# The Capabilities service


@message("build.bazel.semver")
class SemVer(Message):
    major: Int32 = field(1)
    minor: Int32 = field(2)
    patch: Int32 = field(3)


@message(PACKAGE)
class PriorityRange(Message):
    min_priority: Int32 = field(1)
    max_priority: Int32 = field(2)


@message(PACKAGE)
class PriorityCapabilities(Message):
    priorities: MutableSequence[PriorityRange] = field(1)


@message(PACKAGE)
class ActionCacheUpdateCapabilities(Message):
    update_enabled: bool = field(1)


@message(PACKAGE)
class CacheCapabilities(Message):
    digest_functions: MutableSequence[DigestFunction] = field(1)
    action_cache_update_capabilities: ActionCacheUpdateCapabilities = field(2)
    max_batch_total_size_bytes: Int64 = field(4)
    symlink_absolute_path_strategy: SymlinkAbsolutePathStrategy = field(5)


@message(PACKAGE)
class ExecutionCapabilities(Message):
    digest_function: DigestFunction = field(1)
    exec_enabled: bool = field(2)
    execution_priority_capabilities: PriorityCapabilities = field(3)
    digest_functions: MutableSequence[DigestFunction] = field(5)


@message(PACKAGE)
class GetCapabilitiesRequest(Message):
    instance_name: str = field(1)


@message(PACKAGE)
class ServerCapabilities(Message):
    cache_capabilities: CacheCapabilities = field(1)
    execution_capabilities: ExecutionCapabilities = field(2)
    low_api_version: SemVer = field(4)
    high_api_version: SemVer = field(5)

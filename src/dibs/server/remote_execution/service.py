"""Runs the gRPC server of `--remote-execution` for as long as this server leads."""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

# The server forks only to start other programs, so gRPC need not stop its threads for each fork.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
# Or anyone who can reach the port could fill server.log with failed handshakes.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

import grpc

from dibs.model import limits
from dibs.server.process.state import LeaderServices, ServerProcess
from dibs.server.remote_execution.action_cache import ActionCache
from dibs.server.remote_execution.blob_store import BlobStore
from dibs.server.remote_execution.byte_stream import ByteStream
from dibs.server.remote_execution.calls import RpcCall
from dibs.server.remote_execution.dispatch import Dispatcher
from dibs.server.remote_execution.execution.service import Execution
from dibs.server.remote_execution.protocol import messages, methods
from dibs.server.remote_execution.storage import ContentAddressableStorage
from dibs.system import background

log = logging.getLogger(__name__)

_OPTIONS = (
    ("grpc.so_reuseport", 0),
    ("grpc.enable_channelz", 0),
    ("grpc.max_receive_message_length", limits.BUILD_MESSAGE_BYTES),
    # Pings end the streams of a client that has vanished, and a client may send pings of its own.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 40_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
    # gRPC would cancel calls at random once 1,000 wait for the event loop, as a build's first uploads do.
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
)


@asynccontextmanager
async def serving(process: ServerProcess, leader: LeaderServices) -> AsyncIterator[None]:
    endpoint = process.build_endpoint
    assert endpoint
    async with AsyncExitStack() as stack:
        blobs = BlobStore(leader.files)
        cache, streams = ActionCache(leader.commit_loop, blobs), ByteStream(blobs)
        stack.callback(streams.close)
        handlers = {**cache.handlers(), **streams.handlers(), **ContentAddressableStorage(blobs).handlers()}
        execution = Execution(leader, blobs, cache)
        handlers |= {**execution.handlers(), methods.GET_CAPABILITIES: _capabilities}
        dispatcher = Dispatcher(process, leader, handlers)
        stack.callback(background.keep_running("keeping actions alive", execution.keep_jobs_alive).cancel)
        stack.callback(
            background.keep_running("checking builds' tokens", dispatcher.keep_checking_tokens).cancel
        )
        stack.callback(background.keep_running("noting builds' files", leader.files.keep_noting_use).cancel)
        server = grpc.aio.server(handlers=[dispatcher], options=_OPTIONS)
        try:
            server.add_secure_port(
                endpoint.bound, grpc.ssl_server_credentials([(endpoint.key, endpoint.key)])
            )
        except RuntimeError:  # The port was free when this server started, as a standby.
            log.error("cannot listen on %s, so the site serves no builds until a restart", endpoint.bound)
        else:
            await server.start()
            stack.push_async_callback(server.stop, None)
        yield


async def _capabilities(call: RpcCall, request: object) -> messages.ServerCapabilities:
    sha256 = messages.DigestFunction.SHA256
    priorities = messages.PriorityRange(min_priority=-limits.PRIORITY, max_priority=limits.PRIORITY)
    return messages.ServerCapabilities(
        cache_capabilities=messages.CacheCapabilities(
            digest_functions=[sha256],
            action_cache_update_capabilities=messages.ActionCacheUpdateCapabilities(update_enabled=True),
            max_batch_total_size_bytes=limits.BUILD_BATCH_BYTES,
            symlink_absolute_path_strategy=messages.SymlinkAbsolutePathStrategy.DISALLOWED,
        ),
        execution_capabilities=messages.ExecutionCapabilities(
            digest_function=sha256,
            digest_functions=[sha256],
            exec_enabled=True,
            execution_priority_capabilities=messages.PriorityCapabilities(priorities=[priorities]),
        ),
        low_api_version=messages.SemVer(major=2),
        high_api_version=messages.SemVer(major=2, minor=3),
    )

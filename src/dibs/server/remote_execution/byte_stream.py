"""The ByteStream service, which moves one blob of any size in pieces."""

import re
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial

from dibs.model import limits
from dibs.model.errors import InvalidError
from dibs.model.text.escaping import quote_short
from dibs.server.remote_execution.blob_store import BlobStore, check_content, check_digest, name_of, not_found
from dibs.server.remote_execution.calls import Handlers, RpcCall, RpcError
from dibs.server.remote_execution.protocol import methods
from dibs.server.remote_execution.protocol.google_messages import (
    Code,
    QueryWriteStatusRequest,
    QueryWriteStatusResponse,
    ReadRequest,
    ReadResponse,
    WriteRequest,
    WriteResponse,
)
from dibs.server.remote_execution.protocol.messages import BlobDigest
from dibs.server.remote_execution.uploads import UserUploads
from dibs.system.tree_io import BLOCK_BYTES

_BLOB = r"blobs/(?P<hash>[^/]*)/(?P<size>[0-9]{1,18})"
_DOWNLOAD = re.compile(rf"(?:.*/)?{_BLOB}"), "[INSTANCE/]blobs/HASH/SIZE"
_UPLOAD = re.compile(rf"(?:.*?/)??uploads/[^/]+/{_BLOB}(?:/.*)?"), "[INSTANCE/]uploads/UUID/blobs/HASH/SIZE"


class ByteStream:
    """Answers the service's three methods. An upload of more than `BLOCK_BYTES` can be resumed."""

    def __init__(self, blobs: BlobStore) -> None:
        self._blobs = blobs
        self._uploads: dict[str, UserUploads] = defaultdict(UserUploads)

    def handlers(self) -> Handlers:
        return {
            methods.READ: self._read,
            methods.WRITE: self._write,
            methods.QUERY_WRITE_STATUS: self._status,
        }

    def close(self) -> None:
        for uploads in self._uploads.values():
            uploads.close()

    async def _read(self, call: RpcCall, request: ReadRequest) -> AsyncIterator[ReadResponse]:
        digest, first = _digest_in(request.resource_name, *_DOWNLOAD), request.read_offset
        if request.read_limit < 0:
            raise InvalidError("the read_limit is negative")
        if not 0 <= first <= digest.size_bytes:
            raise RpcError(Code.OUT_OF_RANGE, f"the read_offset {first} is outside {name_of(digest)}")
        if await self._blobs.missing(call.user, [digest]):
            raise not_found(digest)
        stop, offset = first + (request.read_limit or digest.size_bytes), 0
        async with aclosing(self._blobs.files.read(digest.hash)) as blocks:
            async for block in blocks:
                if data := block[max(0, first - offset) : stop - offset]:
                    yield ReadResponse(data=data)
                if (offset := offset + len(block)) >= stop:
                    return

    async def _write(self, call: RpcCall, requests: AsyncIterator[WriteRequest]) -> WriteResponse:
        if (first := await anext(requests, None)) is None:
            raise InvalidError("the stream has no request")
        digest = _digest_in(first.resource_name, *_UPLOAD)
        if not await self._blobs.missing(call.user, [digest]):
            return WriteResponse(committed_size=digest.size_bytes)
        if digest.size_bytes <= BLOCK_BYTES:
            return await self._write_small(call.user, digest, first, requests)
        store = partial(self._blobs.files.put, call.user, digest.hash, digest.size_bytes, for_builds=True)
        async with self._uploads[call.user].resume(first.resource_name, first.write_offset, store) as upload:
            async for request in _checked(digest, upload.size_bytes, first, requests):
                await upload.add(request.data)
                if request.finish_write:
                    await upload.finish()
            return WriteResponse(committed_size=upload.size_bytes)

    async def _write_small(
        self, user: str, digest: BlobDigest, first: WriteRequest, rest: AsyncIterator[WriteRequest]
    ) -> WriteResponse:
        """Collects a blob in memory. If the stream ends early, nothing is committed."""
        pieces = []
        async for request in _checked(digest, 0, first, rest):
            pieces.append(request.data)
        if not request.finish_write:
            return WriteResponse()
        check_content(digest, content := b"".join(pieces))
        await self._blobs.files.put_all(user, {digest.hash: content}, for_builds=True)
        return WriteResponse(committed_size=len(content))

    async def _status(self, call: RpcCall, request: QueryWriteStatusRequest) -> QueryWriteStatusResponse:
        """Answers 0 for an unknown upload, since Bazel would give up on NOT_FOUND."""
        digest = _digest_in(request.resource_name, *_UPLOAD)
        if not await self._blobs.missing(call.user, [digest]):
            return QueryWriteStatusResponse(committed_size=digest.size_bytes, complete=True)
        return QueryWriteStatusResponse(
            committed_size=self._uploads[call.user].size_of(request.resource_name)
        )


def _digest_in(resource_name: str, pattern: re.Pattern[str], form: str) -> BlobDigest:
    if len(resource_name) > limits.PATH_CHARS or not (found := pattern.fullmatch(resource_name)):
        compressed = "compressed-blobs/" in resource_name
        raise InvalidError(
            f"the resource name {quote_short(resource_name)} is not {form}",
            "this site takes no compressed blobs" if compressed else None,
        )
    check_digest(digest := BlobDigest(hash=found["hash"], size_bytes=int(found["size"])))
    return digest


async def _checked(
    digest: BlobDigest, offset: int, first: WriteRequest, rest: AsyncIterator[WriteRequest]
) -> AsyncIterator[WriteRequest]:
    """Yields the requests up to the one that finishes the write, if they continue the blob from `offset`."""
    request: WriteRequest | None = first
    while request is not None:
        if request.resource_name not in ("", first.resource_name):
            raise InvalidError("the requests of one write name different resources")
        if request.write_offset != offset:
            # A client retries after ABORTED, and first asks how much has been committed.
            raise RpcError(Code.ABORTED, f"the write_offset is {request.write_offset}, and must be {offset}")
        offset += len(request.data)
        if offset > digest.size_bytes or (request.finish_write and offset < digest.size_bytes):
            raise InvalidError(f"{offset} bytes were sent as {name_of(digest)}")
        yield request
        request = None if request.finish_write else await anext(rest, None)

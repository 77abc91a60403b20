"""The ContentAddressableStorage service, which finds missing blobs and moves small ones in batches."""

import re
from collections.abc import AsyncIterator, Iterable

from dibs.model import limits
from dibs.model.errors import DibsError, InvalidError
from dibs.model.text.units import format_size
from dibs.server.engine.pacing import paced
from dibs.server.remote_execution.blob_store import BlobStore, check_content, check_digest, not_found
from dibs.server.remote_execution.calls import Handlers, RpcCall, status_of
from dibs.server.remote_execution.protocol import methods
from dibs.server.remote_execution.protocol.google_messages import RpcStatus
from dibs.server.remote_execution.protocol.messages import (
    BatchReadBlobsRequest,
    BatchReadBlobsResponse,
    BatchUpdateBlobsRequest,
    BatchUpdateBlobsResponse,
    BlobReadResponse,
    BlobUpdateResponse,
    Compressor,
    FindMissingBlobsRequest,
    FindMissingBlobsResponse,
    GetTreeRequest,
    GetTreeResponse,
)

_PAGE_BYTES = 2**20


class ContentAddressableStorage:
    """Answers the service's four methods. In a batch, each blob has a status of its own."""

    def __init__(self, blobs: BlobStore) -> None:
        self._blobs = blobs

    def handlers(self) -> Handlers:
        return {
            methods.FIND_MISSING_BLOBS: self._find_missing,
            methods.BATCH_UPDATE_BLOBS: self._update,
            methods.BATCH_READ_BLOBS: self._read,
            methods.GET_TREE: self._get_tree,
        }

    async def _find_missing(
        self, call: RpcCall, request: FindMissingBlobsRequest
    ) -> FindMissingBlobsResponse:
        response = FindMissingBlobsResponse()
        async for digest in paced(await self._blobs.missing(call.user, request.blob_digests)):
            response.missing_blob_digests.append(digest)
        return response

    async def _update(self, call: RpcCall, request: BatchUpdateBlobsRequest) -> BatchUpdateBlobsResponse:
        _check_batch(len(request.requests), (len(blob.data) for blob in request.requests))
        response, contents = BatchUpdateBlobsResponse(), []
        async for blob in paced(request.requests):
            status = RpcStatus()
            try:
                if blob.compressor != Compressor.IDENTITY:
                    raise InvalidError("this site takes no compressed blobs")
                check_digest(blob.digest)
                check_content(blob.digest, blob.data)
                contents.append(blob.data)
            except DibsError as error:
                status = status_of(error)
            response.responses.append(BlobUpdateResponse(digest=blob.digest, status=status))
        await self._blobs.write(call.user, *contents)
        return response

    async def _read(self, call: RpcCall, request: BatchReadBlobsRequest) -> BatchReadBlobsResponse:
        _check_batch(len(request.digests), (digest.size_bytes for digest in request.digests))
        response, contents = BatchReadBlobsResponse(), await self._blobs.read_many(call.user, request.digests)
        async for digest in paced(request.digests):
            if (content := contents.get(digest.hash)) is not None and len(content) == digest.size_bytes:
                response.responses.append(BlobReadResponse(digest=digest, data=content, status=RpcStatus()))
            else:
                response.responses.append(
                    BlobReadResponse(digest=digest, status=status_of(not_found(digest)))
                )
        return response

    async def _get_tree(self, call: RpcCall, request: GetTreeRequest) -> AsyncIterator[GetTreeResponse]:
        """Yields the folders that are stored. A page's token is the number of folders before that page."""
        if request.page_size < 0 or not re.fullmatch(r"[0-9]{0,18}", request.page_token):
            raise InvalidError("the page_size is negative, or the page_token is not one of this site's")
        page, page_bytes, count, skipped = GetTreeResponse(), 0, 0, int(request.page_token or 0)
        async for digest, folder in self._blobs.walk(call.user, request.root_digest):
            if folder is None and not count:
                raise not_found(digest)
            if folder is not None and count >= skipped:
                full = (
                    page_bytes + digest.size_bytes > _PAGE_BYTES or len(page.directories) == request.page_size
                )
                if full and page.directories:
                    page.next_page_token = str(count)
                    yield page
                    page, page_bytes = GetTreeResponse(), 0
                page.directories.append(folder)
                page_bytes += digest.size_bytes
            count += 1
        yield page


def _check_batch(count: int, sizes: Iterable[int]) -> None:
    if count > limits.BUILD_BATCH_BLOBS or sum(sizes) > limits.BUILD_BATCH_BYTES:
        raise InvalidError(
            f"a batch may hold {limits.BUILD_BATCH_BLOBS:,} blobs, "
            f"of {format_size(limits.BUILD_BATCH_BYTES)} in all",
            "split the batch, and use ByteStream for larger blobs",
        )

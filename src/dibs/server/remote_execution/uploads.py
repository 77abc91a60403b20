"""Uploads that outlast the call that began them, so that a client can resume one after a broken stream."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from dibs.model import limits
from dibs.model.errors import DibsError, InvalidError
from dibs.server.remote_execution.calls import RpcError
from dibs.server.remote_execution.protocol.google_messages import Code
from dibs.system import background

StoreChunks = Callable[[AsyncIterator[bytes]], Coroutine[Any, Any, None]]
_DROPPED = "the upload was given up, because it was idle or was begun again"


class Upload:
    """A task that stores one blob, and is fed by one call after another."""

    def __init__(self, store: StoreChunks) -> None:
        self.size_bytes = 0
        self.in_use = False
        """Whether a call is feeding the upload. A second call for the same upload begins it again."""
        self._chunks: asyncio.Queue[bytes | None] = asyncio.Queue(1)
        self._error: DibsError | None = RpcError(Code.ABORTED, _DROPPED)
        self.task = background.start("an upload", self._run(store))
        self.task.add_done_callback(self._unblock)

    async def _run(self, store: StoreChunks) -> None:
        try:
            await store(self._arriving())
            self._error = None
        except DibsError as error:
            self._error = error

    async def _arriving(self) -> AsyncIterator[bytes]:
        while True:
            try:
                async with asyncio.timeout(limits.BUILD_UPLOAD_IDLE_S):
                    chunk = await self._chunks.get()
            except TimeoutError:
                raise RpcError(Code.ABORTED, _DROPPED) from None
            if chunk is None:
                return
            yield chunk

    def _unblock(self, _: object) -> None:
        if self._chunks.full():
            self._chunks.get_nowait()

    async def _send(self, chunk: bytes | None) -> None:
        if not self.task.done():
            await self._chunks.put(chunk)
        if self.task.done() and self._error:
            raise self._error

    async def add(self, chunk: bytes) -> None:
        await self._send(chunk)
        self.size_bytes += len(chunk)

    async def finish(self) -> None:
        """Returns once the blob is stored."""
        await self._send(None)
        await asyncio.wait([self.task])
        if self._error:
            raise self._error


class UserUploads:
    """One user's unfinished uploads, by resource name. Each holds a file open, so their number is limited."""

    def __init__(self) -> None:
        self._uploads: dict[str, Upload] = {}
        self._changed = asyncio.Event()
        """It is set when an upload ends or its stream breaks, either of which lets another begin."""

    def size_of(self, name: str) -> int:
        """Returns the offset at which an upload can be resumed."""
        return upload.size_bytes if (upload := self._uploads.get(name)) and not upload.in_use else 0

    @asynccontextmanager
    async def resume(self, name: str, offset: int, store: StoreChunks) -> AsyncIterator[Upload]:
        """Gives a call the upload that it continues, or else a new one, which `store` will store."""
        upload = self._uploads.get(name)
        if upload is None or upload.in_use or not offset:
            upload = await self._begin(name, store)
        upload.in_use = True
        try:
            yield upload
        except InvalidError:
            upload.task.cancel()
            raise
        finally:
            upload.in_use = False
            self._changed.set()

    async def _begin(self, name: str, store: StoreChunks) -> Upload:
        if old := self._uploads.get(name):
            old.task.cancel()
        while len(self._uploads) >= limits.BUILD_UPLOADS:
            if broken := next((one for one in self._uploads.values() if not one.in_use), None):
                broken.task.cancel()
            self._changed.clear()
            await self._changed.wait()
        upload = self._uploads[name] = Upload(store)

        def ended(_: object) -> None:
            self._changed.set()
            if self._uploads.get(name) is upload:
                del self._uploads[name]

        upload.task.add_done_callback(ended)
        return upload

    def close(self) -> None:
        for upload in self._uploads.values():
            upload.task.cancel()

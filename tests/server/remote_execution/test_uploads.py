"""The limits on unfinished uploads, with no server."""

import asyncio

import pytest

from dibs.model import limits
from dibs.server.remote_execution.calls import RpcError
from dibs.server.remote_execution.uploads import UserUploads


async def discard(chunks):
    async for _ in chunks:
        pass


async def begin(uploads, name):
    async with uploads.resume(name, 0, discard) as upload:
        await upload.add(b"part")
    return upload


def test_an_upload_waits_for_one_in_use_and_displaces_a_broken_one(monkeypatch):
    monkeypatch.setattr(limits, "BUILD_UPLOADS", 1)

    async def main():
        uploads = UserUploads()
        await begin(uploads, "broken")
        assert uploads.size_of("broken") == 4
        async with uploads.resume("in use", 0, discard) as upload:
            assert uploads.size_of("broken") == 0
            waiting = asyncio.create_task(begin(uploads, "waiting"))
            await upload.add(b"a")
            await upload.add(b"b")
            assert not waiting.done()
            await upload.finish()
        await waiting

    asyncio.run(main())


def test_an_upload_that_waits_displaces_one_that_breaks_later(monkeypatch):
    monkeypatch.setattr(limits, "BUILD_UPLOADS", 1)

    async def main():
        uploads = UserUploads()
        async with uploads.resume("breaks", 0, discard):
            waiting = asyncio.create_task(begin(uploads, "waiting"))
            await asyncio.sleep(0)
        await asyncio.wait_for(waiting, 10)

    asyncio.run(main())


def test_an_idle_upload_is_given_up(monkeypatch):
    monkeypatch.setattr(limits, "BUILD_UPLOAD_IDLE_S", 0.01)

    async def main():
        uploads = UserUploads()
        upload = await begin(uploads, "idle")
        await upload.task
        with pytest.raises(RpcError, match="given up"):
            await upload.add(b"more")
        assert uploads.size_of("idle") == 0

    asyncio.run(main())

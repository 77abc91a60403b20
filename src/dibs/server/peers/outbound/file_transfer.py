"""Moves trees of files between this site's store and a peer's, in constant memory."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from hashlib import sha256
from itertools import islice

from dibs.client.http import requests
from dibs.model import file_trees, limits
from dibs.model.errors import InvalidError
from dibs.model.file_trees import Entry, StoppedError
from dibs.server.files.store import FileStore
from dibs.server.peers.outbound.connection import PeerConnection, in_thread

_OFFERED_AT_A_TIME = 20_000


async def send(
    connection: PeerConnection, files: FileStore, entries: list[Entry], wanted: Callable[[], bool]
) -> str:
    """Uploads files to a peer, and returns their tree's digest. Raises StoppedError once not `wanted`."""
    loop, listing = asyncio.get_running_loop(), file_trees.encode(entries)
    tree = sha256(listing).hexdigest()
    sizes = {entry.digest: entry.size for entry in entries if entry.digest} | {tree: len(listing)}

    async def next_block(blocks: AsyncIterator[bytes]) -> bytes | None:
        if not wanted():
            raise StoppedError
        return await anext(blocks, None)

    def read(digest: str) -> Iterator[bytes]:
        blocks = files.read(digest)
        while (block := asyncio.run_coroutine_threadsafe(next_block(blocks), loop).result()) is not None:
            yield block

    def upload() -> None:
        offered = iter(sizes)
        while batch := {digest: sizes[digest] for digest in islice(offered, _OFFERED_AT_A_TIME)}:
            missing = set(connection.api.call(requests.missing_files(batch)))
            for digest in [digest for digest in batch if digest in missing]:
                content = [listing] if digest == tree else read(digest)
                connection.api.call(requests.upload_file(digest, sizes[digest], content))

    await in_thread(upload)
    return tree


async def fetch(connection: PeerConnection, files: FileStore, user: str, tree: str) -> None:
    """Downloads a tree and its files from a peer, and stores them as the files of `user`."""
    listing = b"".join([block async for block in _download(connection, tree, limits.TREE_BYTES, exact=False)])
    sizes = {entry.digest: entry.size for entry in file_trees.decode(listing) if entry.digest} | {
        tree: len(listing)
    }
    for digest in await files.missing(user, sizes):
        await files.put(user, digest, sizes[digest], _download(connection, digest, sizes[digest], exact=True))


async def _download(connection: PeerConnection, digest: str, size: int, exact: bool) -> AsyncIterator[bytes]:
    blocks, hasher = connection.api.download(requests.download_file(digest)), sha256()
    while size >= 0 and (block := await in_thread(partial(next, blocks, b""))):
        size -= len(block)
        hasher.update(block)
        yield block
    if hasher.hexdigest() != digest or (exact and size):
        raise InvalidError(f"a file from {connection.name} is damaged")

"""The file store as a build tool sees it: blobs that are named by hash and size, and belong to users."""

import re
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from hashlib import sha256
from itertools import islice
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from dibs.model import limits
from dibs.model.errors import InvalidError, NotFoundError
from dibs.model.text.escaping import plural, quote_short
from dibs.model.text.units import format_size
from dibs.server.engine.pacing import Pacer, paced, split
from dibs.server.files.store import FileStore
from dibs.server.remote_execution.calls import RpcError
from dibs.server.remote_execution.protocol import decoding
from dibs.server.remote_execution.protocol.google_messages import Code, PreconditionFailure, Violation
from dibs.server.remote_execution.protocol.messages import BlobDigest, Directory

M = TypeVar("M", bound=Message)
BlobKey = tuple[str, int]
"""A blob's hash and size. Many of these cost the garbage collector far less than as many messages would."""

EMPTY = sha256().hexdigest()
"""The hash of the empty blob, which every user has without uploading it."""
_HASH = re.compile(r"[0-9a-f]{64}")
_KEYS_AT_A_TIME = 250
_MISSING_NAMED = 40
"""An error travels in a header, which clients limit to 8 KiB."""


def digest_of(content: bytes) -> BlobDigest:
    return BlobDigest(hash=sha256(content).hexdigest(), size_bytes=len(content))


def key_of(digest: BlobDigest) -> BlobKey:
    return digest.hash, digest.size_bytes


def name_of(digest: BlobDigest) -> str:
    return f"blobs/{digest.hash}/{digest.size_bytes}"


def check_digest(digest: BlobDigest) -> None:
    _check(digest.hash, digest.size_bytes)


def _check(hash: str, size_bytes: int) -> None:
    if not _HASH.fullmatch(hash):
        raise InvalidError(
            f"{quote_short(hash)} is not a SHA-256 hash", "write 64 hexadecimal digits in lower case"
        )
    if size_bytes < 0:
        raise InvalidError(f"the size of the blob {hash} is negative")


def check_content(digest: BlobDigest, content: bytes) -> None:
    if (actual := digest_of(content)) != digest:
        raise InvalidError(f"the content that was sent as {name_of(digest)} is {name_of(actual)}")


def not_found(digest: BlobDigest) -> NotFoundError:
    return NotFoundError(f"the file store lacks {name_of(digest)}")


def missing_blobs(digests: Sequence[BlobDigest]) -> RpcError:
    """Returns the error that makes a client upload its blobs and ask again."""
    names = list(map(name_of, digests[:_MISSING_NAMED]))
    violations = [Violation(type="MISSING", subject=name) for name in names]
    return RpcError(
        Code.FAILED_PRECONDITION,
        f"the file store lacks {plural(len(digests), 'blob')}, such as {names[0]}",
        [PreconditionFailure(violations=violations)],
    )


async def not_held(held: Mapping[BlobKey, bool]) -> list[BlobDigest]:
    lacking = [key for key, is_held in held.items() if not is_held]
    return [BlobDigest(hash=hash, size_bytes=size) async for hash, size in paced(lacking)] if lacking else []


class BlobStore:
    """Finds, reads and writes blobs for a user. Knowing a digest gives no access to another user's blob."""

    def __init__(self, files: FileStore) -> None:
        self.files = files

    async def held(self, user: str, keys: Iterable[BlobKey]) -> dict[BlobKey, bool]:
        """Returns whether the user has each of the blobs, and marks those that they have as just used."""
        found: dict[BlobKey, bool] = {}
        pacer, rest = Pacer(), iter(keys)
        while batch := list(islice(rest, _KEYS_AT_A_TIME)):
            for key in batch:
                _check(*key)
            sizes = self.files.held_for_builds(user, [hash for hash, _ in batch])
            if (EMPTY, 0) in batch and EMPTY not in sizes:
                await self.write(user, b"")  # Workers download it like any other file.
                sizes[EMPTY] = 0
            found.update((key, sizes.get(key[0]) == key[1]) for key in batch)
            await pacer.pause_if_due()
        return found

    async def missing(self, user: str, digests: Iterable[BlobDigest]) -> list[BlobDigest]:
        """Returns the blobs that the user must upload, each once."""
        return await not_held(await self.held(user, map(key_of, digests)))

    async def read_many(self, user: str, digests: Iterable[BlobDigest]) -> dict[str, bytes]:
        """Returns the content of the blobs by hash, without those that are missing."""
        sizes = dict(key for key, held in (await self.held(user, map(key_of, digests))).items() if held)
        if (total := sum(sizes.values())) > limits.BUILD_READ_BYTES:
            raise InvalidError(
                f"the server would have to decode {format_size(total)} of messages at once, "
                f"and the most is {format_size(limits.BUILD_READ_BYTES)}"
            )
        return await self.files.read_all(list(sizes))

    async def read(self, user: str, digest: BlobDigest) -> bytes:
        if (content := (await self.read_many(user, [digest])).get(digest.hash)) is None:
            raise not_found(digest)
        return content

    async def decode(self, user: str, digest: BlobDigest, kind: type[M]) -> M:
        return await decoded(digest, await self.read(user, digest), kind)

    async def write(self, user: str, *contents: bytes) -> list[BlobDigest]:
        digests = [digest_of(content) async for content in paced(contents)]
        by_hash = {digest.hash: content for digest, content in zip(digests, contents, strict=True)}
        await self.files.put_all(user, by_hash, for_builds=True)
        return digests

    async def walk(self, user: str, root: BlobDigest) -> AsyncIterator[tuple[BlobDigest, Directory | None]]:
        """Yields a folder and each distinct folder below it, level by level. A missing one is None."""
        level, seen = [root], {root.hash}
        while level:
            below = []
            for digests in split(level, 100):
                contents = await self.read_many(user, digests)
                for digest in digests:
                    if digest.hash not in contents:
                        yield digest, None
                        continue
                    yield digest, (folder := await decoded(digest, contents[digest.hash], Directory))
                    async for child in paced(folder.directories):
                        if child.digest.hash not in seen:
                            seen.add(child.digest.hash)
                            below.append(child.digest)
            level = below


async def decoded(digest: BlobDigest, content: bytes, kind: type[M]) -> M:
    if len(content) > limits.BUILD_MESSAGE_BYTES:
        most = format_size(limits.BUILD_MESSAGE_BYTES)
        raise InvalidError(f"the {kind.__name__} in {name_of(digest)} is larger than {most}")
    try:
        return await decoding.decode(kind, content)
    except DecodeError:
        raise InvalidError(f"{name_of(digest)} does not hold a message of the type {kind.__name__}") from None

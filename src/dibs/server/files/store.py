"""The site's file store, which accepts files, verifies them when they are read, and evicts old ones."""

import asyncio
import heapq
import logging
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import lru_cache, partial
from hashlib import sha256
from itertools import takewhile
from typing import TYPE_CHECKING

from dibs.blobs.folder import Folder
from dibs.core.events import Joined, Reported
from dibs.model import file_trees, limits
from dibs.model.errors import BusyError, DibsError, InvalidError, NotFoundError, StoreError
from dibs.model.file_trees import Entry
from dibs.model.protocol.worker_messages import Report
from dibs.model.text.units import MINUTE, format_size
from dibs.server.engine.commit_loop import Commit, CommitLoop
from dibs.server.engine.pacing import paced, split
from dibs.server.files.recent import RecentFiles
from dibs.server.files.write_groups import GroupWriter
from dibs.system import clock
from dibs.system.home import Home
from dibs.system.tree_io import BLOCK_BYTES

if TYPE_CHECKING:
    from dibs.blobs.s3 import S3

log = logging.getLogger(__name__)

_PIN_MS = 15 * MINUTE
"""A file that no job uses yet is kept for this long after its sender's last request."""
_USE_PRECISION_MS = MINUTE
"""A build's use of a file is written down only if the last use on record is older than this."""
_NOTE_EVERY_S = 1.0
_FILES_IN_A_STEP = 1000
_MISSING = NotFoundError("a stored file is damaged, or has been removed")


def backend(home: Home, location: str | None) -> "Folder | S3":
    if not (location or "").startswith("s3://"):
        return Folder(location or home.files)
    try:
        from dibs.blobs.s3 import S3
    except ImportError:
        raise InvalidError("S3 needs the s3 extra", "install dibs with it: pip install '.[s3]'") from None
    try:
        return S3(location or "", Folder(home.files, durable=False))
    except OSError as error:
        raise StoreError(f"cannot use the file store {location}: {error.strerror}") from None


def _check_sent(actual: str, claimed: str) -> None:
    if actual != claimed:
        raise InvalidError("a file changed while it was being sent", "send it again")


class FileStore:
    """Stores files by their SHA-256 digest, within the limit `file_store_size`.

    A *tree* is a stored list of files. A file is not evicted while a live job's tree names it, or while it is
    *pinned*, as it is between its upload and the commit of the job or result that uses it. The files of
    builds belong to no job, and stay until they are the least recently used.
    """

    def __init__(self, commit_loop: CommitLoop, blobs: "Folder | S3") -> None:
        self._commit_loop = commit_loop
        commit_loop.subscribe(self._on_commit)
        self._blobs = blobs
        self._file_table = commit_loop.store.files
        self.used_bytes = self._file_table.total_bytes()
        self._arriving_bytes = 0
        self._pins: dict[str, tuple[int, set[str]]] = {}
        self._recorded: set[str] = set()
        """The output trees that are in the database, and whose files can therefore be unpinned."""
        self._verified: dict[str, object] = {}
        """The large files that have passed verification, each with its `_stamp` at that time."""
        self._unnoted: set[str] = set()
        """The files whose use by a build has yet to be written to the database."""
        self._recent = RecentFiles()
        self._writers: dict[tuple[str, bool], GroupWriter] = {}
        self._delete_lock, self._freeing_lock = asyncio.Lock(), asyncio.Lock()
        self.tree = lru_cache(32)(self._tree)
        """Returns the entries of a tree, from a cache if possible. It blocks, so call it in a thread."""
        blobs.clear_incoming()

    @property
    def limit_bytes(self) -> int:
        return self._commit_loop.settings.file_store_bytes

    def _pin(self, owner: str, digests: Iterable[str]) -> None:
        if any(until < clock.steady() for until, _ in self._pins.values()):
            self._pins = {user: pins for user, pins in self._pins.items() if pins[0] >= clock.steady()}
            self._recorded = self._recorded if self._pins else set()
        pinned = self._pins.get(owner, (0, set()))[1]
        pinned.update(digests)
        self._pins[owner] = clock.steady() + _PIN_MS, pinned

    def unpin(self, digests: Iterable[str]) -> None:
        """Drops the pins of files that a job refers to, since the job keeps them from eviction."""
        digests = set(digests)
        for _, pinned in self._pins.values():
            pinned -= digests

    def _on_commit(self, commit: Commit) -> None:
        for event in commit.worker_events if self._pins else ():
            if isinstance(event, Joined | Reported):
                self.note_recorded(event.report)

    def note_recorded(self, report: Report) -> None:
        """Notes that the outputs of a report's results are in the database, and so need no pin."""
        if self._pins:
            self._recorded.update(filter(None, (result.outcome.outputs for result in report.results)))

    async def missing(self, owner: str, sizes: Mapping[str, int]) -> list[str]:
        """Returns the digests that the owner must still upload, after freeing space for them."""
        self._pin(owner, sizes)
        try:
            held = [
                digest for digest in self._file_table.sizes(list(sizes), owner) if self._blobs.has(digest)
            ]
            if held:
                await self._commit_loop.transact(
                    lambda: self._file_table.use(held, owner, self._commit_loop.now)
                )
            stored = self._file_table.sizes(list(sizes))
            await self._free_space(sum(size for digest, size in sizes.items() if digest not in stored))
        except DibsError:
            self.unpin(sizes)
            raise
        return sorted(sizes.keys() - set(held))

    def held_for_builds(self, owner: str, digests: Sequence[str]) -> dict[str, int]:
        """Returns the sizes of those files that the owner has, and notes that a build has used them.

        A build's files are not pinned, since a build tool sends again what has been evicted.
        """
        held, stale_before = {}, clock.now() - _USE_PRECISION_MS
        for file in self._file_table.owned(digests, owner):
            if self._blobs.has(file.digest):
                held[file.digest] = file.size
                if file.used_at < stale_before or not file.for_builds:
                    self._unnoted.add(file.digest)
        return held

    async def keep_noting_use(self) -> None:
        """Writes down which files builds have used. Doing so later spares each lookup a commit."""
        while True:
            await asyncio.sleep(_NOTE_EVERY_S)
            await self._note_use()

    async def _note_use(self) -> None:
        with suppress(DibsError):  # A full disk must not keep files from being deleted.
            for digests in split(list(self._unnoted), _FILES_IN_A_STEP):
                await self._commit_loop.transact(
                    partial(self._file_table.use_for_builds, digests, clock.now())
                )
                self._unnoted.difference_update(digests)

    async def put(
        self, owner: str, digest: str, size: int, chunks: AsyncIterator[bytes], for_builds: bool = False
    ) -> None:
        if size <= BLOCK_BYTES:
            content = b"".join([chunk async for chunk in chunks])
            _check_sent(sha256(content).hexdigest(), digest)
            await self.put_all(owner, {digest: content}, for_builds)
            return
        async with self._receiving(owner, {digest: size}, for_builds):
            with self._blobs.incoming() as incoming:
                buffer = bytearray()
                async for chunk in chunks:
                    buffer += chunk
                    if len(buffer) >= BLOCK_BYTES:
                        await asyncio.to_thread(incoming.write, bytes(buffer))
                        buffer.clear()
                incoming.write(bytes(buffer))
                _check_sent(await asyncio.to_thread(incoming.finish, durable=True), digest)
                await self._pin_for_writing(owner, [digest])
                await asyncio.to_thread(self._blobs.put, digest, incoming)

    async def put_all(self, owner: str, contents: Mapping[str, bytes], for_builds: bool = False) -> None:
        """Stores small files, whose digests the caller has checked."""
        if (kind := (owner, for_builds)) not in self._writers:
            self._writers[kind] = GroupWriter(partial(self._put_group, *kind))
        await self._writers[kind].write(contents)

    async def _put_group(self, owner: str, for_builds: bool, contents: Mapping[str, bytes]) -> None:
        async with self._receiving(
            owner, {one: len(content) for one, content in contents.items()}, for_builds
        ):
            await self._pin_for_writing(owner, list(contents))
            await asyncio.to_thread(self._blobs.put_all, contents)
        for digest, content in contents.items() if for_builds else ():
            self._recent.add(digest, content)

    @asynccontextmanager
    async def _receiving(self, owner: str, sizes: Mapping[str, int], for_builds: bool) -> AsyncIterator[None]:
        """Frees space for files, and records them once the block has written them."""
        digests, commit_loop = list(sizes), self._commit_loop

        def new_bytes() -> int:
            stored = self._file_table.sizes(digests)
            return sum(size for digest, size in sizes.items() if digest not in stored)

        def record() -> None:
            self.used_bytes += new_bytes()
            for digest, size in sizes.items():
                self._file_table.add(digest, size, commit_loop.now)
            self._file_table.use(digests, owner, commit_loop.now)
            if for_builds:
                self._file_table.use_for_builds(digests, commit_loop.now)
                self.unpin(digests)

        self._pin(owner, digests)
        await self._free_space(new_bytes())
        self._arriving_bytes += sum(sizes.values())
        try:
            yield
        except OSError as error:
            log.error("cannot write to the file store: %s", error.strerror)
            raise StoreError(f"cannot write to the file store: {error.strerror}") from None
        finally:
            self._arriving_bytes -= sum(sizes.values())
        await commit_loop.transact(record)

    async def _pin_for_writing(self, owner: str, digests: list[str]) -> None:
        self._pin(owner, digests)
        async with self._delete_lock:
            pass  # Wait for any eviction that began before the pin, which may be deleting these files.

    async def read_all(self, digests: Sequence[str]) -> dict[str, bytes]:
        """Returns the content of files that fit in memory, without those that are missing or damaged."""
        found = {
            one: content async for one in paced(digests) if (content := self._recent.get(one)) is not None
        }

        def read(digests: list[str]) -> list[str]:
            for digest in digests:
                with suppress(FileNotFoundError):
                    if sha256(content := b"".join(self._blobs.read(digest))).hexdigest() == digest:
                        found[digest] = content
            return [digest for digest in digests if digest not in found]

        if unread := [digest for digest in digests if digest not in found]:
            try:
                await self._drop_damaged(await asyncio.to_thread(read, unread))
            except OSError as error:
                raise StoreError(f"cannot read the file store: {error.strerror}") from None
        return found

    async def read(self, digest: str) -> AsyncGenerator[bytes, None]:
        """Yields a file's blocks, and withholds the last one unless the digest matches.

        A damaged file is deleted, so that it will be uploaded again.
        """
        if (content := self._recent.get(digest)) is not None:
            yield content
            return
        reader, hasher = self._blobs.read(digest), sha256()

        def step() -> bytes | None:
            hasher.update((block := next(reader, None)) or b"")
            return block

        try:
            last, block = await asyncio.to_thread(lambda: (step() or b"", step()))
            while block is not None:
                yield last
                last, block = block, await asyncio.to_thread(step)
        except FileNotFoundError:
            hasher.update(b"missing")
        except OSError as error:
            raise StoreError(f"cannot read the file store: {error.strerror}") from None
        if hasher.hexdigest() != digest:
            await self._drop_damaged([digest])
            raise _MISSING
        yield last

    def _tree(self, digest: str) -> list[Entry]:
        data = bytearray()
        try:
            for block in self._blobs.read(digest):
                data += block
                if len(data) > limits.TREE_BYTES:
                    raise InvalidError("the list of files is too large", "pack them into an archive")
        except FileNotFoundError:
            raise _MISSING from None
        except OSError as error:
            raise StoreError(f"cannot read the file store: {error.strerror}") from None
        if sha256(data).hexdigest() != digest:
            self._blobs.delete(digest)
            raise _MISSING
        return file_trees.decode(bytes(data))

    async def contents(self, digests: Iterable[str]) -> set[str]:
        """Returns the digests of the trees and of the files in them. A missing tree adds no files."""

        def read(digests: list[str]) -> set[str]:
            found = set(digests)
            for digest in digests:
                with suppress(InvalidError):
                    found.update(entry.digest for entry in self.tree(digest) if entry.digest)
            return found

        return await asyncio.to_thread(read, list(digests))

    async def whole(self, tree: str) -> list[str] | None:
        """Returns the digests of a tree and its files, or None if any of them is missing."""
        try:
            entries = await asyncio.to_thread(self.tree, tree)
        except InvalidError:
            return None
        digests = list({tree, *(entry.digest for entry in entries if entry.digest)})
        held = self._file_table.sizes(digests)
        return digests if all(digest in held and self._blobs.has(digest) for digest in digests) else None

    async def sound(self, tree: str) -> list[str] | None:
        """Returns the digests of a tree and its files, or None if any of them is missing or damaged.

        Unlike `whole`, this method reads each file, except a large one that has not changed since it was last
        verified.
        """
        digests = await self.whole(tree)
        try:
            for digest, size in self._file_table.sizes(digests or []).items():
                if self._verified.get(digest) != (stamp := self._stamp(digest)):
                    async for _ in self.read(digest):
                        pass
                    if size >= BLOCK_BYTES:
                        self._verified[digest] = stamp
        except (NotFoundError, OSError):
            return None
        return digests

    def _stamp(self, digest: str) -> object:
        if not isinstance(self._blobs, Folder):
            return True  # S3 protects its objects with checksums of its own.
        status = os.stat(self._blobs.path(digest))
        return status.st_size, status.st_ctime_ns

    async def _free_space(self, size: int) -> None:
        if not (size and self.used_bytes + self._arriving_bytes + size > self.limit_bytes):
            return
        async with self._freeing_lock:  # One eviction usually frees enough for the uploads behind it too.
            excess = self.used_bytes + self._arriving_bytes + size - self.limit_bytes
            if 0 < excess <= self.used_bytes:
                await self._evict(excess, live_only=True)
            if (free := self.limit_bytes - self.used_bytes - self._arriving_bytes) < size:
                raise BusyError(
                    f"the file store is full: that needs {format_size(size)}, and live jobs leave "
                    f"{format_size(max(0, free))} of its {format_size(self.limit_bytes)}",
                    "wait for them, or raise file_store_size",
                )

    async def collect(self) -> None:
        """Deletes the files that no job, live or ended, refers to, and that no build has used of late."""
        await self._evict(None, live_only=False)

    async def _evict(self, excess: int | None, live_only: bool) -> None:
        """Deletes the oldest unneeded files to free `excess` bytes, or every unneeded file if that is None.

        Nothing is deleted if the unneeded files would not free enough.
        """
        await self._note_use()
        async with self._delete_lock:
            recorded, self._recorded = self._recorded, set()
            self.unpin(await self.contents(recorded))
            self._pins = {owner: pins for owner, pins in self._pins.items() if pins[0] > clock.steady()}
            # An ended action keeps its files only until its client has had time to take the result. Reading
            # the trees of a whole day's actions would hold up every upload for minutes.
            trees = partial(self._file_table.trees, live_only, clock.now() - _PIN_MS)
            needed = await self.contents(known := trees())

            def is_unneeded(digest: str) -> bool:
                return not any(
                    digest in kept for kept in (needed, *(pins for _, pins in self._pins.values()))
                )

            def forget(digests: list[str]) -> list[str] | None:
                if not trees() <= known:
                    return None  # A job has been submitted since the trees were read.
                return self._forget(list(filter(is_unneeded, digests)))

            for digests in split(await self._choose(excess, is_unneeded), _FILES_IN_A_STEP):
                while (forgotten := await self._commit_loop.transact(partial(forget, digests))) is None:
                    needed |= await self.contents(fresh := trees() - known)
                    known |= fresh
                await asyncio.to_thread(self._delete_blobs, forgotten)

    async def _choose(self, excess: int | None, is_unneeded: Callable[[str], bool]) -> list[str]:
        of_jobs, of_builds = self._file_table.oldest_first(False), self._file_table.oldest_first(True)
        if excess is None:
            expired_before = clock.now() - limits.BUILD_FILES_KEPT_MS
            of_builds = takewhile(lambda file: file.used_at < expired_before, of_builds)
        chosen, freed = [], 0
        async for file in paced(heapq.merge(of_jobs, of_builds)):
            if excess is not None and freed >= excess + self.limit_bytes // 50:
                break
            if is_unneeded(file.digest):
                chosen.append(file.digest)
                freed += file.size
        return chosen if freed >= (excess or 0) else []

    def _forget(self, digests: list[str]) -> list[str]:
        self.used_bytes -= sum(self._file_table.sizes(digests).values())
        self._file_table.remove(digests)
        for digest in digests:
            self._verified.pop(digest, None)
            self._recent.drop(digest)
        return digests

    async def _drop_damaged(self, digests: list[str]) -> None:
        for digest in digests:
            log.error("the stored file %s is damaged or missing, and is dropped", digest)
            async with self._delete_lock:
                forgotten = await self._commit_loop.transact(partial(self._forget, [digest]))
                await asyncio.to_thread(self._delete_blobs, forgotten)

    def _delete_blobs(self, digests: Sequence[str]) -> None:
        for digest in digests:
            try:
                self._blobs.delete(digest)
            except OSError as error:
                log.warning("cannot delete the stored file %s: %s", digest, error.strerror)

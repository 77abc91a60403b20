"""The routes that upload and download files, and list jobs' outputs."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from hashlib import sha256
from typing import Annotated, Any

from litestar import Request, get, post, put
from litestar.params import Parameter
from litestar.response import Stream
from msgspec import Meta, Struct

from dibs.model import file_trees, limits
from dibs.model.access.roles import Role
from dibs.model.errors import DibsError, InvalidError, NotAllowedError, NotFoundError
from dibs.model.file_trees import Entry
from dibs.model.text.units import format_size
from dibs.server.api import auth
from dibs.server.api.ids import resolve, task_id
from dibs.server.api.schemas import Count
from dibs.server.peers.inbound.bookings import has_booking
from dibs.server.process.state import RequestContext


class Offered(Struct, forbid_unknown_fields=True):
    sizes: dict[str, Annotated[int, Meta(ge=0, le=2**60)]]
    """The size in bytes of each file, by its SHA-256 digest."""


class SmallFiles(Struct, forbid_unknown_fields=True):
    contents: Annotated[list[bytes], Meta(max_length=limits.SMALL_FILES)]
    """The content of each file, in Base64."""


class WantedFiles(Struct, forbid_unknown_fields=True):
    digests: Annotated[list[str], Meta(max_length=limits.BATCH_DOWNLOAD_FILES)]


class Outputs(Struct):
    task: str
    entries: list[Entry]


def _is_worker(context: RequestContext) -> bool:
    """Returns True if the caller is a worker. Refuses a join token, which is not a worker's credential."""
    if context.token and context.token.role is Role.WORKER and not context.token.worker:
        raise NotAllowedError("this needs a worker's own credential")
    return context.token is not None and context.token.role is Role.WORKER


def _owner(context: RequestContext, job: int | None) -> str:
    """Returns the user who owns the files in a request, and checks that the caller may act for them.

    A worker sends files on behalf of a job's user. A peer may send its own files, while it has a booking
    here.
    """
    token = context.token
    if (
        token
        and token.role is Role.PEER
        and (job is not None or not has_booking(context.commit_loop, token.id))
    ):
        raise NotAllowedError("a peer may send only its own files, and only while it has a booking here")
    if job is None and not _is_worker(context):
        return context.caller.user
    if (entry := context.commit_loop.store.queries.job(job or 0)) is None:
        raise NotFoundError(f"there is no job {job}")
    if not _is_worker(context):
        context.check_own(f"job {job}", entry.user)
    return entry.user


def _readable(context: RequestContext, digests: list[str]) -> dict[str, int]:
    """Returns the sizes of those stored files that the caller may download."""
    for digest in digests:
        file_trees.check_digest(digest)
    owner = None if _is_worker(context) or context.caller.admin else context.caller.user
    return context.commit_loop.store.files.sizes(digests, owner)


Job = Annotated[int | None, Parameter(ge=0, le=2**62)]


@post("/files/missing", status_code=200)
async def missing(context: RequestContext, data: Offered, job: Job = None) -> list[str]:
    """List which of these files must be uploaded.

    The server also frees enough space in the file store for them.
    """
    for digest in data.sizes:
        file_trees.check_digest(digest)
    return await context.leader.files.missing(_owner(context, job), data.sizes)


@post("/files/small", status_code=200, request_max_body_size=2 * limits.SMALL_FILES_BYTES)
async def upload_small(context: RequestContext, data: SmallFiles, job: Job = None) -> Count:
    """Upload the small outputs of a build's action in one request.

    Each is stored under its SHA-256 digest, and is on disk before the response is sent.
    """
    contents = {sha256(content).hexdigest(): content for content in data.contents}
    await context.leader.files.put_all(_owner(context, job), contents, for_builds=True)
    return Count(len(contents))


@put("/files/{digest:str}", request_max_body_size=None)
async def upload(
    context: RequestContext, request: Request[Any, Any, Any], digest: str, job: Job = None
) -> Count:
    """Upload a file.

    The body is stored under its SHA-256 digest, which the server checks. The file is on disk before the
    response is sent.
    """
    file_trees.check_digest(digest)
    if (size := request.content_length) is None:
        raise InvalidError("a file needs a Content-Length")
    await context.leader.files.put(_owner(context, job), digest, size, request.stream())
    return Count(size)


@get("/files/{digest:str}", media_type="application/octet-stream")
async def download(context: RequestContext, digest: str) -> Stream:
    """Download one of your files.

    If the stored file turns out to be damaged, the response ends early. So check the digest of what you
    receive.
    """
    if not _readable(context, [digest]):
        raise NotFoundError("a stored file is damaged, or has been removed")
    first = await anext(blocks := context.leader.files.read(digest))

    async def content() -> AsyncIterator[bytes]:
        yield first
        with suppress(DibsError):
            async for block in blocks:
                yield block

    return Stream(content())


@post("/files/download", status_code=200)
async def download_several(context: RequestContext, data: WantedFiles) -> list[bytes]:
    """Download several of your small files in one request.

    The answer lists their contents in Base64, in no order. A file that is missing or damaged is left out.
    """
    sizes = _readable(context, data.digests)
    if sum(sizes.values()) > limits.BATCH_DOWNLOAD_BYTES:
        most = format_size(limits.BATCH_DOWNLOAD_BYTES)
        raise InvalidError(f"those files have more than {most} in all", "download them one by one")
    return list((await context.leader.files.read_all(list(sizes))).values())


@get("/jobs/{id:str}/outputs")
async def outputs(context: RequestContext, id: str) -> list[Outputs]:
    """List the output files of a job's tasks.

    Download each file from `/v1/files/{digest}`.
    """
    commit_loop, files = context.commit_loop, context.leader.files
    target = resolve(commit_loop.store, id)
    owner, found = _owner(context, target.job), []
    for position, tree in commit_loop.store.queries.outputs(target.job, target.position):
        task = task_id(commit_loop.store, target.job, position)
        if (digests := await files.whole(tree)) is None:
            raise DibsError(
                f"the outputs of {task} are no longer in the file store",
                "they were damaged, or were evicted to free space for newer files",
            )
        # The task reused another user's run, so give this user access to the files too.
        if len(commit_loop.store.files.sizes(digests, owner)) < len(digests):
            await commit_loop.transact(partial(commit_loop.store.files.use, digests, owner, commit_loop.now))
        found.append(Outputs(task, await asyncio.to_thread(files.tree, tree)))
    return found


routers = [
    auth.routes("files", auth.ALL_BUT_JOBS, [missing, upload, download, download_several]),
    auth.routes("files", (Role.WORKER, Role.ADMIN), [upload_small]),
    auth.routes("files", auth.USERS_AND_ADMINS, [outputs]),
]

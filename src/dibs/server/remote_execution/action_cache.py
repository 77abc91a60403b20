"""The ActionCache service, which remembers the result of each action.

A result belongs to one user. Under `share_cache`, a result that the site's own workers made also serves the
others. A result that a client uploaded never does, since a client can claim any result for any action.
"""

from functools import partial
from itertools import chain

from dibs.model import limits
from dibs.model.errors import InvalidError, NotFoundError
from dibs.model.text.units import format_size
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.engine.pacing import paced, split
from dibs.server.remote_execution.blob_store import (
    BlobKey,
    BlobStore,
    check_digest,
    key_of,
    missing_blobs,
    not_held,
)
from dibs.server.remote_execution.calls import Handlers, RpcCall
from dibs.server.remote_execution.protocol import decoding, methods
from dibs.server.remote_execution.protocol.messages import (
    ActionResult,
    BlobDigest,
    Directory,
    GetActionResultRequest,
    Tree,
    UpdateActionResultRequest,
)

_GRANTS_AT_A_TIME = 1000


class ActionCache:
    """Keeps results in the database, each for as long as the file store keeps the blob of its action."""

    def __init__(self, commit_loop: CommitLoop, blobs: BlobStore) -> None:
        self._commit_loop = commit_loop
        self._blobs = blobs

    def handlers(self) -> Handlers:
        return {
            methods.GET_ACTION_RESULT: self._get_result,
            methods.UPDATE_ACTION_RESULT: self._update_result,
        }

    async def get(self, user: str, action: BlobDigest) -> ActionResult | None:
        """Returns a result whose blobs are all stored, and which the user can then download."""
        check_digest(action)
        commit_loop = self._commit_loop
        for owner, encoded in commit_loop.store.files.results(
            action.hash, user, commit_loop.settings.share_cache
        ):
            result = await decoding.decode(ActionResult, encoded)
            if await self.share(result, owner, user, action):
                return result
        return None

    async def share(self, result: ActionResult, owner: str, user: str, *others: BlobDigest) -> bool:
        """Gives a user the blobs of a result. Returns False if its owner lacks one of them or of `others`."""
        keys = await self._blobs_of(owner, result)
        if not all((await self._blobs.held(owner, [*map(key_of, others), *keys])).values()):
            return False
        if user != owner:
            commit_loop, table = self._commit_loop, self._commit_loop.store.files
            lacking = [hash for (hash, _), held in (await self._blobs.held(user, keys)).items() if not held]
            for hashes in split(lacking, _GRANTS_AT_A_TIME):
                await commit_loop.transact(partial(table.use, hashes, user, commit_loop.now))
        return True

    async def put(self, user: str, action: BlobDigest, result: ActionResult, shared: bool) -> None:
        """Stores a result, unless the user lacks its blobs or that of the action."""
        encoded = result.SerializeToString()
        if len(encoded) > limits.ACTION_RESULT_BYTES or len(result.output_files) > limits.BUILD_BATCH_BLOBS:
            raise InvalidError(
                f"the action's result is larger than {format_size(limits.ACTION_RESULT_BYTES)}, "
                f"or has over {limits.BUILD_BATCH_BLOBS:,} files",
                "declare a folder as the output, in place of the files in it",
            )
        keys = [key_of(action), *await self._blobs_of(user, result)]
        if lacking := await not_held(await self._blobs.held(user, keys)):
            raise missing_blobs(lacking)
        commit_loop = self._commit_loop
        shared = shared and commit_loop.settings.share_cache
        await commit_loop.transact(
            partial(commit_loop.store.files.put_result, action.hash, user, shared, encoded)
        )

    async def _blobs_of(self, owner: str, result: ActionResult) -> set[BlobKey]:
        """Returns the blobs that a result refers to. Of a missing folder, it has only the folder's own."""
        keys = {key_of(file.digest) for file in result.output_files}
        for name in ("stdout_digest", "stderr_digest"):
            if result.HasField(name):
                keys.add(key_of(getattr(result, name)))
        if not result.output_directories:
            return keys

        async def add_files(folder: Directory) -> None:
            async for file in paced(folder.files):
                keys.add(key_of(file.digest))

        # A small result can name one large folder thousands of times.
        distinct = {
            (key_of(one.tree_digest), key_of(one.root_directory_digest)): one
            async for one in paced(result.output_directories)
        }
        async for output in paced(distinct.values()):
            if output.HasField("root_directory_digest"):
                async for digest, folder in self._blobs.walk(owner, output.root_directory_digest):
                    keys.add(key_of(digest))
                    await add_files(folder or Directory())
            if output.HasField("tree_digest") or not output.HasField("root_directory_digest"):
                keys.add(key_of(output.tree_digest))
                try:
                    tree = await self._blobs.decode(owner, output.tree_digest, Tree)
                except NotFoundError:
                    continue
                async for folder in paced(chain([tree.root], tree.children)):
                    await add_files(folder)
        return keys

    async def _get_result(self, call: RpcCall, request: GetActionResultRequest) -> ActionResult:
        if (result := await self.get(call.user, request.action_digest)) is None:
            raise NotFoundError("the action has no cached result")
        return result

    async def _update_result(self, call: RpcCall, request: UpdateActionResultRequest) -> ActionResult:
        if not request.HasField("action_result"):
            raise InvalidError("the request has no action_result")
        await self.put(call.user, request.action_digest, request.action_result, shared=False)
        return request.action_result

"""Implements `--cache`: hashes each task's identity, and looks for an earlier success with that identity."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from functools import cache
from hashlib import sha256
from itertools import islice
from typing import NamedTuple

from msgspec import Struct, json
from msgspec.structs import fields

from dibs.core.events import Found, Identified, Target
from dibs.model import file_trees
from dibs.model.errors import DibsError, InvalidError, unexpected
from dibs.model.file_trees import FileTroubleError
from dibs.model.jobs import batch_runtime, options
from dibs.model.jobs.options import Destination
from dibs.model.jobs.program import BuildAction
from dibs.model.records import TaskRange
from dibs.model.resources import Shape
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.engine.start_message import task_files
from dibs.server.files.store import FileStore

log = logging.getLogger(__name__)

_AT_A_TIME = 200
_AGAIN_S = 1.0
_OF_ACTION = "action:"

IN_FIRST_PARTS = frozenset(
    {
        *("command", "launcher", "shell", "stdin", "env", "array", "each_line", "each_row", "prepare"),
        "grid",
        *("input", "input_tree", "snapshot", "snapshot_tree", "subfolder", "output", "image", "image_id"),
        *("require", "device"),
    }
)
"""The options that `ResultCache._identity` spells out, in an order on which stored identities depend."""
_IN_LATER_PARTS = [
    option for option in options.OPTIONS if option.rules.in_cache_key and option.name not in IN_FIRST_PARTS
]


class _CacheKey(NamedTuple):
    digest: str
    passed: Sequence[str] | None
    """The output trees of earlier jobs that went into the digest, or None if the task is passed none."""
    shape: Shape


def action_identity(commit_loop: CommitLoop, user: str, action: BuildAction) -> str:
    """Returns the identity under which identical actions of builds share a run."""
    return f"{_OF_ACTION}{action.digest}" + ("" if commit_loop.settings.share_cache else f":{user}")


def _identity_variables(encoded: bytes) -> bytes:
    if batch_runtime.LAUNCHER.encode() not in encoded:
        return encoded
    return json.encode(batch_runtime.removed(json.decode(encoded)), order="sorted")


def _later_parts(structs: Mapping[Destination | None, Struct]) -> list[dict[str, object]]:
    """Returns a part for each further option of the cache key, read from the option's destination.

    An option that has its default value adds nothing, so a new option changes no stored identity.
    """
    parts = []
    for option in _IN_LATER_PARTS:
        struct = structs[option.destination]
        if (value := getattr(struct, option.field)) != _defaults(type(struct))[option.field]:
            parts.append({option.name: value})
    return parts


@cache
def _defaults(kind: type[Struct]) -> dict[str, object]:
    return {field.name: field.default for field in fields(kind)}


class ResultCache:
    """Tells the core the identity of each `--cache` task, and any earlier result that can stand in for it."""

    def __init__(self, commit_loop: CommitLoop, files: FileStore) -> None:
        self._commit_loop = commit_loop
        self._files = files
        self._wake = asyncio.Event()
        commit_loop.subscribe(lambda _: self._wake.set() if commit_loop.view.awaiting_cache_key else None)

    async def run(self) -> None:
        """Identifies waiting tasks in batches, until cancelled."""
        while True:
            try:
                while batch := self._next_batch():
                    await self._report_identities(
                        [
                            (task_range, position, await self._try_identity(task_range, position))
                            for task_range, position in batch
                        ]
                    )
            except DibsError as error:
                log.warning("cannot look for earlier results: %s", error)
                await asyncio.sleep(_AGAIN_S)
                continue
            self._wake.clear()
            await self._wake.wait()

    def _next_batch(self) -> list[tuple[TaskRange, int]]:
        waiting = self._commit_loop.view.awaiting_cache_key
        tasks = ((one, position) for one in waiting for position in range(one.first, one.end))
        return list(islice(tasks, _AT_A_TIME))

    async def _try_identity(self, task_range: TaskRange, position: int) -> _CacheKey | DibsError:
        """Returns the identity, or an error that fails the task. A raised error leads to another try."""
        try:
            return await self._identity(task_range, position)
        except DibsError:
            raise
        except Exception as error:
            self._commit_loop.store.raise_if_own(error)
            log.exception("cannot identify a task of job %d", task_range.job, extra={"job": task_range.job})
            return DibsError(unexpected(error))

    async def _identity(self, task_range: TaskRange, position: int) -> _CacheKey | DibsError:
        store, shape = self._commit_loop.store, task_range.spec.shape
        if store.queries.job(task_range.job) is None:
            return InvalidError("the job has been pruned")
        stored, files = (
            store.programs.get(task_range.job),
            task_files(store, task_range.job, position, afresh=True),
        )
        assert files
        if action := stored.program.action:
            return _CacheKey(action_identity(self._commit_loop, task_range.spec.user, action), None, shape)
        values = stored.program.values(
            stored.indices[position], store.programs.item(task_range.job, position)
        )
        parts: list[object] = [
            None if self._commit_loop.settings.share_cache else task_range.spec.user,
            *stored.program.launcher,
            *(stored.program.argv(values), files.prepare, values, stored.program.task_stdin(values)),
            _identity_variables(store.programs.environment(stored.environment)),
            *(files.subfolder, sorted(files.outputs), files.image_id or files.image),
            *(shape.conditions, shape.device),
            *_later_parts(
                {
                    Destination.SCHEDULING: task_range.spec,
                    Destination.PROCESS: stored.program,
                    Destination.FILES: files,
                }
            ),
        ]
        if variables := stored.program.task_variables(values):
            parts.append({"env": variables})
        try:
            entries = await asyncio.to_thread(file_trees.compose, files, self._files.tree)
        except (InvalidError, FileTroubleError) as error:
            return error
        # Only the executable bit of a mode counts, since the other bits follow from users' umasks.
        parts.append([(one.path, one.digest, one.target, bool(one.mode & 0o100)) for one in entries])
        digest = sha256(json.encode(parts, order="sorted")).hexdigest()
        return _CacheKey(digest, files.passed if stored.program.passed_from else None, shape)

    async def _report_identities(self, tasks: list[tuple[TaskRange, int, _CacheKey | DibsError]]) -> None:
        commit_loop, contents = self._commit_loop, dict[str, list[str] | None]()
        identities = {identity.digest for _, _, identity in tasks if isinstance(identity, _CacheKey)}

        def step() -> set[str]:
            """Applies the identities, or else returns the trees that have to be checked first."""
            earlier = {identity: self._reusable(identity) for identity in identities}
            trees = {
                one.outcome.outputs for one in earlier.values() if one and one.outcome and one.outcome.outputs
            }
            if unread := trees - contents.keys():
                return unread
            current = [task for task in tasks if not self._was_updated(*task)]
            for task_range, position, identity in current:
                live = task_range.job in commit_loop.view.jobs
                if live and isinstance(identity, _CacheKey) and identity.passed is not None:
                    commit_loop.store.files.fix_passed(task_range.job, position, identity.passed)
            commit_loop.apply(Identified([self._found(*task, earlier, contents) for task in current]))
            return set()

        while unread := await commit_loop.transact(step):
            for tree in unread:
                contents[tree] = await self._files.sound(tree)

    def _was_updated(self, task_range: TaskRange, position: int, identity: _CacheKey | DibsError) -> bool:
        """Whether a task was given other needs while its identity was being worked out."""
        live = self._commit_loop.view.task_ranges(Target(task_range.job, position))
        return isinstance(identity, _CacheKey) and any(one.spec.shape != identity.shape for one in live)

    def _reusable(self, identity: str) -> TaskRange | None:
        """Returns the latest success, unless what it printed was its only result and has expired."""
        store = self._commit_loop.store
        # A build's client decides whether an action may take an earlier result, from the action cache.
        found = None if identity.startswith(_OF_ACTION) else store.queries.success(identity)
        if found and found.outcome and not found.outcome.outputs:
            expired_by = store.pruning.logs_expired_by()
            source = found.source or (found.job, found.first)
            for attempt in store.queries.attempts(*source, 1, found.outcome.ended_at) if expired_by else ():
                if (
                    attempt.outcome
                    and attempt.outcome.stdout_bytes
                    and attempt.outcome.ended_at <= expired_by
                ):
                    return None
        return found

    def _found(
        self,
        task_range: TaskRange,
        position: int,
        known: _CacheKey | DibsError,
        earlier: dict[str, TaskRange | None],
        contents: dict[str, list[str] | None],
    ) -> Found:
        if isinstance(known, DibsError):
            return Found(task_range.job, position, "", trouble=known.message)
        identity = known.digest
        success, file_table = earlier[identity], self._commit_loop.store.files
        if success is None or success.outcome is None:
            return Found(task_range.job, position, identity)
        digests = contents[success.outcome.outputs] if success.outcome.outputs else []
        if digests is None or len(file_table.sizes(digests)) < len(digests):
            return Found(task_range.job, position, identity)  # The outputs are gone, so the task must run.
        file_table.use(digests, task_range.spec.user, self._commit_loop.now)
        return Found(
            task_range.job,
            position,
            identity,
            (success.source or (success.job, success.first), success.outcome),
        )

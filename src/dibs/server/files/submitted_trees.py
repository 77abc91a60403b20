"""Reads the trees of files that jobs are submitted with."""

import asyncio
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from dibs.model import file_trees
from dibs.model.errors import InvalidError
from dibs.model.file_trees import Entry
from dibs.model.jobs import placeholders
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.files.store import FileStore
from dibs.server.jobs.validate import ValidatedJob

_LARGEST_INPUTS = 8


async def read_trees(
    commit_loop: CommitLoop, files: FileStore, user: str, validated_jobs: Iterable[ValidatedJob]
) -> list[str]:
    """Reads each job's trees, notes their files in the `ValidatedJob`, and returns all the digests."""
    all_digests: list[str] = []
    for validated in validated_jobs:
        spec = validated.spec
        if spec.snapshot and spec.snapshot_tree is None:
            raise InvalidError("snapshot needs a snapshot_tree, sent beforehand")
        if not (spec.snapshot_tree or spec.input_tree):
            continue
        roots, entries = [tree for tree in (spec.snapshot_tree, spec.input_tree) if tree], list[Entry]()
        if len(commit_loop.store.files.sizes(roots, user)) < len(set(roots)):
            raise InvalidError("some of its files are not in the file store", "submit it again")
        for tree in roots:
            entries += await asyncio.to_thread(files.tree, tree)
        sizes = {entry.digest: entry.size for entry in entries if entry.digest}
        validated.digests = [*roots, *sizes]
        all_digests += validated.digests
        # The scheduler prefers workers that already have a job's largest inputs. If each task has inputs of
        # its own, they say nothing about where the job as a whole should run.
        if not (validated.size > 1 and any("{}" in path or placeholders.names(path) for path in spec.input)):
            validated.scheduling = replace(validated.scheduling, inputs=largest_inputs(sizes))
    return all_digests


def largest_inputs(sizes: Mapping[str, int]) -> tuple[tuple[int, int], ...]:
    """Returns the `inputs` of a scheduling spec, given the size of each file by its digest."""
    largest = sorted(sizes, key=sizes.__getitem__)[-_LARGEST_INPUTS:]
    return tuple((file_trees.mark(one), sizes[one]) for one in largest)

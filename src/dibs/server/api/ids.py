"""Converts between the ids that users type, such as `12.3`, and the scheduler's targets and claims."""

from collections.abc import Sequence

from dibs.core.events import Target
from dibs.model import limits
from dibs.model.errors import InvalidError, NotFoundError
from dibs.model.jobs.ids import parse_id
from dibs.model.records import Claim, Dependency
from dibs.model.states import Kind
from dibs.server.engine.pacing import paced
from dibs.store.store import Store


def resolve(store: Store, text: str) -> Target:
    """Finds the job or task of an id. A task of a batch script's array also answers to its SLURM_JOB_ID."""
    job, index = parse_id(text)
    if (entry := store.queries.job(job)) is None:
        if index is None and (task := store.programs.task_with_serial(job)):
            return Target(*task)
        if other := store.queries.claim(job):
            command = "lease" if other.kind is Kind.LEASE else "book"
            raise NotFoundError(f"{job} is a {other.kind}, not a job", f"see dibs {command} show {job}")
        raise NotFoundError(
            f"there is no job {job}", "it has been pruned" if 0 < job < store.next_id() else None
        )
    if index is None:
        return Target(job)
    position = store.programs.get(job).indices.position(index)
    if position is None or position >= entry.job.size:
        raise NotFoundError(f"job {job} has no task {index}")
    return Target(job, position)


def _check_count(ids: Sequence[str]) -> None:
    if not 0 < len(ids) <= limits.IDS:
        raise InvalidError(f"give 1 to {limits.IDS:,} ids")


def resolve_all(store: Store, ids: Sequence[str]) -> list[Target]:
    _check_count(ids)
    return [resolve(store, text) for text in ids]


async def resolve_in_turns(store: Store, ids: Sequence[str]) -> list[Target]:
    """Does what `resolve_all` does, and lets other requests be served meanwhile."""
    _check_count(ids)
    return [resolve(store, text) async for text in paced(ids)]


def task_id(store: Store, job: int, position: int | None) -> str:
    """Formats a task's id as `JOB.INDEX`. The only task of a job that is not an array has the job's id."""
    stored = store.programs.get(job)
    return (
        str(job) if position is None or stored.program.array is None else f"{job}.{stored.indices[position]}"
    )


def upstream_id(store: Store, dependency: Dependency) -> str:
    """Formats the id of the job or task that is waited for. A pruned array's indices are not known."""
    _, job, position = dependency
    return str(job) if position is None or not store.queries.job(job) else task_id(store, job, position)


def claim(store: Store, text: str, lease: bool) -> Claim:
    claim_id, index = parse_id(text)
    found = store.queries.claim(claim_id)
    if found is None or index is not None or (found.kind is Kind.LEASE) != lease:
        raise NotFoundError(f"there is no {'lease' if lease else 'booking'} {text}")
    return found

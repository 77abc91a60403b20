"""Describes how a job ended, for its webhook, its trace and its owner's notifications."""

import secrets
from typing import Any

from dibs.model.monitoring.notifications import JobEnd
from dibs.model.records import JobRecord
from dibs.model.states import State
from dibs.model.text.timestamps import rfc3339
from dibs.store.tables.jobs import Queries


def job_end(queries: Queries, job: JobRecord) -> JobEnd:
    entry = queries.job(job.id)
    assert entry and job.ended_at is not None
    if entry.state is State.FAILED:
        outcome = queries.first_failure(job.id).outcome
    else:
        representative = job.size == 1 or entry.state is State.SUCCEEDED
        outcome = queries.task_range(job.id, job.size - 1).outcome if representative else None
    # As in `dibs show`, the start of a job with one task is the start of its last attempt.
    last = queries.attempts(job.id, 0, 1) if job.size == 1 else []
    return JobEnd(
        id=secrets.token_hex(16),
        name=entry.name,
        user=entry.user,
        state=entry.state,
        reason=outcome.reason if outcome else None,
        exit_code=outcome.exit_code if outcome else None,
        submitted_at=entry.submitted_at,
        started_at=last[0].started_at if last else job.started_at,
        ended_at=job.ended_at,
        tasks=job.counts,
        detail=outcome.detail if outcome else None,
    )


def job_json(job: int, ending: JobEnd) -> dict[str, Any]:
    """Returns the job as a webhook receives it, with the field names of `dibs show --json`."""
    return {
        "id": str(job),
        **{field: getattr(ending, field) for field in ("name", "user", "state", "reason", "exit_code")},
        "submitted_at": rfc3339(ending.submitted_at),
        "started_at": None if ending.started_at is None else rfc3339(ending.started_at),
        "ended_at": rfc3339(ending.ended_at),
        "tasks": ending.tasks,
    }

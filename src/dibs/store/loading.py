"""Loads the state that a server needs when it starts.

A long queue is mostly "plain" jobs: single tasks to which nothing has happened yet. Their rows are nearly
alike, and fetching columns is what takes the time, so only the few columns in which they differ are read.
"""

from operator import attrgetter

from msgspec import json
from msgspec.structs import replace

from dibs.model.providers import Allocation
from dibs.model.records import Dependency, Group, JobRecord, Quota, Snapshot, TaskRange, UserUsage, WorkerInfo
from dibs.model.states import State
from dibs.store import rows
from dibs.store.db.database import Database, batches
from dibs.store.tables.jobs import Queries

_LIVE = "WHERE ended_at IS NULL"
_LIVE_RANGES = f"FROM spans INDEXED BY live_spans {_LIVE}"
_PLAIN_JOB = """queued = 1 AND started_at IS NULL
    AND waiting + running + succeeded + failed + cancelled + preparing = 0"""
_PLAIN_RANGE = """stop = 1 AND state = 'queued' AND held + attempts + failures + losses = 0
    AND wake_at IS NULL
    AND unmet IS NULL AND verdict IS NULL AND identity IS NULL AND source_job IS NULL"""


def snapshot(database: Database, specs: rows.SpecTable, queries: Queries, with_jobs: bool) -> Snapshot:
    execute = database.execute
    attempts = execute(f"SELECT {rows.ATTEMPT} FROM attempts INDEXED BY live_attempts {_LIVE}").fetchall()
    default = execute("SELECT quota FROM default_quota").fetchone()
    return Snapshot(
        jobs := _jobs(database, specs, queries) if with_jobs else [],
        list(map(rows.to_attempt, attempts)),
        [
            replace(json.decode(worker, type=WorkerInfo), incarnation=incarnation)
            for incarnation, worker in execute("SELECT incarnation, machine FROM workers ORDER BY seniority")
        ],
        [json.decode(usage, type=UserUsage) for (usage,) in execute("SELECT account FROM accounts")],
        queries.claims(live=True),
        [
            json.decode(allocation, type=Allocation)
            for (allocation,) in execute("SELECT allocation FROM allocations ORDER BY asked_at, name")
        ],
        [json.decode(group, type=Group) for (group,) in execute("SELECT definition FROM user_groups")],
        json.decode(default[0], type=Quota) if default else Quota(),
        queries.endings(_unmet_by_ended_jobs(jobs)),
    )


def _unmet_by_ended_jobs(jobs: list[JobRecord]) -> list[Dependency]:
    """Lists the dependencies whose outcomes the scheduler was still passing on when it stopped."""
    unmet = [
        one
        for job in jobs
        if job.after
        for bit, one in enumerate(job.after)
        if any(task_range.unmet >> bit & 1 for task_range in job.task_ranges)
    ]
    live = {job.id for job in jobs} if unmet else set()
    return [one for one in unmet if one.upstream not in live]


def _jobs(database: Database, specs: rows.SpecTable, queries: Queries) -> list[JobRecord]:
    execute, queued = database.execute, State.QUEUED
    others = {
        row[0]: rows.to_job(row)
        for row in execute(f"SELECT {rows.JOB} FROM jobs {_LIVE} AND NOT ({_PLAIN_JOB})")
    }
    jobs = list(others.values())

    def place(task_range: TaskRange) -> None:
        if job := others.get(task_range.job):
            task_range.job = job.id  # Sharing one integer object saves memory.
            job.insert(len(job.task_ranges), task_range)
        else:
            jobs.append(JobRecord(task_range.job, task_range, queued=1))

    jobs_to_reread: dict[int, None] = {}
    moment = 0
    for job_id, spec_id, queued_at in execute(
        f"SELECT job, CASE WHEN {_PLAIN_RANGE} THEN terms END, queued_at {_LIVE_RANGES}"
    ):
        if spec_id is None:
            jobs_to_reread[job_id] = None
            continue
        if queued_at != moment:  # Jobs that were queued together share one integer object too.
            moment = queued_at
        place(TaskRange(job_id, 0, 1, specs.get(spec_id), queued, moment))
    for placeholders, batch in batches(jobs_to_reread):
        query = f"""SELECT {rows.TASK_RANGE} {_LIVE_RANGES} AND job IN ({placeholders})
            AND NOT ({_PLAIN_RANGE}) ORDER BY job, stop"""
        for row in execute(query, batch):
            place(rows.to_task_range(row, specs))
    jobs.sort(key=attrgetter("id"))
    dependents = execute(f"SELECT id FROM jobs CROSS JOIN dependencies {_LIVE} AND job = id AND bit = 0")
    if ids := {job_id for (job_id,) in dependents}:
        for job in jobs:
            if job.id in ids:
                job.after = queries.after(job.id)
    return jobs

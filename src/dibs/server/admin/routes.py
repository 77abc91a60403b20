"""The routes for the server's status, notices, the queue, usage and backups."""

import asyncio
import os
from contextlib import suppress
from functools import partial

from litestar import get, post
from litestar.response import Stream

import dibs
from dibs.core.view import (
    Worker,
)
from dibs.model.errors import DibsError
from dibs.model.text.timestamps import rfc3339
from dibs.server.admin import views
from dibs.server.api import auth
from dibs.server.api.schemas import ServerView, Stop, UsageView
from dibs.server.dashboard import routes
from dibs.server.dashboard.queue import QueueView, queue_view
from dibs.server.history.usage import idle_gpu_hours
from dibs.server.process import disk_reserve, housekeeping
from dibs.server.process.state import RequestContext
from dibs.system import clock

_PAST_GRACE_MS = 30_000
"""A stop does not wait for a process that outlives SIGKILL by this long, as on a dead NFS mount."""


def _online_workers(context: RequestContext) -> list[Worker]:
    """Returns the online workers. Just after a fleet's server starts, every worker counts as online."""
    expected = (
        context.commit_loop.gateway.sessions.settling(clock.steady()) and context.process.settings.fleet
    )
    return [worker for worker in context.commit_loop.view.workers.values() if worker.online or expected]


def describe_server(context: RequestContext) -> ServerView:
    process, record = context.process, context.process.record
    view = process.leader.commit_loop.view if process.leader and process.leading else None
    return ServerView(
        pid=os.getpid(),
        url=f"https://{record.api}" if record else f"unix://{process.home.api_socket}",
        role="leader" if view else "standby",
        nats=record.nats if record else None,
        store="postgresql" if process.settings.store else "sqlite",
        servers=[f"https://{server.api}" for server in process.servers],
        name=process.settings.name or process.worker,
        version=dibs.__version__,
        home=process.home.path,
        policy=process.settings.policy_name,
        started_at=rfc3339(process.started_at),
        workers=None if view is None else sum(worker.online for worker in view.workers.values()),
        running=None if view is None else sum(len(worker.attempts()) for worker in view.workers.values()),
        queued=None if view is None else view.backlog,
        site_resources=dict(process.settings.policy.pools),
        site_resources_free=dict(view.pools_free) if view else {},
    )


@get("/server")
async def status(context: RequestContext) -> ServerView:
    """Get the server's status, with its counts of workers and tasks."""
    return describe_server(context)


@post("/server/stop", status_code=200)
async def stop(context: RequestContext, data: Stop) -> ServerView:
    """Stop the server and its built-in worker.

    Running jobs continue, unless `cancel_jobs` is set.
    """
    if data.cancel_jobs:
        commit_loop = context.commit_loop
        with commit_loop.watchers.watch(commit_loop.view.jobs) as watch:
            await disk_reserve.with_reserve(
                context.process.home, partial(commit_loop.cancel_everything, context.caller.user)
            )
            while any(
                run.attempt.stop and clock.now() < run.ends_at + _PAST_GRACE_MS
                for worker in _online_workers(context)
                for run in worker.attempts()
            ):
                await watch.changes(timeout_s=1)
    with suppress(DibsError):  # A standby, or a server whose disk is full, must still stop.
        detail = "with --cancel-jobs" * data.cancel_jobs
        await context.commit_loop.transact(
            lambda: context.audit("server.stop", context.process.worker, detail)
        )
    context.process.stop()
    return describe_server(context)


@post("/notices/take", status_code=200)
async def take_notices(context: RequestContext) -> list[str]:
    """Fetch and clear your notices.

    A notice reports something that happened to one of your jobs, leases or bookings.
    """
    commit_loop, user = context.commit_loop, context.caller.user

    def step() -> list[str]:
        commit_loop.noticed.discard(user)
        return commit_loop.store.take_notices(user)

    return await commit_loop.transact(step)


@get("/queue")
async def queue(context: RequestContext) -> QueueView:
    """Get the queue.

    The response has the first task of each lane, in scheduling order, and each worker's prefetch window and
    budget.
    """
    return queue_view(context.leader)


@get("/usage")
async def usage(context: RequestContext) -> list[UsageView]:
    """List the resources that each user holds and has used."""
    store, now = context.commit_loop.store, clock.now()
    idle = idle_gpu_hours(
        store.usage, context.leader.recorder.unwritten_idle_charges(), now, None, None, "user"
    )
    return views.usage(context.commit_loop.view, now, store.access.strangers, idle)


@get("/backup", media_type="application/vnd.sqlite3")
async def backup(context: RequestContext) -> Stream:
    """Download a consistent copy of the database.

    The copy holds the jobs' environments and the site's private key, but not the jobs' logs.
    """
    size, blocks = await asyncio.to_thread(
        housekeeping.stream_backup, context.process.home, context.process.location
    )
    return Stream(blocks, headers={"content-length": str(size)})


routers = [
    auth.routes("site", auth.USERS_AND_ADMINS, [status, queue, usage, take_notices, *routes.HANDLERS]),
    auth.routes("site", auth.ADMINS, [stop, backup]),
]

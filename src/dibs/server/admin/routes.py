"""The routes for the server's status, notices, the queue, quotas, usage and backups."""

import asyncio
import os
from contextlib import suppress
from functools import partial

from litestar import get, patch, post
from litestar.response import Stream
from msgspec.structs import replace

import dibs
from dibs.config.settings import check_name
from dibs.core.events import SetQuota
from dibs.core.view import (
    Worker,
)
from dibs.model.errors import DibsError, InvalidError
from dibs.model.records import Quota
from dibs.model.resources import parse_amounts
from dibs.model.text.escaping import quote_short
from dibs.model.text.timestamps import rfc3339
from dibs.model.text.units import Quantity
from dibs.server.admin import views
from dibs.server.api import auth
from dibs.server.api.schemas import QuotaChange, QuotaView, ServerView, Stop, UsageView
from dibs.server.dashboard import routes
from dibs.server.dashboard.queue import QueueView, queue_view
from dibs.server.jobs import validate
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


@get("/quotas")
async def quotas(context: RequestContext) -> list[QuotaView]:
    """List the quotas that have been set."""
    shares = map(context.commit_loop.view.share, sorted(context.commit_loop.view.users))
    return [views.quota(share) for share in shares if share.account.quota != Quota()]


@patch("/quotas/{user:str}")
async def set_quota(context: RequestContext, user: str, data: QuotaChange) -> QuotaView:
    """Change a user's quota.

    Only admins may do this.
    """
    commit_loop = context.commit_loop
    check_name("user", user)

    def step() -> None:
        commit_loop.apply(
            SetQuota(user, _updated_quota(commit_loop.view.quota(user), data), context.caller.admin)
        )
        given = data.given() | {"weight": data.weight, "max_priority": data.max_priority}
        detail = " ".join(f"{name}={value}"[:100] for name, value in given.items() if value is not None)
        context.audit("quota.set", user, detail, owner=user)

    await commit_loop.transact(step)
    return views.quota(commit_loop.view.share(user))


def _updated_quota(quota: Quota, change: QuotaChange) -> Quota:
    if change.require or change.prefer or change.device is not None:
        raise InvalidError("a quota is for the whole site, so it takes no require, prefer or device")
    if change.gpu_mem is not None or change.mem_peak is not None:
        raise InvalidError(
            "a quota takes no gpu_mem or mem_peak", "use gpu, which may be a fraction, and mem"
        )
    given = change.given()
    lifted = [name for name, value in given.items() if str(value).strip().lower() == "none"]
    most = dict(quota.most) | parse_amounts({name: given[name] for name in given if name not in lifted})
    quota = replace(quota, most=tuple(sorted(pair for pair in most.items() if pair[0] not in lifted)))
    if change.weight is not None:
        quota = replace(quota, weight=_parse_weight(change.weight))
    if change.max_priority is not None:
        quota = replace(quota, max_priority=validate.parse_priority(change.max_priority))
    return quota


def _parse_weight(value: Quantity) -> float:
    with suppress(ValueError, OverflowError):
        if 0.001 <= (weight := float(value)) <= 1_000_000:
            return weight
    raise InvalidError(f"weight: {quote_short(value)} is not a number from 0.001 to 1,000,000")


@get("/usage")
async def usage(context: RequestContext) -> list[UsageView]:
    """List the resources that each user holds and has used."""
    return views.usage(context.commit_loop.view, clock.now())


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
    auth.routes(
        "site", auth.USERS_AND_ADMINS, [status, queue, quotas, usage, take_notices, *routes.HANDLERS]
    ),
    auth.routes("site", auth.ADMINS, [stop, set_quota, backup]),
]

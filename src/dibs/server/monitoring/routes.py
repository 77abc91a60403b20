"""The routes that Prometheus and `dibs doctor` use. A standby answers them too."""

import asyncio
import shutil

from litestar import get
from msgspec import Struct

import dibs
from dibs.model.access.roles import Role
from dibs.model.protocol.packets import PROTOCOL, Probe
from dibs.model.text.timestamps import rfc3339
from dibs.server.api import auth
from dibs.server.process.state import LeaderServices, RequestContext
from dibs.system import clock


class WorkerVitals(Struct):
    name: str
    version: str | None
    """The worker's version of dibs. Null, like `clock_offset_s`, if the worker did not answer."""
    clock_offset_s: float | None


class Vitals(Struct):
    version: str
    protocol: int
    """The version of the protocol that the server speaks with workers."""
    now: str
    disk_free: int
    nats_up: bool | None
    """Null on a standby, and at a site that has no fleet."""
    tracing_trouble: str | None
    workers: list[WorkerVitals]
    """The workers that are online. Empty if the caller is itself a worker."""


@get("/metrics", media_type="text/plain; version=0.0.4")
async def metrics(context: RequestContext) -> bytes:
    """Get the site's metrics, in Prometheus's text format."""
    from dibs.server.monitoring.prometheus import render

    return await render(context.process)


async def _probe(leader: LeaderServices, worker: str) -> WorkerVitals:
    began = clock.now()
    if (answer := await leader.questions.ask(worker, Probe())) is None:
        return WorkerVitals(worker, None, None)
    return WorkerVitals(worker, answer.version, clock.offset_ms(answer.now, began) / 1000)


@get("/vitals")
async def vitals(context: RequestContext) -> Vitals:
    """Get the clocks and versions of the server and its workers.

    Each worker has 5 seconds to answer.
    """
    process, leader, nats_up, workers = context.process, context.process.leading, None, []
    if leader and (proved_at := leader.commit_loop.outages.link_proved_at) is not None:
        nats_up = clock.steady() - proved_at <= 3 * leader.commit_loop.outages.pulse_ms
    if leader and not (context.token and context.token.role is Role.WORKER):
        workers = await asyncio.gather(
            *(_probe(leader, name) for name in leader.commit_loop.gateway.sessions.open)
        )
    free = shutil.disk_usage(process.home.path).free
    return Vitals(
        dibs.__version__, PROTOCOL, rfc3339(clock.now()), free, nats_up, process.tracing_trouble, workers
    )


routers = [
    auth.routes("monitoring", auth.USERS_AND_ADMINS, [metrics], path="/"),
    auth.routes("monitoring", [*auth.USERS_AND_ADMINS, Role.WORKER], [vitals]),
]

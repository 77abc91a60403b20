"""The routes that join, list, drain and remove workers."""

from contextlib import suppress

from litestar import get, post
from msgspec.structs import asdict, replace

from dibs.config.settings import check_name
from dibs.core.events import Drain, Remove
from dibs.model.access.roles import Role, Server, Token
from dibs.model.errors import BusyError, InvalidError, NotAllowedError, StoreError, UnreachableError
from dibs.model.policy import MAX_TIME
from dibs.model.protocol.packets import mismatch
from dibs.model.text.escaping import plural
from dibs.model.text.timestamps import NEVER
from dibs.server.admin import token_routes, views
from dibs.server.api import auth, token_cache
from dibs.server.api.schemas import Count
from dibs.server.engine.pacing import paced
from dibs.server.fleet.gpu_holders import gpu_holders
from dibs.server.fleet.schemas import (
    Credential,
    Draining,
    Joining,
    PartitionsView,
    ProviderView,
    Removal,
    WorkerView,
)
from dibs.server.jobs.validate import check_reason
from dibs.server.process.bootstrap import free_name
from dibs.server.process.state import RequestContext
from dibs.system import clock


@get("/workers")
async def workers(context: RequestContext, holders: bool = False) -> list[WorkerView]:
    """List the site's workers.

    With `holders`, each GPU also lists who holds it, and for how long they have left it idle.
    """
    view = context.commit_loop.view
    found = views.workers(view, context.commit_loop.gateway.sessions)
    async for worker in paced([one for one in found if one.devices and holders]):
        held = gpu_holders(view, context.leader.recorder, worker.name)
        for device in worker.devices:
            device.holders = held.get(device.id, [])
    return found


@get("/providers")
async def providers(context: RequestContext) -> list[ProviderView]:
    """List the providers from which the site may borrow workers."""
    return views.providers(context.commit_loop.view)


@get("/partitions")
async def partitions(context: RequestContext) -> PartitionsView:
    """Get the conditions on workers' labels that Slurm's partitions and GPU types stand for."""
    commit_loop = context.commit_loop
    limit_ms = commit_loop.view.time_limit(MAX_TIME, context.caller.user)
    max_time_s = None if limit_ms == NEVER else limit_ms / 1000
    return PartitionsView(**asdict(commit_loop.settings.partitions), max_time_s=max_time_s)


@post("/workers/join")
async def join(context: RequestContext, data: Joining) -> Credential:
    """Join a worker to the site.

    The worker presents a join token, which many machines may share, and receives a name and a credential of
    its own.
    """
    process, commit_loop, join_token = context.process, context.commit_loop, context.token
    if reason := mismatch(data.protocol):
        raise NotAllowedError(reason)
    if join_token is None or join_token.worker:
        raise NotAllowedError("that is one worker's own credential", "use dibs token create --role worker")
    if not process.settings.fleet:
        raise InvalidError("this site takes no other workers", "start its server with --fleet")
    check_name("name", data.name)

    def step() -> tuple[Token, bytes]:
        if not process.token_cache.holds(join_token):
            raise NotAllowedError("this token has been revoked")
        name = data.name
        if data.exact and not _name_is_free(context, name):
            raise BusyError(
                f"there is already a worker {name}", f"choose another --name, or dibs worker remove {name}"
            )
        if not data.exact:
            name = free_name(name, {process.worker, *commit_loop.view.workers, *process.token_cache.workers})
        if old := process.token_cache.workers.get(name):
            token_routes.revoke(context, [old], audited=False)
        token, secret = token_cache.mint(Role.WORKER, join_token.user, name)
        commit_loop.store.access.add_token(token := replace(token, parent=join_token.id))
        process.token_cache.add(token)
        context.audit("worker.join", name, f"with the token {join_token.id}")
        return token, secret

    token, secret = await token_routes.change_tokens(context, step)
    return Credential(token.worker or "", process.token(secret), token.user)


def _name_is_free(context: RequestContext, name: str) -> bool:
    """Returns True if a new machine that asks for this exact name may have it.

    A name is reused only once its old worker is offline and holds no tasks or claims.
    """
    worker, token = (
        context.commit_loop.view.workers.get(name),
        context.process.token_cache.workers.get(name),
    )
    if (
        name == context.process.worker
        or (token and token.server)
        or name in context.commit_loop.view.allocations
    ):
        return False
    if worker is None:
        return (
            token is None
            or context.commit_loop.now - token.created_at > context.process.settings.worker_timeout_ms
        )
    return not (
        worker.online
        or worker.runs
        or worker.window
        or worker.calendar
        or context.commit_loop.gateway.sessions.settling(clock.steady())
    )


@get("/fleet")
async def fleet(context: RequestContext) -> list[Server]:
    """List the site's servers, with the addresses of their NATS servers."""
    return context.process.servers


async def _drain(context: RequestContext, name: str, drained: bool, reason: str | None = None) -> WorkerView:
    commit_loop = context.commit_loop
    check_reason(reason)

    def step() -> None:
        if not drained and (allocation := commit_loop.view.worker(name).allocation) and allocation.returning:
            raise BusyError(f"{name} is being given back to {allocation.provider}")
        commit_loop.apply(Drain(name, drained, context.caller.user if drained else None, reason))
        context.audit("worker.drain" if drained else "worker.undrain", name, reason=reason)
        worker = commit_loop.view.worker(name)
        users = {run.task_range.spec.user for run in worker.runs.values()} | {
            one.user for one in worker.calendar if one.id
        }
        for user in sorted(users - {context.caller.user}) if reason else ():
            commit_loop.notify(
                user, f"worker {name}, where you have work or a booking: {worker.machine.drain_note}"
            )

    await commit_loop.transact(step)
    return views.worker_view(commit_loop.view.worker(name), commit_loop.gateway.sessions)


@post("/workers/{name:str}/drain", status_code=200)
async def drain(context: RequestContext, name: str, data: Draining | None = None) -> WorkerView:
    """Drain a worker.

    The worker gets no new jobs, leases or bookings. Those that it already has continue. Every user can see
    the `reason`.
    """
    return await _drain(context, name, True, data.reason if data else None)


@post("/workers/{name:str}/undrain", status_code=200)
async def undrain(context: RequestContext, name: str) -> WorkerView:
    """Let a drained worker take work again."""
    return await _drain(context, name, False)


@post("/workers/{name:str}/remove", status_code=200)
async def remove(context: RequestContext, name: str, data: Removal) -> Count:
    """Remove a worker and revoke its credential.

    The count is the number of tasks that go back to the queue.
    """
    process, commit_loop = context.process, context.commit_loop

    def step() -> int:
        token = process.token_cache.workers.get(name)
        if token and name not in commit_loop.view.workers:
            token_routes.revoke(context, [token], audited=False)
            context.audit("worker.remove", name)
            return 0
        worker = commit_loop.view.worker(name)
        if worker.online and (name == process.worker or (token and token.server)):
            raise InvalidError(f"{name} is a server's built-in worker", "start that server with --no-worker")
        if (running := len(worker.attempts())) and not data.force:
            raise BusyError(
                f"{name} is running {plural(running, 'task')}",
                "drain it and wait, or use --force to requeue them",
            )
        commit_loop.apply(Remove(name))
        commit_loop.gateway.dismiss(name)
        token_routes.revoke(context, [token] if token else [], audited=False)
        context.audit("worker.remove", name, f"{plural(running, 'task')} requeued" if running else "")
        return running

    requeued = await token_routes.change_tokens(context, step)
    with suppress(StoreError, UnreachableError):  # The removal is stored, and the rest follows from that.
        await commit_loop.tick_while(
            lambda: name in commit_loop.view.workers and commit_loop.view.is_moving_bookings
        )
    return Count(requeued)


routers = [
    auth.routes("workers", auth.ALSO_JOBS, [workers, providers, partitions], any_account=True),
    auth.routes("workers", auth.ADMINS, [drain, undrain, remove]),
    auth.routes("workers", [Role.WORKER], [join]),
    auth.routes("workers", [Role.WORKER, Role.PEER], [fleet]),
]

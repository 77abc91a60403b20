"""The routes under /v1 that concern workers: joining, looking, draining and removing."""

from litestar import get, post
from msgspec.structs import replace

from dibs.config.settings import check_name
from dibs.core.events import Drain, Remove
from dibs.model.access.roles import Role, Server, Token
from dibs.model.errors import BusyError, InvalidError, NotAllowedError
from dibs.model.protocol.packets import mismatch
from dibs.model.text.escaping import plural
from dibs.server.admin import token_routes, views
from dibs.server.api import auth, token_cache
from dibs.server.api.schemas import Count
from dibs.server.fleet.schemas import Credential, Joining, ProviderView, Removal, WorkerView
from dibs.server.process.bootstrap import free_name
from dibs.server.process.state import RequestContext
from dibs.system import clock


@get("/workers")
async def workers(context: RequestContext) -> list[WorkerView]:
    """Every worker that the site knows."""
    return views.workers(context.site.core, context.site.sessions)


@get("/providers")
async def providers(context: RequestContext) -> list[ProviderView]:
    """What the site may borrow."""
    return views.providers(context.site.core)


@post("/workers/join")
async def join(context: RequestContext, data: Joining) -> Credential:
    """Gives a machine a name and a credential of its own, in exchange for a token that many may share."""
    node, site, invitation = context.node, context.site, context.token
    if reason := mismatch(data.protocol):
        raise NotAllowedError(reason)
    if invitation is None or invitation.worker:
        raise NotAllowedError("that is one worker's own credential", "use dibs token create --role worker")
    if not node.settings.fleet:
        raise InvalidError("this site takes no other workers", "start its server with --fleet")
    check_name("name", data.name)

    def step() -> tuple[Token, bytes]:
        if not node.keyring.holds(invitation):
            raise NotAllowedError("this token has been revoked")
        name = data.name
        if data.exact and not _vacant(context, name):
            raise BusyError(
                f"there is already a worker {name}", f"choose another --name, or dibs worker remove {name}"
            )
        if not data.exact:
            name = free_name(name, {node.worker, *site.core.fleet.workers, *node.keyring.workers})
        if old := node.keyring.workers.get(name):
            token_routes.revoke(context, [old])
        token, secret = token_cache.mint(Role.WORKER, invitation.user, name)
        site.store.roster.add_token(token := replace(token, parent=invitation.id))
        node.keyring.add(token)
        return token, secret

    token, secret = await token_routes.change_tokens(context, step)
    return Credential(token.worker or "", node.token(secret), token.user)


def _vacant(context: RequestContext, name: str) -> bool:
    """A name passes to a new machine only once its worker is away and holds nothing, and on request."""
    worker, token = context.site.core.fleet.workers.get(name), context.node.keyring.workers.get(name)
    if name == context.node.worker or (token and token.server) or name in context.site.core.fleet.allocations:
        return False
    if worker is None:
        return token is None or context.site.now - token.created_at > context.node.settings.worker_timeout_ms
    return not (
        worker.online
        or worker.runs
        or worker.window
        or worker.calendar
        or context.site.sessions.settling(clock.steady())
    )


@get("/fleet")
async def fleet(context: RequestContext) -> list[Server]:
    """The site's servers, with the addresses of their NATS servers."""
    return context.node.servers


async def _drain(context: RequestContext, name: str, drained: bool) -> WorkerView:
    site = context.site

    def step() -> None:
        if not drained and (allocation := site.core.worker(name).allocation) and allocation.returning:
            raise BusyError(f"{name} is being given back to {allocation.provider}")
        site.apply(Drain(name, drained))

    await site.transact(step)
    return views.worker_view(site.core.worker(name), site.sessions)


@post("/workers/{name:str}/drain", status_code=200)
async def drain(context: RequestContext, name: str) -> WorkerView:
    """Gives a worker no new jobs, leases or bookings. Those that it has go on."""
    return await _drain(context, name, True)


@post("/workers/{name:str}/undrain", status_code=200)
async def undrain(context: RequestContext, name: str) -> WorkerView:
    """Gives a worker work again."""
    return await _drain(context, name, False)


@post("/workers/{name:str}/remove", status_code=200)
async def remove(context: RequestContext, name: str, data: Removal) -> Count:
    """Forgets a worker and revokes its credential. The count is of the tasks that go back to the queue."""
    node, site = context.node, context.site

    def step() -> int:
        token = node.keyring.workers.get(name)
        if token and name not in site.core.fleet.workers:
            token_routes.revoke(context, [token])
            return 0
        worker = site.core.worker(name)
        if worker.online and (name == node.worker or (token and token.server)):
            raise InvalidError(f"{name} is a server's built-in worker", "start that server with --no-worker")
        if (running := len(worker.attempts())) and not data.force:
            raise BusyError(
                f"{name} is running {plural(running, 'task')}",
                "drain it and wait, or use --force to requeue them",
            )
        site.apply(Remove(name))
        site.dismiss(name)
        token_routes.revoke(context, [token] if token else [])
        return running

    return Count(await token_routes.change_tokens(context, step))


routers = [
    auth.routes("workers", auth.PEOPLE, [workers, providers]),
    auth.routes("workers", auth.ADMINS, [drain, undrain, remove]),
    auth.routes("workers", [Role.WORKER], [join]),
    auth.routes("workers", [Role.WORKER, Role.PEER], [fleet]),
]

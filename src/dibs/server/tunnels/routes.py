"""The route that opens a tunnel into a running job. It decides who may enter which attempt."""

from litestar import post
from msgspec import Struct, json

from dibs.core.events import Target
from dibs.model import limits
from dibs.model.errors import BusyError, InvalidError, JobEndingError, UnreachableError
from dibs.model.jobs.ids import parse_id
from dibs.model.protocol.packets import ATTEMPT_ENDED, OpenTunnel
from dibs.model.protocol.tunnel_frames import FrameKind, TunnelRequest, tunnel_frame
from dibs.model.records import Attempt, Claim, display_name
from dibs.model.states import ClaimState, Kind, State
from dibs.model.text.escaping import check_packed, printable
from dibs.server.api import auth, streams
from dibs.server.api.ids import task_id
from dibs.server.jobs.access import record_entry, resolve_own
from dibs.server.jobs.views import JobViews
from dibs.server.process.state import RequestContext
from dibs.server.stats.views import runs_of_claim

_NAMED_TASKS = 5


class TunnelTicket(Struct):
    task: str | None
    """The job or task that the tunnel leads into. It is null for a lease in which nothing is running."""
    ticket: str | None


def _running(context: RequestContext, target: Target) -> list[Attempt]:
    view = context.commit_loop.view
    runs = (view.run_of(one) for one in view.task_ranges(target) if one.state is State.RUNNING)
    return [run.attempt for run in runs if run]


def _name(context: RequestContext, attempt: Attempt) -> str:
    return task_id(context.commit_loop.store, *attempt.heir or attempt.key[:2])


def _only(context: RequestContext, what: str, attempts: list[Attempt]) -> Attempt:
    if len(attempts) > 1:
        ids = [_name(context, one) for one in attempts[:_NAMED_TASKS]]
        raise InvalidError(
            f"{what} has {len(attempts):,} running tasks", f"name one, such as {', '.join(ids)}"
        )
    return attempts[0]


def _in_job(context: RequestContext, text: str) -> Attempt:
    (target,) = resolve_own(context, [text])
    if attempts := _running(context, target):
        has_ranks = context.commit_loop.store.programs.get(target.job).program.nodes
        return attempts[0] if has_ranks else _only(context, f"job {text}", attempts)
    state = JobViews(context.commit_loop, context.caller).progress(target).state
    if context.commit_loop.view.task_ranges(target):
        raise BusyError(f"job {text} is not running: its state is {state}", f"see dibs why {text}")
    raise InvalidError(f"job {text} has ended: its state is {state}")


def _in_lease(context: RequestContext, lease: Claim) -> Attempt | None:
    view = context.commit_loop.view
    context.check_own(f"lease {lease.id}", lease.user)
    if (state := view.claims.get(lease.id, lease).state) is not ClaimState.ACTIVE:
        raise InvalidError(f"lease {lease.id} is not active: its state is {state}")
    if lease.site:
        raise InvalidError(
            f"lease {lease.id} is at a peer, on {display_name(lease.worker or '')}, and cannot be entered",
            f"run a job in it with dibs run --lease {lease.id}",
        )
    inside = (run for run in runs_of_claim(view, lease.id) if run.attempt.claim)
    attempts = [run.attempt for run in inside if run.task_range.state is State.RUNNING]
    if not attempts and lease.user != context.caller.user:
        raise BusyError(
            f"nothing is running in lease {lease.id}", f"only {lease.user} can enter it while it is idle"
        )
    return _only(context, f"lease {lease.id}", attempts) if attempts else None


def _check(request: TunnelRequest) -> None:
    for text in (*request.command, request.term, request.host):
        check_packed(text)
    if sum(len(word.encode()) + 1 for word in request.command) > limits.EXEC_COMMAND_BYTES:
        raise InvalidError(f"the command is larger than {limits.EXEC_COMMAND_BYTES >> 10} KiB")
    if request.action == "exec" and not request.command:
        raise InvalidError("command: there is nothing to run")
    if request.action == "shell" and request.command[1:]:
        raise InvalidError("command: a shell runs one line")
    if request.action == "connect" and not request.port:
        raise InvalidError("port: give a port from 1 to 65535")


def _check_worker(context: RequestContext, task: str, worker: str) -> None:
    if worker in context.commit_loop.view.proxies:
        raise InvalidError(
            f"job {task} runs at a peer, on {display_name(worker)}, and a peer's jobs cannot be entered"
        )
    if (session := context.commit_loop.gateway.sessions.open.get(worker)) is None:
        raise UnreachableError(f"job {task} is on {worker}, which is not connected", "see dibs worker ls")
    if session.version == "0.1.0":
        raise InvalidError(
            f"job {task} is on {worker}, which runs dibs 0.1.0 and cannot let you into a job",
            "upgrade dibs on that worker",
        )


def _purpose(request: TunnelRequest) -> str:
    purposes = {
        "exec": "ran a command",
        "shell": "ran a command" if request.command else "opened a shell",
        "sftp": "transferred files",
        "connect": f"connected to port {request.port} of {printable(request.host)}",
        "wait": "began ssh or dibs forward",
    }
    return purposes[request.action]


@post("/jobs/{id:str}/tunnels", status_code=200)
async def open_tunnel(context: RequestContext, id: str, data: TunnelRequest) -> TunnelTicket:
    """Open a tunnel into a running job, task or lease.

    The ticket works once, on a new connection: send `GET /v1/tunnel` with the headers `Connection: upgrade`,
    `Upgrade: dibs-tunnel` and `Dibs-Ticket`.
    """
    _check(data)
    leader, process, (number, index) = context.leader, context.process, parse_id(id)
    claim = leader.commit_loop.store.queries.claim(number) if index is None else None
    attempt = _in_lease(context, claim) if claim and claim.kind is Kind.LEASE else _in_job(context, id)
    if attempt is None:
        return TunnelTicket(None, None)
    # An attempt keeps the account and environment of the job that started it, whichever job inherits it.
    resolve_own(context, [str(attempt.job)])
    task, worker = _name(context, attempt), attempt.worker
    _check_worker(context, task, worker)
    streams.check_spare_files()
    tokens = [token for token in (context.token, process.token_cache.workers.get(worker)) if token]
    tunnel = process.tunnels.reserve(
        context.caller.user,
        tunnel_frame(FrameKind.REQUEST, json.encode(data)),
        lambda: (
            process.leader is leader
            and leader.commit_loop.gateway.sessions.knows(worker)
            and all(map(process.token_cache.holds, tokens))
        ),
    )
    try:
        answer = await leader.questions.ask(worker, OpenTunnel(attempt.key, tunnel.worker.ticket))
        if answer is None:
            raise UnreachableError(f"job {task} is on {worker}, which does not answer", "see dibs worker ls")
        if answer.refusal == ATTEMPT_ENDED:
            raise JobEndingError(f"job {task} has ended")
        if answer.refusal:
            raise BusyError(f"job {task} cannot be entered: {printable(answer.refusal[:1000])}")
        await record_entry(context, attempt, _purpose(data), repeats=data.action == "connect")
    except BaseException:
        tunnel.abort()
        raise
    return TunnelTicket(task, tunnel.client.ticket)


routers = [auth.routes("jobs", auth.USERS_AND_ADMINS, [open_tunnel])]

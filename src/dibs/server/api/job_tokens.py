"""Makes and checks the token that each attempt finds in DIBS_JOB_TOKEN.

Its secret is the attempt's key and a MAC of that key, so nothing is stored. The token has the role `job`, and
is worth nothing once its attempt has ended. A route for jobs alone must therefore call `running_task`. On a
route that is also for users, `as_user` lets in a batch script.
"""

import hmac
from dataclasses import replace
from hashlib import blake2b
from urllib.parse import quote

from dibs.core.events import Target
from dibs.core.view import Run
from dibs.model.access.roles import Role, Token
from dibs.model.access.tokens import UNIX, ParsedToken, parse_token
from dibs.model.errors import InvalidError, NotAllowedError
from dibs.model.records import AttemptKey
from dibs.server.api.principal import Principal
from dibs.server.process.state import RequestContext, ServerProcess
from dibs.system import site_sockets

_KEY_BYTES = 12


def _secret(process: ServerProcess, key: bytes) -> bytes:
    return key + blake2b(key, key=process.job_token_key, digest_size=_KEY_BYTES).digest()


class JobTokenMaker:
    """Makes tokens whose addresses the attempt can reach, whichever account it runs under."""

    def __init__(self, process: ServerProcess) -> None:
        self._process = process
        self._owners = (UNIX + quote(process.home.api_socket, errors="surrogateescape"),)
        name = site_sockets.name_of(site_sockets.API, process.home)
        self._others = (f"{UNIX}@{name}",) if process.settings.local_users else ()

    def __call__(self, key: AttemptKey, user: str, here: bool) -> str:
        process = self._process
        local = () if not here else self._owners if user == process.owner else self._others
        secret = _secret(process, (key[0] << 56 | key[1] << 32 | key[2]).to_bytes(_KEY_BYTES))
        return ParsedToken(
            process.fingerprint or bytes(32), secret, (*local, *(s.api for s in process.servers))
        ).token()


def find(process: ServerProcess, text: str) -> Token | None:
    try:
        secret = parse_token(text).secret
    except InvalidError:
        return None
    if not hmac.compare_digest(secret, _secret(process, secret[:_KEY_BYTES])):
        return None
    key = int.from_bytes(secret[:5]), int.from_bytes(secret[5:8]), int.from_bytes(secret[8:_KEY_BYTES])
    return Token("job", Role.JOB, b"", 0, attempt=key)


def as_user(context: RequestContext, any_account: bool) -> RequestContext:
    """Returns the context in which a batch script acts as its user, who is never an admin there.

    Where other users' jobs run under the same account, they could get hold of the token. The script is then
    kept to its own job, unless the site's `submit_from_jobs` says otherwise.
    """
    commit_loop, run = context.commit_loop, _own_run(context)
    job, user, worker = (
        run.task_range.job,
        run.task_range.spec.user,
        commit_loop.view.worker(run.attempt.worker),
    )
    program = commit_loop.store.programs.get(job).program
    if not program.launcher:
        raise NotAllowedError("this job's token can only requeue it, since the job is not a batch script")
    if user in context.process.token_cache.revoked_users:
        raise NotAllowedError(f"an admin has revoked {user}'s access to this site")
    own_account = worker.machine.own_accounts is None or user in worker.machine.own_accounts
    trusted = {"always": True, "own-account": own_account}.get(commit_loop.settings.submit_from_jobs)
    if not (trusted or any_account):
        raise own_job_only(context)
    here, as_root = worker.name == commit_loop.gateway.built_in, user == "root" and program.admin
    return replace(context, caller=Principal(user, False, here, None if trusted else job, as_root))


def own_job_only(context: RequestContext) -> NotAllowedError:
    if context.commit_loop.settings.submit_from_jobs == "never":
        return NotAllowedError("this site lets a job act only on itself", "its submit_from_jobs is never")
    return NotAllowedError(
        "this job can act only on itself, since its worker may run other users' jobs under the same account",
        "set DIBS_TOKEN in the script, or have an admin set submit_from_jobs to always",
    )


def running_task(context: RequestContext) -> tuple[Target, str]:
    """Returns the task that the caller's attempt runs for, and its user. Call it inside a step."""
    task_range = _own_run(context).task_range
    return Target(task_range.job, task_range.first), task_range.spec.user


def _own_run(context: RequestContext) -> Run:
    assert context.token and context.token.attempt
    view, key = context.commit_loop.view, context.token.attempt
    attempt = context.commit_loop.store.queries.attempt(key)
    target = Target(*(attempt and attempt.heir) or key[:2])
    for run in map(view.run_of, view.task_ranges(target)):
        if run and run.attempt.key == key:
            return run
    raise NotAllowedError(f"this token was for attempt {key[2]} of job {key[0]}, which has ended")

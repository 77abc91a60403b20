"""Lets a job make requests about itself, with the token in DIBS_JOB_TOKEN. It needs no login."""

import os
import socket
from contextlib import closing, suppress
from urllib.parse import unquote

from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.client.http.local_site import LocalSite
from dibs.client.http.recovery import retry_through_outage
from dibs.model.access.tokens import JOB_TOKEN_VARIABLE, UNIX, parse_token
from dibs.model.errors import InvalidError, UnreachableError, error_context
from dibs.system import site_sockets
from dibs.system.home import Home, socket_address
from dibs.system.peer_credentials import peer_uid

_USE_A_STATUS = "exit with a status that --requeue-on names"
_USE_A_LOGIN = "set DIBS_TOKEN in the script, to a token with an address that the job can reach"
_UNMAPPED_UID = 65534
"""In a sandbox, this stands for every account but the job's own."""


class _JobSite(LocalSite):
    """The site of a job's token: at its Unix socket if the job can reach that, and otherwise over TCP."""

    def __init__(self, token: str, way_out: str) -> None:
        self._way_out = way_out
        with error_context(JOB_TOKEN_VARIABLE):
            self._ticket = parse_token(token)
        self.addresses, self.headers = ["dibs"], {"authorization": f"Bearer {self._ticket.token()}"}

    def connect(self) -> socket.socket:
        """Waits for a server that is restarting, since a job cannot start one."""
        return retry_through_outage(self._connect_now)

    def _connect_now(self) -> socket.socket:
        addresses = self._ticket.addresses
        over_tcp = tuple(one for one in addresses if one and not one.startswith(UNIX))
        paths = [
            unquote(one[len(UNIX) :], errors="surrogateescape") for one in addresses if one.startswith(UNIX)
        ]
        paths = [path for path in paths if path.startswith("@") or os.path.isdir(os.path.dirname(path))]
        if not (paths or over_tcp):
            raise InvalidError("this job has no way to reach its server, as in a container", self._way_out)
        for path in paths:
            with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
                connection.connect("\0" + path[1:] if path.startswith("@") else socket_address(path))
                if not path.startswith("@") or _is_servers(connection, path):
                    return connection.dup()
        if not over_tcp:
            raise UnreachableError("this job's server is not running")
        from dibs.client.http.leader_discovery import Remote

        return Remote(Home(), self._ticket._replace(addresses=over_tcp).token()).connect()


def _is_servers(connection: socket.socket, name: str) -> bool:
    """Whether the account in an abstract socket's name listens on it. Any could while the server is away."""
    return peer_uid(connection) in (site_sockets.uid_in(name), _UNMAPPED_UID)


def script_connection() -> Connection | None:
    """Connects as the batch script that this process belongs to, unless it has set DIBS_TOKEN."""
    variables = os.environ
    own_id = variables.get("SLURM_ARRAY_JOB_ID") or variables.get("SLURM_JOB_ID")
    if not (own_id and own_id == variables.get("DIBS_JOB_ID")) or variables.get("DIBS_TOKEN"):
        return None
    if not (token := variables.get(JOB_TOKEN_VARIABLE)):
        raise InvalidError("a job at a peer or on an older server cannot reach its site", _USE_A_LOGIN)
    return Connection(Home(), remote=_JobSite(token, _USE_A_LOGIN))


def is_own_id(job_id: str) -> bool:
    """Whether an id names the task that this process belongs to, and no other task of an array.

    A job inherits no DIBS_TOKEN. If it has one, it means to act as that user, and perhaps at another site.
    """
    job, index, item = map(os.environ.get, ("DIBS_JOB_ID", "DIBS_TASK_INDEX", "DIBS_ITEM"))
    own = job_id == f"{job}.{index}" or (job_id == job and not item)
    own |= job_id == os.environ.get("SLURM_JOB_ID") and job == os.environ.get("SLURM_ARRAY_JOB_ID")
    return own and bool(os.environ.get(JOB_TOKEN_VARIABLE)) and not os.environ.get("DIBS_TOKEN")


def request_requeue() -> list[str]:
    """Asks the server to requeue this task, and returns its notes."""
    if not (token := os.environ.get(JOB_TOKEN_VARIABLE)):
        if "DIBS_JOB_ID" not in os.environ:
            raise InvalidError("this is not inside a job", "name the job to requeue")
        raise InvalidError(
            "a function call, or a job at a peer or on an older server, cannot requeue itself",
            _USE_A_STATUS,
        )
    with closing(Connection(Home(), remote=_JobSite(token, _USE_A_STATUS))) as connection:
        return retry_through_outage(lambda: connection.call(requests.requeue_self())).get("notes", [])


def requeue() -> None:
    """Has the job that calls this stopped and queued again, behind the jobs that wait.

    Save a checkpoint first. The job gets SIGTERM at about the time that this function returns, and is
    requeued however it then exits.
    """
    from dibs.client.sync import log_note

    for note in request_requeue():
        log_note(note)

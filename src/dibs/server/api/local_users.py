"""Identifies the callers on the socket of `--local-users`, by the account that the kernel reports."""

import asyncio
import os
import pwd
import socket
from contextlib import suppress
from typing import TYPE_CHECKING

from dibs.config.settings import check_name
from dibs.model.access.roles import Token
from dibs.model.errors import NotAllowedError, StoreError, UnreachableError
from dibs.server.api import token_cache
from dibs.system import clock, site_sockets
from dibs.system.peer_credentials import peer_is_sandboxed, peer_uid

if TYPE_CHECKING:
    from dibs.server.process.state import ServerProcess

STATE_KEY = "local_caller"
"""The key in a request's ASGI state. A request that has it came through this socket, and not the owner's."""
_USE_A_TOKEN = "use a token instead, with dibs login TOKEN or DIBS_TOKEN"


class LocalCaller:
    """The process at the other end of one connection."""

    def __init__(self, connection: socket.socket) -> None:
        self._uid = peer_uid(connection)
        self._sandboxed = peer_is_sandboxed(connection)
        self._user: str | None = None

    async def token(self, process: "ServerProcess") -> Token:
        """Returns a token that stands for the caller, and records a user who has not come before."""
        # Looking up an account may ask a directory service, which must not stall the event loop.
        user = self._user = self._user or await asyncio.to_thread(self._identify)
        process.check_store()
        if not (leader := process.leading):
            raise UnreachableError(
                "this server is a standby, and only the leader takes local users", _USE_A_TOKEN
            )
        commit_loop, cache = leader.commit_loop, process.token_cache
        if user not in cache.local_users and user not in cache.revoked_users:
            with suppress(StoreError):  # On a full disk, the user must still be able to cancel jobs.
                await commit_loop.transact(
                    lambda: commit_loop.store.access.note_local_user(user, clock.now())
                )
                cache.local_users.add(user)
        return token_cache.for_local_user(user)

    def _identify(self) -> str:
        """Returns the caller's user name. Refuses any account under which other users' jobs may run."""
        if self._uid == os.getuid():
            raise NotAllowedError(
                "the server's own account cannot be a local user, since jobs may run under it",
                "set DIBS_HOME to the server's home",
            )
        if self._sandboxed:
            raise NotAllowedError("a process in a sandbox or container cannot be a local user", _USE_A_TOKEN)
        try:
            name = pwd.getpwuid(self._uid).pw_name
        except KeyError:
            raise NotAllowedError(f"uid {self._uid} has no account on this machine", _USE_A_TOKEN) from None
        shared_workers = site_sockets.find(site_sockets.SHARED_WORKER)
        if name == "nobody" or any(worker.uid == self._uid for worker in shared_workers):
            raise NotAllowedError(
                f"{name} cannot be a local user, since other users' jobs run under that account", _USE_A_TOKEN
            )
        check_name("user", name)
        return name

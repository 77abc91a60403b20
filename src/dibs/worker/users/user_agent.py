"""The user agent: the process that `dibs worker attach` starts, as `python -m dibs.worker.attendant`.

The agent runs under a user's own account, and serves a worker that runs under another. It starts keepers for
that user's jobs, moves and deletes their files, and kills what a dead keeper leaves.
"""

import asyncio
import json
import logging
import os
import socket
import threading
from contextlib import suppress

from msgspec import DecodeError

import dibs
from dibs.model.errors import BusyError
from dibs.model.text.escaping import unpack
from dibs.system import daemon, tree_io
from dibs.system.home import Home, read_saved
from dibs.system.peer_credentials import peer_uid
from dibs.worker.keeper.confinement import cgroup
from dibs.worker.machine import linux
from dibs.worker.pool import keeper_files, orphans
from dibs.worker.users import file_relay, protocol
from dibs.worker.users.protocol import Attach, DeleteFolders, KillOrphans, RelayFiles, Spawn

log = logging.getLogger(__name__)

_RETRY_S = 0.3


def _why_no_cgroups() -> str | None:
    try:
        cgroup.check_systemd()
    except cgroup.NotDelegatedError as error:
        return str(error)
    return None


class UserAgent:
    """Stays connected to the worker, and carries out its requests under the user's account."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._socket_name, self._uid = json.loads(read_saved(home.setup) or b"")
        self._keepers: set[int] = set()

    async def run(self) -> None:
        while True:
            with protocol.new_socket() as connection, suppress(OSError, DecodeError):
                connection.connect(f"\0{self._socket_name}")
                # Anyone could listen under that name while the worker is away.
                if peer_uid(connection) == self._uid:
                    protocol.send(connection, Attach(self._home.path, dibs.__version__, _why_no_cgroups()))
                    log.info("attached")
                    await self._serve(connection)
            orphans.reap()
            await asyncio.sleep(_RETRY_S)

    async def _serve(self, connection: socket.socket) -> None:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        while True:
            readable.clear()
            loop.add_reader(connection, readable.set)
            await readable.wait()
            loop.remove_reader(connection)
            message, fds = protocol.receive(connection, 3)
            orphans.reap()
            if isinstance(message, Spawn):
                self._spawn(message.keeper, fds)
            elif isinstance(message, KillOrphans):
                self._keepers -= {message.session}
                await orphans.kill(message.keeper, message.session, lambda: self._keepers)
                protocol.send(connection, message)
            elif isinstance(message, DeleteFolders):
                for folder in message.folders:
                    await asyncio.to_thread(tree_io.remove, f"{self._home.path}/{folder}")
            elif isinstance(message, RelayFiles):
                threading.Thread(target=_relay_files, args=(message, fds[0]), daemon=True).start()

    def _spawn(self, keeper_id: str, fds: list[int]) -> None:
        try:
            self._keepers = {pid for pid in self._keepers if os.path.exists(f"/proc/{pid}")}
            self._keepers.add(keeper_files.spawn(self._home, keeper_id, *fds))
        except OSError as error:
            log.error("cannot start a keeper: %s", error)
        finally:
            for fd in fds:
                os.close(fd)


def _relay_files(order: RelayFiles, fd: int) -> None:
    with socket.socket(fileno=fd) as connection, suppress(OSError):
        if order.outputs is None:
            file_relay.receive_inputs(connection, unpack(order.folder))
        else:
            file_relay.send_outputs(connection, unpack(order.folder), order.outputs, order.action)


def serve(home: Home, mode: str, ready: daemon.Ready) -> None:
    if not daemon.lock(home.worker_lock, 1, dibs.__version__):
        raise BusyError(f"a user agent is already running in {home.path}")
    linux.become_subreaper()
    agent = UserAgent(home)
    ready({})
    with suppress(KeyboardInterrupt):
        asyncio.run(agent.run())

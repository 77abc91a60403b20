"""Decides whom a job runs as, and keeps in touch with the people who have attached to this worker."""

import asyncio
import logging
import os
import secrets
import shutil
import socket
from collections.abc import Callable
from contextlib import suppress

from msgspec import DecodeError

from dibs.link import unix
from dibs.model.errors import InvalidError
from dibs.model.home import Home, account_name, read_saved, save
from dibs.model.messages import Start
from dibs.model.settings import Setup
from dibs.worker import attaching, sandbox
from dibs.worker.attaching import Attach, Bury, Discard, Spawn
from dibs.worker.journal import Launch

log = logging.getLogger(__name__)

_NOBODY = "nobody"
_RETURN_S = 1.0
"""How long those who were attached to the last worker get to find this one."""
_LEASES_AT_A_TIME = 1000


class People:
    def __init__(self, home: Home, setup: Setup, changed: Callable[[], None]) -> None:
        self._home = home
        self._setup = setup
        self._changed = changed
        self._root = os.getuid() == 0
        self._sandbox = sandbox.prepare(home) if setup.shared and setup.isolation else None
        self._attached: dict[str, tuple[socket.socket, str]] = {}
        self._buried: set[str] = set()
        os.makedirs(home.people, 0o700, exist_ok=True)
        if not (mark := read_saved(path := f"{home.people}/.mark")):
            save(path, mark := secrets.token_hex(8).encode())
        self._name = f"dibs-{mark.decode()}"
        self._public = f"/var/tmp/{self._name}"
        """Holds the workspaces of other accounts, which could not reach into the home of a root worker."""
        self.door = (self._name, os.getuid()) if setup.attachable and not self._root else None

    @property
    def users(self) -> tuple[str, ...] | None:
        return None if self._root or self._setup.shared else (self._setup.owner, *self.attached)

    @property
    def attached(self) -> tuple[str, ...]:
        return tuple(sorted(self._attached))

    @property
    def workspaces(self) -> dict[str, str]:
        attached = {user: folder for user, (_, folder) in self._attached.items()}
        own = self._home.workspaces
        return {"": self._public if self._root else own, self._setup.owner: own} | attached

    def is_attached(self, user: str) -> bool:
        return user in self._attached

    def logs(self, user: str) -> str:
        return f"{self._home.people}/{user}"

    def launch(self, start: Start) -> Launch | str:
        """How to run it, or why it cannot run here."""
        user, workspaces = start.user, self._home.workspaces
        if start.workspace is not None:
            os.makedirs(f"{workspaces}/{start.workspace}", 0o700, exist_ok=True)
        if user in self._attached:
            return Launch(start, self._attached[user][1])
        if user == self._setup.owner and (start.admin or not self._root):
            return Launch(start, workspaces)
        if self._root:
            if start.workspace is not None:
                self._make_public()
            return Launch(start, self._public, _NOBODY if self._setup.shared else user, self._sandbox)
        if self._setup.shared:
            return Launch(start, workspaces, sandbox=self._sandbox)
        return f"{self._setup.name} does not run {user}'s jobs"

    def _make_public(self) -> None:
        with suppress(FileExistsError):
            os.mkdir(self._public)
        if os.lstat(self._public).st_uid != 0 or os.path.islink(self._public):
            raise PermissionError(0, f"{self._public} belongs to someone else")
        os.chmod(self._public, 0o711)

    def discard_workspaces(self, leases: list[int]) -> None:
        """Call it in a thread."""
        ours = os.path.isdir(self._public) and os.lstat(self._public).st_uid == os.getuid()
        for folder in (self._home.workspaces, *[self._public] * ours):
            for lease in leases:
                shutil.rmtree(f"{folder}/{lease}", ignore_errors=True)
        for connection, _ in list(self._attached.values()):
            for first in range(0, len(leases), _LEASES_AT_A_TIME):
                with suppress(OSError):
                    attaching.send(connection, Discard(leases[first : first + _LEASES_AT_A_TIME]))

    async def open_door(self) -> None:
        if not self.door:
            return
        listener, loop = attaching.new_socket(), asyncio.get_running_loop()
        try:
            listener.bind(f"\0{self._name}")
        except OSError as error:
            raise InvalidError(f"cannot listen for people who attach: {error.strerror}") from None
        listener.listen()
        listener.setblocking(False)
        loop.add_reader(listener, self._accept, listener)
        known, deadline = {n for n in os.listdir(self._home.people) if n[0] != "."}, loop.time() + _RETURN_S
        while not known <= self._attached.keys() and loop.time() < deadline:
            await asyncio.sleep(0.02)

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError):
            connection, _ = listener.accept()
            connection.setblocking(False)
            # A job on a shared worker has the worker's own account, and must not pass for its owner.
            if (uid := unix.peer_uid(connection)) == os.getuid():
                connection.close()
            else:
                asyncio.get_running_loop().add_reader(connection, self._hear, connection, account_name(uid))

    def _hear(self, connection: socket.socket, user: str) -> None:
        try:
            message, _ = attaching.receive(connection)
            if isinstance(message, Attach):
                os.makedirs(self.logs(user), exist_ok=True)
                os.chmod(self.logs(user), 0o777)  # Only a keeper that is handed it can reach it.
        except BlockingIOError:
            return
        except (OSError, DecodeError, UnicodeError):
            self._part(connection, user)
            return
        if isinstance(message, Attach):
            self._attached[user] = connection, message.workspaces
            log.info("%s attached", user)
            self._changed()
        elif isinstance(message, Bury):
            self._buried.add(f"{user}/{message.keeper}")

    def _part(self, connection: socket.socket, user: str) -> None:
        asyncio.get_running_loop().remove_reader(connection)
        if user in self._attached and self._attached[user][0] is connection:
            del self._attached[user]
            log.info("%s detached", user)
            self._changed()
        connection.close()

    def spawn_keeper(self, user: str, keeper_id: str, listener: int, journal: int) -> None:
        logs = os.open(self.logs(user), os.O_RDONLY | os.O_DIRECTORY)
        try:
            attaching.send(self._attached[user][0], Spawn(keeper_id), [listener, journal, logs])
        finally:
            os.close(logs)

    async def bury(self, user: str, keeper_id: str, session: int, is_empty: Callable[[], bool]) -> None:
        """Only their attendant can end their processes. Without one, these have to end by themselves."""
        asked = None
        while f"{user}/{keeper_id}" not in self._buried:
            if user not in self._attached:
                if is_empty():
                    return
            elif asked is not self._attached[user][0]:
                with suppress(OSError):
                    attaching.send(asked := self._attached[user][0], Bury(keeper_id, session))
            await asyncio.sleep(0.05 if user in self._attached else 1)
        self._buried.remove(f"{user}/{keeper_id}")

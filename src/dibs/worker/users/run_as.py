"""Decides which account a job runs as, and stays connected to the users who have attached to this worker."""

import asyncio
import logging
import os
import secrets
import shutil
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec import DecodeError

from dibs.config.settings import WorkerSettings
from dibs.model.file_trees import FileTroubleError
from dibs.model.protocol.worker_messages import IMAGE_FILE, CannotRunHere, Start
from dibs.model.records import AttemptKey
from dibs.model.resources import device_ids
from dibs.model.text.escaping import pack, printable
from dibs.system import tree_io
from dibs.system.home import Home, account_name, read_saved, save
from dibs.system.peer_credentials import peer_uid
from dibs.worker.containers import engines
from dibs.worker.keeper import sandbox
from dibs.worker.keeper.protocol import Launch
from dibs.worker.machine.gpus.inventory import Gpus
from dibs.worker.users import protocol
from dibs.worker.users.protocol import Attach, DeleteFolders, KillOrphans, RelayFiles, Spawn

log = logging.getLogger(__name__)

_NOBODY = "nobody"
_REATTACH_S = 1.0
"""How long a starting worker waits for the users who were attached to the previous one to reconnect."""
_FOLDERS_AT_A_TIME = 1000
_REASON_CHARS = 200


class RunAs:
    """Plans each attempt's account, sandbox and folder, and sends requests to attached users' agents."""

    def __init__(
        self,
        home: Home,
        settings: WorkerSettings,
        gpus: Gpus,
        on_users_changed: Callable[[], None],
    ) -> None:
        self._home = home
        self._settings = settings
        self._on_users_changed = on_users_changed
        self._root = os.getuid() == 0
        self._sandbox = sandbox.prepare(home) if settings.shared and settings.isolation else None
        self._attached: dict[str, tuple[socket.socket, str]] = {}
        self._agents: dict[str, Attach] = {}
        self._cleaned_up: set[str] = set()
        os.makedirs(home.user_folders, 0o700, exist_ok=True)
        if not (mark := read_saved(path := f"{home.user_folders}/.mark")):
            save(path, mark := secrets.token_hex(8).encode())
        self._name = f"dibs-{mark.decode()}"
        self._public = f"/var/tmp/{self._name}"
        """The folder for other accounts' workspaces, as they cannot enter the home of a root worker."""
        self._gpus = gpus
        self.engine, self.apptainer = engines.engine(settings.container_engine), shutil.which("apptainer")
        if settings.container_engine and not self.engine:
            log.warning(
                "%s is missing or does not answer, so no images are run with it", settings.container_engine
            )
        # Nobody can attach to a shared worker. Its jobs have the worker's own account, so any of them could
        # listen on this socket in its place.
        self.attach_socket = (
            (self._name, os.getuid()) if settings.attachable and not (self._root or settings.shared) else None
        )

    @property
    def users(self) -> tuple[str, ...] | None:
        """The users whose jobs this worker can run, or None if it can run anyone's."""
        return None if self._root or self._settings.shared else (self._settings.owner, *self.attached)

    @property
    def own_accounts(self) -> tuple[str, ...] | None:
        """The users whose jobs are safe from other users' jobs, or None if everyone's are."""
        if not self._settings.shared:
            return None
        return (self._settings.owner,) if self._sandbox else ()

    @property
    def attached(self) -> tuple[str, ...]:
        return tuple(sorted(self._attached))

    @property
    def workspaces(self) -> dict[str, str]:
        """The folder that holds each user's workspaces. The key "" stands for all other users."""
        attached = {user: f"{home}/workspaces" for user, (_, home) in self._attached.items()}
        own = self._home.workspaces
        return {"": self._public if self._root else own, self._settings.owner: own} | attached

    @property
    def without_cgroups(self) -> dict[str, str]:
        """The attached users whose jobs can get no cgroup, each with the reason."""
        reasons = {user: self._agents[user].why_no_cgroups for user in self.attached}
        return {user: printable(why[:_REASON_CHARS]) for user, why in reasons.items() if why}

    def is_attached(self, user: str) -> bool:
        return user in self._attached

    def logs(self, user: str) -> str:
        """Returns the folder in which an attached user's keepers write logs."""
        return f"{self._home.user_folders}/{user}"

    def launch(self, start: Start) -> Launch | CannotRunHere:
        """Decides how to run an attempt, or returns the reason why it cannot run here."""
        user, files, base, public = start.user, start.files, self._home.path, False
        launch = Launch(start, self._home.workspaces, gpu_vendor=self._gpus.vendor)
        if launch.gpu_vendor and (ids := device_ids(start.grant)):
            start.variables["CUDA_VISIBLE_DEVICES"] = self._gpus.visible_devices(ids)
        if start.workspace is not None:
            os.makedirs(f"{launch.workspaces}/{start.workspace}", 0o700, exist_ok=True)
        if user in self._attached:
            if self._agents[user].version == "0.1.0" and (unknown := self._unknown_to_old_agent(start)):
                detail = f"{user}'s agent on {self._settings.name} is too old for {unknown}"
                return CannotRunHere(start.key, detail, whole_job=True)
            base = self._attached[user][1]
            launch.workspaces = f"{base}/workspaces"
        elif user == self._settings.owner and (start.admin or not self._root):
            pass
        elif self._root:
            launch.account, launch.sandbox = _NOBODY if self._settings.shared else user, self._sandbox
            base, launch.workspaces, public = self._public, self._public, True
        elif self._settings.shared:
            launch.sandbox = self._sandbox
        else:
            detail = f"{self._settings.name} does not run {user}'s jobs"
            return CannotRunHere(start.key, detail, whole_job=True)
        if files and files.private:
            launch.folder = f"{base}/{_private_folder(start.key)}"
        if public and (launch.folder or start.workspace is not None or (files and files.image)):
            self._make_public()
        if files and files.image:
            launch.engine = self.apptainer if files.image.endswith(IMAGE_FILE) else self.engine
            if launch.sandbox or not launch.engine:
                detail = f"{self._settings.name} cannot run {user}'s containers"
                return CannotRunHere(start.key, detail, whole_job=True)
            launch.gpu_uuids = self._gpus.uuids
            launch.gpu_files = {one: card.device_files or () for one, card in self._gpus.cards.items()}
        return launch

    def _unknown_to_old_agent(self, start: Start) -> str | None:
        """Returns a flag that the keepers of a user agent of 0.1.0 would ignore, if the attempt has one."""
        flags = {
            "--log-file": start.log_file,
            "--stdin -": start.stdin_pipe,
            "--enforce": self._settings.enforce,
            "a build's actions": start.files and start.files.action,
        }
        return next((flag for flag, given in flags.items() if given), None)

    def open_file_relay(
        self, user: str, folder: str, outputs: list[str] | None, action: bool = False
    ) -> socket.socket:
        """Opens a connection to the user's agent, for `dibs.worker.users.file_relay`."""
        if user not in self._attached:
            raise FileTroubleError(f"{user} is no longer attached to {self._settings.name}")
        ours, theirs = socket.socketpair()
        with theirs:
            protocol.send(
                self._attached[user][0], RelayFiles(pack(folder), outputs, action), [theirs.fileno()]
            )
        return ours

    def _make_public(self) -> None:
        with suppress(FileExistsError):
            os.mkdir(self._public)
        if os.lstat(self._public).st_uid != 0 or os.path.islink(self._public):
            raise PermissionError(0, f"{self._public} belongs to someone else")
        os.chmod(self._public, 0o711)

    def delete_folders(
        self, leases: Sequence[int] = (), jobs: Sequence[int] = (), attempts: Sequence[AttemptKey] = ()
    ) -> None:
        """Deletes workspaces and private folders, whichever account owns them. Call it in a thread."""
        work = [*(f"work/{job}" for job in jobs), *map(_private_folder, attempts)]
        names = [*work, *(f"workspaces/{lease}" for lease in leases)]
        paths = [f"{self._home.path}/{name}" for name in names]
        if os.path.isdir(self._public) and os.lstat(self._public).st_uid == os.getuid():
            paths += (f"{self._public}/{name}" for name in (*work, *leases))
        for path in paths:
            tree_io.remove(path)
        for connection, _ in list(self._attached.values()):
            for first in range(0, len(names), _FOLDERS_AT_A_TIME):
                with suppress(OSError):
                    protocol.send(connection, DeleteFolders(names[first : first + _FOLDERS_AT_A_TIME]))

    async def listen_for_users(self) -> None:
        """Opens the socket at which users attach, and waits briefly for those who were attached before."""
        if not self.attach_socket:
            return
        listener, loop = protocol.new_socket(), asyncio.get_running_loop()
        try:
            listener.bind(f"\0{self._name}")
        except OSError as error:
            log.error("users cannot attach, because the socket cannot be opened: %s", error.strerror)
            self.attach_socket = None
            return
        listener.listen()
        listener.setblocking(False)
        loop.add_reader(listener, self._accept, listener)
        known, deadline = (
            {n for n in os.listdir(self._home.user_folders) if n[0] != "."},
            loop.time() + _REATTACH_S,
        )
        while not known <= self._attached.keys() and loop.time() < deadline:
            await asyncio.sleep(0.02)

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError):
            connection, _ = listener.accept()
            connection.setblocking(False)
            # A job on a shared worker has the worker's own account, and must not pose as its owner.
            if (uid := peer_uid(connection)) == os.getuid():
                connection.close()
            else:
                asyncio.get_running_loop().add_reader(
                    connection, self._on_readable, connection, account_name(uid)
                )

    def _on_readable(self, connection: socket.socket, user: str) -> None:
        try:
            message, _ = protocol.receive(connection)
            if isinstance(message, Attach):
                os.makedirs(self.logs(user), exist_ok=True)
                os.chmod(self.logs(user), 0o777)  # Only a keeper that is handed the folder can reach it.
        except BlockingIOError:
            return
        except (OSError, DecodeError, UnicodeError):
            self._detach(connection, user)
            return
        if isinstance(message, Attach):
            self._attached[user] = connection, message.home
            self._agents[user] = message
            log.info("%s attached", user)
            self._on_users_changed()
        elif isinstance(message, KillOrphans):
            self._cleaned_up.add(f"{user}/{message.keeper}")

    def _detach(self, connection: socket.socket, user: str) -> None:
        asyncio.get_running_loop().remove_reader(connection)
        if user in self._attached and self._attached[user][0] is connection:
            del self._attached[user]
            log.info("%s detached", user)
            self._on_users_changed()
        connection.close()

    def spawn_keeper(self, user: str, keeper_id: str, listener: int, journal: int) -> None:
        logs = os.open(self.logs(user), os.O_RDONLY | os.O_DIRECTORY)
        try:
            protocol.send(self._attached[user][0], Spawn(keeper_id), [listener, journal, logs])
        finally:
            os.close(logs)

    async def kill_orphans(
        self, user: str, keeper_id: str, session: int | None, is_empty: Callable[[], bool]
    ) -> None:
        """Waits until the processes of an attached user's dead keeper have gone.

        Only that user's agent can kill them. While the user is detached, they have to end by themselves.
        """
        asked = None
        while f"{user}/{keeper_id}" not in self._cleaned_up:
            if user not in self._attached:
                if is_empty():
                    return
            elif asked is not self._attached[user][0]:
                with suppress(OSError):
                    protocol.send(asked := self._attached[user][0], KillOrphans(keeper_id, session))
            await asyncio.sleep(0.05 if user in self._attached else 1)
        self._cleaned_up.remove(f"{user}/{keeper_id}")


def _private_folder(key: AttemptKey) -> str:
    return f"work/{key[0]}/{key[1]}.{abs(key[2])}"

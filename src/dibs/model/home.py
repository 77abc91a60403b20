"""Where a site keeps its state. This uses `os.path`, because commands must start quickly."""

import os
from functools import cache

from dibs.model.errors import InvalidError

KEEPER_VARIABLE = "DIBS_KEEPER"
"""Holds the id of a job's keeper, so that the job's processes can be found if the keeper dies."""
_SOCKET_PATH_BYTES = 100


class Home:
    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = os.path.abspath(os.path.expanduser(path or os.environ.get("DIBS_HOME") or _default()))
        self.config = self._file("config.toml")
        self.flags = self._file("last-start.json")
        self.store = self._file("dibs.db")
        self.logs = self._file("logs")
        self.keepers = self._file("keepers")
        self.server_log = self._file("server.log")
        self.api_socket = self._file("api.sock")
        self.worker_socket = self._file("workers.sock")
        self.start_lock = self._file("start.lock")
        self.server_lock = self._file("server.lock")
        self.worker_lock = self._file("worker.lock")

    def _file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def create(self) -> None:
        try:
            os.makedirs(self.path, mode=0o700, exist_ok=True)
            status = os.stat(self.path)
        except OSError as error:
            raise InvalidError(
                f"cannot use {self.path} as the home of dibs: {error.strerror}", "set DIBS_HOME to a folder"
            ) from None
        if status.st_uid != os.getuid():
            raise InvalidError(
                f"{self.path} belongs to another user", "set DIBS_HOME to a folder of your own"
            )
        if status.st_mode & 0o077:
            os.chmod(self.path, 0o700)

    def keeper_file(self, keeper_id: str, kind: str) -> str:
        return f"{self.keepers}/{keeper_id}.{kind}"

    def workspace(self, lease: int) -> str:
        return f"{self.path}/workspaces/{lease}"

    def job_logs(self, job: int) -> str:
        return f"{self.logs}/{job}"

    def log(self, key: tuple[int, int, int], stream: str) -> str:
        return f"{self.logs}/{key[0]}/{key[1]}.{key[2]}.{stream}"


def _default() -> str:
    import platformdirs

    return os.path.join(platformdirs.user_state_dir("dibs"), os.uname().nodename)


def open_private(path: str, flags: int) -> int:
    """Opens a file that only its owner may read. It suits `open(opener=...)`."""
    return os.open(path, flags, 0o600)


def socket_address(path: str) -> str:
    """A name for the socket at this path that is short enough for the kernel."""
    if len(os.fsencode(path)) <= _SOCKET_PATH_BYTES:
        return path
    folder, name = os.path.split(path)
    return f"/proc/self/fd/{_folder_fd(folder, os.stat(folder).st_ino)}/{name}"


@cache
def _folder_fd(folder: str, inode: int) -> int:
    return os.open(folder, os.O_RDONLY | os.O_DIRECTORY)

"""The paths in DIBS_HOME, where dibs keeps its state. Commands must start quickly, so this uses `os.path`."""

import os
from functools import cache

from dibs.model.errors import InvalidError

KEEPER_VARIABLE = "DIBS_KEEPER"
"""The variable with the id of a job's keeper, by which the job's processes are found if the keeper dies."""
FLEET_VARIABLE = "DIBS_FLEET"
"""The variable that is set in jobs on a worker of a fleet, where no command may start a personal server."""
NAMESPACE_VARIABLE = "DIBS_NAMESPACE"
"""Commands and sites on one machine find each other only if they have the same value in this variable."""
STREAMS = ("stdout", "stderr")
TIMES = "times"
LOG_FILES = (*STREAMS, TIMES)
"""The log files of an attempt: its output, and the file with the time at which each piece was written."""
_SOCKET_PATH_BYTES = 100
_SPARE_BYTES = 8 * 2**20


class Home:
    """The folder DIBS_HOME, with the path of each file in it."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = os.path.abspath(os.path.expanduser(path or os.environ.get("DIBS_HOME") or _default()))
        self.config = self._file("config.toml")
        self.flags = self._file("last-start.json")
        self.store = self._file("dibs.db")
        self.reserve = self._file("reserve")
        self.logs = self._file("logs")
        self.keepers = self._file("keepers")
        self.copies = self._file("copies")
        self.workspaces = self._file("workspaces")
        self.files = self._file("files")
        self.cache = self._file("cache")
        self.work = self._file("work")
        self.user_folders = self._file("people")
        self.server_log = self._file("server.log")
        self.worker_log = self._file("worker.log")
        self.identity = self._file("server.json")
        self.setup = self._file("worker.json")
        self.enforcement = self._file("enforcement.json")
        self.gpu_pause_trouble = self._file("gpu-pause-trouble.json")
        self.joined = self._file("joined")
        self.attached = self._file("attached")
        self.login = self._file("login")
        self.local_login = self._file("local-login.json")
        self.owner_login = self._file("owner-login")
        self.known_servers = self._file("known-servers.json")
        self.certificate = self._file("site.crt")
        self.tls_key = self._file("server.pem")
        self.nats_config = self._file("nats.conf")
        self.nats_pid = self._file("nats.pid")
        self.api_socket = self._file("api.sock")
        self.worker_socket = self._file("workers.sock")
        self.start_lock = self._file("start.lock")
        self.server_lock = self._file("server.lock")
        self.worker_lock = self._file("worker.lock")

    def __setstate__(self, state: dict[str, str]) -> None:
        """Works the paths out again, because a pickle from an earlier release lacks some of them."""
        Home.__init__(self, state["path"])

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


def log_path(folder: str, key: tuple[int, int, int], stream: str) -> str:
    """Returns the path of an attempt's log.

    The steps that prepare an attempt have the negative of its number, and write to the same logs.
    """
    return f"{folder}/{key[0]}/{key[1]}.{abs(key[2])}.{stream}"


def numbered(folder: str) -> list[int]:
    """Lists the job or lease ids that name entries of a folder."""
    try:
        return [int(name) for name in os.listdir(folder) if name.isdecimal() and len(name) < 18]
    except OSError:
        return []


def is_nearly_full(folder: str) -> bool:
    """Whether a folder's disk is nearly full. Logs then stop growing, so the server and other jobs can go
    on.
    """
    try:
        disk = os.statvfs(folder)
    except FileNotFoundError:  # Someone may have deleted the folder to free space.
        return False
    return bool(disk.f_blocks) and disk.f_bavail * disk.f_frsize < _SPARE_BYTES


def account_name(uid: int | None = None) -> str:
    import pwd

    uid = os.getuid() if uid is None else uid
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def host_name() -> str:
    return os.uname().nodename.partition(".")[0] or "local"


def _default() -> str:
    import platformdirs

    return os.path.join(platformdirs.user_state_dir("dibs"), os.uname().nodename)


def open_private(path: str, flags: int) -> int:
    """Opens a file that only its owner may read. The function suits `open(opener=...)`."""
    return os.open(path, flags, 0o600)


def save(path: str, content: bytes) -> None:
    """Replaces a private file, so that a crash leaves either the old content or the new."""
    with open(partial := f"{path}.{os.getpid()}.new", "wb", opener=open_private) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    os.replace(partial, path)


def read_saved(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise InvalidError(f"cannot read {path}: {error.strerror}") from None


def socket_address(path: str) -> str:
    """Returns an address for the socket at this path that is short enough for the kernel."""
    if len(os.fsencode(path)) <= _SOCKET_PATH_BYTES:
        return path
    folder, name = os.path.split(path)
    return f"/proc/self/fd/{_folder_fd(folder, os.stat(folder).st_ino)}/{name}"


@cache
def _folder_fd(folder: str, inode: int) -> int:
    return os.open(folder, os.O_RDONLY | os.O_DIRECTORY)

"""Copies an attempt's output to the file that its user named with `--log-file`.

The keeper writes the file, so the job's streams stay as they are and its image needs no `tee`. The keeper may
be root, or outside the job's sandbox, so it takes care to write only where the job itself could.
"""

import errno
import os
import stat
from contextlib import ExitStack, suppress

from dibs.model.text.escaping import printable, unpack
from dibs.worker.keeper import sandbox
from dibs.worker.keeper.job_process import SpawnError
from dibs.worker.keeper.protocol import Launch
from dibs.worker.users.accounts import Account, acting_as

_FOLDER = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
_FILE = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


class UserLog:
    """A file to which both streams are appended. If a write fails, the job goes on without the file."""

    def __init__(self, launch: Launch, account: Account | None) -> None:
        """Raises SpawnError if the file cannot be opened."""
        start, self._account = launch.start, account
        self._path = os.path.join(folder := unpack(start.cwd), given := unpack(start.log_file or ""))
        self._error: OSError | None = None
        umask = os.umask(start.umask)
        try:
            with acting_as(account):
                if not os.path.isabs(given):
                    os.stat(folder)  # A job with a private folder may run where its submitter's is missing.
                path = os.path.realpath(self._path)
                if path.startswith(("/proc/", "/sys/")) or (
                    launch.sandbox and not sandbox.lets_write(launch.sandbox, path)
                ):
                    raise PermissionError(errno.EACCES, "jobs may not write there")
                self._fd = _open_without_links(path)
        except OSError as error:
            raise SpawnError(f"cannot write the log file {self._path[:800]}: {error.strerror}") from None
        finally:
            os.umask(umask)

    def write(self, data: bytes) -> None:
        try:
            with acting_as(self._account):  # Root would pass over the account's disk quota.
                while data and not self._error:
                    data = data[os.write(self._fd, data) :]
        except OSError as error:
            self._error = error

    def close(self) -> str | None:
        """Closes the file, and says why it is incomplete if it is."""
        try:
            os.close(self._fd)
        except OSError as error:
            self._error = self._error or error
        name = printable(self._path[:800])
        return f"its log file {name} is incomplete: {self._error.strerror}" if self._error else None


def _open_without_links(path: str) -> int:
    """Opens a regular file, and makes its folders. A link put in the path since it was checked is refused."""
    *folders, name = path.split("/")[1:]
    with ExitStack() as stack:
        stack.callback(os.close, parent := os.open("/", _FOLDER))
        for folder in folders:
            with suppress(FileExistsError):
                os.mkdir(folder, dir_fd=parent)
            stack.callback(os.close, parent := os.open(folder, _FOLDER, dir_fd=parent))
        fd = os.open(name, _FILE, 0o666, dir_fd=parent)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise OSError(errno.EINVAL, "it is not a regular file")
    return fd

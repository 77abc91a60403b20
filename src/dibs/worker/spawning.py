"""Starts a job's first process, with its output going straight to files."""

import errno
import fcntl
import os
import signal
import termios
from contextlib import ExitStack
from functools import lru_cache

from msgspec import json

from dibs.model.home import KEEPER_VARIABLE, STREAMS, log_path, open_private
from dibs.model.messages import Start
from dibs.model.text import printable, unpack
from dibs.worker import accounts, containers, sandbox
from dibs.worker.accounts import Account
from dibs.worker.journal import Launch

_SIGNALS = list(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})
"""Python ignores SIGPIPE and `nohup` SIGHUP, and a job must not. To reset all is quicker than to ask."""
_PLAIN_PATH = "/usr/local/bin:/usr/bin:/bin"


class SpawnError(Exception):
    """The job cannot start. The exit code is the one a shell would give."""

    def __init__(self, detail: str, exit_code: int | None = None) -> None:
        self.detail = printable(detail[:1000])
        self.exit_code = exit_code


def open_logs(folder: str, start: Start, account: Account | None, attached: bool) -> list[int]:
    """An attached keeper's are open to all, so that its worker can read them. The folder above is not."""
    fds: list[int] = []
    try:
        for stream in STREAMS:
            path, flags = (
                log_path(folder, start.key, stream),
                os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if start.files else os.O_TRUNC),
            )
            try:
                fds.append(open_private(path, flags))
            except FileNotFoundError:
                os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
                if attached:
                    os.chmod(os.path.dirname(path), 0o777)
                fds.append(open_private(path, flags))
            if attached:
                os.fchmod(fds[-1], 0o644)
            elif account:
                os.fchown(fds[-1], account.uid, account.gid)  # Or it could not open /dev/stdout.
    except OSError:
        for fd in fds:
            os.close(fd)
        raise
    return fds


class Process:
    """One that is about to start. A keeper has one job at a time, so it lends its own folder and umask."""

    def __init__(self, launch: Launch, stack: ExitStack) -> None:
        """Raises SpawnError if this machine lacks the account or the folder."""
        self._start = start = launch.start
        self._sandbox = launch.sandbox
        self._stack = stack
        self._engine = launch.engine
        private = launch.folder and os.path.normpath(
            f"{launch.folder}/{unpack(start.files.subfolder if start.files else '')}"
        )
        self._cwd = cwd = private or unpack(start.cwd)
        self._workspace = None if start.workspace is None else f"{launch.workspaces}/{start.workspace}"
        self._own_folders = [folder for folder in (launch.folder, self._workspace) if folder]
        self.account = accounts.named(launch.account) if launch.account else None
        if launch.account and not self.account:
            raise SpawnError(f"there is no account {launch.account} on its worker")
        if self.account and self.account.uid == 0 and not start.admin:
            raise SpawnError(f"{start.user} is not an admin, so their jobs cannot run as root")
        if launch.sandbox and sandbox.hides(launch.sandbox, cwd, self._own_folders):
            raise SpawnError(f"cannot enter the folder {cwd}: it is hidden from other people's jobs")
        try:
            with accounts.acting_as(self.account):
                os.chdir(cwd)
        except OSError as error:
            lacking = isinstance(error, FileNotFoundError) and not private
            hint = "; to send your folder with the job, use --snapshot" if lacking else ""
            raise SpawnError(f"cannot enter the folder {cwd[:800]}: {error.strerror}{hint}") from None
        stack.callback(os.chdir, "/")

    def make_workspace(self) -> None:
        if self._workspace:
            os.makedirs(self._workspace, 0o700, exist_ok=True)
            if self.account:
                os.chown(self._workspace, self.account.uid, self.account.gid, follow_symlinks=False)

    def spawn(self, logs: list[int], terminal: int | None, marker: str) -> int:
        """The process leads a group of its own: in the keeper's session, unless it has a terminal."""
        start = self._start
        argv, stdin = [unpack(word) for word in start.argv], start.stdin and unpack(start.stdin)
        inherited = (
            _given(start.environment)
            if self._engine
            else _environment(start.environment, start.localised, self.account)
        )
        environment = inherited.copy()
        environment |= {name: unpack(value) for name, value in start.variables.items()}
        environment[KEEPER_VARIABLE], environment["PWD"] = marker, self._cwd
        if self._workspace:
            environment["DIBS_WORKSPACE"] = self._workspace
        self._stack.callback(os.umask, os.umask(start.umask))
        with accounts.acting_as(self.account):
            path = self._engine or _locate(argv[0], environment["PATH"])
            fds = [terminal] * 3 if terminal else [_open_stdin(None if self._sandbox else stdin), *logs]
        if not terminal:
            self._stack.callback(os.close, fds[0])
        if self._engine:
            folders, name = [self._cwd, *self._own_folders], containers.name(marker, start)
            argv, file = containers.wrap(self._engine, name, start, argv, environment, folders, len(fds))
            self._stack.callback(os.close, file)
            environment, fds = (
                containers.engine_environment(self.account) | {KEEPER_VARIABLE: marker},
                [*fds, file],
            )
        elif self._sandbox:
            _check_runnable(path, argv[0])
            argv, options = sandbox.wrap(self._sandbox, argv, environment, self._own_folders, stdin, len(fds))
            self._stack.callback(os.close, options)
            path, environment, fds = argv[0], {KEEPER_VARIABLE: marker}, [*fds, options]
        return self._execute(path, argv, environment, fds)

    def _execute(self, path: str, argv: list[str], environment: dict[str, str], fds: list[int]) -> int:
        try:
            try:
                return self._run(path, argv, environment, fds)
            except OSError as error:
                if error.errno != errno.ENOEXEC or _binary(path):
                    raise
                return self._run("/bin/sh", ["sh", path, *argv[1:]], environment, fds)
        except FileNotFoundError:
            if os.path.exists(path):
                hint = (
                    "its first line names an interpreter that is missing, or ends with a Windows line ending"
                )
                raise SpawnError(f"cannot run the command {argv[0]}: {hint}", 127) from None
            raise SpawnError(f"command not found: {argv[0]}", 127) from None
        except (OSError, ValueError) as error:
            raise SpawnError(
                f"cannot run the command {argv[0]}: {getattr(error, 'strerror', error)}", 126
            ) from None

    def _run(self, path: str, argv: list[str], environment: dict[str, str], fds: list[int]) -> int:
        if self.account or self._start.terminal:
            return self._fork(path, argv, environment, fds)
        actions = [(os.POSIX_SPAWN_DUP2, fd, target) for target, fd in enumerate(fds)]
        return os.posix_spawn(path, argv, environment, file_actions=actions, setpgroup=0, setsigdef=_SIGNALS)

    def _fork(self, path: str, argv: list[str], environment: dict[str, str], fds: list[int]) -> int:
        """The slower way, for what posix_spawn cannot do."""
        failure, tell = os.pipe()
        tell, unmoved = fcntl.fcntl(tell, fcntl.F_DUPFD_CLOEXEC, len(fds)), tell
        os.close(unmoved)
        if not (pid := os.fork()):
            try:
                self._become_the_job(fds)
                os.execve(path, argv, environment)
            except BaseException as error:
                os.write(tell, bytes([getattr(error, "errno", None) or errno.EINVAL]))
            os._exit(127)
        os.close(tell)
        with open(failure, "rb") as file:
            if number := file.read():
                os.waitpid(pid, 0)
                raise OSError(number[0], os.strerror(number[0]))
        return pid

    def _become_the_job(self, fds: list[int]) -> None:
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        for target, fd in enumerate(fds):
            os.dup2(fd, target)
            os.set_inheritable(target, True)
        if self._start.terminal:
            os.setsid()
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            if self.account:
                os.fchown(0, self.account.uid, -1)
        else:
            os.setpgid(0, 0)
        if self.account:
            accounts.become(self.account)


def _open_stdin(path: str | None) -> int:
    if not path:
        return os.open(os.devnull, os.O_RDONLY)
    try:
        # Not blocking, or a pipe with no writer would hang the keeper.
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError as error:
        raise SpawnError(f"cannot read the standard input {path}: {error.strerror}") from None
    os.set_blocking(fd, True)
    return fd


def _locate(command: str, search: str) -> str:
    if "/" in command:
        return command
    paths = [path for folder in search.split(":") if os.path.isfile(path := f"{folder or '.'}/{command}")]
    if not paths:
        hint = " (to run a line of shell, use --shell)" if " " in command else ""
        raise SpawnError(f"command not found: {command}{hint}", 127)
    return next((path for path in paths if os.access(path, os.X_OK)), paths[0])


def _binary(path: str) -> bool:
    with open(path, "rb") as file:
        return b"\0" in file.read(256)


def _check_runnable(path: str, command: str) -> None:
    if not os.path.exists(path):
        raise SpawnError(f"command not found: {command}", 127)
    if not os.access(path, os.X_OK) or os.path.isdir(path):
        raise SpawnError(f"cannot run the command {command}: Permission denied", 126)


def _given(encoded: bytes) -> dict[str, str]:
    return {unpack(name): unpack(value) for name, value in json.decode(encoded).items()}


@lru_cache(1)
def _environment(encoded: bytes, localised: tuple[str, ...], other: Account | None) -> dict[str, str]:
    given = _given(encoded)
    local = {} if other else {name: os.environ[name] for name in localised if name in os.environ}
    basics = {"PATH": _PLAIN_PATH}
    if account := other or accounts.own():
        basics |= {"HOME": account.home, "USER": account.name}
        local |= {"USER": account.name, "LOGNAME": account.name}
    for name in localised:
        if name == "PATH":
            paths = filter(None, (given.get(name), os.environ.get(name, _PLAIN_PATH)))
            given[name] = ":".join(dict.fromkeys(":".join(paths).split(":")))
        elif name in local:
            given[name] = local[name]
        else:
            given.pop(name, None)
    return basics | given

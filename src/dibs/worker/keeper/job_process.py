"""Starts a job's first process."""

import errno
import fcntl
import os
import signal
import sys
import termios
from contextlib import ExitStack
from functools import cache
from typing import TYPE_CHECKING

from dibs.model.jobs import batch_runtime
from dibs.model.resources import AMD
from dibs.model.text.escaping import printable, unpack
from dibs.system.home import KEEPER_VARIABLE
from dibs.system.process_limits import NICE
from dibs.worker.containers import commands, engines
from dibs.worker.containers.commands import Command
from dibs.worker.keeper import job_environment, sandbox
from dibs.worker.keeper.protocol import Launch
from dibs.worker.machine import linux
from dibs.worker.users import accounts

if TYPE_CHECKING:
    from dibs.worker.keeper.confinement.confiner import Confiner

_SIGNALS = list(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})
"""The signals to reset in a job, which must not inherit Python's ignored SIGPIPE or `nohup`'s SIGHUP.

Resetting all of them is quicker than asking which are ignored.
"""


_OF_THE_MACHINE = {
    *(errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.EHOSTDOWN, errno.ETIMEDOUT),
    *(errno.ENOMEM, errno.EAGAIN, errno.ENFILE),
}
"""The errors of a disk or mount that has failed, and of a machine that has run out of something."""


def is_machine_fault(error: BaseException) -> bool:
    """Whether an error in starting a job, or the error behind it, would have hit any other job too."""
    return any(getattr(one, "errno", None) in _OF_THE_MACHINE for one in (error, error.__context__))


class SpawnError(Exception):
    """The job cannot start. The exit code is the one that a shell would give."""

    def __init__(self, detail: str, exit_code: int | None = None) -> None:
        self.detail = printable(detail[:1000])
        self.exit_code = exit_code


def container_home(launch: Launch, marker: str) -> str | None:
    """Returns the folder that stands in for the home in a podman or Docker container, and otherwise None.

    Only those engines' containers outlast their job, and so have to be removed.
    """
    if launch.engine and not engines.is_apptainer(launch.engine):
        return f"{launch.workspaces}/{engines.name(marker, launch.start)}"
    return None


@cache
def confiner() -> "Confiner":
    """Returns the keeper's one confiner. It is imported late, so that no other keeper starts slower."""
    from dibs.worker.keeper.confinement.confiner import Confiner

    return Confiner()


class JobProcess:
    """A job's process that is about to start.

    A keeper runs one job at a time, so it changes its own folder and umask for the job to inherit. They are
    restored when `stack` closes.
    """

    def __init__(self, launch: Launch, stack: ExitStack) -> None:
        """Raises SpawnError if this machine lacks the account or the folder."""
        self._launch, self._limits = launch, launch.start.limits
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
            raise SpawnError(f"cannot enter the folder {cwd}: it is hidden from other users' jobs")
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

    def confine(self) -> None:
        """Sets up the attempt's confinement, for this process and for any that is added to the attempt."""
        if self._launch.confinement:
            try:
                confiner().prepare(self._launch)
            except OSError as error:
                raise SpawnError(f"its worker cannot confine it: {error}") from None

    def spawn(self, output: list[int], terminal: int | None, marker: str, piped: int | None = None) -> int:
        """Starts the process and returns its id.

        The process leads a group of its own. It stays in the keeper's session, unless it has a terminal.
        `piped` is a descriptor for its standard input.
        """
        start, variables = self._start, self._variables(marker)
        argv, stdin = [unpack(word) for word in start.argv], start.stdin and unpack(start.stdin)
        if start.shell and not self._engine:
            argv = job_environment.shell_line(argv[2], variables)
        self._stack.callback(os.umask, os.umask(start.umask))
        with accounts.acting_as(self.account):
            path = self._engine or _locate(argv[0], variables.get("PATH", job_environment.PLAIN_PATH))
            fds = (
                [terminal] * 3
                if terminal
                else [os.dup(piped) if piped else _open_stdin(None if self._sandbox else stdin), *output]
            )
        if not terminal:
            self._stack.callback(os.close, fds[0])
        if self._engine:
            command = self._in_container(self._engine, argv, variables, marker, len(fds))
            self._stack.callback(os.close, file := linux.memory_file("variables", command.variables_file))
            argv, fds = command.argv, [*fds, file]
            variables = (
                engines.engine_environment(self.account) | command.variables | {KEEPER_VARIABLE: marker}
            )
        elif self._sandbox:
            _check_runnable(path, argv[0])
            joined = self._namespaces()
            argv, options = sandbox.wrap(
                self._sandbox, argv, variables, self._own_folders, stdin, len(fds), bool(joined)
            )
            self._stack.callback(os.close, options)
            path, variables, fds = argv[0], {KEEPER_VARIABLE: marker}, [*fds, options, *joined]
        return self._execute(path, argv, variables, fds)

    def _namespaces(self) -> list[int]:
        """Returns the namespaces to join, for `sandbox.wrap`. A job gets a new sandbox."""
        return []

    def _keep_only_niceness(self) -> None:
        """Drops the other limits. One on address space, say, would hit the engine and not the container."""
        self._limits = " ".join(word for word in self._limits.split() if word.startswith(NICE))

    def _in_container(
        self, engine: str, argv: list[str], variables: dict[str, str], marker: str, fd: int
    ) -> Command:
        # Mount the real path: the job's name for its folder may hold links and `..`, which root must not
        # follow.
        launch, folders = self._launch, [os.getcwd(), *self._own_folders]
        variables["PWD"] = folders[0]
        if engines.is_apptainer(engine):
            return commands.apptainer(launch, argv, variables, folders)
        self._keep_only_niceness()
        account = self.account or accounts.current()
        try:
            abilities = engines.abilities(engine, launch.account)
        except ValueError:
            raise SpawnError(f"{engine} does not answer {account.name}; `{engine} info` shows why") from None
        name, home = engines.name(marker, launch.start), container_home(launch, marker)
        home = home if home and commands.make_home(home, account, folders) else None
        return commands.podman_or_docker(launch, argv, variables, folders, name, account, abilities, home, fd)

    def _variables(self, marker: str) -> dict[str, str]:
        start = self._start
        exact = bool(start.files and start.files.action)
        variables = (
            job_environment.in_container(start.environment)
            if self._engine or exact
            else job_environment.on_machine(start.environment, start.localised, self.account).copy()
        )
        variables |= start.variables
        if "\0" in "".join(start.variables.values()):
            variables |= {name: unpack(value) for name, value in start.variables.items()}
        if self._launch.gpu_vendor == AMD:
            variables |= job_environment.for_amd(variables["CUDA_VISIBLE_DEVICES"])
        variables[KEEPER_VARIABLE] = marker
        if exact:
            if not (self._launch.gpu_vendor or variables["CUDA_VISIBLE_DEVICES"]):
                del variables["CUDA_VISIBLE_DEVICES"]
            return variables | {"PWD": self._cwd} if self._sandbox else variables
        if batch_runtime.is_script(start.argv):
            variables[batch_runtime.PYTHON] = sys.executable
        variables["PWD"] = job_environment.pwd(self._cwd, variables.get("PWD", ""))
        if self._sandbox and sandbox.hides_name(self._sandbox, variables["PWD"]):
            variables["PWD"] = self._cwd
        if self._workspace:
            variables["DIBS_WORKSPACE"] = self._workspace
        return variables

    def _execute(self, path: str, argv: list[str], variables: dict[str, str], fds: list[int]) -> int:
        try:
            try:
                return self._run(path, argv, variables, fds)
            except OSError as error:
                if error.errno != errno.ENOEXEC or _binary(path):
                    raise
                shell = job_environment.shell(variables)
                return self._run(shell[0], [*shell, path, *argv[1:]], variables, fds)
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

    def _run(self, path: str, argv: list[str], variables: dict[str, str], fds: list[int]) -> int:
        """Starts any process of a job, so this is the one place that confines them."""
        if not self._launch.confinement:
            return self._spawn_or_fork(path, argv, variables, fds)
        return confiner().spawn(lambda: self._spawn_or_fork(path, argv, variables, fds))

    def _spawn_or_fork(self, path: str, argv: list[str], variables: dict[str, str], fds: list[int]) -> int:
        if (
            self.account
            or self._start.terminal
            or (self._launch.confinement and confiner().cgroup)
            or not job_environment.apply_limits_to_keeper(self._limits, self._stack)
        ):
            return self._fork(path, argv, variables, fds)
        actions = [(os.POSIX_SPAWN_DUP2, fd, target) for target, fd in enumerate(fds)]
        return os.posix_spawn(path, argv, variables, file_actions=actions, setpgroup=0, setsigdef=_SIGNALS)

    def _fork(self, path: str, argv: list[str], variables: dict[str, str], fds: list[int]) -> int:
        """Starts the process with fork, which is slower but can do what posix_spawn cannot."""
        failure, report_fd = os.pipe()
        report_fd, unmoved = fcntl.fcntl(report_fd, fcntl.F_DUPFD_CLOEXEC, len(fds)), report_fd
        os.close(unmoved)
        if not (pid := os.fork()):
            try:
                self._set_up_child(fds)
                os.execve(path, argv, variables)
            except BaseException as error:
                os.write(report_fd, bytes([getattr(error, "errno", None) or errno.EINVAL]))
            os._exit(127)
        os.close(report_fd)
        with open(failure, "rb") as file:
            if number := file.read():
                os.waitpid(pid, 0)
                raise OSError(number[0], os.strerror(number[0]))
        return pid

    def _set_up_child(self, fds: list[int]) -> None:
        if self._launch.confinement:
            confiner().join()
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
        job_environment.apply_limits(self._limits)
        if self.account:
            accounts.become(self.account)


def _open_stdin(path: str | None) -> int:
    if not path:
        return os.open(os.devnull, os.O_RDONLY)
    try:
        # The open must not block, or a named pipe with no writer would hang the keeper.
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

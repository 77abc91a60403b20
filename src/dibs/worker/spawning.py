"""Starts a job's first process, with its output going straight to files."""

import errno
import os
import pwd
import signal
from contextlib import ExitStack, suppress
from functools import lru_cache

from msgspec import json

from dibs.model.home import KEEPER_VARIABLE, Home, open_private
from dibs.model.messages import Start
from dibs.model.text import printable, unpack

_IGNORED = [number for number in signal.valid_signals() if signal.getsignal(number) == signal.SIG_IGN]
"""Python ignores SIGPIPE and `nohup` SIGHUP. A job must not inherit that."""
_PLAIN_PATH = "/usr/local/bin:/usr/bin:/bin"


class SpawnError(Exception):
    """The job cannot start. The exit code is the one a shell would give."""

    def __init__(self, detail: str, exit_code: int | None = None) -> None:
        self.detail = printable(detail[:1000])
        self.exit_code = exit_code


def open_logs(home: Home, start: Start, stack: ExitStack) -> list[int]:
    fds = []
    for stream in ("stdout", "stderr"):
        path, flags = home.log(start.key, stream), os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
        try:
            fds.append(open_private(path, flags))
        except FileNotFoundError:
            os.makedirs(home.job_logs(start.key[0]), 0o700, exist_ok=True)
            fds.append(open_private(path, flags))
        stack.callback(os.close, fds[-1])
    return fds


def spawn(start: Start, logs: list[int], marker: str) -> int:
    """The process leads a group of its own, inside the keeper's session."""
    cwd, argv = unpack(start.cwd), [unpack(word) for word in start.argv]
    environment = _environment(start.environment) | {name: unpack(v) for name, v in start.variables.items()}
    environment[KEEPER_VARIABLE], environment["PWD"] = marker, cwd
    with ExitStack() as stack:
        # posix_spawn cannot set a folder or a umask, but a keeper has one job at a time and can lend its own.
        try:
            os.chdir(cwd)
        except OSError as error:
            raise SpawnError(f"cannot enter the folder {cwd}: {error.strerror}") from None
        stack.callback(os.chdir, "/")
        stack.callback(os.umask, os.umask(start.umask))
        fds = [_open_stdin(unpack(start.stdin or os.devnull)), *logs]
        stack.callback(os.close, fds[0])
        return _execute(argv, environment, fds)


def _open_stdin(path: str) -> int:
    try:
        # Not blocking, or a pipe with no writer would hang the keeper.
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        raise SpawnError(f"cannot read the standard input {path}: {error.strerror}") from None
    os.set_blocking(fd, True)
    return fd


def _execute(argv: list[str], environment: dict[str, str], fds: list[int]) -> int:
    actions = [(os.POSIX_SPAWN_DUP2, fd, target) for target, fd in enumerate(fds)]

    def run(path: str, words: list[str]) -> int:
        return os.posix_spawn(path, words, environment, file_actions=actions, setpgroup=0, setsigdef=_IGNORED)

    path = _locate(argv[0], environment["PATH"])
    try:
        try:
            return run(path, argv)
        except OSError as error:
            if error.errno != errno.ENOEXEC or _binary(path):
                raise
            return run("/bin/sh", ["sh", path, *argv[1:]])
    except FileNotFoundError:
        if os.path.exists(path):
            hint = "its first line names an interpreter that is missing, or ends with a Windows line ending"
            raise SpawnError(f"cannot run the command {argv[0]}: {hint}", 127) from None
        raise SpawnError(f"command not found: {argv[0]}", 127) from None
    except (OSError, ValueError) as error:
        raise SpawnError(
            f"cannot run the command {argv[0]}: {getattr(error, 'strerror', error)}", 126
        ) from None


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


@lru_cache(1)
def _environment(encoded: bytes) -> dict[str, str]:
    basics = {"PATH": _PLAIN_PATH}
    with suppress(KeyError):
        account = pwd.getpwuid(os.getuid())
        basics |= {"HOME": account.pw_dir, "USER": account.pw_name}
    return basics | {unpack(name): unpack(value) for name, value in json.decode(encoded).items()}

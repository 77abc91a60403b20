"""Runs other people's jobs inside bubblewrap, on a worker that is shared."""

import os
import shutil
import subprocess
import sys

import dibs
from dibs.model.errors import InvalidError
from dibs.model.home import Home
from dibs.worker import accounts
from dibs.worker.journal import Sandbox

_WAY_OUT = "or add --no-isolation, which lets every user's jobs read this account's files and dibs's state"


def prepare(home: Home) -> Sandbox:
    """Raises InvalidError if bubblewrap cannot be used here."""
    if (program := shutil.which("bwrap")) is None:
        raise InvalidError("--shared needs bubblewrap, and bwrap is not on PATH", f"install it, {_WAY_OUT}")
    own, uid = accounts.own(), os.getuid()
    top = (
        os.path.dirname(home.path)
        if os.path.basename(home.path) == os.path.basename(home.joined)
        else home.path
    )
    private = [top, own and own.home, *map(os.environ.get, ("HOME", "XDG_RUNTIME_DIR", "XDG_STATE_HOME"))]
    private += [f"/run/user/{uid}", f"/tmp/tmux-{uid}"]
    # The jobs of a worker that is root run as nobody, who can neither see nor change any of this.
    hidden = _outermost([os.path.realpath(path) for path in private if path] if uid else [])
    code = [os.path.realpath(path) for path in (sys.prefix, sys.base_prefix, *dibs.__path__)] if uid else []
    read_only = [path for path in _outermost(code) if os.access(path, os.W_OK) and not _inside(path, hidden)]
    sandbox = Sandbox(program, hidden, read_only)
    trial = subprocess.run([program, *_walls(sandbox), "/bin/true"], capture_output=True, text=True)
    if trial.returncode:
        raise InvalidError(
            f"bubblewrap does not work here: {trial.stderr.strip()}", f"allow user namespaces, {_WAY_OUT}"
        )
    return sandbox


def _inside(path: str, folders: list[str]) -> bool:
    return any(path == folder or path.startswith(f"{folder}/") for folder in folders)


def _outermost(folders: list[str]) -> list[str]:
    kept: list[str] = []
    for folder in sorted(folders):
        if folder != "/" and not _inside(folder, kept):
            kept.append(folder)
    return kept


def hides(sandbox: Sandbox, path: str, workspace: str | None) -> bool:
    path = os.path.realpath(path)
    return _inside(path, sandbox.hidden) and not (workspace and _inside(path, [os.path.realpath(workspace)]))


def _walls(sandbox: Sandbox) -> list[str]:
    options = ["--dev-bind", "/", "/", "--unshare-pid", "--proc", "/proc"]
    for folder in sandbox.read_only:
        options += ["--ro-bind", folder, folder]
    for folder in filter(os.path.isdir, sandbox.hidden):
        options += ["--tmpfs", folder]
    return options


def wrap(
    sandbox: Sandbox,
    argv: list[str],
    environment: dict[str, str],
    workspace: str | None,
    stdin: str | None,
    fd: int,
) -> tuple[list[str], int]:
    """The command, and a file of options that it must be given as `fd`.

    The job's environment goes in that file: given to bubblewrap, LD_PRELOAD would act outside the walls.
    For the same reason its input is opened inside them.
    """
    options = [*_walls(sandbox), *(["--bind", workspace, workspace] if workspace else [])]
    options += ["--chdir", environment["PWD"]]
    for name, value in environment.items():
        options += ["--setenv", name, value]
    with open(file := os.memfd_create("options"), "wb", closefd=False) as writer:
        writer.write(b"".join(os.fsencode(option) + b"\0" for option in options))
    os.lseek(file, 0, os.SEEK_SET)
    opening = ["/bin/sh", "-c", 'exec "$@" < "$0"', stdin] if stdin else []
    return [sandbox.program, "--args", str(fd), "--", *opening, *argv], file

"""Runs other users' jobs inside bubblewrap, on a worker that was started with `--shared`."""

import os
import shutil
import subprocess
import sys
from pathlib import PurePath

import dibs
from dibs.model.errors import InvalidError
from dibs.system.home import Home
from dibs.worker.keeper.job_environment import shell_line
from dibs.worker.keeper.protocol import Sandbox
from dibs.worker.machine import linux
from dibs.worker.users import accounts

_OWN_DEVICES = ("pts", "ptmx", "tty", "console", "shm", "mqueue", "null", "zero", "full", "random", "urandom")
_ALTERNATIVE = (
    "or add --no-isolation, which lets every user's jobs read this account's files and dibs's state"
)


def prepare(home: Home) -> Sandbox:
    """Plans the sandbox and tries it out. Raises InvalidError if bubblewrap cannot be used here."""
    if (program := shutil.which("bwrap")) is None:
        raise InvalidError(
            "--shared needs bubblewrap, and bwrap is not on PATH", f"install it, {_ALTERNATIVE}"
        )
    own, uid = accounts.own(), os.getuid()
    top = (
        os.path.dirname(home.path)
        if os.path.basename(home.path) == os.path.basename(home.joined)
        else home.path
    )
    private = [top, own and own.home, *map(os.environ.get, ("HOME", "XDG_RUNTIME_DIR", "XDG_STATE_HOME"))]
    private += [f"/run/user/{uid}", f"/tmp/tmux-{uid}"]
    # A root worker runs jobs as the account `nobody`, which can neither see nor change any of this.
    hidden = _outermost([os.path.realpath(path) for path in private if path] if uid else [])
    code = [os.path.realpath(path) for path in (sys.prefix, sys.base_prefix, *dibs.__path__)] if uid else []
    read_only = [path for path in _outermost(code) if os.access(path, os.W_OK) and not _inside(path, hidden)]
    sandbox = Sandbox(program, hidden, read_only)
    trial = subprocess.run(
        [program, *_isolation_options(sandbox), "/bin/true"], capture_output=True, text=True
    )
    if trial.returncode:
        raise InvalidError(
            f"bubblewrap does not work here: {trial.stderr.strip()}", f"allow user namespaces, {_ALTERNATIVE}"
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


def hides(sandbox: Sandbox, path: str, own_folders: list[str]) -> bool:
    """Whether a job in the sandbox cannot see a path. It can always see its `own_folders`."""
    path = os.path.realpath(path)
    return _inside(path, sandbox.hidden) and not _inside(path, list(map(os.path.realpath, own_folders)))


def lets_write(sandbox: Sandbox, real_path: str) -> bool:
    """Whether what a job in the sandbox writes at this path would be there for those outside it."""
    return not _inside(real_path, [*sandbox.hidden, *sandbox.read_only, "/dev"])


def hides_name(sandbox: Sandbox, path: str) -> bool:
    """Whether a path leads through a hidden folder, even if a link there leads out again."""
    return any(_inside(os.path.realpath(above), sandbox.hidden) for above in PurePath(path).parents)


def _isolation_options(sandbox: Sandbox, join_fd: int | None = None) -> list[str]:
    processes = ["--unshare-pid"]
    if join_fd:
        processes = ["--userns", str(join_fd), "--pidns", str(join_fd + 1), "--userns2", str(join_fd + 2)]
    options = ["--dev-bind", "/", "/", *processes, "--proc", "/proc"]
    # A new /dev hides the account's other terminals. Everything else in the real one is mounted back.
    options += ["--dev", "/dev"]
    for entry in os.scandir("/dev"):
        if (
            entry.name not in _OWN_DEVICES
            and not entry.is_symlink()
            and (entry.is_dir() or os.access(entry, os.R_OK))
        ):
            options += ["--dev-bind-try", entry.path, entry.path]
    # The folders above become mount points, which cannot be renamed. Renaming one would move a hidden folder
    # to a path that the next job's sandbox does not hide.
    for folder in sorted(
        {
            str(above)
            for path in (*sandbox.hidden, *sandbox.read_only)
            for above in PurePath(path).parents[:-1]
        }
    ):
        if os.access(os.path.dirname(folder), os.W_OK):
            options += ["--dev-bind-try", folder, folder]
    for folder in sandbox.read_only:
        options += ["--ro-bind", folder, folder]
    for folder in filter(os.path.isdir, sandbox.hidden):
        options += ["--tmpfs", folder]
    for file in filter(os.path.exists, sandbox.hidden_files):
        options += ["--ro-bind", os.devnull, file]  # No device can be opened through a mount of this kind.
    return options


def wrap(
    sandbox: Sandbox,
    argv: list[str],
    environment: dict[str, str],
    own_folders: list[str],
    stdin: str | None,
    fd: int,
    joins: bool = False,
) -> tuple[list[str], int]:
    """Returns the sandboxed command, and a file of options that it must be given as descriptor `fd`.

    The job's environment goes in that file, because LD_PRELOAD would act outside the sandbox if bubblewrap
    itself received it. The job's standard input is likewise opened inside the sandbox. If the command `joins`
    a running sandbox, the next descriptors must be that sandbox's outer user namespace, its process
    namespace, and the inner user namespace in which the account has its own id again.
    """
    # A root worker hides nothing, and bubblewrap cannot mount below its folders, which nobody may list.
    shown = own_folders if sandbox.hidden or sandbox.read_only else []
    options = [
        *_isolation_options(sandbox, fd + 1 if joins else None),
        *(word for folder in shown for word in ("--bind", folder, folder)),
    ]
    options += ["--chdir", environment["PWD"]]
    opening = [*shell_line('exec "$@" < "$0"', environment), stdin] if stdin else []
    if joins:  # bubblewrap would leave the namespaces open.
        opening = [*shell_line(f'exec "$@" {fd + 1}<&- {fd + 2}<&- {fd + 3}<&-', environment), "sh"]
    for name, value in environment.items():
        options += ["--setenv", name, value]
    file = linux.memory_file("options", b"".join(os.fsencode(option) + b"\0" for option in options))
    return [sandbox.program, "--args", str(fd), "--", *opening, *argv], file

"""Runs a job in a container, with podman or Docker."""

import csv
import io
import os
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress

from dibs.model.messages import Start
from dibs.model.resources import CPU, MEM, PEAK, device_ids
from dibs.model.units import WHOLE
from dibs.worker import accounts

_ENGINE_S = 60
_INIT_FOLDERS = ("/usr/local/libexec/podman", "/usr/libexec/podman", "/usr/lib/podman", "/usr/local/bin")
_FETCH = """
"$1" image inspect "$2" > /dev/null 2>&1 || "$1" pull "$2" >&2 || exit
[ -z "$3" ] || "$1" image inspect "$3" > /dev/null 2>&1 || "$1" pull "$2" >&2
[ -z "$3" ] || "$1" image inspect "$3" > /dev/null
"""


def engine() -> str | None:
    """One that answers. Asking also starts what a rootless podman leaves running, which no job must own."""
    for path in filter(None, map(shutil.which, ("podman", "docker"))):
        with suppress(OSError, subprocess.SubprocessError):
            quiet = subprocess.DEVNULL
            subprocess.run([path, "version"], stdin=quiet, stdout=quiet, stderr=quiet, timeout=10, check=True)
            return path
    return None


def fetching(program: str, image: str, image_id: str | None) -> list[str]:
    """The command that makes sure of an image, and where an id is given of that very one."""
    return ["/bin/sh", "-c", _FETCH, "sh", program, image, image_id or ""]


def name(keeper_id: str, start: Start) -> str:
    return f"dibs-{start.key[0]}-{start.key[1]}-{keeper_id}"


def engine_environment(account: accounts.Account | None) -> dict[str, str]:
    if account is None:
        return dict(os.environ)
    inherited = {
        key: value for key, value in os.environ.items() if key == "PATH" or key.startswith("CONTAINERS_")
    }
    return inherited | {"HOME": account.home, "USER": account.name}


def wrap(
    program: str,
    container: str,
    start: Start,
    argv: list[str],
    environment: dict[str, str],
    folders: Sequence[str],
    fd: int,
) -> tuple[list[str], int]:
    """The command, and a file of variables that it must be given as `fd`. The first folder is the job's."""
    assert start.files and start.files.image
    grant, podman, devices = dict(start.grant), "podman" in os.path.basename(program), device_ids(start.grant)
    options = ["--name", container, "--interactive", "--pull", "never", "--cpus", f"{grant[CPU] / WHOLE:g}"]
    if MEM in grant:
        options += ["--memory", str(grant[MEM]), "--memory-swap", str(grant.get(PEAK, grant[MEM]))]
    if devices and podman:
        options += [f"--device=nvidia.com/gpu={device}" for device in devices]
    elif devices:
        options += ["--gpus", _row([f"device={','.join(devices)}"])]
    # The first process of a container ignores every signal that it has no handler for.
    if podman and (init := shutil.which("catatonit", path=os.pathsep.join([*_INIT_FOLDERS, os.defpath]))):
        options += ["--init", "--init-path", init]
    if not podman:
        options += ["--init", "--user", f"{os.getuid()}:{os.getgid()}"]
    if start.terminal:
        options.append("--tty")
    if "MASTER_ADDR" in start.variables:
        options += ["--network", "host"]
    for folder in dict.fromkeys(folder for folder in folders if folder != "/"):
        options += ["--mount", _row(["type=bind", f"source={folder}", f"target={folder}"])]
    # The container has only its own GPUs, and numbers them from 0.
    environment = environment | {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(len(devices))))}
    pairs = [f"{key}={value}" for key, value in environment.items()]
    options += [f"--env={pair}" for pair in pairs if "\n" in pair]
    with open(file := os.memfd_create("variables"), "wb", closefd=False) as writer:
        writer.writelines(os.fsencode(pair) + b"\n" for pair in pairs if "\n" not in pair)
    options += ["--env-file", f"/dev/fd/{fd}", "--workdir", os.getcwd()]
    return [program, "run", *options, start.files.image_id or start.files.image, *argv], file


def _row(fields: list[str]) -> str:
    """Both engines read such values as a line of CSV."""
    csv.writer(line := io.StringIO()).writerow(fields)
    return line.getvalue().removesuffix("\r\n")


def _ask(program: str, account_name: str | None, *arguments: str) -> str:
    account = accounts.named(account_name) if account_name else None
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            [program, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_ENGINE_S,
            cwd="/",
            env=engine_environment(account),
            user=account.uid if account else None,
            group=account.gid if account else None,
            extra_groups=account.groups if account else None,
        ).stdout
    return ""


def ran_out_of_memory(program: str, container: str, account: str | None) -> bool:
    return _ask(program, account, "inspect", "--format", "{{.State.OOMKilled}}", container).strip() == "true"


def remove(program: str, container: str, account: str | None) -> None:
    """Docker's processes are not the keeper's descendants, so only this is sure to end them."""
    _ask(
        program, account, "rm", "--force", *["--time=0"] * ("podman" in os.path.basename(program)), container
    )

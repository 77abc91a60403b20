"""Builds the command that runs a job in its image, with podman, Docker or Apptainer."""

import csv
import io
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from dibs.model.resources import AMD, CPU, MEM, PEAK, device_ids
from dibs.model.text.escaping import unpack
from dibs.model.text.units import WHOLE
from dibs.worker.containers import engines
from dibs.worker.containers.engines import Abilities
from dibs.worker.keeper.protocol import Launch
from dibs.worker.users.accounts import Account

_INIT_FOLDERS = ("/usr/local/libexec/podman", "/usr/libexec/podman", "/usr/lib/podman", "/usr/local/bin")
_LONGEST_LINE = 30_000
_NULL_OUTSIDE_DEV = "/proc/self/root/dev/null"
"""Covers a device file. Apptainer shows the machine's /dev, and skips a mount from /dev to /dev."""


class Command(NamedTuple):
    argv: list[str]
    variables: dict[str, str]
    """Variables to add to the engine's own. Unlike its arguments, they are hidden from other accounts."""
    variables_file: bytes = b""


class Mount(NamedTuple):
    source: str
    target: str
    read_only: bool = False


class StepContainer(NamedTuple):
    """What differs for a task of `srun`. Its container shares the machine's network and shared memory."""

    workdir: str
    mounts: Sequence[Mount]
    inherited_fds: int
    """How many descriptors after standard error the container gets."""


def apptainer(
    launch: Launch,
    argv: list[str],
    variables: dict[str, str],
    folders: Sequence[str],
    step: StepContainer | None = None,
) -> Command:
    """Builds the command for Apptainer.

    Apptainer keeps the account, its home and the machine's /dev/shm. The keeper enforces the memory limit.
    """
    files = launch.start.files
    assert launch.engine and files and files.image
    options = [
        "--cleanenv",
        "--no-eval",
        "--pwd",
        step.workdir if step else os.getcwd(),
        *["--rocm" if launch.gpu_vendor == AMD else "--nv"] * bool(device_ids(launch.start.grant)),
    ]
    options += _mounts(
        [*(Mount(folder, folder) for folder in folders), *(step.mounts if step else ())], "destination"
    )
    hidden = filter(os.path.exists, launch.confinement.hidden_files if launch.confinement else ())
    options += _mounts([Mount(_NULL_OUTSIDE_DEV, file) for file in hidden], "destination")
    command = [os.path.abspath(unpack(files.image)), *filter(None, [unpack(files.entrypoint or "")]), *argv]
    inside = {f"APPTAINERENV_{name}": value for name, value in variables.items() if name != "HOME"}
    if "HOME" in variables:  # Apptainer refuses to take this one from a variable.
        command[1:1] = ["env", f"HOME={variables['HOME']}"]
    return Command([launch.engine, "--silent", "exec", *options, *command], inside)


def podman_or_docker(
    launch: Launch,
    argv: list[str],
    variables: dict[str, str],
    folders: Sequence[str],
    container: str,
    account: Account,
    abilities: Abilities,
    home: str | None,
    fd: int,
    step: StepContainer | None = None,
) -> Command:
    """Builds the command for podman or Docker.

    The engine must be given the file of variables as descriptor `fd`. `home` is the folder from `make_home`.
    """
    start, files, podman = launch.start, launch.start.files, engines.is_podman(launch.engine or "")
    assert launch.engine and files and files.image
    options = [
        "--name",
        container,
        "--interactive",
        "--pull",
        "never",
        "--workdir",
        step.workdir if step else os.getcwd(),
    ]
    # The keeper times the grace period itself. With SELinux labels, a container could use none of the user's
    # files.
    options += ["--stop-timeout", "0", "--security-opt", "label=disable"]
    options += _limits(grant := dict(start.grant), abilities)
    options += [f"--preserve-fds={step.inherited_fds}"] if step else _shared_memory(grant)
    options += _identity(podman, account, abilities)
    if launch.cpus and abilities.pins:  # Otherwise podman's container inherits the CPUs of podman itself.
        options += ["--cpuset-cpus", ",".join(map(str, launch.cpus))]
    if gpus := device_ids(start.grant):
        options += _gpus(launch, gpus, podman)
    # An init is needed, as a container's first process ignores every signal that it has no handler for.
    if not podman:
        options.append("--init")
    elif init := shutil.which("catatonit", path=os.pathsep.join([*_INIT_FOLDERS, os.defpath])):
        options += ["--init", "--init-path", init]
    options += ["--tty"] * bool(start.terminal) + ["--network", "host"] * bool(
        step or "MASTER_ADDR" in start.variables
    )
    if files.entrypoint is not None:
        options, argv = [*options, "--entrypoint="], [*filter(None, [unpack(files.entrypoint)]), *argv]
    mounts = [*([Mount(home, account.home)] if home else ()), *(Mount(folder, folder) for folder in folders)]
    options += _mounts([*mounts, *((Mount("/dev/shm", "/dev/shm"), *step.mounts) if step else ())], "target")

    # The container has only its own GPUs, and numbers them from 0.
    variables = {"HOME": account.home, "USER": account.name, "LOGNAME": account.name} | variables
    variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(len(gpus))))
    variables.pop("GPU_DEVICE_ORDINAL", None)
    awkward = {
        name: text for name, text in variables.items() if not text.isprintable() or text[_LONGEST_LINE:]
    }
    lines = "".join(f"{name}={text}\n" for name, text in variables.items() if name not in awkward)
    options += [*(f"--env={name}" for name in awkward), "--env-file", f"/dev/fd/{fd}"]
    command = [launch.engine, "run", *options, files.image_id or files.image, *argv]
    return Command(command, awkward, os.fsencode(lines))


def make_home(path: str, account: Account, folders: Sequence[str]) -> bool:
    """Makes the empty folder that stands in for the account's home.

    Returns False if the job has the real one.

    `folders` must be real paths, with no `..` in them.
    """
    if account.uid == 0 or any(f"{account.home}/".startswith(f"{one}/") for one in folders if one != "/"):
        return False
    os.makedirs(path, 0o700)
    made = [path]
    # Docker would make these mount points as root, and nobody else could delete them.
    for folder in (folder for folder in folders if folder.startswith(f"{account.home}/")):
        parts = folder.removeprefix(f"{account.home}/").split("/")
        made += (os.path.join(path, *parts[:depth]) for depth in range(1, len(parts) + 1))
    for folder in made[1:]:
        with suppress(FileExistsError):
            os.mkdir(folder, 0o700)
    for folder in reversed(made):
        os.chown(folder, account.uid, -1, follow_symlinks=False)
    return True


def _limits(grant: dict[str, int], abilities: Abilities) -> list[str]:
    """Returns the options that limit CPUs and memory.

    Where podman cannot limit memory, the keeper does, since the container's processes are its descendants.
    """
    options = ["--cpus", f"{grant[CPU] / WHOLE:g}"] * abilities.limits_cpu
    if MEM in grant and abilities.limits_memory:
        options += ["--memory", str(grant[MEM]), "--memory-swap", str(grant.get(PEAK, grant[MEM]))]
    return options


def _shared_memory(grant: dict[str, int]) -> list[str]:
    # PyTorch's data loaders crash with the engines' default of 64 MB of shared memory. Half the memory is
    # what a machine itself allows.
    half_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    return ["--shm-size", str(grant.get(PEAK) or grant.get(MEM) or half_bytes)]


def _identity(podman: bool, account: Account, abilities: Abilities) -> list[str]:
    own, groups = ["--user", f"{account.uid}:{account.gid}"], sorted(set(account.groups) - {account.gid})
    if not abilities.rootless:
        return [*own, *(f"--group-add={group}" for group in groups)]
    # Without a mapping of ids, root inside the container is the account outside it.
    options = ["--userns=keep-id", *own] if abilities.maps_users else ["--user", "0:0"]
    return options + ["--group-add=keep-groups"] * bool(podman and abilities.keeps_groups and groups)


def _gpus(launch: Launch, ids: list[str], podman: bool) -> list[str]:
    if launch.gpu_vendor == AMD:
        files = ["/dev/kfd", *(file for one in ids for file in launch.gpu_files.get(one, ()))]
        return [f"--device={file}" for file in files]
    # GPUs are named by UUID, because an index means another GPU to the engine if Slurm has hidden some.
    uuids = [launch.gpu_uuids.get(one, one) for one in ids]
    if podman:
        return [f"--device=nvidia.com/gpu={uuid}" for uuid in uuids]
    return ["--gpus", _row([f"device={','.join(uuids)}"])]


def _mounts(mounts: Sequence[Mount], word: str) -> list[str]:
    """Returns the options for mounts. Of two at the same target, the later one counts."""
    rows = (
        _row(["type=bind", f"source={one.source}", f"{word}={at}", *["ro"] * one.read_only])
        for at, one in {one.target: one for one in mounts}.items()
        if at != "/"
    )
    return [option for row in rows for option in ("--mount", row)]


def _row(fields: list[str]) -> str:
    """Joins fields as a line of CSV, which is how the engines read such values."""
    csv.writer(line := io.StringIO()).writerow(fields)
    return line.getvalue().removesuffix("\r\n")

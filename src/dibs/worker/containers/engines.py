"""Finds the machine's container engines, asks them what they can do, and removes their containers."""

import json
import os
import re
import shutil
import subprocess
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from dibs.config.settings import CONTAINER_ENGINES
from dibs.model.protocol.worker_messages import Files, Start
from dibs.worker.machine import linux
from dibs.worker.users import accounts

_ENGINE_TIMEOUT_S = 60
_INSPECT_TIMEOUT_S = 2
"""A keeper that waits for the engine stores no output meanwhile, so it soon gives up and asks later."""
_PULL = """
"$1" image inspect "$2" > /dev/null 2>&1 || "$1" pull "$2" >&2 || exit
[ -z "$3" ] || "$1" image inspect "$3" > /dev/null 2>&1 || "$1" pull "$2" >&2
[ -z "$3" ] || "$1" image inspect "$3" > /dev/null
"""
_CHECK_FILE = """
[ -f "$2" ] && [ -r "$2" ] || { printf '%s cannot be read on this worker\\n' "$2" >&2; exit 1; }
[ -z "$3" ] || [ "$(sha256sum < "$2")" = "$3  -" ] || { printf '%s has changed\\n' "$2" >&2; exit 1; }
"""
_SETTINGS = ("CONTAINERS_", "DOCKER_HOST", "APPTAINER_UNSQUASH")
"""Prefixes of the worker's variables that an engine receives even when it runs as another account."""
_SERVERS = re.compile(r"conmon|fuse-overlayfs|fuse2fs|squashfuse(_ll)?")
_HELPERS = re.compile(
    r"podman(-init| pause)?|docker|apptainer|starter(-suid)?|exe|crun|runc|catatonit|init"
    rf"|slirp4netns|pas(ta|st)(\.avx2)?|rootlessport.*|{_SERVERS.pattern}"
)


class Abilities(NamedTuple):
    """The features that podman or Docker offers to one account."""

    rootless: bool = False
    limits_cpu: bool = True
    limits_memory: bool = True
    maps_users: bool = False
    """Whether a rootless engine can give the account its own id inside a container."""
    keeps_groups: bool = False
    pins: bool = True


def engine(wanted: str | None) -> str | None:
    """Returns the path of a container engine that answers, if there is one.

    Asking also starts the process that a rootless podman leaves running, which must not belong to any job.
    """
    for path in filter(None, map(shutil.which, [wanted] if wanted else CONTAINER_ENGINES)):
        if _run_engine(path, None, "version", timeout_s=10):
            return path
    return None


def is_podman(program: str) -> bool:
    return "podman" in os.path.basename(program)


def is_apptainer(program: str) -> bool:
    return os.path.basename(program) == "apptainer"


@cache
def abilities(program: str, account: str | None) -> Abilities:
    """Asks an engine what it can do for an account. Raises ValueError if it does not answer."""
    info = json.loads(_run_engine(program, account, "info", "--format", "{{json .}}"))
    if not is_podman(program):
        rootless = "name=rootless" in (info.get("SecurityOptions") or ())
        return Abilities(
            rootless,
            info.get("CpuCfsQuota", True),
            info.get("MemoryLimit", True),
            pins=info.get("CPUSet", True),
        )
    host = info["host"]
    if not host["security"]["rootless"]:
        return Abilities()
    # systemd often delegates the memory controller to an account, but not the CPU controller.
    controllers = host.get("cgroupControllers") or ()
    has_subordinate_ids = len(host["idMappings"]["uidmap"] or ()) > 1
    has_crun = "crun" in host["ociRuntime"]["name"]
    return Abilities(
        True,
        "cpu" in controllers,
        "memory" in controllers,
        has_subordinate_ids,
        has_crun,
        "cpuset" in controllers,
    )


def pull_command(program: str, files: Files) -> list[str]:
    """Returns the command that pulls or checks an image. If the image has an id, it must match."""
    script = _CHECK_FILE if is_apptainer(program) else _PULL
    return ["/bin/sh", "-c", script, "sh", program, files.image or "", files.image_id or ""]


def name(keeper_id: str, start: Start) -> str:
    return f"dibs-{start.key[0]}-{start.key[1]}-{keeper_id}"


def is_setting(variable: str) -> bool:
    """Whether a variable tells an engine where its containers are."""
    return variable in ("PATH", "HOME") or variable.startswith(("XDG_", *_SETTINGS))


def engine_environment(account: accounts.Account | None) -> dict[str, str]:
    if account is None:
        return dict(os.environ)
    inherited = {
        key: value for key, value in os.environ.items() if key == "PATH" or key.startswith(_SETTINGS)
    }
    return inherited | {"HOME": account.home, "USER": account.name}


def commands_among(pids: list[int]) -> list[int]:
    """Picks the job's own processes.

    TERM to the engine's would cut off the job's output, network or files.
    """
    return [pid for pid in pids if not _HELPERS.fullmatch(linux.command_name(pid))]


def without_file_servers(pids: list[int]) -> list[int]:
    """Drops the processes that serve a container's files and output, which end when their container does."""
    return [pid for pid in pids if not _SERVERS.fullmatch(linux.command_name(pid))]


def _run_engine(
    program: str, account_name: str | None, *arguments: str, timeout_s: int = _ENGINE_TIMEOUT_S
) -> str:
    """Runs a command of the engine, and returns what it prints, or an empty string if it fails."""
    account = accounts.named(account_name) if account_name else None
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            [program, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            timeout=timeout_s,
            check=True,
            cwd="/",
            env=engine_environment(account),
            user=account.uid if account else None,
            group=account.gid if account else None,
            extra_groups=account.groups if account else None,
        ).stdout
    return ""


def first_pid(program: str, container: str, account: str | None) -> int | None:
    """Returns the id of a container's first process, or None if the container does not run."""
    arguments = "inspect", "--format", "{{.State.Pid}}", container
    text = _run_engine(program, account, *arguments, timeout_s=_INSPECT_TIMEOUT_S).strip()
    return int(text) or None if text.isdecimal() else None


def ran_out_of_memory(program: str, container: str, account: str | None) -> bool:
    return (
        _run_engine(program, account, "inspect", "--format", "{{.State.OOMKilled}}", container).strip()
        == "true"
    )


def locate(program: str, container: str, account: str | None) -> tuple[int, str] | None:
    """Returns the id of a container's first process and the container's address, if it is running."""
    form = "{{.State.Running}} {{.State.Pid}} {{range .NetworkSettings.Networks}}{{.IPAddress}} {{end}}"
    words = _run_engine(program, account, "inspect", "--format", form, container).split()
    return (int(words[1]), "".join(words[2:3])) if words[:1] == ["true"] else None


def remove(program: str, container: str, account: str | None) -> None:
    """Removes a container. Only this is sure to end Docker's processes, which are not the keeper's own."""
    _run_engine(program, account, "rm", "--force", container)

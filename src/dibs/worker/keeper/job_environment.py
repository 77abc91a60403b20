"""Gives a job the variables, shell and limits that its submitter's shell would have given it."""

import os
import shlex
import shutil
from contextlib import ExitStack, suppress
from functools import cache, lru_cache

from msgspec import json

from dibs.model.protocol.worker_messages import THREAD_VARIABLES
from dibs.model.text.escaping import unpack
from dibs.system import process_limits
from dibs.system.process_limits import NICE
from dibs.worker.keeper.protocol import Launch
from dibs.worker.users import accounts
from dibs.worker.users.accounts import Account

PLAIN_PATH = "/usr/local/bin:/usr/bin:/bin"
_OVERRIDE_GRANT = frozenset(("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"))
"""The variables that a job does not inherit, because AMD's runtimes would obey them and not the grant."""
_SAFE_FOR_KEEPER = {"core": 0, "memlock": 0, "nofile": 256, "nproc": 0, "stack": 2**21}
"""The limits that a keeper can apply to itself while it spawns, each with the lowest value that is safe."""


def in_container(encoded: bytes) -> dict[str, str]:
    given = json.decode(encoded).items()
    return {unpack(name): unpack(value) for name, value in given if name not in _OVERRIDE_GRANT}


def for_amd(visible: str) -> dict[str, str]:
    """Returns the variables that AMD's runtimes need besides this CUDA_VISIBLE_DEVICES, which HIP obeys."""
    return (
        {"GPU_DEVICE_ORDINAL": visible}
        if visible
        else {"ROCR_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    )


@lru_cache(1)
def on_machine(encoded: bytes, localised: tuple[str, ...], other: Account | None) -> dict[str, str]:
    """Returns the submitter's variables, with this machine's values for those that are `localised`."""
    given = in_container(encoded)
    local = {} if other else {name: os.environ[name] for name in localised if name in os.environ}
    basics = {"PATH": PLAIN_PATH}
    if account := other or accounts.own():
        basics |= {"HOME": account.home, "USER": account.name}
        local |= {"USER": account.name, "LOGNAME": account.name}
    for name in localised:
        if name == "PATH":
            paths = filter(None, (given.get(name), os.environ.get(name, PLAIN_PATH)))
            given[name] = ":".join(dict.fromkeys(":".join(paths).split(":")))
        elif name in local:
            given[name] = local[name]
        else:
            given.pop(name, None)
    return basics | given


def of_confinement(launch: Launch) -> dict[str, str]:
    """Returns the variables that tell a confined job's libraries which CPUs and GPUs it has."""
    assert launch.confinement
    own = launch.start.own_threads
    # Several of the others would override OMP_NUM_THREADS.
    names = THREAD_VARIABLES if launch.cpus and "OMP_NUM_THREADS" not in own else ()
    return {name: str(len(launch.cpus)) for name in names if name not in own} | launch.confinement.variables


def pwd(cwd: str, submitters: str) -> str:
    """Returns the value for PWD, keeping the links by which the submitter's shell reached the folder."""
    if submitters != cwd and submitters.startswith("/"):
        with suppress(OSError):
            real = os.path.realpath(submitters)
            if cwd == real or cwd.startswith(f"{real}/"):
                cwd = submitters + cwd.removeprefix(real)
            if os.path.samefile(plain := os.path.normpath(cwd), "."):
                return plain
            return os.getcwd()
    return cwd


def shell(variables: dict[str, str]) -> list[str]:
    """Returns /bin/sh, or bash if the submitter has exported functions, such as `module`, that sh drops."""
    return _bash_like_sh() if "\0BASH_FUNC_" in "\0" + "\0".join(variables) else ["/bin/sh"]


def shell_line(script: str, variables: dict[str, str]) -> list[str]:
    """Returns the command that runs a line of shell.

    /bin/sh passes BASH_ENV on without reading it, but bash would read it. So for bash it moves from
    `variables` into the line.
    """
    if (words := shell(variables)) != ["/bin/sh"] and "BASH_ENV" in variables:
        script = f"export BASH_ENV={shlex.quote(variables.pop('BASH_ENV'))}; {script}"
    return [*words, "-c", script]


@cache
def _bash_like_sh() -> list[str]:
    """Returns bash with options that make it treat braces, aliases and the escapes of `echo` as dash does."""
    bash = shutil.which("bash", path=os.defpath)
    return (
        [bash, "+B", "-O", "xpg_echo", "-O", "expand_aliases"]
        if bash and not os.path.samefile(bash, "/bin/sh")
        else ["/bin/sh"]
    )


@lru_cache(8)
def _changes(limits: str) -> list[tuple[str, int, int, int]]:
    """Lists the limits in which a job differs from the keeper, as (name, job's, keeper's, hard limit)."""
    found = []
    for name, wanted in process_limits.parse(limits):
        own, hard = (os.getpriority(os.PRIO_PROCESS, 0), 19) if name == NICE else process_limits.get(name)
        if min(wanted, hard) != own:
            found.append((name, min(wanted, hard), own, hard))
    return found


def apply_limits_to_keeper(limits: str, stack: ExitStack) -> bool:
    """Applies a job's limits to the keeper until the stack closes. False if it cannot, and so must fork."""
    changes = _changes(limits)
    if not all(
        name in _SAFE_FOR_KEEPER and wanted >= _SAFE_FOR_KEEPER[name] for name, wanted, _, _ in changes
    ):
        return False
    for name, wanted, own, hard in changes:
        process_limits.put(name, wanted, hard)
        stack.callback(process_limits.put, name, own, hard)
    return True


def apply_limits(limits: str) -> None:
    """Applies a job's limits in the child of a fork. The server has warned of any that the system refuses."""
    for name, wanted, _, hard in _changes(limits):
        with suppress(PermissionError):
            if name == NICE:
                os.setpriority(os.PRIO_PROCESS, 0, wanted)
            else:
                process_limits.put(name, wanted, hard)

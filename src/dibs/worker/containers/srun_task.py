"""Runs one task of `srun --container-image` in its container, from inside the job and as the job's account.

`srun` starts this module as the task's process, with pyxis's options as NAME=VALUE, `--` and the command.
Only podman and Apptainer are used, because their containers are descendants of the job, which its keeper
measures and ends. A container of Docker's would outlive a job that is killed.
"""

import fcntl
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from typing import NamedTuple, NoReturn

from dibs.config.settings import Size
from dibs.model.errors import DibsError, InvalidError
from dibs.model.jobs import batch_runtime
from dibs.model.protocol.worker_messages import Files, Start
from dibs.model.resources import CPU, DEVICE, MEM, PEAK
from dibs.model.text.escaping import pack, printable, quote_short
from dibs.model.text.units import WHOLE
from dibs.worker.containers import commands, engines
from dibs.worker.containers.commands import Command, Mount, StepContainer
from dibs.worker.keeper.protocol import Launch
from dibs.worker.machine import linux
from dibs.worker.users import accounts

_PMI_FD, _VARIABLES_FD = 3, 4
"""Podman passes on only the descriptors that directly follow standard error."""
_OF_THE_MACHINE = re.compile(r"PATH|LD_PRELOAD|BASH_.*|TMPDIR|XDG_RUNTIME_DIR|HOME|HOSTNAME|PWD|_|.*[^\w].*")
"""The variables that a container does not inherit, since they name the machine's files or are shell code."""
_WITHOUT_EFFECT = {
    "rw",
    "bind",
    "rbind",
    "private",
    "rprivate",
    "x-create=auto",
    "x-create=dir",
    "x-create=file",
}


class Image(NamedTuple):
    engine: str
    name: str
    variables: set[str]
    """The names of the variables that the image sets."""
    workdir: str


def parse_mounts(text: str) -> list[Mount]:
    """Parses `SRC[:DST[:FLAGS]]`, separated by commas."""
    mounts = []
    for entry in filter(None, text.split(",")):
        source, target, flags = (*entry.split(":", 2), "", "")[:3]
        if not (source.startswith((".", "/")) and (target or source).startswith((".", "/"))):
            raise InvalidError(
                f"dibs does not support the mount {quote_short(entry)}", "mount a path on a path"
            )
        if unknown := set(filter(None, flags.split("+"))) - _WITHOUT_EFFECT - {"ro"}:
            raise InvalidError(f"dibs does not support the mount flag {quote_short(min(unknown))}")
        if not os.path.exists(source):
            raise InvalidError(f"--container-mounts: there is no {quote_short(source)} on this node")
        inside = os.path.normpath(os.path.join("/", target or os.path.abspath(source)))
        mounts.append(Mount(os.path.realpath(source), inside, read_only="ro" in flags.split("+")))
    return mounts


def references(given: str) -> list[str]:
    """Returns podman's names for enroot's `[USER@][REGISTRY#]IMAGE[:TAG]`. Only the last may be pulled."""
    registry, _, name = given.removeprefix("docker://").rpartition("#")
    name = "/".join(filter(None, (registry.rpartition("@")[2], name)))
    if (
        not re.fullmatch(r"[A-Za-z0-9][\w.:/@-]*", name)
        or "://" in name
        or name.endswith((".sqsh", ".squashfs"))
    ):
        raise InvalidError(
            f"dibs does not support the image {quote_short(given)}", "name one in a registry, or a .sif file"
        )
    first, nested, _ = name.partition("/")
    has_registry = nested and (first == "localhost" or "." in first or ":" in first)
    return [name] if has_registry else [name, f"docker.io/{name}"]


def _ask(*command: str, stderr: int | None = None) -> str | None:
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=stderr, check=False
    )
    return None if done.returncode else os.fsdecode(done.stdout)


def _engine(name: str) -> str:
    if path := shutil.which(name):
        return path
    raise InvalidError(
        f"this --container-image needs {name}, which is not on the job's PATH",
        "to run the whole script in an image, also with Docker, give dibs submit --image",
    )


def _find_image(given: str) -> Image:
    if given.endswith(".sif"):
        if not os.path.isfile(given):
            raise InvalidError(f"there is no image {quote_short(given)} on this node")
        engine = _engine("apptainer")
        listing = _ask(engine, "--silent", "exec", "--cleanenv", given, "/bin/sh", "-c", "export -p") or ""
        return Image(engine, given, set(re.findall(r"^export (\w+)=", listing, re.MULTILINE)), "")
    names, engine = references(given), _engine("podman")
    name = next((one for one in names if _ask(engine, "image", "exists", one) is not None), "")
    if not name and _ask(engine, "pull", "--quiet", name := names[-1]) is None:
        raise DibsError(f"podman cannot pull {name}")
    config = json.loads(_ask(engine, "image", "inspect", "--format", "{{json .Config}}", name) or "{}")
    variables = {entry.partition("=")[0] for entry in config.get("Env") or ()}
    return Image(engine, name, variables, config.get("WorkingDir") or "")


def _launch(image: Image, entrypoint: bool) -> Launch:
    """Describes the task as a keeper would an attempt. It may use all the job's CPUs and memory here."""
    ids = list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))
    sizes = ((name, int(os.environ.get(f"DIBS_{name.upper()}", 0))) for name in (MEM, PEAK))
    grant = (
        (CPU, round(float(os.environ["DIBS_CPU"]) * WHOLE)),
        *(size for size in sizes if size[1]),
        *((DEVICE + one, WHOLE) for one in ids),
    )
    files = Files(image=pack(image.name), entrypoint=None if entrypoint else "")
    start = Start(
        (0, 0, 0), grant, [], "", b"", {}, 0, 0, files=files, terminal=(0, 0) if os.isatty(0) else None
    )
    launch = Launch(start, "", engine=image.engine)
    if ids:
        from dibs.worker.machine.gpus.inventory import Gpus

        gpus = Gpus(Size(gpu_ids=ids), None)
        launch.gpu_uuids, launch.gpu_vendor = gpus.uuids, gpus.vendor
        launch.gpu_files = {one: card.device_files or () for one, card in gpus.cards.items()}
    return launch


def _command(given: dict[str, str], argv: list[str]) -> Command:
    mounts, image = parse_mounts(given.get("container-mounts", "")), _find_image(given["container-image"])
    workdir = given.get("container-workdir") or (image.workdir if image.workdir != "/" else "") or os.getcwd()
    if not workdir.startswith("/"):
        raise InvalidError(f"--container-workdir: {quote_short(workdir)} is not an absolute path")
    # As with pyxis, the image's values win, except for the variables that --container-env names.
    kept = {*given.get("container-env", "").split(","), "CUDA_VISIBLE_DEVICES"}
    variables = {
        name: value
        for name, value in os.environ.items()
        if name in kept or not (name in image.variables or _OF_THE_MACHINE.fullmatch(name))
    }
    launch, account = _launch(image, "container-entrypoint" in given), accounts.current()
    folders = [os.getcwd(), *[os.path.realpath(account.home)] * ("container-mount-home" in given)]
    step = StepContainer(workdir, mounts, inherited_fds=int("PMI_FD" in variables))
    if engines.is_apptainer(image.engine):
        return commands.apptainer(launch, argv, variables, folders, step)

    folder = os.environ[batch_runtime.FOLDER]
    name, home = f"dibs-{os.environ['DIBS_JOB_ID']}-{os.urandom(6).hex()}", f"{folder}/home.{os.getpid()}"
    # `run_task` runs this file once the task has ended, since KILL ends podman and not its container.
    with open(f"{folder}/after.{os.getpid()}", "w", errors="surrogateescape") as file:
        settings = [f"{key}={value}" for key, value in os.environ.items() if engines.is_setting(key)]
        print(shlex.join(["env", *settings, image.engine, "rm", "--force", name]), file=file)
    try:
        abilities = engines.abilities(image.engine, None)
    except ValueError:
        raise DibsError(f"podman does not answer {account.name}", "`podman info` shows why") from None
    if step.inherited_fds:
        os.dup2(int(variables["PMI_FD"]), _PMI_FD)
        variables["PMI_FD"] = str(_PMI_FD)
    made = home if commands.make_home(home, account, folders) else None
    return commands.podman_or_docker(
        launch, argv, variables, folders, name, account, abilities, made, _VARIABLES_FD, step
    )


def main(words: list[str]) -> NoReturn:
    split = words.index("--")
    try:
        command = _command(dict(word.split("=", 1) for word in words[:split]), words[split + 1 :])
    except DibsError as error:
        sys.exit(printable("; ".join(filter(None, [f"srun: error: {error.message}", error.hint]))))
    file = linux.memory_file("variables", command.variables_file)
    os.dup2(fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, _VARIABLES_FD + 1), _VARIABLES_FD)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execve(command.argv[0], command.argv, os.environ | command.variables)


if __name__ == "__main__":
    main(sys.argv[1:])

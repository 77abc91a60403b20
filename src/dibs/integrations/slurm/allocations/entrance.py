"""Acts inside a running batch job through tunnels. `sbatch/shell/enter.sh` is the far end."""

import asyncio
import os
import re
import shlex
from collections.abc import Sequence

from dibs.client import options
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.client.tunnels import commands, standard_streams
from dibs.integrations.sbatch import launcher
from dibs.model.errors import DibsError
from dibs.model.jobs import batch_runtime
from dibs.model.jobs.program import LOCALISED
from dibs.model.text.escaping import unpack

ALLOCATION = "DIBS_SBATCH_ALLOCATION"
"""In the shell of `salloc`, the job's id and then the names of the variables that the job inherited."""
_BASH = ("/bin/bash", "-p")
_SHELL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_OF_THE_JOB = re.compile(
    r"DIBS_.*|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|GPU_DEVICE_ORDINAL|SLURMD_NODENAME"
    rf"|BASH_ENV|SHELLOPTS|BASHOPTS|E?UID|PPID|HOSTNAME|(OLD)?PWD|{'|'.join(LOCALISED)}"
)
"""The variables in which a step keeps the job's value, whatever this process has."""


def own_script_folder() -> str | None:
    """Returns the temporary folder of the batch script that this process is part of, if there is one."""
    folder = os.environ.get(batch_runtime.FOLDER)
    attempt = (os.environ.get(f"DIBS_{name}", "") for name in ("KEEPER", "JOB_ID", "TASK_INDEX", "ATTEMPT"))
    # Any job that the script submits inherits the variable too.
    return folder if folder and os.path.exists(f"{folder}/attempt.{'.'.join(attempt)}") else None


class Entrance:
    def __init__(self, connection: Connection, job_id: str) -> None:
        self._connection, self._job_id = connection, job_id
        self._step = f"step.{os.urandom(6).hex()}"

    def _run(self, code: str) -> str:
        """Runs shell code with the variables of the job's script, and its temporary folder in `folder`."""
        command = [*_BASH, "-c", launcher.shell_code("enter")]
        done = asyncio.run(
            commands.run(self._connection, self._job_id, command, False, os.fsencode(code), None)
        )
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip()[-500:]
            raise DibsError(f"job {self._job_id} cannot be entered: {cause}")
        return os.fsdecode(done.stdout)

    def variables(self) -> dict[str, str]:
        """Returns the SLURM_ variables of the job's script, once that has started."""
        listing = self._run("""for name in "${!SLURM_@}"; do printf '%s=%s\\0' "$name" "${!name}"; done""")
        return dict(entry.split("=", 1) for entry in listing.split("\0")[:-1])

    def prepare_step(self, argv: Sequence[str]) -> list[str]:
        """Returns a command that runs the job's srun in this process's folder and environment.

        The environment goes in a file, since anyone on the worker may read a command line.
        """
        allocation, *inherited = os.environ.get(ALLOCATION, "").split() or [""]
        ours = allocation == self._job_id
        own = {unpack(name): unpack(value) for name, value in options.environment().items()}
        lines = ['rm -f -- "$0"; echo $$ >"$0.pid"', '. "${0%/*}/variables.sh" 2>/dev/null']
        lines += [f"unset {name}" for name in inherited if ours and name not in own and _is_passed(name)]
        lines += [
            f"export {name}={shlex.quote(value)}"
            for name, value in own.items()
            if _is_passed(name) and (ours or not name.startswith("SLURM_"))
        ]
        os.umask(umask := os.umask(0))
        lines += [
            f"export PATH=${{0%/*}}/bin:{shlex.quote(own.get('PATH', os.defpath))}:$PATH; umask {umask:03o}",
            f"cd -- {shlex.quote(options.folder())} || exit",
            f'exec "${{0%/*}}/bin/srun" {shlex.join(argv)}',
        ]
        script, file = shlex.quote("\n".join(lines)), f'"$folder/{self._step}"'
        return [*_BASH, self._run(f"printf %s {script} >{file} && printf %s {file}")]

    def run_step(self, command: list[str], terminal: bool) -> int:
        request: requests.Json = {"action": "exec", "command": options.command_words(command, False)}
        return standard_streams.run_command(self._connection, self._job_id, request, terminal)

    def signal_step(self, name: str) -> None:
        self._run(f'kill -{name} "$(<"$folder/{self._step}.pid")"')

    def release(self, status: int) -> None:
        """Has a job that only holds an allocation exit with this status, as `hold.sh` describes."""
        self._run(f'echo {status} >"$folder/released" && kill -URG "$SLURM_TASK_PID"')


def _is_passed(name: str) -> bool:
    return bool(_SHELL_NAME.fullmatch(name)) and not _OF_THE_JOB.fullmatch(name)

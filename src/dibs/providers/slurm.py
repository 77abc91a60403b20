"""Borrows machines from Slurm with sbatch, squeue and scancel. An allocation is a batch job on one node."""

import asyncio
import os
import re
import shlex
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from subprocess import PIPE

import platformdirs

from dibs.model.errors import DibsError
from dibs.model.providers import Listed
from dibs.model.text.escaping import printable
from dibs.model.text.units import DAY, MINUTE, SECOND
from dibs.providers.driver import AllocationRequest
from dibs.system import slurm_launchers, visible_gpus

_TIMEOUT_S = 60.0
_TAIL_BYTES = 4096
_DROPPED_VARIABLES = ("SBATCH_", "SQUEUE_", "SCANCEL_", "SLURM_", *visible_gpus.VARIABLES)
"""Variables that are not passed to Slurm's commands.

They would hide jobs, change what is requested, or describe an allocation in which the server itself runs.
"""
_KEPT_VARIABLES = (
    *("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT"),
    *("SBATCH_ACCOUNT", "SBATCH_PARTITION", "SBATCH_QOS"),
)


class Slurm:
    """The `Driver` for Slurm. It recognises its own jobs by their names, which begin with `dibs-SITE-`."""

    def __init__(self, site: str, timeout_s: float = _TIMEOUT_S) -> None:
        self._prefix = f"dibs-{site}-"
        self._timeout_s = timeout_s
        # The server's DIBS_HOME is on a local disk, but the account's home folder is most likely on every
        # node.
        self._log_folder = os.path.join(platformdirs.user_state_dir("dibs"), "allocations")

    def _log_path(self, name: str) -> str:
        return f"{self._log_folder}/{name}.log"

    async def ask(self, request: AllocationRequest) -> str:
        settings, mem_mib = request.recipe, request.mem_bytes >> 20
        try:
            await asyncio.to_thread(os.makedirs, self._log_folder, 0o700, exist_ok=True)
        except OSError as error:
            raise DibsError(f"cannot make {self._log_folder}: {error.strerror}") from None
        gres = ":".join(filter(None, ("gpu", settings.gpu_model, str(request.gpus))))
        options = [
            *("--chdir=/", f"--output={self._log_path(request.name).replace('%', '%%')}"),
            *settings.options,
            *("--parsable", "--no-requeue", "--export=ALL", f"--job-name={self._prefix}{request.name}"),
            *("--nodes=1", "--ntasks=1", f"--cpus-per-task={request.cpus}", f"--mem={mem_mib}M"),
            f"--time={-(-request.time_ms // MINUTE)}",
            *[f"--gres={gres}"] * bool(request.gpus),
        ]
        # The secrets go in the environment, because scontrol can show a job's script but not its
        # environment.
        size = f'"${{SLURM_CPUS_ON_NODE:-{request.cpus}}}" "${{SLURM_MEM_PER_NODE:-{mem_mib}}}MiB"'
        command = f"exec {shlex.quote(settings.python)} -P -m dibs.worker.borrowed {size}"
        script = f"#!/bin/bash\nset -e\n{settings.before}\n{command}\n"
        answer = await self._run("sbatch", options, script, request.secrets)
        if not (ids := re.findall(r"^([0-9]+)(?:;.*)?$", answer, re.MULTILINE)):
            raise DibsError(f"sbatch gave no job id: {_one_line(answer)}")
        return str(ids[-1])

    async def mine(self) -> list[Listed]:
        options = ["--all", "--noheader", f"--user={os.getuid()}", "--format=%i|%T|%L|%j|%r"]
        found = []
        for line in (await self._run("squeue", options)).split("\n"):
            fields = line.split("|", 4)
            if len(fields) == 5 and fields[0].isdecimal() and fields[3].startswith(self._prefix):
                job, state, left, name, reason = fields
                left_ms = _parse_time_left(left) if state == "RUNNING" else None
                waits_for = printable(reason) if state == "PENDING" and reason != "None" else None
                found.append(Listed(job, name.removeprefix(self._prefix), left_ms, waits_for))
        return found

    async def give_back(self, ids: Sequence[str]) -> None:
        await self._run("scancel", ["--quiet", *ids])

    async def clean_up(self, name: str, failed: bool) -> str | None:
        return await asyncio.to_thread(
            self._read_failure if failed else self._delete_log, self._log_path(name)
        )

    def _delete_log(self, path: str) -> None:
        with suppress(OSError):
            os.unlink(path)

    def _read_failure(self, path: str) -> str:
        try:
            with open(path, "rb") as log:
                log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
                lines = log.read().decode(errors="replace").strip().splitlines()
        except OSError:
            return f"it was cancelled while pending, or its node cannot write to {self._log_folder}"
        return f"{_one_line(lines[-1])} (see {path})" if lines else "it said nothing"

    async def _run(
        self, program: str, options: list[str], stdin: str = "", variables: Mapping[str, str] | None = None
    ) -> str:
        environment = {
            k: v
            for k, v in os.environ.items()
            if k in _KEPT_VARIABLES or not k.startswith(_DROPPED_VARIABLES)
        }
        environment.update(variables or {})
        # The commands of `dibs slurm install` would submit the allocation to dibs itself.
        if not (path := await asyncio.to_thread(slurm_launchers.find_real, program)):
            raise DibsError(f"cannot run {program}: Slurm's own is not on the server's PATH")
        try:
            process = await asyncio.create_subprocess_exec(
                path,
                *options,
                stdin=PIPE,
                stdout=PIPE,
                stderr=PIPE,
                env=environment,
                start_new_session=True,
            )
        except OSError as error:
            raise DibsError(f"cannot run {program}: {error.strerror}") from None
        try:
            async with asyncio.timeout(self._timeout_s):
                stdout, stderr = await process.communicate(stdin.encode() or None)
        except (TimeoutError, asyncio.CancelledError) as error:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            if isinstance(error, TimeoutError):
                # A process that is stuck on a dead file system cannot be killed.
                with suppress(TimeoutError):
                    await asyncio.wait_for(process.communicate(), 1)
                raise DibsError(f"{program} did not answer in {self._timeout_s:g}s") from None
            raise
        if process.returncode:
            raise DibsError(_one_line(stderr.decode(errors="replace")) or f"{program} failed, saying nothing")
        return stdout.decode(errors="replace")


def _one_line(text: str) -> str:
    return printable("; ".join(filter(None, map(str.strip, text.splitlines()))))[-400:].rstrip(".")


def _parse_time_left(left: str) -> int | None:
    """Parses `[[DAYS-]HOURS:]MINUTES:SECONDS` into milliseconds. A job past its limit shows `INVALID`."""
    if left == "UNLIMITED":
        return 365 * DAY
    if not (match := re.fullmatch(r"(?:(?:([0-9]+)-)?([0-9]+):)?([0-9]+):([0-9]+)", left)):
        return None
    days, hours, minutes, seconds = map(int, match.groups("0"))
    return (((days * 24 + hours) * 60 + minutes) * 60 + seconds) * SECOND

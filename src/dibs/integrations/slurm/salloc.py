"""The `salloc` command, which holds an allocation while a shell or a command runs on this machine."""

import os
import re
import signal
import subprocess
import threading
from contextlib import suppress

from dibs.integrations.sbatch import directives, environment, launcher
from dibs.integrations.slurm import console, site
from dibs.integrations.slurm.allocations import job
from dibs.integrations.slurm.allocations.entrance import ALLOCATION, Entrance, own_script_folder
from dibs.integrations.slurm.allocations.job import AllocationJob
from dibs.integrations.slurm.options import OptionTable
from dibs.model.errors import DibsError, InvalidError

USAGE = """
Usage: salloc [OPTION...] [COMMAND [ARGUMENT...]]

Takes an allocation, runs COMMAND or your shell on this machine, and then releases the allocation.
Meanwhile, srun runs its steps in the allocation. The options for resources are those of sbatch.

  -I, --immediate[=SECONDS]   Give up if the resources are not free within this time, by default 1.
      --no-shell              Keep the allocation and exit. Use it with srun --jobid, and end it with scancel.
  -Q, --quiet                 Print only errors.
"""
_OPTIONS = OptionTable(
    f"{job.ENTRIES} no-shell bell no-bell",
    {"kill-command/K?": "the command is told when the allocation ends, and goes on", "x11?": None},
    directives.ALIASES,
)
_OF_A_PROCESS = re.compile(r"SLURM_(PROCID|LOCALID|NODEID|GTIDS|TASK_PID|CPUS_ON_NODE|GPUS_ON_NODE|TMPDIR)")


def main(argv: list[str]) -> int:
    arguments = _OPTIONS.parse(argv, options_first=True)
    command, kept = arguments.operands, "no-shell" in arguments.options
    if own_script_folder():
        raise InvalidError(
            "dibs does not support salloc inside a batch job", "use srun, or submit with sbatch"
        )
    if kept and command:
        raise InvalidError("--no-shell cannot go with a command")
    directives.refuse_heterogeneous(next(iter(command), ""))
    name = os.path.basename(command[0]) if command else "no-shell" if kept else "interactive"
    defaults = {f"SBATCH_{key[7:]}": value for key, value in os.environ.items() if key.startswith("SALLOC_")}
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    connection, options = site.connect(), [("job-name", name), *arguments.in_order]
    request = job.request(connection, options, defaults, launcher.shell_code("hold"), command)
    with AllocationJob(connection, request, kept) as allocation:
        allocation.await_start()
        entrance = Entrance(connection, allocation.id)
        with allocation.explaining():
            granted = entrance.variables()
        allocation.say(f"Granted job allocation {allocation.id}")
        if kept:
            return 0
        releasing = threading.Event()
        threading.Thread(target=_report_end, args=(allocation, releasing), daemon=True).start()
        status = _run(
            command or [os.environ.get("SHELL") or "/bin/sh"], allocation.id, granted, arguments.options
        )
        releasing.set()
        allocation.say(f"Relinquishing job allocation {allocation.id}")
        allocation.release(entrance, status)
        return status


def _report_end(allocation: AllocationJob, releasing: threading.Event) -> None:
    with suppress(DibsError):
        ended = allocation.await_end()
        if not releasing.is_set():
            console.note(f"Job allocation {allocation.id} has been revoked: {job.ending(ended)}")


def _run(command: list[str], job_id: str, granted: dict[str, str], options: dict[str, str]) -> int:
    own = environment.without_parent_job(os.environ)
    variables = own | {name: value for name, value in granted.items() if not _OF_A_PROCESS.fullmatch(name)}
    variables[ALLOCATION] = " ".join([job_id, *own])
    try:
        child = subprocess.Popen(command, env=variables, cwd=options.get("chdir") or None, close_fds=False)
    except OSError as error:
        raise DibsError(f"cannot run {command[0]}: {error.strerror}") from None
    # The terminal sends its own signals to the command too.
    for number in (signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_IGN)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: child.send_signal(number))
    status = child.wait()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return status if status >= 0 else 128 - status

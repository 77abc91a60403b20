"""The `srun` command outside a batch job. It runs a step in an allocation, or takes one for it."""

import errno
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.client.job_input import read_blocks, send_input
from dibs.client.tunnels.standard_streams import write_all
from dibs.integrations.sbatch import directives, launcher
from dibs.integrations.slurm import console, ids, site
from dibs.integrations.slurm.allocations import job
from dibs.integrations.slurm.allocations.entrance import ALLOCATION, Entrance, own_script_folder
from dibs.integrations.slurm.allocations.job import AllocationJob
from dibs.integrations.slurm.options import Arguments, OptionTable, option_name
from dibs.model.errors import DibsError, InvalidError
from dibs.model.jobs import batch_runtime

USAGE = """
Usage: srun [OPTION...] COMMAND [ARGUMENT...]

Runs the tasks of a step, and exits with the highest of their statuses. Outside a batch job and
salloc it first takes an allocation, for which it has the options of sbatch. Ctrl-C cancels.

  -N, --nodes=N              -n, --ntasks=N             -c, --cpus-per-task=N
  -o, --output=FILE          -e, --error=FILE           -i, --input=FILE
  -l, --label                -u, --unbuffered           -K, --kill-on-bad-exit

      --pty                     Run the first task on a terminal.
      --jobid=ID                Run in this batch job or allocation.
      --mpi=pmi2|none           With none, the tasks are not one MPI program.
      --container-image=IMAGE   Run each task in a container.
  -I, --immediate[=SECONDS]     Give up if the resources are not free within this time, by default 1.

The page "srun and salloc" in the manual of dibs lists all the options.
"""
_OF_THE_STEP = """
    accel-bind= container-entrypoint container-entrypoint-log container-env= container-image=
    container-mount-home container-mounts= container-workdir= container-writable cpu-bind= disable-status/X
    error/e= exact export= external-launcher input/i= jobid= kill-on-bad-exit/K? label/l mpi=
    no-container-entrypoint no-container-mount-home no-container-remap-root open-mode= output/o= overlap
    preserve-env/E pty relative/r= unbuffered/u wait/W= whole
"""
OPTIONS = OptionTable(
    f"{job.ENTRIES} {_OF_THE_STEP}",
    {
        "bcast? epilog= multi-prog prolog= task-epilog= task-prolog= test-only x11?": None,
        "container-name= container-readonly container-remap-root container-save=": None,
    },
    directives.ALIASES | {"cpu_bind": "cpu-bind", "mem_bind": "mem-bind"},
)
_STEP_NAMES = {*map(option_name, _OF_THE_STEP.split()), "overcommit"}
_DEFAULTS = ("ACCOUNT", "CONSTRAINT", "PARTITION", "QOS", "TIMELIMIT")
"""The SLURM_ variables that give defaults for a new allocation."""
_ONLY_SRUN = f'#!/bin/bash -p\nexec "${batch_runtime.FOLDER}/bin/srun" "$@"\n'
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def main(argv: list[str]) -> int:
    _become_the_jobs_own(argv)
    arguments = OPTIONS.parse(argv, options_first=True)
    given = arguments.options
    if given.get("mpi") == "list":
        print("MPI plugin types are...\n\tnone\n\tpmi2")
        return 0
    if not arguments.operands:
        raise InvalidError("there is no command to run")
    directives.refuse_heterogeneous(arguments.operands[0])
    connection, held = site.connect(), os.environ.get(ALLOCATION, "").partition(" ")[0]
    if "jobid" in given:
        return _join(Entrance(connection, _job_named(given["jobid"])), argv, given)
    if held and held == os.environ.get("SLURM_JOB_ID"):
        return _join(Entrance(connection, held), argv, given)
    return _allocate_and_run(connection, arguments)


def _become_the_jobs_own(argv: list[str]) -> None:
    """Inside a batch job, replaces this process with the srun that came with the job's script."""
    if folder := own_script_folder():
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execv(path := f"{folder}/bin/srun", [path, *argv])


def _job_named(text: str) -> str:
    job_id, *more = ids.parse(text).in_dibs()
    if more:
        raise InvalidError("--jobid must name one job")
    return job_id


def _needs_value(name: str) -> bool:
    return OPTIONS.takes_value(name) and name != "kill-on-bad-exit"


def _on_terminal(given: dict[str, str]) -> bool:
    return "pty" in given and os.isatty(0)


def _for_typed_input(given: dict[str, str]) -> list[str]:
    """Returns the option by which what is typed goes to the first task, as it does inside a job."""
    return ["--input=0"] if os.isatty(0) and "input" not in given else []


def _in_background(action: Callable[[], object]) -> None:
    """Makes a request from a thread, since a signal may have interrupted another request or a write."""

    def act() -> None:
        with suppress(DibsError):
            action()

    threading.Thread(target=act, daemon=True).start()


def _join(entrance: Entrance, argv: list[str], given: dict[str, str]) -> int:
    """Runs a step in an allocation that is not this process's own, and passes signals on to it."""
    command = entrance.prepare_step([*_for_typed_input(given), *argv])
    interruptions = 0

    def forward(number: int, frame: object) -> None:
        nonlocal interruptions
        interruptions += number == signal.SIGINT
        if interruptions > 2:
            raise KeyboardInterrupt
        # On QUIT, the job's srun kills its tasks.
        name = "QUIT" if interruptions == 2 else signal.Signals(number).name.removeprefix("SIG")
        _in_background(lambda: entrance.signal_step(name))

    _handle((*_ENDING, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2), forward)
    return entrance.run_step(command, _on_terminal(given))


def _handle(numbers: tuple[int, ...], handler: Callable[[int, FrameType | None], object]) -> None:
    for number in numbers:
        if signal.getsignal(number) != signal.SIG_IGN:  # As it is under nohup.
            signal.signal(number, handler)


def _allocate_and_run(connection: Connection, arguments: Arguments) -> int:
    """Runs the step as the job's own command if it can, since that outlasts a restart of the server.

    A job's own terminal or standard input serves only a job of one task, so other steps go through a tunnel.
    """
    given, command = arguments.options, arguments.operands
    step = _for_typed_input(given) + [
        f"--{name}={value}" if value or _needs_value(name) else f"--{name}"
        for name, value in arguments.in_order
        if name in _STEP_NAMES
    ]
    step += ["--", *command]
    asked = [("job-name", os.path.basename(command[0])), *arguments.in_order]
    defaults = {
        f"SBATCH_{name}": os.environ[f"SLURM_{name}"] for name in _DEFAULTS if f"SLURM_{name}" in os.environ
    }
    has_input = "input" not in given and not os.path.samestat(os.fstat(0), os.stat(os.devnull))
    request = job.request(connection, asked, defaults, _ONLY_SRUN, step)
    tunnelled = _on_terminal(given) or (has_input and len(request.tasks) > 1)
    if tunnelled:
        request = job.request(connection, asked, defaults, launcher.shell_code("hold"), step)
    elif has_input:
        request.spec["stdin_pipe"] = True

    _handle(_ENDING, signal.default_int_handler)
    with AllocationJob(connection, request) as allocation:
        allocation.await_start()
        cancelled_by = _cancel_on_signals(allocation)
        if tunnelled:
            entrance = Entrance(connection, allocation.id)
            with allocation.explaining():
                folder = [f"--chdir={given['chdir']}"] if given.get("chdir") else []
                status = entrance.run_step(entrance.prepare_step([*folder, *step]), _on_terminal(given))
            allocation.release(entrance, status)
        else:
            if has_input:
                threading.Thread(target=_send_input, args=(connection, allocation), daemon=True).start()
            for chunk in connection.follow(requests.logs(allocation.id, "both", follow=True, attempt=1)):
                write_all(2 if chunk["stream"] == "stderr" else 1, requests.log_bytes(chunk))
        ended = allocation.await_end()
        if cancelled_by:
            return 128 + cancelled_by[0]
        if ended["state"] == "succeeded":
            return 0
        # All the nodes of a job fail with the first that does.
        first = next(iter(ended["failures"]), ended)
        if first["reason"] != "exit":
            console.error(DibsError(job.ending(ended)))
        return first["exit_code"] or 1


def _cancel_on_signals(allocation: AllocationJob) -> list[int]:
    """Has a first signal cancel the job, and a second stop the waiting. Returns the list of those signals."""
    received: list[int] = []

    def cancel(number: int, frame: object) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)
        _in_background(allocation.cancel)
        with suppress(OSError):  # The terminal may have gone.
            os.write(2, f"srun: cancelling job {allocation.id}\n".encode())

    _handle(_ENDING, cancel)
    return received


def _send_input(connection: Connection, allocation: AllocationJob) -> None:
    """Sends the standard input. If that fails, the job is cancelled, so that it never sees a false end."""
    # In the background of a shell, reading the terminal then fails, and does not stop the command.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
    try:
        try:
            send_input(connection, allocation.id, read_blocks(0), close=True)
        except OSError as error:
            # The command is in the background, or nohup has made its input unreadable.
            if error.errno not in (errno.EBADF, errno.EIO if os.isatty(0) else None):
                raise DibsError(f"cannot read the standard input: {error.strerror}") from None
            send_input(connection, allocation.id, b"", close=True)
    except DibsError as error:
        console.error(error)
        with suppress(DibsError):
            allocation.cancel()

"""The entry point of every Slurm command. It imports only the module of the command that is run."""

import signal
import sys
from importlib import import_module

import dibs
from dibs.client import command_line
from dibs.integrations.slurm import console
from dibs.integrations.slurm.options import SLURM_VERSION, HelpRequestedError
from dibs.model.errors import DibsError

COMMANDS = (
    # Each is a module of this package. Its `main(argv)` returns the exit status, and its USAGE is its help.
    "sacct",
    "salloc",
    "sbatch",
    "scancel",
    "scontrol",
    "sinfo",
    "squeue",
    "srun",
)
"""The commands that are installed."""


def run(name: str, argv: list[str]) -> int:
    """Runs a command, and returns its exit status. As in Slurm, the status after any error is 1."""
    console.command = name
    if name not in COMMANDS:
        console.error(DibsError("this version of dibs does not provide it", "run dibs slurm install again"))
        return 1
    module = import_module(f"{__package__}.{name}")
    try:
        try:
            status: int = module.main(argv)
        except HelpRequestedError as asked:
            version = f"slurm {SLURM_VERSION} (dibs {dibs.__version__})"
            print(version if asked.option == "version" else module.USAGE.strip())
            status = 0
        sys.stdout.flush()
        return status
    except DibsError as error:
        console.error(error)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except OSError as error:
        command_line.discard_stdout()
        if isinstance(error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        console.error(DibsError(str(error)))
        return 1


def main(name: str, argv: list[str]) -> None:
    command_line.run_and_exit(lambda: run(name, argv), console.note)

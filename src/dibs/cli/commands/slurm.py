"""The `dibs slurm` commands, which let programs that were written for Slurm use dibs."""

import click

from dibs.cli.render import output
from dibs.integrations.slurm import install as launchers
from dibs.integrations.slurm.main import COMMANDS


@click.group()
def slurm() -> None:
    """Provide sbatch, squeue and Slurm's other commands.

    \b
    Example:
      dibs slurm install ~/dibs-slurm
    """


@slurm.command()
@click.argument("folder", metavar="DIR")
def install(folder: str) -> None:
    """Put commands with Slurm's names in a folder.

    With DIR first on PATH, scripts and tools that were written for Slurm use your dibs site. No file is
    replaced, except one that an earlier install wrote.

    \b
    Example:
      dibs slurm install ~/dibs-slurm && export PATH=~/dibs-slurm:$PATH
    """
    notes = launchers.install(folder)
    output.say(f"installed {', '.join(sorted(COMMANDS))} in {folder}")
    for note in notes:
        output.note(f"note: {note}")

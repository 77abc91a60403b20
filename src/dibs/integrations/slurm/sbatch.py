"""The `sbatch` command."""

import re

from dibs.client.http import requests
from dibs.integrations.sbatch import directives, job
from dibs.integrations.slurm import console, site
from dibs.integrations.slurm.options import Arguments
from dibs.model.errors import DibsError, InvalidError
from dibs.model.jobs.options import BY_NAME

USAGE = """
Usage: sbatch [OPTION...] [SCRIPT [ARGUMENT...]]

Queues a batch script, which is read from standard input if none is named. An option wins over
its SBATCH_ variable, which wins over the script's #SBATCH lines.

  -J, --job-name=NAME        -o, --output=FILE          -e, --error=FILE
  -N, --nodes=N              -n, --ntasks=N             -c, --cpus-per-task=N
  -G, --gpus=[TYPE:]N            --gres=gpu:[TYPE:]N        --mem=SIZE
  -p, --partition=NAME       -C, --constraint=LABEL     -A, --account=GROUP
  -t, --time=MINUTES         -b, --begin=TIME               --deadline=TIME
  -a, --array=INDICES        -d, --dependency=KIND:ID   -H, --hold
      --mail-type=EVENTS         --mail-user=ADDRESS        --export=VARIABLES

      --wrap=COMMAND   Run a line of shell in place of a script.
      --parsable       Print only the job's id.
      --test-only      Show what the job would get, and queue nothing.
  -W, --wait           Wait for the job to end, and exit with its status.
  -Q, --quiet          Print no notes.

The page "Slurm compatibility" in the manual of dibs lists all the options.
"""


def main(argv: list[str]) -> int:
    arguments = directives.OPTIONS.parse(argv, options_first=True)
    try:
        return _submit(arguments)
    except DibsError as error:
        raise DibsError(error.message, error.hint and _for_sbatch(error.hint)) from None


def _for_sbatch(hint: str) -> str:
    """Says where to give the options that a hint suggests and sbatch lacks."""
    named = dict.fromkeys(re.findall(r"--([a-z-]+)", hint.partition("dibs ")[0]))
    own = [f"--{one}" for one in named if one.replace("-", "_") in BY_NAME and one not in directives.OPTIONS]
    return f"{hint} (only dibs submit --sbatch takes {' and '.join(own)})" if own else hint


def _submit(arguments: Arguments) -> int:
    path, *words = arguments.operands or ["-"]
    if path == ":":
        directives.refuse_heterogeneous(path)
    script = None
    if "wrap" in arguments.options:
        if arguments.operands:
            raise InvalidError("--wrap cannot go with a script or its arguments", "quote the whole command")
        path, script = "wrap", f"#!/bin/sh\n{arguments.options['wrap']}\n"
    connection = site.connect()
    batch = job.submission(path, words, {}, connection, arguments.in_order, script)
    quiet = "quiet" in batch.directives

    def show(notes: list[str]) -> None:
        for note in () if quiet else notes:
            console.note(f"note: {note}")

    show(batch.notes)
    if "test-only" in batch.directives:
        from dibs.integrations.sbatch import dry_run

        (preview,) = connection.call(requests.preview(batch.workflow))
        show(preview["notes"])
        for line in dry_run.report(batch, preview):
            console.note(line)
        return 0
    answer = connection.call(requests.submit_workflow(batch.workflow))
    show(answer["notes"])
    job_id = answer["jobs"][""]["id"]
    if not quiet:
        console.say(job_id if "parsable" in batch.directives else f"Submitted batch job {job_id}")
    return job.wait(connection, job_id) if "wait" in batch.directives else 0

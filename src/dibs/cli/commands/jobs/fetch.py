"""The `dibs fetch` command, which downloads a job's output files."""

import click

from dibs.cli.common import connect, id_argument, json_option
from dibs.cli.render import output
from dibs.cli.transfers import bring_back
from dibs.client.http import requests
from dibs.model.errors import BusyError, DibsError
from dibs.model.states import ENDED


@click.command()
@id_argument()
@click.option(
    "--to",
    metavar="DIR",
    type=click.Path(),
    default=".",
    help="The folder to put the files in.  [default: the current folder]",
)
@json_option
def fetch(job_id: str, to: str, as_json: bool) -> None:
    """Download the output files of a job or task.

    The files are those named with `dibs submit --output`. Their paths are printed, and existing files at
    those paths are replaced.

    \b
    Example:
      dibs fetch 12 --to results
    """
    connection = connect()
    job = connection.call(requests.show(job_id))
    paths = bring_back(connection, job_id, to)
    if not paths and job["state"] not in ENDED:
        raise BusyError(f"job {job['id']} has not ended", f"dibs wait {job['id']} waits for it")
    if not paths:
        raise DibsError(
            f"job {job['id']} left no outputs", None if job["outputs"] else "name them with --output"
        )
    if as_json:
        output.as_json({"paths": paths})
    for path in () if as_json else paths:
        output.say(path.removeprefix("./"))
    if job["state"] not in ENDED:
        output.note(f"note: job {job['id']} has not ended, so these are its outputs so far")

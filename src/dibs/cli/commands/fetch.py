"""`dibs fetch`."""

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
    "--to", metavar="DIR", type=click.Path(), default=".", help="Where to put them.  [default: here]"
)
@json_option
def fetch(job_id: str, to: str, as_json: bool) -> None:
    """Bring back the outputs of a job or task, and print their paths. Files that are in the way are replaced.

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

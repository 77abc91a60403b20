"""Implements `dibs rerun`."""

from typing import Any

import click

from dibs.cli import transfers
from dibs.cli.commands.jobs.submit import check_stdin, print_preview
from dibs.cli.common import connect, given, id_argument, json_option
from dibs.cli.job_options import job_options
from dibs.cli.render import output
from dibs.client import rerun as copying
from dibs.client.http import requests


class _CommandAfterDashes(click.Command):
    """Takes a job's command only from behind `--`, so that `dibs rerun 12 13` does not try to run `13`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:at])
        ctx.params["command"] = args[at + 1 :]
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["ID", "[OPTIONS]", "[-- COMMAND...]"]


@click.command(cls=_CommandAfterDashes)
@id_argument()
@click.option(
    "--without",
    metavar="OPTION",
    multiple=True,
    help="Leave out an option that the original has, such as cache or after. Repeatable.",
)
@click.option("--fresh-env", is_flag=True, help="Use this shell's environment, and not the original's.")
@click.option(
    "--dry-run", is_flag=True, help="Check the copy and print its first commands, but queue nothing."
)
@json_option
@job_options
def rerun(
    job_id: str,
    without: tuple[str, ...],
    fresh_env: bool,
    dry_run: bool,
    as_json: bool,
    command: list[str],
    **job: Any,
) -> None:
    """Queue a copy of one of your jobs, with changes, and print its id.

    The copy has the original's command, options, folder, environment, inputs and snapshot, but not its --key,
    --hold or --at. ID may be one task of an array. For a batch script, COMMAND is the script's arguments.

    \b
    Examples:
      dibs rerun 12 --mem 32GiB
      dibs rerun 12.7 --env DEBUG=1
      dibs rerun 12 --snapshot -- python train.py --resume
    """
    check_stdin(job)
    connection = connect()
    original = connection.call(requests.original(job_id))
    workflow, notes = copying.workflow(original, command, given(job), without, fresh_env)
    if dry_run:
        print_preview(workflow, as_json)
    else:
        answer = transfers.submit(connection, requests.submit_workflow(workflow))
        notes += answer["notes"] + copying.notes_on_result(copy := answer["jobs"][""])
        if as_json:
            output.as_json(copy)
        else:
            output.say(copy["id"])
    for note in notes:
        output.note(f"note: {note}")

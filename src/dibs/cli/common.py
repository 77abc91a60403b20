"""The connection and the options that several commands share."""

from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar

import click

from dibs.cli.render import output
from dibs.client.http import requests
from dibs.client.http.autostart import remote_site
from dibs.client.http.connection import Connection
from dibs.model.errors import DibsError, error_context
from dibs.model.text.escaping import printable
from dibs.system.home import Home

F = TypeVar("F", bound=Callable[..., Any])
Decorator = Callable[[Any], Any]


def connect(may_start: bool = True) -> Connection:
    connection = Connection(home := Home(), may_start, remote_site(home))
    if may_start:
        connection.on_notices = lambda: _show_notices(connection)
    return connection


def _show_notices(connection: Connection) -> None:
    connection.on_notices = None
    with suppress(DibsError):
        for notice in connection.call(requests.take_notices()):
            output.note(f"notice: {notice}")


def together(*decorators: Decorator) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that were on the command line."""
    return {
        name: value
        for name, value in options.items()
        if value is not None and value is not False and value != ()
    }


def _complete_ids(context: click.Context, parameter: click.Parameter, typed: str) -> list[Any]:
    from click.shell_completion import CompletionItem

    ended_too = context.command.name in ("show", "logs", "retry", "ls", "fetch")
    try:
        jobs = connect(may_start=False).list_jobs(requests.jobs(ended_too, None, None, None))
        found = [job for job in islice(jobs, 5000) if job["id"].startswith(typed)]
    except DibsError:
        return []
    return [CompletionItem(job["id"], help=printable(f"{job['name']} ({job['state']})")) for job in found]


def id_argument(required: bool = True) -> Decorator:
    metavar = "ID" if required else "[ID]"
    return click.argument("job_id", metavar=metavar, required=required, shell_complete=_complete_ids)


ids_argument = click.argument("ids", metavar="ID...", nargs=-1, required=True, shell_complete=_complete_ids)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
resource_option = click.option(
    "--resource", metavar="NAME=N", multiple=True, help="A named resource. Repeatable."
)
needs_options = together(
    click.option("--cpu", metavar="N", help="CPUs: 2, 0.5, 100m, 2..8 or all. A new job asks for 1."),
    click.option("--mem", metavar="SIZE", help="Memory, such as 4GiB. A job that uses more is stopped."),
    click.option("--mem-peak", metavar="SIZE", help="What it may swell to instead, using swap."),
    click.option("--disk", metavar="SIZE", help="Disk space to set aside."),
    click.option("--gpu", metavar="N", help="Whole GPUs, or a fraction of one."),
    click.option("--gpu-mem", metavar="SIZE", help="A share of one GPU, by its memory."),
    resource_option,
    click.option(
        "--require",
        metavar="EXPR",
        multiple=True,
        help="A label that its worker must have: k=v, k>=n, 'k in a,b'.",
    ),
    click.option("--prefer", metavar="EXPR", multiple=True, help="Like --require, where there is a choice."),
    click.option("--device", metavar="ID", help="One GPU, by its id."),
)
setup_options = together(
    click.option("--cpu", metavar="N", help="CPUs to offer.  [default: detected]"),
    click.option("--mem", metavar="SIZE", help="Memory to offer.  [default: detected]"),
    click.option("--disk", metavar="SIZE", help="Disk space to offer.  [default: what is free]"),
    click.option("--gpu-ids", metavar="ID,ID", help="GPUs to offer.  [default: detected]"),
    click.option("--gpu-mem", metavar="SIZE", help="The memory of each GPU.  [default: detected]"),
    resource_option,
    click.option("--swap", metavar="SIZE", help="Swap to offer, for --mem-peak.  [default: detected]"),
    click.option("--prepare-slots", metavar="N", help="How many tasks may prepare at once.  [default: 4]"),
    click.option("--accept", metavar="KIND,KIND", help="Run only these kinds of job."),
    click.option("--cache-size", metavar="SIZE", help="The most that it keeps of inputs.  [default: 20GiB]"),
    click.option(
        "--container-engine", metavar="NAME", help="podman or docker.  [default: the first that answers]"
    ),
    click.option("--label", metavar="K=V", multiple=True, help="A label for --require to match. Repeatable."),
    click.option("--shared", is_flag=True, help="Run everyone's jobs under this account, inside bubblewrap."),
    click.option("--no-isolation", is_flag=True, help="With --shared: without bubblewrap."),
    click.option(
        "--address", metavar="HOST", help="Where other workers reach this one.  [default: detected]"
    ),
)
foreground_option = click.option(
    "--foreground", is_flag=True, help="Stay attached, and log to standard error."
)


def outlast_a_bare_start(flags: dict[str, Any]) -> bool:
    """Whether `dibs server start` alone takes these flags again."""
    return "listen" in flags or "store" in flags


def with_tables(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that were given, with each that repeats as NAME=VALUE made a table."""
    from dibs.client.options import pairs

    flags = given(flags)
    for name in [name for name, value in flags.items() if isinstance(value, tuple)]:
        with error_context(name):
            flags[name] = pairs(flags[name])
    return flags

"""The connection and the options that several commands share."""

from collections.abc import Callable
from itertools import islice
from typing import Any, TypeVar

import click

from dibs.client import calls
from dibs.client.connection import Connection
from dibs.model.errors import DibsError
from dibs.model.home import Home
from dibs.model.text import printable

F = TypeVar("F", bound=Callable[..., Any])
Decorator = Callable[[Any], Any]


def connect(may_start: bool = True) -> Connection:
    return Connection(Home(), may_start)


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

    ended_too = context.command.name in ("show", "logs", "retry", "ls")
    try:
        jobs = connect(may_start=False).pages(calls.jobs(ended_too, None, None, None))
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
    click.option("--disk", metavar="SIZE", help="Disk space to set aside."),
    click.option("--gpu", metavar="N", help="Whole GPUs, or a fraction of one."),
    click.option("--gpu-mem", metavar="SIZE", help="A share of one GPU, by its memory."),
    resource_option,
    click.option("--require", metavar="name=WORKER", multiple=True, help="Only on this worker."),
    click.option("--device", metavar="ID", help="One GPU, by its id."),
)

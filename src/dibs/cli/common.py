"""The connection and the options that several commands share."""

import os
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar

import click

from dibs.cli.render import output
from dibs.client.command_line import trusts
from dibs.client.http import autostart, local_site, requests
from dibs.client.http.autostart import remote_site
from dibs.client.http.connection import Connection
from dibs.model.errors import DibsError
from dibs.model.text.escaping import printable
from dibs.system.home import Home

F = TypeVar("F", bound=Callable[..., Any])
Decorator = Callable[[Any], Any]


def connect(may_start: bool = True, adopt: bool = False) -> Connection:
    """Connects to the user's site. A newly found local site is saved only with `may_start` or `adopt`."""
    connection = Connection(
        home := Home(), may_start, remote_site(home, adopt=may_start or adopt, confirm=trusts)
    )
    if may_start:
        connection.on_notices = lambda: _show_notices(connection)
    return connection


def which_server(home: Home) -> Connection:
    """Connects to this home's own server, unless DIBS_TOKEN names a site, or a login does and none runs
    here.
    """
    elsewhere = os.environ.get("DIBS_TOKEN") or (
        os.path.exists(home.login) and not autostart.is_serving(home)
    )
    return connect(may_start=False) if elsewhere else Connection(home, may_start=False)


def which_site(home: Home) -> Connection:
    """Connects like `which_server`, or else to the site that another account runs on this machine."""
    connection = which_server(home)
    if not (connection.remote or autostart.is_serving(home)) and (site := local_site.for_home(home)):
        output.note(f"note: {site.socket.account} runs this site")
        return Connection(home, remote=site)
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
    """Returns the options that were given on the command line."""
    return {
        name: value
        for name, value in options.items()
        if value is not None and value is not False and value != ()
    }


def complete_ids(context: click.Context, parameter: click.Parameter, typed: str) -> list[Any]:
    from click.shell_completion import CompletionItem

    ended_too = context.command.name in ("show", "logs", "retry", "rerun", "ls", "fetch")
    try:
        jobs = connect(may_start=False).list_jobs(requests.jobs(ended_too, None, None, None))
        found = [job for job in islice(jobs, 5000) if job["id"].startswith(typed)]
    except DibsError:
        return []
    return [CompletionItem(job["id"], help=printable(f"{job['name']} ({job['state']})")) for job in found]


def id_argument(required: bool = True) -> Decorator:
    metavar = "ID" if required else "[ID]"
    return click.argument("job_id", metavar=metavar, required=required, shell_complete=complete_ids)


ids_argument = click.argument("ids", metavar="ID...", nargs=-1, required=True, shell_complete=complete_ids)
optional_ids_argument = click.argument("ids", metavar="[ID]...", nargs=-1, shell_complete=complete_ids)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def reason_option(shown_to: str) -> Decorator:
    return click.option("--reason", metavar="TEXT", help=f"Say why. {shown_to} can see this, with your name.")


def resource_option(text: str) -> Decorator:
    return click.option("--resource", metavar="NAME=N", multiple=True, help=f"{text} Repeatable.")

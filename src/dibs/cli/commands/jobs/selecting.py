"""The arguments with which commands select jobs, and the question that comes before changing many."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from dibs.cli.common import optional_ids_argument, together
from dibs.cli.render import output
from dibs.model.errors import DibsError
from dibs.model.jobs.ids import abbreviate, parse_id
from dibs.model.states import State
from dibs.model.text.escaping import plural, printable

if TYPE_CHECKING:
    from dibs.client.http.answers import SelectedJson

_IDS_SHOWN = 12

filter_options = together(
    optional_ids_argument,
    click.option("--name", metavar="GLOB", help="Only those whose name matches, as in 'sweep-*'."),
    click.option("--user", metavar="USER", help="Only this user's jobs."),
    click.option(
        "--state",
        type=click.Choice([state.value for state in State], case_sensitive=False),
        multiple=True,
        help="Only the jobs or tasks in this state. Repeatable.",
    ),
    click.option(
        "--since", metavar="TIME", help="Only the jobs submitted since then, such as 2h, today or 2027-03-01."
    ),
    click.option("--build", metavar="ID", help="Only the actions of this build, or with 'all' of any build."),
)
own_filter_options = together(
    filter_options,
    click.option("--all-users", is_flag=True, help="Select among everyone's jobs, and not only your own."),
)
change_options = together(
    own_filter_options,
    click.option("-y", "--yes", is_flag=True, help="Do not ask on a terminal before changing many."),
    click.option("--dry-run", is_flag=True, help="Print the ids of what would change, and change nothing."),
)


def require_choice(ids: Sequence[str], filters: Mapping[str, Any]) -> None:
    if not ids and all(value in (None, False, ()) for value in filters.values()):
        raise click.UsageError("give an ID, a range such as 10-20, or --name, --user, --state or --since")


def summary(found: SelectedJson) -> str:
    """Says how much was selected, as in `12 tasks of 3 jobs, 2 of them running`."""
    text = plural(found["jobs"], "job")
    if found["tasks"] > found["jobs"] or any("." in one for one in found["ids"]):
        text = f"{plural(found['tasks'], 'task')} of {text}"
    return text + (f" ({found['running']:,} running)" if found["running"] else "")


def confirm(verb: str, found: SelectedJson) -> None:
    """Asks someone at a terminal before more than one task is changed."""
    if found["tasks"] == 1 or not (os.isatty(0) and os.isatty(2)):
        return
    jobs = abbreviate(dict.fromkeys(parse_id(one)[0] for one in found["ids"])).split(",")
    shown = ", ".join(jobs[:_IDS_SHOWN] + ["..."] * (len(jobs) > _IDS_SHOWN))
    output.note(f"Selected {'jobs' if found['jobs'] > 1 else 'job'} {shown} of {', '.join(found['users'])}.")
    if not click.confirm(printable(f"{verb.capitalize()} {summary(found)}?"), err=True):
        raise DibsError("nothing was changed")

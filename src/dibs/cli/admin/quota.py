"""The commands for quotas and groups."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import click

from dibs.cli.common import Decorator, connect, given, json_option, resource_option, together
from dibs.cli.render import output, phrases
from dibs.client import options
from dibs.client.http import requests
from dibs.client.http.requests import Json
from dibs.model.errors import InvalidError, error_context
from dibs.model.text.units import format_duration


def _limit_options(whose: str) -> Decorator:
    """Returns the options that a quota and a group have in common."""
    held = f"that the {whose} may hold at once"
    return together(
        click.option("--cpu", metavar="N", help=f"The most CPUs {held}."),
        click.option("--mem", metavar="SIZE", help=f"The most memory {held}, counted at its peak."),
        click.option("--disk", metavar="SIZE", help=f"The most disk space {held}."),
        click.option("--gpu", metavar="N", help=f"The most GPUs {held}."),
        resource_option(f"The most of a named resource {held}, such as licence=2."),
        click.option(
            "--weight", metavar="N", help=f"The {whose}'s fair share, relative to the others.  [default: 1]"
        ),
        click.option(
            "--max-priority", metavar="N", help="The highest --priority that may be asked for.  [default: 0]"
        ),
        click.option("--max-time", metavar="D", help="The longest that a job or lease may last."),
        click.option("--max-grace", metavar="D", help="The longest --grace that a job may have."),
        click.option("--max-booking-length", metavar="D", help="The longest that a booking may last."),
        click.option("--max-booking-ahead", metavar="D", help="How far ahead a booking may start."),
    )


def _changes(flags: dict[str, Any]) -> Json:
    flags = given(flags)
    needs = {name: flags.pop(name) for name in options.NeedsOptions.__annotations__ if name in flags}
    return options.needs(needs) | flags


def _whose(user: str | None, default: bool) -> str | None:
    if default == (user is not None):
        raise InvalidError(
            "name a user or give --default, but not both" if default else "name a user, or give --default"
        )
    return user


def _show_notes(notes: list[str]) -> None:
    for note in notes:
        output.note(f"note: {note}")


def _time_limits(limits: Mapping[str, float | None]) -> str:
    return " ".join(
        f"{name}={'none' if seconds is None else format_duration(round(1000 * seconds))}"
        for name, seconds in limits.items()
    )


_default_option = click.option(
    "--default", is_flag=True, help="Act on the default quota, which applies to each user separately."
)


@click.group()
def quota() -> None:
    """Limit what each user may hold at once, and set their fair shares.

    \b
    Example:
      dibs quota set ada --gpu 2
    """


@quota.command("set")
@click.argument("user", required=False)
@_default_option
@_limit_options("user")
def set_quota(user: str | None, default: bool, **flags: Any) -> None:
    """Change a user's quota, or the default quota. For admins.

    A limit that you do not give stays as it is. The value `none` lifts a limit, and `default` makes the user
    inherit it again. Only a preemptible job can go beyond a quota, and it then yields to anyone who is within
    theirs. The --max-time and similar limits override the site's settings of the same names.

    \b
    Examples:
      dibs quota set --default --gpu 2 --max-time 2d
      dibs quota set ada --gpu 4 --cpu 32 --weight 2
      dibs quota set ada --gpu none
    """
    whose, changes = _whose(user, default), _changes(flags)
    request = requests.set_quota(whose, changes) if whose is not None else requests.set_default_quota(changes)
    _show_notes(connect().call(request).get("notes", []))


@quota.command("rm")
@click.argument("user", required=False)
@_default_option
def remove_quota(user: str | None, default: bool) -> None:
    """Remove a user's quota, or the default quota. For admins.

    A user who has no quota of their own has the default quota, if there is one.

    \b
    Example:
      dibs quota rm ada
    """
    whose = _whose(user, default)
    connect().call(requests.remove_quota(whose) if whose is not None else requests.remove_default_quota())


@quota.command("ls")
@json_option
def list_quotas(as_json: bool) -> None:
    """List the quotas, and how much of each is in use.

    BEYOND is the part of USED that is over the limit. Preemptible jobs that hold it yield to others.

    \b
    Example:
      dibs quota ls
    """
    quotas = connect().call(requests.quotas())
    if as_json:
        output.as_json(quotas)
        return
    output.table(
        ("USER", "LIMITS", "USED", "WEIGHT", "MAX PRIORITY", "BEYOND", "TIME LIMITS"),
        (
            (
                "(default)" if one["user"] == "*" else one["user"],
                phrases.amounts(one["limits"]),
                phrases.amounts(one["used"]),
                f"{one['weight']:g}",
                one["max_priority"],
                phrases.amounts(one.get("beyond", {})),
                _time_limits(one.get("time_limits_s", {})),
            )
            for one in quotas
        ),
    )


@click.group()
def group() -> None:
    """Put users in groups that have a share, a quota and a guarantee.

    \b
    Example:
      dibs group set vision --members ada,bob --gpu 6 --guarantee gpu=4
    """


@group.command("set")
@click.argument("name")
@click.option("--members", metavar="A,B", help="All the group's members. This replaces the list that it had.")
@_limit_options("group")
@click.option(
    "--guarantee",
    metavar="NAME=N",
    multiple=True,
    help="Capacity that the group can always get back, such as gpu=4 or cpu=32,mem=128GiB. Repeatable.",
)
def set_group(name: str, members: str | None, guarantee: tuple[str, ...], **flags: Any) -> None:
    """Make a group, or change one. For admins.

    What you do not give stays as it is, and the value `none` lifts a limit or a guarantee. Fair share goes
    by group, and then by user within the group. While a guarantee is idle, others may use it with work that
    is preemptible or that ends within the site's reclaim_within.

    \b
    Examples:
      dibs group set vision --members ada,bob --weight 2 --gpu 6 --guarantee gpu=4
      dibs group set vision --guarantee gpu=none
    """
    changes = _changes(flags)
    if members is not None:
        changes["members"] = [member for part in members.split(",") if (member := part.strip())]
    if guarantee:
        with error_context("--guarantee"):
            changes["guarantee"] = options.pairs(
                [one.strip() for text in guarantee for one in text.split(",")]
            )
    _show_notes(connect().call(requests.set_group(name, changes))["notes"])


@group.command("rm")
@click.argument("name")
def remove_group(name: str) -> None:
    """Remove a group. For admins.

    The members' jobs go on, and count against their next group if they have one.

    \b
    Example:
      dibs group rm vision
    """
    connect().call(requests.remove_group(name))


@group.command("ls")
@json_option
def list_groups(as_json: bool) -> None:
    """List the groups, and what each holds.

    \b
    Example:
      dibs group ls
    """
    groups = connect().call(requests.groups())
    if as_json:
        output.as_json(groups)
        return
    output.table(
        ("GROUP", "MEMBERS", "WEIGHT", "LIMITS", "GUARANTEE", "USED", "BEYOND", "TIME LIMITS"),
        (
            (
                one["name"],
                ",".join(one["members"]),
                f"{one['weight']:g}",
                *(phrases.amounts(one[key]) for key in ("limits", "guarantee", "used", "beyond")),
                _time_limits(one["time_limits_s"]),
            )
            for one in groups
        ),
    )

"""`dibs peer`, and lists that are gathered from several sites."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar, cast

import click

from dibs.cli.common import connect, json_option
from dibs.cli.render import output
from dibs.client.http import requests
from dibs.client.http.requests import ApiRequest
from dibs.config.settings import check_name
from dibs.model.text.escaping import plural
from dibs.model.text.units import format_duration

if TYPE_CHECKING:
    from dibs.client.http.answers import GatheredJson, LeaseJson, OfferJson, PeerJson

T = TypeVar("T", "OfferJson", "LeaseJson")

site_option = click.option(
    "--site", metavar="NAME", multiple=True, help="This site's own name, or a peer's. Repeatable."
)


def gather(
    sites: tuple[str, ...], here: ApiRequest[list[T]], at_sites: ApiRequest[GatheredJson[T]]
) -> tuple[list[T], bool]:
    """The items, and whether some site is missing. With no sites they are this one's."""
    if not sites:
        return connect().call(here), False
    gathered = connect().call(at_sites)
    for site, cause in gathered["failed"].items():
        output.note(f"warning: this list is partial, and lacks {site}: {cause}")
    partial = gathered["partial"]
    return [cast(T, {**item, "partial": partial}) for item in gathered["items"]], partial


@click.group()
def peer() -> None:
    """Connect to other sites, to book their room.

    \b
    Example:
      dibs peer add north --join dibs1_...
    """


@peer.command()
@click.argument("name")
@click.option(
    "--join",
    "token",
    metavar="TOKEN",
    required=True,
    help="From that site's token create --role peer. - is stdin.",
)
def add(name: str, token: str) -> None:
    """Connect to a site, and call it NAME here. For admins.

    \b
    Example:
      dibs peer add north --join dibs1_...
    """
    from dibs.cli.admin.worker_join import read_token

    added = connect().call(requests.add_peer(name, read_token(token)))
    output.note(f"{name} lends this site {plural(added['workers'] or 0, 'worker')}")


@peer.command()
@json_option
def ls(as_json: bool) -> None:
    """List the peers, whether each answers, and the age of the copy of its calendar.

    \b
    Example:
      dibs peer ls
    """
    peers = connect().call(requests.peers())
    if as_json:
        output.as_json(peers)
    else:
        output.table(("NAME", "ADDRESS", "STATE", "WORKERS", "AGE", "WATCHERS", "NOTE"), map(_row, peers))


def _row(one: PeerJson) -> tuple[object, ...]:
    age = None if one["age_s"] is None else format_duration(1000 * round(one["age_s"]))
    skew = f"its clock is {one['clock_offset_s']:+.0f} s off" if abs(one["clock_offset_s"]) > 2 else None
    return (
        one["name"],
        one["address"],
        one["state"],
        one["workers"],
        age,
        one["watchers"],
        one["status"] or skew,
    )


@peer.command()
@click.argument("name")
@click.option("--force", is_flag=True, help="End the bookings that this site has there.")
def remove(name: str, force: bool) -> None:
    """Forget a peer. For admins.

    \b
    Example:
      dibs peer remove north
    """
    check_name("name", name)
    ended = connect().call(requests.remove_peer(name, force))["count"]
    if ended:
        output.note(f"note: {plural(ended, 'booking')} ended")

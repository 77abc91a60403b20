"""The `dibs peer` commands, and the helper that gathers a list from several sites."""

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
    "--site",
    metavar="NAME",
    multiple=True,
    help="A site to use: a peer's name, or this site's own. Repeatable.  [default: this site]",
)


def gather(
    sites: tuple[str, ...], here: ApiRequest[list[T]], at_sites: ApiRequest[GatheredJson[T]]
) -> tuple[list[T], bool]:
    """Returns the items of the named sites, or of this one, and whether some site failed to answer."""
    if not sites:
        return connect().call(here), False
    gathered = connect().call(at_sites)
    for site, cause in gathered["failed"].items():
        output.note(f"warning: this list is partial, and lacks {site}: {cause}")
    partial = gathered["partial"]
    return [cast(T, {**item, "partial": partial}) for item in gathered["items"]], partial


@click.group()
def peer() -> None:
    """Connect to other sites, to book their capacity.

    A peer is another dibs site that has given this one a token. Use a peer with --site in `dibs book` and
    `dibs offers`.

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
    help="The token that `dibs token create --role peer` printed at that site. Give - to read it "
    "from standard input.",
)
def add(name: str, token: str) -> None:
    """Add a peer, and call it NAME at this site. For admins.

    \b
    Example:
      dibs peer add north --join dibs1_...
    """
    from dibs.cli.admin.start.worker_join import read_token

    added = connect().call(requests.add_peer(name, read_token(token)))
    output.note(f"{name} lends this site {plural(added['workers'] or 0, 'worker')}")


@peer.command()
@json_option
def ls(as_json: bool) -> None:
    """List the peers, and whether each one answers.

    AGE is the age of this site's copy of the peer's calendar.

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
@click.option(
    "--force",
    is_flag=True,
    help="Remove the peer even if this site has bookings there, and end those bookings.",
)
def remove(name: str, force: bool) -> None:
    """Remove a peer from this site. For admins.

    \b
    Example:
      dibs peer remove north
    """
    check_name("name", name)
    ended = connect().call(requests.remove_peer(name, force))["count"]
    if ended:
        output.note(f"note: {plural(ended, 'booking')} ended")

"""The `dibs peer` commands, and the helper that gathers a list from several sites."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, ParamSpec, TypeVar, cast

import click

from dibs.cli.common import connect, given, json_option
from dibs.cli.render import output
from dibs.client import options
from dibs.client.http import requests
from dibs.client.http.requests import ApiRequest
from dibs.config.settings import check_name
from dibs.model.text.escaping import plural
from dibs.model.text.units import format_duration

if TYPE_CHECKING:
    from dibs.client.http.answers import GatheredJson, IntroducedSiteJson, LeaseJson, OfferJson, PeerJson

T = TypeVar("T", "OfferJson", "LeaseJson", "IntroducedSiteJson")
P = ParamSpec("P")
R = TypeVar("R")

_INTRODUCED: dict[bool | None, str] = {
    True: "introduced to the sites that borrow here",
    False: "not introduced until its admin sets introduce_as",
}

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
    return _items(connect().call(at_sites)) if sites else (connect().call(here), False)


def _items(gathered: GatheredJson[T]) -> tuple[list[T], bool]:
    for site, cause in gathered["failed"].items():
        output.note(f"warning: this list is partial, and lacks {site}: {cause}")
    partial = gathered["partial"]
    return [cast(T, {**item, "partial": partial}) for item in gathered["items"]], partial


lent_resource_option = click.option(
    "--resource",
    metavar="NAME=N",
    multiple=True,
    callback=lambda _context, _parameter, texts: options.pairs(texts) or None,
    help="A site resource to lend to the peer, and the most that it may hold, such as licence=2. Repeatable.",
)


def terms_options(command: Callable[P, R]) -> Callable[P, R]:
    """Adds the flags that set the terms on which this site lends."""
    for flag, metavar, multiple, text in (
        ("--ttl", "D", False, "For how long this site lends, such as 90d.  [default: until you end it]"),
        ("--priority", "N", False, "The priority of the peer's bookings and leases here.  [default: 0]"),
        ("--require", "EXPR", True, "A condition on the workers that the peer may use. Repeatable."),
        ("--user", "NAME", False, "The user whose account and quota the peer has here.  [default: nobody]"),
    ):
        command = click.option(flag, metavar=metavar, multiple=multiple, help=text)(command)
    return lent_resource_option(command)


def _print_notes(notes: list[str]) -> None:
    for note in notes:
        output.note(f"note: {note}")


@click.group()
def peer() -> None:
    """Connect to other sites, to share capacity with them.

    A peer is another dibs site that has given this one a token. Use a peer with --site in `dibs book`,
    `dibs lease` and `dibs offers`.

    \b
    Example:
      dibs peer add north --join dibs1_...
    """


@peer.command()
@click.argument("name")
@terms_options
def invite(name: str, **terms: object) -> None:
    """Print an invitation for another site, to be called NAME here. For admins.

    The invitation lets that site borrow here, on the terms that you give. If its admin lends in return, this
    site connects to it.

    \b
    Example:
      dibs peer invite north --require rack=b --priority -1
    """
    made = connect().call(requests.invite_peer(name, given(terms)))
    output.say(made["token"])
    _print_notes([*made["notes"], f"the admin of {name} accepts with dibs peer add NAME --join TOKEN --lend"])


@peer.command()
@click.argument("name")
@click.option(
    "--join",
    "token",
    metavar="TOKEN",
    required=True,
    help="The token that `dibs peer invite` or `dibs token create --role peer` printed at that site. "
    "Give - to read it from standard input.",
)
@click.option("--lend", is_flag=True, help="Answer an invitation, and let that site borrow here in return.")
@terms_options
def add(name: str, token: str, lend: bool, **terms: object) -> None:
    """Add a peer, and call it NAME at this site. For admins.

    This site lends nothing unless you give --lend. If the command is interrupted, run it again.

    \b
    Examples:
      dibs peer add south --join dibs1_...
      dibs peer add south --join dibs1_... --lend --require rack=a --ttl 90d
    """
    from dibs.cli.admin.start.worker_join import read_token

    if (terms := given(terms)) and not lend:
        raise click.UsageError(f"--{next(iter(terms))} sets a term for lending, so it needs --lend")
    added = connect().call(requests.add_peer(name, read_token(token), terms if lend else None))
    output.note(f"{name} lends this site {plural(added['workers'] or 0, 'worker')}")
    _print_notes(added.get("notes", []))


@peer.command()
@json_option
def discover(as_json: bool) -> int:
    """List the sites that the peers are willing to introduce. For admins.

    To connect to one, ask its contact for an invitation. The exit status is 1 if a peer did not answer.

    \b
    Example:
      dibs peer discover
    """
    sites, partial = _items(connect().call(requests.introduced_sites()))
    if as_json:
        output.as_json(sites)
    elif sites:
        rows = ((one["name"], ", ".join(one["introduced_by"]), one["peer"], one["contact"]) for one in sites)
        output.table(("SITE", "INTRODUCED BY", "CONNECTED AS", "CONTACT"), rows)
        if not all(one["peer"] for one in sites):
            output.note("note: to connect to a site, ask its contact for a token from dibs peer invite")
    elif not partial:
        output.note("No peer introduces a site.")
        output.note(
            "hint: a site is listed once it has set introduce_as, and your peer names it in introduce"
        )
    return int(partial)


@peer.command()
@json_option
def ls(as_json: bool) -> None:
    """List the peers, and whether each one answers.

    AGE is the age of this site's copy of the peer's calendar. BORROWS AS is the user that the peer has here
    by way of an invitation.

    \b
    Example:
      dibs peer ls
    """
    peers = connect().call(requests.peers())
    if as_json:
        output.as_json(peers)
    else:
        output.table(
            ("NAME", "ADDRESS", "STATE", "WORKERS", "AGE", "WATCHERS", "BORROWS AS", "NOTE"), map(_row, peers)
        )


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
        one.get("borrows_as"),
        one["status"] or "; ".join(filter(None, (skew, _INTRODUCED.get(one.get("introduced"))))) or None,
    )


@peer.command()
@click.argument("name")
@click.option(
    "--force",
    is_flag=True,
    help="Remove the peer even if either site has bookings or leases at the other, and end them.",
)
def remove(name: str, force: bool) -> None:
    """Remove a peer, or withdraw its invitation. For admins.

    If an invitation connected the sites, the lending ends in both directions.

    \b
    Example:
      dibs peer remove north
    """
    check_name("name", name)
    removed = connect().call(requests.remove_peer(name, force))
    if ended := removed["count"]:
        output.note(f"note: bookings and leases that have ended: {ended:,}")
    _print_notes(removed.get("notes", []))

"""`dibs offers` and `dibs lease`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from dibs.cli.admin.peer import gather, site_option
from dibs.cli.common import connect, given, json_option
from dibs.cli.job_options import needs_options
from dibs.cli.render import output, phrases, use
from dibs.client import handles, options
from dibs.client.http import requests
from dibs.client.sync import acquire
from dibs.model.errors import BusyError

if TYPE_CHECKING:
    from dibs.client.http.answers import LeaseJson, OfferJson

_id_argument = click.argument("lease_id", metavar="ID")


@click.command()
@needs_options
@site_option
@json_option
def offers(as_json: bool, site: tuple[str, ...], **needs: Any) -> int:
    """List the capacity that could be leased now, best fit first.

    The exit status is 1 if nothing could be leased, or if a site did not answer.

    \b
    Example:
      dibs offers --cpu 2..8 --gpu 1
    """
    spec = options.needs(given(needs))
    found, partial = gather(site, requests.offers(spec), requests.offers_at(site, spec))
    if as_json:
        output.as_json(found)
    elif found:
        output.table(("OFFER", "FREE", "YOU WOULD GET", "UNTIL"), map(_offer_row, found))
    if not (found or partial):
        output.note(
            f"{'Those sites are' if site[1:] else 'The site is'} busy: nothing that large is free now."
        )
    return 0 if found and not partial else 1


def _offer_row(offer: OfferJson) -> tuple[object, ...]:
    free, granted = phrases.nonzero_amounts(offer["free"]), phrases.nonzero_amounts(offer["granted"])
    return offer["id"], free, granted, phrases.local_time(offer["until"])


@click.group()
def lease() -> None:
    """Hold capacity now, for as long as you keep renewing it.

    Run jobs in a lease with --lease ID. For a terminal in a lease that renews itself, use `dibs shell`.

    \b
    Example:
      id=$(dibs lease take --gpu 1 --ttl 1h); dibs run --lease $id --gpu 1 -- ./debug
    """


@lease.command()
@needs_options
@site_option
@click.option("--ttl", metavar="D", help="How long the lease lasts unless it is renewed.  [default: 2m]")
@click.option(
    "--wait",
    is_flag=True,
    help="If the capacity is not free now, wait for it in this site's queue, among the jobs. "
    "With --site, keep asking the peers too.",
)
@click.option(
    "--fill",
    is_flag=True,
    help="Also take what would be left unusable: the remaining memory if the lease takes a "
    "worker's last CPU, and the other way round.",
)
@click.option("--offer", metavar="NAME", help="Take this offer from `dibs offers`, and no other.")
@click.option(
    "--priority",
    metavar="N",
    help="The lease's priority. A larger number goes first.  [default: 0]",
)
@click.option(
    "--group",
    metavar="NAME",
    help="The group that the lease counts against, if you are in several.  [default: $DIBS_GROUP]",
)
@click.option("--name", metavar="TEXT", help="A name for the lease, shown in lists and on the timeline.")
@click.option(
    "--label",
    metavar="K=V",
    multiple=True,
    help="A label to keep with the lease, such as project=x. Repeatable.",
)
@json_option
def take(as_json: bool, **flags: Any) -> None:
    """Lease the best offer, and print the lease's id.

    With several --site, their offers are compared, and one of them is leased.

    \b
    Examples:
      dibs lease take --cpu 2..8 --mem 16GiB --ttl 30m --wait
      dibs lease take --gpu 1 --site north --site south
    """
    with_sites = flags["site"] or "/" in (flags["offer"] or "")

    def on_wait(queued: LeaseJson | None) -> None:
        if with_sites:
            here = f", and as lease {queued['id']} in this site's queue" if queued else ""
            output.note(f"note: no site has an offer now; waiting for one{here}")

    taken = acquire(connect(), handles.take_lease(given(flags)), on_wait)
    if taken["state"] != "active":
        raise BusyError(f"lease {taken['id']} was {taken['state']} while it waited")
    if as_json:
        output.as_json(taken)
    else:
        output.say(taken["id"])
    if with_sites:
        output.note(f"note: lease {taken['id']} is on {taken['worker']}, with {phrases.granted(taken)}")
    _print_notes(taken)


def _print_notes(held: LeaseJson) -> None:
    for warning in held.get("warnings", ()):
        output.note(f"warning: {warning}")
    if held["expires_at"] == held["must_end_at"]:
        output.note(f"note: it must end at {phrases.local_time(held['must_end_at'])}")


@lease.command()
@_id_argument
@click.option("--ttl", metavar="D", help="How long the lease is to last from now.  [default: its last --ttl]")
@json_option
def renew(lease_id: str, ttl: str | None, as_json: bool) -> None:
    """Renew a lease for another --ttl from now.

    If the lease cannot last that long, it is renewed for as long as it can.

    \b
    Example:
      dibs lease renew 12 --ttl 1h
    """
    renewed = connect().call(requests.renew_lease(lease_id, ttl))
    if as_json:
        output.as_json(renewed)
    _print_notes(renewed)


@lease.command()
@_id_argument
def release(lease_id: str) -> None:
    """End a lease and its jobs.

    The lease's workspace is kept for a day.

    \b
    Example:
      dibs lease release 12
    """
    _print_notes(connect().call(requests.release_lease(lease_id)))


@lease.command()
@_id_argument
@json_option
def show(lease_id: str, as_json: bool) -> None:
    """Show the details of a lease.

    \b
    Example:
      dibs lease show 12
    """
    held = connect().call(requests.show_lease(lease_id))
    if as_json:
        output.as_json(held)
        return
    output.fields(
        [
            *((name, held[name]) for name in ("id", "name", "user", "state", "note", "worker", "workspace")),
            ("reason", held.get("reason")),
            ("granted", phrases.granted(held)),
            *(use.current_fields(stats) if (stats := held.get("stats")) else ()),
            ("labels", " ".join(map("=".join, held["labels"].items()))),
            ("jobs", " ".join(held["jobs"])),
            ("started", phrases.local_time(held["started_at"])),
            ("expires", phrases.local_time(held["expires_at"])),
            ("must end", phrases.local_time(held["must_end_at"])),
            ("ended", phrases.local_time(held["ended_at"])),
        ]
    )


@lease.command()
@click.option("-a", "--all", "ended_too", is_flag=True, help="Also list the leases that have ended.")
@site_option
@json_option
def ls(ended_too: bool, site: tuple[str, ...], as_json: bool) -> int:
    """List the leases that have not ended.

    The exit status is 1 if a site did not answer.

    \b
    Example:
      dibs lease ls
    """
    leases, partial = gather(site, requests.leases(ended_too), requests.leases_at(site, ended_too))
    if as_json:
        output.as_json(leases)
        return int(partial)
    output.table(("ID", "NAME", "USER", "STATE", "WORKER", "GRANTED", "EXPIRES"), map(_lease_row, leases))
    return int(partial)


def _lease_row(held: LeaseJson) -> tuple[object, ...]:
    plain = (held[name] for name in ("id", "name", "user", "state", "worker"))
    return *plain, phrases.granted(held), phrases.local_time(held["expires_at"])

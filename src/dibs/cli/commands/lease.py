"""`dibs offers` and `dibs lease`."""

from typing import Any

import click

from dibs.cli.admin.peer import gather, site_option
from dibs.cli.common import connect, given, json_option, needs_options
from dibs.cli.render import output, phrases
from dibs.client import handles
from dibs.client.http import requests
from dibs.client.http.requests import ApiRequest, Json
from dibs.client.sync import acquire
from dibs.model.errors import BusyError

_id_argument = click.argument("lease_id", metavar="ID")


@click.command()
@needs_options
@site_option
@json_option
def offers(as_json: bool, site: tuple[str, ...], **needs: Any) -> int:
    """List what could be leased now, best fit first. The status is 1 if nothing could, or a site failed.

    \b
    Example:
      dibs offers --cpu 2..8 --gpu 1
    """
    found, partial = gather(handles.take_lease(given(needs))._replace(path="/offers"), site)
    if as_json:
        output.as_json(found)
    elif found:
        output.table(("OFFER", "FREE", "YOU WOULD GET", "UNTIL"), map(_offer_row, found))
    if not (found or partial):
        output.note(
            f"{'Those sites are' if site[1:] else 'The site is'} busy: nothing that large is free now."
        )
    return 0 if found and not partial else 1


def _offer_row(offer: Json) -> tuple[object, ...]:
    free, granted = (
        phrases.granted({"granted": offer[field], "devices": []}) for field in ("free", "granted")
    )
    return offer["id"], free, granted, phrases.local_time(offer["until"])


@click.group()
def lease() -> None:
    """Hold room now, for as long as you keep renewing.

    \b
    Example:
      id=$(dibs lease take --gpu 1 --ttl 1h); dibs run --lease $id --gpu 1 -- ./debug
    """


@lease.command()
@needs_options
@click.option("--ttl", metavar="D", help="How long it lasts without being renewed.  [default: 2m]")
@click.option("--wait", is_flag=True, help="Queue for it among the jobs, if it cannot be had now.")
@click.option("--fill", is_flag=True, help="Also take CPU or memory that would be left unusable.")
@click.option("--offer", metavar="NAME", help="Take this offer and no other.")
@click.option("--priority", metavar="N", help="Larger goes first.  [default: 0]")
@click.option("--name", metavar="TEXT", help="What to call it.")
@click.option("--label", metavar="K=V", multiple=True, help="A label. Repeatable.")
@json_option
def take(as_json: bool, **options: Any) -> None:
    """Take the best offer and print the lease's id.

    \b
    Example:
      dibs lease take --cpu 2..8 --mem 16GiB --ttl 30m --wait
    """
    taken = acquire(connect(), handles.take_lease(given(options)))
    if taken["state"] != "active":
        raise BusyError(f"lease {taken['id']} was {taken['state']} while it waited")
    if as_json:
        output.as_json(taken)
    else:
        output.say(taken["id"])
    _note_if_cut(taken)


def _note_if_cut(held: Json) -> None:
    if held["expires_at"] == held["must_end_at"]:
        output.note(f"note: it must end at {phrases.local_time(held['must_end_at'])}")


@lease.command()
@_id_argument
@click.option("--ttl", metavar="D", help="A new ttl.")
@json_option
def renew(lease_id: str, ttl: str | None, as_json: bool) -> None:
    """Give a lease another ttl from now, or as much of one as it can have.

    \b
    Example:
      dibs lease renew 12 --ttl 1h
    """
    renewed = connect().call(requests.claim("leases", lease_id, "renew", ttl=ttl))
    if as_json:
        output.as_json(renewed)
    _note_if_cut(renewed)


@lease.command()
@_id_argument
def release(lease_id: str) -> None:
    """End a lease and its jobs. Its workspace is kept for a day.

    \b
    Example:
      dibs lease release 12
    """
    connect().call(requests.claim("leases", lease_id, "release"))


@lease.command()
@_id_argument
@json_option
def show(lease_id: str, as_json: bool) -> None:
    """Describe a lease.

    \b
    Example:
      dibs lease show 12
    """
    held = connect().call(requests.claim("leases", lease_id))
    if as_json:
        output.as_json(held)
        return
    times = {"started": "started_at", "expires": "expires_at", "must end": "must_end_at", "ended": "ended_at"}
    output.fields(
        [
            *((name, held[name]) for name in ("id", "name", "user", "state", "note", "worker", "workspace")),
            ("granted", phrases.granted(held)),
            ("labels", " ".join(map("=".join, held["labels"].items()))),
            ("jobs", " ".join(held["jobs"])),
            *((name, phrases.local_time(held[field])) for name, field in times.items()),
        ]
    )


@lease.command()
@click.option("-a", "--all", "ended_too", is_flag=True, help="Ended leases too.")
@site_option
@json_option
def ls(ended_too: bool, site: tuple[str, ...], as_json: bool) -> int:
    """List the leases that have not ended. The status is 1 if a site failed.

    \b
    Example:
      dibs lease ls
    """
    leases, partial = gather(ApiRequest("GET", "/leases", {"all": ended_too and "true"}), site)
    if as_json:
        output.as_json(leases)
        return int(partial)
    names = ("id", "name", "user", "state", "worker")
    rows = (
        (*map(one.get, names), phrases.granted(one), phrases.local_time(one["expires_at"])) for one in leases
    )
    output.table((*map(str.upper, names), "GRANTED", "EXPIRES"), rows)
    return int(partial)

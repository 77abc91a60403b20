"""Implements `dibs notify`."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from dibs.cli.common import connect, given, json_option
from dibs.cli.render import output, phrases
from dibs.client.http import requests
from dibs.model.errors import DibsError, InvalidError
from dibs.model.text.escaping import plural

if TYPE_CHECKING:
    from dibs.client.http.answers import DestinationJson, NotifyJson


@click.group()
def notify() -> None:
    """Get mail or chat messages about your jobs and bookings.

    \b
    Examples:
      dibs notify set --email ada@example.org
      dibs notify test
    """


@notify.command("set")
@click.option("--email", metavar="ADDRESS", help="Send mail to this address.")
@click.option("--webhook", metavar="URL", help="Post to this URL, such as a Slack or Mattermost webhook.")
@click.option(
    "--on",
    metavar="WHAT,WHAT",
    multiple=True,
    help="What to report: ended (a job ends in any way), failed (a job fails), and booking (a booking is "
    "about to open, or is displaced).  [default: all three]",
)
@click.option("--before", metavar="D", help="How long before a booking opens to remind you.  [default: 15m]")
@click.option(
    "--timezone", metavar="ZONE", help="The time zone of the times in messages.  [default: this machine's]"
)
@json_option
def set_(as_json: bool, on: tuple[str, ...], **flags: Any) -> None:
    """Set where you are notified, and of what.

    What you leave out keeps its value. Jobs that end close together share one message. Nothing is sent about
    the jobs of dibs run, dibs shell, Snakemake or an executor.

    \b
    Examples:
      dibs notify set --email ada@example.org
      dibs notify set --webhook https://hooks.example.org/T0/secret --on failed,booking
    """
    from dibs.client.options import local_zone

    changes = given(flags | {"on": [word.strip() for word in ",".join(on).split(",")] if on else None})
    if not changes:
        raise InvalidError("there is nothing to set", "give --email, --webhook, --on or --before")
    connection = connect()
    if "timezone" not in changes:
        known = connection.call(requests.notify_settings())
        if not (known["email"] or known["webhook"]):
            with suppress(InvalidError):
                changes["timezone"] = local_zone()
    _print(connection.call(requests.set_notify(changes)), as_json)
    if changes.keys() & {"email", "webhook"} and not as_json:
        output.note("hint: dibs notify test checks that messages reach you")


@notify.command()
@json_option
def show(as_json: bool) -> None:
    """Show your settings, and how the last message went.

    \b
    Example:
      dibs notify show
    """
    _print(connect().call(requests.notify_settings()), as_json)


@notify.command()
@click.option("--email", is_flag=True, help="Stop only the mail.")
@click.option("--webhook", is_flag=True, help="Stop only the calls to the webhook.")
@json_option
def off(email: bool, webhook: bool, as_json: bool) -> None:
    """Forget your address and webhook, and drop unsent messages.

    \b
    Examples:
      dibs notify off
      dibs notify off --webhook
    """
    channel = None if email == webhook else "email" if email else "webhook"
    _print(connect().call(requests.stop_notify(channel)), as_json)


@notify.command()
@json_option
def test(as_json: bool) -> int:
    """Send a test message now, and report why if it fails.

    The status is 1 if the address or the webhook could not be reached.

    \b
    Example:
      dibs notify test
    """
    results = connect().call(requests.try_notify())
    if as_json:
        output.as_json(results)
    for one in () if as_json else results:
        what = one["address"] if one["channel"] == "email" else f"the webhook at {one['address']}"
        if one["delivered"]:
            output.say(f"Sent to {what}: {one['detail']}")
        else:
            output.error(DibsError(f"cannot send to {what}: {one['detail']}"))
    return int(not all(one["delivered"] for one in results))


def _print(settings: NotifyJson, as_json: bool) -> None:
    if as_json:
        output.as_json(settings)
    elif not (settings["email"] or settings["webhook"]):
        output.say(f"Notifications are off for {settings['user']}")
    else:
        output.fields(
            [
                ("email", _destination(settings["email"])),
                ("webhook", _destination(settings["webhook"])),
                ("on", ",".join(settings["on"])),
                ("before", phrases.duration(settings["before_s"]) if "booking" in settings["on"] else None),
                ("timezone", settings["timezone"]),
            ]
        )


def _destination(destination: DestinationJson | None) -> str | None:
    if destination is None:
        return None
    parts = [destination["address"]]
    if destination["detail"]:
        outcomes = {"delivered": "was delivered", "failed": "was given up"}
        state = outcomes.get(destination["state"] or "", f"has failed {plural(destination['tries'], 'time')}")
        parts.append(f"the last message {state}: {destination['detail']}")
    if destination["unsent"]:
        due = phrases.local_time(destination["next_try_at"])
        parts.append(f"{plural(destination['unsent'], 'notification')} to send, next at {due}")
    return "; ".join(parts)

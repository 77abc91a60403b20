"""The `dibs user` commands, which list a site's users, shut one out, and let them back."""

import click

from dibs.cli.common import connect, json_option
from dibs.cli.render import output
from dibs.client.http import requests
from dibs.model.text.escaping import plural


@click.group()
def user() -> None:
    """List users, and revoke or restore their access. For admins.

    \b
    Example:
      dibs user ls
    """


@user.command()
@json_option
def ls(as_json: bool) -> None:
    """List the users, with how they get in and their work.

    RUNNING and QUEUED count tasks, and CLAIMS counts leases and bookings.

    \b
    Example:
      dibs user ls
    """
    users = connect().call(requests.users())
    if as_json:
        output.as_json(users)
        return
    rows = (
        (
            one["user"],
            one["role"],
            ",".join(one["access"] + ["revoked"] * bool(one["revoked_at"])),
            one["running"],
            one["queued"],
            one["claims"],
            ",".join(one["groups"]),
        )
        for one in users
    )
    output.table(("USER", "ROLE", "ACCESS", "RUNNING", "QUEUED", "CLAIMS", "GROUPS"), rows)


@user.command()
@click.argument("name")
@json_option
def revoke(name: str, as_json: bool) -> None:
    """Shut a user out, with immediate effect.

    The user's tokens are revoked, their open streams end, and they are refused as a local user until `dibs
    user allow`. Their submitted jobs, leases and bookings go on.

    \b
    Example:
      dibs user revoke ada
    """
    done = connect().call(requests.revoke_user(name))
    if as_json:
        output.as_json(done)
    output.note(f"Revoked {name}'s access, and {plural(len(done['revoked_tokens']), 'token')}")
    left = done["user"]
    output.note(
        f"note: {name}'s jobs go on ({left['running']:,} running, {left['queued']:,} queued); "
        f"dibs ls --user {name} lists them, and dibs cancel ends them"
    )
    if left["claims"]:
        output.note(f"note: {name} still has leases or bookings; see dibs lease ls and dibs book ls")
    if kept := " ".join(done["kept_tokens"]):
        output.note(f"note: {name}'s worker and peer tokens stay valid; dibs token revoke {kept} ends them")


@user.command()
@click.argument("name")
def allow(name: str) -> None:
    """Let a revoked user back in as a local user.

    The user's old tokens stay revoked. `dibs token create` makes a new one.

    \b
    Example:
      dibs user allow ada
    """
    if not connect().call(requests.allow_user(name))["access"]:
        output.note(f"note: if {name} needs a token, run dibs token create --role user --user {name}")

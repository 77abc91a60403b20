"""`dibs token`, `dibs login` and `dibs logout`."""

import os
from contextlib import suppress

import click

from dibs.cli.admin.peer import lent_resource_option
from dibs.cli.admin.user import revoke as revoke_user
from dibs.cli.common import connect, given, json_option
from dibs.cli.render import output, phrases
from dibs.client.http import local_site, requests
from dibs.client.http.connection import Connection
from dibs.client.http.leader_discovery import Remote
from dibs.model.access.tokens import parse_token, token_id
from dibs.model.errors import InvalidError
from dibs.system.home import Home, save


@click.group()
def token() -> None:
    """Create, list and revoke tokens. For admins.

    \b
    Example:
      dibs token create --role user --user ada
    """


@token.command()
@click.option(
    "--role",
    type=click.Choice(["user", "admin", "worker", "peer"]),
    required=True,
    help="What the token is for: a user, an admin, machines that join as workers, or a peer site.",
)
@click.option(
    "--user",
    metavar="NAME",
    help="The user that the token logs in as. For a worker, the user whose jobs run under the "
    "worker's own account. For a peer, the user that its jobs run as, by default nobody.",
)
@click.option(
    "--require",
    metavar="EXPR",
    multiple=True,
    help="For a peer, a condition on the labels of the workers that it may use, such as rack=b. Repeatable.",
)
@lent_resource_option
@click.option("--priority", metavar="N", help="For a peer, the priority of its bookings.  [default: 0]")
@click.option(
    "--ttl", metavar="D", help="How long the token is valid, such as 30d.  [default: until it is revoked]"
)
@json_option
def create(as_json: bool, **spec: object) -> None:
    """Create a token and print it.

    The site keeps only a digest, so the token cannot be shown again.

    \b
    Examples:
      dibs token create --role user --user ada
      dibs token create --role worker --ttl 1h
      dibs token create --role peer --user north --require rack=b --priority -1
    """
    made = connect().call(requests.create_token(given(spec)))
    if as_json:
        output.as_json(made)
    else:
        output.say(made["token"])
    for note in made["notes"]:
        output.note(f"note: {note}")


@token.command()
@json_option
def ls(as_json: bool) -> None:
    """List the tokens, and the workers' own credentials.

    \b
    Example:
      dibs token ls
    """
    tokens = connect().call(requests.tokens())
    if as_json:
        output.as_json(tokens)
        return
    rows = (
        (
            *(one[name] for name in ("id", "role", "user", "worker", "joined_with")),
            *(phrases.local_time(one[at]) for at in ("created_at", "expires_at")),
            one.get("invited"),
        )
        for one in tokens
    )
    output.table(("ID", "ROLE", "USER", "WORKER", "JOINED WITH", "CREATED", "EXPIRES", "INVITES"), rows)


@token.command()
@click.argument("ids", metavar="[ID|TOKEN]...", nargs=-1)
@click.option("--user", metavar="NAME", help="Revoke all of this user's access, as dibs user revoke does.")
def revoke(ids: tuple[str, ...], user: str | None) -> None:
    """Revoke tokens, with immediate effect.

    Workers that joined with one of the tokens are disconnected too, and their jobs run elsewhere.

    \b
    Example:
      dibs token revoke 3f9a1c0b77e2
    """
    if bool(ids) == (user is not None):
        raise click.UsageError("give either the tokens to revoke, or --user NAME")
    if user is not None:
        click.get_current_context().invoke(revoke_user, name=user)
        return
    named = [token_id(parse_token(one).secret) if "_" in one else one for one in ids]
    revoked = connect().call(requests.revoke_tokens(named))
    if workers := [one["worker"] for one in revoked if one["worker"]]:
        output.note(f"note: these workers are cut off: {', '.join(workers)}")


@click.command()
@click.argument("token", metavar="TOKEN|[ACCOUNT]", required=False)
@click.option(
    "--local",
    is_flag=True,
    help="Use no token, but the site that ACCOUNT runs on this machine with --local-users.",
)
def login(token: str | None, local: bool) -> None:
    """Log in to a site, with a token or as a local user.

    Every later command then goes to that site. Give - as TOKEN to read it from standard input.

    \b
    Examples:
      dibs login dibs1_...
      dibs login --local
    """
    from dibs.cli.admin.start.worker_join import read_token

    home = Home()
    remote: Remote | local_site.LocalSite
    if local:
        remote = local_site.choose(token)
    elif token is None:
        raise click.UsageError("give a token, or --local")
    else:
        remote = Remote(home, read_token(token))
    known = Connection(home, remote=remote).call(requests.whoami())
    if known["role"] not in ("user", "admin"):
        hint = f"use it with dibs {'worker start' if known['role'] == 'worker' else 'peer add NAME'} --join"
        raise InvalidError(f"that token is for a {known['role']}, not a user", hint)
    home.create()
    if isinstance(remote, Remote):
        save(home.login, remote.ticket.token().encode())
        _remove(home.local_login)
    else:
        remote.remember(home)
        _remove(home.login)
        output.note(f"note: {remote.socket.account} runs this site, and receives your jobs' environment")
    output.note(f"Logged in to {known['site']} as {known['user']} ({known['role']})")
    if os.environ.get("DIBS_TOKEN"):
        output.note("note: DIBS_TOKEN is set, and overrides this login")


@click.command()
def logout() -> None:
    """Log out of the site.

    The token stays valid until an admin revokes it.

    \b
    Example:
      dibs logout
    """
    home = Home()
    if not _remove(home.login) | _remove(home.local_login):
        output.note("You were not logged in")


def _remove(path: str) -> bool:
    with suppress(FileNotFoundError):
        os.unlink(path)
        return True
    return False

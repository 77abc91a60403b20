"""The commands for quotas, and the one that backs up the database."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

import click

from dibs.cli.common import connect, given, json_option, resource_option
from dibs.cli.render import output, phrases
from dibs.client import options
from dibs.client.http import requests
from dibs.model.errors import InvalidError
from dibs.system.home import open_private


@click.group()
def quota() -> None:
    """Limit what each user may hold at once, and set their fair shares.

    \b
    Example:
      dibs quota set ada --gpu 2
    """


@quota.command("set")
@click.argument("user")
@click.option("--cpu", metavar="N", help="The most CPUs that the user may hold at once.")
@click.option("--mem", metavar="SIZE", help="The most memory that the user may hold at once.")
@click.option("--disk", metavar="SIZE", help="The most disk space that the user may hold at once.")
@click.option("--gpu", metavar="N", help="The most GPUs that the user may hold at once.")
@resource_option("The most of a named resource that the user may hold at once, such as licence=2.")
@click.option(
    "--weight", metavar="N", help="The user's fair share, relative to other users' weights.  [default: 1]"
)
@click.option(
    "--max-priority", metavar="N", help="The highest --priority that the user may ask for.  [default: 0]"
)
def set_quota(user: str, weight: str | None, max_priority: str | None, **needs: Any) -> None:
    """Change a user's quota. For admins.

    A limit that you do not give stays as it is, and the value `none` removes a limit. Preemptible jobs do
    not count towards a quota.

    \b
    Examples:
      dibs quota set ada --gpu 2 --cpu 32 --weight 2
      dibs quota set ada --gpu none
    """
    body = options.needs(given(needs)) | {"weight": weight, "max_priority": max_priority}
    connect().call(requests.set_quota(user, body))


@quota.command("ls")
@json_option
def list_quotas(as_json: bool) -> None:
    """List the quotas that have been set.

    \b
    Example:
      dibs quota ls
    """
    quotas = connect().call(requests.quotas())
    if as_json:
        output.as_json(quotas)
        return
    output.table(
        ("USER", "LIMITS", "USED", "WEIGHT", "MAX PRIORITY"),
        (
            (
                q["user"],
                phrases.amounts(q["limits"]),
                phrases.amounts(q["used"]),
                f"{q['weight']:g}",
                q["max_priority"],
            )
            for q in quotas
        ),
    )


@click.command()
@click.argument("path", metavar="FILE", type=click.Path(readable=False))
def backup(path: str) -> None:
    """Copy the database to a file while the site runs.

    Jobs' logs are not included. To restore the backup, put it in an empty DIBS_HOME as dibs.db. The file
    holds jobs' environments and the site's key, so only you can read it.

    \b
    Example:
      dibs backup ~/dibs-backup.db
    """
    connection, path = connect(), os.path.realpath(path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise InvalidError(f"{path} is not a plain file")
    if path.startswith(os.path.realpath(connection.home.store)):
        raise InvalidError(
            f"{path} is the database itself, or its name begins like the database's", "choose another file"
        )
    partial = f"{path}.{os.getpid()}.partial"
    try:
        with open(partial, "xb", opener=open_private) as file:
            file.writelines(connection.download(requests.backup()))
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise InvalidError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            os.unlink(partial)

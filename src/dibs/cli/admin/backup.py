"""The command that backs up the database."""

from __future__ import annotations

import os
from contextlib import suppress

import click

from dibs.cli.common import connect
from dibs.client.http import requests
from dibs.model.errors import InvalidError
from dibs.system.home import open_private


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

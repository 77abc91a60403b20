"""Connects a Slurm command to its site."""

from dibs.client.command_line import trusts
from dibs.client.http.autostart import remote_site
from dibs.client.http.connection import Connection
from dibs.system.home import Home


def connect() -> Connection:
    """Connects to the site that `dibs submit` would use."""
    return Connection(home := Home(), remote=remote_site(home, confirm=trusts))

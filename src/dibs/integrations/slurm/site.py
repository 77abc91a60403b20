"""Connects a Slurm command to its site."""

import os
import signal

from dibs.client.command_line import trusts
from dibs.client.http.autostart import remote_site
from dibs.client.http.connection import Connection
from dibs.system.home import Home


def connect() -> Connection:
    """Connects as the batch script that runs this command, or else as `dibs submit` would."""
    if "DIBS_JOB_ID" in os.environ:
        from dibs.client.inside_job import script_connection

        if connection := script_connection():
            return connection
    return Connection(home := Home(), remote=remote_site(home, confirm=trusts))


def outlive_own_job(sent: signal.Signals = signal.SIGTERM) -> None:
    """Ignores a signal inside a job, where it may be the result of this command's own request.

    The signal could arrive before the command has exited, and the command's caller would see a failure.
    """
    if "DIBS_JOB_ID" in os.environ and sent is not signal.SIGSTOP:
        signal.signal(sent, signal.SIG_IGN)

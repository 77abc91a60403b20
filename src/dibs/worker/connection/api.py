"""Connects a worker to its server's API, which carries the files and tunnels that NATS does not."""

from dibs.client.http.connection import Connection
from dibs.client.http.leader_discovery import Remote
from dibs.config.settings import WorkerSettings
from dibs.system.home import Home


def connect_to_api(home: Home, settings: WorkerSettings) -> Connection:
    return Connection(home, may_start=False, remote=Remote(home, settings.token) if settings.token else None)

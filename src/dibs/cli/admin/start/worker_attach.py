"""Starts and stops the user agents behind `dibs worker attach` and `dibs worker detach`."""

from __future__ import annotations

import json
import os
import signal
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from dibs.cli.admin import boot
from dibs.cli.render import output
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.model.errors import InvalidError, UnreachableError
from dibs.system import daemon
from dibs.system.home import Home, account_name, save
from dibs.system.peer_credentials import peer_uid
from dibs.worker.users import protocol

if TYPE_CHECKING:
    from dibs.client.http.answers import AttachSocketJson

MODULE = "dibs.worker.attendant"
_ATTACH_S = 20


def homes(top: Home) -> list[Home]:
    """Returns the home of each of this account's user agents: one for each worker that it has attached to."""
    names = sorted(os.listdir(top.attached)) if os.path.isdir(top.attached) else []
    return [home for name in names if os.path.exists((home := Home(f"{top.attached}/{name}")).setup)]


def attach(connection: Connection) -> None:
    """Starts a user agent for each worker on this machine that accepts one.

    The site must vouch for the worker, since the worker will be able to start anything under this account.
    """
    if connection.remote is None:
        raise InvalidError("attaching needs the site to vouch for the worker", "run dibs login TOKEN first")
    account, user = account_name(), connection.call(requests.whoami())["user"]
    if user != account:
        raise InvalidError(
            f"you are {user} to the site and {account} here",
            "a job runs under the account of its user's name",
        )
    workers = connection.call(requests.workers())
    here = {one["name"]: door for one in workers if (door := one["door"]) and _is_here(door)}
    if not here:
        raise InvalidError(
            "no worker of the site on this machine accepts attached users",
            "a worker that is root, or is your own, already runs your jobs under your account",
        )
    connection.home.create()
    for name, door in here.items():
        home = Home(f"{connection.home.attached}/{door['socket'].replace('/', '_')}")
        home.create()
        save(home.setup, json.dumps([door["socket"], door["uid"]]).encode())
        if not daemon.holder(home.worker_lock):
            daemon.start(daemon.argv(MODULE, home, daemon.BACKGROUND), home.worker_log)
        _await_attached(connection, name, account, home)
        output.note(f"Your jobs on {name} now run as {account}")
    output.note("hint: dibs worker install keeps you attached after a reboot")


def _is_here(door: AttachSocketJson) -> bool:
    with protocol.new_socket() as probe, suppress(OSError):
        probe.connect(f"\0{door['socket']}")
        return bool(os.getuid() != peer_uid(probe) == door["uid"])
    return False


def _await_attached(connection: Connection, name: str, account: str, home: Home) -> None:
    deadline = time.monotonic() + _ATTACH_S
    while not any(
        one["name"] == name and account in one["attached"] for one in connection.call(requests.workers())
    ):
        if time.monotonic() > deadline:
            raise UnreachableError(f"the worker {name} did not answer", f"see {home.worker_log}")
        time.sleep(0.05)


def detach(top: Home) -> None:
    if not (attached := homes(top)):
        output.note("You have not attached to a worker here")
    for home in attached:
        boot.uninstall(MODULE, home)
        daemon.stop(home.worker_lock, signal.SIGTERM)
        os.unlink(home.setup)

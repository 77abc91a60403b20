"""Keeps alive a job that the server cancels when its client has gone."""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.model.errors import DibsError

if TYPE_CHECKING:
    from dibs.client.http.answers import JobJson

_LONGEST_SILENCE_S = 10


def keep_alive(connection: Connection, job: JobJson) -> None:
    """Sends keepalives for a job for as long as this process lives, so that the server does not cancel it."""

    def send_keepalives(keepalive_s: float) -> None:
        while True:
            time.sleep(min(keepalive_s / 4, _LONGEST_SILENCE_S))
            with suppress(DibsError):
                connection.call(requests.keepalive([job["id"]]))

    if job["keepalive_s"]:
        threading.Thread(target=send_keepalives, args=[job["keepalive_s"]], daemon=True).start()

"""Takes part in the election of the leader, on PostgreSQL.

The election has a thread and a connection of its own. So a long commit or reload does not cost a leader its
lease, while a process that is frozen does lose it.
"""

import asyncio
import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from dibs.model.access.roles import Server, Token
from dibs.model.errors import StoreAwayError, StoreError
from dibs.store.db import election
from dibs.store.db.connect import open_database
from dibs.store.db.database import Database
from dibs.store.tables.access import AccessTable
from dibs.system import clock

log = logging.getLogger(__name__)

_ROUND_S = 0.5
_HUNG_MS = 120_000
"""A leader whose event loop has been blocked for this long gives up its lease."""


class LeaderElection:
    """Tries to win or renew the leader's lease twice a second. `epoch` is set while this server has it.

    Each round also checks the site's tokens and servers, and calls `on_roster` if they have changed.
    `on_outage` is called with each failure to reach the database, and with None once the database is back.
    """

    def __init__(
        self,
        url: str,
        server: str,
        on_roster: Callable[[list[Token], list[Server]], None],
        on_outage: Callable[[StoreAwayError | None], None],
    ) -> None:
        self._url = url
        self._server = server
        self._on_roster = on_roster
        self._on_outage = on_outage
        self._loop = asyncio.get_running_loop()
        self._database: Database | None = None
        self._seen: object = None
        self._held_until = 0
        self._loop_alive_at = clock.steady()
        self._given_up: int | None = None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="election", daemon=True)
        self.epoch: int | None = None
        self.changed = asyncio.Event()
        """An event that is set after the first round, and whenever `epoch` changes."""

    def start(self) -> None:
        self._thread.start()

    async def stop(self) -> None:
        """Gives up the lease, so that a standby need not wait for it to run out."""
        self._stop.set()
        await asyncio.to_thread(self._thread.join, 5)

    def holds(self, epoch: int) -> bool:
        return self.epoch == epoch and clock.steady() < self._held_until

    def give_up(self, epoch: int) -> None:
        self._given_up = epoch

    def _run(self) -> None:
        last_error, first = None, True
        while not self._stop.wait(0 if first else _ROUND_S):
            before = self.epoch
            try:
                self._database = self._database or open_database(self._url)
                self._round(self._database)
                if last_error:
                    self._loop.call_soon_threadsafe(self._on_outage, None)
                last_error = None
            except StoreError as error:
                if isinstance(error, StoreAwayError):
                    self._loop.call_soon_threadsafe(self._on_outage, error)
                if last_error is None:
                    log.warning("%s", last_error := error)
                if self._database:
                    self._database.close()
                self._database = None
                if clock.steady() >= self._held_until:
                    self.epoch = None
            if first or self.epoch != before:
                self._loop.call_soon_threadsafe(self.changed.set)
            first = False
        if self._database:
            with suppress(StoreError):
                election.resign(self._database, self.epoch or -1)
            self._database.close()

    def _round(self, connection: Database) -> None:
        began = clock.steady()
        self._loop.call_soon_threadsafe(self._mark_loop_alive)
        if self.epoch is not None and (
            self.epoch == self._given_up or began - self._loop_alive_at > _HUNG_MS
        ):
            election.resign(connection, self.epoch)
            self.epoch = None
        elif self.epoch is not None and not election.renew(connection, self.epoch):
            self.epoch = None
        elif self.epoch is None and began - self._loop_alive_at <= _HUNG_MS:
            won = election.acquire(connection, self._server)
            self._held_until = began + election.LEASE_MS
            self.epoch = won
        self._held_until = began + election.LEASE_MS
        access_table = AccessTable(connection)
        if (seen := (access_table.tokens_mark(), servers := access_table.servers())) != self._seen:
            self._loop.call_soon_threadsafe(self._on_roster, access_table.tokens(), servers)
            self._seen = seen

    def _mark_loop_alive(self) -> None:
        self._loop_alive_at = clock.steady()

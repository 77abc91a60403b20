"""The worker's end of one keeper: starts it, connects to it, and reads what it has journalled."""

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import suppress

from dibs.link import unix
from dibs.link.channel import Channel
from dibs.model.records import AttemptKey
from dibs.system import background
from dibs.system.home import Home, open_private
from dibs.worker.enforce.cpus import Pinning
from dibs.worker.keeper import journal
from dibs.worker.keeper.protocol import FromKeeper, Ready, ToKeeper
from dibs.worker.pool import attempt_pids, keeper_files
from dibs.worker.pool.prefetch_feeder import PrefetchFeeder
from dibs.worker.users.run_as import RunAs


class KeeperHandle:
    """The pool's record of one keeper, and its connection to that keeper."""

    def __init__(self, home: Home, keeper_id: str, user: str | None, adopted: bool) -> None:
        self._home = home
        self.id = keeper_id
        self.user = user
        """The attached user under whose account the keeper runs, or None for the worker's own account."""
        self.adopted = adopted
        self.pid: int | None = None
        """The keeper's process id, if it is this worker's child."""
        self.root: int | None = None
        """The keeper's process id, whoever started it, once the keeper has greeted this worker."""
        self.container_root: tuple[int, AttemptKey] | None = None
        """The first process of the last Docker container that the keeper named, and its attempt."""
        self.is_recent = False
        """Whether the keeper is known to be newer than 0.1.0, whose keepers die of an unknown message."""
        self.can_pause: bool | None = None
        """Whether the keeper knows `ChangePause`, or None until it has greeted this worker."""
        self.measuring = False
        self.channel: Channel[FromKeeper] | None = None
        self.key: AttemptKey | None = None
        """The attempt that the keeper is running."""
        self.prefetch = PrefetchFeeder()
        self.pinning = Pinning()
        """The CPUs of the keeper's last attempt. They are taken while that or its interpreter lasts."""
        self.attempts = 0
        self.has_tunnels = not adopted
        self.idle_since = self.busy_since = self.grace_ms = 0
        self.stall: int | None = None
        """The errno that keeps the attempt's output from being stored."""
        self.unacknowledged: list[AttemptKey] = []
        self.known = asyncio.Event()
        """Set once the listener has been told of every attempt that the keeper holds."""

    def send(self, orders: list[ToKeeper]) -> None:
        if self.channel:
            self.channel.send(orders)

    def path(self, kind: str) -> str:
        return self._home.keeper_file(self.id, kind)

    def spawn(self, run_as: RunAs) -> socket.socket:
        """Starts the keeper, and returns a connection to it."""
        try:
            # The socket listens before its keeper exists, so no worker can take a starting keeper for dead.
            with (
                open(self.path("journal"), "wb", opener=open_private) as file,
                unix.listen(self.path("sock")) as listener,
            ):
                connection = unix.connect(self.path("sock"))
                if self.user:
                    run_as.spawn_keeper(self.user, self.id, listener.fileno(), file.fileno())
                else:
                    self.pid = keeper_files.spawn(self._home, self.id, listener.fileno(), file.fileno())
        except Exception:
            self.remove_files()
            raise
        self.known.set()
        return connection

    def connect(
        self,
        connection: socket.socket,
        on_message: Callable[["KeeperHandle", FromKeeper], None],
        on_closed: Callable[["KeeperHandle"], None],
    ) -> None:
        channel = self.channel = Channel[FromKeeper](
            FromKeeper, lambda message: on_message(self, message), lambda: on_closed(self)
        )
        connecting = asyncio.get_running_loop().create_unix_connection(lambda: channel, sock=connection)
        background.start("connecting to a keeper", connecting)

    def greeted(self, ready: Ready) -> None:
        self.has_tunnels, self.can_pause = ready.has_tunnels, ready.can_pause
        self.root = attempt_pids.checked_root(ready.pid, self.user)
        self.is_recent = bool(ready.pid)

    def holdings(self, ready: Ready) -> journal.Contents:
        """Returns what the keeper of an earlier worker holds, as far as its journal can be believed."""
        contents = journal.read(self.path("journal"))
        if contents.unfinished and ready.idle:
            contents.give_up(contents.unfinished)
        contents.results |= {result.key: result for result in ready.unwritten}
        if self.user:
            _, given = keeper_files.given(self._home, self.id)
            contents.results = {key: result for key, result in contents.results.items() if key in given}
            if contents.unfinished and contents.unfinished.key not in given:
                contents.unfinished = None
        if contents.unfinished and contents.unfinished.key in contents.results:
            contents.unfinished = None
        return contents

    def remove_files(self) -> None:
        for kind in keeper_files.KINDS:
            with suppress(FileNotFoundError):
                os.unlink(self.path(kind))

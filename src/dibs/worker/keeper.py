"""The keeper process: `python -m dibs.worker.keeper HOME ID`, with its listening socket as standard input.

It owns one attempt at a time and needs no worker to see it through. A new worker finds it by its socket.
"""

import os
import select
import signal
import socket
import sys
from contextlib import ExitStack, suppress

from dibs.link.frames import Reader, frame
from dibs.model import clock
from dibs.model.home import Home
from dibs.model.messages import Limit, Result, Start, Stop
from dibs.model.records import Outcome
from dibs.model.states import Reason
from dibs.model.text import pack
from dibs.worker import linux, spawning
from dibs.worker.journal import Begun, Declined, FromKeeper, Journal, Ready, Retire, ToKeeper
from dibs.worker.tree import Tree

_REWRITE_MS = 1000


class Keeper:
    def __init__(self, home: Home, keeper_id: str) -> None:
        self._home = home
        self._id = keeper_id
        self._journal = Journal(home.keeper_file(keeper_id, "journal"))
        self._listener = socket.socket(fileno=0)
        self._worker: socket.socket | None = None
        self._reader = Reader[ToKeeper](ToKeeper)
        self._tree: Tree | None = None
        self._unwritten: list[Result] = []
        self._poll = select.poll()
        self._signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        self._poll.register(self._signals, select.POLLIN)
        self._poll.register(self._listener, select.POLLIN)

    def run(self) -> None:
        self._accept()
        while self._worker or self._tree or self._unwritten:
            wait_ms = self._tree.wait_ms() if self._tree else _REWRITE_MS if self._unwritten else None
            for fd, _ in self._poll.poll(wait_ms):
                if fd == self._signals:
                    os.read(fd, 4096)
                elif self._worker:
                    self._receive(self._worker)
                else:
                    self._accept()
            if self._tree and (result := self._tree.advance()):
                self._tree = None
                self._finish(result)
            elif self._unwritten:
                self._write_results()

    def _accept(self) -> None:
        """One worker at a time: the next is heard only after all that the last one sent."""
        self._worker, _ = self._listener.accept()
        self._reader = Reader[ToKeeper](ToKeeper)
        self._poll.unregister(self._listener)
        self._poll.register(self._worker, select.POLLIN)
        self._send(Ready(self._unwritten))

    def _receive(self, worker: socket.socket) -> None:
        try:
            data = worker.recv(65536)
        except ConnectionError:
            data = b""
        if not data:
            self._poll.unregister(worker)
            self._poll.register(self._listener, select.POLLIN)
            worker.close()
            self._worker = None
        for order in self._reader.feed(data):
            if isinstance(order, Start):
                self._start(order)
            elif isinstance(order, Retire):
                sys.exit()
            elif self._tree and self._tree.key == order.key:
                self._steer(self._tree, order)

    def _steer(self, tree: Tree, order: Stop | Limit) -> None:
        if isinstance(order, Stop):
            tree.stop(Reason.CANCELLED, grace_ms=order.grace_ms)
        else:
            tree.limit_ms = order.limit_ms

    def _start(self, start: Start) -> None:
        now = clock.now()
        with ExitStack() as stack:
            try:
                logs = spawning.open_logs(self._home, start, stack)
                if start.workspace is not None:
                    start.variables["DIBS_WORKSPACE"] = pack(folder := self._home.workspace(start.workspace))
                    os.makedirs(folder, 0o700, exist_ok=True)
                self._write_results(strict=True)
                self._journal.append(Begun(start.key, now, start.grant, os.getpid()))
            except OSError as error:
                self._send(Declined(start.key, f"it cannot write to its disk: {error.strerror}"))
                return
            try:
                self._tree = Tree(start, spawning.spawn(start, logs, self._id), now)
            except spawning.SpawnError as error:
                self._finish(
                    Result(start.key, now, Outcome(now, Reason.SPAWN, error.exit_code, error.detail))
                )

    def _finish(self, result: Result) -> None:
        self._unwritten.append(result)
        self._write_results()
        self._send(result)

    def _write_results(self, strict: bool = False) -> None:
        """A result that a full disk will not take stays in memory, and keeps this process alive."""
        try:
            while self._unwritten:
                self._journal.append(self._unwritten[0])
                del self._unwritten[0]
        except OSError:
            if strict:
                raise

    def _send(self, message: FromKeeper) -> None:
        if self._worker:
            with suppress(OSError):
                self._worker.sendall(frame(message))


if __name__ == "__main__":
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # Whatever leaked in here would leak into every job.
    linux.become_subreaper()
    Keeper(Home(sys.argv[1]), sys.argv[2]).run()

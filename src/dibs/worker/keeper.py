"""The keeper process: `python -m dibs.worker.keeper HOME ID [attached]`.

It owns one attempt at a time and needs no worker to see it through. A new worker finds it by its socket.
That socket is its standard input, and its journal its standard output. An attached keeper, which runs under
another account than its worker, is also given the folder for its logs as descriptor 3.
"""

import os
import select
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from dibs.link.frames import Reader, frame
from dibs.model import clock
from dibs.model.home import Home
from dibs.model.messages import Keys, Limit, Recall, Result, Stop, Unfit
from dibs.model.records import Outcome
from dibs.model.states import Reason
from dibs.worker import containers, linux, spawning
from dibs.worker.calling import Caller
from dibs.worker.journal import (
    Begun,
    Cool,
    Declined,
    Fetched,
    FromKeeper,
    Journal,
    Launch,
    LineUp,
    Ready,
    Retire,
    ToKeeper,
)
from dibs.worker.lineup import Lineup
from dibs.worker.terminal import Terminal
from dibs.worker.tree import Tree

_REWRITE_MS = 1000
_LOGS_FD = 3


class Keeper:
    def __init__(self, home: Home, keeper_id: str, attached: bool) -> None:
        self._logs = f"/proc/self/fd/{_LOGS_FD}" if attached else home.logs
        self._attached = attached
        self._id = keeper_id
        self._journal = Journal(os.dup(1))
        os.dup2(2, 1)
        self._listener = socket.socket(fileno=0)
        self._worker: socket.socket | None = None
        self._reader = Reader[ToKeeper](ToKeeper)
        self._tree: Tree | None = None
        self._terminal: Terminal | None = None
        self._output: list[int] = []
        self._container: tuple[str, str, str | None] | None = None
        self._unwritten: list[Result] = []
        self._lineup = Lineup(self._send)
        self._unsent: list[bytes] = []
        self._poll = select.poll()
        self._signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        self._poll.register(self._signals, select.POLLIN)
        self._poll.register(self._listener, select.POLLIN)
        self._caller = Caller(keeper_id, self._logs, attached, self._poll, self._send)

    def run(self) -> None:
        self._accept()
        while (tree := self._tree or self._caller.tree) or self._worker or self._unwritten:
            wait_ms = tree.wait_ms() if tree else _REWRITE_MS if self._unwritten else None
            if self._unsent and not self._lineup.news_can_wait:
                self._flush()
            if wait_ms and self._lineup.waiting:
                wait_ms = max(0, min(wait_ms, self._lineup.late_at - clock.now()))
            ready = dict(self._poll.poll(wait_ms))
            if self._signals in ready:
                os.read(self._signals, 4096)
            if self._terminal:
                self._terminal.relay()
            if result := self._caller.advance(ready):
                self._output = self._caller.output
                self._finish(result)
            if self._worker and self._worker.fileno() in ready:
                self._receive(self._worker)
            elif self._listener.fileno() in ready:
                self._accept()
            if self._tree and (result := self._tree.advance()):
                self._tree = None
                self._finish(result)
                self._go_on()
            elif self._unwritten:
                self._write_results()
            self._lineup.drop_if_late(clock.now())

    def _accept(self) -> None:
        """One worker at a time: the next is heard only after all that the last one sent."""
        self._worker, _ = self._listener.accept()
        self._reader = Reader[ToKeeper](ToKeeper)
        self._poll.unregister(self._listener)
        self._poll.register(self._worker, select.POLLIN)
        self._send(Ready(self._unwritten))
        self._caller.ask()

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
            self._caller.worker_left()
            self._lineup.drop()
            self._unsent.clear()
        for order in self._reader.feed(data):
            if isinstance(order, Launch):
                self._lineup.begin(order.start.key)
                self._start(order)
            elif isinstance(order, LineUp):
                self._lineup.add(order)
                self._go_on()
            elif isinstance(order, Retire):
                self._caller.cool()
                sys.exit()
            elif isinstance(order, Cool):
                self._caller.cool()
                self._send(order)
            elif isinstance(order, Fetched):
                self._caller.fetched(order)
            elif (
                not isinstance(order, Recall)
                and (tree := self._tree or self._caller.tree)
                and tree.key == order.key
            ):
                self._steer(tree, order)
            elif self._lineup.waiting:
                self._lineup.drop()

    def _go_on(self) -> None:
        while self._lineup.waiting and not self._tree:
            self._start(self._lineup.take())

    def _steer(self, tree: Tree, order: Stop | Limit | Keys) -> None:
        if isinstance(order, Limit):
            tree.limit_ms = order.limit_ms
        elif isinstance(order, Stop):
            tree.stop(Reason.CANCELLED, grace_ms=order.grace_ms)
            if self._terminal:
                self._terminal.close()  # A shell ignores TERM, but not a hang-up.
        elif self._terminal:
            self._terminal.type(order)

    def _start(self, launch: Launch) -> None:
        start, now = launch.start, clock.now()
        self._container = (
            (launch.engine, containers.name(self._id, start), launch.account) if launch.engine else None
        )

        def journal() -> None:
            self._write_results(strict=True)
            self._journal.append(Begun(start.key, now, start.grant, os.getpid(), self._container))

        try:
            result = (self._caller.start if start.call else self._spawn)(launch, now, journal)
        except spawning.SpawnError as error:
            self._lineup.drop()
            self._send(Unfit(start.key, error.detail, start.same_folder))
        except OSError as error:
            self._close_output()
            self._lineup.drop()
            self._send(Declined(start.key, f"it cannot write to its disk: {error.strerror}"))
        else:
            if result:
                self._finish(result)

    def _spawn(self, launch: Launch, now: int, journal: Callable[[], None]) -> Result | None:
        """A result means that it is over already. SpawnError and OSError mean that it has not begun."""
        start = launch.start
        self._caller.cool()
        with ExitStack() as stack:
            process = spawning.Process(launch, stack)
            self._output = spawning.open_logs(self._logs, start, process.account, self._attached)
            process.make_workspace()
            self._terminal = Terminal(start.terminal, self._output[0], self._poll) if start.terminal else None
            journal()
            try:
                terminal = self._terminal.hand_over(stack) if self._terminal else None
                self._tree = Tree(start, process.spawn(self._output, terminal, self._id), now)
            except spawning.SpawnError as error:
                return Result(start.key, now, Outcome(now, Reason.SPAWN, error.exit_code, error.detail))
            except OSError as error:
                return Result(start.key, now, Outcome(now, Reason.SPAWN, detail=error.strerror))
        return None

    def _close_output(self) -> list[int]:
        """Gives the size of each log."""
        if self._terminal:
            self._terminal.close()
        sizes = [os.lseek(fd, 0, os.SEEK_END) for fd in self._output]
        for fd in self._output:
            os.close(fd)
        self._terminal, self._output = None, []
        return sizes or [0, 0]

    def _finish(self, result: Result) -> None:
        if self._container:
            if result.outcome.exit_code == 128 + signal.SIGKILL and containers.ran_out_of_memory(
                *self._container
            ):
                result.outcome = replace(
                    result.outcome, reason=Reason.MEMORY, detail="its container ran out of memory"
                )
            containers.remove(*self._container)
        stdout_bytes, stderr_bytes = self._close_output()
        result.outcome = replace(result.outcome, stdout_bytes=stdout_bytes, stderr_bytes=stderr_bytes)
        self._unwritten.append(result)
        self._write_results()
        self._lineup.drop_if_late(clock.now())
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
            self._unsent.append(frame(message))

    def _flush(self) -> None:
        assert self._worker
        with suppress(OSError):
            self._worker.sendall(b"".join(self._unsent))
        self._unsent.clear()


def main() -> None:
    if attached := sys.argv[3:] == ["attached"]:
        os.set_inheritable(_LOGS_FD, False)
    # Whatever leaked in here would leak into every job.
    os.closerange(_LOGS_FD + attached, os.sysconf("SC_OPEN_MAX"))
    linux.become_subreaper()
    Keeper(Home(sys.argv[1]), sys.argv[2], attached).run()


if __name__ == "__main__":
    main()

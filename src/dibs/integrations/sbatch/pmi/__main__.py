"""Runs the PMI server of one node: `python -m dibs.integrations.sbatch.pmi STEP_FOLDER NODE SHELL...`.

SHELL is a command that calls the function of `common.sh` which its further arguments name. This program has
it start the node's tasks, and exits as that does. A queued job keeps the shell code of the release that
submitted it, so these arguments and the step's files may not change.
"""

import fcntl
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress

from dibs.integrations.sbatch.pmi.server import PmiServer, StepFailedError
from dibs.integrations.sbatch.pmi.step_folder import StepFolder

_LOWEST_FD = 20
"""The shell code uses the descriptors below this one."""
_SHORTEST_PAUSE_MS, _LONGEST_PAUSE_MS = 2, 100
_FOR_THE_TASKS = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class NodeServer:
    """Connects a `PmiServer` to the node's tasks and to the step's other nodes."""

    def __init__(self, folder: StepFolder, shell: list[str]) -> None:
        self._shell = shell
        self._folder, self._server = folder, PmiServer(folder.name, folder.nodes, folder.ranks)
        self._poll, self._job_is_ending, self._heard_at = select.epoll(), False, 0.0
        self._woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._poll.register(self._woken, select.EPOLLIN)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM, *_FOR_THE_TASKS):
            signal.signal(number, self._note_signal)
        self._sockets: dict[int, socket.socket] = {}
        theirs = [self._connect(rank) for rank in folder.ranks]
        self._pid = self._call("run_tasks", folder.step, *map(str, theirs))
        for fd in theirs:
            os.close(fd)
        self._status: int | None = None

    def _call(self, *words: str) -> int:
        ignored_by_python = signal.SIGPIPE, signal.SIGXFSZ
        return os.posix_spawn(self._shell[0], [*self._shell, *words], os.environ, setsigdef=ignored_by_python)

    def _connect(self, rank: int) -> int:
        self._sockets[rank], theirs = socket.socketpair()
        self._poll.register(self._sockets[rank], select.EPOLLIN)
        with theirs:
            return fcntl.fcntl(theirs, fcntl.F_DUPFD, _LOWEST_FD)

    def _note_signal(self, number: int, frame: object) -> None:
        self._job_is_ending |= number == signal.SIGTERM

    def run(self) -> int:
        try:
            while self._status is None:
                self._advance()
        except (StepFailedError, OSError) as error:
            # A job that is ending has a grace period, in which its other ranks may still save their work.
            if not self._job_is_ending:
                self._end_step(error)
                return self._wait() or 1
        return self._wait()

    def _advance(self) -> None:
        server, pause_ms = self._server, None
        if server.all_in_barrier:
            pause_ms = min(_SHORTEST_PAUSE_MS + 100 * (time.monotonic() - self._heard_at), _LONGEST_PAUSE_MS)
        # epoll lists the sockets in the order of their events, so the first task to end is the one blamed.
        ready = dict(self._poll.poll(pause_ms and pause_ms / 1000))
        ranks = {one.fileno(): rank for rank, one in self._sockets.items()}
        for rank in [ranks[fd] for fd in ready if fd in ranks]:
            self._receive(rank)
        if server.all_in_barrier and (values := self._folder.exchange(server.published)) is not None:
            server.release(values)
        for rank, reply in server.outbox:
            with suppress(ConnectionError, KeyError):
                self._sockets[rank].sendall(reply)
        server.outbox.clear()
        if ready.keys() == {self._woken}:
            os.read(self._woken, 4096)
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            self._status = status if pid else None
            for rank in list(self._sockets) if pid else ():  # A daemon that a task left holds its socket.
                self._leave(rank)

    def _receive(self, rank: int) -> None:
        data, self._heard_at = b"", time.monotonic()
        with suppress(ConnectionError):
            data = self._sockets[rank].recv(65536)
        if data:
            self._server.receive(rank, data)
        else:
            self._leave(rank)

    def _leave(self, rank: int) -> None:
        with self._sockets.pop(rank) as closed:
            self._poll.unregister(closed)
        self._server.leave(rank)
        self._folder.note_left(rank)

    def _end_step(self, error: Exception) -> None:
        with suppress(OSError):
            if not self._folder.has_failed():  # Otherwise this is only a consequence.
                print(f"srun: error: {error}", file=sys.stderr, flush=True)
                self._folder.note_failure(getattr(error, "status", None))
        os.waitpid(self._call("signal_tasks", "KILL", self._folder.step), 0)

    def _wait(self) -> int:
        code = os.waitstatus_to_exitcode(
            os.waitpid(self._pid, 0)[1] if self._status is None else self._status
        )
        return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(NodeServer(StepFolder(sys.argv[1], sys.argv[2]), sys.argv[3:]).run())

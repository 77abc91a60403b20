"""The keeper's end of the driver process, which `dibs.worker.keeper.pausing.driver_main` describes."""

import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import json

from dibs.system import clock
from dibs.worker.keeper.pausing.steps import PauseError, Steps

PATIENCE_MS = 30_000
"""How long a call may take, besides the time to copy memory."""
_SLOWEST_BYTES_PER_MS = 100_000
_POLL_MS = 10


class DriverProcess:
    """Starts the process when it is needed, and kills it if a call takes too long."""

    def __init__(self, on_started: Callable[[int], None]) -> None:
        """The process is a child, which the caller must reap. `on_started` gets its id."""
        self._on_started = on_started
        self._running: tuple[int, socket.socket] | None = None

    def call(self, method: str, argument: int | str, copied_bytes: int = 0) -> Steps[Any]:
        """Calls a method of the driver process, and returns its value. Raises PauseError."""
        patience_ms = PATIENCE_MS + copied_bytes // _SLOWEST_BYTES_PER_MS
        deadline, line = clock.steady() + patience_ms, b""
        try:
            self._running = self._running or self._start()
            connection = self._running[1]
            connection.sendall(json.encode([method, argument]) + b"\n")
            while not line.endswith(b"\n"):
                if clock.steady() > deadline:
                    self.close()
                    raise PauseError(
                        f"NVIDIA's driver gave no answer to `{method}` in {patience_ms // 1000} s"
                    )
                yield _POLL_MS
                with suppress(BlockingIOError):
                    if not (data := connection.recv(65536)):
                        raise ConnectionError(0, "the process that calls it has died")
                    line += data
        except OSError as error:
            self.close()
            raise PauseError(f"NVIDIA's driver cannot be asked to `{method}`: {error.strerror}") from None
        trouble, value = json.decode(line)
        if trouble:
            raise PauseError(trouble)
        return value

    def _start(self) -> tuple[int, socket.socket]:
        argv = [sys.executable, "-P", "-m", "dibs.worker.keeper.pausing.driver_main"]
        variables = {name: text for name, text in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
        ours, theirs = socket.socketpair()
        with theirs:
            actions = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), fd) for fd in (0, 1)]
            pid = os.posix_spawn(argv[0], argv, variables, file_actions=actions)
        self._on_started(pid)
        ours.setblocking(False)
        return pid, ours

    def close(self) -> None:
        """Kills the process, without waiting for it."""
        if self._running:
            (pid, connection), self._running = self._running, None
            with connection, suppress(ChildProcessError):
                os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # Its id may have been reused.
                os.kill(pid, signal.SIGKILL)

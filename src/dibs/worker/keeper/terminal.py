"""The pseudo-terminal of an interactive job. Its output goes to the job's log, which the client follows."""

import fcntl
import os
import select
import struct
import termios
from contextlib import ExitStack, suppress

from dibs.model.protocol.worker_messages import Keys
from dibs.worker.keeper.log_files import LogFiles

_MOST_TYPED_BYTES = 4 * 2**20
_READS_AT_A_TIME = 64


class Terminal:
    """The keeper's end of a pseudo-terminal, which passes keys in and output out."""

    def __init__(self, size: tuple[int, int], log: LogFiles, poll: select.poll) -> None:
        self._master: int | None
        self._master, self._device = os.openpty()
        self._log = log
        self._poll = poll
        self._typed = b""
        os.set_blocking(self._master, False)
        poll.register(self._master, select.POLLIN)
        self.type(Keys((0, 0, 0), size=size))

    def hand_over(self, stack: ExitStack) -> int:
        """Returns the job's end of the terminal, which stays open in the keeper until the stack closes."""
        stack.callback(os.close, self._device)
        return self._device

    def type(self, keys: Keys) -> None:
        if self._master is not None:
            if keys.size:
                fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("HHHH", *keys.size, 0, 0))
            self._typed = (self._typed + keys.data)[:_MOST_TYPED_BYTES]
            self._write(self._master)

    def _write(self, master: int) -> None:
        with suppress(OSError):
            self._typed = self._typed[os.write(master, self._typed) :] if self._typed else b""
        self._poll.register(master, select.POLLIN | select.POLLOUT * bool(self._typed))

    def relay(self) -> None:
        """Passes on waiting keys and output.

        While the log's disk is full nothing is read, so the job waits.
        """
        if self._master is not None:
            self._write(self._master)
            if self._log.error or not self._read(self._master):
                # Perhaps no process has the terminal open. It is not closed, because that would hang up a job
                # that has redirected its streams.
                self._poll.unregister(self._master)

    def _read(self, master: int) -> bool:
        for _ in range(_READS_AT_A_TIME):
            try:
                shown = os.read(master, 65536)
            except OSError as error:
                return isinstance(error, BlockingIOError)
            self._log.add(0, shown)
        return True

    def close(self) -> None:
        if (master := self._master) is not None:
            self._read(master)
            with suppress(KeyError):
                self._poll.unregister(master)
            os.close(master)
            self._master = None

"""The pipes from which a keeper reads a job's standard output and error, and to which it writes its input.

The job does not write to its log files directly. If it did, opening /dev/stderr would truncate one of them,
and a full disk would kill the job.
"""

import fcntl
import os
import select
from binascii import crc32
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from dibs.model.limits import INPUT_BLOCK_BYTES
from dibs.model.protocol.worker_messages import InputTaken, WriteInput
from dibs.model.records import AttemptKey
from dibs.model.text.timestamps import NEVER
from dibs.system import clock
from dibs.worker.users.accounts import Account

_READ_BYTES = 65536
_DEFER_MS = 10


class Pipes:
    """A pipe for each stream. The keeper holds both ends, so a job's exit wakes it once, not three times."""

    def __init__(self, poll: select.poll) -> None:
        # Unlike poll, epoll lists the pipes in the order in which they were written to.
        self._epoll = select.epoll()
        self.fd = self._epoll.fileno()
        self._poll = poll
        self._streams: dict[int, int] = {}
        self._ends: list[int] = []
        self._watched = self.fd
        self.deferred_until = NEVER
        poll.register(self.fd, select.POLLIN)

    def open(self, account: Account | None) -> list[int]:
        """Makes new pipes, which no process of an earlier job can hold, and returns the job's ends."""
        self.close()
        for stream in range(2):
            ours, theirs = os.pipe()
            self._streams[ours] = stream
            self._ends.append(theirs)
            os.set_blocking(ours, False)
            self._epoll.register(ours, select.EPOLLIN)
            if account:
                os.fchown(theirs, account.uid, -1)  # Otherwise the job could not open /dev/stdout.
        return self._ends

    def defer_stdout(self) -> None:
        """Lets only stderr wake the keeper for a moment, which is enough to keep the two streams in order.

        A short command that prints a line then wakes the keeper only once, as it exits.
        """
        self._watch(list(self._streams)[1])
        self.deferred_until = clock.steady() + _DEFER_MS

    def pause(self, paused: bool) -> None:
        """Pauses or resumes the pipes. While they are paused, output does not wake the keeper."""
        self._watch(self.fd, 0 if paused else select.POLLIN)

    def _watch(self, fd: int, events: int = select.POLLIN) -> None:
        self._poll.unregister(self._watched)
        self._poll.register(fd, events)
        self._watched, self.deferred_until = fd, NEVER

    def are_readable(self, ready: dict[int, int]) -> bool:
        readable = self._watched in ready
        if self._watched != self.fd and (readable or clock.steady() >= self.deferred_until):
            self._watch(self.fd)
        return readable

    def read(self, everything: bool = False) -> Iterator[tuple[int, bytes]]:
        """Yields each stream's number and output: one block, or with `everything` all that its pipe holds."""
        for pipe, _ in self._epoll.poll(0, 2):
            try:
                most = fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ) if everything else _READ_BYTES
                yield self._streams[pipe], os.read(pipe, most)
            except BlockingIOError:
                continue

    def close(self) -> None:
        if not self._ends:
            return
        if self._watched != self.fd:
            self._watch(self.fd)
        for fd in (*self._streams, *self._ends):
            os.close(fd)
        self._streams, self._ends = {}, []


class InputPipe:
    """A job's standard input. The keeper counts what it has taken, so a block that comes twice counts once.

    It holds under two blocks. While the job does not read them, its answer waits, and so does the client.
    """

    def __init__(self, key: AttemptKey, account: Account | None, poll: select.poll, stack: ExitStack) -> None:
        """The job's end stays open in the keeper until the stack closes."""
        self.theirs, ours = os.pipe()
        stack.callback(os.close, self.theirs)
        self._ours: int | None = ours
        os.set_blocking(ours, False)
        if account:
            os.fchown(self.theirs, account.uid, -1)  # Otherwise the job could not open /dev/stdin.
        self._poll = poll
        self._held = bytearray()
        self._taken = InputTaken(key, 0, 0)
        self._owes_answer = False

    def take(self, block: WriteInput) -> None:
        taken, self._owes_answer = self._taken, True
        known = taken.taken - block.offset
        if 0 <= known <= len(block.data) and not taken.closed and len(self._held) < INPUT_BLOCK_BYTES:
            self._held += (new := block.data[known:])
            self._taken = InputTaken(taken.key, taken.taken + len(new), crc32(new, taken.crc32), block.end)

    def relay(self) -> InputTaken | None:
        """Writes what the job has space for. Returns the answer to the last block, once that is due."""
        if self._ours is not None:
            try:
                with suppress(BlockingIOError):
                    while self._held:
                        del self._held[: os.write(self._ours, self._held)]
                if self._held:
                    self._poll.register(self._ours, select.POLLOUT)
                elif self._taken.closed:
                    self.close()
                else:
                    self._stop_polling(self._ours)
            except BrokenPipeError:
                self.close()
        if self._owes_answer and (self._taken.closed or len(self._held) < INPUT_BLOCK_BYTES):
            self._owes_answer = False
            return self._taken
        return None

    def _stop_polling(self, fd: int) -> None:
        with suppress(KeyError):
            self._poll.unregister(fd)

    def close(self) -> None:
        if self._ours is not None:
            self._stop_polling(self._ours)
            os.close(self._ours)
            self._ours, self._taken.closed = None, True
            self._held.clear()

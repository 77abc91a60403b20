"""Connects this terminal to a job's, for `dibs shell`, `dibs run --tty` and `dibs attach`."""

from __future__ import annotations

import os
import select
import signal
import sys
import termios
import threading
import time
import tty
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from dibs.cli.commands.jobs.logs import copy_output
from dibs.cli.render import output
from dibs.client import options
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.model.errors import DibsError

if TYPE_CHECKING:
    from dibs.client.http.answers import LogChunkJson

_ESCAPE, _DETACH, _ESCAPE_S = b"\x1d", b"d", 1.5
"""Ctrl-] and then d detaches. A Ctrl-] that no d follows in this time goes to the job."""
_RETRY_S = _PROMPT_S = 0.3
_REPLAYED_BYTES, _MOST_UNSENT_BYTES = 64 * 1024, 32 * 1024
_RESET = b"\x1b[?1047l\x1b[?25h\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?2004l\x1b[0m\r\n"
"""Undoes what the job may have left set: a second screen, a hidden cursor, mouse and paste modes, colours."""


class _Detached(BaseException):
    pass


class TerminalRelay:
    """Shows a job's terminal and sends it keys, until the job ends or the user detaches."""

    def __init__(
        self, connection: Connection, job_id: str, lease: str | None = None, kept: bool = False
    ) -> None:
        """`lease` was taken for this job alone. A job that is `kept` already outlives this process."""
        self._connection, self._job_id, self._lease, self._kept = connection, job_id, lease, kept
        self._relaying = False

    def run(self, replay: bool = False) -> bool:
        """Returns True if the user has detached. With `replay`, it begins at the last screenful."""
        updates = self._connection.follow(requests.watch([self._job_id]))
        # Until the job runs, this terminal stays as it is, so that Ctrl-C still ends the wait.
        any(update["state"] not in ("waiting", "queued", "preparing") for update in updates)
        signal.signal(signal.SIGUSR1, self._leave)
        with ExitStack() as stack:
            if os.isatty(0):
                stack.callback(_restore, termios.tcgetattr(0))
                tty.setraw(0, termios.TCSANOW)
            resized, wake = os.pipe()
            signal.signal(signal.SIGWINCH, lambda *_: os.write(wake, b"."))
            # Keys are forwarded only after a moment, because those sent to a worker that declines would be
            # lost.
            forwarder = threading.Thread(target=self._forward_keys, args=(resized, replay), daemon=True)
            timer = threading.Timer(0 if replay else _PROMPT_S, forwarder.start)
            try:
                self._relaying = True
                timer.start()
                copy_output(self._chunks(replay))
                self._relaying = False
                return False
            except _Detached:
                if sys.stdout.isatty():
                    output.write_bytes(sys.stdout, _RESET)
                return True
            finally:
                self._relaying = False
                timer.cancel()

    def _chunks(self, replay: bool) -> Iterator[LogChunkJson]:
        cursors: dict[str, str] = {}
        request = requests.logs(self._job_id, "stdout", follow=True, attempt=1)
        if replay:
            tail = {"tail_lines": options.terminal_size()[0], "tail_bytes": _REPLAYED_BYTES}
            request = requests.output([self._job_id], {"follow": True, "after": cursors, **tail})
        for chunk in self._connection.follow(request):
            cursors[chunk["task"]] = chunk["cursor"]
            yield chunk

    def _leave(self, *_: object) -> None:
        if self._relaying:
            self._relaying = False
            raise _Detached

    def _forward_keys(self, resized: int, redraw: bool) -> None:
        at_terminal = os.isatty(0)
        if redraw and at_terminal:
            # A program that fills the screen draws it again when the size changes.
            rows, columns = options.terminal_size()
            self._send(b"", (rows, columns + 1))
            time.sleep(_PROMPT_S)
        unsent, must_send, input_ended = b"", redraw and at_terminal, False
        while self._relaying:
            sources = [resized] if input_ended or len(unsent) > _MOST_UNSENT_BYTES else [resized, 0]
            readable = select.select(sources, [], [], _RETRY_S if must_send or input_ended else None)[0]
            if resized in readable:
                os.read(resized, 64)
            typed = _read_keys(at_terminal) if 0 in readable else b""
            input_ended |= 0 in readable and not typed
            typed, detaching, _ = typed.partition(_ESCAPE + _DETACH) if at_terminal else (typed, b"", b"")
            unsent += typed
            if input_ended and not (unsent or self._kept):
                # Ctrl-D is sent repeatedly, since one can be lost while a shell sets up its terminal.
                unsent = b"\x04"
            must_send |= bool(unsent) or resized in readable
            if must_send and self._send(unsent, options.terminal_size()):
                unsent, must_send = b"", False
            # The input also ends when a connection drops, which must not end a job that is kept.
            if (detaching or (input_ended and self._kept and not unsent)) and self._keep():
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)
                return

    def _send(self, typed: bytes, size: tuple[int, int]) -> bool:
        """Returns False if the keys should be sent again. Keys that may have arrived are not."""
        with suppress(DibsError):
            return bool(self._connection.call(requests.type_keys(self._job_id, typed, size))["count"])
        return True

    def _keep(self) -> bool:
        """Has the job go on without this process. Returns False if it cannot, or has ended."""
        request = requests.detach(self._job_id, self._lease)
        try:
            return self._kept or bool(self._connection.call(request)["count"])
        except DibsError as error:
            output.note(f"dibs: cannot detach: {error.message}")
            return False


def note_detached(job_id: str) -> None:
    with suppress(OSError):
        output.note(f"dibs: job {job_id} goes on; dibs attach {job_id} returns to it")


def _restore(settings: list[Any]) -> None:
    with suppress(termios.error):  # The terminal may have gone.
        termios.tcsetattr(0, termios.TCSADRAIN, settings)


def _read_keys(at_terminal: bool) -> bytes:
    """Returns what was typed, which is nothing only at the end of the input."""
    with suppress(OSError):
        typed = os.read(0, 4096)
        if at_terminal and typed.endswith(_ESCAPE) and select.select([0], [], [], _ESCAPE_S)[0]:
            typed += os.read(0, 4096)
        return typed
    return b""

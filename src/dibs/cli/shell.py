"""`dibs shell`."""

import fcntl
import os
import select
import signal
import socket
import struct
import sys
import termios
import threading
import tty
from contextlib import ExitStack, suppress
from typing import Any

import click

from dibs.cli import output, phrases
from dibs.cli.common import connect, given, needs_options
from dibs.cli.submitting import exit_status
from dibs.client import calls, handles
from dibs.client.connection import Connection
from dibs.client.sync import Job, Lease
from dibs.link import unix
from dibs.model import keystrokes
from dibs.model.errors import BusyError, DibsError

_TTL = "10s"
"""A client that dies holds its room for no longer than this."""
_PLAIN_SIZE = struct.pack("HHHH", 24, 80, 0, 0)


@click.command(context_settings={"allow_interspersed_args": False})
@needs_options
@click.option("--booking", metavar="ID", help="Open it inside this booking, with all its room by default.")
@click.argument("command", nargs=-1)
def shell(booking: str | None, command: tuple[str, ...], **options: Any) -> int:
    """Open a terminal in a lease, which is held until the shell closes.

    If there is no room, it waits its turn. The status is the shell's, or 125 if dibs itself fails.

    \b
    Examples:
      dibs shell --gpu 1
      dibs shell --booking 12 -- ipython
    """
    connection, needs = connect(), given(options)
    with ExitStack() as stack:
        if booking:
            claim = connection.call(calls.claim("bookings", booking))
            if claim["state"] == "confirmed":
                output.note(f"dibs: waiting until {phrases.local_time(claim['start'])}")
        else:
            claim = _lease(connection, needs, stack).info
            output.note(
                f"dibs: lease {claim['id']} has {phrases.granted(claim)} on {claim['worker']}, "
                f"until {phrases.local_time(claim['must_end_at'])} at the latest"
            )
        path = os.path.join(connection.home.path, f"shell-{os.getpid()}.sock")
        listener = stack.enter_context(unix.listen(path))
        stack.callback(os.unlink, path)
        inside = {"booking": booking} if booking else {"lease": claim["id"]}
        program = [*command] or [os.environ.get("SHELL") or "/bin/sh"]
        argv = [sys.executable, "-P", "-m", "dibs.worker.terminal", path, *program]
        job_options = (needs if booking and needs else _all_of(claim["granted"])) | inside
        job_options |= {"name": "shell", "lost_retries": 0, "grace": "2s"}
        job = Job(connection, connection.call(handles.submit(argv, job_options)))
        stack.callback(job.cancel)
        if terminal := _accept(listener, job):
            with terminal:
                _relay(terminal)
        if job.wait().state != "succeeded" and job.reason != "exit":
            output.note(f"dibs: {phrases.ending(job.info)}")
        return exit_status(job.info)


def _lease(connection: Connection, needs: dict[str, Any], stack: ExitStack) -> Lease:
    options = needs | {"ttl": _TTL, "name": "shell"}
    try:
        return stack.enter_context(Lease(connection, handles.take_lease(options)))
    except BusyError as busy:
        output.note(f"dibs: waiting, as {busy.message}")
    return stack.enter_context(Lease(connection, handles.take_lease(options | {"wait": True})))


def _all_of(granted: dict[str, float]) -> dict[str, Any]:
    named = {name: amount for name, amount in granted.items() if amount}
    needs: dict[str, Any] = {name: named.pop(name) for name in ("cpu", "gpu") if name in named}
    needs |= {name: f"{named.pop(name)}B" for name in ("mem", "disk") if name in named}
    return needs | {"resource": named}


def _accept(listener: socket.socket, job: Job) -> socket.socket | None:
    """The connection from the job, or None if the job ends without making one."""
    ended, tell = os.pipe()

    def watch() -> None:
        with suppress(DibsError):
            job.wait()
        os.close(tell)

    threading.Thread(target=watch, daemon=True).start()
    connected = listener.fileno() in select.select([listener.fileno(), ended], [], [])[0]
    return listener.accept()[0] if connected else None


def _size() -> bytes:
    with suppress(OSError):
        return keystrokes.pack(keystrokes.RESIZE, fcntl.ioctl(0, termios.TIOCGWINSZ, _PLAIN_SIZE))
    return keystrokes.pack(keystrokes.RESIZE, _PLAIN_SIZE)


def _relay(terminal: socket.socket) -> None:
    with ExitStack() as stack:
        if os.isatty(0):
            stack.callback(termios.tcsetattr, 0, termios.TCSADRAIN, termios.tcgetattr(0))
            tty.setraw(0, termios.TCSANOW)
        resized, wake = os.pipe()
        signal.signal(signal.SIGWINCH, lambda *_: os.write(wake, b"."))
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        sources: list[Any] = [terminal, resized, 0]
        with suppress(ConnectionError):
            terminal.sendall(_size())
            while readable := select.select(sources, [], [])[0]:
                if terminal in readable:
                    if not (shown := terminal.recv(65536)):
                        return
                    output.write_bytes(sys.stdout, shown)
                elif resized in readable:
                    os.read(resized, 64)
                    terminal.sendall(_size())
                else:
                    if not (keys := os.read(0, 4096)):
                        sources.remove(0)
                    terminal.sendall(keystrokes.pack(keystrokes.KEYS, keys or b"\x04"))

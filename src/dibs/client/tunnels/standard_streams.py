"""Connects this process's standard streams to a command inside a job, for `dibs exec` and `srun`."""

import asyncio
import os
import select
import signal
import termios
import threading
import time
import tty
from contextlib import ExitStack, suppress
from typing import Any

from dibs.client import options
from dibs.client.http.connection import Connection
from dibs.client.http.requests import Json
from dibs.client.tunnels.tunnel import Tunnel, open_tunnel
from dibs.model.protocol.tunnel_frames import BLOCK_BYTES, FrameKind

_END_AGAIN_S = 0.3


def run_command(connection: Connection, job_id: str, request: Json, terminal: bool) -> int:
    """Runs the command of a tunnel's `request`, perhaps on a terminal, and returns its exit status."""
    if terminal:
        request = request | {"terminal": options.terminal_size(), "term": os.environ.get("TERM", "")}
    return asyncio.run(_run(connection, job_id, request, signal.getsignal(signal.SIGINT)))


async def _run(connection: Connection, job_id: str, request: Json, on_interrupt: Any) -> int:
    loop = asyncio.get_running_loop()
    with await open_tunnel(connection, job_id, request) as tunnel, ExitStack() as stack:
        if "terminal" in request and os.isatty(0):
            stack.callback(termios.tcsetattr, 0, termios.TCSADRAIN, termios.tcgetattr(0))
            tty.setraw(0, termios.TCSANOW)
            loop.add_signal_handler(signal.SIGWINCH, lambda: tunnel.resize(*options.terminal_size()))
            tunnel.resize(*options.terminal_size())
        threading.Thread(target=_send_input, args=(tunnel, loop), daemon=True).start()
        signal.signal(signal.SIGINT, on_interrupt)  # asyncio's own cannot interrupt a write.
        async for kind, data in tunnel.output():
            write_all(2 if kind == FrameKind.STDERR else 1, data)
        return tunnel.exit_status or 0


def write_all(fd: int, data: bytes) -> None:
    left = memoryview(data)
    while left:
        try:
            left = left[os.write(fd, left) :]
        except BlockingIOError:
            select.select([], [fd], [])


def _send_input(tunnel: Tunnel, loop: asyncio.AbstractEventLoop) -> None:
    """Runs in a thread, since an event loop can neither wait for a file nor share a terminal."""
    # In the background of a shell, reading the terminal then fails, and does not stop the command.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
    sent, sending = threading.Semaphore(0), set[asyncio.Task[None]]()

    def send(data: bytes) -> None:
        sending.add(task := loop.create_task(tunnel.send(data)))
        task.add_done_callback(sending.discard)
        task.add_done_callback(lambda _: sent.release())

    with suppress(RuntimeError):  # The loop has closed.
        with suppress(OSError):
            while select.select([0], [], []) and (data := os.read(0, BLOCK_BYTES)):
                loop.call_soon_threadsafe(send, data)
                sent.acquire()
        while True:  # On a terminal this types Ctrl-D, which can be lost while a shell starts.
            loop.call_soon_threadsafe(tunnel.end_input)
            time.sleep(_END_AGAIN_S)

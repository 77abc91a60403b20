"""The commands that get inside a running job or lease: `dibs exec` and `dibs forward`."""

import asyncio
import os
import re
import select
import signal
import termios
import threading
import time
import tty
from contextlib import AsyncExitStack, ExitStack, suppress

import click

from dibs.cli.common import connect, id_argument
from dibs.cli.render import output
from dibs.client import options
from dibs.client.http.connection import Connection
from dibs.client.http.requests import Json
from dibs.client.tunnels.ports import LOOPBACK, PortForward
from dibs.client.tunnels.tunnel import Tunnel, open_tunnel
from dibs.model.errors import InvalidError
from dibs.model.protocol.tunnel_frames import BLOCK_BYTES, FrameKind
from dibs.model.text.escaping import quote_short

_END_AGAIN_S = 0.3


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.option(
    "--tty/--no-tty",
    "terminal",
    default=None,
    help="Run the command on a terminal.  [default: if the input and both outputs are one]",
)
@id_argument()
@click.argument("command", nargs=-1)
def exec(terminal: bool | None, job_id: str, command: tuple[str, ...]) -> int:
    """Run a shell or a command inside a running job or lease.

    The command has the job's folder, environment, GPUs, limits and account, and is killed when the job ends.
    The exit status is the command's, or 125 if dibs itself fails. Options go before ID.

    \b
    Examples:
      dibs exec 12
      dibs exec 12.3 -- nvidia-smi
      dibs exec 12 -- tar c results > results.tar
    """
    if command[:1] == ("--",):
        command = command[1:]
    elif command and command[0].startswith("-"):
        raise InvalidError(f"{quote_short(command[0])} comes after the id", "put options before the id")
    request: Json = {
        "action": "exec" if command else "shell",
        "command": options.command_words(command, False),
    }
    if terminal or (terminal is None and all(map(os.isatty, range(3)))):
        request |= {"terminal": options.terminal_size(), "term": os.environ.get("TERM", "")}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return asyncio.run(_run(connect(), job_id, request))


async def _run(connection: Connection, job_id: str, request: Json) -> int:
    loop = asyncio.get_running_loop()
    with await open_tunnel(connection, job_id, request) as tunnel, ExitStack() as stack:
        if "terminal" in request and os.isatty(0):
            stack.callback(termios.tcsetattr, 0, termios.TCSADRAIN, termios.tcgetattr(0))
            tty.setraw(0, termios.TCSANOW)
            loop.add_signal_handler(signal.SIGWINCH, lambda: tunnel.resize(*options.terminal_size()))
            tunnel.resize(*options.terminal_size())
        threading.Thread(target=_send_input, args=(tunnel, loop), daemon=True).start()
        signal.signal(signal.SIGINT, signal.default_int_handler)  # asyncio's own cannot interrupt a write.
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


def _parse_ports(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(?:([0-9]{1,9}):)?([0-9]{1,9})", text)):
        raise InvalidError(f"{quote_short(text)} is not LOCAL:REMOTE", "write two ports, as in 8888:8888")
    return int(match[1] or match[2]), int(match[2])


@click.command()
@id_argument()
@click.argument("ports", metavar="LOCAL:REMOTE...", nargs=-1, required=True)
def forward(job_id: str, ports: tuple[str, ...]) -> None:
    """Carry a port on this machine to a port inside a running job.

    The command listens on 127.0.0.1 only, and runs until you interrupt it or the job ends. A LOCAL of 0
    stands for any free port, and one number stands for both ports. ID may also be a lease.

    \b
    Examples:
      dibs forward 12 8888:8888
      dibs forward 12 0:6006 8888
    """
    pairs = [_parse_ports(text) for text in ports]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    asyncio.run(_forward(connect(), job_id, pairs))


async def _forward(connection: Connection, job_id: str, pairs: list[tuple[int, int]]) -> None:
    forwards = [
        PortForward(connection, job_id, remote, local, lambda text: output.note(f"dibs: {text}"))
        for local, remote in pairs
    ]
    async with AsyncExitStack() as stack:
        for one in forwards:
            await stack.enter_async_context(one)
        for one, (_, remote) in zip(forwards, pairs, strict=True):
            click.echo(f"{LOOPBACK}:{one.port} leads to port {remote} of job {one.task}")
        await forwards[0].job_ended()
    output.note(f"dibs: job {forwards[0].task} has ended")

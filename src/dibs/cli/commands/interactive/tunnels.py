"""The commands that get inside a running job or lease: `dibs exec` and `dibs forward`."""

import asyncio
import os
import re
import signal
from contextlib import AsyncExitStack

import click

from dibs.cli.common import connect, id_argument
from dibs.cli.render import output
from dibs.client import options
from dibs.client.http.connection import Connection
from dibs.client.http.requests import Json
from dibs.client.tunnels.ports import LOOPBACK, PortForward
from dibs.client.tunnels.standard_streams import run_command
from dibs.model.errors import InvalidError
from dibs.model.text.escaping import quote_short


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
    if terminal is None:
        terminal = all(map(os.isatty, range(3)))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return run_command(connect(), job_id, request, terminal)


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

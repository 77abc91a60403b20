"""Opens the worker's part of a tunnel: it dials the server, and copies bytes to and from the keeper."""

import asyncio
import socket
from contextlib import ExitStack, suppress

from dibs.client.http.connection import Connection
from dibs.client.tunnels.dial import Streams, dial
from dibs.model.errors import DibsError, InvalidError
from dibs.model.protocol.packets import ATTEMPT_ENDED, OpenTunnel
from dibs.model.protocol.tunnel_frames import BLOCK_BYTES
from dibs.system import background
from dibs.worker.pool.pool import Pool
from dibs.worker.process.state import WorkerStateMachine

_PAUSE_S, _PAUSES = 0.05, 40


async def open_tunnel(
    connection: Connection, pool: Pool, state: WorkerStateMachine, order: OpenTunnel
) -> str | None:
    """Returns the reason why the tunnel cannot be opened, if there is one."""
    try:
        with ExitStack() as stack:
            ours, theirs = socket.socketpair()
            stack.enter_context(ours)
            with theirs:
                for _ in range(_PAUSES):
                    if order.key not in state.running:
                        return ATTEMPT_ENDED
                    if pool.enter(order.key, theirs):
                        break
                    await asyncio.sleep(_PAUSE_S)
                else:
                    return "it is still starting, or its outputs are being stored"
            server = await dial(connection, order.ticket)
            stack.callback(server[1].transport.abort)
            job = await asyncio.open_unix_connection(sock=ours, limit=BLOCK_BYTES)
            stack.pop_all()
    except InvalidError as error:
        return error.message
    except (DibsError, OSError) as error:
        return f"its worker cannot open the tunnel: {error}"
    background.start("relaying a tunnel", _relay(server, job))
    return None


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while (data := await reader.read(BLOCK_BYTES)) and not writer.is_closing():
            writer.write(data)
            await writer.drain()
    writer.close()


async def _relay(server: Streams, job: Streams) -> None:
    to_job = asyncio.create_task(_copy(server[0], job[1]))
    try:
        await _copy(job[0], server[1])
    finally:
        to_job.cancel()
        job[1].transport.abort()

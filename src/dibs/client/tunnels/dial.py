"""Connects to the server, and has the connection upgraded to one end of a tunnel. Workers use this too."""

import asyncio
import socket

from dibs.client.http.connection import Connection
from dibs.client.http.leader_discovery import Remote, trusting
from dibs.model import limits
from dibs.model.access.tokens import split_address
from dibs.model.errors import UnreachableError
from dibs.model.protocol.tunnel_frames import BLOCK_BYTES, PATH, UPGRADE

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 9}


def set_keepalive(transport: asyncio.BaseTransport) -> None:
    """Ends a tunnel after two minutes of silence from a machine, and keeps routers from dropping it."""
    if (sock := transport.get_extra_info("socket")).family != socket.AF_UNIX:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            if hasattr(socket, option):  # A laptop with macOS lacks the first.
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


async def _connect(connection: Connection) -> Streams:
    if isinstance(remote := connection.remote, Remote):
        host, port = split_address(await asyncio.to_thread(remote.leader))
        return await asyncio.open_connection(
            host, port, ssl=trusting(remote.certificate()), limit=BLOCK_BYTES
        )
    sock = await asyncio.to_thread(connection.new_socket)
    return await asyncio.open_unix_connection(sock=sock, limit=BLOCK_BYTES)


async def dial(connection: Connection, ticket: str) -> Streams:
    headers = f"host: dibs\r\nconnection: upgrade\r\nupgrade: {UPGRADE}\r\ndibs-ticket: {ticket}"
    try:
        async with asyncio.timeout(limits.TUNNEL_TICKET_S):
            reader, writer = await _connect(connection)
            try:
                set_keepalive(writer.transport)
                writer.write(f"GET {PATH} HTTP/1.1\r\n{headers}\r\n\r\n".encode())
                if not (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 101 "):
                    raise UnreachableError("the server has dropped the tunnel", "try again")
            except BaseException:
                writer.transport.abort()
                raise
    except (OSError, EOFError, asyncio.LimitOverrunError):
        raise UnreachableError("the server stopped answering") from None
    return reader, writer

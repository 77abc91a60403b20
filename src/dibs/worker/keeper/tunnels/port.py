"""Connects a tunnel to a TCP port, from the job's account and the job's network."""

import os
import select
import socket
import threading
from contextlib import suppress

from dibs.model.errors import DibsError
from dibs.model.protocol.tunnel_frames import BLOCK_BYTES, FrameKind, TunnelRequest
from dibs.model.text.escaping import printable
from dibs.worker.containers import engines
from dibs.worker.keeper.protocol import Launch
from dibs.worker.keeper.tunnels.guest_process import running_container
from dibs.worker.keeper.tunnels.stream import FrameStream
from dibs.worker.machine import linux
from dibs.worker.users import accounts

_CONNECT_S = 20
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def _connect(launch: Launch, keeper_id: str, host: str, port: int) -> socket.socket:
    # The account is looked up first, as a container's network may not reach the directory service.
    account = accounts.named(launch.account) if launch.account else None
    if launch.account and not account:
        raise DibsError(f"there is no account {launch.account} on its worker")
    if launch.engine and not engines.is_apptainer(launch.engine):
        pid, address = running_container(launch, keeper_id)
        try:
            linux.join_network(pid)
        except OSError:
            # Docker's containers belong to root, so other accounts can reach them only from outside.
            host = address if address and host in _LOOPBACK else host
    host = host.encode("idna").decode()  # This loads the codec, which the account may be unable to read.
    if account:
        accounts.become(account)
    return socket.create_connection((host, port), _CONNECT_S)


def carry(stream: FrameStream, launch: Launch, keeper_id: str, request: TunnelRequest) -> None:
    """Copies in both directions, and returns once the client has gone."""
    try:
        connection = _connect(launch, keeper_id, request.host, request.port)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise DibsError(
            f"cannot connect to port {request.port} of {printable(request.host)}: {cause}"
        ) from None
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    stream.send(FrameKind.OPENED)
    threading.Thread(target=_copy_output, args=(connection, stream), daemon=True).start()
    for kind, body in stream.frames():
        if kind == FrameKind.DATA:
            stream.write_input(connection.fileno(), body)
        elif kind == FrameKind.EOF:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_WR)


def _copy_output(connection: socket.socket, stream: FrameStream) -> None:
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    with suppress(OSError):
        while poll.poll() and (data := os.read(connection.fileno(), BLOCK_BYTES)):
            stream.send(FrameKind.DATA, data)
        stream.send(FrameKind.EOF)
        poll.modify(connection, 0)  # A hang-up is still reported, once nothing more can be written either.
        poll.poll()
    stream.send(FrameKind.EXIT, b"\0")

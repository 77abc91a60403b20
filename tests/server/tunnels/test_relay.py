"""The relay leaves the event loop to other requests, and holds little for a peer that does not read."""

import asyncio
import socket

import uvloop

from dibs.server.tunnels.relay import TunnelRelay


async def joined(relay):
    """Returns a tunnel that has begun, with the client's and the worker's sockets."""
    loop, tunnel, far_ends = asyncio.get_running_loop(), relay.reserve("ada", b"request", lambda: True), []
    for end in (tunnel.worker, tunnel.client):
        near, far = socket.socketpair()
        far.setblocking(False)
        transport, _ = await loop.create_unix_connection(asyncio.Protocol, sock=near)
        relay.attach(end.ticket, transport)
        await loop.sock_recv(far, 1000)
        far_ends.append(far)
    worker, client = far_ends
    await loop.sock_sendall(worker, b"hello")
    assert await loop.sock_recv(client, 100) == b"hello" and await loop.sock_recv(worker, 100) == b"request"
    return tunnel, client, worker


def test_a_connection_is_read_once_a_turn_and_only_while_the_other_keeps_up():
    async def scenario():
        loop, relay, data = asyncio.get_running_loop(), TunnelRelay(), bytes(range(256)) * 2**15
        tunnel, client, worker = await joined(relay)
        with client, worker:
            tunnel.worker.data_received(b"x")
            assert not tunnel.worker.transport.is_reading()
            await asyncio.sleep(0)
            assert tunnel.worker.transport.is_reading() and await loop.sock_recv(client, 1) == b"x"

            sending = asyncio.create_task(loop.sock_sendall(worker, data))
            for _ in range(1000):
                await asyncio.sleep(0)
            assert not sending.done() and tunnel.client.transport.get_write_buffer_size() < 2**20
            received = bytearray()
            while len(received) < len(data):
                received += await loop.sock_recv(client, 2**20)
            assert received == data
            relay.close()

    uvloop.run(scenario())

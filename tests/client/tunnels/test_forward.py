"""`dibs forward`, and `forward` in the Python clients."""

import asyncio
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from dibs import AsyncClient, InvalidError
from tests.support.live_site import kill, until
from tests.support.tunnels import SHOUTER, ask, free_port, is_listening


def shouter(site):
    job = site.client.submit([sys.executable, "-c", SHOUTER])
    return job, int(until(job.logs))


def forwarded_port(command):
    return int(command.stdout.readline().split()[0].removeprefix(b"127.0.0.1:"))


def test_the_command_listens_on_loopback_carries_half_closed_connections_and_ends_with_the_job(shared):
    job, port = shouter(shared)
    command = shared.spawn("forward", job.id, f"0:{port}", f"0:{(unused := free_port())}")
    local, nowhere = forwarded_port(command), forwarded_port(command)
    listening = [one.laddr for one in psutil.Process(command.pid).net_connections() if one.status == "LISTEN"]
    assert sorted(listening) == sorted([("127.0.0.1", local), ("127.0.0.1", nowhere)])
    messages = [os.urandom(size) for size in (0, 1, 2**16, 5 * 2**20)]
    with ThreadPoolExecutor() as threads:
        assert list(threads.map(ask, [local] * 4, messages)) == [one.upper() for one in messages]
    assert ask(nowhere, b"") == b""
    assert f"cannot connect to port {unused} of localhost".encode() in command.stderr.readline()
    job.cancel()
    assert command.wait(60) == 0 and command.stderr.read() == f"dibs: job {job.id} has ended\n".encode()


def test_both_clients_forward_for_the_length_of_a_block(shared):
    job, port = shouter(shared)
    with job.forward(port) as forward:
        assert ask(forward.port, b"hello") == b"HELLO"
        with pytest.raises(InvalidError, match="already in use"), job.forward(port, local=forward.port):
            pass
    assert not is_listening(forward.port)
    for wrong in (0, 65_536, "80", True):
        with pytest.raises(InvalidError, match="is not a port"):
            job.forward(wrong)

    async def from_asyncio():
        async with AsyncClient(shared.home) as client, (await client.job(job.id)).forward(port) as forward:
            return await asyncio.to_thread(ask, forward.port, b"again")

    assert asyncio.run(from_asyncio()) == b"AGAIN"


@pytest.mark.soak
def test_the_command_outlasts_a_crash_of_the_server_and_its_worker(site):
    job, port = shouter(site)
    command = site.spawn("forward", job.id, f"0:{port}")
    local = forwarded_port(command)
    kill(site.server_pid)
    site.start("--cpu", "2")
    assert ask(local, b"still") == b"STILL"
    job.cancel()
    assert command.wait(60) == 0 and b"has ended" in command.stderr.read()

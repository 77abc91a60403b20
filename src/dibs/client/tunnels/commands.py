"""Runs a command inside a job for the Python clients."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from subprocess import CompletedProcess
from typing import Any, TypeVar

from dibs.client import handles, options
from dibs.client.http.connection import Connection
from dibs.client.tunnels.tunnel import Tunnel, open_tunnel
from dibs.model.errors import InvalidError, WaitTimeoutError
from dibs.model.protocol.tunnel_frames import FrameKind
from dibs.model.text.units import format_duration

T = TypeVar("T")


async def _feed(tunnel: Tunnel, data: bytes) -> None:
    await tunnel.send(data)
    tunnel.end_input()


async def run(
    connection: Connection,
    id: str,
    command: options.Command,
    shell: bool,
    input: bytes | str,
    timeout: handles.Timeout,
) -> "CompletedProcess[bytes]":
    if not isinstance(input, bytes | str):
        raise InvalidError("input: give bytes or text")
    words, timeout_s = options.command_words(command, shell), handles.seconds(timeout)
    request = {"action": "exec", "command": ["/bin/sh", "-c", " ".join(words)] if shell else words}
    blocks: dict[int, list[bytes]] = {FrameKind.DATA: [], FrameKind.STDERR: [], FrameKind.EOF: []}
    try:
        async with asyncio.timeout(timeout_s):
            with await open_tunnel(connection, id, request) as tunnel:
                feeding = asyncio.create_task(
                    _feed(tunnel, input.encode() if isinstance(input, str) else input)
                )
                try:
                    async for kind, data in tunnel.output():
                        blocks[kind].append(data)
                finally:
                    feeding.cancel()
    except TimeoutError:
        waited = format_duration(1000 * (timeout_s or 0))
        raise WaitTimeoutError(f"timed out after waiting {waited}", "the command was sent SIGHUP") from None
    stdout, stderr = b"".join(blocks[FrameKind.DATA]), b"".join(blocks[FrameKind.STDERR])
    return CompletedProcess(words, tunnel.exit_status or 0, stdout, stderr)


def blocking(work: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine to its end, also where a loop is running already, as in a notebook."""
    with ThreadPoolExecutor(1) as thread:
        runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        loop = thread.submit(runner.get_loop).result()
        task = loop.create_task(work)
        try:
            return thread.submit(loop.run_until_complete, task).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)  # KeyboardInterrupt must not leave the command running.
            thread.submit(runner.close).result()

"""An SSH server that runs on the user's own machine, and turns each channel into a tunnel to one job.

The server talks only to the `ssh` that started it, through pipes. So it asks for no password or key, and its
host key is new each time. The site's token and certificate protect the rest of the way.
"""

import asyncio
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import asyncssh

from dibs.client.http.connection import Connection
from dibs.client.http.requests import Json
from dibs.client.tunnels.tunnel import Tunnel, open_tunnel
from dibs.model.errors import DibsError
from dibs.model.protocol.tunnel_frames import BLOCK_BYTES, FrameKind
from dibs.model.text.escaping import pack
from dibs.system import background

_CIPHERS = ["aes128-gcm@openssh.com", "aes256-gcm@openssh.com"]
"""OpenSSH would choose ChaCha20, which is several times slower in Python."""
_OWN_FAILURE = 255
_LAST_WORDS_S = 1.0


class _SshChannel:
    """Copies between an SSH channel and a tunnel. Each side is read only while the other keeps up."""

    def __init__(self) -> None:
        self._channel: Any = None
        self._input, self._input_ended = bytearray(), False
        self._readable, self._writable = asyncio.Event(), asyncio.Event()
        self._writable.set()
        self._task: asyncio.Task[None] | None = None

    def connection_made(self, channel: Any) -> None:
        self._channel = channel

    def connection_lost(self, exc: Exception | None) -> None:
        if self._task:
            self._task.cancel()

    def data_received(self, data: bytes, datatype: int | None) -> None:
        self._input += data
        self._readable.set()
        if len(self._input) >= BLOCK_BYTES:
            self._channel.pause_reading()

    def eof_received(self) -> bool:
        self._input_ended = True
        self._readable.set()
        return True

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    async def _send_input(self, tunnel: Tunnel) -> None:
        while self._input or not self._input_ended:
            await self._readable.wait()
            self._readable.clear()
            data, self._input = bytes(self._input), bytearray()
            await tunnel.send(data)
            self._channel.resume_reading()
        tunnel.end_input()

    async def _copy(self, tunnel: Tunnel) -> None:
        with ExitStack() as stack, suppress(BrokenPipeError):
            stack.callback(asyncio.create_task(self._send_input(tunnel)).cancel)
            async for kind, data in tunnel.output():
                if kind == FrameKind.EOF:
                    self._channel.write_eof()
                else:
                    self._channel.write(
                        data, asyncssh.EXTENDED_DATA_STDERR if kind == FrameKind.STDERR else None
                    )
                    await self._writable.wait()


class _CommandChannel(_SshChannel, asyncssh.SSHServerSession[bytes]):
    """A shell, a command or an SFTP session."""

    def __init__(self, connection: Connection, task: str) -> None:
        super().__init__()
        self._connection, self._job = connection, task
        self._tunnel: Tunnel | None = None

    def shell_requested(self) -> bool:
        return True

    def exec_requested(self, command: str) -> bool:
        return True

    def subsystem_requested(self, subsystem: str) -> bool:
        return subsystem == "sftp"

    def terminal_size_changed(self, width: int, height: int, pixwidth: int, pixheight: int) -> None:
        if self._tunnel:
            self._tunnel.resize(height, width)

    def session_started(self) -> None:
        self._task = background.start("an SSH session", self._run())

    def _request(self) -> Json:
        if self._channel.get_subsystem():
            return {"action": "sftp"}
        request: Json = {
            "action": "shell",
            "command": [pack(line)] if (line := self._channel.get_command()) else [],
        }
        if (term := self._channel.get_terminal_type()) is not None:
            columns, rows, _, _ = self._channel.get_terminal_size()
            request |= {"terminal": (rows, columns), "term": term}
        return request

    async def _run(self) -> None:
        try:
            with await open_tunnel(self._connection, self._job, self._request()) as self._tunnel:
                await self._copy(self._tunnel)
            self._channel.exit(self._tunnel.exit_status or 0)
        except DibsError as error:
            with suppress(BrokenPipeError):
                self._channel.write_stderr(f"dibs: {error}\r\n".encode())
            self._channel.exit(_OWN_FAILURE)


class _PortChannel(_SshChannel, asyncssh.SSHTCPSession[bytes]):
    """A connection that `ssh -L` or `ssh -D` has accepted."""

    def __init__(self, tunnel: Tunnel) -> None:
        super().__init__()
        self._tunnel = tunnel

    def session_started(self) -> None:
        self._task = background.start("an SSH port forward", self._run())

    def connection_lost(self, exc: Exception | None) -> None:
        """Lets input that has already arrived reach the port first, unless the connection itself broke."""
        if exc or not self._input_ended:
            super().connection_lost(exc)
            self._tunnel.close()
        self._writable.set()

    async def _run(self) -> None:
        with self._tunnel, suppress(DibsError):
            await self._copy(self._tunnel)
        self._channel.close()


class _JobSshServer(asyncssh.SSHServer):
    def __init__(self, connection: Connection, task: str) -> None:
        self._connection, self._job = connection, task

    def begin_auth(self, username: str) -> bool:
        return False

    def session_requested(self) -> _CommandChannel:
        return _CommandChannel(self._connection, self._job)

    def connection_requested(self, dest_host: str, dest_port: int, orig_host: str, orig_port: int) -> Any:
        return self._connect(dest_host, dest_port)

    async def _connect(self, host: str, port: int) -> _PortChannel:
        request = {"action": "connect", "host": host, "port": port}
        try:
            return _PortChannel(await open_tunnel(self._connection, self._job, request))
        except DibsError as error:
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_CONNECT_FAILED, error.message) from None


async def serve(connection: Connection, id: str, connect_to_ssh: Callable[[], socket.socket]) -> None:
    """Serves one SSH connection until it closes. Raises DibsError if the job ends first."""
    with await open_tunnel(connection, id, {"action": "wait"}) as idle:
        try:
            ssh = await asyncssh.run_server(
                connect_to_ssh(),
                config=None,
                server_factory=lambda: _JobSshServer(connection, idle.task),
                server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
                encryption_algs=_CIPHERS,
                compression_algs=None,
                encoding=None,
                line_editor=False,
                agent_forwarding=False,
                gss_host=None,
            )
        except (asyncssh.Error, OSError) as error:
            raise DibsError(f"cannot talk to ssh: {error}") from None
        closed, ended = asyncio.create_task(ssh.wait_closed()), asyncio.create_task(idle.next_frame())
        await asyncio.wait([closed, ended], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([closed], timeout=_LAST_WORDS_S)
        if not closed.done():
            ended.result()
        ended.cancel()
        ended.add_done_callback(lambda task: task.cancelled() or task.exception())

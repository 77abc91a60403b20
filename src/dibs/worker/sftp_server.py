"""Serves SFTP on standard input and output, inside a job whose machine lacks OpenSSH's `sftp-server`."""

import asyncio
import sys
from typing import Any

from asyncssh import SFTPServer, logging
from asyncssh.sftp import run_sftp_server

_SFTP_VERSION = 3
"""The version that OpenSSH speaks."""


class _StandardStreams:
    """Stands in for the SSH channel, reader and writer that asyncssh's server expects."""

    logger = logging.logger

    def __init__(self) -> None:
        self.channel = self

    async def readexactly(self, size: int) -> bytes:
        if len(data := sys.stdin.buffer.read(size)) < size:
            raise asyncio.IncompleteReadError(data, size)
        return data

    def write(self, data: bytes) -> None:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()

    async def drain(self) -> None:
        pass

    def is_closing(self) -> bool:
        return False

    def close(self) -> None:
        pass

    def get_extra_info(self, name: str, default: object = None) -> object:
        """Names OpenSSH as the client, since it gives the two paths of a symbolic link in reverse order."""
        return "OpenSSH" if name == "client_version" else default


async def _serve() -> None:
    streams: Any = _StandardStreams()
    await run_sftp_server(SFTPServer(streams), streams, streams, _SFTP_VERSION)


if __name__ == "__main__":
    asyncio.run(_serve())

"""Opens the Unix sockets in a home."""

import os
import socket
from contextlib import suppress

from dibs.system.home import socket_address


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def listen(path: str) -> socket.socket:
    """Returns a listening socket that only its owner can connect to. The caller must hold the path's lock."""
    remove(path)
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(socket_address(path))
        os.chmod(path, 0o600)
        listener.listen(1024)
    except OSError:
        listener.close()
        raise
    return listener


def connect(path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(socket_address(path))
    except OSError:
        connection.close()
        raise
    return connection

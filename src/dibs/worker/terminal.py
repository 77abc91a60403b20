"""The job behind `dibs shell`: `python -m dibs.worker.terminal SOCKET COMMAND...`.

It runs the command on a terminal of its own, and relays that to the client that listens on the socket.
"""

import fcntl
import os
import select
import signal
import socket
import sys
import termios
from contextlib import suppress

from dibs.model import keystrokes
from dibs.model.home import socket_address


def main(path: str, command: list[str]) -> int:
    client = socket.socket(socket.AF_UNIX)
    client.connect(socket_address(path))
    master, terminal = os.openpty()
    received = bytearray(client.recv(4096))
    keys = _apply(received, master)  # The size comes first, so that the command starts with it.
    if not (pid := os.fork()):
        os.login_tty(terminal)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        try:
            os.execvp(command[0], command)
        except OSError as error:
            os.write(2, os.fsencode(f"dibs: cannot run {command[0]}: {error.strerror}\n"))
            os._exit(127)
    os.close(terminal)
    with suppress(OSError):
        _relay(client, master, pid, received, keys)
    os.close(master)  # If the client has gone, this hangs the terminal up.
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return 128 - status if status < 0 else status


def _apply(received: bytearray, master: int) -> bytes:
    keys = b""
    for kind, body in keystrokes.unpack(received):
        if kind == keystrokes.RESIZE:
            fcntl.ioctl(master, termios.TIOCSWINSZ, body)
        else:
            keys += body
    return keys


def _relay(client: socket.socket, master: int, pid: int, received: bytearray, keys: bytes) -> None:
    """Until the command has ended and its output is drained. Reading a closed terminal raises OSError."""
    os.set_blocking(master, False)
    while True:
        ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
        readable, writable, _ = select.select(
            [master, client.fileno()], [master] if keys else [], [], 0 if ended else 0.5
        )
        if master in readable:
            client.sendall(os.read(master, 65536))
        elif ended:
            return
        if client.fileno() in readable:
            if not (data := client.recv(65536)):
                return
            received += data
            keys += _apply(received, master)
        if writable:
            with suppress(BlockingIOError):
                keys = keys[os.write(master, keys) :]


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))

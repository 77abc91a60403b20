"""Asks the kernel who is at the other end of a Unix socket."""

import os
import socket
import struct

_CREDENTIALS = struct.Struct("iII")


def _pid_and_uid(connection: socket.socket) -> tuple[int, int]:
    packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(packed)
    return pid, uid


def peer_uid(connection: socket.socket) -> int:
    return _pid_and_uid(connection)[1]


def peer_is_sandboxed(connection: socket.socket) -> bool:
    """Whether the other end is in a PID namespace below this process's, as in a sandbox or a container.

    Such a process may have an account's uid without speaking for the account's holder. A process that has
    already exited counts as sandboxed, since it may have passed its socket on. Where /proc hides other
    accounts' processes, the answer for those is always False.
    """
    pid, uid = _pid_and_uid(connection)
    if not pid:  # The process is outside this namespace, and so not below it.
        return False
    try:
        theirs = _status(pid)
    except OSError:
        return uid == os.getuid() or os.access("/proc/1/status", os.R_OK)
    reused_pid = int(theirs[b"Uid"][1]) != uid
    return reused_pid or len(theirs.get(b"NSpid", ())) > len(_status("self").get(b"NSpid", ()))


def _status(pid: int | str) -> dict[bytes, list[bytes]]:
    with open(f"/proc/{pid}/status", "rb") as file:
        return {name: value.split() for name, _, value in (line.partition(b":") for line in file)}

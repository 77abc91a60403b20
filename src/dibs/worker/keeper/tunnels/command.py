"""Runs the command of a tunnel, and passes on its input, its output and its exit status."""

import fcntl
import os
import select
import signal
import struct
import sys
import termios
import threading
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from dibs.model.protocol.tunnel_frames import BLOCK_BYTES, PLACEHOLDER, SIZE, FrameKind, TunnelRequest
from dibs.model.text.escaping import pack
from dibs.system import clock
from dibs.worker.keeper.job_process import SpawnError
from dibs.worker.keeper.protocol import Launch
from dibs.worker.keeper.tunnels.guest_process import GuestProcess
from dibs.worker.keeper.tunnels.stream import FrameStream

_SHELL = '[ -x "$SHELL" ] || SHELL=$(command -v bash || echo /bin/sh); exec "$SHELL" "$@"'
_SFTP = """
for folder in /usr/lib/openssh /usr/libexec/openssh /usr/lib/ssh /usr/libexec/ssh; do
    [ -x $folder/sftp-server ] && exec $folder/sftp-server
done
[ -x "$1" ] && exec "$1" -E -P -m dibs.worker.sftp_server
echo "dibs: this job can reach neither OpenSSH's sftp-server nor its worker's Python; try scp -O or rsync" >&2
exit 127
"""
_LATE_OUTPUT_MS = 300
"""How long output is awaited after the command has exited, from a `tee` or another process that it left."""
_END_OF_TYPING = b"\x04"


def _argv(request: TunnelRequest) -> list[str]:
    if request.action == "shell":
        return ["/bin/sh", "-c", _SHELL, "sh", *["-c"] * bool(request.command), *request.command]
    if request.action == "sftp":
        return ["/bin/sh", "-c", _SFTP, "sh", pack(sys.executable)]
    return request.command


def _launch_for(launch: Launch, request: TunnelRequest) -> Launch:
    """Returns the job's own launch, with the tunnel's command and terminal in place of the job's."""
    start = launch.start
    term = {"TERM": request.term} if request.terminal and request.term else {}
    changed = replace(
        start,
        argv=_argv(request),
        shell=False,
        stdin=None,
        terminal=request.terminal,
        variables=start.variables | term,
        files=start.files and replace(start.files, entrypoint=None),
        cwd=pack(f"{launch.workspaces}/{start.workspace}") if start.argv == PLACEHOLDER else start.cwd,
    )
    return replace(launch, start=changed)


class TunnelCommand:
    """A command in a job. What it leaves in the background keeps running, and its output is then dropped."""

    def __init__(self, stream: FrameStream, request: TunnelRequest) -> None:
        self._stream, self._request = stream, request
        self._outputs: dict[int, FrameKind] = {}
        self._pid = self._input = -1
        self._status: int | None = None
        self._exited, self._note_exit = os.pipe()

    def run(self, launch: Launch, keeper_id: str, job_pid: int) -> None:
        """Returns once the client, the command and all that the command started have gone."""
        stream = self._stream
        try:
            self._spawn(launch, keeper_id, job_pid)
        except SpawnError as error:
            stream.send(FrameKind.OPENED)
            line_end = "\r\n" if self._request.terminal else "\n"
            stream.send(FrameKind.STDERR, f"dibs: {error.detail}{line_end}".encode())
            stream.send(FrameKind.EXIT, bytes([error.exit_code or 126]))
            for _ in stream.frames():
                pass
            return
        stream.send(FrameKind.OPENED)
        threading.Thread(target=self._copy_output, daemon=True).start()
        (copying_input := threading.Thread(target=self._copy_input, daemon=True)).start()
        with suppress(ChildProcessError):
            while True:
                pid, status = os.wait()
                if pid == self._pid:
                    code = os.waitstatus_to_exitcode(status)
                    self._status = code if code >= 0 else 128 - code
                    os.write(self._note_exit, b".")
        copying_input.join()

    def _spawn(self, launch: Launch, keeper_id: str, job_pid: int) -> None:
        with ExitStack() as stack:
            # Nothing runs in a placeholder's sandbox, and what is left in one would not keep the job alive.
            beside = None if launch.start.argv == PLACEHOLDER else job_pid
            process = GuestProcess(_launch_for(launch, self._request), stack, beside)
            if size := self._request.terminal:
                self._input, device = os.openpty()
                stack.callback(os.close, device)
                self._outputs[self._input] = FrameKind.DATA
                self._resize(*size)
                self._pid = process.spawn([], device, keeper_id)
            else:
                (stdin, self._input), (out, stdout), (err, stderr) = os.pipe(), os.pipe(), os.pipe()
                self._outputs = {out: FrameKind.DATA, err: FrameKind.STDERR}
                for fd in (stdin, stdout, stderr):
                    stack.callback(os.close, fd)
                    with suppress(PermissionError):  # An account's pipes may only be so large in all.
                        fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, BLOCK_BYTES)
                    if process.account:
                        os.fchown(fd, process.account.uid, -1)  # Otherwise it could not open /dev/stdout.
                self._pid = process.spawn([stdout, stderr], None, keeper_id, stdin)
        for fd in (self._input, *self._outputs):
            os.set_blocking(fd, False)

    def _resize(self, rows: int, columns: int) -> None:
        fcntl.ioctl(self._input, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def _copy_input(self) -> None:
        terminal, is_open = self._request.terminal, True
        for kind, body in self._stream.frames():
            if kind == FrameKind.DATA and is_open:
                self._stream.write_input(self._input, body)
            elif kind == FrameKind.EOF and terminal:
                self._stream.write_input(self._input, _END_OF_TYPING)
            elif kind == FrameKind.EOF and is_open:
                os.close(self._input)
                is_open = False
            elif kind == FrameKind.RESIZE and terminal and len(body) == SIZE.size:
                self._resize(*SIZE.unpack(body))
        if self._status is None:
            # The input stays open until now, so that input that was cut short does not look complete.
            with suppress(OSError):
                os.killpg(self._pid, signal.SIGHUP)
                os.killpg(self._pid, signal.SIGCONT)
            with suppress(OSError):
                if terminal and (foreground := os.tcgetpgrp(self._input)) not in (0, self._pid):
                    os.killpg(foreground, signal.SIGHUP)
        if is_open and not terminal:
            os.close(self._input)

    def _copy_output(self) -> None:
        poll = select.poll()
        for fd in (self._exited, *self._outputs):
            poll.register(fd, select.POLLIN)
        while self._status is None:
            self._copy_ready(poll, None)
        poll.unregister(self._exited)
        deadline = clock.steady() + _LATE_OUTPUT_MS
        while self._outputs and (left_ms := deadline - clock.steady()) > 0:
            self._copy_ready(poll, left_ms)
        # A slow client may have used up the time. A terminal gives its 64 KiB in pieces of 4 KiB.
        for _ in range(20 if self._request.terminal else 4):
            self._copy_ready(poll, 0)
        self._stream.send(FrameKind.EXIT, bytes([self._status]))
        while self._outputs:
            self._copy_ready(poll, None)

    def _copy_ready(self, poll: select.poll, wait_ms: int | None) -> None:
        for fd, _ in poll.poll(wait_ms):
            if fd in self._outputs:
                try:
                    data = os.read(fd, BLOCK_BYTES)
                except BlockingIOError:
                    continue
                except OSError:
                    data = b""
                if data:
                    self._stream.send(self._outputs[fd], data)
                else:
                    poll.unregister(fd)
                    del self._outputs[fd]

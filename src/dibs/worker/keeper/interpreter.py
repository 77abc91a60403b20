"""A keeper's side of a host. `interpreter_main.py` has what they say. Nothing that a host says is trusted."""

import os
import select
import socket
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cache

from msgspec import json
from msgspec.structs import replace

from dibs.model.protocol.worker_messages import INLINE_BYTES
from dibs.model.text.escaping import unpack
from dibs.system.home import open_private
from dibs.worker.keeper import interpreter_main, job_process, process_tree
from dibs.worker.keeper.interpreter_reuse import interpreter_signature
from dibs.worker.keeper.pipes import Pipes
from dibs.worker.keeper.protocol import Launch, spool_name
from dibs.worker.users import accounts

_BLOCK_BYTES = 65536


@cache
def _source() -> bytes:
    with open(interpreter_main.__file__, "rb") as file:
        return file.read()


def process(launch: Launch, stack: ExitStack) -> tuple[job_process.JobProcess, bool]:
    """That of a new host, and whether it must do without its folder. Raises SpawnError if it cannot start."""
    start = launch.start
    assert start.call
    # The current folder leaves the path first, or a file there could pass for a module of the host's.
    boot = f"import os, sys; sys.path[:] = filter(None, sys.path); exec(os.read(3, {len(_source())}), "
    start = replace(start, argv=[*start.argv, "-u", "-c", boot + "{'__name__': '__main__'})  # dibs host"])
    try:
        made, at_home = job_process.JobProcess(replace(launch, start=start), stack), False
    except job_process.SpawnError:
        if start.call and start.call.needs_folder:
            raise
        made, at_home = job_process.JobProcess(replace(launch, start=replace(start, cwd="/")), stack), True
    with accounts.acting_as(made.account):
        if "/" in (python := unpack(start.argv[0])) and not os.access(python, os.X_OK, effective_ids=True):
            raise job_process.SpawnError(f"the interpreter {python} is missing on its worker")
    return made, at_home


class Interpreter:
    """It lasts from call to call, and so do the pipes for its output."""

    def __init__(self, launch: Launch, logs: str, attached: bool, poll: select.poll, pipes: Pipes) -> None:
        self.kind = interpreter_signature(launch)
        self.launch = launch
        self.pid = 0
        self.sample_at = 0
        """When its memory is next to be read, whichever call it is then making."""
        self.cpu_ms = 0
        """As of its last answer."""
        self.calls = 0
        self.hung_up = False
        self.wanted: str | None = None
        """The digest of a pickle that it waits for."""
        self._logs, self._attached, self._poll = logs, attached, poll
        self._setup: dict[str, object] | None = None
        self._calling = False
        self._buffer = bytearray()
        self._pipes = pipes
        self._socket, self._theirs = socket.socketpair()
        self._socket.setblocking(False)
        poll.register(self._socket, select.POLLIN)

    def spawn(self, process: job_process.JobProcess, at_home: bool, marker: str) -> None:
        call = self.launch.start.call
        assert call
        self._setup = {"python": call.python, "path": call.path, "at_home": at_home}
        self._setup["inline_bytes"] = INLINE_BYTES
        self._send(_source())
        with self._theirs:
            self.pid = process.spawn(
                [*self._pipes.open(process.account), self._theirs.fileno()], None, marker
            )

    def begin(self, launch: Launch) -> None:
        self.launch, self._calling, call = launch, True, launch.start.call
        assert call
        self.calls += 1
        about: dict[str, object] = {"executor": call.executor, "variables": launch.start.variables}
        about["function"], about["arguments"] = call.function.digest, call.arguments.digest
        if self._setup:
            about["setup"], self._setup = self._setup, None
        parts = json.encode(about), call.function.data, call.arguments.data
        self._send(b"".join((interpreter_main.CALL.pack(*map(len, parts)), *parts)))

    def _send(self, data: bytes) -> None:
        """The socket has room for a call, unless the host has not read the last one."""
        with suppress(OSError):
            if self._socket.send(data) == len(data):
                return
        self._hang_up()

    def _hang_up(self) -> None:
        if not self.hung_up:
            self.hung_up = True
            self._poll.unregister(self._socket)
            self._socket.close()

    def answers(self, ready: dict[int, int]) -> Iterator[tuple[int, bytes]]:
        if self._socket.fileno() not in ready:
            return
        data = b""
        with suppress(OSError):
            data = self._socket.recv(_BLOCK_BYTES)
        buffer = self._buffer
        buffer += data
        while len(buffer) >= interpreter_main.ANSWER.size:
            kind, size, cpu_ms = interpreter_main.ANSWER.unpack_from(buffer)
            if size > INLINE_BYTES or not self._calling:
                data = b""
                break
            if len(buffer) < (end := interpreter_main.ANSWER.size + size):
                break
            body, self.cpu_ms = bytes(buffer[interpreter_main.ANSWER.size : end]), min(cpu_ms, 2**48)
            del buffer[:end]
            yield kind, body
        if not data:
            self._hang_up()

    def _spooled(self, kind: str) -> str:
        return f"{self._logs}/{spool_name(self.launch.start.key, kind)}"

    def give_pickle(self) -> None:
        """That which the worker has fetched for it."""
        self.wanted = None
        with open(self._spooled("call"), "rb", buffering=0) as file:
            os.unlink(file.name)
            socket.send_fds(self._socket, [b"."], [file.fileno()])

    def give_reply_file(self) -> None:
        with open(self._spooled("reply"), "wb", buffering=0, opener=open_private) as file:
            if self._attached:
                os.fchmod(file.fileno(), 0o644)
            socket.send_fds(self._socket, [b"."], [file.fileno()])

    def finish(self) -> None:
        self._calling, self.wanted = False, None

    def end(self) -> None:
        """Returns once it has gone, with all that its calls started. What it printed stays in the pipes."""
        process_tree.kill_all()
        self._hang_up()
        self._theirs.close()

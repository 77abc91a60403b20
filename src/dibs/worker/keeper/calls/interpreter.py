"""The keeper's side of an interpreter that runs function calls.

`interpreter_main.py` describes the messages. The interpreter runs the user's code, so nothing that it sends
is trusted.
"""

import os
import select
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache

from msgspec import json
from msgspec.structs import replace

from dibs.model.protocol.worker_messages import INLINE_BYTES
from dibs.model.text.escaping import unpack
from dibs.system.home import open_private
from dibs.worker.keeper import job_process, process_tree
from dibs.worker.keeper.calls import interpreter_main
from dibs.worker.keeper.calls.interpreter_reuse import interpreter_signature
from dibs.worker.keeper.pipes import Pipes
from dibs.worker.keeper.protocol import Launch, pickle_file_name
from dibs.worker.users import accounts

_BLOCK_BYTES = 65536
_HEAD_BYTES = interpreter_main.ANSWER.size
_HELPERS = ("dibs.model.jobs.exception_pickling", "dibs.worker.keeper.calls.script_globals")
_LOADER = """
import sys
for name, text in helpers.items():
    exec(text, vars(sys.modules.setdefault(name, type(sys)(name))))
exec(main, {"__name__": "__main__"})
"""


@cache
def _source() -> bytes:
    """Returns the interpreter's program, with the modules of dibs that it imports."""

    def text(module: str) -> str:
        with open(sys.modules[module].__file__ or "", encoding="utf-8") as file:
            return file.read()

    helpers = {name: text(name) for name in _HELPERS}
    return f"helpers, main = {helpers!a}, {text(interpreter_main.__name__)!a}{_LOADER}".encode()


def plan_process(launch: Launch, stack: ExitStack) -> tuple[job_process.JobProcess, bool]:
    """Returns the process for a new interpreter, and whether it must run in the home for lack of its folder.

    Raises SpawnError if it cannot start.
    """
    start = launch.start
    assert start.call
    # The current folder leaves `sys.path` first, or a file there could shadow a module that the interpreter
    # imports.
    boot = f"import os, sys; sys.path[:] = filter(None, sys.path); exec(os.read(3, {len(_source())}), "
    start = replace(
        start, argv=[*start.argv, "-u", "-c", boot + "{'__name__': '__main__'})  # dibs interpreter"]
    )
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
    """A Python process that runs function calls. It lasts from call to call, and so do its output pipes."""

    def __init__(self, launch: Launch, logs: str, attached: bool, poll: select.poll, pipes: Pipes) -> None:
        self.signature = interpreter_signature(launch)
        self.launch = launch
        self.pid = 0
        self.sample_at = 0
        """When its memory is next to be measured, whichever call it is running then."""
        self.cpu_ms = 0
        """The CPU time that it had used at its last answer."""
        self.calls = 0
        self.hung_up = False
        self.wanted: str | None = None
        """The digest of a pickle that it is waiting for."""
        self._logs, self._attached, self._poll = logs, attached, poll
        self._setup: dict[str, object] | None = None
        self._calling = False
        self._buffer = b""
        self._pipes = pipes
        self._socket, self._child_socket = socket.socketpair()
        self._socket.setblocking(False)
        poll.register(self._socket, select.POLLIN)

    def spawn(self, process: job_process.JobProcess, at_home: bool, marker: str) -> None:
        call = self.launch.start.call
        assert call
        self._setup = {"python": call.python, "path": call.path, "at_home": at_home}
        self._setup["inline_bytes"] = INLINE_BYTES
        self._send(_source())
        with self._child_socket:
            self.pid = process.spawn(
                [*self._pipes.open(process.account), self._child_socket.fileno()], None, marker
            )

    def begin(self, launch: Launch) -> None:
        self.launch, self._calling, call = launch, True, launch.start.call
        assert call
        self.calls += 1
        about: dict[str, object] = {
            "executor": call.executor,
            "variables": launch.start.variables,
            "function": call.function.digest,
            "arguments": call.arguments.digest,
        }
        initializer = b""
        if self._setup:
            about["setup"], self._setup = self._setup, None
            if call.initializer:
                initializer, about["initializer"] = call.initializer.data, call.initializer.digest
        text, function, arguments = json.encode(about), call.function.data, call.arguments.data
        head = interpreter_main.CALL.pack(len(text), len(function), len(arguments), len(initializer))
        self._send(head + text + function + arguments + initializer)

    def _send(self, data: bytes) -> None:
        """Sends without blocking. The socket has space for a call unless the last one was never read."""
        try:
            if self._socket.send(data) < len(data):
                self._hang_up()
        except OSError:
            self._hang_up()

    def _hang_up(self) -> None:
        if not self.hung_up:
            self.hung_up = True
            self._poll.unregister(self._socket)
            self._socket.close()

    def answers(self, ready: dict[int, int]) -> Iterator[tuple[int, bytes]]:
        """Yields the kind and body of each complete answer.

        Hangs up on an interpreter that breaks the rules.
        """
        if self._socket.fileno() not in ready:
            return
        try:
            data = self._socket.recv(_BLOCK_BYTES)
        except OSError:
            data = b""
        self._buffer += data
        while len(buffer := self._buffer) >= _HEAD_BYTES:
            kind, size, cpu_ms = interpreter_main.ANSWER.unpack_from(buffer)
            if size > INLINE_BYTES or not self._calling:
                data = b""
                break
            if len(buffer) < (end := _HEAD_BYTES + size):
                break
            self._buffer, self.cpu_ms = buffer[end:], min(cpu_ms, 2**48)
            yield kind, buffer[_HEAD_BYTES:end]
        if not data:
            self._hang_up()

    def _pickle_path(self, kind: str) -> str:
        return f"{self._logs}/{pickle_file_name(self.launch.start.key, kind)}"

    def give_pickle(self) -> None:
        """Passes the interpreter a descriptor of the pickle that the worker has fetched for it."""
        self.wanted = None
        with open(self._pickle_path("call"), "rb", buffering=0) as file:
            os.unlink(file.name)
            socket.send_fds(self._socket, [b"."], [file.fileno()])

    def give_reply_file(self) -> None:
        """Passes the interpreter a descriptor of the file for a large reply."""
        with open(self._pickle_path("reply"), "wb", buffering=0, opener=open_private) as file:
            if self._attached:
                os.fchmod(file.fileno(), 0o644)
            socket.send_fds(self._socket, [b"."], [file.fileno()])

    def finish(self) -> None:
        self._calling, self.wanted = False, None

    def end(self) -> None:
        """Kills the interpreter and all that its calls started, and waits. Its output stays in the pipes."""
        process_tree.kill_all()
        self._hang_up()
        self._child_socket.close()

"""The program of an interpreter, which runs function calls one at a time, with only the job's permissions.

The keeper sends this file as text, to run in the submitter's Python. It therefore imports only those modules
of dibs that `interpreter.py` sends along, and its syntax is old enough for any Python 3 in use to reach the
check of its version.

Descriptor 3 is a socket to the keeper. A call is four lengths, followed by JSON, the function, the arguments
and any initializer. An answer is its kind, a length and the CPU time so far, followed by that many bytes.
"""

from __future__ import annotations

import io
import json
import os
import pickle
import resource
import socket
import struct
import sys
import time
from contextlib import suppress
from operator import itemgetter, lt
from types import BuiltinFunctionType, FunctionType, ModuleType

from dibs.model.jobs.exception_pickling import reduce_exception
from dibs.worker.keeper.calls.script_globals import ScriptGlobals

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, BinaryIO

CALL, ANSWER = struct.Struct("!IIII"), struct.Struct("!BIQ")
RETURNED, RAISED = 1, 2
"""Answers that end a call. They carry the reply, or nothing if the reply was written to a file."""
FAULT = 3
"""An answer that carries a line about what went wrong. RAISED follows."""
CANNOT_RUN, STALE = 4, 5
"""Answers that refuse a call: for the reason that they carry, or because a new interpreter would differ."""
READ, WRITE = 6, 7
"""Requests for a descriptor: of the pickle with the given digest, or of the file for a large reply."""

_FUNCTIONS_KEPT = 16
_PUTENV, _UNSETENV = os.putenv, os.unsetenv
_SOFT = itemgetter(0)
_SCALARS = (type(None), bool, int, float)
_LIMITS = [getattr(resource, "RLIMIT_" + name) for name in ("AS", "CPU", "DATA", "FSIZE", "NOFILE", "STACK")]


class CallContext:
    """Undoes a call's changes to the environment and the umask, and notices changes that cannot be undone.

    A variable that a module sets as it is imported is kept, because the module stays and is not imported
    again.
    """

    def __init__(self) -> None:
        self._baseline = dict(os.environb)
        self._changed: set[bytes] = set()
        self._variables: dict[str, str] = {}
        self._executor, self._set_by_modules = "", False
        self._umask, self._limits = os.umask(0), _limits()
        os.umask(self._umask)

    def _putenv(self, name: Any, value: Any) -> None:
        _PUTENV(name, value)
        self._record_change(os.fsencode(name), os.fsencode(value))

    def _unsetenv(self, name: Any) -> None:
        _UNSETENV(name)
        self._record_change(os.fsencode(name), None)

    def _record_change(self, name: bytes, value: bytes | None) -> None:
        self._changed.add(name)
        frame: Any = sys._getframe()
        while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
            frame = frame.f_back
        if frame:
            self._set_by_modules = True
            self._baseline.pop(name, None)
            self._baseline.update({} if value is None else {name: value})

    def keep_changes(self) -> None:
        """Makes the process as an initializer has left it the state to which calls are reset."""
        for name in self._changed:
            self._baseline.pop(name, None)
            self._baseline.update({name: os.environb[name]} if name in os.environb else {})
        self._umask, self._limits = os.umask(0), _limits()
        os.umask(self._umask)

    def cannot_be_restored(self, executor: str) -> bool:
        """Whether earlier calls have changed the process in a way that this executor's call must not see."""
        limits = _limits()
        if executor != self._executor:
            return self._set_by_modules or limits != self._limits
        return limits != self._limits and any(map(lt, _looseness(limits), _looseness(self._limits)))

    def restore(self, executor: str, variables: dict[str, str]) -> None:
        """Resets the environment and the umask, and sets the `variables` that dibs gives the next call."""
        self._executor = executor
        os.putenv, os.unsetenv = _PUTENV, _UNSETENV
        for name in self._changed:
            os.environb[name] = self._baseline.get(name, b"")
            if name not in self._baseline:
                del os.environb[name]
        before = self._variables
        for text in before.keys() - variables.keys():
            os.environ.pop(text, None)
        for text, value in variables.items() if self._changed else variables.items() - before.items():
            os.environ[text] = value
        self._changed, self._variables = set(), variables
        os.putenv, os.unsetenv = self._putenv, self._unsetenv  # `os.environ` calls these.
        os.umask(self._umask)


def _limits() -> list[int]:
    """Returns the process's niceness, CPU count and soft limits."""
    nice, cpus = os.getpriority(os.PRIO_PROCESS, 0), len(os.sched_getaffinity(0))
    return [nice, cpus, *map(_SOFT, map(resource.getrlimit, _LIMITS))]


def _looseness(limits: list[int]) -> list[int]:
    """Converts `_limits` so that each is smaller when it is tighter. An infinite limit is -1."""
    return [-limits[0], *(one % 2**64 for one in limits[1:])]


class CallServer:
    """Reads function calls from the keeper, runs them, and sends back their replies."""

    def __init__(self, keeper: socket.socket) -> None:
        self._keeper = keeper
        self._pid = os.getpid()
        self._functions: dict[bytes | str, tuple[Any, list[Any]]] = {}
        self._context = CallContext()
        self._script = ScriptGlobals()
        self._initializer: bytes | str = ""
        """The initializer's pickle or its digest, until it has run."""
        self._initial_definitions: list[Any] | None = None
        self._executors: set[str] = set()
        self._files: dict[str, int | None] = {}
        self._modules = 0
        self._folder = ""
        self._inline_bytes = self._size = 0
        self._held: list[bytes] = []
        self._file: BinaryIO | None = None

    def serve(self) -> None:
        reader, decoder = os.fdopen(self._keeper.fileno(), "rb", closefd=False), json.JSONDecoder()
        while True:
            head = reader.read(CALL.size)
            if len(head) < CALL.size:
                return
            text, function, arguments, initializer = map(reader.read, CALL.unpack(head))
            about, _ = decoder.raw_decode(text.decode())
            self._initializer = self._initializer or initializer or about.get("initializer", "")
            trouble = "setup" in about and self._set_up(**about["setup"])
            if trouble:
                self._send(CANNOT_RUN, trouble.encode(errors="replace"))
            elif self._is_stale(about["executor"]):
                self._send(STALE)
            else:
                began = time.time_ns()
                self._before_call(about["executor"], about["variables"])
                self._send(*self._call(function or about["function"], arguments or about["arguments"]))
                self._note_modules(began)

    def _send(self, kind: int, data: bytes = b"") -> None:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu_s = time.process_time() + children.ru_utime + children.ru_stime
        self._keeper.sendall(ANSWER.pack(kind, len(data), int(cpu_s * 1000)) + data)

    def _request_fd(self, kind: int, data: bytes = b"") -> int:
        self._send(kind, data)
        _, ((_, _, fd),), _, _ = self._keeper.recvmsg(1, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC)
        return int.from_bytes(fd, sys.byteorder)

    def _set_up(self, python: str, path: list[str], at_home: bool, inline_bytes: int) -> str | None:
        own = f"{sys.implementation.name} {sys.version_info[0]}.{sys.version_info[1]}"
        if own != python:
            return f"the call was made in {python}, but {sys.executable} on its worker is {own}"
        if at_home:
            with suppress(OSError):
                os.chdir(os.path.expanduser("~"))
        self._folder, self._inline_bytes = os.getcwd(), inline_bytes
        sys.path[:0] = [folder for folder in path if folder not in sys.path]
        try:
            import cloudpickle
        except ImportError:
            return f"{sys.executable} on its worker lacks the package cloudpickle"

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def reducer_override(self, value: object) -> object:
                if isinstance(value, BaseException):
                    return reduce_exception(value)
                return super().reducer_override(value)

        self._pickler = Pickler
        return None

    def _is_stale(self, executor: str) -> bool:
        if self._context.cannot_be_restored(executor):
            return True
        return executor not in self._executors and (
            self._initial_definitions is not None
            or any(_changed_at(path) != moment for path, moment in self._files.items())
        )

    def _note_modules(self, since: int) -> None:
        """Records when the file of each newly imported module was modified.

        A file that changed during the call may have been imported before the change, so it counts as changed.
        """
        if len(sys.modules) != self._modules:
            self._modules = len(sys.modules)
            for module in list(sys.modules.values()):
                # Not `getattr`, which would make a lazy module load.
                with suppress(AttributeError, KeyError, TypeError):
                    path = object.__getattribute__(module, "__dict__")["__file__"]
                    if path not in self._files:
                        moment = _changed_at(path)
                        self._files[path] = moment and min(moment, since)

    def _before_call(self, executor: str, variables: dict[str, str]) -> None:
        if executor not in self._executors:
            self._executors.add(executor)
            self._functions.clear()
            sys.path_importer_cache.clear()
        self._context.restore(executor, variables)
        try:
            os.chdir(self._folder)
        except OSError:
            return

    def _call(self, function: bytes | str, arguments: bytes | str) -> tuple[int, bytes]:
        failure: str | None = "its initializer failed"
        try:
            if self._initializer:
                self._initialise()
            failure = "its function or arguments cannot be unpickled on its worker"
            fn, own = self._function(function)
            (positional, keywords), passed = self._load(arguments)
            self._script.publish([*(self._initial_definitions or ()), *passed, *own])
            failure = None
            try:
                value = fn(*positional, **keywords)
            finally:
                self._after_call()
            failure = "its result cannot be pickled"
            return RETURNED, self._dump(value)
        except BaseException as error:
            return RAISED, self._describe(error, failure)

    def _initialise(self) -> None:
        (initializer, arguments), self._initial_definitions = self._load(self._initializer)
        self._script.publish(self._initial_definitions)
        try:
            initializer(*arguments)
        finally:
            self._after_call()
        self._script.remember(self._initial_definitions)
        self._context.keep_changes()
        self._initializer, self._folder = "", os.getcwd()

    def _function(self, source: bytes | str) -> tuple[Any, list[Any]]:
        """Unpickles a function, and caches it if it is a plain one.

        A partial, method or object holds arguments, which each call must get as they were submitted.
        """
        if source in self._functions:
            return self._functions[source]
        if isinstance(source, str) or len(self._functions) == _FUNCTIONS_KEPT:
            self._functions.clear()
        loaded = self._load(source)
        if _is_plain(loaded[0]):
            self._functions[source] = loaded
        return loaded

    def _after_call(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except Exception:
                continue
        if os.getpid() != self._pid:  # The call forked, and this is the child.
            os._exit(0)

    def _load(self, source: bytes | str) -> tuple[Any, list[Any]]:
        """Returns a pickle's value, and the functions and classes that a second pickle may list."""
        with self._open(source) as file:
            unpickler = pickle.Unpickler(file)
            value = unpickler.load()
            if file.tell() == (len(source) if isinstance(source, bytes) else os.fstat(file.fileno()).st_size):
                return value, []
            definitions = unpickler.load()
        self._script.share(definitions)
        return value, definitions

    def _open(self, source: bytes | str) -> BinaryIO:
        if isinstance(source, bytes):
            return io.BytesIO(source)
        return open(self._request_fd(READ, source.encode()), "rb")

    def _dump(self, value: object) -> bytes:
        if type(value) in _SCALARS and len(data := pickle.dumps(value)) <= self._inline_bytes:
            return data  # Making a pickler takes longer than a short call.
        self._held, self._size, self._file = [], 0, None
        try:
            self._pickler(self).dump(value)
            return b"" if self._file else b"".join(self._held)
        finally:
            if self._file:
                self._file.close()

    def write(self, data: bytes) -> None:
        """Receives the pickler's output. A large reply goes straight to its file, to save memory."""
        raw = pickle.PickleBuffer(data).raw()  # An array in Fortran's order cannot be written as it is.
        self._size += len(raw)
        if self._size <= self._inline_bytes:
            self._held.append(bytes(raw))
            return
        if self._file is None:
            self._file = os.fdopen(self._request_fd(WRITE), "wb")
            self._file.writelines(self._held)
        self._file.write(raw)

    def _describe(self, error: BaseException, failure: str | None) -> bytes:
        """Returns the reply for an exception: the traceback as text, and a pickle that may not load."""
        import traceback

        frames = error.__traceback__ and error.__traceback__.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames))
        line = type(error).__name__
        with suppress(Exception):
            line += f": {error}" if str(error) else ""
        with suppress(Exception):
            os.write(2, text.encode(errors="backslashreplace"))
        pickled = None
        if failure is None:
            try:
                self._pickler(file := io.BytesIO()).dump(error)
                pickled = file.getvalue()
            except Exception as cause:
                failure = f"it raised an exception that cannot be pickled ({cause})"
        self._send(FAULT, (f"{failure}: {line}" if failure else line)[:1000].encode(errors="replace"))
        return self._dump((text, pickled))


def _is_plain(function: object) -> bool:
    if isinstance(function, BuiltinFunctionType):
        return isinstance(function.__self__, ModuleType)
    return isinstance(function, FunctionType)


def _changed_at(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return None


if __name__ == "__main__":
    os.set_inheritable(3, False)
    for helper in [name for name in sys.modules if name.startswith("dibs.")]:
        del sys.modules[helper]  # A call may import the real dibs, of another version.
    with suppress(ConnectionError):
        CallServer(socket.socket(fileno=3)).serve()
    os._exit(0)  # Threads that calls have left behind must not keep the process alive.

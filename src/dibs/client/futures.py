"""Defines the future of a function call, and pickles the call's values and unpickles its result."""

from __future__ import annotations

import concurrent.futures
import io
import linecache
import pickle
import re
import threading
from binascii import a2b_base64
from collections.abc import Callable
from contextlib import suppress
from types import CodeType
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

import cloudpickle

from dibs.model.errors import CallError, InvalidError
from dibs.model.jobs.exception_pickling import reduce_exception
from dibs.model.states import Reason, State

if TYPE_CHECKING:
    from dibs.client.http.answers import CallEndingJson, PickledJson

T = TypeVar("T")
Download = Callable[[str, str], BinaryIO]
"""Downloads a stored file. The arguments are its digest, and a name for it in error messages."""

_cancelling = threading.Lock()
_HINTS: dict[str, str] = {
    Reason.SPAWN: "choose workers with require=, or an interpreter with python=",
    Reason.MEMORY: "give the executor more mem",
    Reason.GPU_MEMORY: "give the executor more gpu_mem",
    Reason.TIMEOUT: "give the executor more time",
}
_BARE_FRAME = re.compile(r'^  File "(.*)", line (\d{1,9}), in .*\n(?!    )', re.MULTILINE)
_MISSING_MODULE = "install it there, or send it along with cloudpickle.register_pickle_by_value"


class RemoteTraceback(Exception):
    """Carries the traceback from the worker, as the `__cause__` of an exception that a call raised."""


class InitializerError(CallError, concurrent.futures.BrokenExecutor):
    """An executor's initializer raised an exception, so none of its calls can run."""


class Future(concurrent.futures.Future[T]):
    """The future of one function call.

    The call counts as running once the server has reported its start to the executor.
    """

    def __init__(self, on_cancel: Callable[[Future[Any]], None]) -> None:
        super().__init__()
        self.id: str | None = None
        """The id of the call's task, or None until the server has stored the call."""
        self._on_cancel: Callable[[Future[Any]], None] | None = on_cancel
        # The base class refuses to cancel a running future, but a running task can be cancelled. The base
        # class therefore stays pending, and this flag records the start.
        self._started = False

    def running(self) -> bool:
        return self._started and not self.done()

    def cancel(self, *, force: bool = False) -> bool:
        """Cancels the call unless it is running. With `force`, a running call is stopped too."""
        return (force or not self.running()) and self._cancel(notify=True)

    def _cancel(self, notify: bool) -> bool:
        if not super().cancel():
            return False
        with _cancelling:
            on_cancel, self._on_cancel = self._on_cancel, None
        if on_cancel:
            self.set_running_or_notify_cancel()
            if notify:
                on_cancel(self)
        return True


def mark_started(future: Future[Any]) -> None:
    future._started = True


def fail(future: Future[Any], error: BaseException) -> None:
    with suppress(concurrent.futures.InvalidStateError):  # The future was cancelled.
        future.set_exception(error)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.definitions: list[object] = []
        """The functions and classes that were pickled by value."""

    def reducer_override(self, value: object) -> object:
        if isinstance(value, BaseException):
            return reduce_exception(value)
        if not isinstance(value, CodeType):
            reduced = super().reducer_override(value)
            if reduced is not NotImplemented:
                self.definitions.append(value)
            return reduced
        # cloudpickle leaves out the name of the code's file. Tracebacks need that name, so it is put back.
        make, parts = self.dispatch_table[CodeType](value)
        return make, tuple(value.co_filename if part == "<dynamic-code>" else part for part in parts)


def dump(value: object, what: str) -> bytes:
    """Pickles a value. `what` names the value in the error, as in `an argument`.

    If the value holds functions or classes by value, a second pickle follows that lists them, for
    `dibs.worker.keeper.calls.script_globals`.
    """
    try:
        (pickler := _Pickler(file := io.BytesIO())).dump(value)
        if pickler.definitions:
            pickler.dump(list(pickler.definitions))
        return file.getvalue()
    except Exception as error:
        raise InvalidError(f"{what} cannot be pickled: {_describe(error)}") from error


def complete(future: Future[Any], ending: CallEndingJson, download: Download) -> None:
    """Completes a future from the way its task ended: with a result, an exception or a cancellation."""
    if future.done() or ending["state"] == State.CANCELLED:
        future._cancel(notify=False)
        return
    try:
        if (pickled := ending.get("reply")) is None:
            raise _call_error(future, ending)
        reply = _load(future, pickled, download)
        if ending["state"] == State.FAILED:
            fail(future, _remote_exception(future, ending, *reply))
            return
    except Exception as error:
        fail(future, error)
        return
    with suppress(concurrent.futures.InvalidStateError):
        future.set_result(reply)


def _load(future: Future[Any], reply: PickledJson, download: Download) -> Any:
    if "data" in reply:
        return _unpickle(future, pickle.loads, a2b_base64(reply["data"]))
    with download(reply["digest"], f"the result of call {future.id}") as file:
        return _unpickle(future, pickle.load, file)


def _unpickle(future: Future[Any], load: Callable[[T], Any], source: T) -> Any:
    try:
        return load(source)
    except Exception as error:
        raise CallError(
            f"the result of call {future.id} cannot be unpickled here: {_describe(error)}"
        ) from error


def _call_error(future: Future[Any], ending: CallEndingJson) -> CallError:
    reason = ending.get("reason")
    detail = ending.get("detail") or reason or "its worker gave no result"
    hint = _HINTS.get(reason or "", f"see dibs show {future.id}, and dibs logs {future.id} --stderr")
    kind = InitializerError if detail.startswith("its initializer failed") else CallError
    error = kind(f"call {future.id} failed: {detail}", hint)
    if "unpickled on its worker: ModuleNotFoundError" in detail:
        error = CallError(error.message, _MISSING_MODULE)
    error.reason = reason
    return error


def _remote_exception(
    future: Future[Any], ending: CallEndingJson, text: str, pickled: bytes | None
) -> BaseException:
    """Returns the exception that the call raised, or a CallError if that one cannot be unpickled here."""
    error = None
    with suppress(Exception):
        error = pickled and pickle.loads(pickled)
    if not isinstance(error, BaseException):
        error = _call_error(future, ending)
    error.__cause__ = RemoteTraceback(f"in call {future.id}\n{_BARE_FRAME.sub(_with_source, text).rstrip()}")
    return error


def _with_source(frame: re.Match[str]) -> str:
    """Adds the source line to a traceback's frame.

    The worker could not, because it lacks the source of a notebook's cells, and may lack that of a script.
    """
    source = linecache.getline(frame[1], int(frame[2])).strip()
    return f"{frame[0]}    {source}\n" if source else frame[0]


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"

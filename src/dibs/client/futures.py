"""The future of a call, and how values become pickles and come back."""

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
from dibs.model.states import Reason, State

if TYPE_CHECKING:
    from dibs.client.http.answers import CallEndingJson, PickledJson

T = TypeVar("T")
Download = Callable[[str, str], BinaryIO]
"""Given a digest, and a name for messages."""

_cancelling = threading.Lock()
_HINTS: dict[str, str] = {
    Reason.SPAWN: "choose workers with require=, or an interpreter with python=",
    Reason.MEMORY: "give the executor more mem",
    Reason.TIMEOUT: "give the executor more time",
}
_BARE_FRAME = re.compile(r'^  File "(.*)", line (\d{1,9}), in .*\n(?!    )', re.MULTILINE)
_MISSING_MODULE = "install it there, or send it along with cloudpickle.register_pickle_by_value"


class RemoteTraceback(Exception):
    """The cause of an exception that a call raised. Its text is the traceback on the worker."""


class Future(concurrent.futures.Future[T]):
    """A call. It counts as running once its executor has heard that it has started."""

    def __init__(self, on_cancel: Callable[[Future[Any]], None]) -> None:
        super().__init__()
        self.id: str | None = None
        """Of its task, once that is on the server's disk."""
        self._on_cancel: Callable[[Future[Any]], None] | None = on_cancel
        # The base class stays pending, as it could not otherwise be cancelled from outside.
        self._started = False

    def running(self) -> bool:
        return self._started and not self.done()

    def cancel(self, *, force: bool = False) -> bool:
        """With `force`, a call that is running is stopped too."""
        return (force or not self.running()) and self._cancel(tell=True)

    def _cancel(self, tell: bool) -> bool:
        if not super().cancel():
            return False
        with _cancelling:
            on_cancel, self._on_cancel = self._on_cancel, None
        if on_cancel:
            self.set_running_or_notify_cancel()
            if tell:
                on_cancel(self)
        return True


def mark_started(future: Future[Any]) -> None:
    future._started = True


def fail(future: Future[Any], error: BaseException) -> None:
    with suppress(concurrent.futures.InvalidStateError):  # It was cancelled.
        future.set_exception(error)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> object:
        if not isinstance(value, CodeType):
            return super().reducer_override(value)
        # cloudpickle leaves out the name of the code's file, without which a traceback says little.
        make, parts = self.dispatch_table[CodeType](value)
        return make, tuple(value.co_filename if part == "<dynamic-code>" else part for part in parts)


def dump(value: object, what: str) -> bytes:
    try:
        _Pickler(file := io.BytesIO()).dump(value)
        return file.getvalue()
    except Exception as error:
        raise InvalidError(f"{what} cannot be pickled: {_line(error)}") from error


def settle(future: Future[Any], ending: CallEndingJson, download: Download) -> None:
    """Gives a future what its task ended with."""
    if future.done() or ending["state"] == State.CANCELLED:
        future._cancel(tell=False)
        return
    try:
        if (pickled := ending.get("reply")) is None:
            raise _failure(future, ending)
        reply = _load(future, pickled, download)
        if ending["state"] == State.FAILED:
            fail(future, _raised(future, ending, *reply))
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
        raise CallError(f"the result of call {future.id} cannot be unpickled here: {_line(error)}") from error


def _failure(future: Future[Any], ending: CallEndingJson) -> CallError:
    reason = ending.get("reason")
    detail = ending.get("detail") or reason or "its worker gave no result"
    hint = _HINTS.get(reason or "", f"see dibs show {future.id}, and dibs logs {future.id} --stderr")
    error = CallError(f"call {future.id} failed: {detail}", hint)
    if "unpickled on its worker: ModuleNotFoundError" in detail:
        error = CallError(error.message, _MISSING_MODULE)
    error.reason = reason
    return error


def _raised(future: Future[Any], ending: CallEndingJson, text: str, pickled: bytes | None) -> BaseException:
    """The call's own exception, or one that speaks of it if it cannot be brought here."""
    error = None
    with suppress(Exception):
        error = pickled and pickle.loads(pickled)
    if not isinstance(error, BaseException):
        error = _failure(future, ending)
    error.__cause__ = RemoteTraceback(f"in call {future.id}\n{_BARE_FRAME.sub(_with_source, text).rstrip()}")
    return error


def _with_source(frame: re.Match[str]) -> str:
    """The worker lacks the source of a notebook's cells, and may lack that of a script."""
    source = linecache.getline(frame[1], int(frame[2])).strip()
    return f"{frame[0]}    {source}\n" if source else frame[0]


def _line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"

"""Defines a `concurrent.futures.Executor` that runs each function call as a dibs task."""

import atexit
import concurrent.futures
import os
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from types import FunctionType
from typing import Any, NoReturn, ParamSpec, Self, TypeVar

from dibs.client import futures, options
from dibs.client.functions.batching import Unsent
from dibs.client.functions.dispatcher import CallDispatcher
from dibs.client.futures import Future
from dibs.client.handles import ExecutorOptions
from dibs.client.http.connection import Connection
from dibs.model.errors import InvalidError, check_keys

P = ParamSpec("P")
T = TypeVar("T")

_CANCEL_WAIT_S = 5.0
"""How long an interrupted program waits for its calls to be cancelled. If that is not enough, the server
cancels them later, when their keepalives stop arriving."""

_dispatchers = weakref.WeakSet[CallDispatcher]()


class Executor(concurrent.futures.Executor):
    """Runs function calls on a site's workers. `Client.executor` makes one.

    An executor may be shared between threads, and used with `with` or `async with`.
    """

    def __init__(self, connection: Connection, given: Mapping[str, Any]) -> None:
        check_keys(given, ExecutorOptions.__annotations__)
        given = dict(given)
        python = os.path.expanduser(given.pop("python", None) or sys.executable)
        max_workers, detach = given.pop("max_workers", None), bool(given.pop("detach", False))
        if max_workers is not None and (not isinstance(max_workers, int) or max_workers < 1):
            raise ValueError("max_workers must be a whole number that is greater than 0")
        initializer = _pickled_initializer(given.pop("initializer", None), given.pop("initargs", ()))
        spec = options.spec([python], given) | {"environment": options.environment(), "keepalive": not detach}
        self._dispatcher = CallDispatcher(connection, spec, max_workers, initializer)
        self._last_function = b""
        _dispatchers.add(self._dispatcher)
        weakref.finalize(self, self._dispatcher.close).atexit = False

    def __reduce__(self) -> NoReturn:
        raise TypeError("an executor cannot be sent to a call, which must make its own")

    def _check(self) -> Self:
        self._dispatcher.check()
        return self

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Queues a call, and returns its future before the server has stored the call.

        The future's `id` is set once the server has stored it.
        """
        return self._submit(_function_name(fn), partial(self._pickle, fn), args, kwargs)

    def _pickle(self, fn: object) -> bytes:
        return futures.dump(fn, "the function")

    def _submit(self, name: str, pickle: Callable[[], bytes], args: object, kwargs: object) -> Future[Any]:
        future = self._dispatcher.future()
        try:
            function, arguments = pickle(), futures.dump((args, kwargs), "an argument")
        except InvalidError as error:
            future.set_exception(error)
            return future
        last, memory_bytes = self._last_function, len(arguments)
        if function != last:
            self._last_function, last, memory_bytes = function, function, memory_bytes + len(function)
        self._dispatcher.add(Unsent(future, name, last, arguments, memory_bytes))
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """Calls `fn` for each set of arguments from `iterables`, and yields the results in order.

        Each task makes `chunksize` calls. With `buffersize`, only that many tasks are submitted ahead of the
        results that have been read.
        """
        if chunksize < 1 or (buffersize is not None and buffersize < 1):
            raise ValueError("chunksize and buffersize must be at least 1")
        deadline = None if timeout is None else time.monotonic() + timeout
        rows: Iterator[Any] = zip(*iterables, strict=False)
        name, function = _function_name(fn), self._pickle(fn if chunksize == 1 else _chunk_function(fn))
        if chunksize > 1:
            rows = iter(partial(lambda rest: tuple(islice(rest, chunksize)), rows), ())
        rest = (self._submit(name, lambda: function, row, {}) for row in rows)
        ahead: deque[Future[Any]] = deque()
        try:
            ahead.extend(islice(rest, buffersize))
        except BaseException:
            _cancel(ahead)
            raise
        results = _results(ahead, rest if buffersize else iter(()), deadline)
        return results if chunksize == 1 else chain.from_iterable(results)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Stops accepting calls, and with `wait` blocks until all have ended.

        A KeyboardInterrupt during that wait cancels every call, even those that are running. An executor with
        `detach` waits only until the server has stored its calls, and an interrupt cancels none.
        """
        if os.getpid() == self._dispatcher.pid:
            self._dispatcher.close()
            if cancel_futures:
                self._dispatcher.cancel_all(force=False)
            if wait:
                _wait_for_calls(self._dispatcher)

    def __exit__(self, kind: object, error: object, *_: object) -> None:
        if isinstance(error, KeyboardInterrupt) and os.getpid() == self._dispatcher.pid:
            _cancel_and_wait(self._dispatcher)
        else:
            self.shutdown()

    async def __aenter__(self) -> Self:
        import asyncio

        return await asyncio.to_thread(self._check)

    async def __aexit__(self, kind: object, error: object, *_: object) -> None:
        import asyncio

        try:
            if not isinstance(error, asyncio.CancelledError | KeyboardInterrupt):
                await asyncio.to_thread(self.shutdown)
        finally:
            await asyncio.to_thread(_cancel_and_wait, self._dispatcher)


def checked(connection: Connection, given: Mapping[str, Any]) -> Executor:
    """Makes an executor, and raises at once if the server would refuse its options."""
    return Executor(connection, given)._check()


def _pickled_initializer(initializer: object, initargs: Iterable[object]) -> bytes | None:
    if initializer is None:
        return None
    if not callable(initializer):
        raise TypeError("initializer must be a callable")
    return futures.dump((initializer, tuple(initargs)), "the initializer or its arguments")


def _function_name(fn: object) -> str:
    return str(getattr(fn.func if isinstance(fn, partial) else fn, "__name__", type(fn).__name__))


def _chunk_function(fn: Callable[..., T]) -> Callable[..., list[T]]:
    """Wraps `fn` in a callable that calls it once for each row of a chunk.

    An interpreter reuses only plain functions from task to task, and unpickles any other callable anew. To
    keep that behaviour, the wrapper is a plain function only if `fn` is one.
    """

    def chunk(*rows: Any) -> list[T]:
        return [fn(*row) for row in rows]

    return chunk if isinstance(fn, FunctionType) else partial(chunk)


def _results(ahead: deque[Future[T]], rest: Iterator[Future[T]], deadline: float | None) -> Iterator[T]:
    try:
        while ahead:
            ahead[0].exception(None if deadline is None else deadline - time.monotonic())
            ahead.extend(islice(rest, 1))
            yield ahead.popleft().result()
    finally:
        _cancel(ahead)


def _cancel(ahead: deque[Future[T]]) -> None:
    while ahead:
        ahead.pop().cancel()


def _wait_for_calls(dispatcher: CallDispatcher) -> None:
    try:
        dispatcher.join()
    except KeyboardInterrupt:
        _cancel_and_wait(dispatcher)
        raise


def _cancel_and_wait(dispatcher: CallDispatcher) -> None:
    dispatcher.close()
    if not dispatcher.detached:
        dispatcher.cancel_all(force=True)
    dispatcher.join(_CANCEL_WAIT_S)


@atexit.register
def _at_exit() -> None:
    """Waits for the calls at exit, as standard executors do. An interrupted program cancels them."""
    finish = (
        _cancel_and_wait
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
        else _wait_for_calls
    )
    dispatchers = [dispatcher for dispatcher in _dispatchers if dispatcher.pid == os.getpid()]
    try:
        for dispatcher in dispatchers:
            dispatcher.close()
            finish(dispatcher)
    except KeyboardInterrupt:
        for dispatcher in dispatchers:
            _cancel_and_wait(dispatcher)

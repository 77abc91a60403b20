"""A `concurrent.futures.Executor` whose calls are tasks."""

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

_LAST_WORDS_S = 5.0
"""How long an interrupted program waits for its calls to be stopped. Its silence would stop them later."""

_couriers = weakref.WeakSet[CallDispatcher]()


class Executor(concurrent.futures.Executor):
    """Made by `Client.executor`. It may be shared between threads, and used with `with` or `async with`."""

    def __init__(self, connection: Connection, given: Mapping[str, Any]) -> None:
        check_keys(given, ExecutorOptions.__annotations__)
        given = dict(given)
        python = os.path.expanduser(given.pop("python", None) or sys.executable)
        spec = options.spec([python], given) | {"environment": options.environment(), "keepalive": True}
        self._courier = CallDispatcher(connection, spec, _OwnPath())
        self._last_function = b""
        _couriers.add(self._courier)
        weakref.finalize(self, self._courier.close).atexit = False

    def __reduce__(self) -> NoReturn:
        raise TypeError("an executor cannot be sent to a call, which must make its own")

    def _check(self) -> Self:
        self._courier.check()
        return self

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Returns before the call is on the server's disk. Its future has an `id` once it is."""
        return self._submit(_name(fn), partial(self._pickle, fn), args, kwargs)

    def _pickle(self, fn: object) -> bytes:
        return futures.dump(fn, "the function")

    def _submit(self, name: str, pickle: Callable[[], bytes], args: object, kwargs: object) -> Future[Any]:
        future = self._courier.future()
        try:
            function, arguments = pickle(), futures.dump((args, kwargs), "an argument")
        except InvalidError as error:
            future.set_exception(error)
            return future
        last, weight = self._last_function, len(arguments)
        if function != last:
            self._last_function, last, weight = function, function, weight + len(function)
        self._courier.add(Unsent(future, name, last, arguments, weight))
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """A task makes `chunksize` calls. With `buffersize`, only so many are ahead of the results read."""
        if chunksize < 1 or (buffersize is not None and buffersize < 1):
            raise ValueError("chunksize and buffersize must be at least 1")
        deadline = None if timeout is None else time.monotonic() + timeout
        rows: Iterator[Any] = zip(*iterables, strict=False)
        name, function = _name(fn), self._pickle(fn if chunksize == 1 else _over_rows(fn))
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
        """An interrupt while it waits stops every call."""
        if os.getpid() == self._courier.pid:
            self._courier.close()
            if cancel_futures:
                self._courier.cancel_all(force=False)
            if wait:
                _await(self._courier)

    def __exit__(self, kind: object, error: object, *_: object) -> None:
        if isinstance(error, KeyboardInterrupt) and os.getpid() == self._courier.pid:
            _abandon(self._courier)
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
            await asyncio.to_thread(_abandon, self._courier)


def checked(connection: Connection, given: Mapping[str, Any]) -> Executor:
    return Executor(connection, given)._check()


def _name(fn: object) -> str:
    return str(getattr(fn.func if isinstance(fn, partial) else fn, "__name__", type(fn).__name__))


class _OwnPath:
    """What this program has had on its path, since the executor was made, that is not part of its Python."""

    def __init__(self) -> None:
        self._seen: list[str] = []
        self._folders: list[str] = []
        self()

    def __call__(self) -> list[str]:
        if (path := list(sys.path)) != self._seen:
            python = tuple(f"{os.path.abspath(prefix)}/lib" for prefix in (sys.prefix, sys.base_prefix))
            folders = (os.path.abspath(folder) for folder in path if isinstance(folder, str))
            own = [folder for folder in folders if not folder.startswith(python) and folder.isprintable()]
            self._seen, self._folders = path, list(dict.fromkeys(own + self._folders))
        return self._folders


def _over_rows(fn: Callable[..., T]) -> Callable[..., list[T]]:
    """A host keeps only plain functions from task to task, so this is one only if `fn` is."""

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


def _await(courier: CallDispatcher) -> None:
    try:
        courier.join()
    except KeyboardInterrupt:
        _abandon(courier)
        raise


def _abandon(courier: CallDispatcher) -> None:
    courier.close()
    courier.cancel_all(force=True)
    courier.join(_LAST_WORDS_S)


@atexit.register
def _at_exit() -> None:
    """As with the standard executors, a program waits for its calls, unless it was interrupted."""
    finish = _abandon if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) else _await
    couriers = [courier for courier in _couriers if courier.pid == os.getpid()]
    try:
        for courier in couriers:
            courier.close()
            finish(courier)
    except KeyboardInterrupt:
        for courier in couriers:
            _abandon(courier)

"""An executor's threads. One sends calls, one hears how they end, and one keeps them alive."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from dibs.client import futures
from dibs.client.functions import batching
from dibs.client.functions.batching import Unsent
from dibs.client.functions.connection import ExecutorConnection
from dibs.client.futures import Future
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.client.http.recovery import ResumableStream
from dibs.client.http.requests import Json
from dibs.model.errors import BusyError, DibsError, UnreachableError
from dibs.model.jobs.function_calls import BATCH_CALLS

if TYPE_CHECKING:
    from dibs.client.http.answers import BatchUpdateJson

_MOST_UNSENT, _MOST_UNSENT_BYTES = 4 * BATCH_CALLS, 64 * 2**20
_BUSY_S = 0.2
_LONGEST_SILENCE_S = 10.0


class _Sent:
    def __init__(self, batch: list[Unsent]) -> None:
        self.id: str | None = None
        self.futures = {position: call.future for position, call in enumerate(batch)}
        """Those that the server has yet to end."""


class CallDispatcher:
    def __init__(self, connection: Connection, spec: Json, path: Callable[[], list[str]]) -> None:
        self.pid = os.getpid()
        self._connection = ExecutorConnection(connection)
        self._spec = spec
        self._path = path
        self._about = {"executor": os.urandom(12).hex(), "python": batching.PYTHON}
        # Re-entrant, since the collector may close an executor from inside any of these threads.
        self._lock = threading.RLock()
        self._to_send, self._progress = threading.Condition(self._lock), threading.Condition(self._lock)
        self._unsent: deque[Unsent] = deque()
        self._unsent_bytes = 0
        self._sent: dict[int, _Sent] = {}
        self._number = 0
        self._cancels: list[str] = []
        self._keepalive_s = _LONGEST_SILENCE_S
        self._closed = False
        self._broken: BaseException | None = None
        self._over, self._awaiting = threading.Event(), threading.Event()
        self._threads: list[threading.Thread] = []

    def check(self) -> None:
        """Raises at once what every call would fail with."""
        try:
            self._connection.call(requests.preview({"steps": {"": self._spec}}))
        finally:
            self._connection.close()

    def future(self) -> Future[Any]:
        self._check_open()
        return Future(self._cancelled)

    def _check_open(self) -> None:
        if os.getpid() != self.pid:
            raise RuntimeError("an executor cannot be used after a fork: make one in this process")
        if self._broken:
            raise self._broken
        if self._closed:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def add(self, call: Unsent) -> None:
        """Waits while much is still unsent, unless this is a callback that the sending waits for."""
        with self._lock:
            while len(self._unsent) >= _MOST_UNSENT or self._unsent_bytes > _MOST_UNSENT_BYTES:
                if threading.current_thread() in self._threads:
                    break
                self._progress.wait()
            self._check_open()
            self._unsent.append(call)
            self._unsent_bytes += call.weight
            self._to_send.notify()
            if not self._threads:
                for work in (self._send_all, self._listen, self._keep_alive):
                    thread = threading.Thread(None, self._run, "dibs executor", (work,), daemon=True)
                    self._threads.append(thread)
                    thread.start()

    def _cancelled(self, future: Future[Any]) -> None:
        if os.getpid() == self.pid and future.id:
            with self._lock:
                self._cancels.append(future.id)
                self._to_send.notify()

    def pending(self) -> list[Future[Any]]:
        with self._lock:
            sent = (future for batch in self._sent.values() for future in batch.futures.values())
            return [*sent, *(call.future for call in self._unsent)]

    def cancel_all(self, force: bool) -> None:
        """The last first, so that none starts in place of one that has just been cancelled."""
        for future in reversed(self.pending()):
            future.cancel(force=force)

    def close(self) -> None:
        """Takes no more calls. The threads end once those that it has are over."""
        if os.getpid() == self.pid:
            with self._lock:
                self._closed = True
                self._to_send.notify()
                if not self._threads:
                    self._over.set()

    def join(self, timeout_s: float | None = None) -> None:
        if threading.current_thread() not in self._threads and self._over.wait(timeout_s):
            for thread in self._threads:
                thread.join(1)

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            with self._lock:
                self._broken, pending = self._broken or error, self.pending()
                self._unsent.clear()
                self._unsent_bytes = 0
                self._to_send.notify()
                self._progress.notify_all()
            for future in pending:
                futures.fail(future, error)
        finally:
            with self._lock:
                self._over.set()
            self._awaiting.set()
            self._connection.hang_up()
            self._connection.close()

    def _send_all(self) -> None:
        most = BATCH_CALLS
        while True:
            with self._lock:
                while not (self._unsent or self._cancels or self._broken):
                    if self._closed and not self._sent:
                        return
                    self._to_send.wait()
                if self._broken:
                    return
                cancels = self._take_cancels()
                batch = [] if cancels else self._take(most)
            self._connection.act("cancel", cancels)
            if batch:
                most = min(BATCH_CALLS, 2 * most) if self._send(batch) else max(1, len(batch) // 2)

    def _take_cancels(self) -> list[str]:
        """A job of which nothing is wanted goes as a whole."""
        tasks, self._cancels = self._cancels, []
        jobs = {task.partition(".")[0] for task in tasks}
        whole = {
            sent.id
            for sent in (self._sent.values() if jobs else ())
            if sent.id in jobs and all(future.done() for future in sent.futures.values())
        }
        return [*filter(None, whole), *(task for task in tasks if task.partition(".")[0] not in whole)]

    def _take(self, most: int) -> list[Unsent]:
        batch = batching.take(self._unsent, most)
        self._unsent_bytes -= sum(call.weight for call in batch)
        self._progress.notify_all()
        if batch := [call for call in batch if not call.future.cancelled()]:
            self._sent[self._number] = _Sent(batch)
            self._awaiting.set()
        return batch

    def _send(self, batch: list[Unsent]) -> bool:
        """False if the site had no room for it, and it waits to be sent again."""
        sent = self._sent[self._number]
        about = self._about | {"number": self._number, "path": self._path()}
        call, files = batching.request(self._spec, about, batch)
        try:
            taken = self._connection.post(call, files)
        except UnreachableError:
            raise
        except DibsError as error:
            with self._lock:
                del self._sent[self._number]
                if again := isinstance(error, BusyError) and bool(len(batch) > 1 or self._sent):
                    self._unsent.extendleft(reversed(batch))
                    self._unsent_bytes += sum(call.weight for call in batch)
            for unsent in () if again else batch:
                futures.fail(unsent.future, error)
            time.sleep(_BUSY_S if again and len(batch) == 1 else 0)
            return not again
        with self._lock:
            self._number += 1
            self._name(sent, taken["id"])
            self._keepalive_s = taken["keepalive_s"] or self._keepalive_s
        return True

    def _name(self, sent: _Sent, job_id: str) -> None:
        """Either the answer or the first news may bring the id."""
        if sent.id is None:
            sent.id = job_id
            for position, future in sent.futures.items():
                future.id = f"{job_id}.{position + 1}"
                if future.cancelled():
                    self._cancelled(future)

    def _listen(self) -> None:
        stream: ResumableStream[BatchUpdateJson] = ResumableStream(None, self._connection.remote)
        while not self._over.is_set():
            with self._lock:
                known = [number for number in self._sent if number < self._number]
                request = requests.watch_calls(self._about["executor"], known, self._number)
            with suppress(UnreachableError):
                for line in self._connection.lines(stream.resumed(request)):
                    if self._over.is_set():
                        return
                    if news := stream.read(line):
                        self._hear(news)
            self._connection.close()
            with self._lock:
                if idle := not (self._sent or self._over.is_set()):
                    self._awaiting.clear()
            if idle:  # An outage in which no call waits does no harm, however long it is.
                self._awaiting.wait()
                stream.read(b"")
            self._over.wait(stream.lost())

    def _hear(self, news: BatchUpdateJson) -> None:
        """After a broken stream it may be told again what it knows."""
        with self._lock:
            if (sent := self._sent.get(news["batch"])) is None:
                return
            self._name(sent, news["id"])
        for started in filter(None, map(sent.futures.get, news["running"])):
            futures.mark_started(started)
        for ending in news["ended"]:
            if future := sent.futures.get(ending["position"]):
                futures.settle(future, ending, self._connection.fetch)
        with self._lock:
            for ending in news["ended"]:
                sent.futures.pop(ending["position"], None)
            if not sent.futures:
                self._sent.pop(news["batch"], None)
                if self._closed:
                    self._to_send.notify()

    def _keep_alive(self) -> None:
        said_at = time.monotonic()
        while not self._over.wait(0.25):
            if time.monotonic() - said_at >= min(self._keepalive_s / 4, _LONGEST_SILENCE_S):
                with self._lock:
                    said_at, ids = time.monotonic(), [sent.id for sent in self._sent.values() if sent.id]
                self._connection.act("keepalive", ids)

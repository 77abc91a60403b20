"""Runs an executor's threads: one sends calls, one receives their results, and one sends keepalives."""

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
from dibs.client.functions.caller_modules import ImportPath, ReloadCounter
from dibs.client.functions.connection import ExecutorConnection
from dibs.client.futures import Future
from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.client.http.recovery import ResumableStream
from dibs.client.http.requests import Json
from dibs.model import limits
from dibs.model.errors import BusyError, DibsError, UnreachableError
from dibs.model.jobs.function_calls import BATCH_CALLS

if TYPE_CHECKING:
    from dibs.client.http.answers import BatchUpdateJson

_MAX_UNSENT, _MAX_UNSENT_BYTES = 4 * BATCH_CALLS, 64 * 2**20
_BUSY_PAUSE_S = 0.2
_KEEPALIVE_EVERY_S = 10.0


class _SentBatch:
    def __init__(self, batch: list[Unsent]) -> None:
        self.id: str | None = None
        self.futures = {position: call.future for position, call in enumerate(batch)}
        """The futures whose ending the server has not reported yet, by position in the batch."""


class CallDispatcher:
    """Sends an executor's calls to the server in batches, and completes their futures.

    Each batch becomes one job, with one task for each call. The threads start with the first call.
    """

    def __init__(
        self, connection: Connection, spec: Json, max_workers: int | None, initializer: bytes | None
    ) -> None:
        self.pid = os.getpid()
        self.detached = not spec["keepalive"]
        """Whether the calls are meant to outlive this program."""
        self._connection = ExecutorConnection(connection)
        self._spec = spec
        self._path, self._reloads = ImportPath(), ReloadCounter()
        self._initializer = batching.Initializer(initializer) if initializer else None
        self._batch_fields: Json = {"executor": os.urandom(12).hex(), "python": batching.PYTHON}
        if max_workers:
            self._batch_fields["max_workers"] = min(max_workers, limits.ARRAY_TASKS)
        # The lock is re-entrant because the garbage collector may close an executor from any thread, even
        # one that holds the lock.
        self._lock = threading.RLock()
        self._to_send, self._progress = threading.Condition(self._lock), threading.Condition(self._lock)
        self._unsent: deque[Unsent] = deque()
        self._unsent_bytes = 0
        self._sent: dict[int, _SentBatch] = {}
        self._next_number = 0
        self._cancels: list[str] = []
        self._keepalive_s = _KEEPALIVE_EVERY_S
        self._closed = self._sending = False
        self._failure: BaseException | None = None
        self._finished, self._has_sent_calls = threading.Event(), threading.Event()
        self._threads: list[threading.Thread] = []

    def check(self) -> None:
        """Asks the server to validate the options, and raises the error that every call would fail with."""
        try:
            self._connection.call(requests.preview({"steps": {"": self._spec}}))
        finally:
            self._connection.close()

    def future(self) -> Future[Any]:
        self._check_open()
        return Future(self._on_cancel)

    def _check_open(self) -> None:
        if os.getpid() != self.pid:
            raise RuntimeError("an executor cannot be used after a fork: make one in this process")
        if self._failure:
            raise self._failure
        if self._closed:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def add(self, call: Unsent) -> None:
        """Queues a call to be sent, and first waits if too many calls or bytes are still unsent.

        A future's callback runs on one of the dispatcher's own threads. It does not wait, because that could
        block the sending that it waits for.
        """
        with self._lock:
            while len(self._unsent) >= _MAX_UNSENT or self._unsent_bytes > _MAX_UNSENT_BYTES:
                if threading.current_thread() in self._threads:
                    break
                self._progress.wait()
            self._check_open()
            self._unsent.append(call)
            self._unsent_bytes += call.memory_bytes
            self._to_send.notify()
            if not self._threads:
                for work in (self._send_all, self._listen, self._keep_alive):
                    thread = threading.Thread(None, self._run, "dibs executor", (work,), daemon=True)
                    self._threads.append(thread)
                    thread.start()

    def _on_cancel(self, future: Future[Any]) -> None:
        if os.getpid() == self.pid and future.id:
            with self._lock:
                self._cancels.append(future.id)
                self._to_send.notify()

    def pending(self) -> list[Future[Any]]:
        with self._lock:
            sent = (future for batch in self._sent.values() for future in batch.futures.values())
            return [*sent, *(call.future for call in self._unsent)]

    def cancel_all(self, force: bool) -> None:
        """Cancels the calls from last to first, so that none starts in place of a cancelled one."""
        for future in reversed(self.pending()):
            future.cancel(force=force)

    def close(self) -> None:
        """Stops accepting calls. The threads end once the accepted calls have ended."""
        if os.getpid() == self.pid:
            with self._lock:
                self._closed = True
                self._to_send.notify()
                if not self._threads:
                    self._finished.set()

    def join(self, timeout_s: float | None = None) -> None:
        """Waits until the calls have ended or, if they are detached, until the server has stored them."""
        if threading.current_thread() in self._threads:
            return
        if self.detached:
            with self._lock:
                self._progress.wait_for(self._all_stored, timeout_s)
        elif self._finished.wait(timeout_s):
            for thread in self._threads:
                thread.join(1)

    def _all_stored(self) -> bool:
        return self._finished.is_set() or not (self._unsent or self._cancels or self._sending)

    def _run(self, work: Callable[[], None]) -> None:
        """Runs one thread's work. When any thread ends, the others end too, and an error fails all calls."""
        try:
            work()
        except BaseException as error:
            with self._lock:
                self._failure, pending = self._failure or error, self.pending()
                self._unsent.clear()
                self._unsent_bytes = 0
                self._to_send.notify()
                self._progress.notify_all()
            for future in pending:
                futures.fail(future, error)
        finally:
            with self._lock:
                self._finished.set()
                self._progress.notify_all()
            self._has_sent_calls.set()
            self._connection.interrupt_stream()
            self._connection.close()

    def _send_all(self) -> None:
        max_calls = BATCH_CALLS
        while True:
            with self._lock:
                self._sending = False
                self._progress.notify_all()
                while not (self._unsent or self._cancels or self._failure):
                    if self._closed and not self._sent:
                        return
                    self._to_send.wait()
                if self._failure:
                    ids = [sent.id for sent in self._sent.values() if sent.id]
                    break
                self._sending, cancels = True, self._take_cancels()
                batch = [] if cancels else self._take(max_calls)
            self._connection.act("cancel", cancels)
            if batch:
                max_calls = min(BATCH_CALLS, 2 * max_calls) if self._send(batch) else max(1, len(batch) // 2)
        if isinstance(self._failure, futures.InitializerError):
            self._connection.act("cancel", ids)

    def _take_cancels(self) -> list[str]:
        """Returns the ids to cancel. A job with no call left to wait for is named in place of its tasks."""
        tasks, self._cancels = self._cancels, []
        jobs = {task.partition(".")[0] for task in tasks}
        whole = {
            sent.id
            for sent in (self._sent.values() if jobs else ())
            if sent.id in jobs and all(future.done() for future in sent.futures.values())
        }
        return [*filter(None, whole), *(task for task in tasks if task.partition(".")[0] not in whole)]

    def _take(self, max_calls: int) -> list[Unsent]:
        batch = batching.take(self._unsent, max_calls)
        self._unsent_bytes -= sum(call.memory_bytes for call in batch)
        self._progress.notify_all()
        if batch := [call for call in batch if not call.future.cancelled()]:
            self._sent[self._next_number] = _SentBatch(batch)
            self._has_sent_calls.set()
        return batch

    def _send(self, batch: list[Unsent]) -> bool:
        """Sends a batch. Returns False if the site's queue was full, and the calls wait to be sent again."""
        sent = self._sent[self._next_number]
        fields = self._batch_fields | {"number": self._next_number, "path": self._path()}
        spec = self._spec
        if reloads := self._reloads():  # Calls with another environment get another interpreter.
            spec = spec | {"env": spec.get("env", {}) | {"DIBS_RELOADS": str(reloads)}}
        call, files = batching.request(spec, fields, batch, self._initializer)
        try:
            accepted = self._connection.post(call, files)
        except UnreachableError:
            raise
        except DibsError as error:
            with self._lock:
                del self._sent[self._next_number]
                if again := isinstance(error, BusyError) and bool(len(batch) > 1 or self._sent):
                    self._unsent.extendleft(reversed(batch))
                    self._unsent_bytes += sum(call.memory_bytes for call in batch)
            for unsent in () if again else batch:
                futures.fail(unsent.future, error)
            time.sleep(_BUSY_PAUSE_S if again and len(batch) == 1 else 0)
            return not again
        with self._lock:
            self._next_number += 1
            self._assign_ids(sent, accepted["id"])
            self._keepalive_s = accepted["keepalive_s"] or self._keepalive_s
        return True

    def _assign_ids(self, sent: _SentBatch, job_id: str) -> None:
        """Gives each future its task's id. The job's id comes with the answer or the first update."""
        if sent.id is None:
            sent.id = job_id
            for position, future in sent.futures.items():
                future.id = f"{job_id}.{position + 1}"
                if future.cancelled():
                    self._on_cancel(future)

    def _listen(self) -> None:
        stream: ResumableStream[BatchUpdateJson] = ResumableStream(None, self._connection.remote)
        while not self._finished.is_set():
            with self._lock:
                known = [number for number in self._sent if number < self._next_number]
                request = requests.watch_calls(self._batch_fields["executor"], known, self._next_number)
            with suppress(UnreachableError):
                for line in self._connection.lines(stream.resumed(request)):
                    if self._finished.is_set():
                        return
                    if update := stream.read(line):
                        self._on_update(update)
            self._connection.close()
            with self._lock:
                if idle := not (self._sent or self._finished.is_set()):
                    self._has_sent_calls.clear()
            if idle:  # While no call is waiting, an outage may last for any length of time.
                self._has_sent_calls.wait()
                stream.read(b"")
            self._finished.wait(stream.lost())

    def _on_update(self, update: BatchUpdateJson) -> None:
        """Applies one line of the stream. After a broken stream, the server may repeat earlier updates."""
        with self._lock:
            if (sent := self._sent.get(update["batch"])) is None:
                return
            self._assign_ids(sent, update["id"])
        for started in filter(None, map(sent.futures.get, update["running"])):
            futures.mark_started(started)
        for ending in update["ended"]:
            if future := sent.futures.get(ending["position"]):
                futures.complete(future, ending, self._connection.fetch)
                if (
                    self._initializer
                    and not future.cancelled()
                    and isinstance(error := future.exception(), futures.InitializerError)
                ):
                    raise error  # This fails every other future too.
        with self._lock:
            for ending in update["ended"]:
                sent.futures.pop(ending["position"], None)
            if not sent.futures:
                self._sent.pop(update["batch"], None)
                if self._closed:
                    self._to_send.notify()

    def _keep_alive(self) -> None:
        sent_at = time.monotonic()
        while not self._finished.wait(0.25):
            if time.monotonic() - sent_at >= min(self._keepalive_s / 4, _KEEPALIVE_EVERY_S):
                with self._lock:
                    sent_at, ids = time.monotonic(), [sent.id for sent in self._sent.values() if sent.id]
                self._connection.act("keepalive", [] if self.detached else ids)

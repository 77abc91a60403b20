"""Defines the Python API for asyncio. It mirrors `dibs.client.sync`, where each method is described."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import closing, nullcontext, suppress
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from dibs.client import bookings, handles, job_input, selection, sync
from dibs.client.bookings import BookingHandle, BookingOptions, MoveOptions, ResizeOptions
from dibs.client.files.submission import send_files
from dibs.client.handles import ExecutorOptions, Handle, LeaseHandle, Timeout
from dibs.client.http import requests
from dibs.client.http.async_connection import AsyncConnection
from dibs.client.http.requests import ApiRequest
from dibs.client.job_input import InputSource
from dibs.client.logs import LogOptions, LogView
from dibs.client.options import (
    Command,
    Duration,
    JobOptions,
    JobRef,
    JobRefs,
    LeaseOptions,
    Moment,
    NeedsOptions,
    Path,
    UpdateOptions,
    ids,
    texts,
)
from dibs.client.selection import Filters, RetryOptions
from dibs.model.errors import DibsError
from dibs.system.home import Home

if TYPE_CHECKING:
    from subprocess import CompletedProcess

    from dibs.client.executor import Executor
    from dibs.client.http.answers import BookedJson, BookingJson, JobJson, LeaseJson
    from dibs.client.tunnels.ports import PortForward

T = TypeVar("T")


async def _submit(connection: AsyncConnection, request: ApiRequest[T]) -> T:
    if request.specs_with_files():
        with closing(connection.blocking()) as blocking:
            await asyncio.to_thread(send_files, blocking, request, sync.log_note)
    return sync.with_notes_logged(await connection.call(request))


async def _output(connection: AsyncConnection, view: LogView) -> AsyncIterator[bytes]:
    for request in view.requests():
        async for chunk in connection.follow(request):
            if data := view.feed(chunk):
                yield data
    if rest := view.finish():
        yield rest


async def _text(blocks: AsyncIterator[bytes]) -> str:
    return b"".join([block async for block in blocks]).decode(errors="replace")


def _executor(connection: AsyncConnection, options: Mapping[str, Any]) -> "Executor":
    from dibs.client.executor import Executor

    return Executor(connection.blocking(), options)


async def _exec(
    connection: AsyncConnection, id: str, command: Command, shell: bool, input: bytes | str, timeout: Timeout
) -> "CompletedProcess[bytes]":
    from dibs.client.tunnels import commands

    with closing(connection.blocking()) as blocking:
        return await commands.run(blocking, id, command, shell, input, timeout)


class AsyncClient:
    """The asyncio form of `Client`. Each method that waits for the server is a coroutine."""

    def __init__(self, home: Path | None = None, *, token: str | None = None) -> None:
        self._connection = AsyncConnection(Home(home), token)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._connection.close()

    async def submit(self, command: Command, **options: Unpack[JobOptions]) -> "AsyncJob":
        request = await asyncio.to_thread(handles.submit, command, options)
        return AsyncJob(self._connection, await _submit(self._connection, request))

    async def submit_file(self, path: Path, **options: Unpack[JobOptions]) -> dict[str, "AsyncJob"]:
        answer = await _submit(self._connection, await asyncio.to_thread(handles.submit_file, path, options))
        return {step: AsyncJob(self._connection, info) for step, info in answer["jobs"].in_full().items()}

    async def job(self, id: JobRef) -> "AsyncJob":
        return AsyncJob(self._connection, await self._connection.call(requests.show(ids(id)[0])))

    async def jobs(
        self,
        ids: JobRefs = None,
        *,
        all: bool = False,
        state: str | Iterable[str] | None = None,
        user: str | None = None,
        worker: str | None = None,
        name: str | None = None,
        since: Moment = None,
        build: str | None = None,
    ) -> list["AsyncJob"]:
        if ids is None and name is None and since is None and build is None:
            found = await self._connection.list_jobs(requests.jobs(all, state, user, worker))
        elif (named := selection.named(ids)) is None:
            return []
        else:
            filters = {"state": state, "user": user, "name": name, "since": since, "build": build}
            search = selection.find("list", named, filters, ended=all, worker=worker)
            pages = selection.pages(await self._connection.call(search))
            found = [info for page in pages for info in await self._connection.call(page)]
        return [AsyncJob(self._connection, info) for info in found]

    async def wait(
        self, jobs: JobRefs = None, timeout: Timeout = None, **filters: Unpack[Filters]
    ) -> list["AsyncJob"]:
        chosen = [] if jobs is None else texts(jobs)
        if (chosen or jobs is None) and selection.is_needed(named := ids(chosen), filters):
            found = await self._connection.call(selection.to_wait_for(named, filters))
            chosen = selection.awaited(found, named, filters)
        if chosen:
            async for _ in self._connection.follow(requests.watch(ids(chosen)), handles.seconds(timeout)):
                pass
        return [await (job.refresh() if isinstance(job, AsyncJob) else self.job(job)) for job in chosen]

    async def cancel(
        self,
        jobs: JobRefs = None,
        *,
        force: bool = False,
        reason: str | None = None,
        **filters: Unpack[Filters],
    ) -> list[str]:
        return await self._change(selection.cancel(force, reason), jobs, filters)

    async def hold(
        self, jobs: JobRefs = None, *, reason: str | None = None, **filters: Unpack[Filters]
    ) -> list[str]:
        return await self._change(selection.hold(reason), jobs, filters)

    async def unhold(self, jobs: JobRefs = None, **filters: Unpack[Filters]) -> list[str]:
        return await self._change(selection.unhold(), jobs, filters)

    async def pause(
        self, jobs: JobRefs = None, *, reason: str | None = None, **filters: Unpack[Filters]
    ) -> list[str]:
        return await self._change(selection.pause(reason), jobs, filters)

    async def resume(self, jobs: JobRefs = None, **filters: Unpack[Filters]) -> list[str]:
        return await self._change(selection.resume(), jobs, filters)

    async def retry(
        self,
        jobs: JobRefs = None,
        *,
        reason: str | None = None,
        time: Duration = None,
        **given: Unpack[RetryOptions],
    ) -> list[str]:
        change, filters = selection.retry(reason, time, given)
        return await self._change(change, jobs, filters)

    async def _change(self, change: selection.Change, jobs: JobRefs, filters: Mapping[str, Any]) -> list[str]:
        if (named := selection.named(jobs)) is None:
            return []
        search = change.find(named, filters)
        found = sync.with_notes_logged(await self._connection.call(search))
        if found["ids"]:
            await self._connection.call(change.of(search, found))
        return found["ids"]

    async def logs(self, jobs: JobRefs, **options: Unpack[LogOptions]) -> str:
        return await _text(self.stream(jobs, follow=False, **options))

    def stream(
        self, jobs: JobRefs, *, follow: bool = True, **options: Unpack[LogOptions]
    ) -> AsyncIterator[bytes]:
        return _output(self._connection, LogView(ids(jobs), follow, options))

    def lease(self, **options: Unpack[LeaseOptions]) -> "AsyncLease":
        return AsyncLease(self._connection, handles.take_lease(options))

    async def book(self, **options: Unpack[BookingOptions]) -> "AsyncBooking":
        booked = await _submit(self._connection, requests.add_booking(bookings.spec(options)))
        return AsyncBooking(self._connection, bookings.own_part(booked))

    async def check_booking(self, **options: Unpack[BookingOptions]) -> dict[str, Any]:
        return dict(await self._connection.call(requests.check_booking(bookings.spec(options))))

    async def booking(self, id: JobRef) -> "AsyncBooking":
        return AsyncBooking(self._connection, await self._connection.call(requests.show_booking(ids(id)[0])))

    async def bookings(self, *, all: bool = False) -> list["AsyncBooking"]:
        return [
            AsyncBooking(self._connection, info)
            for info in await self._connection.call(requests.bookings(all))
        ]

    def executor(self, **options: Unpack[ExecutorOptions]) -> "Executor":
        """Returns an executor. Enter it with `async with`, and pass it to the loop's `run_in_executor`."""
        return _executor(self._connection, options)

    async def stats(
        self, id: JobRef | None = None, *, user: str | None = None, worker: str | None = None
    ) -> list[dict[str, Any]]:
        request = handles.stats(None if id is None else ids(id)[0], user, worker)
        return [dict(one) for one in await self._connection.call(request)]

    async def workers(self) -> list[dict[str, Any]]:
        return [dict(worker) for worker in await self._connection.call(requests.workers())]


class AsyncJob(Handle):
    """The asyncio form of `Job`. Each method is a coroutine, except `stream`, which is for `async for`."""

    def __init__(self, connection: AsyncConnection, info: "JobJson") -> None:
        super().__init__(info)
        self._connection = connection

    async def refresh(self) -> Self:
        self._job = await self._connection.call(requests.show(self.id))
        return self

    async def wait(self, timeout: Timeout = None) -> Self:
        async for _ in self._connection.follow(requests.watch([self.id]), handles.seconds(timeout)):
            pass
        return await self.refresh()

    async def logs(self, **options: Unpack[LogOptions]) -> str:
        return await _text(self.stream(follow=False, **options))

    def stream(self, *, follow: bool = True, **options: Unpack[LogOptions]) -> AsyncIterator[bytes]:
        return _output(self._connection, LogView([self.id], follow, options))

    async def send_input(self, source: InputSource, *, close: bool = True) -> None:
        with closing(self._connection.blocking()) as connection:
            await asyncio.to_thread(job_input.send_input, connection, self.id, source, close)

    async def send_keys(self, keys: bytes | str, *, size: tuple[int, int] | None = None) -> None:
        with closing(self._connection.blocking()) as connection:
            await asyncio.to_thread(job_input.send_keys, connection, self.id, keys, size)

    async def fetch(self, to: Path = ".") -> list[str]:
        with closing(self._connection.blocking()) as connection:
            return await asyncio.to_thread(sync.fetch, connection, self.id, to)

    async def result(self, timeout: Timeout = None) -> Any:
        from dibs.client.functions import results

        await self.wait(timeout)
        return await asyncio.to_thread(results.fetch, self._connection.blocking(), self.id)

    async def tasks(self, *, state: str | None = None) -> list["AsyncJob"]:
        found = await self._connection.list_jobs(requests.tasks(self.id, state))
        return [AsyncJob(self._connection, info) for info in found]

    async def why(self) -> dict[str, Any]:
        return dict(await self._connection.call(requests.why(self.id)))

    async def stats(self) -> list[dict[str, Any]]:
        return [dict(one) for one in await self._connection.call(requests.stats_of(self.id))]

    async def stats_history(self, *, attempt: int | None = None) -> dict[str, Any]:
        return dict(await self._connection.call(requests.stats_history(self.id, attempt)))

    async def exec(
        self, command: Command, *, shell: bool = False, input: bytes | str = b"", timeout: Timeout = None
    ) -> "CompletedProcess[bytes]":
        return await _exec(self._connection, self.id, command, shell, input, timeout)

    def forward(self, remote: int, *, local: int = 0) -> "PortForward":
        """Returns a forwarded port, for use with `async with`."""
        return sync.port_forward(self._connection.blocking(), self.id, remote, local)

    async def cancel(self, *, force: bool = False, reason: str | None = None) -> Self:
        return await self._change(requests.cancel([self.id], force, reason))

    async def hold(self, *, reason: str | None = None) -> Self:
        return await self._change(requests.hold([self.id], reason))

    async def unhold(self) -> Self:
        return await self._change(requests.act("unhold", [self.id]))

    async def pause(self, *, reason: str | None = None) -> Self:
        return await self._change(requests.pause([self.id], reason))

    async def resume(self) -> Self:
        return await self._change(requests.act("resume", [self.id]))

    async def requeue(self) -> Self:
        return await self._change(requests.act("requeue", [self.id]))

    async def retry(
        self, *, reason: str | None = None, time: Duration = None, **needs: Unpack[NeedsOptions]
    ) -> Self:
        return await self._change(handles.retry([self.id], reason, time, needs))

    async def rerun(
        self,
        command: Command | None = None,
        *,
        without: str | Iterable[str] = (),
        fresh_env: bool = False,
        **changes: Unpack[JobOptions],
    ) -> "AsyncJob":
        with closing(self._connection.blocking()) as connection:
            copy = await asyncio.to_thread(
                sync.rerun, connection, self.id, command, changes, without, fresh_env
            )
        return AsyncJob(self._connection, copy)

    async def update(self, **changes: Unpack[UpdateOptions]) -> Self:
        return await self._change(handles.update(self.id, changes))

    async def _change(self, request: ApiRequest[object]) -> Self:
        await self._connection.call(request)
        return await self.refresh()


class AsyncLease(LeaseHandle):
    """The asyncio form of `Lease`, for use with `async with`."""

    def __init__(self, connection: AsyncConnection, take: "ApiRequest[LeaseJson]") -> None:
        super().__init__()
        self._connection = connection
        self._take = take

    async def __aenter__(self) -> Self:
        info = None
        with handles.at_busy_peers(self._take):
            info = await self._connection.call(self._take)
        if info is None or info["state"] == "waiting":
            try:
                (info,) = [
                    one async for one in self._connection.follow(handles.await_lease(self._take, info))
                ]
            except BaseException:
                if info:
                    with suppress(DibsError):
                        await self._connection.call(requests.release_lease(info["id"]))
                raise
        self._lease = info
        self._check()
        self._renewing = asyncio.create_task(self._keep_renewing())
        return self

    async def _keep_renewing(self) -> None:
        while self._lease["state"] == "active":
            await asyncio.sleep(self._renew_every_s)
            with suppress(DibsError):
                await self._connection.call(requests.renew_lease(self.id))

    async def _verify(self) -> None:
        self._lease = await self._connection.call(requests.show_lease(self.id))
        self._check()

    async def __aexit__(self, kind: object, *_: object) -> None:
        self._renewing.cancel()
        with suppress(DibsError) if kind else nullcontext():
            await self._verify()
            self._lease = await self._connection.call(requests.release_lease(self.id))

    async def submit(self, command: Command, **options: Unpack[JobOptions]) -> AsyncJob:
        await self._verify()
        request = await asyncio.to_thread(handles.submit, command, {**options, "lease": self.id})
        return AsyncJob(self._connection, await _submit(self._connection, request))

    def executor(self, **options: Unpack[ExecutorOptions]) -> "Executor":
        self._check()
        return _executor(self._connection, {**options, "lease": self.id})

    async def stats(self) -> list[dict[str, Any]]:
        return [dict(one) for one in await self._connection.call(requests.stats_of(self.id))]

    async def stats_history(self) -> dict[str, Any]:
        return dict(await self._connection.call(requests.stats_history(self.id)))

    async def exec(
        self, command: Command, *, shell: bool = False, input: bytes | str = b"", timeout: Timeout = None
    ) -> "CompletedProcess[bytes]":
        return await _exec(self._connection, self.id, command, shell, input, timeout)

    def forward(self, remote: int, *, local: int = 0) -> "PortForward":
        """Returns a forwarded port, for use with `async with`."""
        return sync.port_forward(self._connection.blocking(), self.id, remote, local)


class AsyncBooking(BookingHandle):
    """The asyncio form of `Booking`."""

    def __init__(self, connection: AsyncConnection, info: "BookingJson") -> None:
        super().__init__(info)
        self._connection = connection

    async def refresh(self) -> Self:
        return self._adopt(await self._connection.call(requests.show_booking(self.id)))

    async def move(self, **options: Unpack[MoveOptions]) -> Self:
        return await self._change(bookings.move(self.id, options))

    async def extend(self, by: Duration, *, preempt: bool = False, series: bool = False) -> Self:
        return await self._change(bookings.extend(self.id, by, preempt, series))

    async def shorten(self, by: Duration, *, series: bool = False) -> Self:
        return await self._change(bookings.shorten(self.id, by, series))

    async def resize(self, **options: Unpack[ResizeOptions]) -> Self:
        return await self._change(requests.change_booking(self.id, bookings.changes(options)))

    async def check_resize(self, **options: Unpack[ResizeOptions]) -> dict[str, Any]:
        return dict(
            await self._connection.call(requests.check_booking_change(self.id, bookings.changes(options)))
        )

    async def cancel(self, *, only: bool = False) -> Self:
        return self._adopt(await self._connection.call(requests.cancel_booking(self.id, only)))

    async def stats_history(self) -> dict[str, Any]:
        return dict(await self._connection.call(requests.stats_history(self.id)))

    async def _change(self, request: "ApiRequest[BookedJson]") -> Self:
        return self._adopt(bookings.own_part(await self._connection.call(request), self.id))

"""Defines `Client`, `Job` and `Lease`, the Python API for ordinary, blocking code."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, cast

from dibs.client import bookings, handles, job_input, selection
from dibs.client.bookings import BookingHandle, BookingOptions, MoveOptions, ResizeOptions
from dibs.client.files.submission import send_files
from dibs.client.handles import ExecutorOptions, Handle, LeaseHandle, Timeout
from dibs.client.http import requests
from dibs.client.http.autostart import remote_site
from dibs.client.http.connection import Connection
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


class Client:
    """Submits jobs to one site and looks them up.

    The client uses the site that a token names. It takes the `token` argument first, then DIBS_TOKEN, then
    the token that `dibs login` saved. Without any token it uses the site in `home`, which is DIBS_HOME by
    default, and starts that site's server if none is running.
    """

    def __init__(self, home: Path | None = None, *, token: str | None = None) -> None:
        self._connection = Connection(Home(home), remote=remote_site(Home(home), token))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connections to the server. Jobs keep running."""
        self._connection.close()

    def submit(self, command: Command, **options: Unpack[JobOptions]) -> "Job":
        """Queues a job. The keywords are the options of `dibs submit`."""
        return Job(self._connection, _submit(self._connection, handles.submit(command, options)))

    def submit_file(self, path: Path, **options: Unpack[JobOptions]) -> dict[str, "Job"]:
        """Queues all the steps of a job file, or none of them. Returns the jobs by step name."""
        answer = _submit(self._connection, handles.submit_file(path, options))
        return {step: Job(self._connection, info) for step, info in answer["jobs"].in_full().items()}

    def job(self, id: JobRef) -> "Job":
        """Looks up a job by its id, or one task by an id such as `12.7`."""
        return Job(self._connection, self._connection.call(requests.show(ids(id)[0])))

    def jobs(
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
    ) -> list["Job"]:
        """Lists the jobs that have not ended, oldest first.

        `ids` may hold ranges, such as `"10-20"`. With `ids`, `all`, `state` or `since`, jobs that have ended
        are listed too. The actions of builds are listed only with `ids`, `name` or `build`.
        """
        if ids is None and name is None and since is None and build is None:
            found = list(self._connection.list_jobs(requests.jobs(all, state, user, worker)))
        elif (named := selection.named(ids)) is None:
            return []
        else:
            filters = {"state": state, "user": user, "name": name, "since": since, "build": build}
            search = selection.find("list", named, filters, ended=all, worker=worker)
            pages = selection.pages(self._connection.call(search))
            found = [info for page in pages for info in self._connection.call(page)]
        return [Job(self._connection, info) for info in found]

    def wait(self, jobs: JobRefs = None, timeout: Timeout = None, **filters: Unpack[Filters]) -> list["Job"]:
        """Waits until all the jobs that are named or selected have ended, in any way, and returns them.

        Raises WaitTimeoutError if the timeout passes first.
        """
        chosen = [] if jobs is None else texts(jobs)
        if (chosen or jobs is None) and selection.is_needed(named := ids(chosen), filters):
            found = self._connection.call(selection.to_wait_for(named, filters))
            chosen = selection.awaited(found, named, filters)
        if chosen:
            for _ in self._connection.follow(requests.watch(ids(chosen)), handles.seconds(timeout)):
                pass
        return [(job.refresh() if isinstance(job, Job) else self.job(job)) for job in chosen]

    def cancel(
        self,
        jobs: JobRefs = None,
        *,
        force: bool = False,
        reason: str | None = None,
        **filters: Unpack[Filters],
    ) -> list[str]:
        """Cancels the jobs and tasks that are named or selected, without asking, and returns their ids.

        `jobs` may hold ranges, such as `"10-20"`. The filters are those of `dibs cancel`.
        """
        return self._change(selection.cancel(force, reason), jobs, filters)

    def hold(
        self, jobs: JobRefs = None, *, reason: str | None = None, **filters: Unpack[Filters]
    ) -> list[str]:
        return self._change(selection.hold(reason), jobs, filters)

    def unhold(self, jobs: JobRefs = None, **filters: Unpack[Filters]) -> list[str]:
        return self._change(selection.unhold(), jobs, filters)

    def pause(
        self, jobs: JobRefs = None, *, reason: str | None = None, **filters: Unpack[Filters]
    ) -> list[str]:
        """Pauses the running jobs and tasks that are named or selected, and returns their ids."""
        return self._change(selection.pause(reason), jobs, filters)

    def resume(self, jobs: JobRefs = None, **filters: Unpack[Filters]) -> list[str]:
        return self._change(selection.resume(), jobs, filters)

    def retry(
        self,
        jobs: JobRefs = None,
        *,
        reason: str | None = None,
        time: Duration = None,
        **given: Unpack[RetryOptions],
    ) -> list[str]:
        change, filters = selection.retry(reason, time, given)
        return self._change(change, jobs, filters)

    def _change(self, change: selection.Change, jobs: JobRefs, filters: Mapping[str, Any]) -> list[str]:
        if (named := selection.named(jobs)) is None:
            return []
        search = change.find(named, filters)
        found = with_notes_logged(self._connection.call(search))
        if found["ids"]:
            self._connection.call(change.of(search, found))
        return found["ids"]

    def logs(self, jobs: JobRefs, **options: Unpack[LogOptions]) -> str:
        """Returns the output so far of several jobs or tasks, as `dibs logs` prints it."""
        return b"".join(self.stream(jobs, follow=False, **options)).decode(errors="replace")

    def stream(self, jobs: JobRefs, *, follow: bool = True, **options: Unpack[LogOptions]) -> Iterator[bytes]:
        """Yields the output of several jobs or tasks as it is written, as `dibs logs --follow` prints it."""
        return _output(self._connection, LogView(ids(jobs), follow, options))

    def lease(self, **options: Unpack[LeaseOptions]) -> "Lease":
        """Returns a lease, which holds resources for the length of a `with` block.

        The keywords are the options of `dibs lease take`.
        """
        return Lease(self._connection, handles.take_lease(options))

    def book(self, **options: Unpack[BookingOptions]) -> "Booking":
        """Books capacity, and returns the first booking. The keywords are the options of `dibs book add`."""
        booked = _submit(self._connection, requests.add_booking(bookings.spec(options)))
        return Booking(self._connection, bookings.own_part(booked))

    def check_booking(self, **options: Unpack[BookingOptions]) -> dict[str, Any]:
        """Says whether a booking could be made, as `dibs book check --json` prints it."""
        return dict(self._connection.call(requests.check_booking(bookings.spec(options))))

    def booking(self, id: JobRef) -> "Booking":
        return Booking(self._connection, self._connection.call(requests.show_booking(ids(id)[0])))

    def bookings(self, *, all: bool = False) -> list["Booking"]:
        """Lists the bookings in the order of their start. `all` includes those that are over."""
        return [Booking(self._connection, info) for info in self._connection.call(requests.bookings(all))]

    def executor(self, **options: Unpack[ExecutorOptions]) -> "Executor":
        """Returns a `concurrent.futures.Executor` that runs each call as a task with these options."""
        from dibs.client import executor

        return executor.checked(self._connection, options)

    def stats(
        self, id: JobRef | None = None, *, user: str | None = None, worker: str | None = None
    ) -> list[dict[str, Any]]:
        """Lists what each running attempt and lease is using, as `dibs stats --json` prints it."""
        request = handles.stats(None if id is None else ids(id)[0], user, worker)
        return [dict(one) for one in self._connection.call(request)]

    def workers(self) -> list[dict[str, Any]]:
        """Lists the workers, as `dibs worker ls --json` prints them."""
        return [dict(worker) for worker in self._connection.call(requests.workers())]


class Job(Handle):
    """A job or one of its tasks, with methods to wait for it, read its output and change it."""

    def __init__(self, connection: Connection, info: "JobJson") -> None:
        super().__init__(info)
        self._connection = connection

    def refresh(self) -> Self:
        self._job = self._connection.call(requests.show(self.id))
        return self

    def wait(self, timeout: Timeout = None) -> Self:
        """Waits until the job has ended, successfully or not.

        Raises WaitTimeoutError if the timeout passes first.
        """
        for _ in self._connection.follow(requests.watch([self.id]), handles.seconds(timeout)):
            pass
        return self.refresh()

    def logs(self, **options: Unpack[LogOptions]) -> str:
        """Returns the job's output so far, as text. The keywords are the options of `dibs logs`."""
        return b"".join(self.stream(follow=False, **options)).decode(errors="replace")

    def stream(self, *, follow: bool = True, **options: Unpack[LogOptions]) -> Iterator[bytes]:
        """Yields the job's output byte for byte as it is written, until the job ends.

        With `follow=False` it stops at the end of what has been written so far.
        """
        return _output(self._connection, LogView([self.id], follow, options))

    def send_input(self, source: InputSource, *, close: bool = True) -> None:
        """Writes bytes, a binary file or blocks of bytes to a job that has `stdin=subprocess.PIPE`.

        It waits while the job is queued or does not read, and stops early if the job ends or closes its
        input. With `close=False`, more can be sent later.
        """
        job_input.send_input(self._connection, self.id, source, close)

    def send_keys(self, keys: bytes | str, *, size: tuple[int, int] | None = None) -> None:
        """Types into the terminal of a job that has `tty=True`. `size` sets its rows and columns."""
        job_input.send_keys(self._connection, self.id, keys, size)

    def fetch(self, to: Path = ".") -> list[str]:
        """Downloads the job's outputs into a folder, and returns their paths."""
        return fetch(self._connection, self.id, to)

    def result(self, timeout: Timeout = None) -> Any:
        """Waits for the function call that this task is, and returns its result or raises its exception."""
        from dibs.client.functions import results

        return results.fetch(self._connection, self.wait(timeout).id)

    def tasks(self, *, state: str | None = None) -> list["Job"]:
        return [
            Job(self._connection, info) for info in self._connection.list_jobs(requests.tasks(self.id, state))
        ]

    def why(self) -> dict[str, Any]:
        """Explains why the job has not started, as `dibs why --json` prints it."""
        return dict(self._connection.call(requests.why(self.id)))

    def stats(self) -> list[dict[str, Any]]:
        """Lists what each of the job's running attempts is using."""
        return [dict(one) for one in self._connection.call(requests.stats_of(self.id))]

    def stats_history(self, *, attempt: int | None = None) -> dict[str, Any]:
        """Returns what one attempt has used over time, as `dibs stats --history --json` prints it."""
        return dict(self._connection.call(requests.stats_history(self.id, attempt)))

    def exec(
        self, command: Command, *, shell: bool = False, input: bytes | str = b"", timeout: Timeout = None
    ) -> "CompletedProcess[bytes]":
        """Runs a command inside the running job, and returns its exit status and its output.

        Raises WaitTimeoutError if the timeout passes first, and the command is then sent SIGHUP.
        """
        return _exec(self._connection, self.id, command, shell, input, timeout)

    def forward(self, remote: int, *, local: int = 0) -> "PortForward":
        """Carries a port on 127.0.0.1 to a port inside the running job, for the length of a `with` block.

        The result's `port` is the local port, which by default is any that is free.
        """
        return port_forward(self._connection, self.id, remote, local)

    def cancel(self, *, force: bool = False, reason: str | None = None) -> Self:
        """Cancels the job, and returns without waiting for it to end.

        A running job first gets its grace period, unless `force` is set, so call `wait` to know that it has
        stopped. The job's owner is shown the `reason`.
        """
        return self._change(requests.cancel([self.id], force, reason))

    def hold(self, *, reason: str | None = None) -> Self:
        return self._change(requests.hold([self.id], reason))

    def unhold(self) -> Self:
        return self._change(requests.act("unhold", [self.id]))

    def pause(self, *, reason: str | None = None) -> Self:
        """Stops the job's processes and frees its CPUs and GPUs, until `resume`."""
        return self._change(requests.pause([self.id], reason))

    def resume(self) -> Self:
        return self._change(requests.act("resume", [self.id]))

    def requeue(self) -> Self:
        """Stops the job's running tasks and queues them again, without using up a retry."""
        return self._change(requests.act("requeue", [self.id]))

    def retry(
        self, *, reason: str | None = None, time: Duration = None, **needs: Unpack[NeedsOptions]
    ) -> Self:
        """Runs the job's failed and cancelled tasks again, with new needs or a new time limit if given."""
        return self._change(handles.retry([self.id], reason, time, needs))

    def rerun(
        self,
        command: Command | None = None,
        *,
        without: str | Iterable[str] = (),
        fresh_env: bool = False,
        **changes: Unpack[JobOptions],
    ) -> "Job":
        """Queues a copy of the job with changes, as `dibs rerun` does, and returns the copy."""
        return Job(self._connection, rerun(self._connection, self.id, command, changes, without, fresh_env))

    def update(self, **changes: Unpack[UpdateOptions]) -> Self:
        """Changes the job's priority, time limit or booking, or the needs and `at` of tasks not yet running.

        `time` is a new limit such as `"2h"`, or an extension such as `"+30m"`.
        """
        return self._change(handles.update(self.id, changes))

    def _change(self, request: ApiRequest[object]) -> Self:
        self._connection.call(request)
        return self.refresh()


def _output(connection: Connection, view: LogView) -> Iterator[bytes]:
    for request in view.requests():
        yield from filter(None, map(view.feed, connection.follow(request)))
    if rest := view.finish():
        yield rest


def log_note(note: str) -> None:
    import logging

    logging.getLogger("dibs").info("%s", note)


def with_notes_logged(answer: T) -> T:
    for note in cast(requests.Json, answer).get("notes", ()):
        log_note(note)
    return answer


def _submit(connection: Connection, request: ApiRequest[T]) -> T:
    send_files(connection, request, log_note)
    return with_notes_logged(connection.call(request))


def rerun(
    connection: Connection,
    job_id: str,
    command: Command | None,
    changes: Mapping[str, Any],
    without: str | Iterable[str],
    fresh_env: bool,
) -> "JobJson":
    from dibs.client.rerun import notes_on_result, workflow

    body, notes = workflow(connection.call(requests.original(job_id)), command, changes, without, fresh_env)
    copy = _submit(connection, requests.submit_workflow(body))["jobs"][""]
    for note in notes + notes_on_result(copy):
        log_note(note)
    return copy


def fetch(connection: Connection, job_id: str, to: Path) -> list[str]:
    from dibs.client.files import outputs, transfers

    return outputs.fetch(connection, job_id, os.fspath(to), log_note, transfers.no_progress)


def _exec(
    connection: Connection, id: str, command: Command, shell: bool, input: bytes | str, timeout: Timeout
) -> "CompletedProcess[bytes]":
    from dibs.client.tunnels import commands

    return commands.blocking(commands.run(connection, id, command, shell, input, timeout))


def port_forward(connection: Connection, id: str, remote: int, local: int) -> "PortForward":
    from dibs.client.tunnels.ports import PortForward

    return PortForward(connection, id, remote, local, log_note)


def acquire(
    connection: Connection,
    take: "ApiRequest[LeaseJson]",
    on_wait: "Callable[[LeaseJson | None], None]" = lambda queued: None,
) -> "LeaseJson":
    """Takes a lease, and returns it once it has stopped waiting.

    If the wait is interrupted, the lease is released, so that it does not hold a place in the queue.
    """
    info = None
    with handles.at_busy_peers(take):
        info = connection.call(take)
    if info is None or info["state"] == "waiting":
        try:
            on_wait(info)
            (info,) = connection.follow(handles.await_lease(take, info))
        except BaseException:
            if info:
                with suppress(DibsError):
                    connection.call(requests.release_lease(info["id"]))
            raise
    return info


class Lease(LeaseHandle):
    """Holds resources for the length of a `with` block.

    The lease is taken when the block begins, and a background thread renews it. When the block ends the lease
    is released, which ends its jobs. If the lease is lost, `submit` and the end of the block raise
    LeaseLostError.
    """

    def __init__(self, connection: Connection, take: "ApiRequest[LeaseJson]") -> None:
        super().__init__()
        self._connection = connection
        self._take = take
        self._done = threading.Event()

    def __enter__(self) -> Self:
        self._lease = acquire(self._connection, self._take)
        self._check()
        threading.Thread(target=self._keep_renewing, name=f"dibs lease {self.id}", daemon=True).start()
        return self

    def _keep_renewing(self) -> None:
        while self._lease["state"] == "active" and not self._done.wait(self._renew_every_s):
            # A failed renewal needs no action. A server that was down gives every lease a whole ttl when it
            # starts again, and if the lease has been lost, the next `_verify` reports that.
            with suppress(DibsError):
                self._connection.call(requests.renew_lease(self.id))

    def _verify(self) -> None:
        self._lease = self._connection.call(requests.show_lease(self.id))
        self._check()

    def __exit__(self, kind: object, *_: object) -> None:
        self._done.set()
        with suppress(DibsError) if kind else nullcontext():
            self._verify()
            self._lease = self._connection.call(requests.release_lease(self.id))

    def submit(self, command: Command, **options: Unpack[JobOptions]) -> Job:
        self._verify()
        return Job(
            self._connection,
            _submit(self._connection, handles.submit(command, {**options, "lease": self.id})),
        )

    def executor(self, **options: Unpack[ExecutorOptions]) -> "Executor":
        from dibs.client import executor

        self._verify()
        return executor.checked(self._connection, {**options, "lease": self.id})

    def stats(self) -> list[dict[str, Any]]:
        """Lists what the lease is using, and then what each job inside it is using."""
        return [dict(one) for one in self._connection.call(requests.stats_of(self.id))]

    def stats_history(self) -> dict[str, Any]:
        """Returns what the lease has used over time."""
        return dict(self._connection.call(requests.stats_history(self.id)))

    def exec(
        self, command: Command, *, shell: bool = False, input: bytes | str = b"", timeout: Timeout = None
    ) -> "CompletedProcess[bytes]":
        """Runs a command inside the lease, as `Job.exec` does inside a job."""
        return _exec(self._connection, self.id, command, shell, input, timeout)

    def forward(self, remote: int, *, local: int = 0) -> "PortForward":
        return port_forward(self._connection, self.id, remote, local)


class Booking(BookingHandle):
    """A booking. Each method does what the `dibs book` command of that name does."""

    def __init__(self, connection: Connection, info: "BookingJson") -> None:
        super().__init__(info)
        self._connection = connection

    def refresh(self) -> Self:
        return self._adopt(self._connection.call(requests.show_booking(self.id)))

    def move(self, **options: Unpack[MoveOptions]) -> Self:
        return self._change(bookings.move(self.id, options))

    def extend(self, by: Duration, *, preempt: bool = False, series: bool = False) -> Self:
        return self._change(bookings.extend(self.id, by, preempt, series))

    def shorten(self, by: Duration, *, series: bool = False) -> Self:
        return self._change(bookings.shorten(self.id, by, series))

    def resize(self, **options: Unpack[ResizeOptions]) -> Self:
        return self._change(requests.change_booking(self.id, bookings.changes(options)))

    def check_resize(self, **options: Unpack[ResizeOptions]) -> dict[str, Any]:
        return dict(self._connection.call(requests.check_booking_change(self.id, bookings.changes(options))))

    def cancel(self, *, only: bool = False) -> Self:
        return self._adopt(self._connection.call(requests.cancel_booking(self.id, only)))

    def stats_history(self) -> dict[str, Any]:
        """Returns what the booking has used over time. `Client.stats` gives what it is using now."""
        return dict(self._connection.call(requests.stats_history(self.id)))

    def _change(self, request: "ApiRequest[BookedJson]") -> Self:
        return self._adopt(bookings.own_part(self._connection.call(request), self.id))

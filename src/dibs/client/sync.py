"""The client for ordinary, blocking code."""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from dibs.client import handles
from dibs.client.files.submission import send_files
from dibs.client.handles import ExecutorOptions, Handle, LeaseHandle, Timeout
from dibs.client.http import requests
from dibs.client.http.autostart import remote_site
from dibs.client.http.connection import Connection
from dibs.client.http.requests import ApiRequest
from dibs.client.options import (
    Command,
    Duration,
    JobOptions,
    JobRef,
    LeaseOptions,
    NeedsOptions,
    Path,
    ids,
    plain,
)
from dibs.model.errors import DibsError
from dibs.system.home import Home

if TYPE_CHECKING:
    from dibs.client.executor import Executor
    from dibs.client.http.answers import JobJson, LeaseJson

T = TypeVar("T")


class Client:
    """Talks to the site that a token names: this one, DIBS_TOKEN or that of `dibs login`.

    Without any, it talks to the site in `home` (by default DIBS_HOME), and starts its server if need be.
    """

    def __init__(self, home: Path | None = None, *, token: str | None = None) -> None:
        self._connection = Connection(Home(home), remote=remote_site(Home(home), token))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connections. Jobs go on."""
        self._connection.close()

    def submit(self, command: Command, **options: Unpack[JobOptions]) -> "Job":
        """Queues a job. The keywords are the options of `dibs submit`."""
        return Job(self._connection, _submit(self._connection, handles.submit(command, options)))

    def submit_file(self, path: Path, **options: Unpack[JobOptions]) -> dict[str, "Job"]:
        """Queues all the steps of a job file, or none, and gives their jobs by name."""
        answer = _submit(self._connection, handles.submit_file(path, options))
        return {step: Job(self._connection, info) for step, info in answer["jobs"].items()}

    def job(self, id: JobRef) -> "Job":
        """A job, or with `JOB.INDEX` one task."""
        return Job(self._connection, self._connection.call(requests.show(ids(id)[0])))

    def jobs(
        self,
        *,
        all: bool = False,
        state: str | None = None,
        user: str | None = None,
        worker: str | None = None,
    ) -> list["Job"]:
        """The jobs that have not ended, or with `all` or `state` any, oldest first."""
        return [
            Job(self._connection, info)
            for info in self._connection.list_jobs(requests.jobs(all, state, user, worker))
        ]

    def wait(self, jobs: Iterable[JobRef], timeout: Timeout = None) -> list["Job"]:
        """Waits until all have ended, however they do. Raises WaitTimeoutError after the timeout."""
        jobs = list(jobs)
        for _ in self._connection.follow(requests.watch(ids(jobs)), handles.seconds(timeout)) if jobs else ():
            pass
        return [job.refresh() if isinstance(job, Job) else self.job(job) for job in jobs]

    def lease(self, **options: Unpack[LeaseOptions]) -> "Lease":
        """Room that is held for a `with` block. The keywords are the options of `dibs lease take`."""
        return Lease(self._connection, handles.take_lease(options))

    def executor(self, **options: Unpack[ExecutorOptions]) -> "Executor":
        """A `concurrent.futures.Executor`. Each call is a task, with these options."""
        from dibs.client import executor

        return executor.checked(self._connection, options)

    def workers(self) -> list[dict[str, Any]]:
        """What `dibs worker ls --json` prints."""
        return [dict(worker) for worker in self._connection.call(requests.workers())]


class Job(Handle):
    def __init__(self, connection: Connection, info: "JobJson") -> None:
        super().__init__(info)
        self._connection = connection

    def refresh(self) -> Self:
        self._job = self._connection.call(requests.show(self.id))
        return self

    def wait(self, timeout: Timeout = None) -> Self:
        """Waits until it has ended, however it does. Raises WaitTimeoutError after the timeout."""
        for _ in self._connection.follow(requests.watch([self.id]), handles.seconds(timeout)):
            pass
        return self.refresh()

    def logs(self, *, stderr: bool = False, attempt: int | None = None) -> str:
        """The output so far, as text."""
        return b"".join(self.stream(stderr=stderr, attempt=attempt, follow=False)).decode(errors="replace")

    def stream(
        self, *, stderr: bool = False, attempt: int | None = None, follow: bool = True
    ) -> Iterator[bytes]:
        """The output as it is written, byte for byte, until the job ends."""
        request = requests.logs(self.id, "stderr" if stderr else "stdout", follow, attempt)
        return map(requests.log_bytes, self._connection.follow(request))

    def fetch(self, to: Path = ".") -> list[str]:
        """Writes its outputs into a folder, and gives their paths."""
        return fetch(self._connection, self.id, to)

    def tasks(self, *, state: str | None = None) -> list["Job"]:
        return [
            Job(self._connection, info) for info in self._connection.list_jobs(requests.tasks(self.id, state))
        ]

    def why(self) -> dict[str, Any]:
        """What `dibs why --json` prints."""
        return dict(self._connection.call(requests.why(self.id)))

    def cancel(self) -> Self:
        """Returns at once. A running job has its grace, so use `wait` to see it gone."""
        return self._change(requests.act("cancel", [self.id]))

    def hold(self) -> Self:
        return self._change(requests.act("hold", [self.id]))

    def unhold(self) -> Self:
        return self._change(requests.act("unhold", [self.id]))

    def retry(
        self, *, reason: str | None = None, time: Duration = None, **needs: Unpack[NeedsOptions]
    ) -> Self:
        """Runs its failed and cancelled tasks again, with other needs or more time if these are given."""
        return self._change(handles.retry([self.id], reason, time, needs))

    def update(
        self, *, priority: int | None = None, time: Duration = None, booking: JobRef | None = None
    ) -> Self:
        """`time` is a new limit, or `"+30m"` for more."""
        return self._change(
            requests.update(self.id, priority, plain(time), ids([booking])[0] if booking else None)
        )

    def _change(self, request: ApiRequest[object]) -> Self:
        self._connection.call(request)
        return self.refresh()


def log_note(note: str) -> None:
    import logging

    logging.getLogger("dibs").info("%s", note)


def _submit(connection: Connection, request: ApiRequest[T]) -> T:
    send_files(connection, request, log_note)
    return connection.call(request)


def fetch(connection: Connection, job_id: str, to: Path) -> list[str]:
    from dibs.client.files import outputs, transfers

    return outputs.fetch(connection, job_id, os.fspath(to), log_note, transfers.no_progress)


def acquire(connection: Connection, take: "ApiRequest[LeaseJson]") -> "LeaseJson":
    """Takes a lease, and returns once it waits no more. An interrupted wait is given up."""
    info = connection.call(take)
    if info["state"] == "waiting":
        try:
            (info,) = connection.follow(requests.await_lease(info["id"]))
        except BaseException:
            with suppress(DibsError):
                connection.call(requests.release_lease(info["id"]))
            raise
    return info


class Lease(LeaseHandle):
    """Taken when the block begins, renewed in the background, and released with its jobs when the block ends.

    If it is lost, `submit` and the end of the block raise LeaseLostError.
    """

    def __init__(self, connection: Connection, take: "ApiRequest[LeaseJson]") -> None:
        super().__init__()
        self._connection = connection
        self._take = take
        self._done = threading.Event()

    def __enter__(self) -> Self:
        self._lease = acquire(self._connection, self._take)
        self._check()
        threading.Thread(target=self._keep, name=f"dibs lease {self.id}", daemon=True).start()
        return self

    def _keep(self) -> None:
        while self._lease["state"] == "active" and not self._done.wait(self._pause_s):
            # A server that is away gives a whole ttl when it returns, and a loss shows in the next `_verify`.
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

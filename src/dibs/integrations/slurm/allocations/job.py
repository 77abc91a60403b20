"""Submits, awaits and cancels the job of an allocation."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.client.keepalive import keep_alive
from dibs.integrations.sbatch import directives, values
from dibs.integrations.sbatch.job import BatchSubmission, submission
from dibs.integrations.slurm import console
from dibs.integrations.slurm.allocations.entrance import Entrance
from dibs.integrations.slurm.options import option_name
from dibs.model.errors import DibsError, WaitTimeoutError, error_context
from dibs.model.states import ENDED

if TYPE_CHECKING:
    from dibs.client.http.answers import JobJson

_ONLY_FOR_SCRIPTS = {
    *("array", "container-image", "error", "export", "export-file", "get-user-env", "ignore-pbs", "input"),
    *("no-requeue", "open-mode", "output", "parsable", "requeue", "test-only", "wait", "wrap"),
}
_ENTRIES = {
    name: entry
    for entry in directives.ENTRIES.split()
    if (name := option_name(entry)) not in _ONLY_FOR_SCRIPTS
}
ENTRIES = " ".join([*_ENTRIES.values(), "immediate/I?"])
"""The options that describe an allocation, in the form that `OptionTable` takes."""
_ENDING_S = 5
_WAITING = ("waiting", "queued", "preparing")


def request(
    connection: Connection,
    options: Sequence[tuple[str, str]],
    variables: Mapping[str, str],
    script: str,
    arguments: Sequence[str],
) -> BatchSubmission:
    """Builds the request for an allocation's job. `variables` give defaults, under the names of sbatch's."""
    flags = {}
    if (seconds := dict(options).get("immediate")) is not None:
        with error_context("--immediate"):
            flags["queue_timeout"] = f"{max(1, values.count(seconds or '1', 0))}s"
    given = [one for one in options if one[0] in _ENTRIES]
    given += [("output", "/dev/stdout"), ("error", "/dev/stderr"), ("no-requeue", "")]
    return submission(console.command, arguments, flags, connection, given, script, variables)


class AllocationJob:
    """A batch job that lasts no longer than this process. Leaving its `with` block cancels it."""

    def __init__(self, connection: Connection, batch: BatchSubmission, kept: bool = False) -> None:
        """Submits the job. One that is `kept` outlives this process, unless the block raises an exception."""
        self._connection, self._kept, self._quiet = connection, kept, "quiet" in batch.directives
        if not kept:
            batch.spec["keepalive"] = True
        answer = connection.call(requests.submit_workflow(batch.workflow))
        self._submitted: JobJson = answer["jobs"][""]
        self.id = self._submitted["id"]
        keep_alive(connection, self._submitted)
        for note in (*batch.notes, *answer["notes"]):
            self.say(f"note: {note}")

    def __enter__(self) -> "AllocationJob":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error or not self._kept:
            with suppress(DibsError):  # Without keepalives, the server cancels it too.
                self.cancel()

    def say(self, text: str) -> None:
        if not self._quiet:
            console.note(text)

    def cancel(self) -> None:
        self._connection.call(requests.act("cancel", [self.id]))

    def await_start(self) -> None:
        """Returns once the job has started. Raises DibsError if it ends without starting."""
        if waits := self._submitted["state"] in _WAITING and self._submitted["why"]:
            self.say(f"job {self.id} queued and waiting for resources")
            self.say(f"note: {waits}")
        updates = self._connection.follow(requests.watch([self.id]))
        if next(one["state"] for one in updates if one["state"] not in _WAITING) in ENDED:
            job = self._connection.call(requests.show(self.id))
            if job["exit_code"] is None:
                raise DibsError(f"Unable to allocate resources: {ending(job)}")
        if waits:
            self.say(f"job {self.id} has been allocated resources")

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Replaces the error of a tunnel with the reason for which the job has ended, if it has."""
        try:
            yield
        except DibsError as error:
            try:
                ended = self.await_end(_ENDING_S)
                chunks = self._connection.follow(requests.logs(self.id, "stderr", follow=False, attempt=1))
                said = b"".join(map(requests.log_bytes, chunks)).decode(errors="replace").strip()
            except DibsError:
                raise error from None
            raise DibsError(ending(ended), said[-500:] or None) from None

    def release(self, entrance: Entrance, status: int) -> None:
        """Ends a job that only holds the allocation, with this exit status, and waits until it has ended."""
        with suppress(DibsError):  # The job may end before the tunnel has said that all went well.
            entrance.release(status)
        try:
            self.await_end(_ENDING_S)
        except WaitTimeoutError:
            self.cancel()

    def await_end(self, timeout_s: float | None = None) -> "JobJson":
        for _ in self._connection.follow(requests.watch([self.id]), timeout_s):
            pass
        return self._connection.call(requests.show(self.id))


def ending(job: "JobJson") -> str:
    """Says why a job has ended."""
    detail = job["detail"] or next((one["detail"] for one in job["failures"] if one["detail"]), None)
    said = "was cancelled" if job["state"] == "cancelled" else "has ended"
    return f"job {job['id']} {said}: {detail}" if detail else f"job {job['id']} {said}"

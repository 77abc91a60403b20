"""Holds what the blocking client and the asyncio client share.

That is the base classes of their jobs and leases, and the functions that turn keywords into requests.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any, cast

from dibs.client import options
from dibs.client.http import requests
from dibs.client.http.requests import ApiRequest, Json
from dibs.model import limits
from dibs.model.errors import BusyError, InvalidError, LeaseLostError
from dibs.model.text.units import parse_duration

if TYPE_CHECKING:
    from dibs.client.http.answers import ChangedJson, JobJson, LeaseJson, StatsJson
    from dibs.client.http.submitted_jobs import SubmittedWorkflow

Timeout = float | str | timedelta | None


class ExecutorOptions(options.CommonOptions, total=False):
    python: options.Path | None
    max_workers: int | None
    initializer: Callable[..., object] | None
    initargs: Iterable[Any]
    detach: bool


class Handle:
    """A job or a task, as the server last described it.

    `refresh`, `wait` and every method that changes the job fetch its description again.
    """

    def __init__(self, info: "JobJson") -> None:
        self.info = cast(Json, info)
        """The fields that `dibs show --json` prints."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} {self.name!r} {self.state}>"

    @property
    def _job(self) -> "JobJson":
        """The same dict as `info`, with typed keys. `info` is public, and stays a plain dict for mypy."""
        return cast("JobJson", self.info)

    @_job.setter
    def _job(self, job: "JobJson") -> None:
        self.info = cast(Json, job)

    @property
    def id(self) -> str:
        return self._job["id"]

    @property
    def name(self) -> str:
        return self._job["name"]

    @property
    def state(self) -> str:
        return self._job["state"]

    @property
    def reason(self) -> str | None:
        return self._job["reason"]

    @property
    def exit_code(self) -> int | None:
        return self._job["exit_code"]


class LeaseHandle:
    """A lease, as the server last described it."""

    def __init__(self) -> None:
        self.info: Json = {}
        """The fields that `dibs lease show --json` prints."""

    @property
    def _lease(self) -> "LeaseJson":
        """The same dict as `info`, with typed keys."""
        return cast("LeaseJson", self.info)

    @_lease.setter
    def _lease(self, lease: "LeaseJson") -> None:
        self.info = cast(Json, lease)

    @property
    def id(self) -> str:
        return self._lease["id"]

    @property
    def granted(self) -> dict[str, float]:
        return dict(self._lease["granted"])

    @property
    def _renew_every_s(self) -> float:
        return self._lease["ttl_s"] / 3

    def _check(self) -> None:
        if (state := self._lease["state"]) != "active":
            raise LeaseLostError(f"lease {self.id} was lost: its state is {state}", self._lease["note"])


def take_lease(given: Mapping[str, Any]) -> "ApiRequest[LeaseJson]":
    return requests.take_lease(options.lease(given))


def at_busy_peers(take: "ApiRequest[LeaseJson]") -> AbstractContextManager[None]:
    """Suppresses the refusal of a request that is to wait for peers, which have no queue to wait in."""
    return suppress(BusyError) if _waits_at_sites(take) else nullcontext()


def await_lease(
    take: "ApiRequest[LeaseJson]", queued: "LeaseJson | None"
) -> "ApiRequest[Iterator[LeaseJson]]":
    """Returns the stream that ends with the lease, for a request that could not be granted at once."""
    if queued and not _waits_at_sites(take):
        return requests.await_lease(queued["id"])
    return requests.await_offer(take.body or {}, queued["id"] if queued else None)


def _waits_at_sites(take: "ApiRequest[LeaseJson]") -> bool:
    spec = take.body or {}
    return bool(spec.get("wait") and (spec.get("site") or "/" in spec.get("offer", "")))


def stats(job_id: str | None, user: str | None, worker: str | None) -> "ApiRequest[list[StatsJson]]":
    if job_id is None:
        return requests.stats(user, worker)
    if user or worker:
        raise InvalidError("--user and --worker cannot be used with an id")
    return requests.stats_of(job_id)


def seconds(timeout: Timeout) -> float | None:
    """Converts a timeout to seconds. None means no timeout, and so does a number too large to matter."""
    if isinstance(timeout, str | timedelta):
        return parse_duration(options.plain(timeout)) / 1000
    if timeout is not None and not isinstance(timeout, int | float):
        raise InvalidError(
            f"timeout: {timeout!r} is neither a number of seconds nor a duration", 'give 90 or "1h30m"'
        )
    return timeout if timeout is not None and timeout < limits.DURATION_MS / 1000 else None


def job_spec(command: options.Command, given: Mapping[str, Any]) -> Json:
    """Returns the spec of a job that is submitted alone, and so carries its own environment."""
    return options.spec(command, given) | {"environment": options.environment()}


def submit(command: options.Command, given: Mapping[str, Any]) -> "ApiRequest[JobJson]":
    return requests.submit(job_spec(command, given))


def submit_file(path: options.Path, given: Mapping[str, Any]) -> "ApiRequest[SubmittedWorkflow]":
    from dibs.client.readers import job_files

    return requests.submit_workflow(job_files.workflow(os.fspath(path), given))


def retry(
    ids: list[str], reason: str | None, time: options.Duration, needs: Mapping[str, Any]
) -> "ApiRequest[ChangedJson]":
    return requests.retry(ids, reason, options.plain(time), options.needs(needs))


def update(job_id: str, given: Mapping[str, Any]) -> "ApiRequest[JobJson]":
    return requests.update(job_id, options.update(given))

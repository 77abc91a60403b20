"""What `Job` and `AsyncJob` have in common, and the requests that both clients build from keywords."""

import os
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from dibs.client import options
from dibs.client.http import requests
from dibs.client.http.requests import ApiRequest, Json
from dibs.model import limits
from dibs.model.errors import InvalidError, LeaseLostError
from dibs.model.text.units import parse_duration

Timeout = float | str | timedelta | None


class ExecutorOptions(options.NeedsOptions, total=False):
    python: options.Path | None
    name: str | None
    cwd: options.Path | None
    env: Mapping[str, options.Path | int | float] | None
    clean_env: bool
    time: options.Duration
    grace: options.Duration
    signal: str | None
    queue_timeout: options.Duration
    priority: int | None
    preemptible: bool
    retries: int | None
    lost_retries: int | None
    wait_for_worker: bool
    lease: options.JobRef | None
    booking: options.JobRef | None
    kind: str | None


class Handle:
    """A job or task as last seen. `refresh`, `wait` and every method that changes it look again."""

    def __init__(self, info: Json) -> None:
        self.info = info
        """All that `dibs show --json` prints."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} {self.name!r} {self.state}>"

    @property
    def id(self) -> str:
        return str(self.info["id"])

    @property
    def name(self) -> str:
        return str(self.info["name"])

    @property
    def state(self) -> str:
        return str(self.info["state"])

    @property
    def reason(self) -> str | None:
        reason: str | None = self.info["reason"]
        return reason

    @property
    def exit_code(self) -> int | None:
        exit_code: int | None = self.info["exit_code"]
        return exit_code


class LeaseHandle:
    """A lease as last seen."""

    def __init__(self) -> None:
        self.info: Json = {}
        """All that `dibs lease show --json` prints."""

    @property
    def id(self) -> str:
        return str(self.info["id"])

    @property
    def granted(self) -> dict[str, float]:
        return dict(self.info["granted"])

    @property
    def _pause_s(self) -> float:
        return float(self.info["ttl_s"]) / 3

    def _call(self, action: str | None = None) -> ApiRequest:
        return requests.claim("leases", self.id, action)

    def _check(self) -> None:
        if self.info["state"] != "active":
            raise LeaseLostError(
                f"lease {self.id} was lost: its state is {self.info['state']}", self.info["note"]
            )


def take_lease(given: Mapping[str, Any]) -> ApiRequest:
    return ApiRequest("POST", "/leases", body=options.lease(given))


def seconds(timeout: Timeout) -> float | None:
    if isinstance(timeout, str | timedelta):
        return parse_duration(options.plain(timeout)) / 1000
    if timeout is not None and not isinstance(timeout, int | float):
        raise InvalidError(f"timeout: {timeout!r} is neither seconds nor a duration")
    return timeout if timeout is not None and timeout < limits.DURATION_MS / 1000 else None


def submit(command: options.Command, given: Mapping[str, Any]) -> ApiRequest:
    return ApiRequest(
        "POST", "/jobs", body=options.spec(command, given) | {"environment": options.environment()}
    )


def submit_file(path: options.Path, given: Mapping[str, Any]) -> ApiRequest:
    from dibs.client.readers import job_files

    return ApiRequest("POST", "/workflows", body=job_files.workflow(os.fspath(path), given))


def retry(ids: list[str], reason: str | None, time: options.Duration, needs: Mapping[str, Any]) -> ApiRequest:
    return requests.act("retry", ids, reason=reason, time=options.plain(time), **options.needs(needs))

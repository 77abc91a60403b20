"""The API's requests, and how to read its answers. No I/O: both clients are built on this."""

import json
import os
import time
from binascii import a2b_base64
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple
from urllib.parse import urlencode

from dibs.model import errors, limits
from dibs.model.errors import DibsError, InvalidError, UnreachableError, WaitTimeoutError
from dibs.model.jobs.ids import parse_id
from dibs.model.text.escaping import quote_short
from dibs.system.home import Home

Json = dict[str, Any]

HEADERS = {"content-type": "application/json"}
ANSWER_S = 300.0
_OUTAGE_S = 60.0
"""How long a wait outlasts a server that has gone."""
_AGAIN_S = 0.1
SILENCE_S = 20.0
"""A server says something on every stream more often than this."""
DOUBT_S = 2.0
"""After waiting for so long on one of several servers, a client asks the others whether they lead now."""
_REPEATABLE = ("watch", "cancel", "hold", "unhold", "renew", "release", "keepalive")


class ApiRequest(NamedTuple):
    method: str
    path: str
    query: Mapping[str, object] | None = None
    body: object = None
    timeout_s: float | None = ANSWER_S
    repeatable: bool = False
    """Making it twice does no harm."""
    upload: tuple[int, Iterable[bytes]] | None = None
    """A size and the blocks to send, in place of a body."""

    def made_repeatable(self) -> "ApiRequest":
        """For a site whose leader may change. Each job that is submitted gets a key, if it has none."""
        if self.method == "GET":
            return self._replace(repeatable=True)
        if self.path not in ("/jobs", "/workflows") or not isinstance(self.body, dict):
            return self

        def keyed(spec: Json) -> Json:
            return {"key": f"once-{os.urandom(12).hex()}"} | spec

        if self.path == "/jobs":
            return self._replace(body=keyed(self.body), repeatable=True)
        steps = {name: keyed(spec) for name, spec in self.body["steps"].items()}
        return self._replace(body=self.body | {"steps": steps}, repeatable=True)

    def url(self) -> str:
        query = {name: value for name, value in (self.query or {}).items() if value not in (None, False)}
        return f"/v1{self.path}" + (f"?{urlencode(query, doseq=True, errors='replace')}" if query else "")

    def content(self) -> bytes | None:
        if self.body is None:
            return None
        try:
            content = json.dumps(
                self.body, ensure_ascii=False, allow_nan=False, separators=(",", ":")
            ).encode()
        except UnicodeEncodeError as error:
            raise InvalidError(
                f"{quote_short(error.object[error.start - 10 : error.end + 10])} is not UTF-8"
            ) from None
        except (TypeError, ValueError) as error:
            raise InvalidError(f"a value cannot be sent: {error}") from None
        if len(content) > limits.REQUEST_BYTES:
            raise InvalidError(f"the request is larger than {limits.REQUEST_BYTES >> 20} MiB")
        return content

    def with_cursor(self, cursor: str | None) -> "ApiRequest":
        return self._replace(query={**(self.query or {}), "cursor": cursor}) if cursor else self


def _job_path(job_id: str) -> str:
    parse_id(job_id)
    return f"/jobs/{job_id.strip()}"


def show(job_id: str) -> ApiRequest:
    return ApiRequest("GET", _job_path(job_id))


def why(job_id: str) -> ApiRequest:
    return ApiRequest("GET", f"{_job_path(job_id)}/why")


def outputs(job_id: str) -> ApiRequest:
    return ApiRequest("GET", f"{_job_path(job_id)}/outputs")


def with_files(call: ApiRequest) -> list[Json]:
    """Those of a submission's specs that have something to be sent first."""
    body: Json = call.body if isinstance(call.body, dict) else {}
    body = body.get("workflow") or body
    specs = body["steps"].values() if "steps" in body else [body]
    return [spec for spec in specs if spec.get("input") or spec.get("snapshot") or spec.get("cache")]


def jobs(all: bool, state: str | Iterable[str] | None, user: str | None, worker: str | None) -> ApiRequest:
    return ApiRequest("GET", "/jobs", {"all": all and "true", "state": state, "user": user, "worker": worker})


def tasks(job_id: str, state: str | Iterable[str] | None, worker: str | None = None) -> ApiRequest:
    return ApiRequest("GET", f"{_job_path(job_id)}/tasks", {"state": state, "worker": worker})


def logs(job_id: str, stream: str, follow: bool, attempt: int | None) -> ApiRequest:
    query = {"stream": stream, "follow": follow and "true", "attempt": attempt}
    return ApiRequest("GET", f"{_job_path(job_id)}/logs", query)


def watch(ids: Iterable[str]) -> ApiRequest:
    return act("watch", ids)


def act(action: str, ids: Iterable[str], **fields: object) -> ApiRequest:
    return ApiRequest(
        "POST", f"/jobs/{action}", body={"ids": list(ids), **fields}, repeatable=action in _REPEATABLE
    )


def update(job_id: str, priority: object, time: object, booking: str | None = None) -> ApiRequest:
    return ApiRequest(
        "PATCH", _job_path(job_id), body={"priority": priority, "time": time, "booking": booking}
    )


def claim(kind: str, claim_id: str, action: str | None = None, **fields: object) -> ApiRequest:
    """Shows one of the `leases` or `bookings`, or acts on it."""
    path = f"/{kind}/{parse_id(claim_id)[0] and claim_id.strip()}"
    return (
        ApiRequest("POST", f"{path}/{action}", body=fields, repeatable=action in _REPEATABLE)
        if action
        else ApiRequest("GET", path)
    )


def granted(lease_id: str) -> ApiRequest:
    return ApiRequest("GET", f"/leases/{lease_id}/granted")


def keepalive(job_id: str) -> ApiRequest:
    return act("keepalive", [job_id])._replace(timeout_s=SILENCE_S)


def workers() -> ApiRequest:
    return ApiRequest("GET", "/workers")


def providers() -> ApiRequest:
    return ApiRequest("GET", "/providers")


def refusal(status: int, content: bytes, role: str | None) -> DibsError:
    try:
        if status == StandbyError.http_status and role == "standby":
            return StandbyError(json.loads(content)["message"], json.loads(content)["hint"])
        return errors.from_json(json.loads(content))
    except (ValueError, AttributeError, KeyError):
        return UnreachableError(f"the server answered with HTTP status {status}")


class StandbyError(UnreachableError):
    """The server did nothing, because it does not lead."""


def no_server(home: Home) -> UnreachableError:
    return UnreachableError(f"no server is running in {home.path}", "start one with dibs server start")


def broken(call: ApiRequest) -> UnreachableError:
    hint = None if call.method == "GET" else "the request may or may not have taken effect"
    return UnreachableError("the server stopped answering", hint)


def data(chunk: Json) -> bytes:
    return a2b_base64(chunk["data"])


class ResumableStream:
    """Keeps the place in a stream across broken connections, and knows when to give up."""

    def __init__(self, call: ApiRequest, timeout_s: float | None, hasty: bool = False) -> None:
        """`hasty` is for a site with standbys, where a silent server may have been replaced."""
        self._silence_s = SILENCE_S / 4 if hasty else SILENCE_S
        self.call = call
        self.ended = False
        self._deadline = None if timeout_s is None else time.monotonic() + timeout_s
        self._lost_at: float | None = None
        self._heard = False

    def left_s(self) -> float:
        """How long the next line may take. However short the timeout, the server gets to answer once."""
        if self._deadline is None:
            return self._silence_s
        left_s = self._deadline - time.monotonic()
        if left_s <= 0 and self._heard:
            raise WaitTimeoutError("the timeout ran out", "what was waited for goes on")
        return min(self._silence_s, left_s if self._heard else max(left_s, 1.0))

    def read(self, line: bytes) -> Json | None:
        """What a line says, unless it is only about the stream."""
        self._lost_at = None
        if not line.endswith(b"\n") or line == b"\n":
            return None
        fields: Json = json.loads(line)
        if "error" in fields:
            raise errors.from_json(fields["error"])
        if self._deadline is not None and not self._heard:
            self._deadline = max(self._deadline, time.monotonic() + _AGAIN_S)
        self.ended, self._heard = fields.get("end") is True, True
        self.call = self.call.with_cursor(fields.get("cursor"))
        return None if self.ended else fields

    def lost(self) -> float:
        """Notes a stream that broke off, and says how long to pause before asking again."""
        self._heard = True
        self.left_s()
        self._lost_at = self._lost_at or time.monotonic()
        if time.monotonic() - self._lost_at > _OUTAGE_S:
            raise UnreachableError(
                "the server has gone", "running jobs go on, and are there again once it has started"
            )
        return _AGAIN_S

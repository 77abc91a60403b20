"""Builds every request that dibs sends to a server's API. This module does no I/O.

Each function's return type names the answer. `ApiRequest[X]` is for `Connection.call`, which returns an X.
`ApiRequest[Iterator[X]]` is a stream for `Connection.follow`, and `ApiRequest[bytes]` is a file for
`Connection.download`. To use a new route, add a function here and the type of its answer to `answers`.
"""

from __future__ import annotations

import json
import os
from binascii import a2b_base64, b2a_base64
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeVar
from urllib.parse import quote, urlencode

from dibs.client.http.submitted_jobs import SubmittedJobs, SubmittedWorkflow
from dibs.model import limits
from dibs.model.errors import InvalidError
from dibs.model.jobs.ids import parse_id
from dibs.model.text.escaping import quote_short

if TYPE_CHECKING:
    from dibs.client.http import answers

Json = dict[str, Any]
_ONCE = ("requeue", "resume")
"""The actions that would do more, or be refused, if they were repeated."""
JobAction = Literal["cancel", "hold", "unhold", "pause", "resume", "requeue", "keepalive"]
T = TypeVar("T", covariant=True)

HEADERS = {"content-type": "application/json"}
ANSWER_S = 300.0
"""How long a request waits for its answer, unless it sets another timeout."""
SILENCE_S = 20.0
"""A server writes to every open stream more often than this."""


class ApiRequest(NamedTuple, Generic[T]):
    """A request that is ready to be sent. `T` is the type of its answer, and exists only for mypy."""

    method: str
    path: str
    query: Mapping[str, object] | None = None
    body: Json | None = None
    timeout_s: float | None = ANSWER_S
    repeatable: bool = False
    """Whether sending the request twice has the same effect as sending it once."""
    upload: tuple[int, Iterable[bytes]] | None = None
    """The size and the blocks of a file, which is sent in place of a body."""
    expand: Callable[[Any], Any] | None = None
    """Turns a compact answer into the one that the caller gets."""

    def with_timeout(self, timeout_s: float | None) -> ApiRequest[T]:
        return self._replace(timeout_s=timeout_s)

    def with_cursor(self, cursor: str | None) -> ApiRequest[T]:
        return self._replace(query={**(self.query or {}), "cursor": cursor}) if cursor else self

    def with_states(self, states: list[str]) -> ApiRequest[T]:
        """Limits a change to the tasks that are in one of these states, if any are given."""
        return self._replace(body={**(self.body or {}), "states": states})

    def made_repeatable(self) -> ApiRequest[T]:
        """Returns a request that can be sent again to a new leader, where there is such a form of it.

        Each submitted job that has no key gets a random one, so a second submission finds the first job.
        """
        if self.method == "GET":
            return self._replace(repeatable=True)
        if self.path not in ("/jobs", "/workflows") or self.body is None:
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

    def specs_with_files(self) -> list[Json]:
        """Returns the job specs in the body whose files must be uploaded before the request is sent."""
        body = self.body or {}
        body = body.get("workflow") or body
        specs = body["steps"].values() if "steps" in body else [body]
        return [spec for spec in specs if spec.get("input") or spec.get("snapshot") or spec.get("cache")]


def _checked_id(text: str) -> str:
    """Refuses a malformed id, which could otherwise make the path name another route."""
    parse_id(text)
    return text.strip()


def _quoted(name: str) -> str:
    return quote(name, safe="", errors="replace")


# Jobs


def submit(spec: Json) -> ApiRequest[answers.JobJson]:
    return ApiRequest("POST", "/jobs", body=spec)


def submit_workflow(workflow: Json) -> ApiRequest[SubmittedWorkflow]:
    def expand(answer: answers.SubmittedJson) -> SubmittedWorkflow:
        jobs = SubmittedJobs(workflow["steps"], answer["jobs"], answer.get("similar", {}))
        return {"jobs": jobs, "notes": answer["notes"]}

    return ApiRequest("POST", "/workflows", {"compact": "true"}, workflow, expand=expand)


def preview(workflow: Json) -> ApiRequest[list[answers.PreviewJson]]:
    return ApiRequest("POST", "/workflows/preview", body=workflow)


def show(job_id: str) -> ApiRequest[answers.JobJson]:
    return ApiRequest("GET", f"/jobs/{_checked_id(job_id)}")


def original(job_id: str) -> ApiRequest[answers.OriginalJson]:
    return ApiRequest("GET", f"/jobs/{_checked_id(job_id)}/spec")


def why(job_id: str) -> ApiRequest[answers.WhyJson]:
    return ApiRequest("GET", f"/jobs/{_checked_id(job_id)}/why")


def jobs(
    ended_too: bool,
    state: str | Iterable[str] | None,
    user: str | None,
    worker: str | None,
    page_size: int | None = None,
) -> ApiRequest[answers.JobPageJson]:
    query = {"all": ended_too and "true", "state": state, "user": user, "worker": worker, "limit": page_size}
    return ApiRequest("GET", "/jobs", query)


def tasks(
    job_id: str, state: str | Iterable[str] | None, worker: str | None = None
) -> ApiRequest[answers.JobPageJson]:
    return ApiRequest("GET", f"/jobs/{_checked_id(job_id)}/tasks", {"state": state, "worker": worker})


def select(filters: Json) -> ApiRequest[answers.SelectedJson]:
    return ApiRequest("POST", "/jobs/select", body=filters, repeatable=True)


def describe(ids: Iterable[str]) -> ApiRequest[list[answers.JobJson]]:
    return ApiRequest("POST", "/jobs/describe", body={"ids": list(ids)}, repeatable=True)


def task_rows(filters: Json) -> ApiRequest[answers.TaskRowPageJson]:
    return ApiRequest("POST", "/jobs/tasks", body=filters, repeatable=True)


def stats(user: str | None, worker: str | None) -> ApiRequest[list[answers.StatsJson]]:
    return ApiRequest("GET", "/stats", {"user": user, "worker": worker})


def stats_of(job_id: str) -> ApiRequest[list[answers.StatsJson]]:
    return ApiRequest("GET", f"/stats/{_checked_id(job_id)}")


def stats_history(job_id: str, attempt: int | None = None) -> ApiRequest[answers.StatsHistoryJson]:
    return ApiRequest("GET", f"/stats/{_checked_id(job_id)}/history", {"attempt": attempt})


def history() -> ApiRequest[answers.HistoryPageJson]:
    return ApiRequest("GET", "/history")


def logs(
    job_id: str, stream: str, follow: bool, attempt: int | None, hints: bool = False
) -> ApiRequest[Iterator[answers.LogChunkJson]]:
    query = {"stream": stream, "follow": follow and "true", "attempt": attempt, "hints": hints and "true"}
    return ApiRequest("GET", f"/jobs/{_checked_id(job_id)}/logs", query)


def output(ids: Iterable[str], filters: Json) -> ApiRequest[Iterator[answers.LogChunkJson]]:
    return ApiRequest("POST", "/jobs/output", body={"ids": list(ids), **filters}, repeatable=True)


def log_bytes(chunk: answers.LogChunkJson) -> bytes:
    """Decodes the output in one line of the `logs` stream."""
    return a2b_base64(chunk["data"])


def watch(ids: Iterable[str]) -> ApiRequest[Iterator[answers.ProgressJson]]:
    return ApiRequest("POST", "/jobs/watch", body={"ids": list(ids)}, repeatable=True)


def act(action: JobAction, ids: Iterable[str]) -> ApiRequest[answers.ChangedJson]:
    return ApiRequest("POST", f"/jobs/{action}", body={"ids": list(ids)}, repeatable=action not in _ONCE)


def requeue_self() -> ApiRequest[answers.ChangedJson]:
    return ApiRequest("POST", "/self/requeue", repeatable=True)


def _reason(reason: str | None) -> Json:
    """Leaves out a reason that was not given, since a server of version 0.1.0 would refuse the field."""
    return {} if reason is None else {"reason": reason}


def cancel(ids: Iterable[str], force: bool, reason: str | None) -> ApiRequest[answers.ChangedJson]:
    body = {"ids": list(ids), **_reason(reason), **({"force": True} if force else {})}
    return ApiRequest("POST", "/jobs/cancel", body=body, repeatable=True)


def hold(ids: Iterable[str], reason: str | None) -> ApiRequest[answers.ChangedJson]:
    return ApiRequest("POST", "/jobs/hold", body={"ids": list(ids), **_reason(reason)}, repeatable=True)


def pause(ids: Iterable[str], reason: str | None) -> ApiRequest[answers.ChangedJson]:
    return ApiRequest("POST", "/jobs/pause", body={"ids": list(ids), **_reason(reason)}, repeatable=True)


def send_signal(ids: Iterable[str], name: str, to: str) -> ApiRequest[answers.ChangedJson]:
    return ApiRequest("POST", "/jobs/signal", body={"ids": list(ids), "signal": name, "to": to})


def keepalive(ids: Iterable[str]) -> ApiRequest[answers.ChangedJson]:
    return act("keepalive", ids).with_timeout(SILENCE_S)


def retry(
    ids: Iterable[str], reason: str | None, time: object, needs: Json
) -> ApiRequest[answers.ChangedJson]:
    return ApiRequest("POST", "/jobs/retry", body={"ids": list(ids), "reason": reason, "time": time, **needs})


def update(job_id: str, changes: Json) -> ApiRequest[answers.JobJson]:
    return ApiRequest("PATCH", f"/jobs/{_checked_id(job_id)}", body=changes)


def type_keys(job_id: str, keys: bytes, size: tuple[int, int] | None) -> ApiRequest[answers.CountJson]:
    """Sends keystrokes to a job's terminal, and sets its size in rows and columns."""
    body = {"data": b2a_base64(keys, newline=False).decode(), "size": size}
    return ApiRequest("POST", f"/jobs/{_checked_id(job_id)}/keys", body=body)


def write_input(job_id: str, offset: int, block: bytes, end: bool) -> ApiRequest[answers.InputReceiptJson]:
    body = {"offset": offset, "data": b2a_base64(block, newline=False).decode(), "end": end}
    return ApiRequest("POST", f"/jobs/{_checked_id(job_id)}/stdin", body=body, repeatable=True)


def detach(job_id: str, lease_id: str | None) -> ApiRequest[answers.CountJson]:
    return ApiRequest(
        "POST", f"/jobs/{_checked_id(job_id)}/detach", body={"lease": lease_id}, repeatable=True
    )


def open_tunnel(job_id: str, spec: Json) -> ApiRequest[answers.TunnelTicketJson]:
    """Asks for a tunnel into a job, a task or a lease. `spec` has the fields of a `TunnelRequest`."""
    return ApiRequest("POST", f"/jobs/{_checked_id(job_id)}/tunnels", body=spec, repeatable=True)


# Function calls


def submit_calls(spec: Json, batch: Json) -> ApiRequest[answers.AcceptedBatchJson]:
    return ApiRequest("POST", "/calls", body={"job": spec, "batch": batch}, repeatable=True)


def call_result(call_id: str) -> ApiRequest[answers.CallEndingJson]:
    return ApiRequest("GET", f"/calls/{_checked_id(call_id)}/result")


def watch_calls(
    executor: str, batches: list[int], onward: int
) -> ApiRequest[Iterator[answers.BatchUpdateJson]]:
    """Follows the listed batches of an executor, and all of its batches from the number `onward`."""
    body = {"executor": executor, "batches": batches, "onward": onward}
    return ApiRequest("POST", "/calls/watch", body=body)


# Files. A worker passes `job`, so that the server counts the files as belonging to that job's user.


def missing_files(sizes: dict[str, int], job: int | None = None) -> ApiRequest[list[str]]:
    """Asks which of the digests in `sizes` the file store lacks."""
    return ApiRequest("POST", "/files/missing", {"job": job}, {"sizes": sizes}, repeatable=True)


def upload_file(
    digest: str, size: int, blocks: Iterable[bytes], job: int | None = None
) -> ApiRequest[answers.CountJson]:
    return ApiRequest("PUT", f"/files/{digest}", {"job": job}, upload=(size, blocks))


def upload_small_files(contents: Iterable[bytes], job: int) -> ApiRequest[answers.CountJson]:
    from base64 import b64encode

    body = {"contents": [b64encode(content).decode() for content in contents]}
    return ApiRequest("POST", "/files/small", {"job": job}, body, repeatable=True)


def download_file(digest: str) -> ApiRequest[bytes]:
    return ApiRequest("GET", f"/files/{digest}")


def download_files(digests: list[str]) -> ApiRequest[list[str]]:
    return ApiRequest("POST", "/files/download", body={"digests": digests}, repeatable=True)


def outputs(job_id: str) -> ApiRequest[list[answers.OutputsJson]]:
    return ApiRequest("GET", f"/jobs/{_checked_id(job_id)}/outputs")


# Leases


def offers(needs: Json) -> ApiRequest[list[answers.OfferJson]]:
    return ApiRequest("POST", "/offers", body=needs)


def offers_at(sites: Iterable[str], needs: Json) -> ApiRequest[answers.GatheredJson[answers.OfferJson]]:
    return ApiRequest("POST", "/sites/offers", {"site": list(sites)}, needs)


def leases(ended_too: bool) -> ApiRequest[list[answers.LeaseJson]]:
    return ApiRequest("GET", "/leases", {"all": ended_too and "true"})


def leases_at(sites: Iterable[str], ended_too: bool) -> ApiRequest[answers.GatheredJson[answers.LeaseJson]]:
    return ApiRequest("GET", "/sites/leases", {"all": ended_too and "true", "site": list(sites)})


def take_lease(spec: Json) -> ApiRequest[answers.LeaseJson]:
    return ApiRequest("POST", "/leases", body=spec)


def show_lease(lease_id: str) -> ApiRequest[answers.LeaseJson]:
    return ApiRequest("GET", f"/leases/{_checked_id(lease_id)}")


def await_lease(lease_id: str) -> ApiRequest[Iterator[answers.LeaseJson]]:
    """Opens a stream whose only line is the lease, sent when the lease has stopped waiting."""
    return ApiRequest("GET", f"/leases/{_checked_id(lease_id)}/granted")


def await_offer(spec: Json, queued: str | None) -> ApiRequest[Iterator[answers.LeaseJson]]:
    """Opens a stream whose only line is a lease at a peer, or the `queued` one if that comes first."""
    return ApiRequest("POST", "/leases/wait", body={"spec": spec, "queued": queued})


def renew_lease(lease_id: str, ttl: str | None = None) -> ApiRequest[answers.LeaseJson]:
    return ApiRequest("POST", f"/leases/{_checked_id(lease_id)}/renew", body={"ttl": ttl}, repeatable=True)


def release_lease(lease_id: str) -> ApiRequest[answers.LeaseJson]:
    return ApiRequest("POST", f"/leases/{_checked_id(lease_id)}/release", body={}, repeatable=True)


# Bookings


def bookings(ended_too: bool = False) -> ApiRequest[list[answers.BookingJson]]:
    return ApiRequest("GET", "/bookings", {"all": ended_too and "true"})


def check_booking(spec: Json) -> ApiRequest[answers.AvailabilityJson]:
    return ApiRequest("POST", "/bookings/check", body=spec)


def watch_booking(spec: Json) -> ApiRequest[Iterator[answers.AvailabilityJson]]:
    return ApiRequest("POST", "/bookings/watch", body=spec)


def add_booking(spec: Json) -> ApiRequest[answers.BookedJson]:
    return ApiRequest("POST", "/bookings", body=spec)


def show_booking(booking_id: str) -> ApiRequest[answers.BookingJson]:
    return ApiRequest("GET", f"/bookings/{_checked_id(booking_id)}")


def move_booking(booking_id: str, when: Json) -> ApiRequest[answers.BookedJson]:
    return ApiRequest("POST", f"/bookings/{_checked_id(booking_id)}/move", body=when)


def extend_booking(booking_id: str, by: str, preempt: bool) -> ApiRequest[answers.BookedJson]:
    body = {"by": by, "preempt": preempt}
    return ApiRequest("POST", f"/bookings/{_checked_id(booking_id)}/extend", body=body)


def change_booking(booking_id: str, changes: Json) -> ApiRequest[answers.BookedJson]:
    return ApiRequest("PATCH", f"/bookings/{_checked_id(booking_id)}", body=changes)


def check_booking_change(booking_id: str, changes: Json) -> ApiRequest[answers.AvailabilityJson]:
    return ApiRequest("POST", f"/bookings/{_checked_id(booking_id)}/check", body=changes)


def cancel_booking(booking_id: str, only: bool) -> ApiRequest[answers.BookingJson]:
    path = f"/bookings/{_checked_id(booking_id)}/cancel"
    return ApiRequest("POST", path, body={"only": only}, repeatable=True)


# Workers


def _worker_path(name: str) -> str:
    if not name or "/" in name:
        raise InvalidError(f"there is no worker {name!r}")
    return f"/workers/{_quoted(name)}"


def workers() -> ApiRequest[list[answers.WorkerJson]]:
    return ApiRequest("GET", "/workers")


def providers() -> ApiRequest[list[answers.ProviderJson]]:
    return ApiRequest("GET", "/providers")


def partitions() -> ApiRequest[answers.PartitionsJson]:
    return ApiRequest("GET", "/partitions")


def join_worker(protocol: int, name: str, exact: bool = False) -> ApiRequest[answers.CredentialJson]:
    """Asks for a worker's own credential. Unless `exact` is set, a name that is taken is replaced."""
    return ApiRequest("POST", "/workers/join", body={"protocol": protocol, "name": name, "exact": exact})


def drain_worker(name: str, reason: str | None) -> ApiRequest[answers.WorkerJson]:
    return ApiRequest("POST", f"{_worker_path(name)}/drain", body=_reason(reason))


def undrain_worker(name: str) -> ApiRequest[answers.WorkerJson]:
    return ApiRequest("POST", f"{_worker_path(name)}/undrain", body={})


def remove_worker(name: str, force: bool) -> ApiRequest[answers.CountJson]:
    return ApiRequest("POST", f"{_worker_path(name)}/remove", body={"force": force})


# Tokens and peers


def whoami() -> ApiRequest[answers.IdentityJson]:
    return ApiRequest("GET", "/whoami")


def tokens() -> ApiRequest[list[answers.TokenJson]]:
    return ApiRequest("GET", "/tokens")


def create_token(spec: Json) -> ApiRequest[answers.NewTokenJson]:
    return ApiRequest("POST", "/tokens", body=spec)


def revoke_tokens(ids: Iterable[str]) -> ApiRequest[list[answers.TokenJson]]:
    return ApiRequest("POST", "/tokens/revoke", body={"ids": list(ids)})


def build_access() -> ApiRequest[answers.BuildAccessJson]:
    return ApiRequest("POST", "/remote-execution/access")


def users() -> ApiRequest[list[answers.UserJson]]:
    return ApiRequest("GET", "/users")


def revoke_user(user: str) -> ApiRequest[answers.UserRevocationJson]:
    return ApiRequest("POST", "/users/revoke", body={"user": user})


def allow_user(user: str) -> ApiRequest[answers.UserJson]:
    return ApiRequest("POST", "/users/allow", body={"user": user})


def peers() -> ApiRequest[list[answers.PeerJson]]:
    return ApiRequest("GET", "/peers")


def introduced_sites() -> ApiRequest[answers.GatheredJson[answers.IntroducedSiteJson]]:
    return ApiRequest("GET", "/peers/introduced")


def invite_peer(name: str, spec: Json) -> ApiRequest[answers.NewTokenJson]:
    return ApiRequest("POST", "/peers/invite", body={"name": name, "lend": spec})


def add_peer(name: str, token: str, spec: Json | None = None) -> ApiRequest[answers.PeerJson]:
    """Adds a peer. With `spec`, this site lends to the peer in return, on those terms."""
    lend = {} if spec is None else {"lend": spec}
    return ApiRequest("POST", "/peers/add", body={"name": name, "token": token, **lend})


def answer_invitation(token: str) -> ApiRequest[answers.CountJson]:
    return ApiRequest("POST", "/peers/answer", body={"token": token}, repeatable=True)


def leave_peer() -> ApiRequest[answers.CountJson]:
    return ApiRequest("POST", "/peers/leave", body={}, repeatable=True)


def remove_peer(name: str, force: bool) -> ApiRequest[answers.RemovedPeerJson]:
    return ApiRequest("POST", f"/peers/{_quoted(name)}/remove", body={"force": force})


# Notifications


def notify_settings() -> ApiRequest[answers.NotifyJson]:
    return ApiRequest("GET", "/notify")


def set_notify(changes: Json) -> ApiRequest[answers.NotifyJson]:
    return ApiRequest("PATCH", "/notify", body=changes, repeatable=True)


def stop_notify(channel: str | None) -> ApiRequest[answers.NotifyJson]:
    return ApiRequest("DELETE", "/notify", {"channel": channel}, repeatable=True)


def try_notify() -> ApiRequest[list[answers.NotifyTestJson]]:
    return ApiRequest("POST", "/notify/test")


# The site


def server_status() -> ApiRequest[answers.ServerJson]:
    return ApiRequest("GET", "/server")


def stop_server(cancel_jobs: bool) -> ApiRequest[answers.ServerJson]:
    """Stops the server. Cancelling waits out the jobs' grace periods, so it has no timeout."""
    timeout_s = None if cancel_jobs else ANSWER_S
    return ApiRequest("POST", "/server/stop", body={"cancel_jobs": cancel_jobs}, timeout_s=timeout_s)


def reload_server() -> ApiRequest[answers.ConfigJson]:
    return ApiRequest("POST", "/server/reload", repeatable=True)


def restart_server(flags: Json | None) -> ApiRequest[answers.ServerJson]:
    return ApiRequest("POST", "/server/restart", body={"flags": flags})


def config() -> ApiRequest[answers.ConfigJson]:
    return ApiRequest("GET", "/config")


def set_config(key: str, value: str | None) -> ApiRequest[answers.ConfigJson]:
    return ApiRequest("PATCH", "/config", body={"key": key, "value": value})


def server_addresses() -> ApiRequest[list[answers.ServerAddressesJson]]:
    return ApiRequest("GET", "/fleet")


def vitals() -> ApiRequest[answers.VitalsJson]:
    return ApiRequest("GET", "/vitals")


def take_notices() -> ApiRequest[list[str]]:
    return ApiRequest("POST", "/notices/take")


def events(filters: Json, order: str, limit: int) -> ApiRequest[answers.EventPageJson]:
    return ApiRequest("GET", "/events", filters | {"order": order, "limit": limit})


def follow_events(filters: Json, cursor: str) -> ApiRequest[Iterator[answers.EventJson]]:
    return ApiRequest("GET", "/events/follow", filters | {"cursor": cursor})


def quotas() -> ApiRequest[list[answers.QuotaJson]]:
    return ApiRequest("GET", "/quotas")


def set_quota(user: str, changes: Json) -> ApiRequest[answers.QuotaJson]:
    return ApiRequest("PATCH", f"/quotas/{_quoted(user)}", body=changes)


def remove_quota(user: str) -> ApiRequest[answers.QuotaJson]:
    return ApiRequest("DELETE", f"/quotas/{_quoted(user)}")


def set_default_quota(changes: Json) -> ApiRequest[answers.QuotaJson]:
    return ApiRequest("PATCH", "/default-quota", body=changes)


def remove_default_quota() -> ApiRequest[answers.QuotaJson]:
    return ApiRequest("DELETE", "/default-quota")


def groups() -> ApiRequest[list[answers.GroupJson]]:
    return ApiRequest("GET", "/groups")


def set_group(name: str, changes: Json) -> ApiRequest[answers.GroupJson]:
    return ApiRequest("PATCH", f"/groups/{_quoted(name)}", body=changes)


def remove_group(name: str) -> ApiRequest[answers.GroupJson]:
    return ApiRequest("DELETE", f"/groups/{_quoted(name)}")


def usage() -> ApiRequest[list[answers.UsageJson]]:
    return ApiRequest("GET", "/usage")


def usage_report(
    since: str | None, until: str | None, by: str, timezone: str | None
) -> ApiRequest[answers.UsageReportJson]:
    return ApiRequest(
        "GET", "/usage/report", {"since": since, "until": until, "by": by, "timezone": timezone}
    )


def prune(
    older_than: str, ids: Iterable[str] = (), dry_run: bool = False, ended_by: str | None = None
) -> ApiRequest[answers.PruneJson]:
    """Builds a prune. Fields that are not used are left out, since a server of 0.1.0 refuses them."""
    extra = {"ids": list(ids), "dry_run": dry_run, "ended_by": ended_by}
    body = {"older_than": older_than} | {name: value for name, value in extra.items() if value}
    return ApiRequest("POST", "/prune", body=body, timeout_s=None)


def backup() -> ApiRequest[bytes]:
    return ApiRequest("GET", "/backup", timeout_s=None)


def queue() -> ApiRequest[answers.QueueJson]:
    return ApiRequest("GET", "/queue")


def overview() -> ApiRequest[answers.OverviewJson]:
    return ApiRequest("GET", "/overview")


def timeline(
    start: str, end: str, search: str, limit: int, steps: int
) -> ApiRequest[answers.TimelinePageJson]:
    query = {"start": start, "end": end, "search": search, "limit": limit, "steps": steps, "stats": "true"}
    return ApiRequest("GET", "/timeline", query)

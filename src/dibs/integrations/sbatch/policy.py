"""Turns the directives on when a job runs, on whose account, and who hears of it, into options of dibs."""

from datetime import datetime, timedelta
from itertools import islice
from typing import Any

from dibs.client.http import requests
from dibs.client.http.connection import Connection
from dibs.integrations.sbatch import times, values
from dibs.integrations.sbatch.request import BatchRequest
from dibs.model import limits
from dibs.model.errors import InvalidError
from dibs.model.text.escaping import quote_short

_COMPARED_TASKS = 500
_MAIL_EVENTS = {
    "BEGIN": ("started",),
    "END": ("ended",),
    "FAIL": ("failed",),
    "ALL": ("started", "ended"),
    "INVALID_DEPEND": ("failed",),
    "TIME_LIMIT": ("failed",),
    "NONE": (),
}


def options(request: BatchRequest) -> dict[str, Any]:
    limit = request.get("time", values.minutes)
    nice = request.get("nice", lambda text: values.integer(text or "100"))
    priority = request.get("priority", values.integer)
    if priority is None and nice is not None:
        priority = max(-limits.PRIORITY, -nice)
    if "requeue" in request:
        request.notes.append("--requeue makes the job preemptible, so other work may stop and requeue it")
    return {
        "time": limit and f"{limit}m",
        "at": request.get("begin", _future),
        "deadline": request.get("deadline", _deadline),
        "priority": priority,
        "hold": "hold" in request,
        "preemptible": "requeue" in request,
        "lost_retries": 0 if "no-requeue" in request else None,
    }


def account_and_mail(request: BatchRequest, connection: Connection) -> dict[str, Any]:
    return {"group": _group(request, connection), **_mail(request)}


def _future(text: str) -> datetime | timedelta | None:
    """Parses a time, and returns None if that has come already."""
    moment = times.parse(text, now := datetime.now())
    if isinstance(moment, timedelta):
        return moment if moment > timedelta() else None
    return moment.astimezone() if moment > now else None


def _deadline(text: str) -> datetime | timedelta:
    if (moment := _future(text)) is None:
        raise InvalidError(f"{quote_short(text)} is in the past")
    return moment


def _group(request: BatchRequest, connection: Connection) -> str | None:
    """Returns the group that `--account` names. An account of some other cluster is ignored."""
    if not (account := request.text("account")):
        return None
    names = [group["name"] for group in connection.call(requests.groups())]
    if group := next((name for name in (account, account.lower()) if name in names), None):
        return group
    if names:
        request.notes.append(f"--account is ignored, since the site has no group {quote_short(account)}")
    else:
        request.ignored.append("account")
    return None


def _mail(request: BatchRequest) -> dict[str, Any]:
    """Turns `--mail-type` and `--mail-user` into `--notify`. Mail that cannot be sent never stops a job."""
    kinds = [kind for kind in request.text("mail-type").upper().split(",") if kind]
    if unsent := [kind for kind in kinds if kind not in _MAIL_EVENTS]:
        request.notes.append(f"dibs sends no mail for --mail-type={','.join(unsent)}")
    events = sorted({event for kind in kinds for event in _MAIL_EVENTS.get(kind, ())})
    if not (events or "notify" in request.flags):
        return {"notify": "none"} if "NONE" in kinds else {}
    if address := request.text("mail-user"):
        from dibs.model.subscriptions import check_address

        try:
            check_address(address)
        except InvalidError as error:
            request.notes.append(f"--mail-user is ignored, since {error.message}")
            address = ""
    return {"notify": events or None, "notify_email": address or None}


def dependencies(
    request: BatchRequest, name: str, array: values.Array | None, connection: Connection
) -> dict[str, list[str]]:
    def read(text: str) -> dict[str, list[str]]:
        found = values.dependencies(text)
        for upstream in found.get("after_each", ()):
            # Slurm pairs tasks by their indices, and dibs by their positions.
            theirs = islice(connection.list_jobs(requests.tasks(upstream, None)), _COMPARED_TASKS)
            own = (index for part in (array.ranges if array else ()) for index in part)
            if any(task["index"] != index for task, index in zip(theirs, own, strict=False)):
                raise InvalidError(f"dibs does not support aftercorr on job {upstream}, whose indices differ")
        if found.pop("singleton", None) is not None:
            user = connection.call(requests.whoami())["user"]
            live = connection.list_jobs(requests.jobs(False, None, user, None))
            found.setdefault("after_any", []).extend(job["id"] for job in live if job["name"] == name)
        return found

    return request.get("dependency", read) or {}

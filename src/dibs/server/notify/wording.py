"""Words the notifications, and the subject and lines of the message that carries them."""

from datetime import datetime

from msgspec import to_builtins

from dibs.model.jobs.marks import Mark
from dibs.model.monitoring.notifications import JobEnd
from dibs.model.records import Claim, Outcome, display_name
from dibs.model.states import LIVE_CLAIM, Reason, State
from dibs.model.subscriptions import Digest, Notification, NotificationKind
from dibs.model.text.escaping import plural, printable
from dibs.model.text.timestamps import rfc3339, zone_named
from dibs.model.text.units import SECOND, format_duration
from dibs.server.monitoring.job_ends import job_json

_LINE_CHARS = 600
_SUBJECT_CHARS = 150
_SUMMARIES = {
    NotificationKind.GPU_IDLE: ("warning", "of idle GPUs"),
    NotificationKind.BOOKING_DISPLACED: ("booking", "displaced"),
    NotificationKind.BOOKING_CHANGED: ("booking", "changed"),
    NotificationKind.BOOKING_OPENING: ("booking", "about to open"),
    NotificationKind.JOB_FAILED: ("job", "failed"),
    NotificationKind.CRON_FAILED: ("cron run", "failed"),
    NotificationKind.JOB_CANCELLED: ("job", "cancelled"),
    NotificationKind.JOB_SUCCEEDED: ("job", "succeeded"),
    NotificationKind.JOB_STARTED: ("job", "started"),
}


def job_ended(kind: NotificationKind, job: int, ending: JobEnd, cancel: Mark | None) -> Notification:
    """Words an ending as in `Job 3 (train) failed after 2h5m: exit 1`."""
    text = f"Job {job} ({ending.name}) {'was ' * (ending.state is State.CANCELLED)}{ending.state}"
    if ending.started_at is not None:
        text += f" after {format_duration(ending.ended_at - ending.started_at)}"
    if sum(ending.tasks.values()) > 1:
        text += ": " + ", ".join(f"{count:,} {state}" for state, count in ending.tasks.items() if count)
        text += "; the first failure" * bool(ending.reason)
    text += _cause(ending)
    if cancel and (cancel.reason or cancel.by != ending.user):
        text += f"; {cancel}"
    return Notification(kind, _line(text), job=to_builtins(job_json(job, ending)))


def job_started(job: int, name: str) -> Notification:
    text = _line(f"Job {job} ({name}) started")
    return Notification(NotificationKind.JOB_STARTED, text, job={"id": str(job), "name": name})


def cron_failed(job: int, name: str, outcome: Outcome) -> Notification:
    described = {"id": str(job), "name": name, "reason": outcome.reason, "exit_code": outcome.exit_code}
    text = _line(f"A run of cron job {job} ({name}) failed{_cause(outcome)}")
    return Notification(NotificationKind.CRON_FAILED, text, job=described)


def gpu_idle(kind: str, subject: str, name: str | None, cause: str) -> Notification:
    """Words the warning for a job or a lease, as `kind` says."""
    described, text = (
        {"id": subject, "name": name},
        _line(f"{kind.title()} {subject}{f' ({name})' * bool(name)}: {cause}"),
    )
    if kind == "lease":
        return Notification(NotificationKind.GPU_IDLE, text, lease=described)
    return Notification(NotificationKind.GPU_IDLE, text, job=described)


def _cause(ended: JobEnd | Outcome) -> str:
    reason: str | None = ended.reason
    if ended.exit_code is not None and reason in (Reason.EXIT, Reason.SIGNAL):
        reason = f"exit {ended.exit_code}" if reason is Reason.EXIT else f"signal {ended.exit_code - 128}"
    return "".join(f": {part}" for part in (reason, ended.detail) if part)


def booking(kind: NotificationKind, claim: Claim, now: int, timezone: str) -> Notification:
    """Words a reminder or a change. Times are never relative, since a message may arrive late."""
    worker = display_name(claim.worker or "")
    start, end = (
        f"{datetime.fromtimestamp(at // SECOND, zone_named(timezone)):%Y-%m-%d %H:%M}"
        for at in (claim.start, claim.end)
    )
    end = f"{end.removeprefix(start[:11])} ({timezone})"
    text = f"Booking {claim.id}" + (f" ({claim.name})" if claim.name else "")
    if kind is NotificationKind.BOOKING_OPENING:
        text += f" {'opens' if now < claim.start else 'began'} on {worker} at {start}, until {end}"
    elif kind is NotificationKind.BOOKING_DISPLACED:
        text += f" for {start} to {end} was displaced: {claim.note}"
    else:
        verb = "is" if claim.state in LIVE_CLAIM else "was"
        text += f" has changed: {claim.note}. It {verb} for {start} to {end}, on {worker}"
    described = {
        "id": str(claim.id),
        **{field: getattr(claim, field) for field in ("name", "user", "state", "note")},
        "worker": worker,
        "start": rfc3339(claim.start),
        "end": rfc3339(claim.end),
    }
    return Notification(kind, _line(text), booking=described)


def _line(text: str, most: int = _LINE_CHARS) -> str:
    text = printable(text)
    return text if len(text) <= most else f"{text[: most - 3]}..."


def subject_and_lines(digest: Digest) -> tuple[str, list[str]]:
    """Returns a message's subject and lines. Several notifications get a summary, which is the first line."""
    if sum(digest.counts.values()) == 1:
        return _line(digest.listed[0].text, _SUBJECT_CHARS), [digest.listed[0].text]
    summaries, lines = [], []
    for kind in filter(digest.counts.get, NotificationKind):
        noun, verb = _SUMMARIES[kind]
        summaries.append(f"{plural(digest.counts[kind], noun)} {verb}")
        listed = [one.text for one in digest.listed if one.event is kind]
        more = digest.counts[kind] - len(listed)
        lines += listed + [f"... and {plural(more, f'more {noun}')} {verb}"] * bool(more)
    return ", ".join(summaries), [", ".join(summaries) + ":", *lines]

"""Tells the submitter of a job with `--notify` if its notifications have nowhere to go."""

from dibs.model.records import SchedulingSpec
from dibs.model.subscriptions import JobEvent
from dibs.server.engine.commit_loop import CommitLoop


def unreachable(commit_loop: CommitLoop, spec: SchedulingSpec) -> list[str]:
    if not (spec.notify or spec.notify_email) or JobEvent.NONE in spec.notify:
        return []
    has_smtp = commit_loop.settings.smtp is not None
    if spec.notify_email and has_smtp:
        return []
    if not spec.notify_email and commit_loop.store.outbox.subscriber(spec.user).active:
        return []
    if has_smtp:
        return ["you have no address for the job's notifications; run dibs notify set --email ADDRESS"]
    return ["no mail is sent about the job, since this site has no SMTP server"]

"""Makes one try at sending a message to a user's address or webhook."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import json

from dibs.model.errors import InvalidError
from dibs.model.monitoring import webhook_urls
from dibs.model.monitoring.notifications import DeliveryState
from dibs.model.subscriptions import Medium, Notification, NotificationKind
from dibs.model.text.escaping import chat_safe
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.monitoring.delivery import TryResult

NO_SMTP_SERVER = InvalidError(
    "this site has no SMTP server, so it cannot send mail",
    "use --webhook, or ask an admin to set smtp_from and smtp_server with dibs config set",
)


class UserMessage(NamedTuple):
    """A message for one user, before it is put in the form of a mail or a webhook's body."""

    id: str
    event: str
    subject: str
    lines: Sequence[str]
    counts: Mapping[NotificationKind, int]
    notifications: Sequence[Notification]


async def send(
    commit_loop: CommitLoop, user: str, medium: Medium, address: str, message: UserMessage
) -> TryResult:
    """Sends under the settings as they are at this try. smtplib and httpx are loaded only once needed."""
    site, settings = commit_loop.name, commit_loop.settings
    if medium is Medium.EMAIL:
        from dibs.server.notify import mail

        if not (smtp := settings.smtp):
            return DeliveryState.FAILED, NO_SMTP_SERVER.message
        footer = f"{user} asked for these messages at the dibs site {site}."
        if address not in commit_loop.store.outbox.subscriber(user).for_jobs:
            footer += " `dibs notify off` stops them."
        body = "\n".join((*message.lines, "", footer))
        composed = mail.compose(smtp, site, address, message.id, f"[dibs {site}] {message.subject}", body)
        return await mail.send(smtp, address, composed)

    from dibs.server.monitoring import webhooks

    try:
        webhook_urls.check(address, settings.webhook_hosts)
    except InvalidError as refusal:
        return DeliveryState.FAILED, refusal.message
    posted = {
        "id": message.id,
        "event": message.event,
        "site": site,
        "user": user,
        "text": chat_safe(f"[dibs {site}] " + "\n".join(message.lines)),
        "counts": message.counts,
        "notifications": message.notifications,
    }
    return await webhooks.post(address, message.id, json.encode(posted))


def shown_address(medium: Medium, address: str) -> str:
    """Returns as much of an address as may be shown or logged: of a webhook's URL, only the host."""
    return address if medium is Medium.EMAIL else webhook_urls.host_of(address)

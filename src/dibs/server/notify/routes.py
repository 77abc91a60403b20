"""The routes of `dibs notify`. None of them names a user, so callers reach only their own settings."""

from litestar import delete, get, patch, post
from msgspec import Struct

from dibs.model import limits
from dibs.model.errors import InvalidError, error_context
from dibs.model.monitoring import webhook_urls
from dibs.model.monitoring.notifications import DeliveryState
from dibs.model.subscriptions import Medium, Subscriber, Topic, UserDestination, check_address
from dibs.model.text.escaping import quote_short
from dibs.model.text.timestamps import zone_named
from dibs.model.text.units import SECOND, Quantity, format_duration, parse_duration
from dibs.server.api import auth
from dibs.server.jobs.views import moment
from dibs.server.notify.sending import NO_SMTP_SERVER, shown_address
from dibs.server.process.state import RequestContext

_HOW_TO_SET = "give one with dibs notify set --email ADDRESS or --webhook URL"


class NotifyChanges(Struct, forbid_unknown_fields=True):
    """The settings to change. A field that is left out keeps its value."""

    email: str | None = None
    webhook: str | None = None
    on: list[str] | None = None
    before: Quantity | None = None
    """How long before a booking opens its reminder is sent."""
    timezone: str | None = None
    """The time zone in which messages give times."""


class DestinationView(Struct):
    """An address or a webhook, and the delivery of the last message to it."""

    address: str
    """The email address, or the host of the webhook's URL."""
    unsent: int
    """The number of notifications that have yet to be delivered."""
    state: DeliveryState | None
    """Null if no message has been tried yet."""
    tries: int
    detail: str | None
    next_try_at: str | None


class NotifyView(Struct):
    user: str
    email: DestinationView | None
    webhook: DestinationView | None
    on: list[Topic]
    before_s: float
    timezone: str


class NotifyTestResult(Struct):
    channel: Medium
    address: str
    delivered: bool
    detail: str


def _view(user: str, subscriber: Subscriber) -> NotifyView:
    views = {}
    for medium, one in subscriber.active.items():
        last = one.delivery
        views[medium] = DestinationView(
            shown_address(medium, one.address or ""),
            sum(sum(digest.counts.values()) for digest in (one.sending, one.collecting) if digest),
            last.state if last else None,
            last.tries if last else 0,
            last.detail if last else None,
            moment(one.due_at),
        )
    email, webhook, topics = views.get(Medium.EMAIL), views.get(Medium.WEBHOOK), list(subscriber.topics)
    return NotifyView(user, email, webhook, topics, subscriber.before_ms / SECOND, subscriber.timezone)


@get("/notify")
async def show_notify(context: RequestContext) -> NotifyView:
    """Get your notification settings, and how the last messages went."""
    return _view(context.caller.user, context.commit_loop.store.outbox.subscriber(context.caller.user))


def _addresses(context: RequestContext, data: NotifyChanges) -> dict[Medium, str]:
    settings, addresses = context.commit_loop.settings, {}
    if data.email is not None:
        with error_context("email"):
            check_address(data.email)
        if not settings.smtp:
            raise InvalidError(NO_SMTP_SERVER.message, NO_SMTP_SERVER.hint)
        addresses[Medium.EMAIL] = data.email
    if data.webhook is not None:
        with error_context("webhook"):
            webhook_urls.check(data.webhook, settings.webhook_hosts)
        addresses[Medium.WEBHOOK] = data.webhook
    return addresses


def _topics(given: list[str]) -> tuple[Topic, ...]:
    for word in given or [""]:
        if word not in tuple(Topic):
            raise InvalidError(
                f"on: {quote_short(word)} is not ended, failed or booking",
                "name one or more, with commas between them; dibs notify off stops all messages",
            )
    return tuple(topic for topic in Topic if topic in given)


def _before_ms(given: Quantity) -> int:
    with error_context("before"):
        if not SECOND <= (before_ms := parse_duration(given)) <= limits.REMINDER_MS:
            raise InvalidError(f"must be from 1s to {format_duration(limits.REMINDER_MS)}")
    return before_ms


@patch("/notify")
async def set_notify(context: RequestContext, data: NotifyChanges) -> NotifyView:
    """Set where you are notified, and of what."""
    user, commit_loop, notifier = context.caller.user, context.commit_loop, context.leader.notifier
    addresses = _addresses(context, data)
    topics = None if data.on is None else _topics(data.on)
    before_ms = None if data.before is None else _before_ms(data.before)
    if data.timezone is not None:
        with error_context("timezone"):
            zone_named(data.timezone)

    def step() -> NotifyView:
        with notifier.collector.editing() as load:
            if not (subscriber := load(user)).active:
                if not addresses:
                    raise InvalidError("you have no address or webhook", _HOW_TO_SET)
                subscriber.since, subscriber.failing = commit_loop.now, {}
            for medium, address in addresses.items():
                destination = subscriber.destinations.setdefault(medium, UserDestination())
                if address != destination.address and not destination.sending:
                    destination.delivery = None
                destination.address = address
                destination.retry_soon(commit_loop.now)
            subscriber.topics = topics or subscriber.topics
            subscriber.before_ms = before_ms or subscriber.before_ms
            subscriber.timezone = data.timezone or subscriber.timezone
        notifier.bookings_changed.set()
        changed = [f"{medium}={shown_address(medium, address)}" for medium, address in addresses.items()]
        changed += [f"on={','.join(subscriber.topics)}", f"before={format_duration(subscriber.before_ms)}"]
        context.audit("notify.set", user, " ".join(changed), owner=user)
        return _view(user, subscriber)

    return await commit_loop.transact(step)


@delete("/notify", status_code=200)
async def stop_notify(context: RequestContext, channel: Medium | None = None) -> NotifyView:
    """Forget your address and webhook, or only one of them, and drop the messages that are unsent."""
    user, collector = context.caller.user, context.leader.notifier.collector

    def step() -> NotifyView:
        with collector.editing() as load:
            subscriber = load(user)
            removed = [medium for medium in subscriber.active if channel in (None, medium)]
            for medium in removed:
                subscriber.destinations[medium] = UserDestination(
                    sent_at=subscriber.destinations[medium].sent_at
                )
            if channel is not Medium.WEBHOOK:
                for address, one in subscriber.for_jobs.items():
                    subscriber.for_jobs[address] = UserDestination(address, sent_at=one.sent_at)
        if removed:
            context.audit("notify.remove", user, ",".join(removed), owner=user)
        return _view(user, subscriber)

    return await context.commit_loop.transact(step)


@post("/notify/test", status_code=200)
async def try_notify(context: RequestContext) -> list[NotifyTestResult]:
    """Send a test message to your address and your webhook, and get how each try went."""
    user = context.caller.user
    active = context.commit_loop.store.outbox.subscriber(user).active
    if not (addresses := {medium: active[medium].address or "" for medium in Medium if medium in active}):
        raise InvalidError("you have no address or webhook", _HOW_TO_SET)
    results = await context.leader.notifier.send_test(user, addresses)
    return [
        NotifyTestResult(medium, shown_address(medium, address), state is DeliveryState.DELIVERED, detail)
        for (medium, address), (state, detail) in zip(addresses.items(), results, strict=True)
    ]


routers = [auth.routes("notify", auth.USERS_AND_ADMINS, [show_notify, set_notify, stop_notify, try_notify])]

"""Runs the leader's side of `dibs notify`: queues reminders of bookings, and sends each digest when due."""

import asyncio
import logging
import secrets
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from dibs.model import limits
from dibs.model.errors import BusyError, DibsError
from dibs.model.monitoring.notifications import Delivery, DeliveryState
from dibs.model.records import Changes
from dibs.model.states import Kind
from dibs.model.subscriptions import Medium, UserDestination, medium_of
from dibs.model.text.timestamps import NEVER
from dibs.model.text.units import HOUR, SECOND
from dibs.server.engine.commit_loop import CommitLoop
from dibs.server.monitoring.delivery import DeliveryTasks, TryResult, after_try, is_set_within, metric_label
from dibs.server.notify import sending, wording
from dibs.server.notify.collector import NotificationCollector
from dibs.system import background, clock

log = logging.getLogger(__name__)

_MOST_AT_ONCE = {Medium.EMAIL: 4, Medium.WEBHOOK: 64}
_SHORTEST_SCAN_S, _LONGEST_SCAN_S = 0.5, 30
"""The time between two looks at the bookings. The longest limits the delay after the clock was set."""


class Notifier:
    """Sends users' notifications. Each user's channel has its own task, and sends one message at a time."""

    def __init__(self, commit_loop: CommitLoop) -> None:
        self._commit_loop = commit_loop
        self._outbox = commit_loop.store.outbox
        self._tasks = DeliveryTasks(commit_loop, "sending a notification", self._due_at, self._attempt)
        self.collector = NotificationCollector(commit_loop, self._tasks.wake)
        self._slots = {medium: asyncio.Semaphore(most) for medium, most in _MOST_AT_ONCE.items()}
        self._tested_at = defaultdict[str, list[int]](list)
        self._testing: set[str] = set()
        self.bookings_changed = asyncio.Event()
        self._reminders = background.keep_running("reminding of bookings", self._keep_reminding)
        for user in self.collector.users:
            for channel in self._outbox.subscriber(user).channels:
                self._tasks.wake((user, channel))
        commit_loop.add_writer(self._write)

    def close(self) -> None:
        self._reminders.cancel()
        self._tasks.close()

    def _write(self, changes: Changes) -> None:
        if self.collector.users or any(one.spec.notify_email for one in changes.task_ranges.values()):
            self.collector.collect(changes)
            if changes.claims and any(claim.kind is Kind.BOOKING for claim in changes.claims.values()):
                self.bookings_changed.set()

    async def _keep_reminding(self) -> None:
        while not self._commit_loop.closed:
            self.bookings_changed.clear()
            wait_s = 0.0
            with suppress(DibsError):  # The database is away, and the next round tries again.
                due_at = min((at for at, _ in self.collector.unreminded()), default=NEVER)
                if (wait_s := (due_at - clock.now()) / SECOND) <= 0:
                    await self._commit_loop.transact(self.collector.remind)
            await is_set_within(self.bookings_changed, min(wait_s, _LONGEST_SCAN_S))
            await asyncio.sleep(_SHORTEST_SCAN_S)

    def _destination(self, user: str, channel: str) -> UserDestination:
        return self._outbox.subscriber(user).channels.get(channel) or UserDestination()

    def _due_at(self, key: tuple[str, str]) -> int | None:
        return self._destination(*key).due_at

    async def _attempt(self, key: tuple[str, str]) -> Callable[[], None]:
        (user, channel), medium, commit_loop = key, medium_of(key[1]), self._commit_loop

        def begin() -> None:
            with self.collector.editing() as load:
                if destination := load(user).channels.get(channel):
                    destination.begin_sending(commit_loop.now)

        async with self._slots[medium]:
            if not self._destination(user, channel).sending:
                await commit_loop.transact(begin)
            destination = self._destination(user, channel)
            digest, address, last = destination.sending, destination.address, destination.delivery
            if not (digest and address and last):
                return lambda: None  # The user has turned the channel off meanwhile.
            subject, lines = wording.subject_and_lines(digest)
            message = sending.UserMessage(digest.id, "notify", subject, lines, digest.counts, digest.listed)
            delivery = after_try(
                await sending.send(commit_loop, user, medium, address, message), last.tries + 1
            )
        counters = commit_loop.counters
        (counters.mails if medium is Medium.EMAIL else counters.webhooks)[metric_label(delivery)] += 1
        if delivery.state is DeliveryState.FAILED:
            shown = sending.shown_address(medium, address)
            log.warning("gave up a notification for %s at %s: %s", user, shown, delivery.detail)
        return partial(self._store_outcome, user, channel, digest.id, delivery)

    def _store_outcome(self, user: str, channel: str, digest: str, delivery: Delivery) -> None:
        with self.collector.editing() as load:
            destination = load(user).channels.get(channel)
            if destination and destination.sending and destination.sending.id == digest:
                destination.delivery = delivery
                if delivery.state is not DeliveryState.PENDING:
                    destination.sending = None

    async def send_test(self, user: str, addresses: dict[Medium, str]) -> list[TryResult]:
        """Tries once, at once, to send a test message to each address. Nothing is stored."""
        now = clock.steady()
        recent = self._tested_at[user] = [at for at in self._tested_at[user] if at > now - HOUR]
        if user in self._testing:
            raise BusyError("your last test is still being sent", "wait until it has ended")
        if len(recent) >= limits.NOTIFY_TESTS:
            raise BusyError(f"you have had {len(recent)} test messages within an hour", "try again later")
        text = f"This is a test of the notifications for {user}"
        message = sending.UserMessage(secrets.token_hex(16), "test", text, [text], {}, [])
        self._testing.add(user)
        try:
            results = await asyncio.gather(
                *(sending.send(self._commit_loop, user, *one, message) for one in addresses.items())
            )
        finally:
            self._testing.discard(user)
        recent += [now] * any(state is DeliveryState.DELIVERED for state, _ in results)
        return results

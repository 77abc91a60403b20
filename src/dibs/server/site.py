"""The commit loop. Changes are applied in batches, and nobody hears of one before it is on the disk."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from msgspec import Struct

from dibs.core.events import Cancel, Effects, Event, Order, Target, Tick
from dibs.core.scheduler import Scheduler
from dibs.model import clock
from dibs.model.errors import DibsError, StoreError
from dibs.model.settings import Settings
from dibs.server.watching import TIMELINE, Watchers
from dibs.store.store import Store

log = logging.getLogger(__name__)

T = TypeVar("T")

_LONGEST_SLEEP_S = 60
"""Timers are on the wall clock, which a suspended machine moves on without the event loop noticing."""
_AFTER_FAILURE_S = 1
_STALL_MS = 100
"""A commit that takes longer, as on a disk that a job is flooding, is not held against leases."""


class Caller(Struct, frozen=True):
    user: str
    admin: bool


class Site:
    def __init__(self, store: Store, settings: Settings, on_fatal: Callable[[], None]) -> None:
        self.store = store
        self.settings = settings
        self.watchers = Watchers()
        self.now = clock.now()
        self.core = self._load()
        self.deliver: Callable[[list[tuple[str, Order]]], None] = lambda orders: None
        """Called after each commit, with its orders for the workers."""
        self.on_reload: Callable[[], None] = lambda: None
        self._on_fatal = on_fatal
        self._loop = asyncio.get_running_loop()
        self._steps: list[tuple[Callable[[], Any], asyncio.Future[Any] | None]] = []
        self._orders: list[tuple[str, Order]] = []
        self._touched: set[int] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False
        self._deaf_ms = 0
        self._schedule_tick()

    def _load(self) -> Scheduler:
        return Scheduler(self.now, self.settings.policy, self.settings.bound, self.store.load())

    def transact(self, step: Callable[[], T]) -> asyncio.Future[T]:
        """Runs a step in the next transaction. A step that refuses must do so before it changes anything."""
        future: asyncio.Future[T] = self._loop.create_future()
        self._enqueue(step, future)
        return future

    def post(self, step: Callable[[], object]) -> None:
        """Like `transact`, for a step that nobody waits on."""
        self._enqueue(step, None)

    async def cancel_everything(self) -> None:
        await self.transact(lambda: self.apply(Cancel([Target(job) for job in self.core.tasks.jobs])))

    async def close(self) -> None:
        """Commits what has come so far, and takes no more."""
        with suppress(DibsError):
            await self.transact(lambda: None)
        self._closed = True

    def _enqueue(self, step: Callable[[], Any], future: asyncio.Future[Any] | None) -> None:
        if self._closed:
            return
        if not self._steps:
            self._loop.call_soon(self._commit)
        self._steps.append((step, future))

    def apply(self, event: Event) -> None:
        """For use inside a step."""
        self.record(self.core.apply(event, self.now))

    def record(self, effects: Effects) -> None:
        self.store.write(effects.changes)
        self._orders += effects.orders
        self._touched.update(effects.changes.jobs, effects.changes.claims)
        if effects.changes.claims or effects.changes.attempts or effects.changes.machines:
            self._touched.add(TIMELINE)

    def forget_orders(self, worker: str) -> None:
        """Drops this batch's orders for a worker's last session, which its next must not be given."""
        self._orders = [entry for entry in self._orders if entry[0] != worker]

    def _commit(self) -> None:
        steps, self._steps, self._orders, self._touched = self._steps, [], [], set()
        self.now = max(self.now, clock.now())
        began, deaf_ms, self._deaf_ms = clock.steady(), self._deaf_ms, 0
        try:
            with self.store.transaction():
                if deaf_ms > _STALL_MS:
                    self.apply(Tick(deaf_ms))
                answers = [_attempt(step) for step, _ in steps]
            self._deaf_ms = clock.steady() - began
            self.deliver(self._orders)
        except Exception as error:
            log.error("a commit failed: %s", error, exc_info=not isinstance(error, StoreError))
            failure = (
                error if isinstance(error, StoreError) else DibsError("internal error", "see server.log")
            )
            answers = [failure] * len(steps)
            self._reload()
        else:
            self.watchers.notify(self._touched)
            self._schedule_tick()
        for (_, future), answer in zip(steps, answers, strict=True):
            if future and not future.cancelled():
                if isinstance(answer, DibsError):
                    future.set_exception(answer)
                else:
                    future.set_result(answer)

    def _reload(self) -> None:
        """Memory may be ahead of the disk, so it is dropped."""
        try:
            self.core = self._load()
        except StoreError as error:
            log.critical("%s", error)
            self._on_fatal()
        self.on_reload()
        self._schedule_tick(_AFTER_FAILURE_S)

    def _schedule_tick(self, least_s: float = 0) -> None:
        if self._timer:
            self._timer.cancel()
        if (due := self.core.next_tick()) is not None:
            delay_s = min(max(least_s, (due + 1 - clock.now()) / 1000), _LONGEST_SLEEP_S)
            self._timer = self._loop.call_later(delay_s, self.post, lambda: self.apply(Tick()))


def _attempt(step: Callable[[], Any]) -> Any:
    try:
        return step()
    except StoreError:
        raise
    except DibsError as refusal:
        return refusal

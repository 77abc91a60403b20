"""The commit loop. Changes are applied in batches, and nobody hears of one before it is on the disk.

It reaches the world only through the store, `Timers` and `transmit`, so a simulation can drive it.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any, Protocol, TypeVar

from msgspec import Struct

from dibs.config.settings import Settings
from dibs.core.clock_steps import carry_across
from dibs.core.events import Cancel, Dispatch, Effects, Event, Joined, Order, Reported, Target, Tick
from dibs.core.scheduler import Scheduler
from dibs.model.errors import DibsError, StoreError, UnreachableError, unexpected
from dibs.model.protocol.packets import Connect, Up, mismatch
from dibs.model.protocol.worker_messages import Ack, CannotRunHere, Report, Start, ToWorker, UnknownAttempts
from dibs.model.records import Changes
from dibs.server.engine.sessions import Outgoing, Sessions, WorkerEvent
from dibs.server.engine.start_message import launch, too_old
from dibs.server.engine.watchers import TIMELINE, Watchers
from dibs.server.monitoring.counters import Counters
from dibs.store.store import DeposedError, Store
from dibs.system.clock import StepDetector

log = logging.getLogger(__name__)

T = TypeVar("T")

_AFTER_FAILURE_MS = 1000
_STALL_MS = 100
"""A commit that takes longer, as on a disk that a job is flooding, is not held against leases."""
_LONGEST_PULSE_MS = 1000


class Timers(Protocol):
    def now(self) -> int: ...
    def steady(self) -> int: ...

    def later(self, delay_ms: int, callback: Callable[[], None]) -> Callable[[], None]:
        """Gives what cancels it."""


class Principal(Struct, frozen=True):
    user: str
    admin: bool
    local: bool = False
    """It came through the socket in the home."""


class CommitLoop:
    def __init__(
        self, store: Store, settings: Settings, timers: Timers, on_fatal: Callable[[], None]
    ) -> None:
        self.store = store
        self.settings = settings
        self.watchers = Watchers()
        self.now = timers.now()
        self._clock = StepDetector(timers.now, timers.steady)
        self.core = self._load()
        self.sessions = Sessions(
            store.epoch, settings.worker_timeout_ms, self.core.fleet.workers, timers.steady()
        )
        self.noticed = store.queries.noticed()
        self.transmit: Callable[[str, Outgoing], None] = lambda worker, packet: None
        self.on_heard: Callable[[WorkerEvent], None] = lambda event: None
        """Called once the event is in the record."""
        self.after_commit: list[Callable[[], None]] = []
        self.on_write: list[Callable[[Changes], None]] = []
        """Called inside the transaction, so that what they write is committed with the changes."""
        self.counters = Counters(self.now)
        self.link_heard_at: int | None = None
        """When NATS last proved that it carries packets. None on a site that has no fleet."""
        self.name = ""
        self.built_in: str | None = None
        """The worker on the server's own machine."""
        self._timers = timers
        self._on_fatal = on_fatal
        self._steps: list[tuple[Callable[[], Any], Callable[[Any], None] | None]] = []
        self._begin_batch()
        self.closed = False
        self._link_up = True
        self._stalled_ms = self._frozen_ms = 0
        self.pulse_ms = min(_LONGEST_PULSE_MS, self.sessions.beat_ms)
        self._awake_at = timers.steady()
        self._cancel_tick: Callable[[], None] = lambda: None
        self._schedule_tick()
        timers.later(self.pulse_ms, self._pulse)

    def _load(self) -> Scheduler:
        return Scheduler(self.now, self.settings.policy, self.settings.bound, self.store.load())

    def _begin_batch(self) -> None:
        self._orders: dict[str, list[Order | Ack | UnknownAttempts]] = {}
        self._unwritten: Changes | None = None
        self._written = Changes()
        self.touched: set[int] = set()
        """The ids of the jobs and claims that this commit changed."""
        self._heard: list[WorkerEvent] = []

    def transact(self, step: Callable[[], T]) -> asyncio.Future[T]:
        """Runs a step in the next transaction. A step that refuses must do so before it changes anything."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()

        def settle(answer: Any) -> None:
            if not future.cancelled():
                (future.set_exception if isinstance(answer, DibsError) else future.set_result)(answer)

        self.post(step, settle)
        return future

    def post(self, step: Callable[[], object], done: Callable[[Any], None] | None = None) -> None:
        """Like `transact`. After the commit, `done` is given the step's result, or else a DibsError."""
        self._enqueue(partial(self._after_writing, step), done)

    async def cancel_everything(self) -> None:
        cause = "the server was stopped with --cancel-jobs"
        await self.transact(lambda: self.apply(Cancel([Target(job) for job in self.core.tasks.jobs], cause)))

    async def close(self) -> None:
        """Commits what has come so far, and takes no more."""
        with suppress(DibsError):
            await self.transact(lambda: None)
        self.closed = True
        self._cancel_tick()

    def _enqueue(self, step: Callable[[], Any], done: Callable[[Any], None] | None) -> None:
        if not self.closed:
            if not self._steps:
                self._timers.later(0, self._commit)
            self._steps.append((step, done))
        elif done:
            done(UnreachableError("the server is stopping"))

    def receive(self, worker: str, packet: Connect | Up) -> None:
        if isinstance(packet, Connect) and (reason := mismatch(packet.protocol)):
            known = self.core.fleet.workers.get(worker)
            if known and known.machine.incarnation == packet.incarnation:
                self.sessions.await_upgrade(worker, reason, self._timers.steady())
        self._post_events(self.sessions.receive(worker, packet, self._timers.steady()))

    def disconnected(self, worker: str) -> None:
        self._post_events(self.sessions.close(worker))

    def dismiss(self, worker: str) -> None:
        """Ends a worker's session, and hears no more of what it has already said. For use inside a step."""
        self.sessions.forget(worker)

    def send(self, worker: str, message: ToWorker) -> None:
        """For what the record has no part in."""
        self.sessions.send(worker, [message], self._timers.steady())
        self._transmit()

    def _post_events(self, events: list[WorkerEvent]) -> None:
        for event in events:
            self._enqueue(partial(self._hear, event), None)
        self._transmit()

    def _transmit(self) -> None:
        for worker, packet in self.sessions.take_packets():
            self.transmit(worker, packet)

    def _hear(self, event: WorkerEvent) -> None:
        name = event.machine.name if isinstance(event, Joined) else event.worker
        if isinstance(event, Joined | Reported) and not self.sessions.knows(name):
            return  # It was dismissed earlier in this batch.
        if isinstance(event, Joined):
            self._orders[name] = []  # Those for its last session must not reach the new one.
        worker = self.core.fleet.workers.get(name)
        results = (
            [result.key for result in event.report.results] if isinstance(event, Joined | Reported) else []
        )
        if isinstance(event, Reported) and (
            unknown := [k for k in results if not (worker and worker.held(k))]
        ):
            self._orders.setdefault(name, []).append(UnknownAttempts(unknown))
        if results:
            self._orders.setdefault(name, []).append(Ack(results))
        if worker and isinstance(event, Joined | Reported):
            self.store.calls.keep([one for one in event.report.results if one.reply and worker.held(one.key)])
        if isinstance(event, Joined | Reported) and event.report.status:
            self.touched.update(key[0] for key, _ in event.report.status.stalled)
        self._note(self.decide(event))
        self._heard.append(event)

    def apply(self, event: Event) -> None:
        """For use inside a step."""
        self.record(self.decide(event))

    def decide(self, event: Event) -> Effects:
        began = perf_counter()
        effects = self.core.apply(event, self.now)
        self.counters.decisions.observe(perf_counter() - began)
        return effects

    def record(self, effects: Effects) -> None:
        self._note(effects)
        self._write()

    def _note(self, effects: Effects) -> None:
        """Workers' reports read nothing from the store, so the changes of many are written together."""
        changes = effects.changes
        if self._unwritten is None:
            self._unwritten = changes
        else:
            self._unwritten.absorb(changes)
        for worker, order in effects.orders:
            self._orders.setdefault(worker, []).append(order)

    def _write(self) -> None:
        if changes := self._unwritten:
            self._unwritten = None
            self.store.write(changes)
            self._written.absorb(changes)
            for callback in self.on_write:
                callback(changes)
            self.touched.update(changes.jobs, changes.claims)
            self.noticed.update(user for user, _ in changes.notices)
            if changes.claims or changes.attempts or changes.machines:
                self.touched.add(TIMELINE)

    def _after_writing(self, step: Callable[[], T]) -> T:
        self._write()
        return step()

    def _commit(self) -> None:
        steps, self._steps = self._steps, []
        self._begin_batch()
        self._notice_outage()
        # Until the record has been carried across a step of the clock, time goes on as it did before.
        step_ms = self._clock.step_ms()
        self.now = max(self.now, self._timers.now() - step_ms)
        began, pause = self._timers.steady(), Tick(self._stalled_ms, self._frozen_ms > 0, self._frozen_ms)
        self._stalled_ms, self._frozen_ms, began_s = 0, 0, perf_counter()
        try:
            with self.store.transaction():
                if pause.outage or pause.stalled_ms > _STALL_MS:
                    self.apply(pause)
                answers = [_attempt(step) for step, _ in steps]
                self._write()
        except Exception as error:
            answers = [_failure(error)] * len(steps)
            self._recover("a commit failed", error)
        else:
            self._stalled_ms = self._timers.steady() - began
            self._announce(perf_counter() - began_s)
        for (_, done), answer in zip(steps, answers, strict=True):
            if done:
                _notify(done, answer)
        if step_ms and not self.closed:
            self._follow_clock(step_ms)

    def _announce(self, took_s: float) -> None:
        """The batch is on the disk, so nothing that goes wrong from here on makes it a failure."""
        try:
            self.counters.committed(self._written, took_s)
            self._deliver()
            self._schedule_tick()
        except Exception as error:
            self._recover("orders could not be sent", error)
        _notify(self.watchers.notify, self.touched)
        for event in self._heard:
            _notify(self.on_heard, event)
        for callback in list(self.after_commit):
            _notify(callback)

    def _deliver(self) -> None:
        now = self._timers.steady()
        for worker, orders in self._orders.items():
            messages = [self._start(worker, one) if isinstance(one, Dispatch) else one for one in orders]
            self.sessions.send(worker, [message for message in messages if message], now)
        self._transmit()

    def _start(self, worker: str, dispatch: Dispatch) -> Start | None:
        """One that cannot be sent is answered in the worker's place."""
        key, session = dispatch.attempt.key, self.sessions.open.get(worker)
        try:
            start = launch(dispatch, self.store, worker == self.built_in)
            if not (cause := session and too_old(start, worker, session.version)):
                return start
        except Exception as error:
            self.store.raise_if_own(error)
            log.exception("cannot start a task of job %d", key[0], extra={"job": key[0]})
            cause = unexpected(error)
        report = Reported(worker, Report(self.now, unfit=[CannotRunHere(key, cause)]))
        self.post(lambda: self.apply(report))
        return None

    def _follow_clock(self, step_ms: int) -> None:
        try:
            with self.store.transaction():
                self.store.write(carry_across(self.store.load(), step_ms, self.now + step_ms))
                self.store.move_submissions(step_ms)
        except Exception as error:
            self._recover("a commit failed", error)
            return
        log.warning(
            "the clock was set, or the machine was suspended: it has moved by %+.1f s", step_ms / 1000
        )
        self._clock.accept(step_ms)
        self.now, old = self.now + step_ms, self.core
        if self._reload():
            self.core.inherit_timeouts(old, step_ms)
            self._schedule_tick()

    def _recover(self, what: str, error: Exception) -> None:
        """Memory may be ahead of the disk, so it is dropped."""
        log.error("%s: %s", what, error, exc_info=None if isinstance(error, StoreError) else error)
        self.counters.failed_commits += 1
        if isinstance(error, DeposedError):
            self._give_up(error)
        elif self._reload():
            self._schedule_tick(_AFTER_FAILURE_MS)

    def _reload(self) -> bool:
        try:
            self.core = self._load()
        except StoreError as error:
            self._give_up(error)
            return False
        self.sessions.restart(self.core.fleet.workers, self._timers.steady())
        self._transmit()
        return True

    def _give_up(self, error: StoreError) -> None:
        log.critical("%s", error)
        self.closed = True
        self._on_fatal()

    def _notice_outage(self) -> None:
        """Timeouts pause while the server is frozen or its link is down."""
        now = self._timers.steady()
        if frozen := now - self._awake_at > 2 * self.pulse_ms:
            self._frozen_ms += now - self._awake_at
        link_up = self.link_heard_at is None or now - self.link_heard_at <= 2 * self.pulse_ms
        if frozen or (link_up and not self._link_up):
            self.sessions.reset_timeouts(now)
        self._awake_at, self._link_up = now, link_up

    def _pulse(self) -> None:
        try:
            if not self.closed:
                self.store.probe()
        except StoreError as error:
            self._recover("the store was lost", error)
        if not self.closed:
            self._timers.later(self.pulse_ms, self._pulse)
            self._notice_outage()
            self._post_events(self.sessions.expire(self._timers.steady(), may_lose=self._link_up))
            if self._frozen_ms or self._clock.step_ms():
                self._tick()

    def _schedule_tick(self, least_ms: int = 0) -> None:
        self._cancel_tick()
        if (due := self.core.next_tick()) is not None:
            self._cancel_tick = self._timers.later(max(least_ms, due + 1 - self._timers.now(), 1), self._tick)

    def _tick(self) -> None:
        self.post(lambda: self.apply(Tick()))


def _notify(listener: Callable[..., object], *news: object) -> None:
    """One listener's fault must not keep the others, or the requests of the batch, waiting."""
    try:
        listener(*news)
    except Exception:
        log.exception("a listener failed after a commit")


def _attempt(step: Callable[[], Any]) -> Any:
    try:
        return step()
    except StoreError:
        raise
    except DibsError as refusal:
        return refusal


def _failure(error: Exception) -> DibsError:
    if isinstance(error, DeposedError):
        return UnreachableError(error.message)
    return error if isinstance(error, StoreError) else DibsError("internal error", "see server.log")

"""The commit loop, through which every change to the site passes.

A request or a worker's report becomes a *step*. The steps that arrive during one commit form the next batch.
The loop runs them in one database transaction, and only once that is on the disk does it answer the requests
and send orders to workers. The loop reaches the world only through the store, `Timers` and a `PacketSender`,
so a simulation can drive it.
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
from dibs.core.events import Cancel, Effects, Event, Joined, Reported, Target, Tick
from dibs.core.scheduler import Scheduler
from dibs.core.view import SchedulerView
from dibs.model.access.audit import AuditEntry
from dibs.model.errors import DibsError, StoreAwayError, StoreError, UnreachableError
from dibs.model.protocol.packets import Connect, Up
from dibs.model.protocol.worker_messages import Report
from dibs.model.records import Changes
from dibs.server.engine.gateway import PacketSender, WorkerGateway
from dibs.server.engine.outages import OutageDetector
from dibs.server.engine.sessions import Sessions, WorkerEvent
from dibs.server.engine.watchers import AUDIT_LOG, TIMELINE, Watchers
from dibs.server.monitoring.counters import Counters
from dibs.store.store import DeposedError, Store
from dibs.system.clock import StepDetector

log = logging.getLogger(__name__)

T = TypeVar("T")

_AFTER_FAILURE_MS = 1000


class Timers(Protocol):
    """The wall clock, the monotonic clock and a timer, all in milliseconds. A simulation has its own."""

    def now(self) -> int: ...
    def steady(self) -> int: ...

    def later(self, delay_ms: int, callback: Callable[[], None]) -> Callable[[], None]:
        """Calls `callback` after a delay. Returns a function that cancels the call."""


class Commit(Struct):
    """A summary of one committed batch, which the loop's subscribers receive."""

    touched: set[int]
    """The ids of the jobs and claims that the batch changed."""
    worker_events: list[WorkerEvent]


class CommitLoop:
    """Owns the scheduler, and keeps it and the database in step. Read the scheduler through `view`."""

    def __init__(
        self,
        name: str,
        store: Store,
        settings: Settings,
        timers: Timers,
        sender: PacketSender,
        on_fatal: Callable[[], None],
    ) -> None:
        """`name` is the site's. `on_fatal` is called if the database is lost, or another server takes it."""
        self.name = name
        self.store = store
        self.settings = settings
        self.watchers = Watchers()
        self.now = timers.now()
        self._clock = StepDetector(timers.now, timers.steady)
        self._load(settings)
        sessions = Sessions(store.epoch, settings.worker_timeout_ms, self.view.workers, timers.steady())
        self.gateway = WorkerGateway(store, sessions, sender, timers.steady, lambda: self.settings)
        self.outages = OutageDetector(sessions.beat_ms, timers.steady())
        self.noticed = store.queries.noticed()
        """The users who have notices that they have not read."""
        self.counters = Counters(self.now)
        self.closed = False
        self.outage: StoreAwayError | None = None
        """How the database was lost, if that is what closed the loop."""
        self.on_reconfigure: list[Callable[[], None]] = []
        """The functions to call after `settings` is replaced, such as to start a service that it turns on."""
        self._timers = timers
        self._on_fatal = on_fatal
        self._subscribers: list[Callable[[Commit], None]] = []
        self._writers: list[Callable[[Changes], None]] = []
        self._steps: list[tuple[Callable[[], Any], Callable[[Any], None] | None]] = []
        self._several_steps = False
        self._undecided = False
        """Whether reports have been applied, and the scheduler has yet to decide what starts next."""
        self._begin_batch()
        self._cancel_tick: Callable[[], None] | None = None
        self._schedule_tick()
        timers.later(self.outages.pulse_ms, self._pulse)

    def _load(self, settings: Settings, old: Scheduler | None = None) -> None:
        snapshot = self.store.load(with_jobs=old is None)
        self._scheduler: Scheduler = Scheduler(self.now, settings.policy, settings.bound, snapshot, old)
        self.view = SchedulerView(self._scheduler)

    def _begin_batch(self) -> None:
        self.gateway.begin_batch()
        self._unwritten: Changes | None = None
        self._written = Changes()
        self._batch = Commit(set(), [])

    def subscribe(self, subscriber: Callable[[Commit], None]) -> Callable[[], None]:
        """Registers a function to call after each commit. Returns a function that ends the subscription."""
        self._subscribers.append(subscriber)
        return partial(self._subscribers.remove, subscriber)

    def add_writer(self, writer: Callable[[Changes], None]) -> None:
        """Registers a function to call inside each transaction, so its writes are committed with the rest."""
        self._writers.append(writer)

    def transact(self, step: Callable[[], T]) -> asyncio.Future[T]:
        """Runs a step in the next transaction. The future has the step's result once that is committed.

        A step that refuses a request, by raising a DibsError, must do so before it changes anything.
        """
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()

        def settle(answer: Any) -> None:
            if not future.cancelled():
                (future.set_exception if isinstance(answer, DibsError) else future.set_result)(answer)

        self.post(step, settle)
        return future

    def post(self, step: Callable[[], object], done: Callable[[Any], None] | None = None) -> None:
        """Queues a step for the next transaction. After the commit, `done` gets its result or a DibsError."""
        self._enqueue(partial(self._after_writing, step), done)

    async def tick_while(self, unfinished: Callable[[], bool]) -> None:
        """Commits one `Tick` after another, to finish work that the scheduler does a part at a time."""
        while unfinished():
            await self.transact(partial(self.apply, Tick()))

    async def cancel_everything(self, actor: str) -> None:
        cause = "the server was stopped with --cancel-jobs"

        def step() -> None:
            owners = {job.id: job.task_ranges[0].spec.user for job in self.view.jobs.values()}
            self.apply(Cancel([Target(job) for job in owners], cause))
            self.audit(
                *(
                    AuditEntry(self.now, actor, "job.cancel", str(job), owner, cause)
                    for job, owner in owners.items()
                )
            )

        await self.transact(step)

    async def reconfigure(self, settings: Settings, step: Callable[[], None] = lambda: None) -> None:
        """Commits `step`, and then switches to new settings. If this raises, the old settings stay."""
        switched: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        def switch(answer: DibsError | None) -> None:
            try:
                if answer:
                    raise answer
                self.use_settings(settings)
            except Exception as error:
                switched.set_exception(error)
            else:
                switched.set_result(None)

        self.post(step, switch)
        await asyncio.shield(switched)

    def use_settings(self, settings: Settings) -> None:
        """Replaces the settings, and rebuilds the scheduler if its own differ. Never call it in a step."""
        if (settings.policy, settings.bound) != (self.settings.policy, self.settings.bound):
            try:
                self._load(settings, self._scheduler)
            except StoreError:
                raise
            except Exception as error:  # The old scheduler may have given up its jobs already.
                self._recover("the settings could not be applied", error)
                raise
            self.gateway.restart(self.view.workers)
            self._tick()
        self.settings = settings
        for listener in self.on_reconfigure:
            _notify(listener)

    async def close(self) -> None:
        """Commits the steps that are queued, and refuses any later ones."""
        with suppress(DibsError):
            await self.transact(lambda: None)
        self.closed = True
        if self._cancel_tick:
            self._cancel_tick()

    def why_closed(self) -> UnreachableError:
        return self.outage.repeated() if self.outage else UnreachableError("the server is stopping")

    def _enqueue(self, step: Callable[[], Any], done: Callable[[Any], None] | None) -> None:
        if not self.closed:
            if not self._steps:
                self._timers.later(0, self._commit)
            self._steps.append((step, done))
        elif done:
            done(self.why_closed())

    def receive(self, worker: str, packet: Connect | Up) -> None:
        self._post_events(self.gateway.receive(worker, packet, self.view.workers.get(worker)))

    def disconnected(self, worker: str) -> None:
        self._post_events(self.gateway.sessions.close(worker))

    def _post_events(self, events: list[WorkerEvent]) -> None:
        for event in events:
            self._enqueue(partial(self._apply_worker_event, event), None)
        self.gateway.flush()

    def _apply_worker_event(self, event: WorkerEvent) -> None:
        if not isinstance(event, Reported):
            self._decide_after_reports()
        if isinstance(event, Joined | Reported):
            name = event.machine.name if isinstance(event, Joined) else event.worker
            if not self.gateway.sessions.knows(name):
                return  # The worker was dismissed earlier in this batch.
            worker, report = self.view.workers.get(name), event.report
            self.gateway.acknowledge(name, event, worker)
            if worker:
                self.store.calls.keep([one for one in report.results if one.reply and worker.held(one.key)])
            if report.status:
                self._batch.touched.update(key[0] for key, _ in report.status.stalled)
        more_follow = isinstance(event, Reported) and self._several_steps
        self._undecided |= more_follow
        self._collect(self.decide(event, more_follow))
        self._batch.worker_events.append(event)

    def _decide_after_reports(self) -> None:
        """Makes the one decision for a row of reports, before anything else can take what they freed."""
        if self._undecided:
            self._undecided = False
            self._collect(self.decide(Tick()))

    def apply(self, event: Event) -> None:
        """Applies an event to the scheduler and writes the changes. Call it inside a step."""
        self.record(self.decide(event))

    def decide(self, event: Event, more_follow: bool = False) -> Effects:
        """Applies an event to the scheduler. The caller must pass the effects to `record`."""
        began = perf_counter()
        effects = self._scheduler.apply(event, self.now, more_follow)
        self.counters.decisions.observe(perf_counter() - began)
        return effects

    def record(self, effects: Effects) -> None:
        """Writes the changes in `effects`, and holds the orders back until the commit is done."""
        self._collect(effects)
        self._write()

    def audit(self, *entries: AuditEntry) -> None:
        """Adds entries to the audit log. Call it inside the step that makes the change, after any refusal."""
        if entries:
            self.store.audit.add(entries)
            self._batch.touched.add(AUDIT_LOG)

    def notify(self, user: str, notice: str) -> None:
        """Leaves a notice, which the user's next command prints. Call it inside a step."""
        self.record(Effects(Changes(notices=[(user, notice)])))

    def _collect(self, effects: Effects) -> None:
        """Collects effects without writing them yet.

        Workers' reports read nothing from the store, so the changes of many reports can be written together.
        """
        changes = effects.changes
        if self._unwritten is None:
            self._unwritten = changes
        else:
            self._unwritten.absorb(changes)
        self.gateway.hold(effects.orders)

    def _write(self) -> None:
        if changes := self._unwritten:
            self._unwritten = None
            self.store.write(changes)
            self.audit(*changes.audit)
            self._written.absorb(changes)
            for writer in self._writers:
                writer(changes)
            self._batch.touched.update(changes.jobs, changes.claims)
            self.noticed.update(user for user, _ in changes.notices)
            if changes.claims or changes.attempts or changes.machines:
                self._batch.touched.add(TIMELINE)

    def _after_writing(self, step: Callable[[], T]) -> T:
        self._decide_after_reports()
        self._write()
        return step()

    def _commit(self) -> None:
        steps, self._steps = self._steps, []
        self._several_steps, self._undecided = len(steps) > 1, False
        self._begin_batch()
        self._check_outage()
        # If the wall clock has jumped, ignore the jump until `_follow_clock` has shifted the stored times.
        step_ms = self._clock.step_ms()
        self.now = max(self.now, self._timers.now() - step_ms)
        began, began_s, pause = self._timers.steady(), perf_counter(), self.outages.take_pause()
        try:
            with self.store.transaction():
                if pause:
                    self.apply(pause)
                answers = [_run_step(step) for step, _ in steps]
                self._decide_after_reports()
                self._write()
        except Exception as error:
            answers = [_error_for_clients(error)] * len(steps)
            self._recover("a commit failed", error)
        else:
            self.outages.note_commit(self._timers.steady() - began)
            self._after_commit(perf_counter() - began_s)
        for (_, done), answer in zip(steps, answers, strict=True):
            if done:
                _notify(done, answer)
        if step_ms and not self.closed:
            self._follow_clock(step_ms)

    def _after_commit(self, took_s: float) -> None:
        """Sends the orders of a committed batch, and notifies watchers and subscribers.

        The batch is on the disk, so nothing that goes wrong from here on makes its requests fail.
        """
        try:
            self.counters.committed(self._written, took_s)
            self._deliver()
            self._schedule_tick()
        except Exception as error:
            self._recover("orders could not be sent", error)
        _notify(self.watchers.notify, self._batch.touched)
        for subscriber in list(self._subscribers):
            _notify(subscriber, self._batch)

    def _deliver(self) -> None:
        """Sends the batch's orders. A start that cannot be sent counts as refused by its worker."""
        for worker, refusal in self.gateway.deliver():
            self.post(partial(self.apply, Reported(worker, Report(self.now, unfit=[refusal]))))

    def _follow_clock(self, step_ms: int) -> None:
        """Shifts the stored times by a jump of the wall clock, and reloads the scheduler from them."""
        try:
            with self.store.transaction():
                self.store.write(Scheduler.after_clock_step(self.store.load(), step_ms, self.now + step_ms))
                self.store.move_submissions(step_ms)
        except Exception as error:
            self._recover("a commit failed", error)
            return
        log.warning(
            "the clock was set, or the machine was suspended: it has moved by %+.1f s", step_ms / 1000
        )
        self._clock.accept(step_ms)
        self.now, old = self.now + step_ms, self._scheduler
        if self._reload():
            self._scheduler.inherit_timeouts(old, step_ms)
            self._schedule_tick()

    def _recover(self, what: str, error: Exception) -> None:
        """Reloads the scheduler after a failure, because its memory may be ahead of the database."""
        log.error("%s: %s", what, error, exc_info=None if isinstance(error, StoreError) else error)
        self.counters.failed_commits += 1
        if isinstance(error, DeposedError):
            self._give_up(error)
        elif self._reload():
            self._schedule_tick(_AFTER_FAILURE_MS)

    def _reload(self) -> bool:
        try:
            self._load(self.settings)
        except StoreError as error:
            self._give_up(error)
            return False
        self.gateway.restart(self.view.workers)
        return True

    def _give_up(self, error: StoreError) -> None:
        log.critical("%s", error)
        self.closed = True
        self.outage = error if isinstance(error, StoreAwayError) else None
        self._on_fatal()

    def _check_outage(self) -> None:
        """Restarts the workers' timeouts if the server was frozen or its NATS link was down."""
        if self.outages.check(now := self._timers.steady()):
            self.gateway.sessions.reset_timeouts(now)

    def _pulse(self) -> None:
        try:
            if not self.closed:
                self.store.probe()
        except StoreError as error:
            self._recover("the database is unavailable", error)
        if not self.closed:
            self._timers.later(self.outages.pulse_ms, self._pulse)
            self._check_outage()
            self._post_events(self.gateway.sessions.expire(self._timers.steady(), self.outages.link_up))
            if self.outages.was_frozen or self._clock.step_ms():
                self._tick()

    def _schedule_tick(self, min_delay_ms: int = 0) -> None:
        if self._cancel_tick:
            self._cancel_tick()
        if (due := self._scheduler.next_tick()) is not None:
            self._cancel_tick = self._timers.later(
                max(min_delay_ms, due + 1 - self._timers.now(), 1), self._tick
            )

    def _tick(self) -> None:
        self.post(lambda: self.apply(Tick()))


def _notify(listener: Callable[..., object], *args: object) -> None:
    """Calls a listener and logs its failure, so that other listeners and requests are not left waiting."""
    try:
        listener(*args)
    except Exception:
        log.exception("a listener failed after a commit")


def _run_step(step: Callable[[], Any]) -> Any:
    try:
        return step()
    except StoreError:
        raise
    except DibsError as refusal:
        return refusal


def _error_for_clients(error: Exception) -> DibsError:
    if isinstance(error, DeposedError):
        return UnreachableError(error.message)
    return error if isinstance(error, StoreError) else DibsError("internal error", "see server.log")

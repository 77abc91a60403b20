"""Builds the parts of a worker, and passes orders and results between them.

An order travels from the server through `ServerLink` and `WorkerStateMachine` to `WorkerService.route`, and
from there to the `Pool` of keepers. If its task has files or a prepare step, it visits `Preparer` on the way.

A result travels from the pool to `WorkerService.on_result`, and from there to the state machine, whose report
the link sends. If the attempt left files to store, its result waits in `ResultFinisher` on the way.
"""

import asyncio
import logging
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

import dibs
from dibs.config.settings import WorkerSettings
from dibs.link.announce import announce
from dibs.model.errors import NotAllowedError
from dibs.model.protocol.packets import Answer, OpenTunnel, Question
from dibs.model.protocol.worker_messages import (
    CannotRunHere,
    Discard,
    Hello,
    InputTaken,
    Keys,
    Notice,
    PauseState,
    Recall,
    Result,
    SendSignal,
    SetPaused,
    Start,
    StopAttempt,
    WriteInput,
)
from dibs.model.records import AttemptKey, WorkerInfo
from dibs.model.resources import CPU, Amounts
from dibs.system import background, clock, process_limits, site_sockets
from dibs.system.home import Home, account_name
from dibs.worker.connection.server_link import ServerLink
from dibs.worker.enforce.gpu_memory import over_their_share
from dibs.worker.files.file_work import FileWork
from dibs.worker.files.large_pickles import LargePickles
from dibs.worker.files.outputs import Collector
from dibs.worker.files.prepare import Preparer, is_step
from dibs.worker.files.results import ResultFinisher
from dibs.worker.keeper.protocol import Declined, Measured, NeedPickle
from dibs.worker.machine import probes
from dibs.worker.machine.gpus.inventory import Gpus
from dibs.worker.machine.gpus.monitor import GpuMonitor, Readings
from dibs.worker.pool.pool import Pool
from dibs.worker.process.gpu_watch import GpuWatch
from dibs.worker.process.job_input import JobInput
from dibs.worker.process.pause_control import PauseControl
from dibs.worker.process.retention import Retention
from dibs.worker.process.state import KeeperOrder, WorkerStateMachine
from dibs.worker.stats.sampler import Sampler
from dibs.worker.users.run_as import RunAs

if TYPE_CHECKING:
    from dibs.worker.enforce.enforcer import Enforcer

log = logging.getLogger(__name__)

_TICK_S = 1.0
_PAUSE_AFTER_DECLINE_MS = 2000
_LAST_ACK_S = 5.0
"""How long a worker that has cancelled its jobs waits for the server to acknowledge their results."""
_PAST_GRACE_S = 30
"""How long after their grace period the worker still waits for cancelled jobs to end."""


class WorkerService:
    """A running worker. It is the `LinkListener` of its link and the `AttemptListener` of its pool."""

    def __init__(self, home: Home, settings: WorkerSettings, failure_delay_ms: int = 0) -> None:
        """A failed attempt is reported only after `failure_delay_ms`, in case the worker is being killed."""
        self._home = home
        self._settings = settings
        os.makedirs(home.logs, 0o700, exist_ok=True)
        self._gpus = Gpus(settings.size, settings.visible_devices, self._is_personal)
        self._gpu_monitor = GpuMonitor(self._gpus)
        self._total = probes.total(settings.size, home.logs)
        self._devices = self._gpus.devices
        """The GPUs that the server has been told of."""
        self._gpus_changed = asyncio.Event()
        self._state = state = WorkerStateMachine(self._capacity())
        self.link = ServerLink(home, settings, state, self, failure_delay_ms)
        self._run_as = run_as = RunAs(home, settings, self._gpus, self.link.open_session)
        self._enforcer = self._new_enforcer() if settings.enforce else None
        self._pool = Pool(home, state, run_as, self, self._enforcer)
        self._files = files = FileWork(home, settings, run_as, self.link.schedule_report)
        self._pickles = LargePickles(home, run_as, files, self._pool)
        self._collector = Collector(home, run_as, files)
        self._preparer = Preparer(home, settings, state, run_as, self._pool, files, self._collector, self)
        self._finisher = ResultFinisher(state, files, self._collector, self._pickles, self.report_result)
        self._sampler = Sampler(state, self._pool, self.link, lambda: self._gpus.devices)
        self._gpu_monitor.subscribe(self._sampler.on_readings)
        self._input = JobInput(self._pool)
        self._retention = Retention(home, run_as)
        self._gpu_watch = GpuWatch(self._gpus, self._gpu_monitor, state, self._pool, settings.owner)
        self._gpu_monitor.subscribe(self._on_gpu_readings)
        self._pauses = PauseControl(self._gpus, self._gpu_monitor, state, self._pool, self._settle_pause)
        self._stopping = False
        self._clock = clock.StepDetector(clock.now, clock.steady)
        self.adopted = asyncio.Event()
        """Set once the worker knows what the keepers of earlier workers hold."""

    @property
    def running(self) -> int:
        return len(self._state.running)

    @property
    def _is_personal(self) -> bool:
        return not (self._settings.attachable or self._settings.token)

    # Enforcing.

    def _new_enforcer(self) -> "Enforcer":
        from dibs.worker.enforce.enforcer import Enforcer

        self._gpu_monitor.subscribe(self._stop_over_gpu_memory)
        return Enforcer(self._home, self._gpus, dict(self._total)[CPU])

    def _stop_over_gpu_memory(self, readings: Readings) -> None:
        grants = {key: grant for key, (_, grant) in self._state.running.items()}
        self._pool.send(over_their_share(self._gpus.devices, readings, grants, self._pool.process_roots()))

    # Starting and stopping.

    async def run(self) -> None:
        """Runs until cancelled. If the site revokes the worker, ends its jobs and raises NotAllowedError."""
        announcing = background.keep_running("announcing the worker", self._announce)
        await self._run_trials()  # This comes first, as adopting may kill every child that is not a keeper.
        await self._run_as.listen_for_users()
        self._pickles.find_leftovers()
        await self._pool.adopt()
        await self._preparer.clear_leftovers()
        await self._gpu_monitor.refresh()
        self._update_status()
        self.adopted.set()
        housekeeping = background.keep_running("housekeeping", self._run_housekeeping)
        reading_gpus = background.keep_running("reading the GPUs", self._gpu_monitor.run)
        offering_gpus = background.keep_running("offering new GPUs", self._offer_new_gpus)
        sampling = background.keep_running("sampling what attempts use", self._sampler.run)
        try:
            await self.link.run(self._pool.incarnation)
        except NotAllowedError:
            await self.cancel_jobs(report=False)  # The site has counted them lost, and runs them elsewhere.
            raise
        finally:
            housekeeping.cancel()
            sampling.cancel()
            reading_gpus.cancel()
            offering_gpus.cancel()
            announcing.cancel()

    async def _run_trials(self) -> None:
        """Finds out what the worker can enforce, and whether it can pause jobs on GPUs."""
        if self._enforcer or self._settings.pause_gpus:
            await self._gpu_monitor.refresh()
        async with asyncio.TaskGroup() as trials:
            if self._enforcer:
                trials.create_task(self._enforcer.examine(self._gpu_monitor.latest))
            if self._settings.pause_gpus:
                trials.create_task(self._pauses.examine(self._home))

    async def _announce(self) -> None:
        """Shows the machine's other accounts that a site serves it, and with which GPUs."""
        if self._is_personal:
            return
        settings, gpus = self._settings, self._gpus
        for_others = os.getuid() != 0 and (settings.shared or settings.owner != account_name())
        kind = site_sockets.SHARED_WORKER if for_others else site_sockets.WORKER
        await announce(kind, self._home, lambda: [gpus.uuids.get(gpu.id, gpu.id) for gpu in gpus.devices])

    async def cancel_jobs(self, report: bool = True) -> None:
        """Stops every attempt and waits for it. With `report`, also waits for the server to acknowledge."""
        self._stopping = True
        self._update_status()
        self.route(self._state.cancel_everything())
        self.link.schedule_report()
        try:
            async with asyncio.timeout(self._pool.longest_grace_ms / 1000 + _PAST_GRACE_S):
                await _until(lambda: not self._pool.busy)
        except TimeoutError:
            log.error("some processes outlived their grace period; their keepers keep trying to kill them")
        with suppress(TimeoutError):
            await asyncio.wait_for(
                _until(lambda: not (self._state.results or self._state.running)), _LAST_ACK_S * report
            )

    async def say_goodbye(self, report: bool = True) -> None:
        """Gives back the tasks that have not started, and tells the server that the worker is stopping."""
        self._give_up_unstarted_work()
        await self.link.say_goodbye(report)

    def shut_down(self) -> None:
        """Retires the idle keepers. Running attempts continue, and the next worker adopts them."""
        self._give_up_unstarted_work()
        self._pool.shut_down()

    def _give_up_unstarted_work(self) -> None:
        self._collector.stop()
        self._pickles.stop()
        for key in list(self._state.preparing):
            self.route([StopAttempt(key, 0)])
            self._state.gave_up(key)
        self._state.disconnected()

    # What the link asks for. `LinkListener` describes these methods.

    def hello(self) -> Hello:
        settings, run_as, devices = self._settings, self._run_as, self._devices
        machine = WorkerInfo(
            name=settings.name,
            total=self._total,
            devices=devices,
            incarnation=self._pool.incarnation,
            labels=probes.labels(devices, run_as.engine, run_as.apptainer) | settings.labels,
            swap_bytes=probes.swap_bytes(settings.size),
            prepare_slots=settings.prepare_slots,
            kinds=settings.kinds,
            users=run_as.users,
            attached=run_as.attached,
            own_accounts=run_as.own_accounts,
            address=settings.address or self.link.own_address,
            workspaces=run_as.workspaces,
            pauses=True,
            pauses_gpus=self._pauses.on_gpus,
        )
        report = self._state.full_report(clock.now())
        report.holds = self._files.cache_marks()
        ceilings = process_limits.ceilings(settings.token is None)
        enforcement = self._enforcer.findings_with(run_as.without_cgroups) if self._enforcer else {}
        hello = Hello(machine, os.getpid(), report, run_as.attach_socket, ceilings, dibs.__version__)
        hello.enforcement, hello.gpu_pause_trouble = enforcement, self._pauses.gpu_trouble
        return hello

    def route(self, orders: Iterable[KeeperOrder]) -> None:
        for order in orders:
            if isinstance(order, Start):
                if order.files:
                    self._preparer.start(order)
                else:
                    self._pool.send([order])
            elif isinstance(order, SetPaused):
                self._pauses.send(order)
            elif not isinstance(order, Recall | Keys | Notice | SendSignal) and self._preparer.has(order.key):
                self._preparer.control(order)
            elif not isinstance(order, Discard):
                if isinstance(order, StopAttempt):
                    self._collector.hurry(order.key)
                self._pool.send([order])

    async def answer(self, question: Question) -> Answer:
        if isinstance(question.about, WriteInput):
            return Answer(question.id, input=await self._input.write(question.about))
        if isinstance(question.about, OpenTunnel):
            from dibs.worker.connection import api, tunnels

            connection = api.connect_to_api(self._home, self._settings)
            refusal = await tunnels.open_tunnel(connection, self._pool, self._state, question.about)
            return Answer(question.id, refusal=refusal)
        return await self._retention.answer(question)

    # What becomes of attempts. `AttemptListener` and `PrepareListener` describe these methods.

    def on_adopted(self, key: AttemptKey, started_at: int, grant: Amounts) -> None:
        if is_step(key):
            self._preparer.add_leftover_step(key)
        else:
            self._state.adopt(key, started_at, grant)

    def on_pause_adopted(self, order: SetPaused, answer: PauseState | None) -> None:
        self._state.adopt_pause(order)
        if answer:
            self._state.pause_settled(answer)

    def on_pause_state(self, answer: PauseState) -> None:
        self._pauses.on_answer(answer)

    def _settle_pause(self, answer: PauseState) -> None:
        self.route(self._state.pause_settled(answer))
        if answer.paused and self._state.granted_devices(answer.key):
            # A process that has stayed on a GPU is an outsider now, and the same report must say so.
            self._gpu_watch.on_readings(self._gpu_monitor.latest)
        self.link.schedule_report()

    def on_result(self, result: Result, user: str | None, successor: AttemptKey | None) -> None:
        if is_step(result.key):
            self._preparer.step_ended(result)
        elif finished := self._finisher.finish(result, user):
            self.report_result(finished, successor)

    def on_not_started(self, refusal: Declined | CannotRunHere) -> None:
        if is_step(refusal.key):
            self._preparer.step_ended(refusal)
            return
        if isinstance(refusal, Declined):
            self._state.declined(refusal.key, refusal.reason)
        else:
            self._state.cannot_run_here(refusal)
        self.link.schedule_report()

    def on_prepared(self, key: AttemptKey) -> None:
        self._state.prepared(key)
        self.link.schedule_report()

    def on_input_taken(self, taken: InputTaken) -> None:
        self._input.on_taken(taken)

    def on_prefetch_dropped(self, keys: Iterable[AttemptKey]) -> None:
        self._state.dropped(keys, clock.now())
        self.link.schedule_report()

    def on_pickle_needed(self, request: NeedPickle, user: str | None) -> None:
        self._pickles.fetch_for_keeper(request, user)

    def on_measured(self, answer: Measured) -> None:
        self._sampler.on_measured(answer)

    def is_pending(self, key: AttemptKey) -> bool:
        return key in self._state.results or key in self._collector.pending or key in self._state.running

    def report_result(self, result: Result, successor: AttemptKey | None = None) -> None:
        if successor or not self._gpu_watch.hold_for_reading(result, lambda: self._report_now(result, None)):
            self._report_now(result, successor)

    def _report_now(self, result: Result, successor: AttemptKey | None) -> None:
        self.route(self._state.ended(result, clock.now(), successor))
        self.link.schedule_report()

    # Housekeeping.

    async def _run_housekeeping(self) -> None:
        state = self._state
        while True:
            await asyncio.sleep(_TICK_S)
            # The prefetch window's deadlines are on the wall clock, so a step of that clock spoils them.
            if step_ms := self._clock.step_ms():
                self._clock.accept(step_ms)
                self.route(state.apply(Recall(), clock.now()))
            state.tick(clock.now())
            self.route(state.due_resumes())
            self._collector.tidy(state.running, state.results)
            self._pickles.tidy(state.running, state.results)
            self._pool.tidy()
            self._update_status()
            self._announce_grown_logs()
            self.link.schedule_report()

    def _update_status(self) -> None:
        """Pauses the worker while it is stopping or its disk is full, and resumes it afterwards."""
        declined_at, stalled = self._pool.declined_at, self._pool.stalled
        if self._stopping:
            self._state.set_conditions("it is stopping", stalled)
        elif declined_at is None or clock.steady() - declined_at > _PAUSE_AFTER_DECLINE_MS:
            self._state.set_conditions(probes.disk_trouble(self._home.logs), stalled)

    def _announce_grown_logs(self) -> None:
        """Tells the server which logs have grown. A built-in worker need not, as they share a disk."""
        if self._settings.token and self.link.connected:
            running = {key: self._pool.user_of(key) for key in self._state.running}
            if grown := self._retention.grown(running):
                self.link.send_logs_grew(grown)

    def _on_gpu_readings(self, readings: Readings) -> None:
        self._gpu_watch.on_readings(readings)
        self.link.schedule_report()
        if self._devices != self._gpus.devices:
            self._gpus_changed.set()

    async def _offer_new_gpus(self) -> None:
        """Tells the server whenever the GPUs change, as when their driver loads late."""
        while await self._gpus_changed.wait():
            devices = self._gpus.devices
            log.info("the GPUs are now: %s", ", ".join(device.id for device in devices) or "none")
            await self._run_trials()
            self._devices = devices
            self._gpus_changed.clear()
            self._state.resize(self._capacity())
            self.link.open_session()

    def _capacity(self) -> Amounts:
        return (*self._total, *((device.resource, device.units) for device in self._devices))


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(0.02)

"""Connects the agent to the server, the keepers and the machine."""

import asyncio
import logging
import os
import secrets
from collections.abc import Callable
from contextlib import suppress

import dibs
from dibs.config.settings import WorkerSettings
from dibs.model.errors import NotAllowedError
from dibs.model.protocol.packets import FromServer, LogsGrew, Question
from dibs.model.protocol.worker_messages import Goodbye, Hello, Recall, Status, UnknownAttempts
from dibs.model.records import WorkerInfo
from dibs.model.resources import device_ids
from dibs.system import background, clock, process_limits
from dibs.system.home import Home
from dibs.worker.connection.session import WorkerSession
from dibs.worker.connection.transport import SocketTransport, Transport
from dibs.worker.files.prepare import Preparer
from dibs.worker.machine import probes
from dibs.worker.machine.gpus import Gpus
from dibs.worker.process.retention import Retention
from dibs.worker.process.state import WorkerStateMachine
from dibs.worker.users.run_as import RunAs

log = logging.getLogger(__name__)

_TICK_S = 1.0
_GPU_TICKS = 5
_GATHER_S = 0.04
"""How long news may wait while the window has plenty. Fewer reports mean fewer commits."""
_PAUSE_AFTER_DECLINE_MS = 2000
_LAST_ACK_S = 5.0
_PAST_GRACE_S = 30


class WorkerService:
    def __init__(self, home: Home, setup: WorkerSettings, doubt_ms: int = 0) -> None:
        """News of a failure is held back for `doubt_ms`, in case the whole worker is being ended."""
        self._doubt_ms = doubt_ms
        self._home = home
        self._setup = setup
        self._loop = asyncio.get_running_loop()
        os.makedirs(home.logs, 0o700, exist_ok=True)
        self._gpus = Gpus(setup.size, setup.visible_devices)
        self._total = probes.total(setup.size, home.logs)
        self._agent = WorkerStateMachine(
            (*self._total, *((one.resource, one.units) for one in self._gpus.devices))
        )
        self._uplink = WorkerSession(secrets.randbits(62), self._hello, self._agent.disconnected)
        self._people = RunAs(home, setup, self._gpus.uuids, self._introduce)
        self._stager = Preparer(home, setup, self._agent, self._people, self._changed)
        self._pool = self._stager.pool
        self._keepsakes = Retention(home, self._people)
        self._carrier = self._make_carrier()
        self._foreign: tuple[str, ...] = ()
        self._stopping = self._gone = False
        self._gathering: asyncio.TimerHandle | None = None
        self._beat: asyncio.TimerHandle | None = None
        self._clock = clock.StepDetector(clock.now, clock.steady)
        self.adopted = asyncio.Event()
        self.joined = asyncio.Event()

    def _make_carrier(self) -> Transport:
        if self._setup.token is None:
            return SocketTransport(self._home, self._heard)
        from dibs.worker.connection.nats_transport import NatsTransport

        return NatsTransport(self._home, self._setup.token, self._heard)

    @property
    def trouble(self) -> str:
        refusal = self._uplink.refusal
        return refusal.reason if refusal else self._carrier.trouble or "the server does not answer"

    @property
    def refused(self) -> bool:
        return self._uplink.refusal is not None and self._uplink.refusal.final

    @property
    def in_touch(self) -> bool:
        return self._uplink.confirmed

    @property
    def running(self) -> int:
        return len(self._agent.running)

    async def run(self) -> None:
        """Runs until cancelled. If the site revokes it, it ends its jobs and raises NotAllowedError."""
        await self._people.open_door()
        await self._stager.start_up()
        self._uplink.incarnation = self._pool.incarnation
        await self._look_at_gpus()
        self._look_at_disk()
        self.adopted.set()
        keeping_house = background.keep_running("housekeeping", self._keep_house)
        try:
            await self._carrier.run(self._introduce)
        except NotAllowedError:
            await self.cancel_jobs(report=False)  # The site has counted them lost, and runs them elsewhere.
            raise
        finally:
            keeping_house.cancel()

    async def cancel_jobs(self, report: bool = True) -> None:
        self._stopping = True
        self._look_at_disk()
        self._stager.obey(self._agent.cancel_everything())
        self._changed()
        try:
            async with asyncio.timeout(self._pool.longest_grace_ms / 1000 + _PAST_GRACE_S):
                await _until(lambda: not self._pool.busy)
        except TimeoutError:
            log.error("some processes have not ended, though their grace is long over; their keepers go on")
        with suppress(TimeoutError):
            await asyncio.wait_for(
                _until(lambda: not (self._agent.results or self._agent.running)), _LAST_ACK_S * report
            )

    async def say_goodbye(self, report: bool = True) -> None:
        self._stager.leave()
        self._agent.disconnected()
        if report:
            self._report()
        self._uplink.send([Goodbye()], clock.steady())
        self._transmit()
        self._gone = True
        await self._carrier.flush()

    def shut_down(self) -> None:
        self._stager.leave()
        self._agent.disconnected()
        self._pool.shut_down()

    def _hello(self) -> Hello:
        setup, people, devices = self._setup, self._people, self._gpus.devices
        machine = WorkerInfo(
            name=setup.name,
            total=self._total,
            devices=devices,
            incarnation=self._pool.incarnation,
            labels=probes.labels(devices, people.engine, people.apptainer) | setup.labels,
            swap_bytes=probes.swap_bytes(setup.size),
            prepare_slots=setup.prepare_slots,
            kinds=setup.kinds,
            users=people.users,
            attached=people.attached,
            address=setup.address or self._carrier.address,
            workspaces=people.workspaces,
        )
        report = self._agent.everything(clock.now())
        report.holds = self._stager.marks()
        return Hello(
            machine,
            os.getpid(),
            report,
            people.door,
            process_limits.ceilings(setup.token is None),
            dibs.__version__,
        )

    def _introduce(self) -> None:
        """Opens a new session, in which the server hears all about this worker again."""
        if self.adopted.is_set():
            self._uplink.restart(clock.steady())
            self._transmit()

    def _heard(self, packet: FromServer) -> None:
        if self._gone:
            return
        if isinstance(packet, Question):
            background.start("answering the server", self._answer(packet))
            return
        refusal, confirmed = self._uplink.refusal, self._uplink.confirmed
        for order in self._uplink.receive(packet, clock.steady()):
            if isinstance(order, UnknownAttempts):
                log.error(
                    "the server ignored results that are not this worker's to give: %s", order.keys[:10]
                )
            else:
                self._stager.obey(self._agent.obey(order, clock.now()))
        if self._uplink.refusal and not refusal:
            log.error("the server refused this worker: %s", self._uplink.refusal.reason)
        if self._uplink.confirmed and not confirmed:
            log.info("joined as %s", self._setup.name)
            self.joined.set()
        self._transmit()
        self._changed()

    async def _answer(self, question: Question) -> None:
        self._carrier.send(await self._keepsakes.answer(question))

    def _changed(self) -> None:
        if self._agent.news_can_wait:
            self._gathering = self._gathering or self._loop.call_later(_GATHER_S, self._report)
        elif self._agent.has_news:
            self._loop.call_soon(self._report)

    def _report(self) -> None:
        if self._gathering:
            self._gathering.cancel()
            self._gathering = None
        if self._doubt_ms and any(
            result.outcome.reason and 0 <= clock.now() - result.outcome.ended_at < self._doubt_ms
            for result in self._agent.results.values()
        ):
            self._gathering = self._loop.call_later(_GATHER_S, self._report)
        elif self._uplink.session and (news := self._agent.take_news(clock.now())):
            self._uplink.send([news], clock.steady())
            self._transmit()

    def _transmit(self) -> None:
        for packet in self._uplink.take_packets(clock.steady()):
            self._carrier.send(packet)
        due_s = self._loop.time() + max(1, self._uplink.next_due - clock.steady()) / 1000
        if self._beat is None or due_s < self._beat.when() - 0.01:
            if self._beat:
                self._beat.cancel()
            self._beat = self._loop.call_at(due_s, self._on_beat)

    def _on_beat(self) -> None:
        self._beat = None
        self._transmit()

    async def _keep_house(self) -> None:
        while True:
            for _ in range(_GPU_TICKS):
                await asyncio.sleep(_TICK_S)
                if step_ms := self._clock.step_ms():  # The window's deadlines are on the wall clock.
                    self._clock.accept(step_ms)
                    self._stager.obey(self._agent.obey(Recall(), clock.now()))
                self._agent.tick(clock.now())
                self._stager.tidy()
                self._look_at_disk()
                self._look_at_logs()
                self._changed()
            await self._look_at_gpus()

    def _look_at_disk(self) -> None:
        declined_at, stalled = self._pool.declined_at, self._pool.stalled
        if self._stopping:
            self._agent.set_status(Status("it is stopping", self._foreign, stalled))
        elif declined_at is None or clock.steady() - declined_at > _PAUSE_AFTER_DECLINE_MS:
            self._agent.set_status(Status(probes.disk_trouble(self._home.logs), self._foreign, stalled))

    def _look_at_logs(self) -> None:
        if self._setup.token and self._uplink.confirmed:
            running = {key: self._pool.user_of(key) for key in self._agent.running}
            if grown := self._keepsakes.grown(running):
                self._carrier.send(LogsGrew(grown))

    async def _look_at_gpus(self) -> None:
        if self._gpus.devices:
            grants = (*(grant for _, grant in self._agent.running.values()), *self._pool.hosts.grants())
            ours = {one for grant in grants for one in device_ids(grant)}
            self._foreign = await asyncio.to_thread(self._gpus.foreign, ours)


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(0.02)
